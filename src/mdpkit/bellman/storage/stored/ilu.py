"""A diagonal incomplete LU factorisation of I - αP, which is exact on triangular and tridiagonal chains.

With each row divided by its pivot, the matrix is D - L - U, and its approximate factors are (I - L)(I - U). Eisenstat's
trick (1981) applies Â = (I - L)⁻¹(D - L - U)(I - U)⁻¹ for the price of the two triangular solves alone. Entries are
kept as one flat list of (row, column, weight), since a loop per row would spend its time on mispredicted branches.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from mdpkit.bellman.storage.stored.ordering import Ordering
from mdpkit.model.rows import Rows, offsets
from mdpkit.runtime.hardware import prefetch, short_loop
from mdpkit.runtime.jit import ONE, Array, Floats, Ints, inlinable_kernel, inlined, kernel, signed_int, unsigned
from mdpkit.runtime.memory import empty

# Only speed rests on these.
_NO_FILL = 1e-14  # dropped fill up to which the factors count as exact
_ROWS_AHEAD = 12  # that are prefetched
_SHORTEST_SEARCH = cast(int, np.uint64(3))  # a loop of fixed length is predicted right
_LONGEST_SEARCH = 32  # a longer row is not searched for its way back, which only makes a pivot a little too large

Spans = tuple[int, ...]
"""Where a part's places begin and end, then its entries of L, and then its entries of U."""


class IncompleteLU:
    """Vectors in preconditioned form go by the places of an ordering. Its halves are done at once, its border alone."""

    def __init__(self, n: int, rows: Rows) -> None:
        self._inverse_pivot, self._diagonal, self._scratch = empty(n), empty(n), empty(n)
        self._upper_span = empty((n, 2), rows.first.dtype)
        self._entries: tuple[Ints, Floats] = empty((0, 2), rows.successor.dtype), empty(0)
        self.patience, self.exact = 0, False

    def factor(self, rows: tuple[Array, ...], discount: float, ordering: Ordering, stride: int = 0) -> None:
        """`rows` are (low, high, successor, probability). If there is a `stride`, no row is longer."""
        self._ordering, self.patience, cuts = ordering, ordering.patience, ordering.cuts
        self.exact = True  # until some part drops fill
        # Each part has room for all its entries, which L fills from the front and U from the back.
        starts = np.array(cuts) * stride if stride else offsets((rows[1] - rows[0])[ordering.order])[list(cuts)]
        if starts[-1] > len(self._entries[1]):  # pages that are never written cost nothing
            size = int(starts[-1]) * 5 // 4
            self._entries = empty((size, 2), self._entries[0].dtype), empty(size)
        matrix: Any = ordering.order, ordering.place, *rows, discount, ordering.compensation
        factors: Any = *self._entries, self._upper_span, self._scratch, self._inverse_pivot, self._diagonal

        def factor_part(part: int) -> Spans:
            low, high = starts[part : part + 2].tolist()
            lower_end, upper_begin, dropped = _factor(cuts[part], cuts[part + 1], low, high, *matrix, *factors)
            if dropped > _NO_FILL:
                self.exact = False
            return *cuts[part : part + 2], low, lower_end, upper_begin, high

        self._parts = [(part, *self._entries) for part in (*ordering.on_halves(factor_part), factor_part(2))]
        self._on_halves(_scale, self._inverse_pivot, self._diagonal)
        _scale(*self._parts[2], self._inverse_pivot, self._diagonal)

    def transform(self, residual: Floats) -> Floats:
        out = empty(len(residual))
        arguments = self._ordering.order, self._inverse_pivot, residual, out
        self._on_halves(_enter, *arguments)
        _enter(*self._parts[2], *arguments)
        return out

    def apply(self, y: Floats, out: Floats) -> None:
        _backward(*self._parts[2], y, out)
        self._on_halves(_apply, True, self._diagonal, y, out, self._scratch)
        _apply(*self._parts[2], False, self._diagonal, y, out, self._scratch)

    def apply_around(self, y: Floats, out: Floats, between: Callable[[], object]) -> None:
        """`apply`, with a call between its two triangular solves."""
        _backward(*self._parts[2], y, out)
        self._on_halves(_backward, y, out)
        between()
        self._on_halves(_apply, False, self._diagonal, y, out, self._scratch)
        _apply(*self._parts[2], False, self._diagonal, y, out, self._scratch)

    @property
    def place(self) -> Ints:
        return self._ordering.place

    def recover(self, y: Floats) -> Floats:
        x = empty(len(y))
        arguments = self._ordering.order, y, self._scratch, x
        _leave(*self._parts[2], *arguments)
        self._on_halves(_leave, *arguments)
        return x

    def solve_transposed(self, residual: Floats) -> Floats:
        """The factors' guess at the x with (I - αP)ᵀx = residual: all the steps of a solve, in reverse."""
        t = residual[self._ordering.order]
        for spans, position, weight in self._parts:
            _substitute_transposed(spans[4], spans[5], position, weight, t)
        for spans, position, weight in reversed(self._parts):
            _substitute_transposed(spans[2], spans[3], position, weight, t)
        x: Floats = (t * self._inverse_pivot)[self._ordering.place]
        return x

    def _on_halves(self, function: Any, *arguments: Any) -> None:
        self._ordering.on_halves(lambda half: function(*self._parts[half], *arguments))


@kernel
def _factor(
    begin: int,
    end: int,
    front: int,
    back: int,
    order: Ints,
    place: Ints,
    low: Ints,
    high: Ints,
    successor: Ints,
    probability: Floats,
    discount: float,
    compensation: float,
    position: Ints,
    weight: Floats,
    upper_span: Ints,
    upper_sum: Floats,
    pivot: Floats,
    diagonal: Floats,
) -> tuple[int, int, float]:
    """Sort the entries into L and U, and find the pivots and how much fill is dropped."""
    lower, upper = unsigned(front), unsigned(back)
    for i in range(unsigned(begin), unsigned(end)):
        if i + unsigned(2 * _ROWS_AHEAD) < end:
            prefetch(low, order[i + unsigned(2 * _ROWS_AHEAD)])
            prefetch(high, order[i + unsigned(2 * _ROWS_AHEAD)])
            prefetch(successor, low[order[i + unsigned(_ROWS_AHEAD)]])
            prefetch(probability, low[order[i + unsigned(_ROWS_AHEAD)]])
        own, onward = 1.0, 0.0  # the diagonal entry, and the sum of those in U
        upper_span[i, 1] = upper
        for k in range(low[order[i]], high[order[i]]):
            short_loop()
            j, entry = unsigned(place[successor[k]]), discount * probability[k]
            slot = lower if j < i else upper - ONE  # free in any case, so a self-loop may scribble on it
            position[slot, 0], position[slot, 1], weight[slot] = i, j, entry
            lower, upper = lower + unsigned(j < i), upper - unsigned(j > i)
            own, onward = own - entry * (j == i), onward + entry * (j > i)
        pivot[i], diagonal[i], upper_sum[i], upper_span[i, 0] = own, own, onward, upper
    dropped = 0.0
    for k in range(unsigned(front), lower):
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
    return signed_int(lower), signed_int(upper), dropped


@kernel
def _scale(part: Spans, position: Ints, weight: Floats, pivot: Floats, diagonal: Floats) -> None:
    """Divide each row by its pivot, and leave the pivots inverted."""
    for i in range(unsigned(part[0]), unsigned(part[1])):
        pivot[i] = 1 / pivot[i]
        diagonal[i] *= pivot[i]
    for begin, end in (part[2:4], part[4:6]):
        for k in range(unsigned(begin), unsigned(end)):
            weight[k] *= pivot[position[k, 0]]


@inlined
def _substitute(begin: int, end: int, position: Ints, weight: Floats, x: Floats) -> None:
    for k in range(unsigned(begin), unsigned(end)):
        x[position[k, 0]] += weight[k] * x[position[k, 1]]


@kernel
def _substitute_transposed(begin: int, end: int, position: Ints, weight: Floats, x: Floats) -> None:
    for k in range(end - 1, begin - 1, -1):
        x[position[k, 1]] += weight[k] * x[position[k, 0]]


@inlinable_kernel
def _backward(part: Spans, position: Ints, weight: Floats, y: Floats, out: Floats) -> None:
    """out ← (I - U)⁻¹y"""
    for i in range(unsigned(part[0]), unsigned(part[1])):
        out[i] = y[i]
    _substitute(part[4], part[5], position, weight, out)


@kernel
def _enter(
    part: Spans, position: Ints, weight: Floats, order: Ints, inverse_pivot: Floats, r: Floats, out: Floats
) -> None:
    """out ← (I - L)⁻¹r, scaled and put in order."""
    for i in range(unsigned(part[0]), unsigned(part[1])):
        out[i] = r[order[i]] * inverse_pivot[i]
    _substitute(part[2], part[3], position, weight, out)


@kernel
def _leave(part: Spans, position: Ints, weight: Floats, order: Ints, y: Floats, t: Floats, x: Floats) -> None:
    """x ← (I - U)⁻¹y, by state."""
    _backward(part, position, weight, y, t)
    for i in range(unsigned(part[0]), unsigned(part[1])):
        x[order[i]] = t[i]


@kernel
def _apply(
    part: Spans, position: Ints, weight: Floats, both: bool, diagonal: Floats, y: Floats, t: Floats, w: Floats
) -> None:
    """t ← t + (I - L)⁻¹(y + (D - 2I)t), which is Ây if t was (I - U)⁻¹y. With `both`, that comes first."""
    if both:
        _backward(part, position, weight, y, t)
    for i in range(unsigned(part[0]), unsigned(part[1])):
        w[i] = y[i] + (diagonal[i] - 2) * t[i]
    _substitute(part[2], part[3], position, weight, w)
    for i in range(unsigned(part[0]), unsigned(part[1])):
        t[i] += w[i]
