"""Soft policy iteration with a curve for each of many places, as where somebody travels on a map or through a year."""

import itertools
from typing import ClassVar

import numpy as np

from mdpkit.approximation.architecture import first_best
from mdpkit.features.places import Map
from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.arrivals import arrivals_from
from mdpkit.planning.improvers.curves import Curves, links, q_values, terms_for
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.improvers.soft_iteration import SmoothIteration, best_at_a_glance, soft_chances
from mdpkit.planning.improvers.survey import MOST_PLACES, Survey
from mdpkit.runtime.jit import Floats

# Only the quality of the candidates, and the keeping of time and memory, rest on these.
_FEWEST_PLACES = 8
_LEADING = 4  # parts that explain most by themselves, and are then tried together
_UNEXPLAINED = 0.5  # of the residual's variance, the most that each part of a place may leave
_STEPS, _GLANCED = 9, 3  # of an attempt, and the last ones, of which the best is offered
_IMPROVEMENTS = 3  # of a step
_LONGEST_SHARE = 0.25  # of the time, after which an attempt offers what it has
_FIRST_SOFTNESS, _FIRMER = 0.5, 0.82  # the second is its factor for each step
_MOST_NUMBERS = 3e7  # in the arrivals, and again in the equations


class PlaceIteration(Improver):
    """Each attempt goes on from the last. The policy that it values takes a random action at least with `softness`."""

    name = "soft policy iteration"
    ranges: ClassVar = {"horizon": (100, 100, 3000), "softness": (0.03, 0.1, 0.3)}
    first_penalty = 3.0

    def __init__(self) -> None:
        super().__init__()
        self._fit: _Fit | None = None

    @classmethod
    def applies(cls, situation: Situation) -> bool:
        return not situation.fitted.recipe.embedded

    def propose(self, situation: Situation) -> Greedy | None:
        budget = situation.budget
        late = budget.alarm(min(budget.seconds(_LONGEST_SHARE), budget.left_until(SEARCH_SHARE)))
        fit = self._fit = self._fit or _Fit.if_any_places(situation)
        self.finished = fit is None
        if fit is None:
            return None
        discount = situation.planning_model().discount
        if not fit.survey.ends:  # otherwise a short sight would prefer a cheap loop to a distant end
            discount = min(discount, 1 - 1 / self.settings["horizon"])
        found = [fit.step(situation, discount, self.settings["softness"])]
        while len(found) < _STEPS and not (fit.is_full() or late()):
            found.append(fit.step(situation, discount, self.settings["softness"]))
        self.finished = fit.is_full()
        return best_at_a_glance(found[-_GLANCED:], situation)


class _Fit:
    """To all the states that a survey has drawn so far. A fit to the latest alone would repeat old mistakes."""

    def __init__(self, survey: Survey) -> None:
        self.survey, self._terms = survey, terms_for(survey.map, survey.points)
        self._arrivals = arrivals_from(survey.states, survey.map, self._terms, survey.architecture)
        self._theta = np.zeros((survey.map.size, self._terms.width))
        self._policy: Greedy | None = None
        self._softness = _FIRST_SOFTNESS

    @classmethod
    def if_any_places(cls, situation: Situation) -> "_Fit | None":
        sample, valuation = SmoothIteration().of_random_actions(situation)
        if not valuation or valuation.greedy.recipe.embedded:
            return None
        axes = find_place(situation.points(sample)[valuation.acting], valuation.residual)
        if not axes:
            return None
        survey = Survey(situation, sample, axes)
        if not survey.explore():
            return None
        fit = cls(survey)
        return None if fit.is_full() else fit

    def is_full(self) -> bool:
        count = len(links(self.survey.map.numbers(self.survey.points), self._arrivals, self.survey.map.size)[0])
        return max(self._arrivals.terms.size, count * self._terms.width**2) > _MOST_NUMBERS

    def step(self, situation: Situation, discount: float, least_softness: float) -> Greedy:
        """Draw more states, and improve a few times."""
        survey = self.survey
        if self._policy:
            known = len(survey.states)
            survey.follow(self._policy)
            more = arrivals_from(survey.states[known:], survey.map, self._terms, survey.architecture)
            self._arrivals = self._arrivals.followed_by(more, known)

        arrivals, curves = self._arrivals, Curves(survey.map, self._terms, survey.points)
        for _ in range(_IMPROVEMENTS):
            best = first_best(arrivals.state, q_values(self._theta, arrivals, discount))
            chances = soft_chances(arrivals.state, best, self._softness if self._theta.any() else 1.0)
            self._theta = curves.solve_for(chances, arrivals, discount, self._theta)
        self._softness = max(_FIRMER * self._softness, least_softness)

        recipe = survey.recipe._replace(places=survey.map.places(curves.table(self._theta)))
        architecture = situation.architecture(situation.model.replace(discount=discount), recipe, survey.sample)
        weights = np.zeros(len(architecture.basis))
        weights[-1] = 1  # without hinges, the places' feature comes last
        self._policy = Greedy(architecture, recipe, weights, 0.0)
        return self._policy


def find_place(points: Floats, residual: Floats) -> tuple[int, ...]:
    """The parts whose curves best explain the residual of a smooth fit, if they explain most of it."""

    def misfit(axes: tuple[int, ...]) -> float:
        map_ = Map.of(points, axes)
        terms = terms_for(map_, points)
        if map_.size > MOST_PLACES or map_.size * terms.width**2 > _MOST_NUMBERS / 10:
            return np.inf
        return Curves(map_, terms, points).misfit(residual) / _UNEXPLAINED ** len(axes)

    singles = {axis: misfit((axis,)) for axis, values in enumerate(points.T) if len(np.unique(values)) > 2}
    leading = sorted(sorted(singles, key=singles.__getitem__)[:_LEADING])
    misfits = {axes: misfit(axes) for count in (1, 2, 3) for axes in itertools.combinations(leading, count)}
    best = min(misfits, key=misfits.__getitem__, default=())
    found = best and misfits[best] < residual.var() and Map.of(points, best).size >= _FEWEST_PLACES
    return best if found else ()
