"""Arithmetic on a row of 64 single-precision numbers at once, for kernels.

Left to itself, the compiler unrolls such short loops and then fails to vectorise them. `Lanes` stay in the processor's
vector registers, of whatever width it has. A matrix here is contiguous, with `WIDTH` columns of float32.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from mdpkit.runtime.jit import Array

WIDTH = 64
_CACHE_LINE = 64  # bytes
_INDEX = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)

Lanes = Any


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType("lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def zero_rows(count: int) -> Array:
    """A matrix whose rows begin on cache lines. Others take twice as long to read."""
    room = np.zeros(4 * WIDTH * count + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][: 4 * WIDTH * count].view(np.float32).reshape(count, WIDTH)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Of the row that the first two arguments name."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [arguments[1]])


def _shuffled(builder: Any, vector: Any, positions: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, len(positions))(list(positions)))


def _repeated(builder: Any, number: Any) -> Any:
    return _shuffled(builder, builder.insert_element(_VECTOR(None), number, _INDEX(0)), [0] * WIDTH)


def _plus_product(builder: Any, start: Any, left: Any, right: Any) -> Any:
    return builder.fadd(start, builder.fmul(left, right, flags=["contract"]), flags=["contract"])


@intrinsic
def load(_: Any, matrix: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _LANES(matrix, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.none(matrix, types.intp, _LANES), generate


@intrinsic
def filled(_: Any, number: Any) -> Any:
    return _LANES(types.float32), lambda _, builder, __, arguments: _repeated(builder, *arguments)


@intrinsic
def plus_product(_: Any, start: Any, left: Any, right: Any) -> Any:
    return _LANES(_LANES, _LANES, _LANES), lambda _, builder, __, arguments: _plus_product(builder, *arguments)


@intrinsic
def where_positive(_: Any, gate: Any, lanes: Any) -> Any:
    """The lanes where the gate is above 0, and 0 elsewhere."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", arguments[0], _VECTOR(None)), arguments[1], _VECTOR(None))

    return _LANES(_LANES, _LANES), generate


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (sums,) = arguments
        while half := sums.type.count // 2:
            sums = builder.fadd(_shuffled(builder, sums, range(half)), _shuffled(builder, sums, range(half, 2 * half)))
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(_LANES), generate


@intrinsic
def plus_rows(_: Any, matrix: Any, first: Any, factors: Any, start: Any) -> Any:
    """`start` plus WIDTH rows from the `first` on, each times its factor."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = _address(context, builder, signature, arguments)
        factors, sums = (cgutils.alloca_once_value(builder, lanes) for lanes in arguments[2:])
        with cgutils.for_range(builder, cgutils.intp_t(WIDTH)) as loop:
            factor = builder.load(builder.gep(builder.bitcast(factors, _VECTOR.element.as_pointer()), [loop.index]))
            row = builder.load(builder.gep(rows, [loop.index]), align=4)
            builder.store(_plus_product(builder, builder.load(sums), _repeated(builder, factor), row), sums)
        return builder.load(sums)

    return _LANES(matrix, types.intp, _LANES, _LANES), generate
