"""Policy iteration with a straight line for each of many places, as where somebody travels on a map."""

from typing import ClassVar

import numpy as np

from mdpkit.approximation.architecture import first_best
from mdpkit.features.places import NAME
from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.greedy import Greedy, myopic
from mdpkit.planning.improvers.arrivals import arrivals_from
from mdpkit.planning.improvers.curves import Curves, Links, q_values, terms_for
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.improvers.placing import MOST_NUMBERS, place_axes
from mdpkit.planning.improvers.soft_iteration import best_at_a_glance, soft_chances
from mdpkit.planning.improvers.survey import Survey

# Only the quality of the candidates, and the keeping of time, rest on these.
_STEPS, _GLANCED = 9, 3  # of an attempt, and the last ones, of which the best is offered
_IMPROVEMENTS = 3  # of a step
_LONGEST_SHARE = 0.25  # of the time, after which an attempt offers what it has
_FIRST_SOFTNESS, _FIRMER = 0.5, 0.82  # the second is its factor for each step


class PlaceIteration(Improver):
    """Soft policy iteration from nothing, on straight lines, for maps on which no smooth fit finds a way.

    Each attempt goes on from the last. The policy that it values takes ever fewer random actions, down to `softness`.
    """

    name = "soft policy iteration"
    ranges: ClassVar = {"horizon": (100, 100, 3000), "softness": (0.03, 0.1, 0.3)}
    needs_numbers = True
    first_penalty = 3.0

    def __init__(self) -> None:
        super().__init__()
        self._fit: _Fit | None = None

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
        self.survey, self._blank, self._terms = survey, blank, terms_for(survey.map, survey.points)
        self._arrivals = arrivals_from(survey.states, survey.map, self._terms, blank.architecture)
        self._links = Links.of(survey.map, survey.points, self._arrivals)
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
        return max(self._arrivals.terms.size, len(self._links.codes) * self._terms.width**2) > MOST_NUMBERS

    def step(self, situation: Situation, discount: float, least_softness: float) -> Greedy:
        """Draw more states, and improve a few times."""
        survey = self.survey
        if self._policy:
            known = len(survey.states)
            survey.follow(self._policy)
            more = arrivals_from(survey.states[known:], survey.map, self._terms, self._blank.architecture)
            self._arrivals = self._arrivals.followed_by(more, known)
            self._links = Links.of(survey.map, survey.points, self._arrivals)

        arrivals, curves = self._arrivals, Curves(survey.map, self._terms, survey.points)
        for _ in range(_IMPROVEMENTS):
            best = first_best(arrivals.state, q_values(self._theta, arrivals, discount))
            chances = soft_chances(arrivals.state, best, self._softness if self._theta.any() else 1.0)
            self._theta = curves.solve_for(chances, arrivals, self._links, discount, self._theta)
        self._softness = max(_FIRMER * self._softness, least_softness)

        recipe = self._blank.recipe._replace(places=survey.map.places(self._terms, self._theta))
        model = situation.model.replace(discount=discount)
        self._policy = self._blank.with_feature(NAME, 1.0, recipe, situation.request.features, model)
        return self._policy
