"""One policy's rows of a model on the GPU."""

import cupy as cp
import numpy as np

from mdpkit.bellman.cuda import kernels
from mdpkit.bellman.cuda.jacobi import JacobiMatrix, worth_packing
from mdpkit.bellman.cuda.launch import DeviceArray, fetch, launch
from mdpkit.bellman.cuda.vectors import DeviceSpace
from mdpkit.bellman.operator import Range, System
from mdpkit.bellman.polynomial import PlainSplitting, PolynomialSystem
from mdpkit.model.mdp import MDP

_LAUNCH_WORK = 3_000_000  # transitions that the GPU reads in the time that Python takes to launch a kernel
_BATCH_WORK = 10_000_000_000  # transitions between returns to Python: well under a second
_DEGREE = 12  # a multiple of the short periods, and enough that sweeps outweigh the vector work


def repeats(wanted: int, work: int) -> int:
    return max(1, min(wanted, _BATCH_WORK // (work + _LAUNCH_WORK)))


class CudaChain(PlainSplitting):
    """Sweeps read the policy's rows where they lie; only a Krylov solve runs long enough to gain from packing them."""

    def __init__(self, mdp: MDP, rows: list[DeviceArray], row_lanes: int) -> None:
        self.space, self._mdp, self._rows, self._row_lanes = DeviceSpace(), mdp, rows, row_lanes
        self._work = mdp.n_transitions * mdp.n_states // max(mdp.n_pairs, 1)
        self._policy = cp.full(mdp.n_states, -1, np.int32)
        self._system: System | None = None
        self.cost = (self._work + _LAUNCH_WORK) / (mdp.n_transitions + _LAUNCH_WORK)

    def follow(self, policy: DeviceArray) -> float:
        changed = int(cp.count_nonzero(policy != self._policy))
        self._policy, self._system = policy, None if changed else self._system
        return changed / self._mdp.n_states

    def sweep(self, rhs: DeviceArray, x: DeviceArray, times: int) -> tuple[DeviceArray, Range, int]:
        times, out = repeats(times, self._work), cp.empty_like(x)
        for _ in range(times):
            partial = self.step(1, rhs, 1, x, out)
            x, out = out, x
        fall, rise = fetch(partial, 2).max(axis=0).tolist()
        return x, Range(-fall, rise), times

    def solve_directly(self, rhs: DeviceArray) -> None:
        return None

    def precondition(self, *, another: bool = False) -> System:
        if self._system is None:
            matrix = JacobiMatrix(self._mdp, self._rows, self._policy) if worth_packing(self._mdp) else self
            self._system = PolynomialSystem(self.space, matrix, _DEGREE)
        return self._system

    def step(self, weight: float, y: DeviceArray, sign: float, x: DeviceArray, out: DeviceArray) -> DeviceArray:
        n, scale = self._mdp.n_states, np.float64(sign * self._mdp.discount)
        arguments = n, *self._rows, self._policy, np.float64(weight), y, scale, x, out
        return launch(kernels.sweep(self._row_lanes), n * self._row_lanes, *arguments, results=2)
