"""Optimal stopping with linear features (Tsitsiklis and Van Roy, 1999).

Going on from x is worth Q(x) = g + α·E[max(stop(x'), Q(x'))], and Q ≈ φ'r. If the samples come from one chain,
projecting that mapping on the features leaves it a contraction, whatever the features are.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import splu

from mdpkit.errors import ModelError, blaming
from mdpkit.features.basis import Basis, Matrix
from mdpkit.features.builders import FeaturesLike, matched
from mdpkit.features.whitening import whitening
from mdpkit.model.display import Public
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.rows import as_floats
from mdpkit.model.terms import checked_discount
from mdpkit.runtime.jit import Floats, Ints, inlined, kernel, unsigned

FitName = Literal["least-squares", "td"]

# Only speed, and how near the fit comes, rest on these.
_RIDGE = 1e-10  # relative; it keeps the least squares regular
_TD_STEP, _TD_FALL = 0.1, 0.001  # the first step size, and the share of it that is left at the end
_TD_UPDATES, _TD_PASSES = 20_000_000, 20  # the least of each
_SETTLED, _MOST_HORIZONS = 1e-6, 50  # the relative error to reach, in at most so many times 1/(1 - α) sweeps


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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StoppingRule(Public):
    """What `optimal_stopping` returns. `coefficients` are the features' weights in the worth of going on."""

    _public = ("coefficients", "continuation", "stops", "value_of")

    coefficients: Floats
    _basis: Basis
    _stop: Callable[[Any], float]

    def continuation(self, state: Any) -> float:
        """The fitted worth of going on for a step, and stopping well afterwards.

        Args:
            state: A number or a tuple of numbers, like those of the paths.
        """
        features = self._basis.at(Labels("state", label_array([state])), np.zeros(1, np.int64))
        return float((features @ self.coefficients)[0])

    def value_of(self, state: Any) -> float:
        """The better of stopping and the fitted worth of going on.

        Args:
            state: A number or a tuple of numbers, like those of the paths.
        """
        return max(float(self._stop(state)), self.continuation(state))

    def stops(self, state: Any) -> bool:
        """Whether stopping is worth at least as much as going on.

        Args:
            state: A number or a tuple of numbers, like those of the paths.
        """
        return bool(self._stop(state) >= self.continuation(state))


def optimal_stopping(
    paths: ArrayLike,
    stop: Callable[[Any], float],
    features: FeaturesLike,
    discount: float,
    *,
    running: Callable[[Any], float] | None = None,
    fit: FitName = "least-squares",
) -> StoppingRule:
    """When to stop a process for a reward, fitted from simulated paths and with no horizon. No bound is claimed.

    Args:
        paths: Real states, with shape (paths, steps) or (paths, steps, d).
        stop: The reward for stopping, as a function of the state.
        features: As for `lralp`. The worth of going on is fitted as their weighted sum.
        discount: For each step, below 1.
        running: The reward for going on for a step, as a function of the state; 0 by default.
        fit: "least-squares", or "td" for temporal differences.

    Example:
        >>> offers = np.random.default_rng(0).uniform(size=(20, 50))
        >>> rule = mk.optimal_stopping(offers, lambda offer: offer, mk.features.polynomial(0), discount=0.9)
        >>> rule.stops(0.5), rule.stops(0.8)
        (False, True)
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
    basis = Basis(matched(features, states), states)
    X = basis.at(states, nodes.ravel())
    rotation = whitening(X)
    source = nodes[:, :-1].ravel()
    samples = Samples(source, source + 1, reward[source])
    problem = StoppingProblem(X @ rotation, samples, forced=False, discount=discount)
    r = np.zeros(rotation.shape[1])
    if fit == "td":
        passes = max(_TD_PASSES, _TD_UPDATES // len(source))
        for done in range(passes):
            r = problem.temporal_differences(r, worth, slice(None), td_step(done / passes))
        return StoppingRule(rotation @ r, basis, stop)
    for _ in range(int(_MOST_HORIZONS / (1 - discount))):
        r, before = problem.least_squares(r, worth), r
        if np.abs(r - before).max() <= _SETTLED * (1 - discount) * np.abs(r).max():
            return StoppingRule(rotation @ r, basis, stop)
    raise ModelError("The fit does not settle. Use longer paths, which stay among the states that they have seen.")
