"""The Bellman operator of an `MDP` in a GPU's memory."""

import cupy as cp
import numpy as np

from mdpkit.bellman.cuda import kernels
from mdpkit.bellman.cuda.chain import CudaChain, repeats
from mdpkit.bellman.cuda.launch import WARP, DeviceArray, fetch, launch
from mdpkit.bellman.cuda.memory import upload
from mdpkit.bellman.cuda.vectors import DeviceSpace
from mdpkit.bellman.operator import Backup, Range
from mdpkit.bellman.stored.operator import rounding_of
from mdpkit.model.errors import DeviceError
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Array, Floats

_MOST_STATES = 2_000_000_000  # kernels count states in int32, and a stride may overshoot
_VECTORS = 16  # at most this many are alive at once
_PER_LANE = 4  # entries of a row, at least


class CudaOperator:
    def __init__(self, mdp: MDP) -> None:
        if mdp.n_states > _MOST_STATES:
            raise DeviceError(f"A GPU solves models of up to {_MOST_STATES:,} states. Solve this one on the CPU.")
        self.discount, self.space, self._mdp = mdp.discount, DeviceSpace(), mdp
        arrays = mdp.first_pair, *mdp.rows, mdp.gain, mdp.terminal_gain
        self._model = upload(arrays, workspace=8 * _VECTORS * mdp.n_states)
        self._terminal = self._model[0][1:] == self._model[0][:-1]
        self.has_terminals = bool(self._terminal.any())
        self._row_lanes = kernels.lanes_for(mdp.n_transitions / max(mdp.n_pairs, 1) / _PER_LANE)
        self._pair_lanes = kernels.lanes_for(mdp.n_pairs / mdp.n_states, most=WARP // self._row_lanes)
        self._compile(careful=False)

    def vector(self, values: Floats | None) -> DeviceArray:
        return self._pinned(cp.zeros(self._mdp.n_states) if values is None else cp.asarray(values))

    def to_numpy(self, vector: DeviceArray) -> Array:
        array: Array = vector.get()
        return array

    def backup(self, v: DeviceArray, times: int = 1) -> Backup:
        n, times, out = self._mdp.n_states, repeats(times, self._mdp.n_transitions), v
        policy, threads = cp.empty(n, np.int32), n * self._row_lanes * self._pair_lanes
        for _ in range(times):
            v, out = out, cp.empty(n)
            partial = launch(
                self._kernel, threads, n, *self._model, np.float64(self.discount), v, out, policy, results=4
            )
        fall, rise, depth, height = fetch(partial, 4).max(axis=0).tolist()
        return Backup(v, out, policy, Range(-fall, rise), Range(-depth, height), self._rounding, times)

    def shifted(self, v: DeviceArray, shift: float) -> DeviceArray:
        return self._pinned(v + shift)

    def relax(self, v: DeviceArray, shift: float) -> DeviceArray:
        """Sweeps in place would race, so a plain backup takes their place."""
        return self.backup(self.shifted(v, shift) if shift else v).value

    def chain(self) -> CudaChain:
        return CudaChain(self._mdp, self._model[:4], self._row_lanes)

    def sharpen(self) -> None:
        self._compile(careful=True)

    def _compile(self, *, careful: bool) -> None:
        self._kernel = kernels.backup(self._row_lanes, self._pair_lanes, careful)
        depth = kernels.depth(self._mdp.row_survey.longest, self._row_lanes, careful=careful)
        self._rounding = rounding_of(self._mdp, depth, careful=careful)

    def _pinned(self, v: DeviceArray) -> DeviceArray:
        return cp.where(self._terminal, self._model[-1], v) if self.has_terminals else v
