"""Sparse elimination, the last resort where a Krylov method fails."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from mdpkit.model.rows import Rows
from mdpkit.runtime.jit import Floats

_MOST_WORK = 3e10  # multiplications, which take some seconds; only speed and memory rest on it
_HUB = 10  # times the root of the number of states: a state with more neighbours is eliminated last


def solve_sparse(rows: Rows, discount: float, rhs: Floats) -> Floats | None:
    """The x with (I - αP)x = rhs; or None if the factors could fill in too much, as those of a random graph do."""
    n = len(rhs)
    matrix = sparse.csc_array(sparse.eye_array(n) - discount * rows.to_scipy(n))
    if n**3 / 3 > _MOST_WORK and _envelope_work(matrix) > _MOST_WORK:
        return None
    # The diagonal dominates, so it needs no pivoting, and keeps the order that was chosen for little fill.
    factors = linalg.splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    x: Floats = factors.solve(rhs)
    return x


def _envelope_work(matrix: sparse.csc_array) -> float:
    """Of elimination within the narrowest band that is easy to find. A minimum-degree order seldom needs more."""
    graph = sparse.csr_array(abs(matrix) + abs(matrix.T))
    ordinary = np.flatnonzero(np.diff(graph.indptr) <= _HUB * np.sqrt(graph.shape[0]))
    hubs = graph.shape[0] - len(ordinary)
    graph = graph[ordinary][:, ordinary]
    if not len(ordinary):
        return float(hubs**3 / 3)
    order = csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
    graph = graph[order][:, order]
    widths = np.arange(len(order)) - np.minimum.reduceat(graph.indices, graph.indptr[:-1])
    return float(((widths + float(hubs)) ** 2).sum() + hubs**3 / 3)
