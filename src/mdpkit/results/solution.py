"""What `solve` and `evaluate` return."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mdpkit.bellman.operator import Notes
from mdpkit.criteria.average import Average
from mdpkit.criteria.criterion import Criterion
from mdpkit.methods.certifier import Enclosure
from mdpkit.methods.driver import Step
from mdpkit.model.display import ROWS_SHOWN, Tabular
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.graph import may_never_end
from mdpkit.model.labels import frame_of, joined_columns
from mdpkit.model.matching import LabelledValues, StateValues
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.policy.base import Policy
from mdpkit.policy.schedule import PolicyByTime
from mdpkit.results import shapes
from mdpkit.results.result import ListedResult
from mdpkit.results.sampling import Sampled
from mdpkit.runtime.jit import Array, Floats, Ints

if TYPE_CHECKING:
    import polars as pl

NEVER_ENDS = "may never reach a terminal state"


class Evaluation(ListedResult, Sampled, Tabular):
    """A policy's value in each state, with proven bounds. Arrays follow `states`.

    Attributes:
        criterion: "discounted", "total", "average" or "horizon".
        horizon: The number of decisions, under that criterion; else None.
        error_bound: No entry of `value` is further than this from the truth. If the model was estimated from a log,
            that is the truth in the estimate; `interval` allows for the error of sampling. An infinite value
            is exact.
    """

    _public: ClassVar[tuple[str, ...]] = (
        "bias",
        "criterion",
        "error_bound",
        "gain",
        "gain_bounds",
        "horizon",
        "lower",
        "may_never_end",
        "q",
        "q_actions",
        "q_table",
        "upper",
    )

    def __init__(
        self, mdp: Enumerated, criterion: Criterion, enclosure: Enclosure, find_policy: Callable[[], Policy]
    ) -> None:
        self.mdp, self.judged_by, self.enclosure, self._find_policy = mdp, criterion, enclosure, find_policy
        self.criterion, self.horizon = criterion.name, criterion.horizon
        self.error_bound: float = enclosure.error_bound

    @cached_property
    def value(self) -> Floats:
        return self._shifted(self.enclosure.middle, sum(self.enclosure.offset) / 2)

    @cached_property
    def lower(self) -> Floats:
        """The true value is at least this."""
        return self._bound(high=self.sense == "min")

    @cached_property
    def upper(self) -> Floats:
        """The true value is at most this."""
        return self._bound(high=self.sense == "max")

    @cached_property
    def may_never_end(self) -> bool | None:
        """Whether the policy may never reach a terminal state, from the start or, without one, from some state.

        It is None unless the criterion is the total and the model has terminal states.
        """
        if self.criterion != "total" or not (isinstance(self.mdp, MDP) and self.mdp.terminal.any()):
            return None
        return may_never_end(self.mdp, self.table.rows_in(self.mdp).successor)

    @property
    def gain(self) -> float:
        """Under the average criterion, the long-run payoff per step or unit of time, which is every state's `value`."""
        return sum(self.gain_bounds) / 2

    @property
    def gain_bounds(self) -> tuple[float, float]:
        """The true gain lies between these."""
        self._check_averaged()
        low, high = sorted(signed(bound, self.sense) for bound in self.enclosure.offset)
        return low, high

    @cached_property
    def bias(self) -> Floats:
        """Under the average criterion, what starting in each state adds to the total, compared with the others."""
        self._check_averaged()
        bias: Floats = signed(self.enclosure.future, self.sense) * self._amount
        return bias

    def action(self, state: Any, time: int = 0) -> Any:
        """The action in `state` after `time` decisions, which matters only over a horizon; None in a terminal state.

        A policy that randomises gives {action: probability}.
        """
        policy = self.bare()
        return policy.action(state, time) if isinstance(policy, PolicyByTime) else policy.action(state)

    def q(self) -> Floats:
        """Each pair's payoff plus the discounted value that follows it, in the order of `mdp.pair_states`.

        Under the average criterion, that is the payoff less the gain, plus the bias that follows. In continuous time,
        the action is kept until the state changes.
        """
        if self.mdp.clock is None:
            return self.q_in(self.mdp)
        mdp, value = self.mdp.stored(), self.bias if self._averaged else self.value
        return _until_a_change(mdp, self.q_in(mdp), value, 2 * self.error_bound * self._amount)

    def q_table(self) -> Floats:
        """`q()` with a row for each state and a column for each of `q_actions`; NaN where one is not feasible."""
        mdp = self.mdp.stored()
        return shapes.by_state_and_action(mdp, self.q() if mdp.clock else self.q_in(mdp))

    @property
    def q_actions(self) -> Array:
        """The action of each column of `q_table()`."""
        mdp = self.mdp.stored()
        return mdp.action_labels.take(shapes.used_actions(mdp))

    def q_in(self, mdp: Enumerated) -> Floats:
        """The Q-factors of one step, given its own model in some form."""
        future = self.value if self.enclosure.future is None else signed(self.enclosure.future, self.sense)
        q = self.judged_by.applied(mdp).q(future)
        return (q - self.gain) * self._amount if self._averaged else q

    def to_frame(self) -> "pl.DataFrame":
        """A Polars frame with a row per state, and a column for each part of its states and actions."""
        return frame_of(self._columns(np.arange(self.mdp.n_states)))

    def own_criterion(self) -> Criterion | None:
        overrides_discount = not self.judged_by.discounts and self.mdp.discount < 1
        overrides_discount |= self.criterion == "total" and self.mdp.clock is not None
        return self.judged_by if self._averaged or overrides_discount or self.horizon is not None else None

    def warm_start(self) -> StateValues:
        return LabelledValues(self.mdp.state_labels, self.bias / self._amount, self.sense) if self._averaged else self

    def head(self) -> tuple[dict[str, Array], int]:
        shown = min(self.mdp.n_states, ROWS_SHOWN)
        columns = self._columns(np.arange(shown))
        hidden = {"lower", "upper", "value"} if self._averaged else {"lower", "upper"}
        if self.sampling is not None:  # the counted model's value would pass for the truth
            hidden.add("value")
        rows = len(columns["value"]) + self.mdp.n_states - shown
        return {name: column for name, column in columns.items() if name not in hidden}, rows

    @property
    def _averaged(self) -> bool:
        return isinstance(self.judged_by, Average)

    @property
    def _amount(self) -> float:
        return self.mdp.clock.amount if self.mdp.clock else 1.0

    def _check_averaged(self) -> None:
        if not self._averaged:
            raise AttributeError('Only a result of criterion="average" has a gain and a bias.')

    def _columns(self, states: Ints) -> dict[str, Array]:
        figures = {name: column[states] for name, column in self._figures().items()}
        return joined_columns(self.mdp.state_labels.columns(states), figures)

    def _figures(self) -> dict[str, Floats]:
        figures = {"value": self.value, "lower": self.lower, "upper": self.upper}
        figures |= self.sampling_columns()
        return figures | {"bias": self.bias} if self._averaged else figures

    def _bound(self, *, high: bool) -> Floats:
        own = self.enclosure
        return self._shifted(own.high, own.offset.high) if high else self._shifted(own.low, own.offset.low)

    def _shifted(self, base: Floats, offset: float) -> Floats:
        values = base + offset
        if self.mdp.terminal.any():
            np.copyto(values, base, where=self.mdp.terminal)  # their worth is exact
        shifted: Floats = signed(values, self.sense)
        return shifted

    def _pickled(self) -> dict[str, Any]:
        return super()._pickled() | self.pickled_sampling() | {"may_never_end": self.may_never_end}

    def _summary(self) -> str:
        if worth := self.sampling_summary():
            return f"from a log; the policy is {worth}"
        gain = f"gain {self.gain:.8g}, " if self._averaged else ""
        endless = f"; the policy {NEVER_ENDS}" if self.may_never_end else ""
        return f"{gain}error at most {self.error_bound:.2g}{endless}"

    def __repr__(self) -> str:
        return f"<Evaluation: {self.mdp.n_states:,} states, {self._summary()}>"


def _until_a_change(mdp: MDP, q: Floats, value: Floats, error: float) -> Floats:
    """From the Q-factors of one tick, which depend on the clock's rate. `error` bounds that of `q` less `value`."""
    states, pairs = mdp.state_codes(), np.repeat(np.arange(mdp.n_pairs), mdp.rows.lengths())
    leaving = np.bincount(pairs, mdp.rows.probability * (mdp.rows.successor != states[pairs]), mdp.n_pairs)
    per_tick = 1 - mdp.discount + mdp.discount * leaving  # one over the discounted number of ticks in the state
    with np.errstate(divide="ignore", invalid="ignore"):
        gap = q - value[states]
        return np.where(np.isfinite(gap) & ((per_tick > 0) | (np.abs(gap) > error)), value[states] + gap / per_tick, q)


class Solution(Evaluation):
    """The optimal value, enclosed by `lower` and `upper`, and a policy that nearly attains it.

    Attributes:
        loss_bound: In no state does the policy fall further short of optimal.
        converged: Whether the solve reached its tolerance. The bounds hold in any case.
        method: The name of the method.
        device: Where `solve` did the work, "cpu" or "cuda"; None for a solution that was loaded.
        iterations: The number of backups.
        history: (iteration, seconds, error_bound) for each certificate.
        occupancy: From method "lp", the discounted visits to each pair, from the model's start or else a uniform one.
    """

    _public: ClassVar[tuple[str, ...]] = (
        "converged",
        "device",
        "history",
        "iterations",
        "loss_bound",
        "method",
        "occupancy",
    )

    occupancy: Floats | None = None
    device: str | None = None
    notes: Notes | None = None

    def __init__(
        self,
        mdp: Enumerated,
        criterion: Criterion,
        enclosure: Enclosure,
        find_policy: Callable[[], Policy],
        method: str,
        history: list[Step],
        *,
        converged: bool,
    ) -> None:
        super().__init__(mdp, criterion, enclosure, find_policy)
        self.note_solve(method, history, converged=converged)

    def note_solve(self, method: str, history: list[Step], *, converged: bool) -> None:
        self.method, self.history, self.converged = method, history, converged
        self.iterations: int = history[-1].iteration
        self.loss_bound: float = 2 * self.error_bound

    def ending(self) -> str:
        return f"{'converged' if self.converged else 'stopped early'} after {self.iterations:,} iterations"

    def notes_for(self, mdp: Enumerated) -> Notes | None:
        """What the solve found out, if it holds for this other model."""
        return self.notes if isinstance(mdp, MDP) and isinstance(self.mdp, MDP) and mdp.rows is self.mdp.rows else None

    def _columns(self, states: Ints) -> dict[str, Array]:
        return self.policy_columns(states, self._figures())

    def _pickled(self) -> dict[str, Any]:
        return super()._pickled() | {"notes": None}

    def __repr__(self) -> str:
        if self.sampling is not None and self.converged:
            return f"<Solution: {self.mdp.n_states:,} states, {self._summary()}>"
        ending = self.ending() if self.horizon is None else f"over a horizon of {self.horizon:,}"
        return f"<Solution: {self.mdp.n_states:,} states, {self.method} {ending}, {self._summary()}>"
