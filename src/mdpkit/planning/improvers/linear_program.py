"""The relaxed approximate LP, with slack, on the constraints of the states that the leader visits.

The program does well with few features of the right kind, and badly with many. So each kind has an improver of its own.
"""

import abc
from typing import ClassVar

import numpy as np

from mdpkit.approximation.generation import IllConditionedError
from mdpkit.approximation.relaxation import Inequalities, Slack, solve_relaxed
from mdpkit.errors import UnboundedError
from mdpkit.features.edges import find_edges
from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.features import FEW_HINGES, MOST_MONOMIALS, Recipe, affordable_degree, squares
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.trials import Sample
from mdpkit.runtime.deadline import OutOfTimeError, until

# Only the quality of the candidates, and the keeping of time, rest on these.
_ROWS_SHARE, _LONGEST_SHARE = 0.005, 0.15  # of the time: for the rows, and at most for solving
_STATES_PER_SECOND = 150  # of the time limit, which keeps the program's solution to a few percent of it
_MOST_EDGE_FEATURES = 50
_EDGE_SHARE = 0.01  # of the visits, at least, lie on an edge
_LONGEST_WALK = 200  # states, in the search for constraints that bound the program; another sample is cheaper than more


class LinearProgram(Improver):
    """The slack is relative to the spread of the rewards.

    The program's discount is at most 1 - gap: a short sight often gives a better policy than the true one does.
    """

    name = "linear program"
    ranges: ClassVar = {"slack": (1e-4, 3e-3, 0.3), "gap": (1e-5, 0.01, 0.1)}

    @abc.abstractmethod
    def recipe(self, situation: Situation, sample: Sample) -> Recipe: ...

    def propose(self, situation: Situation) -> Greedy | None:
        most = int(_STATES_PER_SECOND * situation.budget.scale)
        sample = situation.sample(situation.affordable_states(MOST_MONOMIALS, _ROWS_SHARE, most))
        recipe = self.recipe(situation, sample)
        model = situation.model.replace(discount=min(situation.planning_model().discount, 1 - self.settings["gap"]))
        architecture = situation.architecture(model, recipe, sample)
        rows = architecture.rows(sample.states)
        if not len(rows.b):
            return None
        allowed = self.settings["slack"] * float(np.std(rows.b))
        slack = Slack(allowed, rows.state, sample.weights) if allowed else None
        budget = situation.budget
        try:
            with until(budget.alarm(min(_LONGEST_SHARE * budget.scale, budget.left_until(SEARCH_SHARE)))):
                solved = solve_relaxed(
                    architecture,
                    *sample,
                    Inequalities.of(rows),
                    slack,
                    own_constraints=False,
                    longest_walk=_LONGEST_WALK,
                )
        except (IllConditionedError, OutOfTimeError, UnboundedError):
            return None
        return Greedy(architecture, recipe, solved.weights, solved.offset)


class GivenProgram(LinearProgram):
    """On the user's features alone."""

    @classmethod
    def applies(cls, situation: Situation) -> bool:
        return situation.request.features is not None

    def recipe(self, situation: Situation, sample: Sample) -> Recipe:
        return situation.recipe(sample, degree=0, hinges=0)


class HingedProgram(LinearProgram):
    """On cubics and a few hinges. Where the parts are too many even for quadratics, each still has its own square."""

    def recipe(self, situation: Situation, sample: Sample) -> Recipe:
        points = situation.points(sample.states)
        recipe = situation.recipe(sample, degree=affordable_degree(points, 3), hinges=FEW_HINGES)
        if recipe.degree > 1 or recipe.given or points.shape[1] > MOST_MONOMIALS:
            return recipe
        return recipe._replace(hinges=squares(points))


class EdgedProgram(LinearProgram):
    """On quadratics, and features for the edges. They grow as queues' values do, so it can afford a long sight."""

    ranges: ClassVar = {"slack": (1e-4, 5e-3, 0.3), "gap": (3e-5, 1e-4, 0.1)}
    needs_numbers = True

    def recipe(self, situation: Situation, sample: Sample) -> Recipe:
        points = situation.points(sample.states)
        recipe = situation.recipe(sample, degree=affordable_degree(points, 2), hinges=0)
        if recipe.embedded:
            return recipe
        most = _MOST_EDGE_FEATURES // (1 + points.shape[1])
        return recipe._replace(edges=find_edges(points, sample.weights, least_share=_EDGE_SHARE, most=most))
