"""Orders of the states that carry a change far in one pass, for Gauss-Seidel sweeps and incomplete factors."""

import dataclasses
import math
from functools import cached_property
from typing import Self

from numpy.typing import DTypeLike

from mdpkit.bellman.operator import Notes
from mdpkit.bellman.storage.host import has_few_actions
from mdpkit.bellman.storage.stored.distances import by_distance
from mdpkit.bellman.storage.stored.partition import Halves, Partition, find_halves, in_halves, in_tiles
from mdpkit.bellman.storage.stored.searches import depth_first, flows_one_way
from mdpkit.bellman.vectors import WORK_PER_ENTRY
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.threads import Blocks

_GIVEN, _BREADTH_FIRST, _DEPTH_FIRST = range(3)

# Only speed rests on these.
_FIRST_PATIENCE, _LATER_PATIENCE = 3, 60  # see `System.patience`: for the user's own order, and for the next
_PATIENCE_GROWTH, _MOST_GROWTHS = 1.3, 10  # from each further order to the next
_FEWEST_TILES = 4  # fewer can lose more in steps than they gain on two halves
_BORDER_OF_LINE = 32  # states; halves solve a line all but exactly, which beats any number of tiles
_COMPENSATION = 0.7  # see `Ordering.compensation`


@dataclasses.dataclass
class Ordering:
    partition: Partition
    scattered: bool = False
    """Whether going through the model in this order would jump about in memory."""
    compensation: float = 0.0
    """The share of dropped fill that incomplete factors put on their pivots (Gustafsson, 1978)."""
    patience: int = _FIRST_PATIENCE
    gathered: tuple[Array, ...] | None = None
    """A copy of the model in this order, once one has been made."""

    @classmethod
    def plain(cls, n: int, kind: DTypeLike) -> Self:
        return cls(Partition.plain(n, kind))


class Orderings:
    """The orders to try, in turn and over again.

    The user's own and the depth-first order are tried for being nearly exact; the breadth-first one is for the rest,
    unless the user's own runs the same way.
    Patience grows with each change, so that bad orders waste a bounded share of the time.
    """

    def __init__(self, mdp: MDP, threads: int | None, notes: Notes, leading: int = 0) -> None:
        """The `leading` states are ghosts, which stay first in every order."""
        self._mdp, self._threads, self._notes, self._leading = mdp, threads, notes, leading
        self._searchable = has_few_actions(mdp)
        self._current: Ordering | None = None
        self._first_best: Array | None = None

    def current(self, v: Floats, rows: tuple[Array, ...] | None = None) -> Ordering:
        """`v` shows which states are best. `rows` are those of a policy not seen before."""
        notes = self._notes
        turn = notes.orders_tried % 3
        if turn == _DEPTH_FIRST and rows:
            self._current = self._ordering(in_tiles(self._mdp, depth_first(*rows), 1, self._leading), scattered=True)
        elif self._current is None and turn == _BREADTH_FIRST:
            if notes.by_distance is None and self._searchable:
                # After sweeps from a lower bound, the highest value only shows which state has looked furthest ahead.
                best = v == v.max() if self._first_best is None or self._first_best.all() else self._first_best
                if not (notes.orders_tried == 1 and _near_an_end(best) and flows_one_way(self._mdp, best)):
                    notes.by_distance = by_distance(self._mdp, best, self._threads)
            self._cut(notes.by_distance)
        elif self._current is None:
            if notes.orders_tried == 0 and self._splittable:
                best = v == v.max()
                if not self._worth_a_trial(best):
                    self.advance()
                    return self.current(v)
                self._first_best = None if rows else best
            self._cut(None)
        assert self._current is not None
        return self._current

    def advance(self) -> None:
        self._notes.orders_tried += 1
        self._current = None

    def _worth_a_trial(self, best: Array) -> bool:
        """Whether the user's numbers say who is near whom, and either form a line or run towards the best states."""
        halves = self._own_halves
        return halves is not None and (halves.border_size <= _BORDER_OF_LINE or _near_an_end(best))

    def _cut(self, sequence: Ints | None) -> None:
        partition = self._own_partition if sequence is None else self._partition(sequence)
        self._current = self._ordering(partition, scattered=sequence is not None)

    def _partition(self, sequence: Ints | None) -> Partition:
        mdp, n = self._mdp, self._mdp.n_states
        # Each further tile costs some steps, so only long rows get more of them than a vector has blocks.
        parts = Blocks(n, n * max(WORK_PER_ENTRY, mdp.n_transitions // (2 * mdp.n_pairs + 1)), self._threads).threads
        parts = parts if parts >= _FEWEST_TILES else 1
        halves = None
        if self._splittable or parts > 1:
            halves = self._own_halves if sequence is None else find_halves(mdp, sequence, self._threads)
        if halves and self._splittable and (parts == 1 or halves.border_size <= _BORDER_OF_LINE):
            return in_halves(mdp, sequence, halves, self._threads)
        return in_tiles(mdp, sequence, parts, self._leading, halves.border_size / 2 if halves else math.inf)

    @property
    def _splittable(self) -> bool:
        return self._searchable and not self._leading

    @cached_property
    def _own_halves(self) -> Halves | None:
        return find_halves(self._mdp, None, self._threads)

    @cached_property
    def _own_partition(self) -> Partition:
        return self._partition(None)

    def _ordering(self, partition: Partition, *, scattered: bool) -> Ordering:
        tried = self._notes.orders_tried
        later = int(_LATER_PATIENCE * _PATIENCE_GROWTH ** min(tried - 1, _MOST_GROWTHS))
        compensation = _COMPENSATION if tried % 3 == _BREADTH_FIRST else 0.0
        return Ordering(partition, scattered, compensation, later if tried else _FIRST_PATIENCE)


def _near_an_end(marks: Array) -> bool:
    """Whether any state in the first or the last quarter is marked. One pass from any other reaches too few."""
    quarter = len(marks) // 4 + 1
    return bool(marks[:quarter].any() or marks[-quarter:].any())
