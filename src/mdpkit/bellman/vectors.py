"""Vector arithmetic on the CPU. Unlike BLAS it starts no threads of its own, so the bits never depend on them."""

import math
from collections.abc import Iterable

from mdpkit.bellman.operator import Range, Term
from mdpkit.runtime.jit import Floats, exact_anywhere, kernel, reordering_kernel, unsigned
from mdpkit.runtime.memory import empty
from mdpkit.runtime.threads import Blocks

WORK_PER_ENTRY = 3
"""In transitions, for sharing out a vector. It errs high, so that entries stay with the cores that last wrote them."""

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


def ranges_of(tallies: Iterable[tuple[Tally, Tally]]) -> tuple[Range, Range]:
    """Of Tv - v and of Tv, from each block's tallies of them."""
    change, extent = zip(*tallies, strict=True)
    return range_of(change), range_of(extent)


class HostSpace:
    def __init__(self, n: int, threads: int | None) -> None:
        self.n, self._threads = n, threads
        self._blocks = Blocks(n, WORK_PER_ENTRY * n, threads)

    def without_first(self, count: int) -> "HostSpace":
        return HostSpace(self.n - count, self._threads)

    def combine(self, *terms: Term, plus: float = 0.0, out: Floats | None = None) -> Floats:
        out = empty(self.n) if out is None else out
        (a, x), (b, y), (c, z) = terms + ((0.0, terms[-1][1]),) * (3 - len(terms))  # padded for the one kernel
        self._blocks.run(_combine, float(a), x, float(b), y, float(c), z, plus, out)
        return out

    def dots(self, x: Floats, y: Floats) -> tuple[float, float]:
        across, square = zip(*self._blocks.run(_dots, x, y), strict=True)
        return sum(across), sum(square)

    def range_of_difference(self, x: Floats, y: Floats) -> Range:
        return range_of(self._blocks.run(_tally_difference, x, y))


@kernel
def _combine(
    begin: int, end: int, a: float, x: Floats, b: float, y: Floats, c: float, z: Floats, plus: float, out: Floats
) -> None:
    if out is x or out is y:  # told so, the compiler vectorises what it would take for a dangerous overlap
        own, other, weight = (a, y, b) if out is x else (b, x, a)
        for i in range(unsigned(begin), unsigned(end)):
            out[i] = own * out[i] + weight * other[i] + c * z[i] + plus
        return
    for i in range(unsigned(begin), unsigned(end)):
        out[i] = a * x[i] + b * y[i] + c * z[i] + plus


@reordering_kernel
def _dots(begin: int, end: int, x: Floats, y: Floats) -> tuple[float, float]:
    across = square = 0.0
    for i in range(unsigned(begin), unsigned(end)):
        across, square = across + x[i] * y[i], square + y[i] * y[i]
    return across, square


@kernel
def _tally_difference(begin: int, end: int, x: Floats, y: Floats) -> Tally:
    tally = NOTHING_YET
    for i in range(unsigned(begin), unsigned(end)):
        tally = tallied(tally, x[i] - y[i])
    return tally
