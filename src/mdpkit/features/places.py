"""A feature with a curve of its own for each place: a cell of a map, a node of a network, or a day of the year.

Places are too many to have columns of their own, as modes do, so their curves are fitted beforehand. A curve is a
constant plus a broken line in each other part of the state. An array of places begins with three rows that end with the
`Terms`. Then each place has a row: its value in each part, or NaN where the part has no say; its constant; and a factor
for each term. A state that is at no place counts as at the nearest value of each part.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from mdpkit.features.builders import Builtin
from mdpkit.features.builtin import PLACES, Block
from mdpkit.runtime.jit import Floats, Ints, frozen

NO_PLACES = frozen(np.empty((0, 0)))
NAME = "by place"
_FIRST = 3  # row of a place


class Terms(NamedTuple):
    """A curve's, after its constant: max(a part of the state, a knot) - a centre. A knot of -inf gives a line."""

    axes: Ints
    knots: Floats
    centres: Floats

    @property
    def width(self) -> int:
        return 1 + len(self.axes)

    def at(self, points: Floats) -> Floats:
        return np.column_stack([np.ones(len(points)), np.maximum(points[:, self.axes], self.knots) - self.centres])


class Map(NamedTuple):
    """Its places are all combinations of the `levels`, numbered as `tile_of` does."""

    levels: list[Floats]
    """The values of each part, or a lone NaN."""

    @classmethod
    def of(cls, points: Floats, axes: tuple[int, ...]) -> "Map":
        return cls([np.unique(values if axis in axes else np.nan) for axis, values in enumerate(points.T)])

    @property
    def shape(self) -> list[int]:
        return list(map(len, self.levels))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def tiling(self) -> tuple[Ints, Floats]:
        """The number of edges of each part, and all the edges."""
        edges = [np.r_[-np.inf, cuts_between(own), np.inf] for own in self.levels]
        return np.array(self.shape) + 1, np.concatenate(edges)

    def numbers(self, points: Floats) -> Ints:
        """Of the points' places."""
        numbers = np.zeros(len(points), np.int64)
        for own, values in zip(self.levels, points.T, strict=True):
            if len(own) > 1:
                numbers = numbers * len(own) + np.searchsorted(cuts_between(own), values, side="right")
        return numbers

    def places(self, terms: Terms, curves: Floats) -> Floats:
        rows = np.hstack([list(itertools.product(*self.levels)), curves])
        return np.vstack([np.pad(np.array(terms), ((0, 0), (1 + len(self.levels), 0))), rows])


def cuts_between(levels: Floats) -> Floats:
    cuts: Floats = (levels[:-1] + levels[1:]) / 2
    return cuts


def count_places(places: Floats) -> int:
    return len(places[_FIRST:])


def by_place(places: Floats) -> Builtin:
    def blocks(low: Floats, high: Floats, parts: list[str]) -> list[Block]:
        if not len(places):
            return []
        axes, knots, centres = places[:_FIRST, 1 + len(parts) :]
        points, curves = np.hsplit(places[_FIRST:], [len(parts)])
        map_ = Map.of(points, tuple(range(len(parts))))
        if curves.shape != (map_.size, 1 + len(axes)) or not np.isin(axes, range(len(parts))).all():
            raise ValueError("the places do not fit the states")
        counts, edges = map_.tiling()
        ints = [len(axes), 2 * len(axes) + len(edges), *axes.astype(int).tolist(), *counts.tolist()]
        return [Block(PLACES, [NAME], ints, np.r_[knots, centres, edges, curves.ravel()].tolist())]

    return Builtin(blocks, takes_names=True)
