"""Optimal stopping by a deadline: least squares, backwards from it (Longstaff and Schwartz, 2001)."""

from collections.abc import Callable

import numpy as np

from mdpkit.runtime.jit import Floats

_DEPENDENT = 1e-13  # a relative eigenvalue that counts as 0; accuracy rests on it
_MOST_IDLE = 2000  # paths in the fit where stopping is out of the question; only `continuation` there rests on it
_DATES_COPIED = 8  # at a time; only speed rests on it

ByState = Callable[[Floats], Floats]
"""From a row for each state."""


def fit_backwards(
    paths: Floats, stop: ByState, running: ByState | None, features: ByState, discount: float
) -> tuple[Floats, Floats]:
    """For each time before the last: a floor, and weights for the worth of going on at or below it, and above it.

    The floor is the least that any path can get by going on to the end. Stopping for no more than that is never
    worthwhile, so such states are kept out of the fit that decides.
    """
    last = paths.shape[1] - 1
    cash = stop(paths[:, last]).copy()
    floors, weights = np.zeros(last), []
    floor = cash.min()
    for time in reversed(range(last)):
        if time % _DATES_COPIED == _DATES_COPIED - 1 or time == last - 1:
            dates = np.ascontiguousarray(paths[:, time - time % _DATES_COPIED : time + 1].swapaxes(0, 1))
        states = dates[time % _DATES_COPIED]
        cash *= discount
        floor *= discount
        if running:
            earned = running(states)
            cash += earned
            floor += earned.min()
        worth = stop(states)
        tempting = worth > floor
        chosen, idle = np.flatnonzero(tempting), np.flatnonzero(~tempting[: 10 * _MOST_IDLE])[:_MOST_IDLE]
        X, offer, going_on = features(states[chosen]), worth[chosen], cash[chosen]
        above, below = _least_squares(X, going_on), _least_squares(features(states[idle]), cash[idle])
        weights.append([below if len(idle) else above, above if len(chosen) else below])
        floors[time] = floor
        cash[chosen] = np.where(offer >= X @ above, offer, going_on)
    return floors, np.array(weights[::-1])


def _least_squares(X: Floats, y: Floats) -> Floats:
    gram = X.T @ X
    scale = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    weights: Floats = np.linalg.lstsq(gram / scale / scale[:, None], y @ X / scale, _DEPENDENT)[0] / scale
    return weights
