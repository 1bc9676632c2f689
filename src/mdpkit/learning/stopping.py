"""Optimal stopping with linear features (Tsitsiklis and Van Roy, 1999).

Going on from x is worth Q(x) = g + α·E[max(stop(x'), Q(x'))], and Q ≈ φ'r. If the samples come from one chain,
projecting that mapping on the features leaves it a contraction, whatever the features are.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from mdpkit.errors import ModelError, blaming
from mdpkit.features.basis import Basis, Matrix
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.rows import as_floats
from mdpkit.model.terms import checked_discount
from mdpkit.runtime.jit import Floats, Ints, inlined, kernel, unsigned

FITS = ("least-squares", "td")

_MOST_WHITENED = 400  # features
_RIDGE = 1e-10
_TD_STEP = 0.1
_TD_UPDATES, _TD_PASSES = 20_000_000, 20


class Samples(NamedTuple):
    """Transitions between nodes, in the order in which they happened."""

    source: Ints
    target: Ints
    reward: Floats


class StoppingProblem:
    """`X` has a row of features for each node. Where `forced`, going on is not an option."""

    def __init__(self, X: Matrix, samples: Samples, forced: Any, discount: float) -> None:
        self.X, self._samples, self._discount = sparse.csr_array(X), samples, discount
        self._barrier, n, share = np.where(forced, -np.inf, np.zeros(X.shape[0])), X.shape[0], 1 / len(samples.source)
        self._visits = np.bincount(samples.source, minlength=n) * share
        self._reward = np.bincount(samples.source, samples.reward, n) * share
        self._flow = sparse.coo_array((np.full(len(samples.source), discount * share), samples[:2]), (n, n)).tocsr()
        self._XT = self.X.T.tocsr()
        gram = self._XT @ sparse.diags_array(self._visits) @ self.X
        self._energy = np.where(gram.diagonal() > 0, gram.diagonal(), 1)
        self._solve = splu((gram + sparse.diags_array(_RIDGE * self._energy)).tocsc()).solve

    def least_squares(self, r: Floats, stop: Floats) -> Floats:
        """The best fit to the targets that r gives."""
        q = self.X @ r
        errors = self._reward + self._flow @ np.maximum(stop, q + self._barrier) - self._visits * q
        fitted: Floats = r + self._solve(self._XT @ errors)
        return fitted

    def temporal_differences(self, r: Floats, stop: Floats, part: slice, step: float) -> Floats:
        """TD(0) along a part of the samples, with each feature scaled to a mean square of 1."""
        r, X, samples = r.copy(), self.X, Samples(*(column[part] for column in self._samples))
        _td(
            X.indptr,
            X.indices,
            X.data,
            *samples,
            stop,
            self._barrier,
            self._discount,
            step * _TD_STEP / len(r) / self._energy,
            r,
        )
        return r


@inlined
def _dot(first: Ints, column: Ints, entry: Floats, row: int, r: Floats) -> float:
    total = 0.0
    for k in range(unsigned(first[row]), unsigned(first[row + 1])):
        total += entry[k] * r[unsigned(column[k])]
    return total


@kernel
def _td(
    first: Ints,
    column: Ints,
    entry: Floats,
    source: Ints,
    target: Ints,
    reward: Floats,
    stop: Floats,
    barrier: Floats,
    discount: float,
    steps: Floats,
    r: Floats,
) -> None:
    for t in range(len(source)):
        here, there, reach = source[t], target[t], 0.0
        worth = max(stop[there], _dot(first, column, entry, there, r) + barrier[there])
        error = reward[t] + discount * worth - _dot(first, column, entry, here, r)
        for k in range(unsigned(first[here]), unsigned(first[here + 1])):
            reach += steps[unsigned(column[k])] * entry[k] ** 2
        error /= max(reach, 1.0)  # a rare, large feature must not overshoot its own target
        for k in range(unsigned(first[here]), unsigned(first[here + 1])):
            r[unsigned(column[k])] += steps[unsigned(column[k])] * entry[k] * error


def whitener(features: Matrix) -> Matrix:
    """R such that the columns of features·R are orthonormal, if they are few and dense; else the identity."""
    k = features.shape[1]
    if sparse.issparse(features) or k > _MOST_WHITENED or (features != 0).sum(axis=1).max() <= 1:
        return sparse.eye_array(k, format="csr")
    scale = 1 / np.where(features.any(axis=0), np.abs(features).max(axis=0), 1)
    _, singular, directions = np.linalg.svd(np.linalg.qr(features * scale, mode="r"), full_matrices=False)
    kept = singular > 1e-10 * singular[0]
    return scale[:, None] * directions[kept].T / singular[kept]


def td_step(progress: float) -> float:
    """Full for the first half of the work, to get there; then falling a thousandfold, to settle."""
    return float(0.001 ** max(2 * progress - 1, 0))


def check_fit(fit: str) -> None:
    if fit not in FITS:
        raise ValueError(f'fit must be "least-squares" or "td"; got {fit!r}.')


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StoppingRule:
    coefficients: Floats
    _basis: Basis
    _stop: Callable[[Any], float]

    def continuation(self, state: Any) -> float:
        """The fitted worth of going on for a step, and stopping well afterwards."""
        return float(
            (self._basis.at(Labels("state", label_array([state])), np.zeros(1, np.int64)) @ self.coefficients)[0]
        )

    def value_of(self, state: Any) -> float:
        return max(float(self._stop(state)), self.continuation(state))

    def stops(self, state: Any) -> bool:
        return bool(self._stop(state) >= self.continuation(state))


def optimal_stopping(
    paths: Any,
    stop: Callable[[Any], float],
    features: Any,
    discount: float,
    *,
    running: Callable[[Any], float] | None = None,
    fit: str = "least-squares",
) -> StoppingRule:
    """When to stop a process for a reward of `stop(state)`, from simulated paths and with no horizon.

    `paths` has shape (paths, steps) or (paths, steps, d), with real states. Going on earns `running(state)`.
    """
    discount, paths = checked_discount(discount), as_floats(paths, "paths")
    check_fit(fit)
    if paths.ndim not in (2, 3) or paths.shape[1] < 2 or not paths.size or not np.isfinite(paths).all():
        raise ModelError(f"paths has shape {paths.shape}. Give finite numbers as (paths, steps) or (paths, steps, d).")
    states = Labels("state", label_array(paths.reshape(-1, *paths.shape[2:])))
    nodes = np.arange(len(states)).reshape(paths.shape[:2])
    with blaming("In stop() or running()"):
        listed = states.listed(nodes.ravel())
        worth, reward = (np.array(list(map(f, listed)), float) for f in (stop, running or (lambda _: 0.0)))
    if not np.isfinite(worth + reward).all():
        raise ModelError(f"stop() or running() is not finite at {listed[np.argmin(np.isfinite(worth + reward))]!r}.")
    basis = Basis(features, states)
    rotation = whitener(X := basis.at(states, nodes.ravel()))
    source = nodes[:, :-1].ravel()
    problem = StoppingProblem(X @ rotation, Samples(source, source + 1, reward[source]), False, discount)
    r = np.zeros(rotation.shape[1])
    if fit == "td":
        passes = max(_TD_PASSES, _TD_UPDATES // len(source))
        for done in range(passes):
            r = problem.temporal_differences(r, worth, slice(None), td_step(done / passes))
        return StoppingRule(rotation @ r, basis, stop)
    for _ in range(int(50 / (1 - discount))):
        r, before = problem.least_squares(r, worth), r
        if np.abs(r - before).max() <= 1e-6 * (1 - discount) * np.abs(r).max():
            return StoppingRule(rotation @ r, basis, stop)
    raise ModelError("The fit does not settle. Use longer paths, which stay among the states that they have seen.")
