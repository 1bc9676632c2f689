"""The states in breadth-first order. It is the same on any number of threads."""

import numpy as np

from mdpkit.model.mdp import MDP
from mdpkit.runtime.hardware import prefetch, short_loop
from mdpkit.runtime.jit import ONE, Array, Ints, as_unsigned, kernel, unsigned
from mdpkit.runtime.memory import empty
from mdpkit.runtime.threads import Blocks, in_parallel

_STATES_AHEAD = 8  # whose predecessors are prefetched (speed)


def by_distance(mdp: MDP, roots: Array, threads: int | None) -> Ints:
    """The states by their distance, under any actions, to those marked as `roots`."""
    n, kind = mdp.n_states, mdp.rows.successor.dtype
    first, predecessor = _predecessors(mdp, threads)
    order, found = empty(n + 1, kind), np.flatnonzero(roots)
    order[: len(found)] = found
    _spread(first, predecessor, len(found), roots.copy(), order)
    return order[:n]


def _predecessors(mdp: MDP, threads: int | None) -> tuple[Ints, Ints]:
    """Where each state's begin in a list, and the list, in which they rise."""
    n, kind = mdp.n_states, mdp.rows.successor.dtype
    # Each thread keeps two figures for every state, and all of those should take less memory than the model.
    count = min(Blocks(n, mdp.n_transitions, threads).threads, 1 + mdp.n_transitions // n)
    cuts = np.r_[0, mdp.state_at(np.arange(1, count) * mdp.n_transitions // count), n].astype(np.int64)
    figures, first = np.zeros((count, n, 2), np.promote_types(kind, mdp.rows.first.dtype)), np.zeros(n + 1, np.int64)
    graph, blocks = (cuts, as_unsigned(mdp.first_pair), *mdp.rows[:2]), np.arange(count + 1, dtype=np.int64)
    touched = in_parallel(_transpose, blocks, (*graph, figures, first, empty(0, kind)))
    Blocks(n, n * count, threads).run(_stack, np.array(touched, np.int64), figures, first)
    np.cumsum(first, out=first)
    predecessor = empty(first[-1], kind)
    in_parallel(_transpose, blocks, (*graph, figures, first, predecessor))
    return first, predecessor


@kernel
def _transpose(
    block: int,
    _: int,
    cuts: Ints,
    first_pair: Ints,
    first: Ints,
    successor: Ints,
    figures: Ints,
    start: Ints,
    out: Ints,
) -> tuple[int, int]:
    """Count each state's distinct predecessors in a block, and list them if there is room.

    A state's two figures are that count, and one more than the last predecessor. Returns the range of the states
    whose figures it has touched; pages beyond that cost nothing.
    """
    own, low, high = figures[block], unsigned(cuts[block]), unsigned(cuts[block + 1])
    for state in range(low, high):
        own[state, 1] = state + ONE
        for k in range(first[first_pair[state]], first[first_pair[state + ONE]]):
            short_loop()
            target = successor[k]
            if own[target, 1] != state + ONE:
                if len(out):
                    out[unsigned(start[target]) + own[target, 0]] = state
                own[target, 0] += ONE
                own[target, 1] = state + ONE
                low, high = min(low, unsigned(target)), max(high, target + ONE)
    return low, high


@kernel
def _stack(begin: int, end: int, touched: Ints, figures: Ints, totals: Ints) -> None:
    """Make each block's counts begin where those of the block before end. A state's total goes one entry further on."""
    for own in range(len(figures)):
        for state in range(unsigned(max(begin, touched[own, 0])), unsigned(min(end, touched[own, 1]))):
            before = totals[state + ONE]
            totals[state + ONE] = unsigned(before) + figures[own, state, 0]
            figures[own, state, 0], figures[own, state, 1] = before, 0


@kernel
def _spread(first: Ints, predecessor: Ints, found: int, seen: Ints, order: Ints) -> None:
    """From the first `found` states of `order`, and from the next unseen state whenever that runs out."""
    root = 0
    for i in range(len(seen)):
        if i == found:
            while seen[root]:
                root += 1
            order[i], seen[root], found = root, True, found + 1
        prefetch(first, order[min(i + 2 * _STATES_AHEAD, found - 1)])
        prefetch(predecessor, first[order[min(i + _STATES_AHEAD, found - 1)]])
        for k in range(first[order[i]], first[order[i] + ONE]):
            short_loop()
            order[unsigned(found)] = state = predecessor[unsigned(k)]
            found += not seen[state]
            seen[state] = True
