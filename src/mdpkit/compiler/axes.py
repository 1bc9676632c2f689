"""The primitives on a grid with real axes. Compiled code finds a point by arithmetic, as it does in a box of ints."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from mdpkit.compiler.primitives import compiled_for, indexable, label_of, locate, shared, state_at, with_item, words_of
from mdpkit.model.axes import Axis, AxisGrid, axis_length
from mdpkit.runtime.jit import Floats, Ints, frozen, signed_int, unsigned

_BUCKETS_PER_POINT = 2  # only speed rests on it


class Ruler(NamedTuple):
    """One axis: of whole numbers, by its `start` and `step`; or of reals, cut into buckets of equal width."""

    length: int
    start: int
    step: int
    points: Floats
    last_in: Ints
    """The last point before the first bucket, and then the last one up to the end of each bucket."""
    low: float
    high: float
    scale: float
    """Buckets per unit."""
    margin: float
    """See `RealAxis`."""

    @classmethod
    def of(cls, axis: Axis) -> "Ruler":
        if isinstance(axis, range):
            unused = frozen(np.empty(0)), np.empty(0, np.uint32), 0.0, 0.0, 0.0, 0.0
            return cls(axis_length(axis), axis.start, axis.step, *unused)
        scale = _BUCKETS_PER_POINT * (len(axis) - 1) / (axis[-1] - axis[0] or 1)
        buckets = ((axis.points - axis[0]) * scale).astype(np.int64)  # as `_below` rounds it
        last_in = np.r_[0, np.bincount(buckets).cumsum() - 1].astype(np.uint32)
        return cls(len(axis), 0, 1, axis.points, last_in, axis[0], axis[-1], scale, axis.margin)


class AxisIndex(NamedTuple):
    """Only `neighbour` allows for steps in an axis of whole numbers, since a division would slow every `locate`."""

    rulers: tuple[Ruler, ...]

    @classmethod
    def of(cls, grid: AxisGrid) -> "AxisIndex":
        return cls(tuple(map(Ruler.of, grid.axes)))


def _are_real(label: Any) -> Any:
    """For each part, as constants that leave one branch of a test in the machine code."""


@overload(_are_real, strict=False, jit_options={"forceinline": True})
def _(label: Any) -> Any:
    flags = tuple(kind == types.float64 for kind in (label if isinstance(label, types.BaseTuple) else [label]))
    return lambda label: flags


@shared
def _below(ruler: Ruler, x: float) -> int:
    """The last point that is at most x, which lies between the ends."""
    bucket = np.int64((x - ruler.low) * ruler.scale)
    high = np.int64(ruler.last_in[unsigned(bucket + 1)])
    if ruler.points[unsigned(high)] <= x:
        return high  # type: ignore[return-value]
    low = np.int64(ruler.last_in[unsigned(bucket)])
    while high - low > 1:
        middle = (low + high) >> 1
        if ruler.points[unsigned(middle)] <= x:
            low = middle
        else:
            high = middle
    return low  # type: ignore[return-value]


@shared
def _real_position(ruler: Ruler, x: float) -> int:
    """Or -1. As a rule, a point is the last in its bucket, which takes a few instructions to confirm."""
    inside = x if x > ruler.low else ruler.low
    inside = inside if inside < ruler.high else ruler.high
    position = unsigned(ruler.last_in[unsigned(np.int64((inside - ruler.low) * ruler.scale) + 1)])
    if ruler.points[position] == x:
        return signed_int(position)
    below = _below(ruler, inside)
    return below if ruler.points[unsigned(below)] == x else -1


@compiled_for(state_at, AxisIndex)
def _(index: AxisIndex, i: int, like: Any) -> Any:
    words, real = words_of(like), _are_real(like)
    rest = unsigned(i)
    for axis in range(len(words) - 1, -1, -1):
        ruler = index.rulers[axis]
        rest, step = divmod(rest, unsigned(ruler.length))
        word = words_of(ruler.points[step])[0] if real[axis] else ruler.start + np.int64(step)
        words = with_item(words, axis, word)
    return label_of(words, like)


@compiled_for(locate, AxisIndex)
def _(index: AxisIndex, state: Any) -> Any:
    words, numbers, real = words_of(state), indexable(state), _are_real(state)
    position = 0
    inside = True
    for axis in range(len(words)):
        ruler = index.rulers[axis]
        step = _real_position(ruler, numbers[axis]) if real[axis] else words[axis] - ruler.start
        inside &= unsigned(step) < unsigned(ruler.length)
        position = position * ruler.length + step
    return position if inside else -1


def neighbour(grid: Any, state: Any, clip: bool, number: int) -> tuple[float, Any, int]:
    """One of the points among which a state is shared: its share, the point, and how many there are."""
    shares = grid.shares(state, clip)
    if not shares:
        raise ValueError("off the grid")
    share, position = shares[number]
    return share, grid[position], len(shares)


@compiled_for(neighbour)
def _(grid: AxisIndex, state: Any, clip: bool, number: int) -> Any:
    words, numbers, real = words_of(state), indexable(state), _are_real(state)
    share, count = 1.0, 1
    for axis in range(len(words)):
        ruler = grid.rulers[axis]
        if real[axis]:
            if not (clip or ruler.low - ruler.margin <= numbers[axis] <= ruler.high + ruler.margin):
                raise ValueError("off the grid")
            x = min(max(numbers[axis], ruler.low), ruler.high)
            below = _below(ruler, x)
            point = low = ruler.points[unsigned(below)]
            if low != x:
                high = ruler.points[unsigned(below + 1)]
                point = high if number & count else low
                share *= (x - low if number & count else high - x) / (high - low)
                count *= 2
            word = words_of(point)[0]
        else:
            word = words[axis]
            if clip:
                word = min(max(word, ruler.start), ruler.start + ruler.step * (ruler.length - 1))
            if (word - ruler.start) % ruler.step or not 0 <= word - ruler.start < ruler.step * ruler.length:
                raise ValueError("off the grid")
        words = with_item(words, axis, word)
    return share, label_of(words, state), count
