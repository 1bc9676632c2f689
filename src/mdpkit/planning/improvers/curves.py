"""Least squares, and least-squares temporal differences, with a curve for each place.

A state has a use for only one curve, so the equations come in small blocks: one for each place, and one for each link
from a place to the next.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, gmres

from mdpkit.features.places import Map, Terms
from mdpkit.planning.improvers.arrivals import Arrivals
from mdpkit.runtime.jit import Floats, Ints, reordering_kernel

# Only the quality of the candidates rests on these.
_CONSTANT_PRIOR = 1e-3
_TOLERANCE, _ITERATIONS = 1e-4, 150
_RIDGE = 1e-9


def terms_for(map_: Map, points: Floats) -> Terms:
    """A straight line in each part that varies and has no say in the place."""
    axes = np.flatnonzero((np.array(map_.shape) == 1) & (np.ptp(points, axis=0) > 0))
    return Terms(axes, np.full(len(axes), -np.inf), points[:, axes].mean(axis=0))


class Links(NamedTuple):
    """From one place to the next."""

    codes: Ints
    """Of the distinct ones, each as the number of places times its origin, plus its destination."""
    of_entry: Ints

    @classmethod
    def of(cls, map_: Map, points: Floats, arrivals: Arrivals) -> "Links":
        origins = map_.numbers(points)[arrivals.state[arrivals.pair]]
        return cls(*np.unique(map_.size * origins + arrivals.place, return_inverse=True))


class Curves:
    """Fits to values at some points. A place with few points takes its shape from the curve that fits them all."""

    def __init__(self, map_: Map, terms: Terms, points: Floats) -> None:
        """It is as if each place had one further point, which lay on the common curve."""
        self._places, self._at = map_.numbers(points), terms.at(points)
        """The terms at each point."""
        own = np.arange(len(points))
        self._grams = _outer_sums(self._at, own, self._at, np.ones(len(own)), self._places, map_.size)
        ridge = np.r_[_CONSTANT_PRIOR, self._at[:, 1:].var(axis=0)] + _RIDGE
        self._inverses = np.linalg.inv(self._grams + np.diag(ridge))
        self._shrinking = self._inverses @ self._grams
        """What the ridge leaves of a curve at each place. The common curve makes up the rest."""
        self._common = np.linalg.inv(self._shrinking.sum(axis=0) + _RIDGE * np.eye(terms.width))

    def misfit(self, values: Floats) -> float:
        """The mean square of the error at each point, if that point were left out of the fit."""
        leverage = np.zeros(len(values))
        _add_forms(self._inverses, self._places, self._at, leverage)
        errors = values - _values(self._fit(self._sums(values)), self._places, self._at)
        return float(np.mean((errors / (1 - leverage)) ** 2))

    def solve_for(self, chances: Floats, arrivals: Arrivals, links: Links, discount: float, guess: Floats) -> Floats:
        """The values of the policy that takes each pair with these chances."""
        size, state = len(self._grams), arrivals.state[arrivals.pair]
        codes, link = links
        blocks = _outer_sums(self._at, state, arrivals.terms, discount * chances[arrivals.pair], link, len(codes))
        first = np.searchsorted(codes // size, np.arange(size + 1))
        ahead = sparse.bsr_array((blocks, codes % size, first), (guess.size,) * 2)

        system = LinearOperator(ahead.shape, lambda theta: theta - self._fit(ahead @ theta).ravel(), dtype=float)
        advantages = arrivals.reward + discount * arrivals.ahead
        rewards = self._fit(self._sums(np.bincount(arrivals.state, chances * advantages, len(self._at))))
        # If it falls short of the tolerance, the next call goes on from there.
        theta, _ = gmres(system, rewards.ravel(), guess.ravel(), rtol=_TOLERANCE, restart=_ITERATIONS, maxiter=1)
        return np.reshape(theta, guess.shape)

    def _sums(self, values: Floats) -> Floats:
        own = np.arange(len(values))
        return _outer_sums(self._at, own, values[:, None].copy(), np.ones(len(own)), self._places, len(self._grams))

    def _fit(self, sums: Floats) -> Floats:
        """From each place's sum of terms times values."""
        sums = sums.reshape(len(self._grams), -1)
        own = np.einsum("pij,pj->pi", self._inverses, sums)
        common = self._common @ own.sum(axis=0)
        theta: Floats = own + common - self._shrinking @ common
        return theta


def q_values(theta: Floats, arrivals: Arrivals, discount: float) -> Floats:
    ahead = np.bincount(arrivals.pair, _values(theta, arrivals.place, arrivals.terms), len(arrivals.reward))
    q: Floats = arrivals.reward + discount * (arrivals.ahead + ahead)
    return q


def _outer_sums(left: Floats, rows: Ints, right: Floats, weights: Floats, groups: Ints, count: int) -> Floats:
    """For each group, the sum of weights[k]·left[rows[k]] ⊗ right[k] over its k."""
    sums = np.zeros((count, left.shape[1], right.shape[1]))
    _add_outer(left, rows, right, weights, groups, sums)
    return sums


@reordering_kernel
def _add_outer(left: Floats, rows: Ints, right: Floats, weights: Floats, groups: Ints, sums: Floats) -> None:
    for k in range(len(right)):
        for i in range(left.shape[1]):
            factor = weights[k] * left[rows[k], i]
            for j in range(right.shape[1]):
                sums[groups[k], i, j] += factor * right[k, j]


def _values(theta: Floats, places: Ints, terms: Floats) -> Floats:
    values = np.zeros(len(terms))
    _add_values(theta, places, terms, values)
    return values


@reordering_kernel
def _add_values(theta: Floats, places: Ints, terms: Floats, values: Floats) -> None:
    for k in range(len(terms)):
        total = 0.0
        for j in range(terms.shape[1]):
            total += theta[places[k], j] * terms[k, j]
        values[k] += total


@reordering_kernel
def _add_forms(matrices: Floats, places: Ints, terms: Floats, forms: Floats) -> None:
    """The quadratic form of each point's terms, with the matrix of its place."""
    for k in range(len(terms)):
        for i in range(terms.shape[1]):
            for j in range(terms.shape[1]):
                forms[k] += terms[k, i] * matrices[places[k], i, j] * terms[k, j]
