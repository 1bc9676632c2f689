"""Vector arithmetic on a GPU. Sums are taken in a fixed order, so a solve repeats exactly."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.bellman.operator import Range, Term, Vector
from mdpkit.bellman.vectors import NOTHING_YET, Tally, range_of, tallied
from mdpkit.compiler.gpu.device import BEGIN, SHARE, Device
from mdpkit.runtime.jit import Array, Floats, Ints, unsigned

_ROWS_PER_FOLD = 128  # of the threads' results, that are folded into one before the host sees them (speed)


class DeviceSpace:
    def __init__(self, device: Device, n: int) -> None:
        self.device, self.n = device, n

    def empty(self) -> Vector:
        return self.device.card.empty(self.n)

    def combine(self, *terms: Term, plus: float = 0.0, out: Vector | None = None) -> Vector:
        """A vector whose weight is 0 is not read."""
        out = self.empty() if out is None else out
        (a, x), (b, y), (c, z) = terms + ((0.0, out),) * (3 - len(terms))
        self.device.each(_combine, self.n, BEGIN, float(a), x, float(b), y, float(c), z, float(plus), out)
        return out

    def dots(self, x: Vector, y: Vector) -> tuple[float, float]:
        across, square = self._fold(_dots, self.n, x, y)[2]
        return across, square

    def range_of_difference(self, x: Vector, y: Vector) -> Range:
        return self.ranges(x, y)[0]

    def ranges(self, x: Vector, y: Vector) -> tuple[Range, Range]:
        """Of x - y, and of x."""
        low, high, total = self._fold(_tally, self.n, x, y)
        return range_of([(low[0], high[1], total[2])]), range_of([(low[3], high[4], total[5])])

    def count_changed(self, policy: Vector, other: Vector) -> float:
        """The rows that differ, where one that differs by less than 1 counts in part."""
        rows = len(policy)
        return self._fold(_count_changed, rows, policy.reshape(rows, -1), other.reshape(rows, -1))[2][0]

    def narrowed(self, words: Vector) -> Vector:
        """Integers in 16 bits if they fit, which are quicker to read and to fetch."""
        narrow = self.device.card.empty(words.shape, np.int16)
        return words if self._fold(_narrow, words.size, words.reshape(-1), narrow.reshape(-1))[2][0] else narrow

    def take(self, x: Vector, positions: Ints) -> Floats:
        """Some entries, on the host."""
        out = self.device.card.empty(len(positions))
        self.device.each(_take, len(positions), BEGIN, x, self.device.put(positions), out)
        return self.device.get(out)

    def _fold(self, loop: Callable[..., Any], n: int, *arguments: Any) -> tuple[list[float], ...]:
        """The least, the greatest and the sum, over the threads, of each float that a loop returns."""
        threads = max(min(n, self.device.card.threads), 1)
        rows = self.device.partial(loop, threads, n, *SHARE, *arguments)
        width, groups = rows.shape[1], math.ceil(threads / _ROWS_PER_FOLD)
        # A thread that steps by a multiple of the width stays in one column.
        folded = self.device.partial(_summarise, groups * width, rows.size, *SHARE, rows.reshape(-1))
        low, high, total = self.device.get(folded).reshape(groups, width, 3).transpose(2, 1, 0)
        with np.errstate(all="ignore"):
            return low.min(axis=1).tolist(), high.max(axis=1).tolist(), total.sum(axis=1).tolist()


def _combine(
    begin: int,
    a: float,
    x: Floats,
    b: float,
    y: Floats,
    c: float,
    z: Floats,
    plus: float,
    out: Floats,
) -> None:
    i = unsigned(begin)
    first, second, third = x[i] if a else 0.0, y[i] if b else 0.0, z[i] if c else 0.0
    out[i] = a * first + b * second + c * third + plus


def _dots(begin: int, end: int, step: int, x: Floats, y: Floats) -> tuple[float, float]:
    across = square = 0.0
    for i in range(unsigned(begin), unsigned(end), unsigned(step)):
        across, square = across + x[i] * y[i], square + y[i] * y[i]
    return across, square


def _tally(begin: int, end: int, step: int, x: Floats, y: Floats) -> tuple[Tally, Tally]:
    change = extent = NOTHING_YET
    for i in range(unsigned(begin), unsigned(end), unsigned(step)):
        change, extent = tallied(change, x[i] - y[i]), tallied(extent, x[i])
    return change, extent


def _count_changed(begin: int, end: int, step: int, policy: Array, other: Array) -> float:
    count = 0.0
    for i in range(unsigned(begin), unsigned(end), unsigned(step)):
        distance = 0.0
        for k in range(policy.shape[1]):
            distance += abs(float(policy[i, k] - other[i, k]))
        count += min(distance, 1.0)
    return count


def _narrow(begin: int, end: int, step: int, words: Ints, narrow: Ints) -> float:
    misfits = 0.0
    for i in range(unsigned(begin), unsigned(end), unsigned(step)):
        narrow[i] = words[i]
        misfits += narrow[i] != words[i]
    return misfits


def _take(i: int, x: Floats, positions: Ints, out: Floats) -> None:
    out[i] = x[positions[i]]


def _summarise(begin: int, end: int, step: int, x: Floats) -> tuple[float, float, float]:
    low, high, total = NOTHING_YET
    for i in range(unsigned(begin), unsigned(end), unsigned(step)):
        low, high, total = x[i] if x[i] < low else low, x[i] if x[i] > high else high, total + x[i]
    return low, high, total
