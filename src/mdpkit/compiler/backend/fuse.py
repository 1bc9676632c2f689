"""Compile a loop and the user's functions into one piece of machine code, without calls or reference counts."""

import functools
from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils, types
from numba.extending import intrinsic

from mdpkit.compiler.backend.checked import compile_inlined


@functools.cache
def part(function: Callable[..., Any]) -> Any:
    """One of our own functions, for a loop to call."""
    return compile_inlined(function, checked=False)


@functools.cache
def whole(loop: Callable[..., Any]) -> Any:
    """The loop, to be called from Python as (at, dynamics, all other arguments).

    Numba is slow to find the type of a tuple with a function in it, so the dynamics travel apart.
    """
    inner = part(loop)

    def entry(at: Any, dynamics: Any, others: Any) -> Any:
        return inner(at, _borrowed(dynamics), *_borrowed(others))

    return numba.njit(entry, nogil=True, no_cfunc_wrapper=True)


@intrinsic
def _borrowed(_: Any, arguments: Any) -> Any:
    """The same arguments with arrays that have no owner, so that LLVM drops all counting of references to them."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def disown(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                members = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
                return context.make_tuple(builder, kind, [disown(*member) for member in members])
            if not isinstance(kind, types.Array):
                context.nrt.incref(builder, kind, value)
                return value
            array = context.make_array(kind)(context, builder, value)
            array.meminfo = cgutils.get_null_value(array.meminfo.type)
            return array._getvalue()

        return disown(arguments, values[0])

    return arguments(arguments), generate
