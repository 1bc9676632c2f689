"""Compiling and launching GPU kernels, and reducing over their threads."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np
from cupyx import jit

from mdpkit.runtime.jit import Floats

DeviceArray = Any

THREADS = 256
WARP = 32
ALL_LANES = 0xFFFFFFFF
ZERO, INFINITY = np.float64(0), np.float64(np.inf)


def _compiled(function: Callable[..., Any], *, device: bool) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # CuPy calls its compiler experimental
        return jit.rawkernel(device=device)(function)


# CuPy warns of any decorator without "rawkernel" in its name.
rawkernel = functools.partial(_compiled, device=False)
device_rawkernel = functools.partial(_compiled, device=True)


@functools.cache
def _most_blocks(device: int) -> int:
    return int(cp.cuda.Device(device).attributes["MultiProcessorCount"]) * 16


def launch(function: Any, threads: int, *args: Any, results: int = 0) -> DeviceArray:
    """Run a kernel that strides over `threads` items. Its last argument receives `results` numbers from each block.

    The grid depends on the size and the card alone, so a reduction gives the same bits every time.
    """
    blocks = max(1, min(-(-threads // THREADS), _most_blocks(cp.cuda.get_device_id())))
    partial = cp.empty(blocks * results) if results else None
    function((blocks,), (THREADS,), (*args, partial) if results else args)
    return partial


def fetch(partial: DeviceArray, results: int) -> Floats:
    """A launch's results, with a row per block. Waits for the GPU."""
    rows: Floats = partial.get().reshape(-1, results)
    return rows


def _block_reducer(merge: Any) -> Any:
    @device_rawkernel
    def reduce(x: Any, partial: DeviceArray, results: int, which: int) -> None:
        shared = jit.shared_memory(np.float64, THREADS)
        thread = np.int32(jit.threadIdx.x)
        shared[thread] = x
        half = variable(THREADS // 2)
        jit.syncthreads()
        while half > 0:
            if thread < half:
                shared[thread] = merge(shared[thread], shared[thread + half])
            half >>= 1
            jit.syncthreads()
        if thread == 0:
            partial[np.int32(jit.blockIdx.x) * results + which] = shared[0]
        jit.syncthreads()

    return reduce


@device_rawkernel
def variable(x: Any) -> Any:
    """CuPy takes a name that is bound to a constant for a constant itself, unless it passes through a call."""
    return x


@device_rawkernel
def higher(highest: Any, x: Any) -> Any:
    """The maximum, with NaN counted as infinite so that it cannot hide."""
    return highest if x <= highest else (x if x == x else INFINITY)


@device_rawkernel
def _plus(x: Any, y: Any) -> Any:
    return x + y


block_max, block_sum = _block_reducer(higher), _block_reducer(_plus)
