"""Kernels still run when Numba's internals are missing. Each case compiles afresh, in a process of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mdpkit as mk
from tests.runtime.scripts import output_of

REMOVALS = {
    "the cache's class": "import numba.core.ccallback; del numba.core.caching.FunctionCache",
    "the cache's methods": "del numba.core.caching.Cache._load_overload, numba.core.caching.Cache._save_overload",
    "the options' class": "del numba.core.cpu.CPUTargetOptions",
    "the options": """
numba.core.cpu.CPUTargetOptions = type("Options", (), {"nogil": None})

def njit(*functions, njit=numba.njit, **options):
    ours = sys._getframe(1).f_globals["__name__"].startswith("mdpkit")
    assert not ours or not {"_nrt", "no_cfunc_wrapper", "no_cpython_wrapper", "forceinline"} & set(options)
    return njit(*functions, **options)

numba.njit = njit
""",
    "instructions": """
del ir.InlineAsm, ir.IRBuilder.load_atomic
declare = ir.Module.declare_intrinsic
ir.Module.declare_intrinsic = lambda self, name, *rest: declare(self, name, *rest) if "prefetch" not in name else 1 / 0
""",
}
PRELUDE = """
import sys, numba, numba.core.caching, numba.core.cpu, numpy as np
from llvmlite import ir
"""
KERNEL = """
from mdpkit.runtime.hardware import prefetch, reread, short_loop
from mdpkit.runtime.jit import inlined, kernel
from mdpkit.runtime.rounding import add_product

@inlined
def square(x):
    return add_product(0.0, 0.0, x, x)[0]

@kernel
def squares(x):
    total = 0.0
    for i in range(len(x)):
        short_loop()
        prefetch(x, i + 8)
        reread(x, i)
        total += square(x[i])
    return total

print(squares(np.arange(4)), bool(squares.stats.cache_hits))
"""


@pytest.mark.parametrize("internal", REMOVALS)
def test_a_kernel_runs_and_is_cached_if_it_can_be(internal, tmp_path):
    script = PRELUDE + REMOVALS[internal] + KERNEL
    outputs = [output_of(script, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert outputs == ["14.0 False", "14.0 False" if internal == "the cache's methods" else "14.0 True"]


@pytest.mark.parametrize("removal", [REMOVALS["instructions"], "del numba._dispatcher.compute_fingerprint"])
def test_threads_share_out_a_kernel_without_them(removal, tmp_path):
    script = """
from mdpkit.runtime.jit import kernel
from mdpkit.runtime.threads import Blocks
print(Blocks(9, 10**6, 3).run(kernel(lambda begin, end, scale: scale * end), 2))
"""
    assert output_of(PRELUDE + removal + script, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) == "[6, 12, 18]"


def test_a_damaged_cache_costs_only_time(tmp_path):
    output_of(PRELUDE + KERNEL, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))
    damaged = [file.write_bytes(b"?") for file in tmp_path.rglob("*.nbc")]
    assert damaged
    assert output_of(PRELUDE + KERNEL, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) == "14.0 False"


def test_a_stored_model_solves_with_several_of_them_missing(tmp_path):
    removals = [REMOVALS[internal] for internal in ("the cache's methods", "the options", "instructions")]
    solve = """
import mdpkit as mk
print(mk.solve(mk.from_pairs([0, 1], [0, 0], [[0, 1], [1, 0]], rewards=[3, 0], discount=0.5)).value.round(5).tolist())
"""
    assert output_of(PRELUDE + "\n".join(removals) + solve, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) == "[4.0, 2.0]"


def test_a_kernel_is_compiled_anew_when_what_it_inlines_has_changed(tmp_path):
    package = shutil.copytree(Path(mk.__file__).parent, tmp_path / "mdpkit", ignore=shutil.ignore_patterns("*.nb?"))
    header = "from mdpkit.runtime.jit import inlined, kernel\n"
    (package / "outer.py").write_text(f"{header}from mdpkit.inner import part\n@kernel\ndef whole(): return part()")
    command = [sys.executable, "-Bc", "from mdpkit.outer import whole; print(whole(), len(whole.stats.cache_hits))"]
    answers = []
    for number in (1, 1, 2):
        (package / "inner.py").write_text(f"{header}@inlined\ndef part(): return {number}")
        answers.append(subprocess.check_output(command, cwd=tmp_path, text=True).split())
    assert answers == [["1", "0"], ["1", "1"], ["2", "0"]]
