"""Whether the data can tell the parameters apart, and if not, which ones and why."""

import numpy as np

from mdpkit.estimation.errors import EstimationError
from mdpkit.estimation.likelihood import Expansion, Likelihood, Scores
from mdpkit.model.labels import listing
from mdpkit.runtime.jit import Floats

# Which models are refused rests on the first two.
_NOISE = 1e-10  # the share of its magnitude below which a change in the log-odds is rounding
_DISTANT = 1e-4  # the share of a feature's largest value that counts towards its magnitude, observed or not
_INVOLVED = 1e-3  # the share of a direction that gets a parameter named in a message


def whitening(likelihood: Likelihood, scores: Scores, names: list[str]) -> Floats:
    """A basis in which a unit step in any direction moves the log-odds in the observed states by about 1.

    Where some direction moves none of them, it raises.
    """
    seen = likelihood.state_shares > 0
    largest = np.abs(likelihood.features).max(axis=0) / likelihood.temperature
    scale = np.where(largest > 0, scores.magnitude + _DISTANT * largest, 1.0)
    weighted = scores.matrix[seen] * np.sqrt(likelihood.state_shares[seen, None]) / scale
    weighted = np.pad(weighted, ((0, len(names)), (0, 0))) if len(weighted) < len(names) else weighted
    _, singular, directions = np.linalg.svd(weighted, full_matrices=False)
    if singular[-1] > _NOISE:
        basis: Floats = directions.T / singular / scale[:, None]
        return basis

    involved = _involved(directions[singular <= _NOISE].T, names)
    if len(involved) == np.count_nonzero(singular <= _NOISE):
        cause = (
            "no choice in the observed states depends on it. Only differences between actions matter, so a feature "
            "that is the same everywhere has no effect, and nor has one of states that the data never approach. "
            "Leave it out, or add data."
        )
    else:
        cause = (
            "a change in one is made up for by the others, and leaves every choice in the observed states as it is. "
            "Only differences between actions matter, so one action can do without a constant. Leave out one of these "
            "features, or add data from more states."
        )
    raise EstimationError(f"The data cannot identify {listing(involved)}: {cause}", involved)


def separation(likelihood: Likelihood, point: Expansion, directions: Floats, names: list[str]) -> EstimationError:
    """For a likelihood that rises for ever in the directions in these columns."""
    mdp, seen = likelihood.mdp, likelihood.state_shares > 0
    sizes = np.sqrt(likelihood.state_shares @ point.scores.matrix**2)
    involved = _involved(directions * sizes[:, None], names)
    unchosen = np.flatnonzero(seen & (likelihood.shares == 0))
    cause = ""
    if len(unchosen):
        pair = unchosen[np.argmin(point.policy[unchosen])]
        action, state = mdp.action_code[pair], mdp.state_labels[mdp.state_codes()[pair]]
        where = f" in states such as {state!r}" if likelihood.shares[mdp.action_code == action].any() else ""
        cause = f" The action {mdp.action_labels[action]!r} is never chosen{where}."
    return EstimationError(
        f"The data cannot identify {listing(involved)}: the likelihood has no maximum, and keeps rising towards "
        f"infinite values (perfect separation).{cause} Add data with other choices, or leave out such a feature and "
        "put a value for it in the model's payoffs.",
        involved,
    )


def _involved(directions: Floats, names: list[str]) -> list[str]:
    shares = np.abs(directions) / np.abs(directions).max(axis=0)
    return [name for name, own in zip(names, shares, strict=True) if own.max() > _INVOLVED]
