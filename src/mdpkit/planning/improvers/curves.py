"""Least squares, and least-squares temporal differences, with a curve for each place.

A state has a use for only one curve, so the equations come in small blocks: one for each place, and one for each link
from a place to the next.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, gmres

from mdpkit.features.places import Map
from mdpkit.planning.improvers.arrivals import Arrivals, Terms
from mdpkit.runtime.jit import Floats, Ints, reordering_kernel

# Only the quality of the candidates rests on these.
_CONSTANT_PRIOR, _SHAPE_PRIOR = 1e-3, 1.0  # points at each place that are as if they lay on the common curve
_TOLERANCE, _ITERATIONS = 1e-4, 150
_RIDGE = 1e-9


def terms_for(map_: Map, points: Floats) -> Terms:
    """In the parts that vary, and have no say in the place."""
    levels = np.array([len(np.unique(values)) for values in points.T]) * (np.array(map_.shape) == 1)
    return Terms(np.flatnonzero(levels > 1), np.flatnonzero(levels > 2), points.mean(axis=0))


class Curves:
    """Fits to values at some points. A place with few points takes its shape from the curve that fits them all."""

    def __init__(self, map_: Map, terms: Terms, points: Floats) -> None:
        self._terms, self._places, centred = terms, map_.numbers(points), points - terms.centre
        self._at = np.c_[np.ones(len(points)), centred[:, terms.straight], centred[:, terms.squared] ** 2]
        """The terms at each point."""
        own = np.arange(len(points))
        self._grams = _outer_sums(self._at, own, self._at, np.ones(len(own)), self._places, map_.size)
        prior = np.diag(np.r_[_CONSTANT_PRIOR, _SHAPE_PRIOR * self._at[:, 1:].var(axis=0)] + _RIDGE)
        self._inverses = np.linalg.inv(self._grams + prior)
        self._common = np.linalg.inv(self._grams.sum(axis=0) + prior)

    def misfit(self, values: Floats) -> float:
        """The mean square of the error at each point, if that point were left out of the fit."""
        leverage = np.zeros(len(values))
        _add_forms(self._inverses, self._places, self._at, leverage)
        errors = values - _values(self._fit(self._sums(values)), self._places, self._at)
        return float(np.mean((errors / (1 - leverage)) ** 2))

    def solve_for(self, chances: Floats, arrivals: Arrivals, discount: float, guess: Floats) -> Floats:
        """The values of the policy that takes each pair with these chances."""
        size, state = len(self._grams), arrivals.state[arrivals.pair]
        codes, link = links(self._places, arrivals, size)
        blocks = _outer_sums(self._at, state, arrivals.terms, discount * chances[arrivals.pair], link, len(codes))
        first = np.searchsorted(codes // size, np.arange(size + 1))
        ahead = sparse.bsr_array((blocks, codes % size, first), (guess.size,) * 2)

        system = LinearOperator(ahead.shape, lambda theta: theta - self._fit(ahead @ theta).ravel(), dtype=float)
        rewards = self._fit(self._sums(np.bincount(arrivals.state, chances * arrivals.reward, len(self._at))))
        theta: Floats = gmres(system, rewards.ravel(), guess.ravel(), rtol=_TOLERANCE, restart=_ITERATIONS, maxiter=1)[
            0
        ]
        return theta.reshape(guess.shape)

    def table(self, theta: Floats) -> Floats:
        """As an array of places has it."""
        straight, squared, centre = self._terms
        slopes, bends = np.zeros((2, len(theta), len(centre)))
        slopes[:, straight], bends[:, squared] = np.hsplit(theta[:, 1:], [len(straight)])
        constants = theta[:, 0] - slopes @ centre + bends @ centre**2
        return np.column_stack([constants, slopes - 2 * bends * centre, bends])

    def _sums(self, values: Floats) -> Floats:
        own = np.arange(len(values))
        return _outer_sums(self._at, own, values[:, None].copy(), np.ones(len(own)), self._places, len(self._grams))

    def _fit(self, sums: Floats) -> Floats:
        """From each place's sum of terms times values."""
        sums = sums.reshape(len(self._grams), -1)
        common = self._common @ sums.sum(axis=0)
        theta: Floats = common + np.einsum("pij,pj->pi", self._inverses, sums - self._grams @ common)
        return theta


def links(places: Ints, arrivals: Arrivals, size: int) -> tuple[Ints, Ints]:
    """The distinct links from the states' `places`, each as size·origin + destination; and that of each entry."""
    return np.unique(size * places[arrivals.state[arrivals.pair]] + arrivals.place, return_inverse=True)


def q_values(theta: Floats, arrivals: Arrivals, discount: float) -> Floats:
    ahead = np.bincount(arrivals.pair, _values(theta, arrivals.place, arrivals.terms), len(arrivals.reward))
    q: Floats = arrivals.reward + discount * ahead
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
    values: Floats = np.einsum("kj,kj->k", theta[places], terms)
    return values


@reordering_kernel
def _add_forms(matrices: Floats, places: Ints, terms: Floats, forms: Floats) -> None:
    """The quadratic form of each point's terms, with the matrix of its place."""
    for k in range(len(terms)):
        for i in range(terms.shape[1]):
            for j in range(terms.shape[1]):
                forms[k] += terms[k, i] * matrices[places[k], i, j] * terms[k, j]
