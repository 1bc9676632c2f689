"""The solution over a finite horizon."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mdpkit.methods.certifier import Answer
from mdpkit.methods.driver import Step
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels, frame_of, joined_columns
from mdpkit.policy.schedule import Schedule, Stage
from mdpkit.results.solution import Solution
from mdpkit.runtime.jit import Array, Floats, Ints

if TYPE_CHECKING:
    import polars as pl


class HorizonSolution(Solution):
    """`value` and `policy` are those at time 0, with `horizon` decisions to come."""

    horizon: int

    def __init__(
        self, mdp: Enumerated, answer: Answer, history: list[Step], schedule: Schedule, terminal_values: Floats
    ) -> None:
        super().__init__(mdp, answer, "horizon", "backward induction", history, converged=True)
        self.horizon, self.schedule, self.terminal_values = self.iterations, schedule, terminal_values

    @cached_property
    def chosen(self) -> tuple[Labels, Ints]:
        return self.schedule.labels, self.schedule.policy(self.horizon).astype(np.int64)

    def action(self, state: Any, time: int = 0) -> Any:
        """The action to take after `time` decisions have been made, or None in a terminal state."""
        position, steps_left = self.mdp.state_labels.position(state), self._steps_left(time)
        if self.mdp.terminal[position]:
            return None
        return self.schedule.labels[self.schedule.code(steps_left, self._rank[position])]

    def policy_at(self, time: int) -> Array:
        """An action per state."""
        codes = self.schedule.policy(self._steps_left(time)).astype(np.int64)
        return self.mdp.policy_array(self.schedule.labels, codes)

    def stages(self) -> Iterator[tuple[int, int, Stage]]:
        """(first time, end, policy) for each stretch of time in which the policy stays the same."""
        for begin, end, codes in self.schedule.stretches(self.horizon):
            yield begin, end, Stage(self.mdp, (self.schedule.labels, codes.astype(np.int64)))

    def to_frame(self) -> "pl.DataFrame":
        """A row for each state at time 0, with its value, and one for each later time at which its action changes."""
        mdp, acting = self.mdp, np.flatnonzero(~self.mdp.terminal)
        rows, before = [(np.arange(mdp.n_states), np.zeros(mdp.n_states, int), self._codes)], self.chosen[1]
        for begin, _, codes in self.schedule.stretches(self.horizon):
            changed, before = np.flatnonzero(codes != before), codes
            rows.append((acting[changed], np.full(len(changed), begin), codes[changed]))
        state, when, code = map(np.concatenate, zip(*rows, strict=True))
        order = np.argsort(state, kind="stable")
        state, when, code = state[order], when[order], code[order]
        values = {name: np.where(when == 0, column, np.nan) for name, column in self._figures(state).items()}
        frame = frame_of(joined_columns(mdp.state_labels.columns(state), {"time": when}, self._actions(code), values))
        return frame.with_columns(frame[name].fill_nan(None) for name in values)

    @cached_property
    def _rank(self) -> Ints:
        rank: Ints = np.cumsum(~self.mdp.terminal) - 1
        return rank

    def _steps_left(self, time: Any) -> int:
        if not (isinstance(time, int | np.integer) and 0 <= time < self.horizon):
            raise ValueError(f"time must be a whole number from 0 to {self.horizon - 1:,}; got {time!r}.")
        return self.horizon - int(time)
