"""A policy's matrix with its self-loops divided out, packed so that multiplying by it moves few bytes.

Entry k of every row lies side by side, with its successor as an offset from the state. In a structured model most rows
then look alike, and a state needs only the number of its row in a small table. The table is keyed by a hash, and may be
in float32: an inexact matrix can cost iterations but never accuracy, since each correction is checked on the true rows.
"""

import functools
import math
from typing import Any

import cupy as cp
import numpy as np
from cupyx import jit

from mdpkit.bellman.cuda.launch import DeviceArray, device_rawkernel, launch, rawkernel, variable
from mdpkit.bellman.cuda.vectors import DeviceSpace
from mdpkit.model.mdp import MDP

_LONGEST_ROW = 32
_TABLE_ROWS = 2**15
_PROBES = 16
_LEAST_GAP_FOR_FLOAT32 = 5e-4
_MIX = np.uint64(0x9E3779B97F4A7C15)


def worth_packing(mdp: MDP) -> bool:
    longest = mdp.row_survey.longest
    return longest <= _LONGEST_ROW and mdp.n_states * longest < 2**31 and longest * mdp.n_pairs < 4 * mdp.n_transitions


class JacobiMatrix:
    """J = D⁻¹(αP - its diagonal), where D is the diagonal of I - αP. A `Splitting`."""

    def __init__(self, mdp: MDP, rows: list[DeviceArray], policy: DeviceArray) -> None:
        n, gap = mdp.n_states, 1 - mdp.discount
        self._n, self._real = n, np.float32 if gap >= _LEAST_GAP_FOR_FLOAT32 else np.float64
        self.finest = 0.3 * float(np.finfo(self._real).eps) / gap
        self._inverse_diagonal, self._row = cp.empty(n, self._real), cp.empty(n, np.uint16)
        for self._shared in (True, False):
            self._stride = _TABLE_ROWS if self._shared else n
            size = self._stride * mdp.row_survey.longest
            self._offset, self._weight = cp.zeros(size, np.int32), cp.zeros(size, self._real)
            keys, found = cp.zeros(_TABLE_ROWS, np.uint64), cp.zeros(2, np.int32)
            model = *rows, policy, np.float64(mdp.discount)
            launch(_pack, n, n, *model, self._shared, keys, *self._table(), self._inverse_diagonal, found)
            overflow, width = found.get().tolist()
            if not overflow:
                break
        self._multiply = _multiply(width, self._shared)

    def enter(self, residual: DeviceArray) -> DeviceArray:
        self._unit = math.sqrt(DeviceSpace().dot(residual, residual)) or 1.0  # float32 has little range
        return (residual * (1 / self._unit)).astype(self._real, copy=False) * self._inverse_diagonal

    def step(self, weight: float, y: DeviceArray, sign: float, x: DeviceArray, out: DeviceArray) -> None:
        launch(self._multiply, self._n, self._n, *self._table(), self._real(weight), y, self._real(sign), x, out)

    def leave(self, x: DeviceArray) -> DeviceArray:
        return cp.multiply(x, self._unit, dtype=np.float64)

    def _table(self) -> tuple[Any, ...]:
        return self._row, self._stride, self._offset, self._weight


@device_rawkernel
def _mixed(key: Any, x: Any) -> Any:
    product = (key ^ np.uint64(x)) * _MIX
    return product ^ (product >> np.uint64(29))


@rawkernel
def _pack(
    n: int,
    first_pair: DeviceArray,
    first: DeviceArray,
    successor: DeviceArray,
    probability: DeviceArray,
    policy: DeviceArray,
    discount: Any,
    shared: bool,
    keys: DeviceArray,
    rows: DeviceArray,
    stride: int,
    offset: DeviceArray,
    weight: DeviceArray,
    inverse_diagonal: DeviceArray,
    found: DeviceArray,
) -> None:
    # found[0] is set if the table overflows, and found[1] to the most entries in a row.
    for state in range(jit.grid(1), n, jit.gridsize(1)):
        pair = first_pair[state] + max(policy[state], 0)
        begin = first[pair]
        end = first[pair + np.int32(policy[state] >= 0)]
        diagonal = variable(np.float64(1))
        key = _mixed(_MIX, end - begin)
        for k in range(begin, end):
            key = _mixed(_mixed(key, successor[k] - state), probability[k] * 2**62)
            if successor[k] == state:
                diagonal -= discount * probability[k]
        inverse_diagonal[state] = 1 / diagonal
        key |= np.uint64(1)  # 0 marks a free row
        row = np.int32(state)
        holder = variable(np.uint64(0))
        if shared:
            for probe in range(_PROBES):
                row = np.int32((key >> np.uint64(40)) + np.uint64(probe)) & (stride - 1)
                holder = keys[row]
                if holder == 0:
                    holder = jit.atomic_cas(keys, row, holder, key)
                if holder == 0 or holder == key:
                    break
            rows[state] = np.uint16(row)
        if holder == 0:
            width = variable(0)
            for k in range(begin, end):
                if successor[k] != state:
                    offset[width * stride + row] = np.int32(successor[k] - state)
                    weight[width * stride + row] = discount * probability[k] / diagonal
                    width += 1
            if width > found[1]:
                jit.atomic_max(found, 1, width)
        elif holder != key:
            found[0] = 1


@functools.cache
def _multiply(width: int, shared: bool) -> Any:
    @rawkernel
    def multiply(
        n: int,
        rows: DeviceArray,
        stride: int,
        offset: DeviceArray,
        weight: DeviceArray,
        own: Any,
        y: DeviceArray,
        sign: Any,
        x: DeviceArray,
        out: DeviceArray,
    ) -> None:
        for state in range(jit.grid(1), n, jit.gridsize(1)):
            row = np.int32(state)
            if shared:
                row = np.int32(rows[state])
            total = 0 * own
            for k in jit.range(width, unroll=True):
                total += weight[k * stride + row] * x[state + offset[k * stride + row]]
            out[state] = sign * total + own * y[state] if own != 0 else sign * total

    return multiply
