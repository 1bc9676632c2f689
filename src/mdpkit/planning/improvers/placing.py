"""Which parts of a state make up its place."""

import functools
import itertools

import numpy as np

from mdpkit.features.places import Map
from mdpkit.planning.improvers.curves import Curves, terms_for
from mdpkit.planning.improvers.improver import Situation
from mdpkit.planning.improvers.soft_iteration import SmoothIteration
from mdpkit.runtime.jit import Floats

MOST_PLACES = 5000
"""Combinations of the values of a place's parts, seen or not."""
MOST_NUMBERS = 3e7
"""In the arrivals, and again in the equations."""

# Only the quality of the candidates, and the keeping of time, rest on these.
_FEWEST_PLACES = 8
_TRIED, _LEADING = 16, 4  # parts with the most values, which are tried alone; and the best, which are tried together
_UNEXPLAINED = 0.5  # of the residual's variance, the most that places may leave
_PER_PART = 1.5  # the factor by which a further part must lessen what they leave


def place_axes(situation: Situation) -> tuple[int, ...]:
    """They are sought once, in what a smooth fit to random actions gets wrong."""
    if situation.place_axes is None:
        situation.place_axes = ()
        sample, valuation = SmoothIteration().of_random_actions(situation)
        if valuation and not valuation.greedy.recipe.embedded:
            situation.place_axes = find_place(situation.points(sample.states)[valuation.acting], valuation.residual)
    return situation.place_axes


def find_place(points: Floats, residual: Floats) -> tuple[int, ...]:
    """The parts for whose values straight lines best explain the residual, if they explain most of it."""

    @functools.cache
    def misfit(axes: tuple[int, ...]) -> float:
        map_ = Map.of(points, axes)
        terms = terms_for(map_, points)
        if not (map_.size <= MOST_PLACES and map_.size * terms.width**2 <= MOST_NUMBERS / 4):
            return np.inf
        return Curves(map_, terms, points).misfit(residual)

    levels = np.array([len(np.unique(values)) for values in points.T])
    tried = [axis for axis in np.argsort(-levels, kind="stable").tolist() if 2 < levels[axis] <= MOST_PLACES]
    leading = sorted(sorted(tried[:_TRIED], key=lambda axis: misfit((axis,)))[:_LEADING])
    misfits = {axes: misfit(axes) for count in (1, 2, 3) for axes in itertools.combinations(leading, count)}
    best = min(misfits, key=lambda axes: misfits[axes] * _PER_PART ** len(axes), default=())
    found = best and misfits[best] < _UNEXPLAINED * residual.var() and Map.of(points, best).size >= _FEWEST_PLACES
    return best if found else ()
