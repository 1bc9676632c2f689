"""Compile a loop and the user's functions into one piece of machine code, without calls or reference counts."""

import contextlib
import functools
import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numba
from numba.core import cgutils, types
from numba.extending import intrinsic

from mdpkit.compiler.backend import arguments, calls, kinds, reductions, tables, traits  # noqa: F401 (they register)
from mdpkit.compiler.backend.arguments import Like, Own
from mdpkit.compiler.backend.checked import compile_inlined
from mdpkit.compiler.backend.inlining import faithful_inlining
from mdpkit.compiler.backend.linking import only_linking
from mdpkit.compiler.shapes import Shape

_OBJECTS_PER_COLLECTION = 200_000  # only speed and memory rest on it
_MORE_FRAMES = 2000  # Numba takes some forty for each call that it compiles within another


@functools.cache
def _part(function: Callable[..., Any]) -> Any:
    """One of our own functions, for a loop to call."""
    return compile_inlined(function, checked=False)


def build(loop: Callable[..., Any], layout: Any, leaves: list[Any], name: str, *, for_python: bool = True) -> Any:
    """Numba's result for a function of the leaves, which puts the loop's arguments together again and calls it."""
    assembled = _assembler(layout)
    inner = _part(loop)
    parameters = ", ".join(f"leaf{i}" for i in range(len(leaves)))
    scope: dict[str, Any] = {"__name__": arguments.__name__, "inner": inner, "assembled": assembled}
    exec(f"def {name}({parameters}): return inner(*assembled(({parameters},)))", scope)
    entry = numba.njit(scope[name], nogil=True, no_cfunc_wrapper=True, no_cpython_wrapper=not for_python)
    signature = tuple(map(numba.typeof, leaves))
    with only_linking(), faithful_inlining(), _deep_recursion(), _seldom_collecting():
        entry.compile(signature)
    return entry.overloads[signature]


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _MORE_FRAMES)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Python would spend a tenth of the time looking for garbage among the compiler's objects."""
    first, *others = gc.get_threshold()
    gc.set_threshold(first and max(first, _OBJECTS_PER_COLLECTION), *others)
    try:
        yield
    finally:
        gc.set_threshold(first, *others)


def _assembler(layout: Any) -> Any:
    @intrinsic
    def assembled(_: Any, leaves: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            members = zip(leaves, cgutils.unpack_tuple(builder, values[0], len(leaves)), strict=True)
            return _value(context, builder, layout, members)[1]

        return _value(None, None, layout, zip(leaves, itertools.repeat(None)))[0](leaves), generate

    return assembled


def _value(context: Any, builder: Any, layout: Any, leaves: Any) -> tuple[Any, Any]:
    """Its type and, given a builder, its machine value."""
    if isinstance(layout, Like | Own) or layout is None:
        kind = kinds.type_of(layout.shape) if isinstance(layout, Like) else types.none
        kind = numba.typeof(_part(layout.function)) if isinstance(layout, Own) else kind
        return kind, builder and context.get_constant_null(kind)
    if isinstance(layout, tuple) and isinstance(layout[0], type) and issubclass(layout[0], tuple):
        members = [_value(context, builder, member, leaves) for member in layout[1:]]
        kind = kinds.tuple_of((kind for kind, _ in members), None if layout[0] is tuple else layout[0])
        return kind, builder and context.make_tuple(builder, kind, [value for _, value in members])
    kind, value = next(leaves)
    array: Any = builder and isinstance(kind, types.Array) and context.make_array(kind)(context, builder, value)
    if isinstance(layout, Shape):
        kind = kinds.type_of(layout)
        if layout.kind == "tuple" and layout.names:  # params, of which nothing need be assumed
            kind = kinds.tuple_of(kind, kinds.named_class(layout.detail, layout.names, traits.of_shape(layout)))
        return kind, builder and kinds.load(context, builder, layout, array.data)
    if array:  # without an owner, so that LLVM drops all counting of references to it
        array.meminfo = cgutils.get_null_value(array.meminfo.type)
        value = array._getvalue()
    return kind, value
