"""Solve a chain's balance equations by sparse GTH elimination (Grassmann, Taksar and Heyman, 1985).

States are removed one by one, and the paths through each are added to the moves between those that remain. The chance
of leaving a state is always found as the sum of its moves, never as 1 - p. Nothing is subtracted, so even the smallest
share keeps its relative accuracy.

The chance of crossing between two parts of a chain can be far below 1e-308 and still decide how they share the time.
So each number is "wide": a pair (m, e) that stands for m·2^e.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import spilu

from mdpkit.errors import TooLargeError
from mdpkit.runtime.jit import Floats, Ints, inlined, kernel, unsigned
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.threads import Blocks

Matrix = Any
Wide = tuple[float, float]

# These decide only how long elimination takes, and what it refuses.
_MOST_WORK = 100_000_000_000  # multiplications, which take some minutes; a chain that needs more is refused
_QUICK_TO_ORDER = 30_000  # states; where links are random, the time to find the order grows with their square
_MOST_SAVING = 100  # of work, that is expected of that order over a banded one
_BYTES_PER_ENTRY = 60  # below the diagonal: it and its mirror image, with their indices and the copies made of those
_HUB_DEGREE = 10  # times √n. A state with more neighbours goes last, unsorted.

# A stored m is within a factor of 2^_STEP of 1, so that no product overflows or underflows: soundness rests on that.
# Exponents move in such steps, so that most are equal and a sum needs no shift.
_STEP = 256
_LARGE = 2.0**_STEP
_NEGLIGIBLE_SHIFT = -5 * _STEP  # a product that is shifted so far is lost in rounding beside any other
_ZERO, _ONE = (0.0, -math.inf), (1.0, 0.0)
_REMEDY = "Make the model smaller, or make its rarest transitions less rare."


def eliminate(moves: Matrix, label: Ints, weight: Floats) -> Floats:
    """The same as `equilibrium`, for a matrix with no diagonal. A share too large for float64 is infinite."""
    n = len(label)
    order = _order(moves)
    moves = moves[order][:, order]
    lower = _fill_in(moves)
    factors = sparse.csr_array(lower + lower.T + sparse.eye_array(n, dtype=bool))
    factors.sort_indices()
    first = factors.indptr.astype(np.int64)
    diagonal = first[:-1] + np.diff(lower.indptr)
    pattern = first, diagonal, factors.indices.astype(np.uint32)
    values, shares = np.empty((factors.nnz, 2)), np.empty((n, 2))

    work = np.cumsum(lower @ (first[1:] - diagonal))
    blocks = Blocks(n, int(work[-1]), threads=1, item_at=work.searchsorted)
    given = moves.indptr.astype(np.int64), moves.indices.astype(np.uint32), moves.data
    blocks.run(_remove_states, given, pattern, values, np.empty((n, 2)))
    _restore_states(pattern, values, shares)
    return _scaled(shares[np.argsort(order)], label, weight)


def _order(moves: Matrix) -> Ints:
    """The states by minimum degree, which keeps down the number of moves that elimination adds."""
    links = sparse.csr_array(moves + moves.T).sign()
    degree = np.diff(links.indptr)
    is_hub = degree > _HUB_DEGREE * math.sqrt(len(degree))
    rest = np.flatnonzero(~is_hub)
    links = links[rest][:, rest]
    if len(rest) > _QUICK_TO_ORDER:  # refuse a hopeless chain now, judged by an order that is quick to find
        banded = csgraph.reverse_cuthill_mckee(links, symmetric_mode=True)
        _fill_counts(links[banded][:, banded], _MOST_SAVING * _MOST_WORK)
    if len(rest):
        # SciPy offers this order only with a factorisation, so ask for one that drops every entry.
        dominant = sparse.csc_array(sparse.diags_array(degree[rest] + 1.0) - links)
        dominant.indices, dominant.indptr = dominant.indices.astype(np.int32), dominant.indptr.astype(np.int32)
        factors = spilu(dominant, math.inf, 1, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})
        rest = rest[np.argsort(factors.perm_c)]
    return np.concatenate([rest, np.flatnonzero(is_hub)])


def _fill_in(moves: Matrix) -> Matrix:
    """Where elimination may put entries below the diagonal. Those above it are their mirror image."""
    links = moves + moves.T
    count = _fill_counts(links, _MOST_WORK)[-1]
    require_room(count * _BYTES_PER_ENTRY, f"Eliminating {moves.shape[0]:,} states", _REMEDY)
    column = np.empty(count, np.int32)
    first = _fill_counts(links, _MOST_WORK, column)
    return sparse.csr_array((np.ones(count, bool), column, first), shape=moves.shape)


def _fill_counts(links: Matrix, most_work: int, column: Ints | None = None) -> Ints:
    """Where each row of the entries below the diagonal begins. Their columns go into `column`, if it is given."""
    n = links.shape[0]
    lower = sparse.tril(links, format="csr")
    given = lower.indptr.astype(np.int64), lower.indices.astype(np.int64)
    first = np.zeros(n + 1, np.int64)
    column = np.empty(0, np.int32) if column is None else column
    if _trace_fill(given, most_work, np.full((3, n), -1), first, column) > most_work:
        raise TooLargeError(
            "Under this policy some states reach the others too rarely for iteration to find their shares accurately, "
            f"and the {n:,} states are too densely linked to be eliminated. {_REMEDY}"
        )
    return first


def _scaled(shares: Floats, label: Ints, weight: Floats) -> Floats:
    """Wide shares as floats, with a weighted sum of 1 in each class."""
    mantissa, exponent = np.frexp(shares[:, 0])
    exponent = exponent + shares[:, 1].astype(np.int64)
    counted = weight > 0
    top = np.full(label.max() + 1, exponent.min())
    np.maximum.at(top, label[counted], exponent[counted])
    with np.errstate(over="ignore"):
        x = np.ldexp(mantissa, (exponent - top[label]).astype(np.int32))
        scaled: Floats = x / np.bincount(label[counted], x[counted] * weight[counted])[label]
    return scaled


@kernel
def _trace_fill(links: tuple[Ints, Ints], most_work: int, scratch: Ints, first: Ints, column: Ints) -> int:
    """Set `first`, and `column` if it has room. Returns the work of elimination, and stops once it is too much.

    A row's entries are the states on the way up the elimination tree from its own neighbours (Liu, 1990).
    """
    first_link, neighbour = links
    parent, last_row, earlier_entries = scratch[0], scratch[1], scratch[2]  # by column, and all -1 at first
    count = work = 0
    for i in range(len(parent)):
        last_row[i] = i
        for k in neighbour[first_link[i] : first_link[i + 1]]:
            while last_row[k] != i:
                last_row[k] = i
                if parent[k] < 0:
                    parent[k] = i
                if count < len(column):
                    column[count] = k
                count += 1
                earlier_entries[k] += 1
                work += 2 * earlier_entries[k] + 1  # a column costs the square of its length
                k = parent[k]
        first[i + 1] = count
        if work > most_work:
            break
    return work


@kernel
def _remove_states(
    begin: int, end: int, moves: tuple[Ints, Ints, Floats], pattern: tuple[Ints, ...], values: Floats, row: Floats
) -> None:
    """Fill in the rows of some states i, each of which has three parts.

    At k < i is the chance of a move to k, once the states before k are removed. At i is the chance of leaving for a
    later state, once all those before i are removed. At j > i is the chance that this later state is j.
    """
    first_move, successor, probability = moves
    first, diagonal, column = pattern
    for i in range(begin, end):
        for entry in range(first[i], first[i + 1]):
            _put(row, column[entry], _ZERO)
        for move in range(first_move[i], first_move[i + 1]):
            _put(row, successor[move], (probability[move], 0.0))
        for entry in range(first[i], diagonal[i]):
            k = column[entry]
            _put(values, entry, _get(row, k))
            to_k = _get(values, entry)
            if to_k[0] > 0:
                for onward in range(unsigned(diagonal[k] + 1), unsigned(first[k + 1])):
                    j = column[onward]
                    row[j, 0], row[j, 1] = _plus(_get(row, j), _times(to_k, _get(values, onward)))
        leaving = _ZERO
        for entry in range(diagonal[i] + 1, first[i + 1]):
            leaving = _plus(leaving, _get(row, column[entry]))
        _put(values, diagonal[i], leaving)
        for entry in range(diagonal[i] + 1, first[i + 1]):
            _put(values, entry, _over(_get(row, column[entry]), _get(values, diagonal[i])))


@kernel
def _restore_states(pattern: tuple[Ints, ...], values: Floats, shares: Floats) -> None:
    """From the last state back, each share is the flow in from later states over the chance of leaving for them."""
    first, diagonal, column = pattern
    for i in range(len(shares)):
        _put(shares, i, _ZERO)
    for i in range(len(shares) - 1, -1, -1):
        leaving = _get(values, diagonal[i])
        _put(shares, i, _over(_get(shares, i), leaving) if leaving[0] > 0 else _ONE)  # a class's last state has none
        for entry in range(first[i], diagonal[i]):
            k = column[entry]
            _put(shares, k, _plus(_get(shares, k), _times(_get(shares, i), _get(values, entry))))


@inlined
def _get(array: Floats, i: int) -> Wide:
    return array[i, 0], array[i, 1]


@inlined
def _put(array: Floats, i: int, x: Wide) -> None:
    """Store x, with its m brought into range."""
    m, e = x
    while m > _LARGE:
        m, e = m / _LARGE, e + _STEP
    while 0 < m < 1 / _LARGE:
        m, e = m * _LARGE, e - _STEP
    array[i, 0], array[i, 1] = m, e


@inlined
def _times(x: Wide, y: Wide) -> Wide:
    return x[0] * y[0], x[1] + y[1]


@inlined
def _over(x: Wide, y: Wide) -> Wide:
    return x[0] / y[0], x[1] - y[1]


@inlined
def _plus(x: Wide, y: Wide) -> Wide:
    if x[1] == y[1]:
        return x[0] + y[0], x[1]
    if x[1] < y[1]:
        x, y = y, x
    shift = y[1] - x[1]
    return (x[0] + math.ldexp(y[0], int(shift)), x[1]) if shift > _NEGLIGIBLE_SHIFT else x
