"""Optimal stopping by a deadline: least squares, backwards from it (Longstaff and Schwartz, 2001)."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.linalg.lapack import dposv

from mdpkit.runtime.jit import Floats

_DEPENDENT = 1e-13  # a relative eigenvalue that counts as 0; accuracy rests on it
_DISTINCT = 1e-8  # of each feature is unexplained by the earlier ones, if Cholesky is to be trusted; likewise
_MOST_IDLE = 2000  # paths in the fit where stopping is out of the question; only `continuation` there rests on it
_DATES_COPIED, _STATES_AT_ONCE = 8, 2**16  # at least, and in one call of the user's function; only speed rests on these

ByState = Callable[[Floats], Floats]
"""From a row for each state."""


def fit_backwards(
    paths: Floats, stop: ByState, running: ByState | None, features: ByState, discount: float
) -> tuple[Floats, Floats]:
    """For each time before the last: a floor, and weights for the worth of going on at or below it, and above it.

    The floor is the least that any path can get by going on to the end. Stopping for no more than that is never
    worthwhile, so such states are kept out of the fit that decides.
    """
    cash = stop(paths[:, -1]).copy()
    floors, weights = [], []
    floor = cash.min()
    for states, worth in _dates_backwards(paths[:, :-1], stop):
        cash *= discount
        floor *= discount
        if running:
            earned = running(states)
            cash += earned
            floor += earned.min()
        tempting = worth > floor
        chosen, idle = tempting.nonzero()[0], (~tempting[: 10 * _MOST_IDLE]).nonzero()[0][:_MOST_IDLE]
        X, offer, going_on = features(states[chosen]), worth[chosen], cash[chosen]
        above, below = _least_squares(X, going_on), _least_squares(features(states[idle]), cash[idle])
        weights.append([below if len(idle) else above, above if len(chosen) else below])
        floors.append(floor)
        cash[chosen] = np.where(offer >= X @ above, offer, going_on)
    return np.array(floors[::-1]), np.array(weights[::-1])


def _dates_backwards(paths: Floats, stop: ByState) -> Iterator[tuple[Floats, Floats]]:
    """Each date's states, and the reward for stopping in them."""
    together = _STATES_AT_ONCE // len(paths)
    copied = max(together, _DATES_COPIED)
    for end in range(paths.shape[1], 0, -copied):
        dates = np.ascontiguousarray(paths[:, max(end - copied, 0) : end].swapaxes(0, 1)[::-1])
        if together > 1:
            yield from zip(dates, stop(np.concatenate(dates)).reshape(len(dates), -1), strict=True)
        else:
            yield from ((states, stop(states)) for states in dates)


def _least_squares(X: Floats, y: Floats) -> Floats:
    gram, sums = X.T @ X, y @ X
    factor, weights, singular = dposv(gram, sums)
    if not singular and (factor.diagonal() ** 2 > _DISTINCT * gram.diagonal()).all():
        return np.asarray(weights)
    scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    return np.asarray(np.linalg.lstsq(gram / scale / scale[:, None], sums / scale, _DEPENDENT)[0] / scale)
