"""The built-in features, as data for one kernel, so that no choice or mixture of them compiles anything."""

import math
from typing import NamedTuple

import numpy as np

from mdpkit.compiler.primitives import closeness
from mdpkit.features.layers import Layers, count_below, output
from mdpkit.runtime.jit import (
    ONE,
    Array,
    Floats,
    Ints,
    frozen,
    inlinable_kernel,
    inlined,
    kernel,
    reordering_kernel,
    unsigned,
)
from mdpkit.runtime.lanes import zero_rows

POLYNOMIAL, HATS, TILES, RADIAL, HINGES, EDGES, MODES, PLACES, NEURAL = range(9)
_NO_WEIGHTS = frozen(zero_rows(0))


class Block(NamedTuple):
    """Some consecutive features of one kind. What `ints` and `floats` hold is told by the kind's function below."""

    kind: int
    names: list[str]
    ints: list[int]
    floats: list[float]
    weights: Array = _NO_WEIGHTS


class Table(NamedTuple):
    blocks: Ints
    """A row each: kind, first column, number of columns, and where its ints and its floats begin."""
    ints: Ints
    floats: Floats
    weights: Array
    """Of a neural network, of which there is at most one. They are shared with it, not copied."""

    @classmethod
    def of(cls, blocks: dict[int, Block]) -> "Table":
        """From blocks by their first column."""
        rows: list[list[int]] = []
        ints: list[int] = []
        floats: list[float] = []
        for column, block in blocks.items():
            rows.append([block.kind, column, len(block.names), len(ints), len(floats)])
            ints, floats = ints + block.ints, floats + block.floats
        arrays = np.array(rows, np.int64).reshape(-1, 5), np.array(ints, np.int64), np.array(floats, float)
        weights = max((block.weights for block in blocks.values()), key=len, default=_NO_WEIGHTS)
        return cls(*map(frozen, (*arrays, weights)))


@inlined
def _add_polynomial(x: Floats, weight: float, out: Floats, ints: Ints, work: Floats) -> None:
    """Monomial j is monomial ints[2j] times x[ints[2j + 1]]."""
    work[0] = weight
    out[0] += weight
    for j in range(unsigned(1), unsigned(len(out))):
        term = work[unsigned(ints[j + j])] * x[unsigned(ints[j + j + unsigned(1)])]
        work[j] = term
        out[j] += term


@inlined
def _interval(edges: Floats, value: float) -> int:
    """Which interval between the edges holds the value; the first and the last reach out for ever."""
    return count_below(edges, 1, len(edges) - 2, value)


@inlined
def _add_hats(x: Floats, weight: float, out: Floats, ints: Ints, knots: Floats) -> None:
    """ints[0] is the axis."""
    value, j = x[ints[0]], _interval(knots[: len(out)], x[ints[0]])
    share = (value - knots[j]) / (knots[j + 1] - knots[j])
    out[j] += weight * (1 - share)
    out[j + 1] += weight * share


@inlinable_kernel
def tile_of(x: Floats, counts: Ints, edges: Floats) -> int:
    """Each axis has `counts[axis]` edges."""
    cell = first = 0
    for axis in range(len(x)):
        cell = cell * (counts[axis] - 1) + _interval(edges[first : first + counts[axis]], x[axis])
        first += counts[axis]
    return cell


@inlined
def _add_radial(x: Floats, weight: float, out: Floats, floats: Floats) -> None:
    """A width for each axis, and then the centres."""
    for j in range(len(out)):
        distance = 0.0
        for axis in range(len(x)):
            distance += ((x[axis] - floats[(j + 1) * len(x) + axis]) / floats[axis]) ** 2
        out[j] += weight * math.exp(-distance / 2)


@inlined
def _add_hinges(x: Floats, weight: float, out: Floats, floats: Floats, z: Floats) -> None:
    """max(z, 0) for some affine functions z of x, and then their squares. `floats` has a row of z's constants, and a
    row of slopes for each axis."""
    n = unsigned(len(out) // 2)
    for h in range(n):
        z[h] = floats[h]
    for axis in range(unsigned(len(x))):
        coordinate, row = x[axis], (axis + ONE) * n
        for h in range(n):
            z[h] += coordinate * floats[row + h]
    for h in range(n):
        y = z[h] if z[h] > 0 else 0.0
        z[h] = y * y
        out[h] += weight * y
    for h in range(n):
        out[n + h] += weight * z[h]


@inlined
def _add_edges(x: Floats, weight: float, out: Floats, axes: Ints, floats: Floats) -> None:
    """For each edge, the closeness to it, and that times each part of x. `floats` has each edge and its slope."""
    n = len(x) + 1
    for e in range(len(out) // n):
        near = weight * closeness(x[axes[e]], floats[2 * e], floats[2 * e + 1])
        out[e * n] += near
        for axis in range(len(x)):
            out[e * n + 1 + axis] += near * x[axis]


@inlined
def _add_modes(x: Floats, weight: float, out: Floats, ints: Ints, floats: Floats) -> None:
    """In the columns of x's mode: 1, and for each other axis its distance from an origin and, if it has more than two
    values, a bump there.

    `ints` has the columns of a mode; each axis's number of levels, or 0 if it has no say in the mode; and the mode of
    each combination of levels. `floats` has each axis's origin and the width of its bump, or 0; and then the cuts
    between the levels.
    """
    cell, cut = 0, 2 * len(x)
    for axis in range(len(x)):
        if ints[1 + axis]:
            cell *= ints[1 + axis]
            for _ in range(ints[1 + axis] - 1):
                cell += x[axis] > floats[unsigned(cut)]
                cut += 1
    column = unsigned(ints[unsigned(1 + len(x) + cell)] * ints[0])
    out[column] += weight
    for axis in range(len(x)):
        if not ints[1 + axis]:
            distance, width = x[axis] - floats[2 * axis], floats[2 * axis + 1]
            column += ONE
            out[column] += weight * distance
            if width:
                column += ONE
                out[column] += weight * (width / (width + abs(distance))) ** 2


@inlined
def _at_place(x: Floats, ints: Ints, floats: Floats) -> float:
    """The curve of x's tile. `floats` has the terms' knots and centres, the tiles' edges, and the curves. `ints` has
    the number of terms, where the curves begin, the terms' axes, and each axis's number of edges."""
    n = ints[0]
    first = unsigned(ints[1] + tile_of(x, ints[2 + n :], floats[2 * n :]) * (1 + n))
    value: float = floats[first]
    for j in range(unsigned(n)):
        term = max(x[unsigned(ints[j + ONE + ONE])], floats[j]) - floats[unsigned(n) + j]
        value += floats[first + ONE + j] * term
    return value


@inlinable_kernel
def add_builtin(table: Table, x: Floats, weight: float, out: Floats, work: Floats) -> None:
    """out += weight·φ(x). `work` is as long as `out`."""
    for block in table.blocks:
        own, ints, floats = out[block[1] : block[1] + block[2]], table.ints[block[3] :], table.floats[block[4] :]
        if block[0] == POLYNOMIAL:
            _add_polynomial(x, weight, own, ints, work)
        elif block[0] == HATS:
            _add_hats(x, weight, own, ints, floats)
        elif block[0] == TILES:
            own[tile_of(x, ints, floats)] += weight
        elif block[0] == HINGES:
            _add_hinges(x, weight, own, floats, work)
        elif block[0] == EDGES:
            _add_edges(x, weight, own, ints, floats)
        elif block[0] == MODES:
            _add_modes(x, weight, own, ints, floats)
        elif block[0] == PLACES:
            own[0] += weight * _at_place(x, ints, floats)
        elif block[0] == NEURAL:
            own[0] += weight * output(Layers(table.weights, ints, floats), x)
        else:
            _add_radial(x, weight, own, floats)


@reordering_kernel
def dot(x: Floats, y: Floats) -> float:
    total = 0.0
    for j in range(unsigned(len(x))):
        total += x[j] * y[j]
    return total


@kernel
def take_from(y: Floats, factor: float, x: Floats) -> None:
    """x ← y - factor·x."""
    for j in range(unsigned(len(x))):
        x[j] = y[j] - factor * x[j]


@reordering_kernel
def scale_if_finite(x: Floats, factor: float) -> bool:
    """x ← factor·x. Returns whether all of it is finite."""
    check = 0.0
    for j in range(unsigned(len(x))):
        x[j] *= factor
        check += 0.0 * x[j]
    return check == 0


@kernel
def add_builtin_to_rows(table: Table, points: Floats, out: Floats, work: Floats) -> None:
    for i in range(len(points)):
        add_builtin(table, points[i], 1.0, out[i], work)
