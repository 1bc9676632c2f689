"""What `lralp` returns."""

import abc
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mdpkit.approximation.functional import FunctionalProblem, greedy
from mdpkit.approximation.program import Problem, distinct_states
from mdpkit.approximation.relaxation import Relaxed
from mdpkit.approximation.stored import StoredProblem
from mdpkit.bellman.certificate import Certificate, backup_error, certify
from mdpkit.bellman.storage.stored.operator import StoredOperator
from mdpkit.compiler.runner import PlainRunner, Runner
from mdpkit.features.basis import Matrix
from mdpkit.methods.certifier import Discounted
from mdpkit.methods.driver import Step
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, frame_of, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.native.packing import Fields, pack_labels, pack_outline
from mdpkit.results.solution import Solution
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.simulation.simulate import simulate
from mdpkit.simulation.simulation import Simulation
from mdpkit.simulation.state_sampling import discounted_visits

if TYPE_CHECKING:
    import polars as pl

_REMEMBERED = 2**20  # decisions, in a simulation
_FRESH_STATES = 10_000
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


class Fit(abc.ABC):
    """Approximate values, features · `coefficients` + `offset`, and the policy that is greedy for them.

    All figures are in the user's own sign.
    """

    is_bound = False
    """Whether the values are proven to be at least as good as the optimal ones. Only the full ALP's are."""

    def __init__(
        self,
        problem: Problem,
        relevant: Labels,
        c: Floats,
        constraint_states: Labels,
        W: Matrix | None,
        relaxed: Relaxed,
        seed: int,
    ) -> None:
        self.problem, self.model, self.relevant, self.relevance = problem, problem.model, relevant, c
        self.constraint_states, self.W, self.seed = constraint_states, W, seed
        self._weights, self._offset = relaxed.weights, relaxed.offset
        self.feature_names: list[str] = problem.basis.names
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
    def offset(self) -> float:
        """The weight of a constant that the program lacked, plus the lift that makes an ALP a proven bound."""
        return float(signed(self._offset, self.model.sense))

    def value_of(self, state: Any) -> float:
        return float(self.values_at([state])[0])

    def values_at(self, states: Iterable[Any]) -> Floats:
        labels, positions = distinct_states(self.model, states, "states")
        values: Floats = signed(self.problem.values(labels, self._weights, self._offset), self.model.sense)[positions]
        return values

    def action(self, state: Any) -> Any:
        """The greedy action, or None in a terminal state."""
        return self.actions_at([state])[0]

    def actions_at(self, states: Iterable[Any]) -> list[Any]:
        labels, positions = distinct_states(self.model, states, "states")
        rows = self.problem.rows(labels)
        order = np.lexsort((-rows.advantages(self._weights, self._offset), rows.state))
        best = order[np.flatnonzero(np.diff(rows.state[order], prepend=-1))]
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
        rows = self.problem.rows(labels)
        values = np.abs(self.problem.values(labels, self._weights, self._offset))
        margin = _VIOLATION * (np.abs(rows.b) + (1 - self.model.discount) * (values + values.mean())[rows.state])
        violated = np.unique(rows.state[rows.advantages(self._weights, self._offset) > margin])
        return float(weights[violated].sum() / weights.sum())

    def simulate(
        self, steps: int | None = None, runs: int = 1000, seed: int | None = None, **options: Any
    ) -> Simulation:
        """Runs of the greedy policy, as by `mk.simulate`: from the model's start, or else from the relevance."""
        return simulate(self.started, self, steps, runs, self.seed if seed is None else seed, **options)

    @property
    def started(self) -> Model | MDP:
        """The model, with the relevance as its start if it has none."""
        if self.model.start is not None:
            return self.model
        states = self.relevant.listed(np.arange(len(self.relevant)))
        return self.model.replace(start=dict(zip(states, self.relevance / self.relevance.sum(), strict=True)))

    def to_frame(self) -> "pl.DataFrame":
        """A row for each feature, and a last one for the offset."""
        return weights_frame(self.feature_names, self.coefficients, self.offset)

    def packed(self) -> Fields:
        """For the native file."""
        names = "feature_names coefficients offset objective is_bound seed active_rows slack duals relevance"
        fields = {name: getattr(self, name) for name in names.split()}
        fields["rounds"] = np.array(self.rounds, float).ravel()
        fields["values"] = signed(self.problem.values(self.relevant, self._weights, self._offset), self.model.sense)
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
        return f"<Fit: {size}, objective {self.objective:.6g}; the values are {self.verdict}>"


class StoredFit(Fit):
    problem: StoredProblem

    def make_bound(self) -> None:
        """For the full ALP: lift the values by what the solver's tolerance and rounding could have left them short."""
        mdp = self.mdp
        lift = 1.001 * max(self.shortfall(margin=4), 0) / (1 - mdp.discount)
        self._offset += lift
        self.objective += signed(lift * float(self.relevance @ self.problem.features(self.relevant)[1]), mdp.sense)
        self.is_bound = True

    def shortfall(self, margin: float = 1) -> float:
        """The most that a constraint could be violated by, with this many times the allowance for rounding."""
        backup = self._certificate()[1].backup
        size, terminal = backup.extent.largest + backup.change.largest, self.mdp.terminal
        worst = np.max(backup.value - backup.source, where=~terminal, initial=-np.inf)
        return float(worst) + margin * backup_error(backup.rounding, self.mdp.discount, size, size)

    def packed(self) -> Fields:
        labels, codes = self.chosen
        own = {"value": self.value, "policy": self.mdp.by_state(codes, -1)}
        return super().packed() | pack_outline(self.mdp, labels) | own

    @property
    def mdp(self) -> Any:
        return self.problem.model

    @cached_property
    def value(self) -> Floats:
        """By state."""
        value: Floats = signed(self.problem.values(self.mdp.state_labels, self._weights, self._offset), self.mdp.sense)
        return value

    @property
    def policy(self) -> Array:
        """The greedy action of each state."""
        return self._greedy.policy

    @property
    def chosen(self) -> tuple[Labels, Ints]:
        return self._greedy.chosen

    @property
    def loss_bound(self) -> float:
        """The most that the greedy policy can lose in any state: proven, but often far too cautious."""
        return self._greedy.loss_bound

    @cached_property
    def _greedy(self) -> Solution:
        operator, certificate = self._certificate()
        answer, history = Discounted(operator).answer(certificate), [Step(1, 0.0, certificate.error_bound)]
        return Solution(self.mdp, answer, Discounted.name, "lralp", history, converged=False)

    def _certificate(self) -> tuple[StoredOperator, Certificate]:
        operator = StoredOperator(self.mdp, None)
        backup = operator.backup(self.problem.values(self.mdp.state_labels, self._weights, self._offset))
        return operator, certify(backup, operator.discount, operator.has_terminals)

    def _fresh_states(self) -> tuple[Labels, Floats]:
        return self.relevant, self.relevance


class FunctionalFit(Fit):
    problem: FunctionalProblem

    @property
    def functions(self) -> list[Callable[..., Any]]:
        """The user's code that `rule` runs."""
        return [self.problem.model.actions, self.problem.model.transitions, self.problem.basis.add_own]

    @property
    def work(self) -> int:
        return self.problem.work_per_state

    def rule(self, runner: Runner) -> tuple[Any, tuple[Any, ...]]:
        """The greedy policy as a function for a simulation's loop, and its arguments."""
        own = runner.for_model(self.problem.model)
        memo = np.zeros(0 if isinstance(runner, PlainRunner) else _REMEMBERED, np.int64)
        return runner.own(greedy), (own.dynamics, self.problem.setting(own), self._weights, self._offset, memo)

    def _fresh_states(self) -> tuple[Labels, Floats]:
        rng = np.random.default_rng([self.seed, 1])
        starts = self.relevant.listed(
            rng.choice(len(self.relevant), _FRESH_STATES, p=self.relevance / self.relevance.sum())
        )
        labels, positions = distinct_states(self.model, discounted_visits(self.model, self, starts, rng), "states")
        return labels, np.bincount(positions)
