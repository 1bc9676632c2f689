"""The paper's bound on a fit's error, beside the true error, for models small enough to solve."""

import math
from typing import NamedTuple

import numpy as np

from mdpkit.approximation.fit import Fit, StoredFit
from mdpkit.approximation.generation import Generation, Optimum
from mdpkit.errors import ModelError
from mdpkit.exact.evaluate import evaluate
from mdpkit.exact.solve import solve
from mdpkit.features.whitening import column_sizes
from mdpkit.model.matching import ByState, by_state
from mdpkit.model.rows import dense
from mdpkit.model.terms import signed
from mdpkit.results.sampling import at_face_value
from mdpkit.runtime.jit import Floats

_MOST_ENTRIES = 5_000_000  # states times features; only speed rests on these two limits
_MOST_STATES = 50_000


class ErrorAnalysis(NamedTuple):
    """A fit's true error, and the terms of the bound on it. V* is the optimal value, and Φr the fitted one."""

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


def error_analysis(fit: Fit, psi: ByState | None = None) -> ErrorAnalysis:
    """A fit's true error, beside the bound of Lakshminarayanan, Bhatnagar and Szepesvári. It solves the model exactly.

    The bound is infinite unless the constraints keep each chosen state's actions apart, without slack.

    Args:
        fit: The fit of a stored model with at most 50,000 states.
        psi: ψ, a positive weight for each state that is a combination of the features: an array, a pandas Series, a
            dict or a function of the state. By default it is 1.

    Example:
        >>> analysis = mk.error_analysis(mk.lralp(mk.gallery.queue(size=20), mk.features.polynomial(2)))
        >>> analysis.error <= analysis.bound
        True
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
    psi = by_state(1.0 if psi is None else psi, mdp.state_labels, "psi")
    if not (psi > 0).all() or not _in_span(features[acting], psi[acting]):
        raise ModelError(
            "psi must be positive in each state and a combination of the features. Add a constant feature."
        )

    optimal = solve(at_face_value(mdp)).value
    c = np.bincount(architecture.positions(fit.relevant), fit.relevance, mdp.n_states)
    reward, Phi, weight = signed(optimal, mdp.sense)[acting], features[acting], psi[acting]
    beta = mdp.discount * float(((mdp.P @ (psi * acting)) / psi[mdp.state_codes()]).max())
    chebyshev = np.block([[Phi, weight[:, None]], [-Phi, weight[:, None]]])
    epsilon = float(_minima(chebyshev, np.r_[reward, -reward], np.eye(Phi.shape[1] + 1)[-1:])[0])

    chosen = np.zeros(mdp.n_states, bool)
    chosen[architecture.positions(fit.constraint_states)] = True
    chosen[list(map(mdp.state_labels.position, fit.added_states))] = True
    gap = 0.0 if fit.is_bound else math.inf
    if fit.W is None and not (fit.is_bound or fit.slack):
        distinct, which = np.unique(Phi, axis=0, return_inverse=True)
        full, relaxed = (_minima(Phi[rows], reward[rows], distinct) for rows in (slice(None), chosen[acting]))
        gap = float((np.abs(full - relaxed)[which.ravel()] / weight).max())
    bound = 2 * float(c @ psi) / (1 - beta) * (3 * max(epsilon, 0) + gap) if beta < 1 else math.inf
    loss = float(c @ np.abs(optimal - evaluate(mdp, fit).value))
    return ErrorAnalysis(float(c @ np.abs(optimal - fit.value)), bound, max(epsilon, 0.0), beta, gap, loss)


def _in_span(features: Floats, vector: Floats) -> bool:
    scaled = features / column_sizes(features)
    return bool(np.allclose(scaled @ np.linalg.lstsq(scaled, vector)[0], vector, rtol=1e-7, atol=0))


def _minima(A: Floats, b: Floats, objectives: Floats) -> Floats:
    """min g'r subject to Ar ≥ b, for each g."""
    generation = Generation(A, b, np.abs(objectives).max(axis=0))
    outcomes = ((g, generation.minimise(g)) for g in objectives)
    return np.array([g @ outcome.weights if isinstance(outcome, Optimum) else -math.inf for g, outcome in outcomes])
