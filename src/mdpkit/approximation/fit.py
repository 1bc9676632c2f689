"""What `lralp` returns."""

import abc
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from mdpkit.approximation.architecture import Architecture, distinct_states
from mdpkit.approximation.functional import FunctionalArchitecture, greedy
from mdpkit.approximation.relaxation import Relaxed
from mdpkit.approximation.stored import StoredArchitecture
from mdpkit.bellman.certificate import Certificate, backup_error
from mdpkit.bellman.storage.host import greedy_policy
from mdpkit.bellman.storage.stored.operator import certificate_of
from mdpkit.compiler.memo import empty_memo
from mdpkit.compiler.runner import Runner
from mdpkit.errors import ModelError
from mdpkit.exact.evaluate import evaluate
from mdpkit.features.basis import Matrix
from mdpkit.model.display import with_margin
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, frame_of, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Sense, signed
from mdpkit.native.packing import Fields, pack_labels, pack_outline
from mdpkit.native.results import pack_policy
from mdpkit.policy.base import InLoop
from mdpkit.policy.table import TablePolicy
from mdpkit.results.result import NO_START, ListedResult, Result
from mdpkit.runtime.jit import Array, Floats
from mdpkit.simulation.simulate import simulate
from mdpkit.simulation.simulation import Simulation
from mdpkit.simulation.state_sampling import discounted_visits

if TYPE_CHECKING:
    import polars as pl

FIGURES = (
    *("active_rows", "coefficients", "duals", "feature_names", "is_bound"),
    *("objective", "offset", "relevance", "seed", "slack"),
)
"""The attributes that a saved fit has too."""

_LIFT_MARGIN = 1.001  # covers the rounding of the lift itself; soundness rests on it
_FRESH_STATES = 10_000
_HORIZONS = 7  # of 1/(1 - α) steps, in a run for the summary; a thousandth of the discount's weight lies beyond
_SUMMARY_STEPS, _SUMMARY_RUNS = 300_000, (20, 1000)
_VIOLATION = 1e-6  # relative to a typical payoff


def weights_frame(names: list[str], coefficients: Floats, offset: float) -> "pl.DataFrame":
    return frame_of({"feature": np.array([*names, "offset"], object), "coefficient": np.r_[coefficients, offset]})


class Round(NamedTuple):
    """One program of `resample`, and its policy's score by simulation, with the margin for 95% confidence."""

    number: int
    slack: float
    score: float
    margin: float
    seconds: float
    kept: bool


class Worth(NamedTuple):
    """A policy's value: exact for a stored model, and otherwise simulated, with the margin for 95% confidence."""

    value: float
    margin: float


class Fit(Result):
    """Approximate values, features · `coefficients` + `offset`, and the policy that is greedy for them.

    All figures are in the user's own sign.
    """

    _public: ClassVar[tuple[str, ...]] = (
        *FIGURES,
        *("actions_at", "added_states", "policy_value", "rounds", "simulate", "values_at", "violation_share"),
    )
    file_kind = "fit"

    is_bound = False
    """Whether the values are proven to be at least as good as the optimal ones. Only the full ALP's are."""

    def __init__(
        self,
        architecture: Architecture,
        relevant: Labels,
        c: Floats,
        constraint_states: Labels,
        W: Matrix | None,
        relaxed: Relaxed,
        seed: int,
    ) -> None:
        self._architecture: Architecture | None = architecture
        self.model = architecture.model
        self.relevant, self.relevance = relevant, c
        self.constraint_states, self.W, self.seed = constraint_states, W, seed
        self._weights, self._offset = relaxed.weights, relaxed.offset
        self.feature_names: list[str] = architecture.basis.names
        self.coefficients: Floats = signed(relaxed.weights, self.model.sense)
        self.objective: float = signed(relaxed.objective, self.model.sense)
        """The values' sum, weighted by the relevance."""
        self.duals: Floats = relaxed.duals
        """For each column of W, or each pair of the chosen states; and then for each pair of `added_states`."""
        self.added_states: list[Any] = relaxed.added_states
        """Those whose constraints were added because the program was unbounded."""
        self.active_rows: int = relaxed.active_rows
        """How many constraints the solver needed to see."""
        self.slack: float = relaxed.slack
        self.rounds: list[Round] = []
        """If it comes from `resample`."""

    @property
    def architecture(self) -> Architecture:
        if self._architecture is None:
            raise ModelError("An unpickled fit does not hold its model's transitions. Use the original, or fit again.")
        return self._architecture

    @property
    def sense(self) -> Sense:
        return self.model.sense

    @property
    def offset(self) -> float:
        """The weight of a constant that the program lacked, plus the lift that makes an ALP a proven bound."""
        return float(signed(self._offset, self.model.sense))

    def value_of(self, state: Any) -> float:
        return float(self.values_at([state])[0])

    def values_for(self, states: Labels, name: str) -> Floats:
        return self.values_at(states.array)

    def values_at(self, states: Iterable[Any]) -> Floats:
        """The approximate value of each of `states`."""
        labels, positions = distinct_states(self.model, states, "states")
        values: Floats = signed(self.architecture.values(labels, self._weights, self._offset), self.sense)
        return values[positions]

    def action(self, state: Any) -> Any:
        """The greedy action, or None in a terminal state."""
        return self.actions_at([state])[0]

    def actions_at(self, states: Iterable[Any]) -> list[Any]:
        """The `action` of each of `states`."""
        labels, positions = distinct_states(self.model, states, "states")
        rows = self.architecture.rows(labels)
        best = rows.best(rows.advantages(self._weights, self._offset))
        actions = dict(zip(rows.state[best].tolist(), rows.actions.listed(rows.action[best]), strict=True))
        return list(map(actions.get, positions.tolist()))

    def violation_share(self, states: Iterable[Any] | None = None) -> float:
        """The share of states with a constraint that the values violate.

        By default it is weighted by the relevance over all states of a stored model. For a `Model` it is taken over
        10,000 fresh states, from the greedy policy's discounted visits that start in the relevant states.
        """
        if states is None:
            labels, weights = self._fresh_states()
        else:
            labels, positions = distinct_states(self.model, states, "states")
            weights = np.bincount(positions)
        rows = self.architecture.rows(labels)
        values = np.abs(self.architecture.values(labels, self._weights, self._offset))
        margin = _VIOLATION * (np.abs(rows.b) + (1 - self.model.discount) * (values + values.mean())[rows.state])
        violated = np.unique(rows.state[rows.advantages(self._weights, self._offset) > margin])
        return float(weights[violated].sum() / weights.sum())

    def simulate(
        self, steps: int | None = None, runs: int = 1000, seed: int | None = None, **options: Any
    ) -> Simulation:
        """Runs of the greedy policy, as by `mk.simulate`: from the model's start, or else from the relevance.

        It takes `steps`, `runs`, `seed` and the other `options` of that, and the fit's own seed by default.
        """
        return simulate(self.started, self, steps, runs, self.seed if seed is None else seed, **options)

    @property
    def started(self) -> Model | MDP:
        """The model, with the relevance as its start if it has none."""
        return self.model if self.model.start is not None else self._from_relevance()

    @cached_property
    def policy_value(self) -> Worth:
        """What the greedy policy is really worth from the relevant states, where the fit promises `objective`."""
        steps = math.ceil(_HORIZONS / (1 - self.model.discount))
        runs = int(np.clip(_SUMMARY_STEPS / steps, *_SUMMARY_RUNS))
        result = simulate(self._from_relevance(), self, steps, runs, self.seed)
        return Worth(result.mean, result.mean_interval.margin(result.mean))

    def _from_relevance(self) -> Model | MDP:
        states = self.relevant.listed(np.arange(len(self.relevant)))
        return self.model.replace(start=dict(zip(states, self.relevance / self.relevance.sum(), strict=True)))

    def to_frame(self) -> "pl.DataFrame":
        """A row for each feature, and a last one for the offset."""
        return weights_frame(self.feature_names, self.coefficients, self.offset)

    def packed(self) -> Fields:
        """For the native file."""
        fields = {name: getattr(self, name) for name in FIGURES}
        fields["rounds"] = np.array(self.rounds, float).ravel()
        fields["values"] = signed(
            self.architecture.values(self.relevant, self._weights, self._offset), self.model.sense
        )
        fields |= pack_labels(Labels("state", label_array(self.added_states)), "added_states")
        return (
            fields | pack_labels(self.relevant, "relevant") | pack_labels(self.constraint_states, "constraint_states")
        )

    @abc.abstractmethod
    def _fresh_states(self) -> tuple[Labels, Floats]: ...

    @property
    def verdict(self) -> str:
        """What may be concluded from the values."""
        side = "upper" if self.model.sense == "max" else "lower"
        return f"a proven {side} bound on the optimal value" if self.is_bound else "not a bound on the optimal value"

    def __repr__(self) -> str:
        size = f"{len(self.coefficients):,} features, {len(self.duals):,} constraints"
        worth = f"its policy is worth {with_margin(*self.policy_value)}"
        return f"<Fit: {size}, objective {self.objective:.6g}; {worth}; the values are {self.verdict}>"


class StoredFit(ListedResult, Fit):
    """The fit of a stored model, which has a value and an action for each state."""

    _public: ClassVar[tuple[str, ...]] = ("loss_bound",)

    architecture: StoredArchitecture
    mdp: MDP

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.mdp = self.architecture.model
        self._find_policy = lambda: greedy_policy(self.mdp, self._certificate().backup.policy)()

    def make_bound(self) -> None:
        """For the full ALP: lift the values by what the solver's tolerance and rounding could have left them short."""
        mdp = self.mdp
        lift = _LIFT_MARGIN * max(self.shortfall(margin=4), 0) / (1 - mdp.discount)
        self._offset += lift
        self.objective += signed(lift * float(self.relevance @ self.architecture.features(self.relevant)[1]), mdp.sense)
        self.is_bound = True

    def shortfall(self, margin: float = 1) -> float:
        """The most that a constraint could be violated by, with this many times the allowance for rounding."""
        backup = self._certificate().backup
        size = backup.extent.largest + backup.change.largest
        worst = np.max(backup.value - backup.source, where=~self.mdp.terminal, initial=-np.inf)
        return float(worst) + margin * backup_error(backup.rounding, self.mdp.discount, size, size)

    def packed(self) -> Fields:
        own = pack_outline(self.mdp, self.table.actions) | pack_policy(self.table) | {"value": self.value}
        return super().packed() | own

    @cached_property
    def value(self) -> Floats:
        value: Floats = signed(self._rewards(), self.sense)
        return value

    @cached_property
    def loss_bound(self) -> float:
        """The most that the greedy policy can lose in any state: proven, but often far too cautious."""
        return 2 * self._certificate().error_bound

    @cached_property
    def policy_value(self) -> Worth:
        exact = evaluate(self.mdp, self)
        values = exact.values_for(self.relevant, "relevance")
        return Worth(float(self.relevance @ values / self.relevance.sum()), exact.error_bound)

    def _rewards(self) -> Floats:
        return self.architecture.values(self.mdp.state_labels, self._weights, self._offset)

    def _certificate(self) -> Certificate:
        return certificate_of(self.mdp.stored(), self._rewards())

    def _fresh_states(self) -> tuple[Labels, Floats]:
        return self.relevant, self.relevance

    def _pickled(self) -> dict[str, Any]:
        figures = {"value": self.value, "loss_bound": self.loss_bound, "policy_value": self.policy_value}
        kept = super()._pickled()
        return kept | figures | {"model": kept["mdp"], "_architecture": None}


class FunctionalFit(Fit):
    """The fit of a `Model`, which works out values and actions in any state when it is asked."""

    architecture: FunctionalArchitecture
    model: Model

    @property
    def states(self) -> Array:
        """The relevant ones."""
        return self.relevant.array

    @property
    def start_value(self) -> float:
        if self.model.start is None:
            raise ModelError(NO_START)
        states, weights = self.model.starts()
        return float(weights @ self.values_at(states))

    def table_over(self, mdp: MDP) -> TablePolicy:
        return TablePolicy.of_choices(mdp.state_labels, mdp.terminal, self.actions_at(mdp.states))

    def user_functions(self) -> list[Callable[..., Any]]:
        return [*self.model.functions, self.architecture.basis.add_own]

    def work_per_decision(self) -> int:
        return self.architecture.work_per_state

    def in_loop(self, runner: Runner) -> InLoop:
        own, memo = runner.for_model(self.model), empty_memo(runner)
        return runner.own(greedy), (own.dynamics, self.architecture.setting(own), self._weights, self._offset, memo)

    def _fresh_states(self) -> tuple[Labels, Floats]:
        rng = np.random.default_rng([self.seed, 1])
        drawn = rng.choice(len(self.relevant), _FRESH_STATES, p=self.relevance / self.relevance.sum())
        visits = discounted_visits(self.model, self, self.relevant.listed(drawn), rng)
        labels, positions = distinct_states(self.model, visits, "states")
        return labels, np.bincount(positions)
