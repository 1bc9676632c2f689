"""Improvers with a curve for each of many places, as where somebody travels on a map or through a year."""

import math
from typing import Any, ClassVar

import numpy as np

from mdpkit.approximation.architecture import first_best
from mdpkit.features.places import Map
from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.greedy import Greedy, myopic
from mdpkit.planning.improvers.arrivals import arrivals_from
from mdpkit.planning.improvers.curves import Curves, links, q_values, terms_for
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.improvers.placing import MOST_NUMBERS, WIDTH, has_room, place_axes, with_places
from mdpkit.planning.improvers.soft_iteration import best_at_a_glance, soft_chances
from mdpkit.planning.improvers.survey import Survey, affordable_states
from mdpkit.planning.trials import RUNS, Candidate
from mdpkit.runtime.jit import Floats

# Only the quality of the candidates, and the keeping of time, rest on these.
_STEPS, _GLANCED = 9, 3  # of an attempt, and the last ones, of which the best is offered
_IMPROVEMENTS = 3  # of a step
_LONGEST_SHARE = 0.25  # of the time, after which an attempt offers what it has
_FIRST_SOFTNESS, _FIRMER = 0.5, 0.82  # the second is its factor for each step
_SWEEPS = 8, 32, 128  # after which a refinement is glanced at
_EXPLORATION = 0.02, 0.1, 0.2, 0.4  # the chance of a random action, in equal shares of the runs that draw its states
_TOURS, _SAMPLING_SHARE = 4, 0.02  # its sample is as large as so many of a survey's, and takes this share of the time


class PlaceIteration(Improver):
    """Soft policy iteration from nothing, on straight lines, for maps on which no smooth fit finds a way.

    Each attempt goes on from the last. The policy that it values takes ever fewer random actions, down to `softness`.
    """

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

    def __init__(self, survey: Survey, blank: Greedy) -> None:
        self.survey, self._blank, self._terms = survey, blank, terms_for(survey.map, survey.points, width=0)
        self._arrivals = arrivals_from(survey.states, survey.map, self._terms, blank)
        self._theta = np.zeros((survey.map.size, self._terms.width))
        self._policy: Greedy | None = None
        self._softness = _FIRST_SOFTNESS

    @classmethod
    def if_any_places(cls, situation: Situation) -> "_Fit | None":
        if not (axes := place_axes(situation)):
            return None
        blank = myopic(situation.model, situation.request.features)
        survey = Survey(situation, axes, blank)
        if not (survey.is_steered() and survey.explore()):
            return None
        fit = cls(survey, blank)
        return None if fit.is_full() else fit

    def is_full(self) -> bool:
        count = len(links(self.survey.map.numbers(self.survey.points), self._arrivals, self.survey.map.size)[0])
        return max(self._arrivals.terms.size, count * self._terms.width**2) > MOST_NUMBERS

    def step(self, situation: Situation, discount: float, least_softness: float) -> Greedy:
        """Draw more states, and improve a few times."""
        survey = self.survey
        if self._policy:
            known = len(survey.states)
            survey.follow(self._policy)
            more = arrivals_from(survey.states[known:], survey.map, self._terms, self._blank)
            self._arrivals = self._arrivals.followed_by(more, known)

        arrivals, curves = self._arrivals, Curves(survey.map, self._terms, survey.points)
        for _ in range(_IMPROVEMENTS):
            best = first_best(arrivals.state, q_values(self._theta, arrivals, discount))
            chances = soft_chances(arrivals.state, best, self._softness if self._theta.any() else 1.0)
            self._theta = curves.solve_for(chances, arrivals, discount, self._theta)
        self._softness = max(_FIRMER * self._softness, least_softness)

        places = survey.map.places(self._terms, self._theta)
        self._policy = with_places(self._blank, places, situation.model.replace(discount=discount), situation)
        return self._policy


class PlaceRefinement(Improver):
    """Sweeps of value iteration, whose curves correct the best fit that has no places.

    So many sweeps look so many steps ahead, and then trust that fit. Too many would follow the curves' errors.
    """

    name = "value iteration"
    ranges: ClassVar = {"prior": (0.01, 0.03, 1)}

    def __init__(self) -> None:
        super().__init__()
        self._base: Greedy | None = None
        self._states: list[Any] = []
        self._points: list[Floats] = []

    @classmethod
    def applies(cls, situation: Situation) -> bool:
        return not situation.fitted.recipe.embedded

    def propose(self, situation: Situation) -> Greedy | None:
        base = self._base = self._base if len(situation.fitted.recipe.places) else situation.fitted
        axes = place_axes(situation)
        self.finished = not axes or base is None
        if self.finished or base is None or situation.stuck:
            return None
        points = self._with_more_states(situation)
        map_, model = Map.of(points, axes), situation.planning_model()
        terms = terms_for(map_, points, WIDTH)
        if not has_room(map_, terms.width):
            self.finished = True
            return None
        arrivals = arrivals_from(self._states, map_, terms, base)
        self.finished = arrivals.terms.size > MOST_NUMBERS / 2

        curves, theta = Curves(map_, terms, points, self.settings["prior"]), np.zeros((map_.size, terms.width))
        late, found = situation.budget.alarm(situation.budget.left_until(SEARCH_SHARE)), []
        for sweep in range(1, 1 + _SWEEPS[-1]):
            theta = curves.swept(theta, arrivals, model.discount)
            if sweep in _SWEEPS:
                found.append(with_places(base, map_.places(terms, theta), model, situation))
                if late() or best_at_a_glance(found[-2:], situation) is not found[-1]:
                    return found[-2:][0]
        return found[-1]

    def _with_more_states(self, situation: Situation) -> Floats:
        """Returns the points of all so far."""
        fitted, count = situation.fitted, math.ceil(_TOURS * affordable_states(situation))
        exploration, seconds = np.resize(np.array(_EXPLORATION), RUNS), _SAMPLING_SHARE * situation.budget.scale
        sample = situation.simulator.sample(
            Candidate("", fitted, fitted), count, seconds, exploration, situation.seed()
        )
        acting = np.flatnonzero(fitted.architecture.acts(sample.states))
        self._states += sample.states.listed(acting)
        self._points.append(situation.points(sample)[acting])
        return np.vstack(self._points)
