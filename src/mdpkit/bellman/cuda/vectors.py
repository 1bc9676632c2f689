"""Vector arithmetic on the GPU, in the precision of the vectors given."""

from typing import Any

import cupy as cp
import numpy as np
from cupyx import jit

from mdpkit.bellman.cuda.launch import ZERO, DeviceArray, block_sum, fetch, launch, rawkernel, variable
from mdpkit.bellman.operator import Term, three_terms


class DeviceSpace:
    def combine(self, *terms: Term, plus: float = 0.0, out: DeviceArray | None = None) -> DeviceArray:
        (a, x), (b, y), (c, z) = three_terms(terms)
        out, real = cp.empty_like(x) if out is None else out, x.dtype.type
        launch(_combine, x.size, x.size, real(a), x, real(b), y, real(c), z, real(plus), out)
        return out

    def dot(self, x: DeviceArray, y: DeviceArray) -> float:
        return float(fetch(launch(_dot, x.size, x.size, x, y, results=1), 1).sum())


@rawkernel
def _combine(
    n: int, a: Any, x: DeviceArray, b: Any, y: DeviceArray, c: Any, z: DeviceArray, plus: Any, out: DeviceArray
) -> None:
    for i in range(jit.grid(1), n, jit.gridsize(1)):
        out[i] = a * x[i] + b * y[i] + c * z[i] + plus


@rawkernel
def _dot(n: int, x: DeviceArray, y: DeviceArray, partial: DeviceArray) -> None:
    total = variable(ZERO)
    for i in range(jit.grid(1), n, jit.gridsize(1)):
        total += np.float64(x[i]) * y[i]
    block_sum(total, partial, 1, 0)
