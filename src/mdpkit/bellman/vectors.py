"""Vector arithmetic on the CPU. Unlike BLAS it starts no threads of its own, so the bits never depend on them."""

import math
from collections.abc import Iterable

import numpy as np

from mdpkit.bellman.operator import Range, Term
from mdpkit.model.enumerated import Enumerated
from mdpkit.runtime.jit import Array, Floats, exact_anywhere, kernel, reordering_kernel, unsigned
from mdpkit.runtime.threads import Blocks

NOTHING_YET = (math.inf, -math.inf, 0.0)
"""A tally: the least and the greatest number seen, and a sum that turns NaN if any was not finite."""

Tally = tuple[float, float, float]


@exact_anywhere
def tallied(tally: Tally, x: float) -> Tally:
    low, high, check = tally
    return x if x < low else low, x if x > high else high, check + 0.0 * x


def range_of(tallies: Iterable[Tally]) -> Range:
    low, high, check = zip(*tallies, strict=True)
    return Range(min(low), max(high)) if sum(check) == 0 else Range(-math.inf, math.inf)


class HostSpace:
    def __init__(self, n: int, threads: int | None) -> None:
        self._n = n
        self._blocks = Blocks(n, n // 2, threads)

    def combine(self, *terms: Term, plus: float = 0.0, out: Floats | None = None) -> Floats:
        (a, x), (b, y), (c, z) = terms + ((0.0, terms[0][1]),) * (3 - len(terms))  # padded for the one kernel
        out = np.empty(self._n) if out is None else out
        self._blocks.run(_combine, float(a), x, float(b), y, float(c), z, plus, out)
        return out

    def dot(self, x: Floats, y: Floats) -> float:
        return sum(self._blocks.run(_dot, x, y))

    def range_of_difference(self, x: Floats, y: Floats) -> Range:
        return range_of(self._blocks.run(_tally_difference, x, y))


class HostOperator:
    """What operators with their vectors in this process's memory share."""

    def __init__(self, model: Enumerated, threads: int | None) -> None:
        self.discount, self.space = model.discount, HostSpace(model.n_states, threads)
        self._terminals, self._worth = np.flatnonzero(model.terminal), model.terminal_gain
        self.has_terminals = len(self._terminals) > 0

    def vector(self, values: Floats | None) -> Floats:
        return self._pinned(np.zeros(len(self._worth)) if values is None else values.copy())

    def to_numpy(self, vector: Array) -> Array:
        return vector

    def shifted(self, v: Floats, shift: float) -> Floats:
        return self._pinned(self.space.combine((1, v), plus=shift))

    def _pinned(self, v: Floats) -> Floats:
        v[self._terminals] = self._worth[self._terminals]
        return v


@kernel
def _combine(
    begin: int, end: int, a: float, x: Floats, b: float, y: Floats, c: float, z: Floats, plus: float, out: Floats
) -> None:
    for i in range(unsigned(begin), unsigned(end)):
        out[i] = a * x[i] + b * y[i] + c * z[i] + plus


@reordering_kernel
def _dot(begin: int, end: int, x: Floats, y: Floats) -> float:
    total = 0.0
    for i in range(unsigned(begin), unsigned(end)):
        total += x[i] * y[i]
    return total


@kernel
def _tally_difference(begin: int, end: int, x: Floats, y: Floats) -> Tally:
    tally = NOTHING_YET
    for i in range(unsigned(begin), unsigned(end)):
        tally = tallied(tally, x[i] - y[i])
    return tally
