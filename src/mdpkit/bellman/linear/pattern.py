"""Exact LU factors of I - αP for many randomised policies of one model, which all share one pattern of entries.

The pattern is worked out once. The diagonal dominates, so no policy needs pivoting.
"""

from typing import NamedTuple

import numpy as np

from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows
from mdpkit.runtime.jit import ONE, Floats, Ints, as_signed, kernel

# Only speed and memory rest on these.
_HUB = 5  # times the mean number of neighbours: a state with more is eliminated last, so that it causes little fill
_FILL, _FREE_ENTRIES = 3, 40_000  # the factors may have this many entries for each transition, and so many more
_WORK, _FREE_WORK = 50, 1_000_000  # likewise, the multiplications that they take


class Factors(NamedTuple):
    """Row i belongs to the state `order[i]`. Its entries of L come first, in rising order, and then those of U."""

    order: Ints
    place: Ints
    first: Ints
    first_upper: Ints
    column: Ints
    """A state."""
    entry: Floats
    inverse_pivot: Floats
    """By state."""
    work: Floats
    """The row that is being eliminated. It is all zeros between rows."""


def sparse_factors(mdp: MDP) -> Factors | None:
    """Room for the factors; or None if they would fill in so much that iterating is quicker."""
    n, successor = mdp.n_states, as_signed(mdp.rows.successor)
    row_starts = as_signed(mdp.rows.first)[mdp.first_pair].astype(np.int64)
    neighbours = np.bincount(successor, minlength=n) + np.diff(row_starts)
    order = np.argsort(neighbours > _HUB * neighbours.mean(), kind="stable")
    first, first_upper = np.zeros(n + 1, np.int64), np.empty(n, np.int64)
    column = np.empty(min(n * n, _FILL * len(successor) + _FREE_ENTRIES) + n, np.int32)
    place = np.argsort(order)
    most_work = _WORK * len(successor) + _FREE_WORK
    if not _find_pattern(
        order, row_starts, place[successor], most_work, np.full((2, n), -1), first, first_upper, column
    ):
        return None
    column = order[column[: first[-1]]].astype(np.uint32)
    return Factors(order, place, first, first_upper, column, np.empty(len(column)), np.empty(n), np.zeros(n))


@kernel
def _find_pattern(
    order: Ints,
    row_starts: Ints,
    targets: Ints,
    most_work: int,
    scratch: Ints,
    first: Ints,
    first_upper: Ints,
    column: Ints,
) -> bool:
    """Whether it keeps within the limits. Here, targets and columns are places in the order."""
    marked, upper = scratch[0], scratch[1]
    end = work = 0
    for i in range(len(order)):
        if work > most_work or end + len(order) > len(column):
            return False
        marked[i], lowest, n_upper = i, i, 0
        for k in range(row_starts[order[i]], row_starts[order[i] + 1]):
            lowest = min(lowest, targets[k])
            n_upper = _mark(targets[k], i, marked, upper, n_upper)
        for j in range(lowest, i):
            if marked[j] == i:
                column[end] = j
                end += 1
                for k in range(first_upper[j], first[j + 1]):
                    n_upper = _mark(column[k], i, marked, upper, n_upper)
                work += first[j + 1] - first_upper[j]
        work += i - lowest
        for k in range(n_upper):
            column[end + k] = upper[k]
        first_upper[i] = end
        first[i + 1] = end = end + n_upper
    return True


@kernel
def _mark(j: int, i: int, marked: Ints, upper: Ints, n_upper: int) -> int:
    """Note an entry in column j of row i. Returns the new length of `upper`, which lists those right of the pivot."""
    if marked[j] != i and j > i:
        upper[n_upper] = j
        n_upper += 1
    marked[j] = i
    return n_upper


@kernel
def factorize(factors: Factors, first_pair: Ints, rows: Rows, discount: float, policy: Floats) -> None:
    """For a policy with a probability for each pair."""
    order, place, first, first_upper, column, entry, inverse_pivot, work = factors
    for i in range(len(order)):
        state = order[i]
        work[state] = 1.0
        for pair in range(first_pair[state], first_pair[state + 1]):
            weight = discount * policy[pair]
            for k in range(rows.first[pair], rows.first[pair + ONE]):
                work[rows.successor[k]] -= weight * rows.probability[k]
        for k in range(first[i], first_upper[i]):
            j = place[column[k]]
            entry[k] = factor = work[column[k]] * inverse_pivot[column[k]]
            work[column[k]] = 0.0
            for m in range(first_upper[j], first[j + 1]):
                work[column[m]] -= factor * entry[m]
        inverse_pivot[state], work[state] = 1 / work[state], 0.0
        for k in range(first_upper[i], first[i + 1]):
            entry[k], work[column[k]] = work[column[k]], 0.0


@kernel
def substitute(factors: Factors, x: Floats) -> None:
    """x ← (I - αP)⁻¹x"""
    order, _, first, first_upper, column, entry, inverse_pivot, _ = factors
    for i in range(len(order)):
        total = x[order[i]]
        for k in range(first[i], first_upper[i]):
            total -= entry[k] * x[column[k]]
        x[order[i]] = total
    for i in range(len(order) - 1, -1, -1):
        total = x[order[i]]
        for k in range(first_upper[i], first[i + 1]):
            total -= entry[k] * x[column[k]]
        x[order[i]] = total * inverse_pivot[order[i]]


@kernel
def substitute_transposed(factors: Factors, x: Floats) -> None:
    """x ← (I - αP)⁻ᵀx"""
    order, _, first, first_upper, column, entry, inverse_pivot, _ = factors
    for i in range(len(order)):
        x[order[i]] = own = x[order[i]] * inverse_pivot[order[i]]
        for k in range(first_upper[i], first[i + 1]):
            x[column[k]] -= entry[k] * own
    for i in range(len(order) - 1, -1, -1):
        own = x[order[i]]
        for k in range(first[i], first_upper[i]):
            x[column[k]] -= entry[k] * own
