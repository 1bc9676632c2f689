"""Ordinary Python that models use and Numba lacks."""

import collections
import functools
import math
import operator
from typing import Any

import numba
import numpy as np
from numba.core import types
from numba.extending import intrinsic, overload, overload_method

from mdpkit.compiler.primitives import indexable
from mdpkit.runtime.jit import frozen

EXACT = 2.0**53
"""Every integer of a smaller size is a float."""

_LARGEST_FACTORIAL = 20  # that fits 64 bits

# The shape of NumPy's pairwise sum. Agreement with plain Python rests on these.
_LANES = 8
_LONGEST_RUN = 128
_LONGEST_SUM = 8192  # beyond this, the order depends on NumPy's version

# What a subclass of tuple or list must leave alone, if compiled code is to treat it as one.
_OPERATORS = "getitem getattribute iter len bool contains add radd iadd mul rmul imul eq ne lt le gt ge new"


class FixedList:
    """Marks a tuple that stands for a list."""


def overrides(kind: type) -> bool:
    """Whether a kind of tuple or list redefines an operator or a field. Numba would not notice."""
    operators = {f"__{name}__" for name in _OPERATORS.split()}
    for base in set(kind.__mro__) - {tuple, list, object}:
        made_as_named_tuple = "_fields" in vars(base)
        barred = operators - {"__new__"} if made_as_named_tuple else operators | set(getattr(kind, "_fields", ()))
        if barred & vars(base).keys():
            return True
    return False


def numpy_sum(values: Any) -> float:
    return 0.0 + _pairwise(values, 0, len(values))  # type: ignore[no-any-return]


def numpy_mean(values: Any) -> float:
    return (0.0 + _pairwise(values, 0, len(values))) / len(values)  # type: ignore[no-any-return]


@numba.njit
def _pairwise(values: Any, begin: int, count: int) -> Any:
    """A sum in NumPy's order. It halves a long run, and adds a short one in eight interleaved lanes."""
    if count > _LONGEST_SUM:
        raise ValueError("a sum of more than 8,192 floats")
    if count <= _LONGEST_RUN:
        tail = begin + count - count % _LANES
        a = b = c = d = e = f = g = h = 0.0
        for i in range(begin, tail, _LANES):
            a, b, c, d = a + values[i], b + values[i + 1], c + values[i + 2], d + values[i + 3]
            e, f, g, h = e + values[i + 4], f + values[i + 5], g + values[i + 6], h + values[i + 7]
        total = ((a + b) + (c + d)) + ((e + f) + (g + h))
        for i in range(tail, begin + count):
            total += values[i]
        return total
    half = count // 2 - count // 2 % _LANES
    return _pairwise(values, begin, half) + _pairwise(values, begin + half, count - half)


def as_constant(items: list[Any]) -> Any:
    """A list as something that compiled code can index with a variable, and in a type that shows it was a list.

    Lists of numbers, nested or not, become arrays with gaps between their entries, which `was_list` recognises. Others
    become a `FixedList`.
    """
    if len(items) > 1 and (array := _numbers(items)) is not None:
        return frozen(np.repeat(array, 2, axis=-1)[..., ::2])
    return _fixed_list(len(items))(*(as_constant(item) if isinstance(item, list) else item for item in items))


@functools.cache
def _fixed_list(length: int) -> type:
    return type("FixedList", (collections.namedtuple("Items", [f"item{i}" for i in range(length)]), FixedList), {})


def _numbers(items: list[Any]) -> Any:
    """The list as an array, or None if that would change a number."""
    cells = items
    while cells and all(isinstance(row, list) and len(row) == len(cells[0]) for row in cells):
        cells = [cell for row in cells for cell in row]
    kinds = set(map(type, cells))
    if not cells or not (kinds == {bool} or kinds <= {int, float, np.int64, np.float64}):
        return None
    array = np.array(items)
    rounds = array.dtype == float and any(abs(cell) >= EXACT for cell in cells if not isinstance(cell, float))
    return array if array.dtype.kind in "ifb" and not rounds else None


def was_list(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.layout == "A" and not kind.mutable


@overload(float, strict=False)
def _(x: Any) -> Any:
    return (lambda x: 1.0 if x else 0.0) if isinstance(x, types.Boolean) else None


@overload(operator.getitem, strict=False)
def _(items: Any, i: Any) -> Any:
    """A variable index into a tuple such as (0, 1.5)."""
    if not isinstance(items, types.Tuple | types.NamedTuple):
        return None
    mixed = set(map(types.unliteral, items)) == {types.int64, types.float64}
    return (lambda items, i: indexable(items)[i]) if mixed and type(i) is types.Integer else None


@intrinsic
def _ones(_: Any, bits: Any) -> Any:
    return bits(bits), lambda _context, builder, _signature, arguments: builder.ctpop(arguments[0])


@intrinsic
def _leading_zeros(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], context.get_constant(types.boolean, False))

    return bits(bits), generate


@overload_method(types.Integer, "bit_count", strict=False, jit_options={"forceinline": True})
def _(n: Any) -> Any:
    return (lambda n: _ones(abs(n))) if types.unliteral(n) == types.int64 else None


@overload_method(types.Integer, "bit_length", strict=False, jit_options={"forceinline": True})
def _(n: Any) -> Any:
    return (lambda n: 64 - _leading_zeros(abs(n))) if types.unliteral(n) == types.int64 else None


@overload(math.factorial, strict=False)
def _(n: Any) -> Any:
    def factorial(n: int) -> int:
        if not 0 <= n <= _LARGEST_FACTORIAL:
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
