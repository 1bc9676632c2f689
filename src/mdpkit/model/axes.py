"""Grids with axes of real numbers, and how a state between their points is shared among them."""

import bisect
import itertools
import math
import numbers
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mdpkit.errors import ModelError, UnknownLabelError
from mdpkit.model.labels import Labels, plain
from mdpkit.runtime.jit import Array, Floats, Ints, frozen

# What counts as mere rounding. Only what is refused rests on these.
_ROUNDING = 1e-12  # the distance beyond an end, relative to the size of the axis's numbers
_NEGLIGIBLE_SHARE = 1e-9  # of a label that names a point, the share of all other points


class RealAxis:
    """Increasing real numbers. Like a range, it can be indexed and searched."""

    def __init__(self, points: Floats) -> None:
        self.points = frozen(np.asarray(points, float) + 0.0)  # a copy, and without -0.0
        self._listed: list[float] = self.points.tolist()
        self.margin = _ROUNDING * max(abs(self[0]), abs(self[-1]))

    def __len__(self) -> int:
        return len(self._listed)

    def __getitem__(self, position: int) -> float:
        return self._listed[position]

    def __contains__(self, x: Any) -> bool:
        return isinstance(x, numbers.Real) and self[bisect.bisect_right(self._listed, float(x)) - 1] == x

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RealAxis) and self._listed == other._listed

    def __hash__(self) -> int:
        return hash(len(self))

    def __repr__(self) -> str:
        return f"{len(self):,} points from {self[0]!r} to {self[-1]!r}"

    def shares(self, x: float, clip: bool) -> list[tuple[float, int]]:
        """As `AxisGrid.shares`. `compiler.axes` does the same arithmetic."""
        if math.isnan(x) or not (clip or self[0] - self.margin <= x <= self[-1] + self.margin):
            return []
        x = min(max(x, self[0]), self[-1])
        below = bisect.bisect_right(self._listed, x) - 1
        if self[below] == x:
            return [(1.0, below)]
        low, high = self[below], self[below + 1]
        return [((high - x) / (high - low), below), ((x - low) / (high - low), below + 1)]


Axis = range | RealAxis


def axes_of(grid: Any) -> tuple[list[Axis], bool]:
    """From `grid=`: its axes, rising, and whether the states are tuples."""
    is_tuple = isinstance(grid, tuple) or (isinstance(grid, list) and not any(isinstance(x, float) for x in grid))
    axes = [_axis_of(given) for given in (grid if is_tuple else [grid])]
    if not axes or not all(axes):
        raise ModelError(
            "The grid's size must be a whole number from 1 up, a range or an increasing array of reals, or a tuple of "
            f"them; got {grid!r}."
        )
    return [axis for axis in axes if axis], is_tuple


def _axis_of(given: Any) -> Axis | None:
    if isinstance(given, int | np.integer):
        return range(given)
    if isinstance(given, range):
        return given if given.step > 0 else given[::-1]
    try:
        points = np.asarray(given)
    except ValueError:  # ragged
        return None
    if points.ndim != 1 or points.dtype.kind not in "iuf" or not len(points):
        return None
    if not np.isfinite(points).all():
        raise ModelError(f"An axis of the grid has the point {points[~np.isfinite(points)][0]}. Give finite numbers.")
    gaps = np.diff(points.astype(float))
    if (gaps <= 0).any():
        before, after = points[(gaps <= 0).argmax() :][:2]
        raise ModelError(f"An axis of the grid has {after} after {before}. Give its points once each, increasing.")
    if points.dtype.kind != "f" and (gaps == 1).all():  # no whole number lies between them
        return range(int(points[0]), int(points[-1]) + 1)
    return RealAxis(points)


def axis_length(axis: Axis) -> int:
    """`len` fails beyond 64 bits."""
    return (axis[-1] - axis[0]) // axis.step + 1 if isinstance(axis, range) else len(axis)


def _shares_on(axis: Axis, part: Any, clip: bool) -> list[tuple[float, int]]:
    if not isinstance(part, numbers.Real | np.bool_):
        return []
    if isinstance(axis, RealAxis):
        return axis.shares(float(part), clip)
    nearest: Any = min(max(plain(part), axis[0]), axis[-1]) if clip else part
    return [(1.0, axis.index(int(nearest)))] if nearest % 1 == 0 and int(nearest) in axis else []


class AxisGrid(Labels):
    """All the points of some axes, in lexicographic order. As an array, n tuples of d parts are (n, d) floats."""

    def __init__(self, axes: Sequence[Axis], example: Any, fields: Sequence[str] | None) -> None:
        """The `example` shows whether a label is a number, a tuple or a named tuple."""
        self.axes, self.example = list(axes), example
        self.fields = tuple(fields or getattr(example, "_fields", ())) or None
        self.shape = tuple(map(axis_length, axes))
        self.has_steps = any(isinstance(axis, range) and axis.step != 1 for axis in axes)
        super().__init__("state", math.prod(self.shape))

    def shares(self, label: Any, clip: bool = False) -> list[tuple[float, int]]:
        """The positions of the points around a label, each with its weight in linear interpolation.

        There are none if it is off the grid. With `clip`, a part beyond the end of its axis counts as at that end.
        """
        parts = label if isinstance(label, tuple) else (label,)
        if len(parts) != len(self.axes) or isinstance(label, tuple) != isinstance(self.example, tuple):
            return []
        found = [(1.0, 0)]
        for axis, length, part in zip(self.axes, self.shape, parts, strict=True):
            own = _shares_on(axis, part, clip)
            found = [(share * weight, position * length + i) for weight, i in own for share, position in found]
        return found

    def around(self, label: Any) -> list[tuple[float, int]]:
        if not (found := self.shares(plain(label))):
            raise UnknownLabelError(self.describe_unknown(label))
        return found

    def describe_unknown(self, label: object) -> str:
        return f"The model has no state {label!r}. Its grid has {self.describe_axes()}."

    def describe_axes(self) -> str:
        return " by ".join(map(repr, self.axes))

    def __getitem__(self, position: int | np.integer[Any]) -> Any:
        parts, rest = [], int(position)
        for axis, length in zip(reversed(self.axes), reversed(self.shape), strict=True):
            rest, i = divmod(rest, length)
            parts.append(axis[i])
        return self._label(parts[::-1])

    def _label(self, parts: Sequence[Any]) -> Any:
        return getattr(self.example, "_make", tuple)(parts) if isinstance(self.example, tuple) else parts[0]

    def coordinates(self, positions: Ints) -> list[Array]:
        steps = np.unravel_index(positions.astype(np.int64), self.shape)
        return [
            axis.start + axis.step * i if isinstance(axis, range) else axis.points[i]
            for axis, i in zip(self.axes, steps, strict=True)
        ]

    @cached_property
    def array(self) -> Array:
        return frozen(self.take(np.arange(len(self))))

    def take(self, positions: Ints) -> Array:
        coordinates = self.coordinates(positions)
        return np.column_stack(coordinates) if isinstance(self.example, tuple) else coordinates[0]

    def listed(self, positions: Ints) -> list[Any]:
        return list(map(self._label, zip(*(part.tolist() for part in self.coordinates(positions)), strict=True)))

    def flat(self, positions: Ints) -> Array:
        is_tuple = isinstance(self.example, tuple)
        return np.fromiter(self.listed(positions), object, len(positions)) if is_tuple else self.take(positions)

    def columns(self, positions: Ints) -> dict[str, Array]:
        unnamed = [f"state_{i}" for i in range(len(self.axes))] if isinstance(self.example, tuple) else ["state"]
        return dict(zip(self.fields or unnamed, self.coordinates(positions), strict=True))

    def extremes(self) -> Ints:
        """The first and the last point, and the corners next to them."""
        ends = np.subtract(self.shape, 1)
        corners = [ends * 0, ends, *itertools.chain(np.diag(ends), ends - np.diag(ends))]
        return np.unique(np.ravel_multi_index(tuple(np.transpose(corners)), self.shape))

    def positions(self, labels: Array) -> Ints:
        return np.fromiter(map(self._find, labels.tolist()), np.int64, len(labels))

    def _find(self, label: Any) -> int:
        """A point that is missed only by rounding, as 0.3 may miss one of `linspace`, is found."""
        share, position = max(self.shares(plain(label)), default=(0.0, -1))
        return position if share >= 1 - _NEGLIGIBLE_SHARE else -1
