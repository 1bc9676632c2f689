"""The graph searches that put states in order."""

import numpy as np

from mdpkit.model.graph import extend_reach
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import offsets
from mdpkit.runtime.hardware import prefetch, short_loop
from mdpkit.runtime.jit import ONE, Floats, Ints, as_unsigned, kernel, signed_int, unsigned
from mdpkit.runtime.memory import empty
from mdpkit.runtime.threads import Blocks

_NEW, _SEEN = 0, 1

# Only speed rests on these.
_MOST = 0.75  # of the states
_STATES_AHEAD = 8  # whose predecessors are prefetched


def breadth_first(mdp: MDP, v: Floats) -> Ints:
    """The states by their distance, under any actions, to those of highest value."""
    n, kind = mdp.n_states, mdp.rows.successor.dtype
    graph, blocks = (as_unsigned(mdp.first_pair), *mdp.rows[:2]), Blocks(n, mdp.n_transitions, 1, mdp.state_at)
    cursor = np.zeros(n, np.int64)
    blocks.run(_transpose, *graph, np.full(n, n, kind), cursor, empty(0, kind))
    first = offsets(cursor).astype(np.int64)
    predecessor = empty(first[-1], kind)
    blocks.run(_transpose, *graph, np.full(n, n, kind), first[:-1].copy(), predecessor)
    seen, order = v == v.max(), empty(n + 1, kind)
    roots = np.flatnonzero(seen)
    order[: len(roots)] = roots
    _spread(first, predecessor, len(roots), seen, order)
    return order[:n]


def flows_one_way(mdp: MDP, v: Floats) -> bool:
    """Whether one pass through the states as they are numbered, up or down, carries the highest value to most."""
    return any(extend_reach(mdp, v == v.max(), step, any_entry=True) > _MOST * mdp.n_states for step in (1, -1))


def depth_first(low: Ints, high: Ints, successor: Ints, probability: Floats) -> Ints:
    """Each state of a chain after its successors, the likeliest first, as far as cycles allow.

    Incomplete factors are then exact on trees and acyclic chains, and miss one transition of a cycle.
    """
    order, stack = empty(len(low), successor.dtype), empty(len(low), np.int64)
    _finish_order(low, high, successor, probability, order, np.zeros(len(low), np.uint8), stack, low.copy())
    return order


@kernel
def _transpose(
    begin: int, end: int, first_pair: Ints, first: Ints, successor: Ints, latest: Ints, cursor: Ints, predecessor: Ints
) -> None:
    """Count each state's distinct predecessors in `cursor`, and list them if there is room."""
    for state in range(unsigned(begin), unsigned(end)):
        latest[state] = state
        for k in range(first[first_pair[state]], first[first_pair[state + ONE]]):
            short_loop()
            target = successor[k]
            if latest[target] != state:
                if len(predecessor):
                    predecessor[unsigned(cursor[target])] = state
                cursor[target] += 1
                latest[target] = state


@kernel
def _spread(first: Ints, predecessor: Ints, found: int, seen: Ints, order: Ints) -> None:
    """From the first `found` states of `order`, and from the next unseen state whenever that runs out."""
    root = 0
    for i in range(len(seen)):
        if i == found:
            while seen[root]:
                root += 1
            order[i], seen[root], found = root, True, found + 1
        prefetch(predecessor, first[order[min(i + _STATES_AHEAD, found - 1)]])
        for k in range(first[order[i]], first[order[i] + ONE]):
            short_loop()
            order[unsigned(found)] = state = predecessor[unsigned(k)]
            found += not seen[state]
            seen[state] = True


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
