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
from mdpkit.estimation.start import starting_point
from mdpkit.runtime.jit import Floats

OPTIMIZERS: dict[str, dict[str, float]] = {
    "L-BFGS-B": {"gtol": 1e-7, "ftol": 1e-11},
    "BFGS": {"gtol": 1e-7},
    "trust-exact": {"gtol": 1e-7},
}
"""With their tolerances, on which only speed rests."""

# Which estimates are accepted rests on these. A *move* is the largest relative change that a step makes in any
# log-probability, and a step is *flat* if it promises no gain.
_SETTLED = 1e-9  # a move that shows the maximum to be reached
_NEARLY_SETTLED = 1e-5  # two such moves in a row show it too, since what is left after the first is rounding
_RUNNING, _RUNAWAY = 0.005, 5  # so many flat steps in a row, each with such a move, show that there is no maximum
_FLAT, _FLATTEST = 1e-9, 1e-14  # the most and the least that "no gain" means, in the mean log-likelihood
_SHARE_OF_RAREST = 1e-3  # and between those, its share of the weight of the rarest choice
_CERTAIN, _CERTAIN_SHARE = 1e-17, 1e-13  # a curvature that is rounding: in itself, or as a share of the largest
_NEWTON_STEPS, _HALVINGS = 50, 40


class Maximum(NamedTuple):
    point: Expansion
    basis: Floats
    """One in which the information is well conditioned."""
    iterations: int


def maximise(
    likelihood: Likelihood, initial: Floats | None, names: list[str], optimizer: str, max_iter: int
) -> Maximum:
    """A strict local maximum, or an `EstimationError`."""
    theta, basis = starting_point(likelihood, initial, names)
    found = _search(likelihood, theta, basis, optimizer, max_iter)
    if found.nit >= max_iter and not found.success:
        raise EstimationError(
            f"The optimiser, {optimizer}, did not converge in {max_iter:,} iterations, so there are no estimates. "
            "Raise max_iter=, or give a start nearer to the answer in initial=."
        )
    settled = _settle(likelihood, theta + basis @ found.x, names)
    if settled is None:
        raise EstimationError(
            f"The optimiser, {optimizer}, found no maximum of the likelihood, so there are no estimates. Give another "
            "start in initial=, choose another optimizer=, or use fewer features."
        )
    return Maximum(*settled, found.nit)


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


def _settle(likelihood: Likelihood, theta: Floats, names: list[str]) -> tuple[Expansion, Floats] | None:
    """Take Newton steps. Returns the maximum and its whitening, if they reach one."""
    no_gain = np.clip(_SHARE_OF_RAREST * likelihood.rarest, _FLATTEST, _FLAT)
    last_move = np.inf
    running = 0
    for _ in range(_NEWTON_STEPS):
        point = likelihood.expansion(theta)
        basis = whitening(likelihood, point.scores, names)
        curvature, axes = np.linalg.eigh(point.gram(point.curvature, basis))
        axes = basis @ axes
        least = max(_CERTAIN, _CERTAIN_SHARE * np.abs(curvature).max())
        step = axes @ (point.gradient @ axes / np.maximum(np.abs(curvature), least))  # uphill, whatever the curvature
        move = np.abs(point.scores.matrix @ step / (1 - point.log_policy)).max()
        flat = point.gradient @ step < no_gain

        running = running + 1 if flat and move > _RUNNING else 0
        if flat and (certain := np.abs(curvature) <= least).any():
            raise separation(likelihood, point, axes[:, certain], names)
        if running == _RUNAWAY:
            raise separation(likelihood, point, step[:, None], names)
        if move < _SETTLED or max(move, last_move) < _NEARLY_SETTLED:
            if curvature[0] > 0:
                return point, basis
            step = axes[:, 0]  # away from a saddle
        elif flat and move < _NEARLY_SETTLED:
            theta, last_move = theta + step, move
            continue

        lengths = 0.5 ** np.arange(_HALVINGS)
        length = next((own for own in lengths if likelihood.at(theta + own * step)[0] > point.value - _FLAT), None)
        if length is None:
            return None
        theta, last_move = theta + length * step, move
    return None
