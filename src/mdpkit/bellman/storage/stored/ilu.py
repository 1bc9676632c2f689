"""A diagonal incomplete LU factorisation of I - αP, which is exact on triangular and tridiagonal chains.

With each row divided by its pivot, the matrix is D - L - U - C, and its approximate factors are (I - L)(I - U). The
coupling C has the entries that lead to another thread's or another rank's part of the states, so that the parts can be
solved at once. Eisenstat's trick (1981) applies Â = (I - L)⁻¹(D - L - U - C)(I - U)⁻¹ for the price of the two
triangular solves and C. Entries are kept as one flat list of (row, column, weight), since a loop per row would spend
its time on mispredicted branches.
"""

from collections.abc import Callable
from typing import cast

import numpy as np

from mdpkit.bellman.storage.stored.ordering import Ordering
from mdpkit.bellman.storage.stored.partition import direction, through
from mdpkit.model.rows import Rows, offsets
from mdpkit.runtime.hardware import prefetch, short_loop
from mdpkit.runtime.jit import ONE, Array, Floats, Ints, inlinable_kernel, inlined, kernel, signed_int, unsigned
from mdpkit.runtime.memory import empty

# Only speed rests on these.
_NO_FILL = 1e-14  # dropped fill up to which the factors count as exact
_COUPLING_SHARE = 0.6  # how far the coupling is compensated, beside dropped fill
_ROWS_AHEAD = 12  # that are prefetched
_SHORTEST_SEARCH = cast(int, np.uint64(3))  # a loop of fixed length is predicted right
_LONGEST_SEARCH = 32  # a longer row is not searched for its way back, which only makes a pivot a little too large

# A part's spans: where its places begin, and its entries of L, of U and of C. Each is followed by where they end.
_PLACES, _LOWER, _UPPER, _COUPLING = 0, 2, 4, 6


class IncompleteLU:
    """Vectors in preconditioned form go by the places of an ordering. Its parts are done at once, its border alone."""

    def __init__(self, n: int, rows: Rows) -> None:
        self._inverse_pivot, self._diagonal, self._scratch = empty(n), empty(n), empty(n)
        self._upper_span = empty((n, 2), rows.first.dtype)
        self._entries: tuple[Ints, Floats] = empty((0, 2), rows.successor.dtype), empty(0)
        self.patience, self.exact = 0, False

    def factor(
        self, rows: tuple[Array, ...], discount: float, ordering: Ordering, stride: int = 0, *, by_place: bool = False
    ) -> None:
        """`rows` are (low, high, successor, probability), by state or place. With a `stride`, no row is longer."""
        self._partition = partition = ordering.partition
        self.patience = ordering.patience
        cuts = partition.cuts[:-1] if partition.coupled else partition.cuts  # coupled parts have no border
        order, place = (None, None) if by_place else (partition.order, partition.place)
        # Each part has room for all its entries, which L fills from the front and U from the back, and as much for C.
        room = np.diff(cuts) * stride if stride else partition.on_all(_count, cuts, order, *rows[:2])
        starts = offsets(np.multiply(room, 2 if partition.coupled else 1))
        if starts[-1] > len(self._entries[1]):  # pages that are never written cost nothing
            size = int(starts[-1]) * 5 // 4
            self._entries = empty((size, 2), self._entries[0].dtype), empty(size)
        middles = starts[:-1] + room
        spans = np.column_stack([cuts[:-1], cuts[1:], starts[:-1], starts[:-1], *[middles] * 4]).astype(np.int64)
        self._factors = spans, *self._entries
        matrix = order, place, *rows, discount, ordering.compensation
        figures = self._upper_span, self._scratch, self._inverse_pivot, self._diagonal
        dropped = partition.on_all(_factor, *self._factors, partition.coupled, partition.ghosts, *matrix, *figures)
        partition.on_all(_scale, *self._factors, self._inverse_pivot, self._diagonal)
        self.exact = max(dropped) <= _NO_FILL and not np.diff(spans[:, _COUPLING:]).any()

    def transform(self, residual: Floats) -> Floats:
        out = empty(len(residual))
        self._partition.on_all(_enter, *self._factors, self._partition.order, self._inverse_pivot, residual, out)
        return out

    def apply(self, y: Floats, out: Floats, exchange: Callable[[Floats], object] | None = None) -> None:
        """C needs all of (I - U)⁻¹y. With several ranks, an `exchange` fills in that vector's ghosts."""
        partition, factors = self._partition, self._factors
        t, w = (self._scratch, out) if partition.coupled else (out, self._scratch)
        in_one_go = not (partition.coupled or exchange)
        partition.on_border(_backward, *factors, y, t)
        if not in_one_go:
            partition.on_parts(_backward, *factors, y, t)
        if exchange:
            exchange(t)
        partition.on_parts(_forward, *factors, in_one_go, self._diagonal, y, t, w, out, self._scratch)
        partition.on_border(_forward, *factors, False, self._diagonal, y, t, w, out, self._scratch)

    @property
    def place(self) -> Ints:
        return self._partition.place

    def recover(self, y: Floats) -> Floats:
        x = empty(len(y))
        arguments = *self._factors, self._partition.order, y, self._scratch, x
        self._partition.on_border(_leave, *arguments)
        self._partition.on_parts(_leave, *arguments)
        return x

    def solve_transposed(self, residual: Floats) -> Floats:
        """The factors' guess at the x with (I - αP)ᵀx = residual: all the steps of a solve, in reverse."""
        partition, t = self._partition, residual[self._partition.order]
        if partition.coupled:
            partition.on_parts(_transposed, *self._factors, t)
        else:  # both halves would write to the border
            _transposed(0, partition.parts + 1, *self._factors, t)
        x: Floats = (t * self._inverse_pivot)[partition.place]
        return x


@kernel
def _count(part: int, _: int, cuts: Ints, order: Ints | None, low: Ints, high: Ints) -> int:
    """A part's entries."""
    count = 0
    for i in range(cuts[part], cuts[part + 1]):
        count += signed_int(high[through(order, i)] - low[through(order, i)])
    return count


@kernel
def _factor(
    part: int,
    _: int,
    spans: Ints,
    position: Ints,
    weight: Floats,
    coupled: bool,
    ghosts: int,
    order: Ints | None,
    place: Ints | None,
    low: Ints,
    high: Ints,
    successor: Ints,
    probability: Floats,
    discount: float,
    compensation: float,
    upper_span: Ints,
    upper_sum: Floats,
    pivot: Floats,
    diagonal: Floats,
) -> float:
    """Sort the entries into L, U and C, and find the pivots. Returns how much fill is dropped."""
    span = spans[part]
    begin, end = _span(span, _PLACES)
    front = lower = unsigned(span[_LOWER])
    upper = coupling = unsigned(span[_COUPLING])
    nearest = max(begin, unsigned(ghosts))  # of the places that L and U may lead to
    rising = direction(order, span[_PLACES], span[_PLACES + 1]) > 0  # a solve waits least if the nearest place is last
    for i in range(begin, end):
        if i + unsigned(2 * _ROWS_AHEAD) < end:
            far, near = through(order, i + unsigned(2 * _ROWS_AHEAD)), through(order, i + unsigned(_ROWS_AHEAD))
            prefetch(low, far)
            prefetch(high, far)
            prefetch(successor, low[near])
            prefetch(probability, low[near])
        own, onward, outward = 1.0, 0.0, 0.0  # the diagonal entry, and the sums of those in U and in C
        upper_span[i, 1] = upper
        first, stop = unsigned(low[through(order, i)]), unsigned(high[through(order, i)])
        for count in range(stop - first):
            short_loop()
            k = first + count if rising else stop - ONE - count
            j, entry = through(place, successor[k]), discount * probability[k]
            if coupled and not nearest <= j < end and j != i:
                position[coupling, 0], position[coupling, 1], weight[coupling] = i, j, entry
                coupling += ONE
                outward += entry
                continue
            slot = lower if j < i else upper - ONE  # free in any case, so a self-loop may scribble on it
            position[slot, 0], position[slot, 1], weight[slot] = i, j, entry
            lower, upper = lower + unsigned(j < i), upper - unsigned(j > i)
            own, onward = own - entry * (j == i), onward + entry * (j > i)
        diagonal[i], upper_sum[i], upper_span[i, 0] = own, onward, upper
        pivot[i] = own - compensation * _COUPLING_SHARE * outward
    span[_LOWER + 1], span[_UPPER], span[_COUPLING + 1] = lower, upper, coupling
    dropped = 0.0
    for k in range(front, lower):
        i, j = position[k, 0], position[k, 1]
        way_back, length = 0.0, unsigned(upper_span[j, 1] - upper_span[j, 0])
        for step in range(max(length, _SHORTEST_SEARCH) if length <= _LONGEST_SEARCH else unsigned(0)):
            short_loop()
            other = upper_span[j, 0] + step if step < length else k
            way_back += weight[other] * (position[other, 1] == i)
        fill = weight[k] * (upper_sum[j] - way_back)
        returning = weight[k] * way_back + compensation * fill
        dropped += abs(fill)
        pivot[i] = max(pivot[i] - returning / pivot[j], 1 - discount)
    return dropped


@inlined
def _span(span: Ints, which: int) -> tuple[int, int]:
    return unsigned(span[which]), unsigned(span[which + 1])


@kernel
def _scale(part: int, _: int, spans: Ints, position: Ints, weight: Floats, pivot: Floats, diagonal: Floats) -> None:
    """Divide each row by its pivot, and leave the pivots inverted."""
    for i in range(*_span(spans[part], _PLACES)):
        pivot[i] = 1 / pivot[i]
        diagonal[i] *= pivot[i]
    for which in (_LOWER, _UPPER, _COUPLING):
        for k in range(*_span(spans[part], which)):
            weight[k] *= pivot[position[k, 0]]


@inlined
def _substitute(span: Ints, which: int, position: Ints, weight: Floats, x: Floats) -> None:
    for k in range(*_span(span, which)):
        x[position[k, 0]] += weight[k] * x[position[k, 1]]


@kernel
def _transposed(first: int, end: int, spans: Ints, position: Ints, weight: Floats, x: Floats) -> None:
    """x ← (I - L)⁻ᵀ(I - U)⁻ᵀx, on some parts."""
    for part in range(first, end):
        for k in range(spans[part, _UPPER + 1] - 1, spans[part, _UPPER] - 1, -1):
            x[position[k, 1]] += weight[k] * x[position[k, 0]]
    for part in range(end - 1, first - 1, -1):
        for k in range(spans[part, _LOWER + 1] - 1, spans[part, _LOWER] - 1, -1):
            x[position[k, 1]] += weight[k] * x[position[k, 0]]


@inlinable_kernel
def _backward(part: int, _: int, spans: Ints, position: Ints, weight: Floats, y: Floats, t: Floats) -> None:
    """t ← (I - U)⁻¹y"""
    for i in range(*_span(spans[part], _PLACES)):
        t[i] = y[i]
    _substitute(spans[part], _UPPER, position, weight, t)


@kernel
def _enter(
    part: int, _: int, spans: Ints, position: Ints, weight: Floats, order: Ints, scale: Floats, r: Floats, out: Floats
) -> None:
    """out ← (I - L)⁻¹r, scaled and put in order."""
    for i in range(*_span(spans[part], _PLACES)):
        out[i] = r[order[i]] * scale[i]
    _substitute(spans[part], _LOWER, position, weight, out)


@kernel
def _leave(
    part: int, end: int, spans: Ints, position: Ints, weight: Floats, order: Ints, y: Floats, t: Floats, x: Floats
) -> None:
    """x ← (I - U)⁻¹y, by state."""
    _backward(part, end, spans, position, weight, y, t)
    for i in range(*_span(spans[part], _PLACES)):
        x[order[i]] = t[i]


@kernel
def _forward(
    part: int,
    end: int,
    spans: Ints,
    position: Ints,
    weight: Floats,
    backward_first: bool,
    diagonal: Floats,
    y: Floats,
    t: Floats,
    w: Floats,
    out: Floats,
    other: Floats,
) -> None:
    """w ← (I - L)⁻¹(y + (D - 2I - C)t), and then out ← t + w, which is Ây if t is (I - U)⁻¹y.

    `out` is one of t and w. The `other` is left for other parts to read.
    """
    span = spans[part]
    if backward_first:
        _backward(part, end, spans, position, weight, y, t)
    for i in range(*_span(span, _PLACES)):
        w[i] = y[i] + (diagonal[i] - 2) * t[i]
    for k in range(*_span(span, _COUPLING)):
        w[position[k, 0]] -= weight[k] * t[position[k, 1]]
    _substitute(span, _LOWER, position, weight, w)
    for i in range(*_span(span, _PLACES)):
        out[i] += other[i]
