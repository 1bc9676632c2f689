"""The relaxed approximate LP, with slack, on the constraints of the states that the leader visits."""

import math
from typing import ClassVar

import numpy as np

from mdpkit.approximation.architecture import PairRows
from mdpkit.approximation.generation import IllConditionedError
from mdpkit.approximation.relaxation import Inequalities, Slack, solve_relaxed
from mdpkit.errors import UnboundedError
from mdpkit.model.labels import Labels
from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.features import FEW_HINGES, coordinates
from mdpkit.planning.greedy import Compiled, Greedy
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.runtime.deadline import OutOfTimeError, until

# Only the quality of the candidates, and the keeping of time, rest on these.
_ROWS_SHARE, _LONGEST_SHARE = 0.005, 0.15  # of the time: for the rows, and at most for solving
_STATES_PER_SECOND = 150  # of the time limit, which keeps the program's solution to a few percent of it
_MOST_MONOMIALS = 70
_MOST_WALKED = 200  # states, in the search for constraints that bound the program


class _ShortWalks(Compiled):
    """Another sample is cheaper than a long search for constraints."""

    walked = 0

    def rows(self, states: Labels) -> PairRows:
        self.walked += 1
        if self.walked > _MOST_WALKED:
            raise UnboundedError("The sample leaves the program unbounded.")
        return super().rows(states)


class LinearProgram(Improver):
    """The slack is relative to the spread of the rewards. The user's features are tried both alone and with others.

    The program's discount is at most 1 - gap: a short sight often gives a better policy than the true one does.
    """

    name = "linear program"
    ranges: ClassVar = {"slack": (1e-4, 3e-3, 0.3), "gap": (1e-5, 0.01, 0.1), "own features": (1 / 3, 1 / 3, 1)}

    def propose(self, situation: Situation) -> Greedy | None:
        most = int(_STATES_PER_SECOND * situation.budget.scale)
        sample = situation.sample(situation.affordable_states(_MOST_MONOMIALS, _ROWS_SHARE, most))
        if situation.request.features is not None and self.settings["own features"] < 1:
            recipe = situation.recipe(sample, degree=0, hinges=0)
        else:
            parts = coordinates(sample.states)[0].shape[1]
            degree = next(d for d in (3, 2, 1) if d == 1 or math.comb(parts + d, d) <= _MOST_MONOMIALS)
            recipe = situation.recipe(sample, degree=degree, hinges=FEW_HINGES)
        model = situation.model.replace(discount=min(situation.planning_model().discount, 1 - self.settings["gap"]))
        architecture = _ShortWalks(
            model, recipe.features(situation.request.features), sample.states, situation.request.threads
        )
        rows = architecture.rows(sample.states)
        if not len(rows.b):
            return None
        slack = Slack(self.settings["slack"] * float(np.std(rows.b)), rows.state, sample.weights)
        inequalities, budget = Inequalities.of(rows), situation.budget
        end = budget.spent + min(_LONGEST_SHARE * budget.scale, budget.left_until(SEARCH_SHARE))
        try:
            with until(lambda: not budget.repeatable and budget.spent > end):
                solved = solve_relaxed(
                    architecture, *sample, inequalities, slack if slack.budget else None, own_constraints=False
                )
        except (IllConditionedError, OutOfTimeError, UnboundedError):
            return None
        return Greedy(situation.architecture(model, recipe, sample), recipe, solved.weights, solved.offset)
