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


class Expansion(NamedTuple):
    """The likelihood around θ."""

    theta: Floats
    value: float
    gradient: Floats
    policy: Floats
    log_policy: Floats
    scores: Floats
    """A row for each pair."""
    curvature: Floats
    """The weight of each pair's score in minus the Hessian."""
    magnitude: Floats
    """By parameter, of the terms that cancel in the scores. Their rounding is in proportion to it."""

    def gram(self, weights: Floats, basis: Floats) -> Floats:
        """Σ weight·score·scoreᵀ in a basis, which is applied first so that nearly equal features keep their digits."""
        scores = self.scores @ basis
        gram: Floats = (scores.T * weights) @ scores
        return gram


class Likelihood:
    """Of the mean observation. `features` has a row for each pair, and `counts` an entry."""

    def __init__(self, mdp: MDP, features: Floats, counts: Floats, rule: Logit, threads: int | None = None) -> None:
        self.mdp, self.features, self.temperature = mdp, features, rule.temperature
        self.inner = fixed_point(mdp, rule, threads)
        self._state = mdp.state_codes()
        self.shares = counts / counts.sum()
        self.state_shares = np.bincount(self._state, self.shares)[self._state]
        """By pair."""
        self._P = mdp.rows.to_scipy(mdp.n_states)
        self._P_transposed = self._P.T
        # The last solutions of the linear systems, from which the next solves start.
        self._adjoint, self._dV = np.zeros(mdp.n_states), np.zeros((features.shape[1], mdp.n_states))

    def at(self, theta: Floats) -> tuple[float, Floats]:
        """Its value and its gradient."""
        inner, discount = self.inner, self.mdp.discount
        reward = self.mdp.reward + self.features @ theta
        inner.solve(reward)
        self._advantage = reward + discount * (self._P @ inner.source) - inner.value[self._state]
        surprise = self.shares - self.state_shares * inner.policy
        self._adjoint = inner.linear(discount * (self._P_transposed @ surprise), self._adjoint, transposed=True)
        gradient = (surprise + self._adjoint[self._state] * inner.policy) @ self.features
        return float(self.shares @ self._advantage) / self.temperature, gradient / self.temperature

    def expansion(self, theta: Floats) -> Expansion:
        value, gradient = self.at(theta)
        state, policy, temperature = self._state, self.inner.policy.copy(), self.temperature
        for feature, own in zip(self.features.T, self._dV, strict=True):
            own[:] = self.inner.linear(np.bincount(state, policy * feature, len(own)), own)
        dV = np.ascontiguousarray(self._dV.T)
        scores = (self.features + self.mdp.discount * (self._P @ dV) - dV[state]) / temperature
        magnitude = self.state_shares @ (np.abs(self.features) + np.abs(dV)[state]) / temperature
        curvature = (self.state_shares - self._adjoint[state]) * policy
        return Expansion(theta, value, gradient, policy, self._advantage / temperature, scores, curvature, magnitude)
