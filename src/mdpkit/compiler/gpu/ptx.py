"""A thread's work as PTX, which NVIDIA's driver compiles for whatever card it finds. This needs no card."""

import functools
import re
from pathlib import Path
from typing import Any

from llvmlite import binding

from mdpkit.compiler.gpu.kernel import Threaded, link, optimise
from mdpkit.errors import DeviceError

BLOCK = 128
"""Threads that are scheduled together. Only speed rests on it."""

ARCHITECTURES = (75, 80, 90)
"""Those compiled for. A card runs the PTX of any earlier one."""

_MATHS = "exp exp2 exp10 expm1 log log1p log2 log10 sqrt pow fmod erf erfc sin cos tan asin acos atan sinh cosh tanh"
MATHS = [name + width for name in [*_MATHS.split(), "asinh", "acosh", "atanh"] for width in ("", "f")]
"""The functions of C's library that users' functions may call. NVIDIA's libdevice has them for the card."""


@functools.cache
def target_machine(architecture: int) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(f"sm_{architecture}", opt=3)


def ptx_of(work: Threaded, machine: Any) -> str:
    """Of a kernel named "kernel", for blocks of `BLOCK` threads."""
    module, parameters = _with_libdevice(work.module), ", ".join(work.parameters)
    link(
        module,
        f"""
        declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
        declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        declare void @thread(i32, {parameters})
        define ptx_kernel void @kernel({parameters}) {{
            %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
            %place = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
            %first = mul nuw nsw i32 %block, {BLOCK}
            %number = add nuw nsw i32 %first, %place
            %wide = zext i32 %number to i64
            %wanted = icmp ult i64 %wide, %threads
            br i1 %wanted, label %work, label %done
        work:
            call void @thread(i32 %number, {parameters})
            br label %done
        done:
            ret void
        }}""",
    )
    optimise(module, machine, provided=["__nvvm_reflect"])  # libdevice's question about the target, which LLVM answers
    return str(machine.emit_assembly(module))


def _with_libdevice(module: Any) -> Any:
    """With libdevice's functions in place of C's, and of LLVM's own remainder, which a card computes inexactly."""
    text, remainders = re.subn(
        r"= frem (?:\w+ )*?(double|float) ([^,]+), ([^,\n]+)",
        r"= call \1 @mdpkit.fmod.\1(\1 \2, \1 \3)",
        str(module),
    )
    if remainders:
        text += "declare double @mdpkit.fmod.double(double, double) declare float @mdpkit.fmod.float(float, float)"
        module = binding.parse_assembly(text)
    forwards = {}
    for function in module.functions:
        name = re.sub(r"^(llvm|mdpkit)\.|\.(f64|double)$", "", re.sub(r"\.(f32|float)$", "f", function.name))
        if function.is_declaration and name in MATHS and not function.name.startswith("llvm.sqrt"):
            function.name = f"forward.{function.name}"
            forwards[function.name] = name, [str(argument.type) for argument in function.arguments]
    if forwards:
        link(module, _libdevice())
    for own, (name, kinds) in forwards.items():
        kind, arguments = kinds[0], ", ".join(f"{kind} %x{i}" for i, kind in enumerate(kinds))
        body = f"%y = call {kind} @__nv_{name}({arguments}) ret {kind} %y"
        link(module, f"declare {kind} @__nv_{name}({arguments}) define {kind} @{own}({arguments}) {{ {body} }}")
    return module


def _libdevice() -> bytes:
    try:
        from cuda.pathfinder import find_bitcode_lib

        return Path(find_bitcode_lib("device")).read_bytes()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            "The model needs NVIDIA's library of mathematical functions, which was not found. "
            "Install mdpkit with its extra [cuda], or set CUDA_HOME to a CUDA toolkit."
        ) from error
