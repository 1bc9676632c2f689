"""The log-likelihood of observed choices, and its exact derivatives. Everything is in the solvers' sign.

With rewards r + Fθ, temperature τ, the logit policy π and its chain P_π,

    log π = (Q - V)/τ,    dQ = F + αP·dV,    (I - αP_π)·dV = Σ π·F.

A pair's *score* is the gradient of its log π, which is (dQ - dV)/τ and takes a solve for each parameter. Their sum over
the data takes just one. With n the count of each pair, N that of its state, and u = n - Nπ,

    (I - αP_π)ᵀλ = αPᵀu,    gradient = Fᵀ(u + λπ)/τ,    Hessian = Σ (λ - N)·π·score·scoreᵀ.
"""

from typing import NamedTuple

import numpy as np

from mdpkit.bellman.rules.logit import Logit
from mdpkit.estimation.fixed_point import fixed_point
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Floats


class Scores(NamedTuple):
    matrix: Floats
    """A row for each pair."""
    magnitude: Floats
    """By parameter, of the terms that cancel in them. Their rounding is in proportion to it."""


class Expansion(NamedTuple):
    """The likelihood around θ."""

    theta: Floats
    value: float
    gradient: Floats
    policy: Floats
    log_policy: Floats
    scores: Scores
    curvature: Floats
    """The weight of each pair's score in minus the Hessian."""

    def gram(self, weights: Floats, basis: Floats) -> Floats:
        """Σ weight·score·scoreᵀ in a basis, which is applied first so that nearly equal features keep their digits."""
        scores = self.scores.matrix @ basis
        gram: Floats = (scores.T * weights) @ scores
        return gram


class Likelihood:
    """Of the mean observation. `features` has a row for each pair, and `counts` an entry."""

    def __init__(self, mdp: MDP, features: Floats, counts: Floats, rule: Logit, threads: int | None = None) -> None:
        self.mdp, self.features, self.temperature = mdp, features, rule.temperature
        self.inner = fixed_point(mdp, rule, threads)
        self.state = mdp.state_codes()
        """By pair, as are the shares."""
        self.shares = counts / counts.sum()
        self.state_shares = np.bincount(self.state, self.shares)[self.state]
        self.rarest = float(self.shares[self.shares > 0].min())
        self.P = mdp.rows.to_scipy(mdp.n_states)
        self._P_transposed = self.P.T
        # The last solutions of the linear systems, from which the next solves start.
        self._adjoint, self._dV = np.zeros(mdp.n_states), np.zeros((features.shape[1], mdp.n_states))
        self._solved_for: bytes | None = None

    def at(self, theta: Floats) -> tuple[float, Floats]:
        """Its value and its gradient."""
        if theta.tobytes() != self._solved_for:
            self._solve(theta)
        return float(self.shares @ self._log_policy), self._gradient

    def expansion(self, theta: Floats) -> Expansion:
        value, gradient = self.at(theta)
        policy = self.inner.policy.copy()
        curvature = (self.state_shares - self._adjoint[self.state]) * policy
        scores = self._scores(policy, self.features, self._dV)
        return Expansion(theta, value, gradient, policy, self._log_policy, scores, curvature)

    def scores_under(self, policy: Floats, reward: Floats) -> tuple[Scores, Floats]:
        """As if future choices followed this policy: the scores of the features, and those of one more reward."""
        self.inner.follow(policy)
        self._solved_for = None
        extra = self._scores(policy, reward[:, None], np.zeros((1, self.mdp.n_states)))
        return self._scores(policy, self.features, self._dV), extra.matrix[:, 0]

    def _solve(self, theta: Floats) -> None:
        inner, discount = self.inner, self.mdp.discount
        reward = self.mdp.reward + self.features @ theta
        inner.solve(reward)
        self._log_policy = (reward + discount * (self.P @ inner.source) - inner.value[self.state]) / self.temperature
        surprise = self.shares - self.state_shares * inner.policy
        self._adjoint = inner.linear(discount * (self._P_transposed @ surprise), self._adjoint, transposed=True)
        self._gradient = (surprise + self._adjoint[self.state] * inner.policy) @ self.features / self.temperature
        self._solved_for = theta.tobytes()

    def _scores(self, policy: Floats, features: Floats, guesses: Floats) -> Scores:
        """`guesses` has a row for each feature, which its dV overwrites."""
        for feature, own in zip(features.T, guesses, strict=True):
            own[:] = self.inner.linear(np.bincount(self.state, policy * feature, len(own)), own)
        dV = np.ascontiguousarray(guesses.T)
        here = dV.take(self.state, axis=0)
        return Scores(
            (features + self.mdp.discount * (self.P @ dV) - here) / self.temperature,
            self.state_shares @ (np.abs(features) + np.abs(here)) / self.temperature,
        )
