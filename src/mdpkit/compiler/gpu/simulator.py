"""A stand-in for a card. It runs the same threads' work on the CPU, one after another, from the last to the first."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import binding
from numpy.typing import DTypeLike

from mdpkit.compiler.gpu.kernel import Threaded, link, optimise
from mdpkit.compiler.gpu.ptx import MATHS
from mdpkit.runtime.jit import Array
from mdpkit.runtime.memory import available_memory


class OnCard(np.ndarray):
    """Kept apart from the host's arrays, so that mixing up the two is noticed."""


class SimulatedCard:
    array_type = OnCard
    threads = 7
    """Few, so that even a small model gives each of them several states."""
    target = "simulator"

    def __init__(self) -> None:
        self.machine = _host()

    def free_bytes(self) -> int:
        return available_memory()

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> Any:
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = 255  # NaN, for whatever reads before it writes
        return array.view(OnCard)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def write(self, array: Any, values: Array) -> None:
        array[...] = values

    def read(self, array: Any, out: Array) -> None:
        out[...] = array

    def code_of(self, work: Threaded) -> bytes:
        parameters = ", ".join(work.parameters)
        link(
            work.module,
            f"""
            declare void @thread(i32, {parameters})
            define void @kernel({parameters}) {{
            begin:
                br label %work
            work:
                %left = phi i64 [%threads, %begin], [%wide, %work]
                %wide = sub i64 %left, 1
                %number = trunc i64 %wide to i32
                call void @thread(i32 %number, {parameters})
                %more = icmp sgt i64 %wide, 0
                br i1 %more, label %work, label %done
            done:
                ret void
            }}""",
        )
        optimise(work.module, self.machine, provided=MATHS)
        return bytes(work.module.as_bitcode())

    def load(self, code: bytes, name: str) -> Callable[[Sequence[Any]], None]:
        module = binding.parse_bitcode(code)
        kinds = [str(argument.type) for argument in module.get_function("kernel").arguments]
        signature = ctypes.CFUNCTYPE(None, *(ctypes.c_double if kind == "double" else ctypes.c_int64 for kind in kinds))
        engine = binding.create_mcjit_compiler(module, _host())
        engine.finalize_object()
        kernel: Any = signature(engine.get_function_address("kernel"))
        kernel.engine = engine  # which owns the machine code
        return lambda parameters: kernel(*parameters)


def _host() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(opt=1, jit=True)
