"""A small neural network as one feature, which is trained beforehand. `layers` tells how it reads a state."""

from typing import NamedTuple

import numpy as np

from mdpkit.features.builders import Builtin
from mdpkit.features.builtin import NEURAL, Block
from mdpkit.features.layers import SECOND, SIZES, Layers
from mdpkit.features.places import cuts_between
from mdpkit.runtime.jit import Array, Floats, frozen
from mdpkit.runtime.lanes import WIDTH, zero_rows

NAME = "neural network"

# Only the quality of a fit rests on these.
_MOST_LEVELS, _MOST_IN_ALL = 1000, 10_000  # beyond its share, a part that has no say in the place has only a size
_FIRST_BIAS, _FIRST_PLACES = 0.5, 0.2  # the deviations of those weights before any training


class Network(NamedTuple):
    weights: Array
    parts: Floats
    """For each part of a state: its centre, its spread, its number of levels, and 1 if it has a say in the place."""
    cuts: Floats
    """Between the levels, part by part."""

    @classmethod
    def untrained(cls, points: Floats, place_axes: tuple[int, ...], rng: np.random.Generator) -> "Network":
        """Its output is 0. Its levels are the values at the points."""
        placed = np.isin(range(points.shape[1]), place_axes)
        levels, most = [np.unique(values) for values in points.T], min(_MOST_LEVELS, _MOST_IN_ALL / len(placed))
        levels = [own if said or 2 < len(own) <= most else own[:1] for own, said in zip(levels, placed, strict=True)]
        counts = np.array(list(map(len, levels)))
        spread = np.where(np.ptp(points, axis=0) > 0, points.std(axis=0), 1)
        parts = np.c_[points.mean(axis=0), spread, counts, placed]
        weights, n_places = zero_rows(_count_rows(parts)), counts[placed].prod()
        weights[SECOND:SIZES] = rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))
        weights[SIZES : SIZES + len(parts)] = rng.normal(0, len(parts) ** -0.5, (len(parts), WIDTH))
        weights[-n_places:] = rng.normal(rng.normal(0, _FIRST_BIAS, WIDTH), _FIRST_PLACES, (n_places, WIDTH))
        return cls(weights, parts, np.concatenate(list(map(cuts_between, levels))))

    def copy(self) -> "Network":
        weights = zero_rows(len(self.weights))
        weights[:] = self.weights
        return self._replace(weights=weights)

    def layers(self) -> Layers:
        """They share its weights."""
        centres, spreads, counts, placed = self.parts.T
        first_cuts = 2 * len(counts) + np.cumsum(counts - 1) - (counts - 1)
        first_rows = SIZES + len(counts) + np.r_[0, counts.cumsum()]
        strides = placed * np.cumprod(counts**placed) / counts
        ints = np.r_[first_rows[-1], np.c_[first_cuts, counts, first_rows[:-1], strides].ravel()].astype(np.int64)
        return Layers(*map(frozen, (self.weights, ints, np.r_[np.c_[centres, 1 / spreads].ravel(), self.cuts])))

    def fits(self, n_parts: int) -> bool:
        """Whether its arrays agree with each other, and with states of so many parts. The kernel checks nothing."""
        counts, placed = self.parts[:, 2:].T
        whole = (counts >= 1).all() and not (counts % 1).any() and np.isin(placed, (0, 1)).all()
        sizes = len(self.parts), len(self.cuts), self.weights.shape
        return bool(whole) and sizes == (n_parts, (counts - 1).sum(), (_count_rows(self.parts), WIDTH))


def _count_rows(parts: Floats) -> int:
    counts, placed = parts[:, 2:].T
    return int(SIZES + len(parts) + counts.sum() + np.prod(counts**placed))


def by_network(network: Network | None) -> Builtin:
    def blocks(low: Floats, high: Floats, parts: list[str]) -> list[Block]:
        if network is None:
            return []
        if not network.fits(len(parts)):
            raise ValueError("the neural network does not fit the states")
        weights, ints, floats = network.layers()
        return [Block(NEURAL, [NAME], ints.tolist(), floats.tolist(), weights)]

    return Builtin(blocks, takes_names=True)
