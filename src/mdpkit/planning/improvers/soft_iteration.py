"""Value a policy in full, by least-squares temporal differences, and be greedy for that (Lagoudakis and Parr, 2003).

A good policy's visits say nothing of the states where things have been let slip, and a fit to them may strand a vehicle
or let a stock run away there. So the policy that is valued is soft: it takes a random action much of the time. Its runs
begin anew as often as its discount says, which keeps the fit stable even if the policy is not.
"""

import abc
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from mdpkit.features.modes import count_features, count_modes, find_modes, one_mode
from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.features import FEW_HINGES, MOST_MONOMIALS, Recipe, affordable_degree, coordinates
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.improvers.projection import Projection
from mdpkit.planning.trials import RUNS, Candidate, Sample
from mdpkit.runtime.jit import Floats, Ints

# Only the quality of the candidates rests on these.
_STEPS, _FIRMER = 3, 0.6  # of an attempt, and each one's factor for the chance of a random action
_ROWS_SHARE, _SAMPLING_SHARE, _GLANCE_SHARE = 0.01, 0.004, 0.008  # of the time, for each step
_LONGEST_SHARE = 0.2  # of the time, after which an attempt offers what it has
_SHORTEST_GLANCE = 16  # steps of a run
_STATES_PER_SECOND, _MOST_STATES = 1000, 40_000  # the first for each second of the time
_HORIZON = 30, 100, 3000  # steps: the least, the first and the greatest


class Valuation(NamedTuple):
    greedy: Greedy
    acting: Ints
    """The states of the sample that are not terminal."""
    features: Floats
    residual: Floats
    """Of the soft policy's Bellman equation. Both are for those states."""


class SoftIteration(Improver):
    """An attempt takes a few steps, each with fewer random actions, and offers the best of their policies.

    The first begins with random actions alone. Later ones begin with the best fit, which has its way at some `odds`.
    """

    name = "soft policy iteration"
    first_penalty = 3.0  # where it suits a model, it does so at once

    def __init__(self) -> None:
        super().__init__()
        self._exploration = 1.0

    @abc.abstractmethod
    def count_features(self) -> int:
        """Roughly."""

    @abc.abstractmethod
    def recipe(self, situation: Situation, sample: Sample) -> Recipe: ...

    def propose(self, situation: Situation) -> Greedy | None:
        policy, exploration = situation.fitted, self._exploration
        budget, found = situation.budget, []
        late = budget.alarm(min(budget.seconds(_LONGEST_SHARE), budget.left_until(SEARCH_SHARE)))
        for _ in range(_STEPS):
            soft = Candidate("", policy, policy, exploration)
            valuation = self._valuation(situation, soft, self._visits(situation, soft))
            if not valuation:
                break
            policy, exploration = valuation.greedy, _FIRMER * exploration
            if late():
                return policy
            found.append(policy)
        return best_at_a_glance(found, situation) if found else None

    def report(self, lead: float, rng: np.random.Generator) -> None:
        super().report(lead, rng)
        self._exploration = 1 / (1 + self.settings["odds"])

    def of_random_actions(self, situation: Situation) -> tuple[Sample, Valuation | None]:
        random = Candidate("", situation.fitted, situation.fitted, exploration=1.0)
        sample = self._visits(situation, random)
        return sample, self._valuation(situation, random, sample)

    def _visits(self, situation: Situation, soft: Candidate) -> Sample:
        scale, horizon = situation.budget.scale, self.settings["horizon"]
        most = min(int(_STATES_PER_SECOND * scale), _MOST_STATES)
        n = situation.affordable_states(self.count_features(), _ROWS_SHARE, most)
        return situation.simulator.sample(soft, n, _SAMPLING_SHARE * scale, np.zeros(RUNS), situation.seed(), horizon)

    def _valuation(self, situation: Situation, soft: Candidate, sample: Sample) -> Valuation | None:
        """None if all the states are terminal."""
        recipe, model = self.recipe(situation, sample), situation.planning_model()
        model = model.replace(discount=min(model.discount, 1 - 1 / self.settings["horizon"]))
        architecture = situation.architecture(model, recipe, sample)
        chosen = _chosen_rows(soft.values, sample) if soft.exploration < 1 else np.empty(0, int)
        rows = architecture.rows(sample.states)
        acting, state = np.unique(rows.state, return_inverse=True)
        if not len(acting):
            return None
        chances = soft_chances(state, chosen, soft.exploration)
        choices = sparse.csr_array((chances, (state, np.arange(len(state)))))

        features, weights = architecture.features(sample.states)[0][acting], sample.weights[acting]
        fit = Projection(features, weights / weights.sum(), rows, ridge=0.0)
        fit.solve_for(choices)
        residual = choices @ rows.advantages(*fit.weights())
        return Valuation(Greedy(architecture, recipe, *fit.weights()), acting, features, residual)


class SmoothIteration(SoftIteration):
    """On quadratics and a few hinges."""

    ranges: ClassVar = {"odds": (0.5, 2, 20), "horizon": _HORIZON}

    def count_features(self) -> int:
        return MOST_MONOMIALS

    def recipe(self, situation: Situation, sample: Sample) -> Recipe:
        return situation.recipe(sample, degree=affordable_degree(situation.points(sample.states), 2), hinges=FEW_HINGES)


class ModalIteration(SoftIteration):
    """On features for each mode. The modes are those that best explain what a fit without them gets wrong."""

    ranges: ClassVar = {"odds": (0.15, 0.45, 4), "horizon": _HORIZON}
    needs_numbers = True

    def __init__(self) -> None:
        super().__init__()
        self._modes: Floats | None = None

    def count_features(self) -> int:
        return MOST_MONOMIALS if self._modes is None else count_features(self._modes)

    def recipe(self, situation: Situation, sample: Sample) -> Recipe:
        modes = one_mode(situation.points(sample.states)) if self._modes is None else self._modes
        return situation.recipe(sample, degree=0, hinges=0)._replace(modes=modes)

    def propose(self, situation: Situation) -> Greedy | None:
        if self._modes is None:
            self._modes = self._found_modes(situation)
        self.finished = count_modes(self._modes) == 1
        return None if self.finished else super().propose(situation)

    def _found_modes(self, situation: Situation) -> Floats:
        sample, valuation = self.of_random_actions(situation)
        points, irregular = coordinates(sample.states, situation.model)
        if irregular or not valuation:
            return one_mode(points)
        _, acting, features, residual = valuation
        return find_modes(points[acting], sample.weights[acting], features, residual)


def soft_chances(state: Ints, chosen: Ints, exploration: float) -> Floats:
    """Of each pair, if a state takes its `chosen` one or else, with the chance of `exploration`, any."""
    chances: Floats = exploration / np.bincount(state)[state]
    chances[chosen] += 1 - exploration
    return chances


def _chosen_rows(policy: Greedy, sample: Sample) -> Ints:
    rows = policy.architecture.rows(sample.states)
    return rows.best(rows.advantages(policy.weights, policy.offset))


def best_at_a_glance(policies: list[Greedy], situation: Situation) -> Greedy:
    simulator, seed = situation.simulator, situation.seed()
    steps = max(
        int(_GLANCE_SHARE * situation.budget.scale * simulator.nominal_speed(policies[0]) / RUNS), _SHORTEST_GLANCE
    )
    return max(policies, key=lambda own: simulator.trial(Candidate("", own, own), seed, steps).merit)
