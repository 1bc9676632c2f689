"""The kernel of a neural network with two hidden layers of rectified units.

The first layer adds up rows of weights: for each part of a state, one times its size and one for its level; and one for
the state's place. So the parts need be in no order, and may be names. The output reads both layers.
"""

from typing import NamedTuple

from mdpkit.runtime.jit import Array, Floats, Ints, inlined, kernel
from mdpkit.runtime.lanes import WIDTH, Lanes, filled, load, plus_product, plus_rows, total, where_positive

FIRST_OUT, SECOND_OUT, SECOND_BIAS, SECOND = range(4)
SIZES = SECOND + WIDTH
"""Where the rows of weights begin. After those for the parts' sizes come those for their levels, and for the places."""

_LARGEST = 8.0  # size; far beyond its sample, a network should stay level


class Layers(NamedTuple):
    weights: Array
    ints: Ints
    """The first row of the places. Then for each part: where its cuts begin, its number of levels, the first of their
    rows, and what each level adds to the number of the place."""
    floats: Floats
    """Each part's centre and the reciprocal of its spread; and then the cuts between levels."""


@inlined
def count_below(cuts: Floats, first: int, count: int, value: float) -> int:
    """How many of so many rising cuts, from the `first` on, are at most the value."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if cuts[first + middle] <= value else (low, middle)
    return low


@inlined
def read_part(layers: Layers, axis: int, value: float) -> tuple[float, int, int]:
    """Its size, the row of its level, and what it adds to the number of the place."""
    _, ints, floats = layers
    size = min(max((value - floats[2 * axis]) * floats[2 * axis + 1], -_LARGEST), _LARGEST)
    level = count_below(floats, ints[4 * axis + 1], ints[4 * axis + 2] - 1, value)
    return size, ints[4 * axis + 3] + level, ints[4 * axis + 4] * level


@inlined
def forward(layers: Layers, x: Floats) -> tuple[Lanes, Lanes, float]:
    """The two layers, and the output."""
    weights, one = layers.weights, filled(1)
    by_size = by_level = filled(0)
    place = layers.ints[0]
    for axis in range(len(x)):
        size, row, further = read_part(layers, axis, x[axis])
        by_size = plus_product(by_size, filled(size), load(weights, SIZES + axis))
        by_level = plus_product(by_level, one, load(weights, row))
        place += further
    first = plus_product(plus_product(by_size, one, by_level), one, load(weights, place))
    first = where_positive(first, first)
    second = plus_rows(weights, SECOND, first, load(weights, SECOND_BIAS))
    second = where_positive(second, second)
    out = plus_product(plus_product(filled(0), first, load(weights, FIRST_OUT)), second, load(weights, SECOND_OUT))
    return first, second, total(out)


@kernel
def output(layers: Layers, x: Floats) -> float:
    return forward(layers, x)[2]
