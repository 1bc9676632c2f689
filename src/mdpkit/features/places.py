"""A feature with a curve of its own for each place: a cell of a map, a node of a network, or a day of the year.

Places are too many to have columns of their own, as modes do, so their curves are fitted beforehand. An array of places
has a row for each: its value in each part of the state, or NaN where the part has no say; a constant; a factor for each
part; and one for each part's square. Any other state counts as at the nearest value of each part.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from mdpkit.features.builders import Builtin
from mdpkit.features.builtin import PLACES, Block
from mdpkit.runtime.jit import Floats, Ints, frozen

NO_PLACES = frozen(np.empty((0, 0)))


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
        edges = [np.r_[-np.inf, (own[:-1] + own[1:]) / 2, np.inf] for own in self.levels]
        return np.array(self.shape) + 1, np.concatenate(edges)

    def numbers(self, points: Floats) -> Ints:
        """Of the points' places."""
        numbers = np.zeros(len(points), np.int64)
        for own, values in zip(self.levels, points.T, strict=True):
            if len(own) > 1:
                numbers = numbers * len(own) + np.searchsorted((own[:-1] + own[1:]) / 2, values, side="right")
        return numbers

    def places(self, curves: Floats) -> Floats:
        return np.hstack([list(itertools.product(*self.levels)), curves])


def by_place(places: Floats) -> Builtin:
    def blocks(low: Floats, high: Floats, parts: list[str]) -> list[Block]:
        if not len(places):
            return []
        points, curves = np.hsplit(places, [len(parts)])
        map_ = Map.of(points, tuple(range(len(parts))))
        if curves.shape != (map_.size, 1 + 2 * len(parts)):
            raise ValueError("the places do not fit the states")
        counts, edges = map_.tiling()
        return [Block(PLACES, ["by place"], [len(edges), *counts.tolist()], np.r_[edges, curves.ravel()].tolist())]

    return Builtin(blocks, takes_names=True)
