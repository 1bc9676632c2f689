"""The outer problem: SciPy's optimiser climbs the likelihood, and Newton steps check where it stopped.

An optimiser's own verdict proves little: it reports failure at a maximum that rounding hides from its line search, and
success on a slope that only flattens out. Newton steps shrink quickly near a maximum, and nowhere else.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from mdpkit.estimation.errors import EstimationError
from mdpkit.estimation.identification import separation, whitening
from mdpkit.estimation.likelihood import Expansion, Likelihood
from mdpkit.runtime.jit import Floats

OPTIMIZERS: dict[str, dict[str, float]] = {
    "L-BFGS-B": {"gtol": 1e-8, "ftol": 1e-13},
    "BFGS": {"gtol": 1e-7},
    "trust-exact": {"gtol": 1e-7},
}
"""With their tolerances, on which only speed rests."""

# Which estimates are accepted rests on these. A *move* is the largest change that a step makes in any log-probability.
_SETTLED = 1e-8  # a move that shows the maximum to be reached
_NEARLY_SETTLED = 1e-4  # two such moves in a row show it too, since what is left after the first is rounding
_RUNNING = 0.01  # a move that shows the parameters still to be on their way
_FLAT = 1e-9  # a gain in the mean log-likelihood that is no progress
_CERTAIN = 1e-13  # the information in a direction in which every choice is certain
_LONGEST = 3  # the move to which a Newton step is cut
_NEWTON_STEPS = 6
_SEARCHES = 3


class Maximum(NamedTuple):
    point: Expansion
    basis: Floats
    """One in which the information is well conditioned."""
    iterations: int


def maximise(likelihood: Likelihood, start: Floats, names: list[str], optimizer: str, max_iter: int) -> Maximum:
    """A strict local maximum, or an `EstimationError`."""
    theta, basis = _identified_start(likelihood, start, names)
    iterations = 0
    for _ in range(_SEARCHES):
        found = _search(likelihood, theta, basis, optimizer, max_iter - iterations)
        iterations += found.nit
        if iterations >= max_iter and not found.success:
            raise EstimationError(
                f"The optimiser, {optimizer}, did not converge in {max_iter:,} iterations, so there are no estimates. "
                "Raise max_iter=, or give a start nearer to the answer in initial=."
            )
        point, basis, onward = _settle(likelihood, theta + basis @ found.x, names)
        if onward is None:
            return Maximum(point, basis, iterations)
        theta = onward
    raise EstimationError(
        f"The optimiser, {optimizer}, stopped at a point that is not a maximum of the likelihood, so there are no "
        f"estimates. It said: {found.message.rstrip('. ')}. Give another start in initial=, or another optimizer=."
    )


def _identified_start(likelihood: Likelihood, start: Floats, names: list[str]) -> tuple[Floats, Floats]:
    """θ and its whitening. At a start such as 0, symmetry may hide an effect that any other point shows."""
    try:
        return start, whitening(likelihood, likelihood.expansion(start), names)
    except EstimationError:
        largest = np.abs(likelihood.features).max(axis=0)
        nudge = np.random.default_rng(0).uniform(0.1, 0.2, len(start)) * likelihood.temperature
        start = start + nudge / np.where(largest > 0, largest, 1.0)
    return start, whitening(likelihood, likelihood.expansion(start), names)


def _search(likelihood: Likelihood, theta: Floats, basis: Floats, optimizer: str, max_iter: int) -> Any:
    """In the basis, so that the units of the features do not matter."""

    def loss(z: Floats) -> tuple[float, Floats]:
        value, gradient = likelihood.at(theta + basis @ z)
        return -value, -gradient @ basis

    def hessian(z: Floats) -> Floats:
        point = likelihood.expansion(theta + basis @ z)
        return point.gram(point.curvature, basis)

    settings: dict[str, Any] = {"jac": True, "options": OPTIMIZERS[optimizer] | {"maxiter": max_iter}}
    settings |= {"hess": hessian} if optimizer == "trust-exact" else {}
    return optimize.minimize(loss, np.zeros(len(theta)), method=optimizer, **settings)  # type: ignore[call-overload]


def _settle(likelihood: Likelihood, theta: Floats, names: list[str]) -> tuple[Expansion, Floats, Floats | None]:
    """Take Newton steps. Returns the last point, its whitening, and where to search on; None at a maximum."""
    moves = [np.inf]
    for _ in range(_NEWTON_STEPS):
        point = likelihood.expansion(theta)
        basis = whitening(likelihood, point, names)
        curvature, axes = np.linalg.eigh(point.gram(point.curvature, basis))
        axes = basis @ axes
        slope = point.gradient @ axes
        lengths = slope / np.maximum(np.abs(curvature), _CERTAIN)
        flat = slope @ lengths < _FLAT
        if flat and (certain := np.abs(curvature) <= _CERTAIN).any():
            raise separation(likelihood, point, axes[:, certain], names)

        step = axes @ lengths
        moves.append(float(np.abs(point.scores @ step).max()))
        if moves[-1] < _SETTLED or max(moves[-2:]) < _NEARLY_SETTLED:
            return point, basis, None if curvature[0] > 0 else theta + axes[:, 0]  # from a saddle, uphill
        if not flat and moves[-1] > _LONGEST:  # too far from a maximum for Newton's method
            return point, basis, theta
        theta = theta + step / max(1, moves[-1] / _LONGEST)
    if flat and moves[-1] > _RUNNING:
        raise separation(likelihood, point, step[:, None], names)
    return point, basis, theta
