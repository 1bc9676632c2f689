"""Which parts of a state make up its place, and the policy for some curves."""

import itertools

import numpy as np

from mdpkit.features.places import NAME, Map
from mdpkit.model.functions import Model
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.curves import Curves, terms_for
from mdpkit.planning.improvers.improver import Situation
from mdpkit.planning.improvers.soft_iteration import SmoothIteration
from mdpkit.runtime.jit import Floats

MOST_PLACES = 5000
"""Combinations of the values of a place's parts, seen or not."""
MOST_NUMBERS = 3e7
"""In the arrivals, and again in the equations."""

# Only the quality of the candidates, and the keeping of time, rest on these.
WIDTH = 32  # terms of a curve, up to which its lines may get bends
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
            situation.place_axes = find_place(situation.points(sample)[valuation.acting], valuation.residual)
    return situation.place_axes


def find_place(points: Floats, residual: Floats) -> tuple[int, ...]:
    """The parts for whose values straight lines best explain the residual, if they explain most of it."""

    def misfit(axes: tuple[int, ...]) -> float:
        map_ = Map.of(points, axes)
        terms = terms_for(map_, points, width=0)
        if not has_room(map_, terms.width):
            return np.inf
        return Curves(map_, terms, points).misfit(residual)

    levels = np.array([len(np.unique(values)) for values in points.T])
    tried = [axis for axis in np.argsort(-levels, kind="stable").tolist() if 2 < levels[axis] <= MOST_PLACES]
    leading = sorted(sorted(tried[:_TRIED], key=lambda axis: misfit((axis,)))[:_LEADING])
    misfits = {axes: misfit(axes) for count in (1, 2, 3) for axes in itertools.combinations(leading, count)}
    best = min(misfits, key=lambda axes: misfits[axes] * _PER_PART ** len(axes), default=())
    found = best and misfits[best] < _UNEXPLAINED * residual.var() and Map.of(points, best).size >= _FEWEST_PLACES
    return best if found else ()


def has_room(map_: Map, width: int) -> bool:
    return map_.size <= MOST_PLACES and map_.size * width**2 <= MOST_NUMBERS / 4


def with_places(base: Greedy, places: Floats, model: Model, situation: Situation) -> Greedy:
    """Its values are the base's, which has no places, plus the curves. The `model` has the discount to act on."""
    recipe = base.recipe._replace(places=places)
    architecture = base.architecture.with_features(recipe.features(situation.request.features))
    architecture.model = model
    return Greedy(architecture, recipe, np.insert(base.weights, architecture.basis.names.index(NAME), 1.0), base.offset)
