"""Policy iteration on features, in the form of Bertsekas and Yu: each evaluation is a stopping problem."""

from typing import ClassVar

import numpy as np
from scipy import sparse

from mdpkit.approximation.architecture import PairRows
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.improvers.projection import ConvexProjection, Projection
from mdpkit.planning.trials import Candidate
from mdpkit.runtime.jit import Floats, Ints

# Only the quality of the candidates rests on these.
_STATES_PER_SECOND, _MOST_STATES = 1000, 40_000  # the first for each second of the time
_INHERITED = 0.5  # of the hinges
_STATES_PER_HINGE = 20  # at least, lest the fit follow the noise of the sample


class PolicyIteration(Improver):
    """It draws new features each time, fits them to the leader's values, and improves a few times from there."""

    name = "policy iteration"
    ranges: ClassVar = {"sweeps": (3, 15, 135), "hinges": (96, 144, 192), "ridge": (1e-6, 1e-4, 3e-3)}
    improvements, rows_share = 4, 0.025  # the second is of the time

    def projection(self, features: Floats, weights: Floats, rows: PairRows, hinges: int) -> Projection:
        return Projection(features, weights, rows, self.settings["ridge"])

    def begins_with_values_of(self, leader: Candidate) -> bool:
        """Otherwise the leader is first evaluated on the sample."""
        return leader.policy is leader.values and not leader.exploration

    def propose(self, situation: Situation) -> Greedy | None:
        hinges = int(self.settings["hinges"])
        most = min(int(_STATES_PER_SECOND * situation.budget.scale), _MOST_STATES)
        sample = situation.sample(situation.affordable_states(2 * hinges, self.rows_share, most))
        hinges = min(hinges, max(len(sample.states) // _STATES_PER_HINGE, min(len(sample.states), 24)))
        recipe = situation.recipe(sample, degree=1, hinges=hinges, inherited=_INHERITED)
        architecture = situation.architecture(situation.planning_model(), recipe, sample)
        rows = architecture.rows(sample.states)
        acting = np.unique(rows.state)
        if not len(acting):
            return None
        weights = sample.weights[acting] / sample.weights[acting].sum()
        fit = self.projection(architecture.features(sample.states)[0][acting], weights, rows, hinges)

        leader = situation.leader
        if self.begins_with_values_of(leader):
            fit.match(leader.values.values(sample.states)[acting])
        else:
            fit.solve_for(_choices(leader, rows, acting))
        for _ in range(self.improvements):
            fit.improve(int(self.settings["sweeps"]))
        return Greedy(architecture, recipe, *fit.weights())


class ConvexIteration(PolicyIteration):
    """Its fitted cost is convex, as those of stocks and queues mostly are.

    A free fit may bend the wrong way just beyond the sample, and lure the policy out for good. A convex one cannot.
    """

    name = "convex policy iteration"
    ranges: ClassVar = {"sweeps": (3, 8, 24), "hinges": (144, 192, 256)}
    improvements, rows_share = 6, 0.05

    def projection(self, features: Floats, weights: Floats, rows: PairRows, hinges: int) -> Projection:
        return ConvexProjection(features, weights, rows, bent=2 * hinges)

    def begins_with_values_of(self, leader: Candidate) -> bool:
        """Even if they are all 0. A poor policy's true values are far from convex."""
        return True

    def propose(self, situation: Situation) -> Greedy | None:
        """Most of its hinges get no weight, and decisions are quicker without them."""
        policy = super().propose(situation)
        if policy is None:
            return None
        hinges = policy.recipe.hinges
        others, pairs = np.split(policy.weights, [-2 * hinges.shape[1]])
        used = pairs.reshape(2, -1).any(axis=0)
        recipe = policy.recipe._replace(hinges=hinges[:, used])
        architecture = policy.architecture.with_features(recipe.features(situation.request.features), policy.model)
        return Greedy(architecture, recipe, np.r_[others, pairs[np.tile(used, 2)]], policy.offset)


def _choices(candidate: Candidate, rows: PairRows, acting: Ints) -> sparse.csr_array:
    """A row for each state, with the chance that a policy without values of its own takes each pair."""
    taken = np.ones(len(rows.b))
    if not candidate.exploration:
        chosen = {i: candidate.policy.possible_actions(rows.states[i]) for i in acting.tolist()}
        pairs = zip(rows.state.tolist(), rows.actions.listed(rows.action), strict=True)
        taken = np.array([not chosen[i] or action in chosen[i] for i, action in pairs], float)
    state = acting.searchsorted(rows.state)
    return sparse.csr_array((taken / np.bincount(state, taken).clip(1)[state], (state, np.arange(len(state)))))
