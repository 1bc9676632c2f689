"""Strongly connected components, by one depth-first search (Pearce's form of Tarjan's algorithm).

SciPy's search does not give the order within a component, cannot stop early, and cannot be called from a kernel.
"""

from typing import NamedTuple

import numpy as np

from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Array, Ints, kernel, signed_int, unsigned
from mdpkit.runtime.memory import empty

UNLIMITED = 2**62
_LEFT_OUT = 2**32 - 1  # a rank that counts as finished


class Search(NamedTuple):
    """The graph to search, and room for the search. State s leads to `targets[begin[s]:end[s]]`."""

    begin: Ints
    end: Ints
    targets: Ints
    rank: Ints
    """0 until a state is reached. Once it is finished, a label of its component that is above the number of states."""
    path: Ints
    """For each state on the way down: itself, its next entry, and its number among the unfinished ones."""
    waiting: Ints
    order: Ints
    """The finished states. Each comes after those that it leads to, as far as cycles allow."""
    spans: Ints
    """Where each component of several states begins and ends in `order`."""

    @classmethod
    def of(cls, begin: Ints, end: Ints, targets: Ints, rank: Ints | None = None) -> "Search":
        n = len(begin)
        rank = np.zeros(n, np.uint32) if rank is None else rank
        stacks = empty((n, 3), begin.dtype), empty(n, np.uint32)
        return cls(begin, end, targets, rank, *stacks, empty(2 * n, np.uint32), empty((n // 2, 2), np.uint32))


class Decomposition(NamedTuple):
    """The results of a whole `Search`."""

    order: Ints
    spans: Ints
    rank: Ints

    @property
    def sizes(self) -> Ints:
        return (self.spans[:, 1] - self.spans[:, 0]).astype(np.int64)


def decomposed(mdp: MDP, left_out: Array | None = None, largest: int = UNLIMITED) -> Decomposition | None:
    """By every entry of every row. None as soon as some component is seen to have more than the `largest` size."""
    first = mdp.rows.first.take(mdp.first_pair, out=empty(mdp.n_states + 1, mdp.rows.first.dtype), mode="clip")
    graph = Search.of(first[:-1], first[1:], mdp.rows.successor)
    if left_out is not None:
        graph.rank[left_out] = _LEFT_OUT
    found, cyclic, complete = search(graph, np.arange(mdp.n_states, dtype=np.uint32), UNLIMITED, largest)
    return Decomposition(graph.order[:found], graph.spans[:cyclic], graph.rank) if complete else None


@kernel
def search(graph: Search, roots: Ints, budget: int, largest: int) -> tuple[int, int, bool]:
    """Finish all that the roots lead to, within a `budget` of entries. Counts what it adds to `order` and `spans`.

    If it stops short, which the third result tells, the unfinished states are as if never reached.
    """
    begin, end, targets, rank, path, waiting, order, spans = graph
    found = cyclic = depth = held = 0
    for root in roots:
        if rank[root]:
            continue
        state, k = unsigned(root), signed_int(begin[root])
        opened = own = low = 1
        budget -= signed_int(end[state]) - k
        while budget >= 0 and opened - low < largest:
            stop = signed_int(end[state])
            rank[state] = low
            while k < stop and rank[targets[unsigned(k)]]:
                low = min(low, signed_int(rank[targets[unsigned(k)]]))
                k += 1
            rank[state] = low
            if opened - low >= largest:
                break
            if k < stop:
                at = unsigned(depth)
                path[at, 0], path[at, 1], path[at, 2] = state, k, own
                state = unsigned(targets[unsigned(k)])
                k = signed_int(begin[state])
                budget -= signed_int(end[state]) - k
                depth += 1
                opened = own = low = opened + 1
                continue
            waiting[unsigned(held)] = state
            held += 1
            if low == own:
                size = opened - own + 1
                held -= size
                opened -= size
                for i in range(size):
                    member = waiting[unsigned(held + i)]
                    order[unsigned(found + i)], rank[member] = member, len(rank) + 1 + signed_int(state)
                if size > 1:
                    spans[cyclic, 0], spans[cyclic, 1] = found, found + size
                    cyclic += 1
                found += size
            if depth == 0:
                break
            depth -= 1
            at = unsigned(depth)
            state, k, own = unsigned(path[at, 0]), signed_int(path[at, 1]), signed_int(path[at, 2])
            low = signed_int(rank[state])
        if opened:
            rank[state] = 0
            for i in range(depth):
                rank[path[i, 0]] = 0
            for i in range(held):
                rank[waiting[i]] = 0
            return found, cyclic, False
    return found, cyclic, True
