"""Policies that change with time."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import offsets
from mdpkit.model.timeline import common_actions
from mdpkit.policy.base import Policy
from mdpkit.policy.table import TablePolicy, blended
from mdpkit.runtime.jit import Array, Ints
from mdpkit.runtime.memory import require_room

_BYTES_PER_CHANGE = 6  # against 1 for each state of a whole policy; only memory rests on it


class PolicyByTime(Policy):
    """Time counts the decisions already made, from 0 to `horizon` - 1."""

    horizon: int

    @abc.abstractmethod
    def at_time(self, time: int) -> TablePolicy: ...

    def action(self, state: Any, time: int = 0) -> Any:
        return self.at_time(self.checked_time(time)).action(state)

    def table_over(self, mdp: MDP) -> TablePolicy:
        raise ModelError(
            "This policy changes with time, which only evaluate, simulate and occupancy allow. Use policy_at(time)."
        )

    def checked_time(self, time: Any) -> int:
        if not self.horizon:
            raise ValueError("Over a horizon of 0 there is no decision to make.")
        if not (isinstance(time, int | np.integer) and 0 <= time < self.horizon):
            raise ValueError(f"time must be a whole number from 0 to {self.horizon - 1:,}; got {time!r}.")
        return int(time)


class PolicySequence(PolicyByTime):
    """A whole table for each time."""

    def __init__(self, states: Labels, tables: Sequence[TablePolicy]) -> None:
        self.horizon = len(tables)
        idle = TablePolicy(states, np.zeros(len(states) + 1, np.int32), Labels("action", 0), np.empty(0, np.int64))
        self.tables = list(tables) or [idle]

    def at_time(self, time: int) -> TablePolicy:
        return self.tables[time]

    def change_times(self) -> list[int]:
        return list(range(self.horizon))


class SeasonalPolicy(PolicySequence):
    """After its last table it begins again, so `horizon` is the length of its season."""

    def at_time(self, time: int) -> TablePolicy:
        return self.tables[time % self.horizon]

    def checked_time(self, time: Any) -> int:
        if not (isinstance(time, int | np.integer) and time >= 0):
            raise ValueError(f"time must be a whole number from 0 up; got {time!r}.")
        return int(time)

    def stretches(self, steps: int) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(range(steps + 1))


@dataclasses.dataclass(eq=False, repr=False)
class ScheduledPolicy(PolicyByTime):
    """One that does not randomise, stored as its changes."""

    states: Labels
    first: Ints
    """How many of the states before each one are not terminal."""
    schedule: "Schedule"
    horizon: int

    def action(self, state: Any, time: int = 0) -> Any:
        around, steps_left = self.states.around(state), self.horizon - self.checked_time(time)
        return blended([(share, self._choice(position, steps_left)) for share, position in around])

    def _choice(self, position: int, steps_left: int) -> Any:
        rank, following = self.first[position : position + 2]
        return None if rank == following else self.schedule.labels[self.schedule.code(steps_left, rank)]

    def at_time(self, time: int) -> TablePolicy:
        codes = self.schedule.policy(self.horizon - time).astype(np.int64)
        return TablePolicy(self.states, self.first, self.schedule.labels, codes)

    def change_times(self) -> list[int]:
        return [0, *(self.horizon + 1 - self.schedule.steps_left[:0:-1]).tolist()]


class Schedule(NamedTuple):
    """Pieces go backwards in time. Each is a whole policy, or some changes to the piece before it.

    States are counted among those that are not terminal.
    """

    labels: Labels
    steps_left: Ints
    """The fewest, for each piece."""
    whole: Ints
    """For each piece, the latest whole policy up to it."""
    policies: Ints
    """The whole ones: a row of action codes each."""
    first: Ints
    """Where each piece's changes begin."""
    states: Ints
    codes: Ints

    def policy(self, steps_left: int) -> Ints:
        whole, changes = self._since_whole(steps_left)
        codes: Ints = whole.copy()
        codes[self.states[changes]] = self.codes[changes]  # of repeats, NumPy assigns the last
        return codes

    def code(self, steps_left: int, state: int) -> int:
        whole, changes = self._since_whole(steps_left)
        own = self.codes[changes][self.states[changes] == state]
        return int(own[-1] if len(own) else whole[state])

    def _since_whole(self, steps_left: int) -> tuple[Ints, slice]:
        piece = self.steps_left.searchsorted(steps_left, side="right") - 1
        since = self.whole.searchsorted(self.whole[piece])
        return self.policies[self.whole[piece]], slice(self.first[since], self.first[piece + 1])


class _Piece(NamedTuple):
    steps_left: int
    states: Ints | None
    """Those whose action changes, or None for a whole policy."""
    labels: Labels
    codes: Ints


class Recorder:
    """Takes a backup's policy for 1, 2, 3, ... steps left."""

    def __init__(self, mdp: Enumerated) -> None:
        self._mdp = mdp
        self._acting, self._first = np.flatnonzero(~mdp.terminal), offsets(~mdp.terminal)
        self._pieces: list[_Piece] = []
        self._last: Array | None = None
        self._steps_left = self._changes_since_whole = self._bytes = 0

    def add(self, policy: Array) -> None:
        self._steps_left += 1
        changed = self._acting
        if self._last is not None:
            changed = _differing(policy, self._last)
            changed = changed[~self._mdp.terminal[changed]]
            if not len(changed):
                return
        self._changes_since_whole += len(changed)
        whole = self._last is None or _BYTES_PER_CHANGE * self._changes_since_whole > len(self._acting)
        if whole:
            changed, self._changes_since_whole = self._acting, 0
        labels, codes = self._mdp.chosen_in(changed, policy[changed])
        codes = codes.astype(np.min_scalar_type(len(labels)))
        self._last = policy
        self._bytes += codes.nbytes
        require_room(self._bytes, "The policy for this horizon", "Shorten the horizon.")
        ranks = None if whole else self._first[changed].astype(np.uint32)
        self._pieces.append(_Piece(self._steps_left, ranks, labels, codes))

    def policy(self) -> ScheduledPolicy:
        steps_left, states, own_labels, own_codes = zip(*self._pieces, strict=True)
        labels, codes = common_actions(own_labels, own_codes)
        changes = [(where, what) for where, what in zip(states, codes, strict=True) if where is not None]
        schedule = Schedule(
            labels=labels,
            steps_left=np.array(steps_left),
            whole=np.cumsum([where is None for where in states]) - 1,
            policies=np.array([what for where, what in zip(states, codes, strict=True) if where is None]),
            first=offsets(np.array([0 if where is None else len(where) for where in states])),
            states=np.concatenate([np.empty(0, np.uint32), *(where for where, _ in changes)]),
            codes=np.concatenate([codes[0][:0], *(what for _, what in changes)]),
        )
        return ScheduledPolicy(self._mdp.state_labels, self._first, schedule, self._steps_left)


def _differing(policy: Array, other: Array) -> Ints:
    differs = policy != other
    # NumPy's `any` is slow along a short axis.
    return np.flatnonzero(differs if differs.ndim == 1 else functools.reduce(np.logical_or, differs.T))
