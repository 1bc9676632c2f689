"""The graph searches that put states in order."""

import numpy as np

from mdpkit.model.graph import extend_reach
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Array, Floats, Ints, kernel, signed_int, unsigned
from mdpkit.runtime.memory import empty

_NEW, _SEEN = 0, 1

_MOST = 0.75  # of the states; only speed rests on it


def flows_one_way(mdp: MDP, best: Array) -> bool:
    """Whether one pass through the states as they are numbered, up or down, carries news of the `best` to most."""
    return any(extend_reach(mdp, best.copy(), step, any_entry=True) > _MOST * mdp.n_states for step in (1, -1))


def depth_first(low: Ints, high: Ints, successor: Ints, probability: Floats) -> Ints:
    """Each state of a chain after its successors, the likeliest first, as far as cycles allow.

    Incomplete factors are then exact on trees and acyclic chains, and miss one transition of a cycle.
    """
    order, stack = empty(len(low), successor.dtype), empty(len(low), np.int64)
    _finish_order(low, high, successor, probability, order, np.zeros(len(low), np.uint8), stack, low.copy())
    return order


@kernel
def _finish_order(
    low: Ints, high: Ints, successor: Ints, probability: Floats, order: Ints, mark: Ints, stack: Ints, cursor: Ints
) -> None:
    finished = 0
    for root in range(len(low)):
        depth, stack[0] = int(mark[root] == _NEW), root
        while depth:
            state, following = unsigned(stack[depth - 1]), -1
            if mark[state] == _NEW:
                mark[state], likeliest = _SEEN, 0.0
                for k in range(low[state], high[state]):
                    if probability[k] > likeliest and mark[successor[k]] == _NEW:
                        following, likeliest = signed_int(successor[k]), probability[k]
            while following < 0 and cursor[state] < high[state]:
                if mark[successor[cursor[state]]] == _NEW:
                    following = signed_int(successor[cursor[state]])
                cursor[state] += 1
            if following >= 0:
                stack[depth], depth = following, depth + 1
            else:
                order[finished], finished, depth = state, finished + 1, depth - 1
