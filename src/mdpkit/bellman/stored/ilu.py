"""A diagonal incomplete LU factorisation of I - αP, which is exact on triangular and tridiagonal chains.

With each row divided by its pivot, the matrix is D - L - U, and its approximate factors are (I - L)(I - U). Eisenstat's
trick (1981) applies Â = (I - L)⁻¹(D - L - U)(I - U)⁻¹ for the price of the two triangular solves alone.
"""

import numpy as np

from mdpkit.model.rows import Rows
from mdpkit.runtime.jit import ONE, Floats, Ints, inlined, kernel, unsigned

_LONGEST_SEARCH = 32  # a longer row is not searched for its way back, which only makes a pivot a little too large

Triangle = tuple[Ints, Ints, Floats]


class IncompleteLU:
    def __init__(self, n: int, like: Rows) -> None:
        self._like = like
        self._inverse_pivot, self._diagonal, self._scratch = np.empty(n), np.empty(n), np.empty(n)
        self._lower = self._upper = self._triangle(0)

    def factor(self, low: Ints, high: Ints, successor: Ints, probability: Floats, discount: float) -> None:
        entries = int((high - low).sum())
        if entries > len(self._lower[1]):  # pages that are never written cost nothing
            self._lower, self._upper = self._triangle(entries * 5 // 4), self._triangle(entries * 5 // 4)
        factors = self._lower, self._upper, self._inverse_pivot, self._diagonal
        _factor(low, high, successor, probability, discount, *factors)

    def transform(self, residual: Floats) -> Floats:
        scaled = residual * self._inverse_pivot
        _forward(self._lower, scaled)
        return scaled

    def apply(self, y: Floats, out: Floats) -> None:
        _backward(self._upper, y, out)
        _finish(self._lower, self._diagonal, y, out, self._scratch)

    def recover(self, y: Floats) -> Floats:
        _backward(self._upper, y, y)
        return y

    def _triangle(self, entries: int) -> Triangle:
        first = np.zeros(len(self._diagonal) + 1, self._like.first.dtype)
        return first, np.empty(entries, self._like.successor.dtype), np.empty(entries)


@kernel
def _factor(
    low: Ints,
    high: Ints,
    successor: Ints,
    probability: Floats,
    discount: float,
    lower: Triangle,
    upper: Triangle,
    inverse_pivot: Floats,
    diagonal: Floats,
) -> None:
    (l_first, l_column, l_weight), (u_first, u_column, u_weight) = lower, upper
    l_end = u_end = unsigned(0)
    for i in range(unsigned(len(low))):
        own, returning = 1.0, 0.0
        for k in range(low[i], high[i]):
            j, weight = unsigned(successor[k]), discount * probability[k]
            if j == i:
                own -= weight
            elif j > i:
                u_column[u_end], u_weight[u_end] = j, weight
                u_end += ONE
            else:
                l_column[l_end], l_weight[l_end] = j, weight
                l_end += ONE
                if u_first[j + ONE] - u_first[j] <= _LONGEST_SEARCH:
                    for back in range(u_first[j], u_first[j + ONE]):
                        returning += weight * u_weight[back] if u_column[back] == i else 0.0
        l_first[i + ONE], u_first[i + ONE] = l_end, u_end
        inverse_pivot[i] = inverse = 1 / max(own - returning, 1 - discount)
        diagonal[i] = own * inverse
        for k in range(l_first[i], l_first[i + ONE]):
            l_weight[k] *= inverse
        for k in range(u_first[i], u_first[i + ONE]):
            u_weight[k] *= inverse


@inlined
def _plus_row(total: float, triangle: Triangle, i: int, x: Floats) -> float:
    first, column, weight = triangle
    for k in range(first[i], first[i + ONE]):
        total += weight[k] * x[column[k]]
    return total


@kernel
def _forward(lower: Triangle, x: Floats) -> None:
    """x ← (I - L)⁻¹x"""
    for i in range(unsigned(len(x))):
        x[i] = _plus_row(x[i], lower, i, x)


@kernel
def _backward(upper: Triangle, y: Floats, out: Floats) -> None:
    """out ← (I - U)⁻¹y"""
    for i in range(len(y) - 1, -1, -1):
        out[unsigned(i)] = _plus_row(y[unsigned(i)], upper, unsigned(i), out)


@kernel
def _finish(lower: Triangle, diagonal: Floats, y: Floats, t: Floats, w: Floats) -> None:
    """t ← t + (I - L)⁻¹(y + (D - 2I)t), which is Ây if t was (I - U)⁻¹y."""
    for i in range(unsigned(len(y))):
        w[i] = _plus_row(y[i] + (diagonal[i] - 2) * t[i], lower, i, w)
        t[i] += w[i]
