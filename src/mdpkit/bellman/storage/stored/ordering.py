"""Orders of the states that carry a change far in one pass, for Gauss-Seidel sweeps and incomplete factors.

An order is cut in two halves that no transition joins, and a border between them that comes last. The second half is
reversed, so that both run towards the border. Two threads can then take a half each, and a line of states is still
solved exactly (the twisted factorisation of van der Vorst, 1987).
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from mdpkit.bellman.operator import Notes
from mdpkit.bellman.storage.host import has_few_actions
from mdpkit.bellman.storage.stored.searches import breadth_first, depth_first, flows_one_way
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import mark_all
from mdpkit.runtime.hardware import short_loop
from mdpkit.runtime.helpers import side_by_side
from mdpkit.runtime.jit import ONE, Array, Floats, Ints, as_unsigned, kernel, unsigned
from mdpkit.runtime.memory import empty
from mdpkit.runtime.threads import Blocks

T = TypeVar("T")

_GIVEN, _BREADTH_FIRST, _DEPTH_FIRST = range(3)

# Only speed rests on these.
_WIDEST_BORDER = 1 / 8  # of the states; with a wider one the order is not cut in halves
_FIRST_PATIENCE, _LATER_PATIENCE = 3, 60  # see `System.patience`: for the user's own order, and for the next
_PATIENCE_GROWTH, _MOST_GROWTHS = 1.3, 10  # from each further order to the next
_COMPENSATION = 0.7  # see `Ordering.compensation`


@dataclasses.dataclass
class Ordering:
    order: Ints
    """The state at each place."""
    place: Ints
    """Of each state."""
    cuts: tuple[int, int, int, int]
    """Between them lie the two halves and the border."""
    threaded: bool = False
    scattered: bool = False
    """Whether going through the model in this order would jump about in memory."""
    compensation: float = 0.0
    """The share of dropped fill that incomplete factors put on their pivots (Gustafsson, 1978)."""
    patience: int = _FIRST_PATIENCE
    gathered: tuple[Ints, tuple[Array, ...]] | None = None
    """0, 1, 2, ... and a copy of the model in this order, once one has been made."""

    @classmethod
    def plain(cls, n: int, kind: DTypeLike) -> "Ordering":
        order = np.arange(n, dtype=kind)
        return cls(order, order, (0, n, n, n))

    @property
    def split(self) -> bool:
        return self.cuts[1] < self.cuts[3]

    def on_halves(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        calls = [(0, *arguments), (1, *arguments)]
        return side_by_side(function, calls) if self.threaded else [function(*call) for call in calls]


class Orderings:
    """The orders to try, in turn and over again.

    The user's own and the depth-first order are tried for being nearly exact; the breadth-first one is for the rest,
    unless the user's own runs the same way.
    Patience grows with each change, so that bad orders waste a bounded share of the time.
    """

    def __init__(self, mdp: MDP, threads: int | None, notes: Notes, leading: int = 0) -> None:
        """The `leading` states stay first in every order, which is then not cut in halves."""
        self._mdp, self._threads, self._notes, self._leading = mdp, threads, notes, leading
        self._searchable = has_few_actions(mdp)
        self._current: Ordering | None = None

    def current(self, v: Floats, rows: tuple[Array, ...] | None = None) -> Ordering:
        """`v` shows which states are best. `rows` are those of a policy not seen before."""
        notes = self._notes
        turn = notes.orders_tried % 3
        if turn == _DEPTH_FIRST and rows:
            self._current = self._arranged(depth_first(*rows), split=False)
        elif self._current is None and turn == _BREADTH_FIRST:
            unsearched = notes.by_distance is None and self._searchable
            if unsearched and not (notes.orders_tried == 1 and flows_one_way(self._mdp, v)):
                notes.by_distance = breadth_first(self._mdp, v)
            self._current = self._arranged(notes.by_distance, split=self._searchable)
            self._current.compensation = _COMPENSATION
        elif self._current is None:
            self._current = self._arranged(None, split=self._searchable)
            if notes.orders_tried == 0 and self._searchable and not (self._current.split or self._leading):
                self.advance()  # the user's numbers say nothing of who is near whom
                return self.current(v)
        return self._current

    def advance(self) -> None:
        self._notes.orders_tried += 1
        self._current = None

    def _arranged(self, sequence: Ints | None, *, split: bool) -> Ordering:
        mdp, scattered = self._mdp, sequence is not None
        n, kind = mdp.n_states, mdp.rows.successor.dtype
        sequence = np.arange(n, dtype=kind) if sequence is None else sequence
        if self._leading:
            sequence = np.r_[np.arange(self._leading, dtype=kind), sequence[sequence >= self._leading]]
            split = False
        side, border = np.zeros(n, np.uint8), np.zeros(n, np.uint8)
        blocks = Blocks(n, mdp.n_transitions, self._threads, mdp.state_at)
        if split:
            mark_all(sequence[n // 2 :], side)
            blocks.run(_mark_border, as_unsigned(mdp.first_pair), *mdp.rows[:2], side, border)
        if np.count_nonzero(border) > _WIDEST_BORDER * n:
            side[:] = border[:] = 0
            split = False
        order, place = empty(n, kind), empty(n, kind)
        cuts = _arrange(sequence, side, border, n - int(np.count_nonzero(border)), order, place)
        tried = self._notes.orders_tried
        patience = (
            int(_LATER_PATIENCE * _PATIENCE_GROWTH ** min(tried - 1, _MOST_GROWTHS)) if tried else _FIRST_PATIENCE
        )
        return Ordering(order, place, (0, *cuts, n), split and blocks.threads > 1, scattered, patience=patience)


@kernel
def _mark_border(
    begin: int, end: int, first_pair: Ints, first: Ints, successor: Ints, side: Ints, border: Ints
) -> None:
    """Where a transition crosses, its target is on the border. That also puts last any state that all others go to."""
    for state in range(unsigned(begin), unsigned(end)):
        own = side[state]
        for k in range(first[first_pair[state]], first[first_pair[state + ONE]]):
            short_loop()
            if side[successor[k]] != own and not border[successor[k]]:
                border[successor[k]] = 1


@kernel
def _arrange(sequence: Ints, side: Ints, border: Ints, inner: int, order: Ints, place: Ints) -> tuple[int, int]:
    rising, falling, last = 0, inner, inner
    for state in sequence:
        if border[state]:
            at, last = last, last + 1
        elif side[state]:
            at = falling = falling - 1
        else:
            at, rising = rising, rising + 1
        order[unsigned(at)], place[state] = state, at
    return rising, inner
