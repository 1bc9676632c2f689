"""A policy in a list of models."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mdpkit.compiler.deferred import deferred
from mdpkit.compiler.times import Course
from mdpkit.errors import ModelError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.timeline import Timeline
from mdpkit.policy.base import Policy
from mdpkit.policy.following import followed, listed_with, table_in
from mdpkit.policy.reading import PolicyLike, is_uniform
from mdpkit.policy.schedule import PolicyByTime, SeasonalPolicy
from mdpkit.policy.table import TablePolicy


def policies_by_time(given: PolicyLike, timeline: Timeline) -> list[Any]:
    """One that does not change with time for each model, in the form that it was given in."""
    if isinstance(given, list | tuple) and given and all(map(_is_no_action, given)):
        if len(given) != len(timeline):
            raise ModelError(f"The list has {len(given):,} policies. Give one for each of the {len(timeline):,} times.")
        return [_stationary(own, time) for time, own in enumerate(given)]
    policy = given.bare() if isinstance(given, Policy) else None
    if not isinstance(policy, PolicyByTime):
        return [given] * len(timeline)
    if timeline.repeat and not isinstance(policy, SeasonalPolicy):
        raise ModelError(
            "The policy ends at a horizon, and so has no long run. Solve with repeat=True, or use occupancy."
        )
    return [
        table for begin, end in policy.stretches(len(timeline)) for table in [policy.at_time(begin)] * (end - begin)
    ]


def _is_no_action(item: Any) -> bool:
    """Anything else in a list is the action of one state."""
    acts = callable(item) or hasattr(item, "action") or hasattr(item, "columns")
    return acts or is_uniform(item) or isinstance(item, Mapping | list | np.ndarray)


def _stationary(given: Any, time: int) -> Any:
    if isinstance(given, Policy) and isinstance(given.bare(), PolicyByTime):
        raise ModelError(f"The policy for time {time} itself changes with time. Give its policy_at(time).")
    return given


class FollowedCourse(Course):
    """A list of models whose only action is to follow a policy. `tables` has that policy at each time built so far."""

    def __init__(self, timeline: Timeline, given: PolicyLike, threads: int | None = None) -> None:
        super().__init__(timeline)
        self.policies, self._threads = policies_by_time(given, timeline), threads
        self._tables: dict[Any, TablePolicy] = {}

    def key(self, time: int) -> Any:
        return super().key(time), id(self.policies[time])

    def build(self, time: int) -> Enumerated:
        model, _, closed = self.times[time]
        listed, policy = listed_with(model, self.policies[time], self._threads)
        if closed is not model:
            assert isinstance(closed, Model)
            policy, listed = table_in(listed, policy), deferred(closed, self._threads)
        chain, table = followed(listed, policy)
        self._tables[self.key(time)] = table.within(self.times[time].states)
        return chain

    def table(self, time: int) -> TablePolicy:
        return self._tables[self.key(time)]
