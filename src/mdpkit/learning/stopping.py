"""Optimal stopping with linear features (Tsitsiklis and Van Roy, 1999).

Going on from x is worth Q(x) = g + α·E[max(stop(x'), Q(x'))], and Q ≈ φ'r. If the samples come from one chain,
projecting that mapping on the features leaves it a contraction, whatever the features are.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from mdpkit.features.basis import Matrix
from mdpkit.runtime.jit import Floats, Ints, inlined, kernel, unsigned

FitName = Literal["least-squares", "td"]

# Only speed, and how near the fit comes, rest on these.
_RIDGE = 1e-10  # relative; it keeps the least squares regular
_TD_STEP, _TD_FALL = 0.1, 0.001  # the first step size, and the share of it that is left at the end


class Samples(NamedTuple):
    """Transitions between nodes, in the order in which they happened."""

    source: Ints
    target: Ints
    reward: Floats


class StoppingProblem:
    """`X` has a row of features for each node. Where `forced`, going on is not an option."""

    def __init__(self, X: Matrix, samples: Samples, forced: Any, discount: float) -> None:
        self.X, self._samples, self._discount = sparse.csr_array(X), samples, discount
        n = X.shape[0]
        share = 1 / len(samples.source)
        self._barrier = np.where(forced, -np.inf, np.zeros(n))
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
        r = r.copy()
        samples = Samples(*(column[part] for column in self._samples))
        steps = step * _TD_STEP / len(r) / self._energy
        _td((self.X.indptr, self.X.indices, self.X.data), samples, stop, self._barrier, self._discount, steps, r)
        return r


@inlined
def _dot(first: Ints, column: Ints, entry: Floats, row: int, r: Floats) -> float:
    total = 0.0
    for k in range(unsigned(first[row]), unsigned(first[row + 1])):
        total += entry[k] * r[unsigned(column[k])]
    return total


@kernel
def _td(
    X: tuple[Ints, Ints, Floats],
    samples: Samples,
    stop: Floats,
    barrier: Floats,
    alpha: float,
    steps: Floats,
    r: Floats,
) -> None:
    """X is in compressed rows, and `steps` has a step size for each feature."""
    first, column, entry = X
    source, target, reward = samples
    for t in range(len(source)):
        here, there = source[t], target[t]
        worth = max(stop[there], _dot(first, column, entry, there, r) + barrier[there])
        error = reward[t] + alpha * worth - _dot(first, column, entry, here, r)
        reach = 0.0
        for k in range(unsigned(first[here]), unsigned(first[here + 1])):
            reach += steps[unsigned(column[k])] * entry[k] ** 2
        error /= max(reach, 1.0)  # a rare, large feature must not overshoot its own target
        for k in range(unsigned(first[here]), unsigned(first[here + 1])):
            r[unsigned(column[k])] += steps[unsigned(column[k])] * entry[k] * error


def td_step(progress: float) -> float:
    """Full for the first half of the work, to get there; then falling a thousandfold, to settle."""
    return float(_TD_FALL ** max(2 * progress - 1, 0))


def check_fit(fit: str) -> None:
    if fit not in ("least-squares", "td"):
        raise ValueError(f'fit must be "least-squares" or "td"; got {fit!r}.')
