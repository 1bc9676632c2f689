"""Wrap a compiled loop as the work of one thread, and optimise it for a target."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import binding

from mdpkit.compiler.obstacles import Obstacle

# What a thread passes to the loop in place of a parameter of the kernel.
AT = "%at"
"""The address of the thread's own note of where it is."""
THREAD, NEXT_THREAD, THREADS = "%thread", "%next", "%threads"

LEADING = ("i64 %threads", "i64 %failed", "i64 %results")
"""The first parameters of every kernel: a count, and two addresses."""

_RETURNED_NONE = -2  # Numba's status, beside 0, of a call that did not raise

# A compiled generator is a switch on where it last stopped. These turn that into plain jumps, which halves the
# registers that a thread needs. Each round deals with one generator. Only speed rests on them.
_UNRAVEL_GENERATORS = "-enable-dfa-jump-thread", "-dfa-cost-threshold=2000", "-dfa-max-path-length=60"
_ROUNDS = 2

# A thread's arrays have no owner, so there are no references to count.
_NO_COUNTING = """
define void @NRT_incref(ptr %owner) { ret void }
define void @NRT_decref(ptr %owner) { ret void }
"""


class Plan(NamedTuple):
    """All that sets one kernel apart from another of the same loop."""

    words: tuple[int | str | None, ...]
    """For each of the loop's machine arguments: a constant, one of the names above, or None for a parameter."""
    keeps_results: bool
    checked: bool
    """If not, the compiler may assume that the loop raises nothing."""


class Threaded(NamedTuple):
    """A module with the function `@thread(number, *parameters)`."""

    module: Any
    parameters: list[str]


def threaded(bitcode: bytes, symbol: str, width: int, plan: Plan, machine: Any) -> Threaded:
    """The loop `symbol` returns `width` words. A thread that fails leaves the least such place at `%failed`."""
    module = binding.parse_bitcode(bitcode)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    kinds = [str(argument.type) for argument in module.get_function(symbol).arguments][2:]
    parameters, lines, passed = list(LEADING), [], []
    for i, (kind, word) in enumerate(zip(kinds, plan.words, strict=True)):
        if word is None:
            word = f"%word{i}"
            parameters.append(f"{'double' if kind == 'double' else 'i64'} {word}")
        if kind == "ptr" and word != AT:
            lines.append(_pointer(f"%pointer{i}", word))
            word = f"%pointer{i}"
        elif kind not in ("ptr", "double", "i64"):
            lines.append(f"%narrow{i} = trunc i64 {word} to {kind}")
            word = f"%narrow{i}"
        passed.append(f"{kind} {word}")
    arguments = "\n".join(lines)
    keep = f"""
        {_pointer("%rows", "%results")}
        %row = getelementptr [{width} x i64], ptr %rows, i64 %thread
        %words = load [{width} x i64], ptr %result
        store [{width} x i64] %words, ptr %row"""
    report = f"""
        {_pointer("%flag", "%failed")}
        %where = load i64, ptr %at
        %before = atomicrmw min ptr %flag, i64 %where monotonic
        ret void"""
    link(
        module,
        f"""{_NO_COUNTING}
        declare i32 @"{symbol}"(ptr, ptr, {", ".join(kinds)})
        define void @thread(i32 %number, {", ".join(parameters)}) alwaysinline {{
            %at = alloca i64
            %raised = alloca ptr
            %result = alloca [{max(width, 1)} x i64]
            store i64 -1, ptr %at
            %thread = zext i32 %number to i64
            %next = add i64 %thread, 1
            {arguments}
            %status = call i32 @"{symbol}"(ptr %result, ptr %raised, {", ".join(passed)})
            switch i32 %status, label %failure [i32 0, label %success i32 {_RETURNED_NONE}, label %success]
        success:
            {keep if plan.keeps_results else ""}
            ret void
        failure:
            {report if plan.checked else "unreachable"}
        }}""",
    )
    return Threaded(module, parameters)


def _pointer(name: str, address: int | str) -> str:
    """Address space 1 is the card's main memory, whose loads are quicker where the compiler knows it."""
    if address == 0:
        return f"{name} = inttoptr i64 0 to ptr"
    return f"""{name}.global = inttoptr i64 {address} to ptr addrspace(1)
        {name} = addrspacecast ptr addrspace(1) {name}.global to ptr"""


def link(module: Any, code: str | bytes) -> None:
    """Add LLVM's text or bitcode to a module."""
    parse = binding.parse_assembly if isinstance(code, str) else binding.parse_bitcode
    other = parse(code)
    other.triple, other.data_layout = module.triple, module.data_layout
    module.link_in(other)


def optimise(module: Any, machine: Any, provided: Sequence[str] = ()) -> None:
    """Inline all into `@kernel`. Raises `Obstacle` if that still calls a function other than those `provided`."""
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name != "kernel" and not each.name.startswith("llvm."):
            each.linkage = "internal"
    module.verify()
    _set_options(*_UNRAVEL_GENERATORS)
    try:
        for _ in range(_ROUNDS):
            builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
            builder.getModulePassManager().run(module, builder)
    finally:
        _set_options("-enable-dfa-jump-thread=false")
    called = [each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")]
    if any(name.startswith("NRT_") for name in called):
        raise Obstacle(
            "One of its functions makes an array, as np.interp and arithmetic on whole arrays do, or a list that does "
            "not become a tuple. A GPU's threads have no memory for that. Use tuples and loops over numbers, and put "
            "tables in params."
        )
    if missing := sorted(set(called) - set(provided)):
        raise Obstacle(f"It calls {re.sub('^numba_', '', missing[0])}, which a GPU does not have.")


def _set_options(*options: str) -> None:
    """They hold for the whole process, so Numba's compiler lock must be held. LLVM ignores any that it lacks."""
    for option in options:
        binding.set_option("mdpkit", option)
