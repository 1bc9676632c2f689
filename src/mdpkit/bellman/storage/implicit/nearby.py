"""A rough backup, which looks for each state's best action near its last one and near its neighbour's."""

from typing import Any

import numpy as np

from mdpkit.bellman.storage.implicit.loop import Weights, q_factor
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import conform, item_of, read, same, shared_with_users, state_at, with_positions, write
from mdpkit.runtime.jit import Array, Floats, Ints

_FIRST_STRIDE = 2  # which lets the search step over a small dip; only speed rests on it


@shared_with_users
def _climb(dynamics: Dynamics, index: Any, state: Any, options: Any, guesses: Any, weights: Weights, v: Floats) -> Any:
    """The position and the Q-factor of a local maximum. Strides double while they gain, and else turn or halve.

    The Q-factor is asked for in one place only, since each such place compiles the user's functions again.
    """
    own, neighbours = guesses
    count = len(options)
    best, position, trial = -np.inf, own, own
    tried = failed = 0
    stride = _FIRST_STRIDE
    while stride:
        q = -np.inf
        if 0 <= trial < count:
            q = q_factor(dynamics, index, state, item_of(options, trial, dynamics.like_action), weights, v)
        gained = q > best
        if gained:
            best, position = q, trial
        tried += 1
        if tried == 1:
            trial = min(neighbours, count - 1)
        elif best == -np.inf:  # both guesses are forbidden, so go through the actions up to one that is not
            trial = tried - 2
            stride = stride if trial < count else 0
        else:
            if gained:
                stride, failed = 2 * stride if tried > 2 else stride, 0
            elif tried > 2:
                stride, failed = -stride, failed + 1
            if failed == 2:
                stride, failed = int(stride / 2), 0
            trial = position + stride
    return position, best


def search_nearby(
    at: Ints,
    dynamics: Dynamics,
    index: Any,
    begin: int,
    end: int,
    step: int,
    weights: Weights,
    idle: Array,
    otherwise: Floats,
    v: Floats,
    out: Floats,
    policy: Array,
    positions: Ints,
    scratch: Array,
) -> None:
    """As `maximise`, from a `policy` and the `positions` of its actions, which it updates. A position may be stale."""
    like, neighbours = dynamics.like_action, positions[begin] if begin < end else 0
    for i in range(begin, end, step):
        at[0] = i
        if idle[i]:
            out[i] = otherwise[i]
            continue
        state = state_at(index, i, dynamics.like)
        options = with_positions(dynamics.actions(state, *dynamics.action_args), scratch, like)
        own, last = positions[i], read(policy, i, like)
        if own >= len(options) or (own >= 0 and not same(conform(item_of(options, own, like), like), last)):
            own = len(options) - 1
            while own > 0 and not same(conform(item_of(options, own, like), like), last):
                own -= 1
        own, out[i] = _climb(dynamics, index, state, options, (max(own, 0), max(neighbours, 0)), weights, v)
        if out[i] == -np.inf:
            raise ValueError("the actions differ between calls")
        positions[i] = neighbours = own
        write(policy, i, conform(item_of(options, own, like), like))
