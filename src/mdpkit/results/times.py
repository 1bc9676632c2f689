"""The results for a list of models."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from mdpkit.criteria.criterion import Criterion
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.season import Moment
from mdpkit.errors import ModelError
from mdpkit.methods.driver import Step
from mdpkit.model.labels import frame_of, joined_columns
from mdpkit.model.matching import LabelledValues
from mdpkit.model.timeline import at_time, stacked
from mdpkit.policy.schedule import PolicySequence, SeasonalPolicy
from mdpkit.results.result import Judged
from mdpkit.results.solution import Evaluation, Solution
from mdpkit.runtime.jit import Array, Floats

if TYPE_CHECKING:
    import polars as pl


class EvaluationByTime(Evaluation):
    """A policy's value at each time of a list of models. `value`, `states` and the like are those of time 0.

    Attributes:
        times: The number of models in the list.
        horizon: The same, unless the list is a season that repeats; then None.
        error_bound: It holds at every time.
    """

    _public: ClassVar[tuple[str, ...]] = ("at", "final_states", "policy_at", "times", "value_at")

    def __init__(self, moments: Sequence[Moment], criterion: Criterion) -> None:
        first, tables = moments[0], [moment.table for moment in moments]
        kind = SeasonalPolicy if criterion.horizon is None else PolicySequence
        self.moments, self.times, self.by_time = list(moments), len(moments), kind(first.mdp.state_labels, tables)
        Evaluation.__init__(self, first.mdp, criterion, first.enclosure, lambda: self.by_time)
        self._asked: dict[int, Evaluation] = {}
        self.error_bound = max(moment.enclosure.error_bound for moment in moments)

    def at(self, time: int) -> Self:
        """The result from `time` on: its time 0 is that time, and so are its `value`, `lower`, `upper` and `policy`."""
        number, criterion = self._number(time), self.judged_by
        moments = self.moments[number:]
        if isinstance(criterion, Horizon):
            criterion = dataclasses.replace(criterion, horizon=len(moments))
        else:
            moments += self.moments[:number]
        return self._like(moments, criterion)

    def value_of(self, state: Any, time: int = 0) -> float:
        """The value of `state` after `time` decisions, in the money of that time."""
        number = self._number(time)
        if number not in self._asked:
            self._asked[number] = self.alone(number)
        with at_time(time):
            return self._asked[number].value_of(state)

    def value_at(self, time: int) -> Floats:
        """The value of each state after `time` decisions, in the order of `at(time).states`."""
        return self.alone(time).value

    def policy_at(self, time: int) -> Array:
        """The action of each state after `time` decisions, in the same order."""
        return self.moments[self._number(time)].table.as_array()

    @property
    def final_states(self) -> Array:
        """Those at the horizon: the last model's own, and any others that it leads to."""
        if not (isinstance(self.judged_by, Horizon) and isinstance(self.judged_by.terminal_values, LabelledValues)):
            raise AttributeError("A season has no end, and so no final states.")
        return self.judged_by.terminal_values.states.array

    def q(self) -> Floats:
        """Not kept for a list of models."""
        raise ModelError(
            "A result for a list of models does not hold their transitions. Use the stored model of a time, "
            "as in mdp.q(result.at(time + 1))."
        )

    def to_frame(self) -> "pl.DataFrame":
        """A Polars frame with a row for each time and state, and a column for each part of the states and actions."""
        return frame_of(stacked([self._columns_at(time) for time in range(self.times)]))

    def alone(self, time: int) -> Evaluation:
        """The figures of one time, as a result of their own."""
        return self._result_of(self.moments[self._number(time)])

    def _columns_at(self, time: int) -> dict[str, Array]:
        own = self.alone(time)
        columns = own._columns(np.arange(own.mdp.n_states))
        timed = joined_columns(columns, {"time": np.full(len(columns["value"]), time)})
        return {"time": timed.pop("time")} | timed

    def own_criterion(self) -> Criterion | None:
        overrides_discount = not self.judged_by.discounts and any(moment.mdp.discount < 1 for moment in self.moments)
        return self.judged_by if overrides_discount else super().own_criterion()

    def span(self) -> str:
        return f"over a horizon of {self.times:,}" if self.horizon else f"a season of {self.times:,}"

    def _number(self, time: int) -> int:
        return self.by_time.checked_time(time) % self.times

    def _result_of(self, moment: Moment) -> Evaluation:
        return Evaluation(moment.mdp, self.judged_by, moment.enclosure, lambda: moment.table)

    def _like(self, moments: Sequence[Moment], criterion: Criterion) -> Self:
        return type(self)(moments, criterion)

    def _pickled(self) -> dict[str, Any]:
        kept = super()._pickled() | {"_bare": self.by_time, "_asked": {}}
        kept.pop("_find_policy", None)
        return kept

    def __repr__(self) -> str:
        return f"<Evaluation: {self.mdp.n_states:,} states at time 0, {self.span()}, {self._summary()}>"


class SolutionByTime(EvaluationByTime, Solution):
    """The optimal value and policy at each time of a list of models. `loss_bound` holds at every time."""

    def __init__(
        self, moments: Sequence[Moment], criterion: Criterion, method: str, history: list[Step], *, converged: bool
    ) -> None:
        super().__init__(moments, criterion)
        self.note_solve(method, history, converged=converged)

    def _result_of(self, moment: Moment) -> Evaluation:
        terms = moment.mdp, self.judged_by, moment.enclosure, lambda: moment.table, self.method, self.history
        return Solution(*terms, converged=self.converged)

    def _like(self, moments: Sequence[Moment], criterion: Criterion) -> Self:
        return type(self)(moments, criterion, self.method, self.history, converged=self.converged)

    def __repr__(self) -> str:
        how = f"{self.method} {self.span()}" if self.horizon else f"{self.span()}, {self.method} {self.ending()}"
        return f"<Solution: {self.mdp.n_states:,} states at time 0, {how}, {self._summary()}>"


def inherited_from(policy: object) -> tuple[Criterion | None, int | None]:
    """Of a result that is given as a policy: its criterion, and the length of its season if it has one."""
    criterion = policy.own_criterion() if isinstance(policy, Judged) else None
    return criterion, policy.times if isinstance(policy, EvaluationByTime) and policy.horizon is None else None
