"""The solution over a finite horizon."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from mdpkit.criteria.horizon import Horizon
from mdpkit.methods.certifier import Enclosure
from mdpkit.methods.driver import Step
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import frame_of, joined_columns
from mdpkit.model.matching import by_state
from mdpkit.policy.schedule import PolicyByTime
from mdpkit.results.solution import Solution
from mdpkit.runtime.jit import Array, Floats

if TYPE_CHECKING:
    import polars as pl


class HorizonSolution(Solution):
    """A solution whose policy changes with time. `value` and `policy` are those at time 0."""

    _public: ClassVar[tuple[str, ...]] = ("policy_at", "terminal_values")

    horizon: int
    judged_by: Horizon

    def __init__(
        self, mdp: Enumerated, criterion: Horizon, enclosure: Enclosure, policy: PolicyByTime, history: list[Step]
    ) -> None:
        super().__init__(mdp, criterion, enclosure, lambda: policy, "backward induction", history, converged=True)
        self.by_time = policy

    @property
    def terminal_values(self) -> Floats:
        """What each state is worth at the horizon."""
        assert self.judged_by.terminal_values is not None
        return by_state(self.judged_by.terminal_values, self.mdp.state_labels, "terminal_values")

    def policy_at(self, time: int) -> Array:
        """The action of each state after `time` decisions."""
        return self.by_time.at_time(self.by_time.checked_time(time)).as_array()

    def to_frame(self) -> "pl.DataFrame":
        """A row for each state at time 0, with its value, and one for each later time at which its action changes."""
        states, times, actions = [], [], []
        before = None
        for time in self.by_time.change_times() or [0]:
            table = self.by_time.at_time(time)
            if before is None:
                changed = np.arange(self.mdp.n_states)
            else:
                changed = np.flatnonzero(table.likeliest != before if table.probability is None else table.acting)
            before = table.likeliest
            rows, columns = table.columns(changed)
            states.append(rows)
            times.append(np.full(len(rows), time))
            actions.append(columns)
        order = np.argsort(np.concatenate(states), kind="stable")
        state, when = np.concatenate(states)[order], np.concatenate(times)[order]
        chosen = {name: np.concatenate([own[name] for own in actions])[order] for name in actions[0]}
        values = {name: np.where(when == 0, column[state], np.nan) for name, column in self._figures().items()}
        return frame_of(joined_columns(self.mdp.state_labels.columns(state), {"time": when}, chosen, values))
