"""The passes over a stored model's rows on the GPU.

Neighbouring threads must read neighbouring memory, so a state is shared among several lanes of a warp: `row_lanes` of
them split each row, and `pair_lanes` such groups split the state's actions. Kernels are compiled for each split.
"""

import functools
from typing import Any

import numpy as np
from cupyx import jit

from mdpkit.bellman.cuda.launch import (
    ALL_LANES,
    INFINITY,
    THREADS,
    WARP,
    ZERO,
    DeviceArray,
    block_max,
    device_rawkernel,
    higher,
    rawkernel,
    variable,
)


def lanes_for(items: float, most: int = WARP) -> int:
    """The largest power of 2 up to both."""
    return min(most, 1 << (max(int(items), 1).bit_length() - 1))


def depth(length: int, row_lanes: int, *, careful: bool) -> int:
    """The most roundings that a term passes through: its product, its lane's sum, and the sum across lanes."""
    return (4 if careful else -(-length // row_lanes)) + row_lanes.bit_length() - 1


@functools.cache
def _expectation(row_lanes: int, careful: bool) -> Any:
    @device_rawkernel
    def expect(begin: int, end: int, successor: DeviceArray, probability: DeviceArray, v: DeviceArray) -> Any:
        # All lanes of a warp must call this together; an idle one passes an empty row.
        total = variable(ZERO)
        lost = total
        for k in range(begin + (np.int32(jit.threadIdx.x) & (row_lanes - 1)), end, row_lanes):
            if careful:  # Kahan's sum, which unlike two-sum survives the fusing of a product into an addition
                term = probability[k] * v[successor[k]] - lost
                larger = total + term
                lost = (larger - total) - term
                total = larger
            else:
                total += probability[k] * v[successor[k]]
        for level in range(row_lanes.bit_length() - 1):
            total += jit.shfl_xor_sync(ALL_LANES, total, 1 << level)
        return total

    return expect


@functools.cache
def backup(row_lanes: int, pair_lanes: int, careful: bool) -> Any:
    """out ← Tv. Each block reports the maxima of v - Tv, Tv - v, -Tv and Tv."""
    expect = _expectation(row_lanes, careful)
    row_bits, state_bits = row_lanes.bit_length() - 1, (row_lanes * pair_lanes).bit_length() - 1

    @rawkernel
    def backup(
        n: int,
        first_pair: DeviceArray,
        first: DeviceArray,
        successor: DeviceArray,
        probability: DeviceArray,
        gain: DeviceArray,
        terminal_gain: DeviceArray,
        discount: Any,
        v: DeviceArray,
        out: DeviceArray,
        policy: DeviceArray,
        partial: DeviceArray,
    ) -> None:
        thread = np.int32(jit.threadIdx.x)
        fall = variable(-INFINITY)
        rise = fall
        depth = fall
        height = fall
        for base in range(jit.blockIdx.x * (THREADS >> state_bits), n, jit.gridDim.x * (THREADS >> state_bits)):
            state = base + (thread >> state_bits)
            own = first_pair[min(state, n)]
            actions = np.int32(first_pair[min(state + 1, n)] - own)
            most = actions
            if row_lanes > 1:
                for level in range(state_bits, 5):
                    most = max(most, jit.shfl_xor_sync(ALL_LANES, most, 1 << level))
            best = variable(-INFINITY)
            choice = actions
            for start in range(0, most, pair_lanes):
                action = start + ((thread >> row_bits) & (pair_lanes - 1))
                begin = first[own + min(action, actions)]
                end = first[own + min(action + 1, actions)]
                payoff = gain[own + action] if action < actions else -INFINITY
                q = payoff + discount * expect(begin, end, successor, probability, v)
                if q > best:
                    best = q
                    choice = action
            for level in range(row_bits, state_bits):
                rival = jit.shfl_xor_sync(ALL_LANES, best, 1 << level)
                rival_choice = jit.shfl_xor_sync(ALL_LANES, choice, 1 << level)
                if rival > best or (rival == best and rival_choice < choice):
                    best = rival
                    choice = rival_choice
            if state < n and thread & ((1 << state_bits) - 1) == 0:
                if actions == 0:
                    best = terminal_gain[state]
                out[state] = best
                policy[state] = min(choice, actions - 1)
                change = best - v[state]
                fall = higher(fall, -change)
                rise = higher(rise, change)
                depth = higher(depth, -best)
                height = higher(height, best)
        block_max(fall, partial, 4, 0)
        block_max(rise, partial, 4, 1)
        block_max(depth, partial, 4, 2)
        block_max(height, partial, 4, 3)

    return backup


@functools.cache
def sweep(row_lanes: int) -> Any:
    """out ← weight·rhs + scale·Px under a policy. Each block reports the maxima of x - out and out - x."""
    expect = _expectation(row_lanes, False)
    row_bits = row_lanes.bit_length() - 1

    @rawkernel
    def sweep(
        n: int,
        first_pair: DeviceArray,
        first: DeviceArray,
        successor: DeviceArray,
        probability: DeviceArray,
        policy: DeviceArray,
        weight: Any,
        rhs: DeviceArray,
        scale: Any,
        x: DeviceArray,
        out: DeviceArray,
        partial: DeviceArray,
    ) -> None:
        thread = np.int32(jit.threadIdx.x)
        fall = variable(-INFINITY)
        rise = fall
        for base in range(jit.blockIdx.x * (THREADS >> row_bits), n, jit.gridDim.x * (THREADS >> row_bits)):
            state = base + (thread >> row_bits)
            action = policy[state] if state < n else -1
            pair = first_pair[min(state, n)] + max(action, 0)
            future = expect(first[pair], first[pair + np.int32(action >= 0)], successor, probability, x)
            if state < n and thread & (row_lanes - 1) == 0:
                result = weight * rhs[state] + scale * future
                out[state] = result
                fall = higher(fall, x[state] - result)
                rise = higher(rise, result - x[state])
        block_max(fall, partial, 2, 0)
        block_max(rise, partial, 2, 1)

    return sweep
