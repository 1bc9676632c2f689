"""Put a chain's states in an order in which its incomplete factors are nearly complete."""

import numpy as np

from mdpkit.bellman.stored.ilu import IncompleteLU
from mdpkit.model.rows import Rows, offsets
from mdpkit.runtime.jit import Floats, Ints, frozen, kernel, signed_int, unsigned

_UNSEEN, _OPEN = -1, -2


class ReorderedLU:
    """`IncompleteLU` with each state after its successors, the likeliest first, as far as cycles allow.

    That is exact on trees and acyclic chains, however they are numbered, and misses one transition of a cycle.
    """

    def __init__(self, n: int, like: Rows) -> None:
        self._factors = IncompleteLU(n, like)
        self._order, self._rank = np.empty(n, np.int64), np.empty(n, np.int64)
        self.apply = self._factors.apply

    def factor(self, low: Ints, high: Ints, successor: Ints, probability: Floats, discount: float) -> None:
        self._rank[:] = _UNSEEN
        _finish_order(low, high, successor, probability, self._order, self._rank, np.empty_like(self._rank), low.copy())
        first = offsets((high - low)[self._order]).astype(low.dtype)
        entries = np.empty(first[-1], successor.dtype), np.empty(first[-1])
        _permute(low, high, successor, probability, self._order, self._rank, *entries)
        self._factors.factor(first[:-1], first[1:], frozen(entries[0]), frozen(entries[1]), discount)

    def transform(self, residual: Floats) -> Floats:
        return self._factors.transform(residual.take(self._order))

    def recover(self, y: Floats) -> Floats:
        return self._factors.recover(y).take(self._rank)


@kernel
def _finish_order(
    low: Ints, high: Ints, successor: Ints, probability: Floats, order: Ints, rank: Ints, stack: Ints, cursor: Ints
) -> None:
    """The order in which a depth-first search leaves the states."""
    finished = 0
    for root in range(len(low)):
        depth, stack[0] = int(rank[root] == _UNSEEN), root
        while depth:
            state, following = unsigned(stack[depth - 1]), -1
            if rank[state] == _UNSEEN:
                rank[state], likeliest = _OPEN, 0.0
                for k in range(low[state], high[state]):
                    if probability[k] > likeliest and rank[successor[k]] == _UNSEEN:
                        following, likeliest = signed_int(successor[k]), probability[k]
            while following < 0 and cursor[state] < high[state]:
                if rank[successor[cursor[state]]] == _UNSEEN:
                    following = signed_int(successor[cursor[state]])
                cursor[state] += 1
            if following >= 0:
                stack[depth], depth = following, depth + 1
            else:
                order[finished], rank[state] = state, finished
                finished, depth = finished + 1, depth - 1


@kernel
def _permute(
    low: Ints,
    high: Ints,
    successor: Ints,
    probability: Floats,
    order: Ints,
    rank: Ints,
    new_successor: Ints,
    new_probability: Floats,
) -> None:
    entries = 0
    for state in order:
        for k in range(low[state], high[state]):
            new_successor[entries], new_probability[entries] = rank[successor[k]], probability[k]
            entries += 1
