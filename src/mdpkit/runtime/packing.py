"""A kernel and its arguments, packed so that other threads can call it without Python.

Threads that enter a kernel from Python queue for the GIL twice, which on many cores takes longer than most kernels do.
Only speed rests on this file: where Numba's internals have changed, nothing is packed.
"""

import contextlib
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from mdpkit.runtime.jit import Ints, kernel

FRAME_WORDS = 512
"""The room for a kernel's address and its arguments."""

_WORD = ir.IntType(64)


class Packer(NamedTuple):
    """For one kernel, and one set of argument types."""

    pack: Callable[[Ints, int, tuple[Any, ...]], int]
    """(frame, address, arguments): fills the frame, and returns the address of a C function of four integers.

    That is (the frame's address, begin, end, an address for the result). It calls the kernel, and is 1 if that raises.
    """
    address: int
    """Of the kernel."""
    result: np.dtype[Any] | None


_packers: dict[tuple[Any, bytes], Packer | None] = {}


def packer_for(function: Any, arguments: tuple[Any, ...]) -> Packer | None:
    """For `function(begin, end, *arguments)`, if that is a kernel which returns numbers or nothing."""
    if isinstance(function, types.FunctionType) or not hasattr(function, "overloads"):
        return None
    try:
        key = function, numba._dispatcher.compute_fingerprint(arguments)
    except Exception:
        return None
    if key not in _packers:
        packer = None
        with contextlib.suppress(Exception):
            packer = _compile(function, numba.typeof(arguments))
        _packers[key] = packer
    return _packers[key]


def _compile(function: Any, kinds: Any) -> Packer | None:
    if function.targetoptions.get("_nrt", True):  # a frame holds no counted references
        return None
    signature = numba.int64, numba.int64, *kinds
    function.compile(signature)
    compiled = function.overloads[signature]
    returned = compiled.signature.return_type
    result = None if returned == numba.none else _layout(returned)
    own = types.FunctionType(_pack.__code__, globals())
    own.__qualname__ = f"_pack.{function.__module__}.{function.__name__}"  # which names its files in the cache
    packing, signature = kernel(own), (numba.int64[::1], numba.int64, kinds)
    packing.compile(signature)  # type: ignore[attr-defined]
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return Packer(packing.get_overload(signature), address, result) if address else None  # type: ignore[attr-defined]


def _layout(kind: Any) -> np.dtype[Any]:
    """How a kernel returns a number, or a tuple of them."""
    if type(kind) in (numba.types.Tuple, numba.types.UniTuple):
        return np.dtype([("", _layout(item)) for item in kind], align=True)
    return np.dtype(str(numba.types.unliteral(kind)))


def _pack(frame: Ints, address: int, arguments: tuple[Any, ...]) -> int:
    frame[0] = address
    entry: int = _store(frame, arguments)
    return entry


@intrinsic
def _store(_: Any, frame: Any, kinds: Any) -> Any:
    """Write the arguments to the frame from its second word on, and return the function that reads them."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        items = [builder.extract_value(given[1], i) for i in range(len(kinds))]
        values = context.get_arg_packer(tuple(kinds)).as_arguments(builder, items)
        assert len(values) < FRAME_WORDS
        words = context.make_array(frame)(context, builder, given[0]).data
        for i, value in enumerate(values, 1):
            builder.store(value, _slot(builder, words, i, value.type))
        called = context.call_conv.get_function_type(numba.int64, (numba.int64, numba.int64, *kinds))
        return builder.ptrtoint(_entry(builder.module, called), _WORD)

    return numba.int64(frame, kinds), generate


def _entry(module: Any, called: Any) -> Any:
    """Numba's functions take places for a result and an exception first, and return a positive status if they raise."""
    entry = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * 4), module.get_unique_name("entry"))
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    frame, begin, end, result = entry.args
    words = builder.inttoptr(frame, _WORD.as_pointer())
    values = [builder.load(_slot(builder, words, i, kind)) for i, kind in enumerate(called.args[4:], 1)]
    places = builder.inttoptr(result, called.args[0]), builder.bitcast(builder.alloca(_WORD), called.args[1])
    status = builder.call(builder.inttoptr(builder.load(words), called.as_pointer()), [*places, begin, end, *values])
    builder.ret(builder.zext(builder.icmp_signed(">", status, status.type(0)), _WORD))
    return entry


def _slot(builder: Any, words: Any, i: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(words, [_WORD(i)]), kind.as_pointer())
