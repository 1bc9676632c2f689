"""Cut an order of the states into parts that threads can take at once, in one of two ways.

- Two halves that no transition joins, and a border between them that comes last. The second half is reversed, so that
  both run towards the border. Nothing is lost by it: a line of states is still solved exactly (the twisted
  factorisation of van der Vorst, 1987).
- Any number of tiles, which transitions join. Within a pass each sees the others' old values, as ranks do. The order is
  cut across into bands and each band is cut lengthwise, since thin bands alone would need twice the passes.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from mdpkit.model.mdp import MDP
from mdpkit.model.rows import mark_all
from mdpkit.runtime.hardware import CACHE_LINE, short_loop
from mdpkit.runtime.jit import ONE, Array, Ints, as_unsigned, inlined, kernel, signed_int, unsigned
from mdpkit.runtime.memory import empty
from mdpkit.runtime.threads import Blocks, in_parallel

T = TypeVar("T")

_WIDEST_BORDER = 1 / 8  # of the states; with a wider one the order is not cut in halves (speed)


class Halves(NamedTuple):
    side: Ints
    """For each state, whether it is in the second half."""
    border: Ints
    """Whether it is on the border."""
    border_size: int


@dataclasses.dataclass
class Partition:
    order: Ints
    """The state at each place."""
    place: Ints
    """Of each state."""
    cuts: Ints
    """Between them lie the parts and then the border, which may be empty."""
    threads: int = 1
    ghosts: int = 0
    """The first places, whose values are set from outside."""
    coupled: bool = False
    """Whether transitions join the parts to each other, or to ghosts. There is then no border."""

    @classmethod
    def plain(cls, n: int, kind: DTypeLike) -> Self:
        order = np.arange(n, dtype=kind)
        return cls(order, order, np.array([0, n, n], np.int64))

    @property
    def parts(self) -> int:
        return len(self.cuts) - 2

    def on_parts(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """`function(part, part + 1, *arguments)` of each, in the form of a kernel's block."""
        if self.threads > 1:
            return in_parallel(function, np.arange(self.parts + 1, dtype=np.int64), arguments)
        return [function(part, part + 1, *arguments) for part in range(self.parts)]

    def on_border(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        return [] if self.coupled else [function(self.parts, self.parts + 1, *arguments)]

    def on_all(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """The parts, and then the border."""
        return self.on_parts(function, *arguments) + self.on_border(function, *arguments)


def find_halves(mdp: MDP, sequence: Ints | None, threads: int | None) -> Halves | None:
    """Of a sequence of the states, or of their own order. None if the border would be too wide."""
    n, most = mdp.n_states, int(_WIDEST_BORDER * mdp.n_states)
    side, border = np.zeros(n, np.uint8), np.zeros(n, np.uint8)
    if sequence is None:
        side[n // 2 :] = 1
    else:
        mark_all(sequence[n // 2 :], side)
    Blocks(n, mdp.n_transitions, threads, mdp.state_at).run(_mark_border, *_graph(mdp), side, most, border)
    size = int(np.count_nonzero(border))
    return Halves(side, border, size) if size <= most else None


def in_halves(mdp: MDP, sequence: Ints | None, halves: Halves, threads: int | None) -> Partition:
    n, kind = mdp.n_states, mdp.rows.successor.dtype
    order, place, inner = empty(n, kind), empty(n, kind), n - halves.border_size
    middle = _arrange(
        np.arange(n, dtype=kind) if sequence is None else sequence, halves.side, halves.border, inner, order, place
    )
    cuts = np.array([0, middle, inner, n], np.int64)
    return Partition(order, place, cuts, Blocks(n, mdp.n_transitions, threads).threads)


def in_tiles(mdp: MDP, sequence: Ints | None, parts: int, ghosts: int, width: float = math.inf) -> Partition:
    """Of equal size, each for a thread. The `ghosts` stay first.

    `width` is about how many places a transition can skip. The narrower the order, the fewer cuts run lengthwise.
    """
    n, kind = mdp.n_states, mdp.rows.successor.dtype
    order = place = np.arange(n, dtype=kind)
    blocks = Blocks(n, n, parts)
    if sequence is not None:
        order = np.r_[order[:ghosts], sequence[sequence >= ghosts]] if ghosts else sequence
        blocks.run(_invert, order, place)
    cuts = ghosts + (n - ghosts) * np.arange(parts + 1, dtype=np.int64) // parts
    abreast = math.sqrt(parts) * min(width / math.sqrt(n), 1)  # tiles in a band, which makes them square on a grid
    if (count := min(round(parts / max(abreast, 1)), parts)) < parts:
        bands = parts * np.arange(count + 1, dtype=np.int64) // count
        parent, size, tiled = empty(n, kind), empty(n, kind), empty(n, kind)
        Blocks(n, mdp.n_transitions, parts, mdp.state_at).run(
            _find_parents, *_graph(mdp), place, cuts[bands], parent, size
        )
        tiled[:ghosts] = order[:ghosts]
        cursors = np.repeat(cuts, 2 * CACHE_LINE).reshape(parts + 1, -1)  # apart, since threads write them
        in_parallel(_cut_lengthwise, bands, (cuts, order, parent, size, cursors, tiled))
        order = tiled
        blocks.run(_invert, order, place)
    return Partition(order, place, np.r_[0, cuts[1:], n], parts, ghosts, parts > 1 or ghosts > 0)


@inlined
def through(table: Ints | None, i: int) -> int:
    """From a place to its state by the `order`, or back by the `place`. What is gathered in order needs no table."""
    if table is None:
        return unsigned(i)
    return unsigned(table[i])


@inlined
def direction(order: Ints | None, begin: int, end: int) -> int:
    """-1 if these places run down through the states, as a second half does, and otherwise 1."""
    if order is None:
        return 1
    return -1 if begin < end and order[end - 1] < order[begin] else 1


def _graph(mdp: MDP) -> tuple[Array, ...]:
    return as_unsigned(mdp.first_pair), *mdp.rows[:2]


@kernel
def _mark_border(
    begin: int, end: int, first_pair: Ints, first: Ints, successor: Ints, side: Ints, most: int, border: Ints
) -> None:
    """Where a transition crosses, its target is on the border. That also puts last any state that all others go to.

    It stops once it has marked more than the `most` that are of use.
    """
    for state in range(unsigned(begin), unsigned(end)):
        if most < 0:
            return
        own = side[state]
        for k in range(first[first_pair[state]], first[first_pair[state + ONE]]):
            short_loop()
            if side[successor[k]] != own and not border[successor[k]]:
                border[successor[k]] = 1
                most -= 1


@kernel
def _arrange(sequence: Ints, side: Ints, border: Ints, inner: int, order: Ints, place: Ints) -> int:
    """Returns the size of the first half."""
    rising, falling, last = 0, inner, inner
    for state in sequence:
        if border[state]:
            at, last = last, last + 1
        elif side[state]:
            at = falling = falling - 1
        else:
            at, rising = rising, rising + 1
        order[unsigned(at)], place[state] = state, at
    return rising


@kernel
def _invert(begin: int, end: int, order: Ints, place: Ints) -> None:
    for i in range(unsigned(begin), unsigned(end)):
        place[order[i]] = i


@kernel
def _find_parents(
    begin: int,
    end: int,
    first_pair: Ints,
    first: Ints,
    successor: Ints,
    place: Ints,
    bands: Ints,
    parent: Ints,
    size: Ints,
) -> None:
    """A place's parent is the earliest one in its band that it leads to.

    Those within one move of the band's start are roots, and their own parents, so that tiles keep runs of the order.
    """
    for state in range(unsigned(begin), unsigned(end)):
        own, band = signed_int(place[state]), len(bands) - 2
        while band and own < bands[band]:
            band -= 1
        start, stop, earliest, latest = bands[band], bands[band + 1], own, own
        for k in range(first[first_pair[state]], first[first_pair[state + ONE]]):
            short_loop()
            other = signed_int(place[successor[k]])
            other = other if start <= other < stop else own
            earliest, latest = min(earliest, other), max(latest, other)
        parent[unsigned(own)] = own if latest - own > own - start else earliest
        size[unsigned(own)] = 1


@kernel
def _cut_lengthwise(
    first_tile: int, end_tile: int, cuts: Ints, order: Ints, parent: Ints, size: Ints, cursors: Ints, tiled: Ints
) -> None:
    """Share out a band's places by their depth-first numbers in the parents' trees, so that branches stay whole."""
    begin, end = cuts[first_tile], cuts[end_tile]
    for back in range(end - 1, begin - 1, -1):
        if parent[unsigned(back)] < back:
            size[parent[unsigned(back)]] += size[unsigned(back)]
    for_roots, tile = unsigned(begin), first_tile
    for i in range(unsigned(begin), unsigned(end)):  # a size, once used, gives way to the next child's number
        if parent[i] < i:
            number = unsigned(size[parent[i]])
            size[parent[i]] += size[i]
        else:
            number, for_roots = for_roots, for_roots + size[i]
        size[i] = number + ONE
        while number < unsigned(cuts[tile]):
            tile -= 1
        while number >= unsigned(cuts[tile + 1]):
            tile += 1
        tiled[unsigned(cursors[tile, 0])] = order[i]
        cursors[tile, 0] += 1
