"""Portable LLVM instructions that Numba has no name for. Only kernels can call them.

Only speed rests on them, so where Numba or llvmlite no longer offers the means to emit one, it does nothing.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

AHEAD = cast(int, np.uint64(512))
"""How many entries ahead to ask memory for. The processor's own guesses leave half of its bandwidth unused."""

CACHE_LINE = 8
"""In float64 entries."""


def _optional(generate: Callable[..., Any]) -> Callable[..., Any]:
    """The code generator, made to emit nothing if it fails. The instruction's value, if it has one, is then 0."""

    def attempt(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        try:
            return generate(context, builder, signature, arguments)
        except Exception:
            return None if signature.return_type == types.void else context.get_constant(signature.return_type, 0)

    return attempt


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [context.cast(builder, arguments[1], signature.args[1], types.intp)])


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        address = builder.bitcast(_address(context, builder, signature, arguments), pointer)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        to_read, into_every_cache, as_data = int32(0), int32(3), int32(1)
        builder.call(function, [address, to_read, into_every_cache, as_data])

    return types.void(array, index), _optional(generate)


def _reread(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, arguments), "acquire", align=8)

    return array.dtype(array, index), _optional(generate)


def _compare_and_swap(_: Any, array: Any, index: Any, old: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        outcome = builder.cmpxchg(_address(context, builder, signature, arguments), *arguments[2:], "seq_cst")
        return builder.extract_value(outcome, 0)

    return types.int64(array, index, types.int64, types.int64), _optional(generate)


def _call_at(_: Any, address: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 4)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.int64(*[types.int64] * 5), generate


def _short_loop(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
        builder.call(nothing, [], attrs=("convergent", "nounwind"))

    return types.void(), _optional(generate)


short_loop: Any = intrinsic(_short_loop)
"""(): no instruction at all, but it keeps the loop around it from being unrolled or vectorised. On a few entries, the
set-up for either costs several times the work."""

prefetch: Any = intrinsic(_prefetch)
"""(array, index): start to bring an entry into the cache. An index out of range does no harm."""

reread: Any = intrinsic(_reread)
"""(array, index): a 64-bit entry that another thread may have changed, read anew each time. It may read as 0."""

compare_and_swap: Any = intrinsic(_compare_and_swap)
"""(array, index, old, new): in one indivisible step, replace a 64-bit entry if it is `old`. Returns what it was.
It may do nothing, and return 0."""

call_at: Any = intrinsic(_call_at)
"""(address, a, b, c, d): call a C function of up to four integers. This one is never left out."""
