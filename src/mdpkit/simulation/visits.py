"""Where a policy spends its time: discounted, and in the long run."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import spsolve

from mdpkit.bellman.linear.krylov import bicgstab
from mdpkit.bellman.storage.stored.ilu import IncompleteLU
from mdpkit.bellman.storage.stored.ordering import Ordering
from mdpkit.bellman.vectors import HostSpace
from mdpkit.compiler.tabulate import stored_with
from mdpkit.errors import ModelError
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import rows_of
from mdpkit.policy.reading import policy_rows
from mdpkit.runtime.jit import Array, Floats

Matrix = Any

_MOST_DIRECT = 1000
_KRYLOV_STEPS, _RESTARTS = 400, 3
_ACCURACY = 1e-8  # of all visits together, relative to their number
_NEARLY_ONE = 1 - 1e-7


def occupancy(model: Model | MDP, policy: Any, *, start: Any = None, pairs: bool = False) -> Floats:
    """The expected discounted number of visits to each state or, with `pairs`, to each pair.

    Without terminal states it sums to 1/(1 - discount). A terminal state is visited once.
    """
    mdp, choices, P = _chain(check_model(model), policy, start)
    if mdp.start is None:
        raise ModelError("The model has no start. Give one with start=.")
    visits = _visits(mdp.discount * P, mdp.start)
    return visits @ choices if pairs else visits


def stationary_distribution(model: Model | MDP, policy: Any, *, start: Any = None, pairs: bool = False) -> Floats:
    """The long-run share of time in each state or, with `pairs`, in each pair. Terminal states absorb.

    It exists for periodic chains too. Where the chain has several closed classes it depends on the start.
    """
    mdp, choices, P = _chain(model, policy, start)
    n_classes, label = csgraph.connected_components(P, connection="strong")
    source, target = (label[end] for end in P.nonzero())
    recurrent = ~np.isin(label, source[source != target])
    weight = _absorbed(mdp, P, label, recurrent)

    # Visits between two returns to one state of a class are in proportion to its distribution. A state that is seldom
    # visited would make those numbers overflow, so take the one that a long discounted run visits most.
    within = sparse.diags_array(recurrent * 1.0) @ P
    order = np.lexsort((_visits(_NEARLY_ONE * within, recurrent * 1.0, accuracy=1e-2), label))
    is_home = np.zeros(mdp.n_states)
    is_home[order[np.flatnonzero(np.diff(label[order], append=-1))]] = 1
    visits = _visits(within @ sparse.diags_array(1 - is_home), is_home)
    shares: Floats = visits * (weight / np.bincount(label, visits, n_classes))[label]
    return shares @ choices if pairs else shares


def _chain(model: Model | MDP, policy: Any, start: Any) -> tuple[MDP, Matrix, Matrix]:
    """The stored model, the policy as a matrix from states to pairs, and its transition matrix."""
    model = model if start is None else model.replace(start=start)
    mdp, policy = stored_with(model, policy, undiscounted=True)
    choices = policy_rows(mdp, policy).to_scipy(mdp.n_pairs)
    P = choices @ mdp.P
    P.eliminate_zeros()
    return mdp, choices, P


def _absorbed(mdp: MDP, P: Matrix, label: Array, recurrent: Array) -> Floats:
    """The probability of ending up in each class."""
    closed = np.bincount(label, recurrent) > 0
    if closed.sum() == 1:
        return closed * 1.0
    if mdp.start is None:
        one, other = (mdp.state_labels[np.argmax(label == c)] for c in np.flatnonzero(closed)[:2])
        raise ModelError(
            f"Under this policy, states {one!r} and {other!r} never reach each other, so the long run depends on the "
            "start. Give one with start=."
        )
    arrivals = _visits(sparse.diags_array(~recurrent * 1.0) @ P, mdp.start)
    weight: Floats = np.bincount(label, arrivals * recurrent)
    weight /= weight.sum()
    return weight


def _visits(Q: Matrix, start: Floats, accuracy: float = _ACCURACY) -> Floats:
    """start·(I + Q + Q² + ...), for a matrix that leaks.

    A Krylov solve is kept only if its residual, weighted by the time that the chain has left from each state, shows it
    to be accurate. Sparse elimination is the last resort, since it can fill in badly.
    """
    Q, n = sparse.csr_array(Q), len(start)
    if n > _MOST_DIRECT:
        time_left, doubt = _krylov(Q, np.ones(n), 1e-3 / n**0.5)
        visits, residual = _krylov(Q.T.tocsr(), start, 1e-14)
        if np.abs(doubt).max() < 0.5 and 2 * np.abs(residual) @ time_left <= accuracy * visits.sum():
            return visits.clip(0)
    direct: Floats = spsolve((sparse.eye_array(n) - Q.T).tocsc(), start)
    return direct.clip(0)


def _krylov(Q: Matrix, rhs: Floats, reduction: float) -> tuple[Floats, Floats]:
    """An x with x ≈ rhs + Qx, and its residual."""
    rows, n = rows_of(Q, "P")[0], len(rhs)
    factors, space = IncompleteLU(n, rows), HostSpace(n, None)
    bounds = rows.first[:-1].copy(), rows.first[1:].copy()
    factors.factor((*bounds, *rows[1:]), 1.0, Ordering.plain(n, rows.successor.dtype))
    x, residual, goal = np.zeros(n), rhs.copy(), reduction * np.linalg.norm(rhs)
    for _ in range(_RESTARTS):
        if not (left := np.linalg.norm(residual)) > max(goal, 1e-15 * np.linalg.norm(x)):
            break
        x += bicgstab(space, factors, residual, float(goal / left), _KRYLOV_STEPS, lambda: False)[0]
        residual = rhs + Q @ x - x
    return x, residual
