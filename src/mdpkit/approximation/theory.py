"""The paper's bound on a fit's error, beside the true error, for models small enough to solve."""

import math
from typing import Any, NamedTuple

import numpy as np

from mdpkit.approximation.architecture import distinct_states
from mdpkit.approximation.fit import Fit, StoredFit
from mdpkit.approximation.generation import Generation, Optimum
from mdpkit.errors import ModelError
from mdpkit.exact.evaluate import evaluate
from mdpkit.exact.solve import solve
from mdpkit.model.rows import as_floats, dense
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Floats

_MOST_ENTRIES = 5_000_000  # states times features
_MOST_STATES = 50_000


class ErrorAnalysis(NamedTuple):
    error: float
    """‖V* - Φr‖, weighted by the relevance c."""
    bound: float
    """2c'ψ/(1 - β) · (3ε + gap); infinite where the constraints or ψ allow no bound."""
    epsilon: float
    """The least error that any weights could have, in the ψ-weighted maximum norm."""
    beta: float
    """α · the most that ψ is expected to grow in one step."""
    gap: float
    """‖J_ALP - J_LRA‖, in the same norm as ε: what dropping constraints can cost. At most 4ε for a conic cover."""
    policy_loss: float
    """V* minus the greedy policy's value, weighted by the relevance."""


def error_analysis(fit: Fit, psi: Any = None) -> ErrorAnalysis:
    """The theorem of Lakshminarayanan, Bhatnagar and Szepesvári for a fit of a stored model.

    `psi` is a positive weight for each state, in the span of the features; by default 1. The bound is for constraints
    that keep each chosen state's actions apart, without slack.
    """
    if not isinstance(fit, StoredFit):
        raise ModelError("error_analysis needs a fit of a stored model. Fit mk.tabulate(model).")
    mdp, architecture = fit.mdp, fit.architecture
    if mdp.n_states > _MOST_STATES or mdp.n_states * len(fit.coefficients) > _MOST_ENTRIES:
        raise ModelError(
            f"error_analysis solves two programs for each state, so it takes up to {_MOST_STATES:,} states and "
            f"{_MOST_ENTRIES:,} entries of the feature matrix. Use a smaller model."
        )
    features, acting, _ = architecture.features(mdp.state_labels)
    features, acting = dense(features), acting > 0
    psi = np.ones(mdp.n_states) if psi is None else as_floats(psi, "psi")
    if psi.shape != (mdp.n_states,) or not (psi > 0).all() or not _in_span(features[acting], psi[acting]):
        raise ModelError(
            "psi must be positive in each state and a combination of the features. Add a constant feature."
        )

    optimal, c = solve(mdp).value, np.bincount(architecture.positions(fit.relevant), fit.relevance, mdp.n_states)
    reward, Phi, weight = signed(optimal, mdp.sense)[acting], features[acting], psi[acting]
    beta = mdp.discount * float(((mdp.P @ (psi * acting)) / psi[mdp.state_codes()]).max())
    chebyshev = np.block([[Phi, weight[:, None]], [-Phi, weight[:, None]]])
    epsilon = float(_minima(chebyshev, np.r_[reward, -reward], np.eye(Phi.shape[1] + 1)[-1:])[0])

    chosen = np.zeros(mdp.n_states, bool)
    chosen[architecture.positions(fit.constraint_states)] = True
    if fit.added_states:
        chosen[architecture.positions(distinct_states(mdp, fit.added_states, "states")[0])] = True
    gap = 0.0 if fit.is_bound else math.inf
    if fit.W is None and not (fit.is_bound or fit.slack):
        distinct, which = np.unique(Phi, axis=0, return_inverse=True)
        full, relaxed = (_minima(Phi[rows], reward[rows], distinct) for rows in (slice(None), chosen[acting]))
        gap = float((np.abs(full - relaxed)[which.ravel()] / weight).max())
    bound = 2 * float(c @ psi) / (1 - beta) * (3 * max(epsilon, 0) + gap) if beta < 1 else math.inf
    loss = float(c @ np.abs(optimal - evaluate(mdp, fit).value))
    return ErrorAnalysis(float(c @ np.abs(optimal - fit.value)), bound, max(epsilon, 0.0), beta, gap, loss)


def _in_span(features: Floats, vector: Floats) -> bool:
    scaled = features / np.where(features.any(axis=0), np.abs(features).max(axis=0), 1)
    return bool(np.allclose(scaled @ np.linalg.lstsq(scaled, vector)[0], vector, rtol=1e-7, atol=0))


def _minima(A: Floats, b: Floats, objectives: Floats) -> Floats:
    """min g'r subject to Ar ≥ b, for each g."""
    generation = Generation(A, b, np.abs(objectives).max(axis=0))
    outcomes = ((g, generation.minimise(g)) for g in objectives)
    return np.array([g @ outcome.weights if isinstance(outcome, Optimum) else -math.inf for g, outcome in outcomes])
