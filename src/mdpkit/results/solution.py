"""What `solve` and `evaluate` return."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mdpkit.bellman.operator import Notes
from mdpkit.errors import ModelError
from mdpkit.methods.certifier import Answer
from mdpkit.methods.driver import Step
from mdpkit.model.display import ROWS_SHOWN, Tabular
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels, frame_of, joined_columns
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Array, Floats, Ints

if TYPE_CHECKING:
    import polars as pl


class Evaluation(Tabular):
    """A value for each state, with proven bounds. Arrays follow `mdp.states`, and are in the user's own sign."""

    horizon: int | None = None
    notes: Notes | None = None

    def __init__(self, mdp: Enumerated, answer: Answer, criterion: str) -> None:
        self.mdp, self.answer = mdp, answer
        self.criterion = criterion
        """"discounted", "total", "average" or "horizon"."""
        self.error_bound: float = answer.error_bound
        """No entry of `value` is further than this from the truth."""

    @cached_property
    def value(self) -> Floats:
        return self._shifted(self.answer.middle, sum(self.answer.offset) / 2)

    @cached_property
    def lower(self) -> Floats:
        return self._bound(high=self.mdp.sense == "min")

    @cached_property
    def upper(self) -> Floats:
        return self._bound(high=self.mdp.sense == "max")

    @property
    def gain(self) -> float:
        """Under the average criterion, the long-run payoff per step, which is every state's `value`."""
        return sum(self.gain_bounds) / 2

    @property
    def gain_bounds(self) -> tuple[float, float]:
        low, high = sorted(signed(bound, self.mdp.sense) for bound in self._averaged.offset)
        return low, high

    @cached_property
    def bias(self) -> Floats:
        """Under the average criterion, what starting in each state adds to the total, compared with the others."""
        bias: Floats = signed(self._averaged.future, self.mdp.sense)
        return bias

    @property
    def start_value(self) -> float:
        """The expected value from the model's start."""
        if self.mdp.start is None:
            raise ModelError("The model has no start. Give start= when you build it, or use value_of(state).")
        return float(self.mdp.start @ self.value)

    def value_of(self, state: Any) -> float:
        return float(self.value[self.mdp.state_labels.position(state)])

    def q(self) -> Floats:
        """Each pair's payoff plus the discounted value that follows it, in the order of `mdp.pair_states`.

        Under the average criterion, that is the payoff less the gain, plus the bias that follows.
        """
        if self.criterion == "average":
            return self.mdp.undiscounted().q(self.bias) - self.gain
        return self.mdp.q(self.value if self.answer.future is None else signed(self.answer.future, self.mdp.sense))

    def to_frame(self) -> "pl.DataFrame":
        """A Polars frame with a row per state, and a column for each part of its states and actions."""
        return frame_of(self._columns(np.arange(self.mdp.n_states)))

    def notes_for(self, mdp: Enumerated) -> Notes | None:
        """What the solve found out, if it holds for this other model."""
        return self.notes if isinstance(mdp, MDP) and isinstance(self.mdp, MDP) and mdp.rows is self.mdp.rows else None

    @property
    def _averaged(self) -> Answer:
        if self.criterion != "average":
            raise AttributeError('Only a result of criterion="average" has a gain and a bias.')
        return self.answer

    def head(self) -> tuple[dict[str, Array], int]:
        columns = self._columns(np.arange(min(self.mdp.n_states, ROWS_SHOWN)))
        hidden = ("lower", "upper", "value" if self.criterion == "average" else "")
        return {name: column for name, column in columns.items() if name not in hidden}, self.mdp.n_states

    def _columns(self, states: Ints) -> dict[str, Array]:
        return joined_columns(self.mdp.state_labels.columns(states), self._figures(states))

    def _figures(self, states: Ints) -> dict[str, Array]:
        names = ["value", "lower", "upper", *["bias"] * (self.criterion == "average")]
        return {name: getattr(self, name)[states] for name in names}

    def _bound(self, *, high: bool) -> Floats:
        return self._shifted(self.answer.high if high else self.answer.low, self.answer.offset[high])

    def _shifted(self, base: Floats, offset: float) -> Floats:
        values = base + offset
        if self.mdp.terminal.any():
            np.copyto(values, base, where=self.mdp.terminal)  # their worth is exact
        shifted: Floats = signed(values, self.mdp.sense)
        return shifted

    def _summary(self) -> str:
        gain = f"gain {self.gain:.8g}, " if self.criterion == "average" else ""
        return f"{gain}error at most {self.error_bound:.2g}"

    def __repr__(self) -> str:
        return f"<Evaluation: {self.mdp.n_states:,} states, {self._summary()}>"


class Solution(Evaluation):
    """The optimal value, enclosed by `lower` and `upper`, and a policy that loses at most `loss_bound` in any state."""

    occupancy: Floats | None = None
    """From method "lp": the discounted visits to each pair, from the model's start or else from a uniform one."""

    def __init__(
        self, mdp: Enumerated, answer: Answer, criterion: str, method: str, history: list[Step], *, converged: bool
    ) -> None:
        super().__init__(mdp, answer, criterion)
        self.method, self.history, self.converged = method, history, converged
        self.iterations: int = history[-1].iteration
        self.loss_bound: float = 2 * self.error_bound

    @cached_property
    def chosen(self) -> tuple[Labels, Ints]:
        """The actions' labels, and a position among them for each state that is not terminal."""
        return self.mdp.chosen(self.answer.choice)

    @cached_property
    def policy(self) -> Array:
        """An action per state. Terminal states hold -1 if the actions are integers other than -1, else None."""
        return self.mdp.policy_array(*self.chosen)

    def action(self, state: Any) -> Any:
        """The action to take, or None in a terminal state."""
        position = self.mdp.state_labels.position(state)
        return None if self.mdp.terminal[position] else self.chosen[0][self._codes[position]]

    @cached_property
    def _codes(self) -> Ints:
        return self.mdp.by_state(self.chosen[1], -1)

    def _columns(self, states: Ints) -> dict[str, Array]:
        return joined_columns(
            self.mdp.state_labels.columns(states), self._actions(self._codes[states]), self._figures(states)
        )

    def _actions(self, codes: Ints) -> dict[str, Array]:
        """As columns, with None for a code of -1."""
        columns = self.chosen[0].columns(codes[acting := codes >= 0])
        for name, column in columns.items() if not acting.all() else ():
            columns[name] = np.full(len(codes), None)
            columns[name][acting] = column
        return columns

    def __repr__(self) -> str:
        ending = f"{'converged' if self.converged else 'stopped early'} after {self.iterations:,} iterations"
        ending = f"over a horizon of {self.horizon:,}" if self.horizon else ending
        return f"<Solution: {self.mdp.n_states:,} states, {self.method} {ending}, {self._summary()}>"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `solve` or `resample`. `solution` is the best answer that it had; a solve's bounds hold."""

    def __init__(self, solution: Any) -> None:
        super().__init__(f"The best answer so far is this exception's .solution: {solution!r}")
        self.solution = solution
