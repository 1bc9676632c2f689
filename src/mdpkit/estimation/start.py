"""Where the search for the maximum begins, and the basis in which it moves."""

import contextlib

import numpy as np

from mdpkit.estimation.errors import EstimationError
from mdpkit.estimation.identification import whitening
from mdpkit.estimation.likelihood import Likelihood
from mdpkit.runtime.jit import Floats

# Only speed rests on these, and the choice among several local maxima.
_PRIOR = 4  # decisions that each state borrows from all the others
_LEAST_SHARE = 1e-6  # of an action in a state; it keeps the regression well conditioned


def starting_point(likelihood: Likelihood, initial: Floats | None, names: list[str]) -> tuple[Floats, Floats]:
    """θ and the basis. Without an `initial` θ, it is the two-step estimate, unless 0 is likelier."""
    if initial is None:
        initial = np.zeros(len(names))
        at_zero, _ = likelihood.at(initial)
        with contextlib.suppress(EstimationError):  # the exact scores below have the last word
            theta, basis = two_step_estimate(likelihood, names)
            if likelihood.at(theta)[0] > at_zero:
                return theta, basis
    with contextlib.suppress(EstimationError):
        return initial, whitening(likelihood, likelihood.expansion(initial).scores, names)

    # At a start such as 0, symmetry may hide an effect that any other point shows.
    largest = np.abs(likelihood.features).max(axis=0)
    nudge = np.random.default_rng(0).uniform(0.1, 0.2, len(names)) * likelihood.temperature
    theta = initial + nudge / np.where(largest > 0, largest, 1.0)
    return theta, whitening(likelihood, likelihood.expansion(theta).scores, names)


def two_step_estimate(likelihood: Likelihood, names: list[str]) -> tuple[Floats, Floats]:
    """Hotz and Miller's idea: if future choices follow the observed shares, the log-odds are linear in θ.

    So one weighted regression fits them to the observed log-odds. In the basis, its information is the identity.
    """
    mdp, policy = likelihood.mdp, _smoothed_shares(likelihood)
    known = mdp.reward + mdp.discount * (likelihood.P @ mdp.terminal_reward) - likelihood.temperature * np.log(policy)
    scores, misfit_at_zero = likelihood.scores_under(policy, known)
    basis = whitening(likelihood, scores, names)
    weights = np.sqrt(likelihood.state_shares * policy)
    left, singular, right = np.linalg.svd(weights[:, None] * (scores.matrix @ basis), full_matrices=False)
    basis = basis @ right.T / singular
    return basis @ (-(weights * misfit_at_zero) @ left), basis


def _smoothed_shares(likelihood: Likelihood) -> Floats:
    """Each pair's share of its state's decisions, drawn towards its action's share in all states."""
    shares, state, action = likelihood.shares, likelihood.state, likelihood.mdp.action_code

    def within_states(weights: Floats) -> Floats:
        return weights / np.bincount(state, weights)[state]

    pooled = within_states(np.bincount(action, shares)[action] + likelihood.rarest)
    return within_states(np.maximum(within_states(shares + _PRIOR * likelihood.rarest * pooled), _LEAST_SHARE))
