"""A policy that changes with time, stored as its changes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import with_common_labels
from mdpkit.model.rows import offsets
from mdpkit.runtime.jit import Array, Ints
from mdpkit.runtime.memory import require_room

_BYTES_PER_CHANGE = 6


class Stage(NamedTuple):
    """The policy of a stretch of time, in the form of a result."""

    mdp: Enumerated
    chosen: tuple[Labels, Ints]

    def action(self, state: object) -> object:
        position = self.mdp.state_labels.position(state)
        before = np.count_nonzero(~self.mdp.terminal[:position])
        return None if self.mdp.terminal[position] else self.chosen[0][self.chosen[1][before]]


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

    def stretches(self, horizon: int) -> Iterator[tuple[int, int, Ints]]:
        """(first time, end, action codes), forwards in time."""
        time = 0
        for steps_left in self.steps_left[::-1].tolist():
            yield time, (time := horizon - steps_left + 1), self.policy(steps_left)

    def _since_whole(self, steps_left: int) -> tuple[Ints, slice]:
        piece = self.steps_left.searchsorted(steps_left, side="right") - 1
        since = self.whole.searchsorted(self.whole[piece])
        return self.policies[self.whole[piece]], slice(self.first[since], self.first[piece + 1])


class Recorder:
    """Takes the policies for 1, 2, 3, ... steps left."""

    def __init__(self, mdp: Enumerated) -> None:
        self._mdp, self._acting, self._rank = mdp, np.flatnonzero(~mdp.terminal), np.cumsum(~mdp.terminal) - 1
        self._pieces: list[tuple[int, Ints | None, Labels, Ints]] = []
        self._last: Array | None = None
        self._steps_left = self._changes = self._size = 0

    def add(self, policy: Array) -> None:
        self._steps_left += 1
        changed = self._acting if self._last is None else _differing(policy, self._last)
        if self._last is not None and not len(changed := changed[~self._mdp.terminal[changed]]):
            return
        self._changes += len(changed)
        whole = self._last is None or _BYTES_PER_CHANGE * self._changes > len(self._acting)
        changed, self._changes = (self._acting, 0) if whole else (changed, self._changes)
        labels, codes = self._mdp.chosen_in(changed, policy[changed])
        codes, self._last = codes.astype(np.min_scalar_type(len(labels))), policy
        self._size += codes.nbytes
        require_room(self._size, "The policy for this horizon", "Shorten the horizon.")
        self._pieces.append((self._steps_left, None if whole else self._rank[changed].astype(np.uint32), labels, codes))

    def schedule(self) -> Schedule:
        steps_left, states, own_labels, own_codes = zip(*self._pieces, strict=True)
        labels, codes = _with_common_labels(own_labels, own_codes)
        changes = [(where, what) for where, what in zip(states, codes, strict=True) if where is not None]
        return Schedule(
            labels,
            np.array(steps_left),
            np.cumsum([where is None for where in states]) - 1,
            np.array([what for where, what in zip(states, codes, strict=True) if where is None]),
            offsets(np.array([0 if where is None else len(where) for where in states])),
            np.concatenate([np.empty(0, np.uint32), *(where for where, _ in changes)]),
            np.concatenate([codes[0][:0], *(what for _, what in changes)]),
        )


def _differing(policy: Array, other: Array) -> Ints:
    differs = policy != other
    return np.flatnonzero(differs if differs.ndim == 1 else differs.any(axis=1))


def _with_common_labels(labels: tuple[Labels, ...], codes: tuple[Ints, ...]) -> tuple[Labels, list[Ints]]:
    """A matrix-free model's actions have no list of their own, so each piece comes with one."""
    if all(own is labels[0] for own in labels):
        return labels[0], list(codes)
    used = [np.unique(own).astype(np.int64) for own in codes]
    common, renamed = with_common_labels([own.flat(which) for own, which in zip(labels, used, strict=True)], used)
    kind = np.min_scalar_type(len(common))
    return common, [new[own].astype(kind) for new, own in zip(renamed, codes, strict=True)]
