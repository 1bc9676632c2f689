"""The full backup of sure decisions whose successors lie on lines. It reads their values without locating them."""

from typing import Any

import numpy as np

from mdpkit.compiler.outcomes import Dynamics, walk
from mdpkit.compiler.primitives import conform, shared, state_at, write
from mdpkit.runtime.jit import Array, Floats, Ints, unsigned


@shared
def _add_reward(total: float, mass: float, probability: float, state: Any, reward: float, context: Any) -> float:
    return total + reward  # only a forbidden pair has more than one outcome


def maximise_on_lines(
    at: Ints,
    dynamics: Dynamics,
    index: Any,
    begin: int,
    end: int,
    step: int,
    lines: Ints,
    otherwise: Floats,
    ahead: Floats,
    out: Floats,
    policy: Array,
) -> None:
    """As `maximise`, with `ahead` discounted already."""
    last = len(ahead) - 1
    for i in range(begin, end, step):
        at[0] = i
        state = state_at(index, i, dynamics.like)
        best, choice = -np.inf, dynamics.like_action
        successor, slope = lines[i, 0], lines[i, 1]
        for action in dynamics.actions(state, *dynamics.action_args):
            reward = walk(dynamics, state, action, _add_reward, -0.0, 0, 0.0, True).total
            q = reward + ahead[unsigned(successor if 0 <= successor <= last else last)]
            if q > best:
                best, choice = q, conform(action, dynamics.like_action)
            successor += slope
        out[i] = best if best > -np.inf else otherwise[i]
        write(policy, i, choice)
