"""What `approximate` returns."""

import dataclasses
import html
import math
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from mdpkit.approximation.architecture import distinct_states
from mdpkit.criteria.criterion import Criterion
from mdpkit.criteria.problem import CRITERIA
from mdpkit.errors import ModelError
from mdpkit.model.display import counted, with_margin
from mdpkit.model.labels import Labels, frame_of, joined_columns, label_array, plain
from mdpkit.model.terms import Sense, payoff_name, signed
from mdpkit.planning.greedy import Greedy
from mdpkit.policy.base import Policy
from mdpkit.policy.functions import UniformPolicy
from mdpkit.policy.table import TablePolicy
from mdpkit.results.result import ListedResult, Result
from mdpkit.runtime.jit import Array, Floats

if TYPE_CHECKING:
    import polars as pl

RANDOM, MYOPIC = "random actions", "best immediate payoff"
EXACT, UNFINISHED = "exact solution", "unfinished exact solution"
"""The names of some candidates."""

LOGGED = "estimated from a log"
"""A source of the score."""


class Tried(NamedTuple):
    """A row of `Plan.candidates`."""

    round: int
    candidate: str
    features: str
    score: float
    margin: float
    seconds: float
    kept: bool


@dataclasses.dataclass(frozen=True)
class Verdict:
    """All that a search found out about its policy, in the sign of the payoffs."""

    criterion: str
    discount: float
    sense: Sense
    winner: str
    score: float
    margin: float
    source: str
    """Of the score."""
    bound: float | None
    improving: bool
    baselines: dict[str, tuple[float, float]]
    tried: list[Tried]
    seconds: float
    seed: int
    amount: float = 1.0
    """In continuous time, what is paid for a step's payoff of 1."""

    def lines(self) -> list[str]:
        measure = f"{self.criterion} {payoff_name(self.sense)}"
        lines = [f"Score     {with_margin(self.score, self.margin)}  {measure}, {self.source}"]
        if self.source == LOGGED:
            lines.append("Bound     none on the optimum, since the model is an estimate")
        elif self.bound is None:
            lines.append("Bound     none on the optimum, since the exact solver could not take on the model")
        else:
            gap = max(signed(self.bound - self.score, self.sense), 0)
            shown = f"{gap / abs(self.bound):.2%}" if self.bound and math.isfinite(gap) else f"{gap:.2g}"
            lines.append(f"Bound     {self.bound:.6g} on the optimum, proven; the gap is {shown}")
        for name, (score, margin) in self.baselines.items():
            lines.append(
                f"Baseline  {'no one finite value' if math.isnan(score) else with_margin(score, margin)}  {name}"
            )
        if self.winner == EXACT:
            status = "only more rows can improve it" if self.source == LOGGED else "it is optimal"
        elif self.improving:
            status = "still improving, so more time should help"
        else:
            status = "no longer improving"
        count = counted(len(self.tried), "candidate")
        return [*lines, f"Search    {count} in {self.seconds:.1f} s; kept: {self.winner}; {status}"]


class Plan(Result):
    """A policy for a model too large to solve, with what simulation says of it."""

    _public: ClassVar[tuple[str, ...]] = ("bound", "candidates", "criterion", "improving", "margin", "score", "seed")
    file_kind = "plan"
    model: object = None
    """What `approximate` was given."""

    def __init__(
        self,
        verdict: Verdict,
        visited: Labels,
        policy: Policy | None,
        values: Greedy | ListedResult | None,
        level: float,
    ) -> None:
        """The `values`, less their `level` at the start, tell how other states differ from it."""
        self.verdict, self.visited, self.acting, self.values, self.level = verdict, visited, policy, values, level

    @property
    def score(self) -> float:
        """The policy's value from the start, or its long-run average, from fresh runs or from an exact solution."""
        return self.verdict.score

    @property
    def margin(self) -> float:
        """That of the score: for 95% confidence, or else proven. It is infinite if the runs were too short."""
        return self.verdict.margin

    @property
    def bound(self) -> float | None:
        """No policy does better than this from the start; or None, if the states could not be listed."""
        return self.verdict.bound

    @property
    def improving(self) -> bool:
        """Whether the search was still gaining when it ended."""
        return self.verdict.improving

    @property
    def criterion(self) -> str:
        """One of "discounted", "total" and "average"."""
        return self.verdict.criterion

    @property
    def seed(self) -> int:
        """With the same `rounds`, it repeats the search."""
        return self.verdict.seed

    @property
    def candidates(self) -> "pl.DataFrame":
        """A row for each policy tried, with its score in its own trial, and whether it was `kept` in the end."""
        columns = zip(Tried._fields, zip(*self.verdict.tried, strict=True), strict=True)
        return frame_of({name: label_array(column) for name, column in columns})

    @property
    def states(self) -> Array:
        """All, if the model was solved exactly; and otherwise some that the policy visits."""
        return self.visited.array

    @property
    def sense(self) -> Sense:
        return self.verdict.sense

    @property
    def start_value(self) -> float:
        return self.score

    def action(self, state: Any) -> Any:
        """What to do in `state`, or None if it is terminal. If nothing beat random actions, each one's probability."""
        if isinstance(self.acting, UniformPolicy) and isinstance(self.values, Greedy):
            options = [branch.action for branch in self.values.architecture.branches(plain(state))]
            return {action: 1 / len(options) for action in options} or None
        return self.bare().action(state)

    def value_of(self, state: Any) -> float:
        """A rough value of `state`: the score, plus how the fitted value there differs from that at the start.

        Under the average criterion it is the score in every state.
        """
        if self.criterion == "average":
            return self.score
        return float(self.values_for(Labels("state", label_array([state])), "state")[0])

    def values_for(self, states: Labels, name: str) -> Floats:
        self.bare()
        if isinstance(self.values, ListedResult):
            return self.values.warm_start().values_for(states, name)
        assert self.values is not None
        distinct, positions = distinct_states(self.values.model, states.array, name)
        values: Floats = self.score + signed(self.values.values(distinct)[positions] - self.level, self.sense)
        return values

    def to_frame(self) -> "pl.DataFrame":
        """The action and the rough value in each of `states`."""
        everyone, table = np.arange(len(self.visited)), self.bare()
        if not (isinstance(table, TablePolicy) and isinstance(self.values, ListedResult)):
            choices = list(map(self.action, self.visited.listed(everyone)))
            table = TablePolicy.of_choices(self.visited, np.array([choice is None for choice in choices]), choices)
        rows, actions = table.columns(everyone)
        values = self.values_for(self.visited, "states")[rows]
        figures = {"bias": values * self.verdict.amount} if self.criterion == "average" else {"value": values}
        return frame_of(joined_columns(self.visited.columns(rows), actions, figures))

    def bare(self) -> Policy:
        if self.acting is None:
            raise ModelError("This plan needs its model. Call .restore(model) first.")
        return self.acting

    def packed(self) -> dict[str, Any]:
        """For the native file."""
        from mdpkit.planning.saved import pack

        return pack(self)

    def _pickled(self) -> dict[str, Any]:
        return super()._pickled() | {"model": None}

    def own_criterion(self) -> Criterion | None:
        return None if self.criterion == "discounted" else CRITERIA[self.criterion]

    def __str__(self) -> str:
        return "\n".join(self.verdict.lines())

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __repr__(self) -> str:
        return f"<Plan: {self.criterion} {payoff_name(self.sense)} {with_margin(self.score, self.margin)}>"
