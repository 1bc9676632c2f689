"""A simulator fitted to the samples, in which a policy is improved by direct search at no cost in steps.

Where one action soon undoes another, as in balancing, their Q-factors differ by less than the error of any fit, though
the place of the border between them matters. Simulation sees that. It is of use where the next state is predictable.
"""

import numpy as np
from scipy.special import expit

from mdpkit.learning.fitted.policy import feature_rows
from mdpkit.learning.fitted.regression import Design, Regression
from mdpkit.runtime.jit import Floats

# Only speed, and the quality of the candidates, rest on these.
_UNEXPLAINED = 0.2  # of the variance of a step, at most
_MOST_DIRECTIONS = 60
_GENERATIONS, _POPULATION, _RUNS, _LONGEST = 8, 16, 24, 400
_FIRST_STEP = 0.5  # of the typical lead of the best action
_SURVIVORS, _NEWTON_STEPS, _RIDGE = 4000, 12, 1e-2  # in the fit of the chance of termination


class Surrogate:
    def __init__(self, design: Design, regression: Regression, discount: float, rng: np.random.Generator) -> None:
        self._design, self._discount, self._rng = design, discount, rng
        batch = design.batch
        moves = batch.points[batch.target] - batch.points[batch.source]
        self._steps, misses = regression.predictors(moves, batch.alive)
        self._rewards = regression.predictors(batch.reward[:, None], np.ones(len(moves), bool))[0]
        self.is_predictable = bool((misses <= _UNEXPLAINED * moves.var(axis=0)).all())
        self._endings = self._fit_endings()

    def improved(self, weights: Floats, starts: Floats, horizon: int) -> Floats:
        """The weights on X, changed in the constant and the coordinates by CMA-ES."""
        from cmaes import CMA

        design, rng = self._design, self._rng
        points, n_actions = design.batch.points, len(weights)
        count = 1 + points.shape[1]
        if not (self.is_predictable and 0 < (n_actions - 1) * count <= _MOST_DIRECTIONS):
            return weights
        q = np.sort(design.X @ weights.T, axis=1)
        scale = np.median(q[:, -1] - q[:, -2]) / np.sqrt((design.X[:, :count] ** 2).mean(axis=0)).clip(1)

        def changed(point: Floats) -> Floats:
            change = np.zeros_like(weights)
            change[1:, :count] = point.reshape(-1, count) * scale
            change += weights - change.mean(axis=0)
            return change

        def returns(policies: list[Floats], runs: int) -> Floats:
            # Runs also begin in states met while exploring, which tell apart policies that all cope with the start.
            begins = np.r_[rng.choice(starts, runs // 2), points[rng.choice(design.batch.source, runs // 2)]]
            return self._returns(np.array(policies), begins, min(horizon, _LONGEST))

        strategy = CMA(
            np.zeros((n_actions - 1) * count), _FIRST_STEP, seed=int(rng.integers(2**31)), population_size=_POPULATION
        )
        for _ in range(_GENERATIONS):
            asked = [strategy.ask() for _ in range(_POPULATION)]
            strategy.tell(list(zip(asked, -returns([changed(point) for point in asked], _RUNS), strict=True)))
        both = [weights, changed(strategy.mean)]
        return both[returns(both, _RUNS * _POPULATION // 2).argmax()]

    def _returns(self, policies: Floats, begins: Floats, horizon: int) -> Floats:
        """Each policy's mean. In place of ending, a run loses weight."""
        design, batch = self._design, self._design.batch
        (low, high), limits = np.quantile(batch.points, [0, 1], axis=0), (batch.reward.min(), batch.reward.max())
        by_action = np.concatenate([self._steps, self._rewards, self._endings[:, :, None]], axis=2)
        effects = design.rotation @ np.hstack(list(by_action))
        policies = design.rotation @ policies.mT
        states = np.tile(begins, (len(policies), 1))
        runs, weight, total = np.arange(len(states)), np.ones(len(states)), np.zeros(len(states))
        for _ in range(horizon):
            features = feature_rows(design.features, [], states)
            action = (features.reshape(len(policies), len(begins), -1) @ policies).argmax(axis=2).ravel()
            effect = (features @ effects).reshape(len(states), len(by_action), -1)[runs, action]
            total += weight * effect[:, -2].clip(*limits)
            weight *= self._discount * expit(-effect[:, -1])
            states = (states + effect[:, :-2]).clip(low, high)
        returns: Floats = total.reshape(len(policies), -1).mean(axis=1)
        return returns

    def _fit_endings(self) -> Floats:
        """Weights on X, by action, for the log-odds of termination. The actions differ only by a constant."""
        batch, X = self._design.batch, self._design.X
        n_actions = batch.feasible.shape[1]
        kept = min(_SURVIVORS / len(batch.alive), 1)
        rows = np.flatnonzero(~batch.alive | (self._rng.random(len(batch.alive)) < kept))
        terms, ended = np.c_[X[batch.source[rows], 1:], np.eye(n_actions)[batch.action[rows]]], ~batch.alive[rows]
        ridge = np.diag(np.r_[np.full(X.shape[1] - 1, _RIDGE), np.full(n_actions, _RIDGE**3)])
        odds = np.zeros(terms.shape[1])
        for _ in range(_NEWTON_STEPS):
            chance = expit(terms @ odds)
            curvature = (terms.T * (chance * (1 - chance))) @ terms + ridge
            odds += np.linalg.solve(curvature, (ended - chance) @ terms - ridge @ odds)
        constants = (odds[-n_actions:] + np.log(kept)) / X[0, 0]
        return np.column_stack([constants, np.tile(odds[:-n_actions], (n_actions, 1))])
