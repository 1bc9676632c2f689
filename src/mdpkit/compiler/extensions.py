"""Ordinary Python that models use and Numba lacks."""

import math
import operator
from typing import Any

import numpy as np
from numba.core import types
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import intrinsic, overload, overload_method

from mdpkit.compiler.primitives import indexable
from mdpkit.runtime.jit import frozen

REFUSAL = "mdpkit declines: "
"""Marks our own reasons in Numba's reports."""


class Unfaithful(ArithmeticError):
    """Compiled code would part from Python here. The arguments are the cause, the file and the line."""


def as_constant(items: list[Any]) -> Any:
    """A list as something that compiled code can index with a variable.

    Lists of numbers, nested or not, become arrays with gaps between their entries. That gives them a type of their own,
    by which `was_list` tells that + and == must not be compiled for them.
    """
    if len(items) > 1 and (array := _numbers(items)) is not None:
        return frozen(np.repeat(array, 2, axis=-1)[..., ::2])
    return tuple(as_constant(item) if isinstance(item, list) else item for item in items)


def _numbers(items: list[Any]) -> Any:
    if all(isinstance(item, list) for item in items):
        rows = [_numbers(item) for item in items]
        alike = rows and all(row is not None and row.shape == rows[0].shape for row in rows)
        return np.array(rows) if alike else None
    if not all(isinstance(item, int | float | np.int64) for item in items):
        return None
    return array if (array := np.array(items)).dtype.kind in "ifb" and array.tolist() == items else None


def was_list(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.layout == "A" and not kind.mutable


def narrows(kind: Any, wanted: Any) -> bool:
    """Whether turning one type into the other loses a part of a number."""
    if isinstance(kind, types.BaseTuple) and isinstance(wanted, types.BaseTuple):
        return any(map(narrows, kind, wanted))
    ranks = [[isinstance(each, k) for k in (types.Boolean, types.Integer, types.Float)] for each in (kind, wanted)]
    return all(map(any, ranks)) and ranks[0].index(True) > ranks[1].index(True)


@overload(float, strict=False)
def _(x: Any) -> Any:
    return (lambda x: 1.0 if x else 0.0) if isinstance(x, types.Boolean) else None


@overload(operator.getitem, strict=False)
def _(items: Any, i: Any) -> Any:
    """A variable index into a tuple such as (0, 1.5)."""
    mixed = isinstance(items, types.Tuple | types.NamedTuple) and {types.unliteral(kind) for kind in items} == {
        types.int64,
        types.float64,
    }
    return (lambda items, i: indexable(items)[i]) if mixed and type(i) is types.Integer else None


@intrinsic
def _ones(_: Any, bits: Any) -> Any:
    return bits(bits), lambda _context, builder, _signature, arguments: builder.ctpop(arguments[0])


@overload_method(types.Integer, "bit_count", strict=False, jit_options={"forceinline": True})
def _(n: Any) -> Any:
    return (lambda n: _ones(abs(n))) if types.unliteral(n) == types.int64 else None


@overload_method(types.Integer, "bit_length", strict=False, jit_options={"forceinline": True})
def _(n: Any) -> Any:
    return (lambda n: 64 - leading_zeros(abs(n))) if types.unliteral(n) == types.int64 else None


@overload(math.factorial, strict=False)
def _(n: Any) -> Any:
    def factorial(n: int) -> int:
        if not 0 <= n <= 20:
            raise OverflowError("a factorial goes beyond 64 bits")
        product = 1
        for factor in range(2, n + 1):
            product *= factor
        return product

    return factorial if isinstance(n, types.Integer) else None


@overload(math.comb, strict=False)
def _(n: Any, k: Any) -> Any:
    def comb(n: int, k: int) -> int:
        ways = int(k <= n)
        for i in range(min(k, n - k)):
            if float(ways) * (n - i) >= 2.0**63:
                raise OverflowError("a binomial coefficient goes beyond 64 bits")
            ways = ways * (n - i) // (i + 1)
        if min(n, k) < 0:
            raise ValueError("math.comb of a negative number")
        return ways

    return comb if isinstance(n, types.Integer) and isinstance(k, types.Integer) else None
