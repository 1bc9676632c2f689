"""`optimal_stopping`, and the rule that it returns."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.errors import ModelError
from mdpkit.features.basis import Basis, needs_stored_model
from mdpkit.features.builders import Builtin, FeaturesLike, concatenate
from mdpkit.features.whitening import whitening
from mdpkit.learning.backward import fit_backwards
from mdpkit.learning.stopping import FitName, Samples, StoppingProblem, check_fit, td_step
from mdpkit.learning.vectorised import Vectorised, state_at
from mdpkit.model.display import Public
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.rows import as_floats, dense
from mdpkit.model.terms import checked_discount
from mdpkit.runtime.jit import Array, Floats

# Only speed, and how near the fit comes, rest on these.
_TD_UPDATES, _TD_PASSES = 20_000_000, 20  # the least of each
_SETTLED, _MOST_HORIZONS = 1e-6, 50  # the relative error to reach, in at most so many times 1/(1 - α) sweeps
_MOST_WORK, _WORK_PER_SWEEP, _FEWEST_SWEEPS = 1e10, 1e5, 1000  # in entries of the features; the fit always ends
_RUNAWAY = 1e3  # times the most that a path could be worth


class _PointFeatures:
    """Features of states that come as the rows of an array."""

    def __init__(self, features: FeaturesLike, points: Floats) -> None:
        corners = Labels("state", label_array([state_at(ends, 0) for ends in _ranges(points)]))
        self._parts = [
            Basis(part, corners).at_points if isinstance(part, Builtin) else Vectorised(part, "features")
            for part in concatenate(features).parts
        ]
        self._count = self(points[:1]).shape[1]

    def __call__(self, points: Floats) -> Floats:
        if not len(points):
            return np.empty((0, self._count))
        columns = [part(points).reshape(len(points), -1) for part in self._parts]
        return columns[0] if len(columns) == 1 else np.hstack(columns)


def _ranges(points: Floats) -> list[Floats]:
    parts = points.reshape(len(points), -1).T
    return [np.reshape([end(part) for part in parts], points[:1].shape) for end in (np.min, np.max)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StoppingRule(Public):
    """What `optimal_stopping` returns.

    Its methods take a state like those of the paths, or an array with a row for each of many. With a deadline they also
    take the time, unless the state has a clock.

    Attributes:
        coefficients: The features' weights in the worth of going on. With a deadline, a row for each earlier time.
    """

    _public = ("coefficients", "continuation", "payoffs", "stops", "value_of")

    coefficients: Floats
    _features: Callable[[Floats], Floats]
    _stop: Vectorised
    _running: Vectorised | None
    _discount: float
    _shape: tuple[int, ...]
    """Of one state."""
    _floors: Floats | None = None
    """By time. Stopping for no more than this is never worthwhile, and going on then has the `_idle` weights."""
    _idle: Floats | None = None
    _clock: tuple[int, Floats] | None = None
    """A part of the state, and its reading at each time."""

    def continuation(self, state: Any, time: int | None = None) -> Any:
        """The fitted worth of going on at `time` for a step, and stopping well afterwards; -∞ at the deadline."""
        points, many = self._points(state)
        going_on = self._going_on(points, self._stop(points), self._time(points, time))
        return going_on if many else float(going_on[0])

    def value_of(self, state: Any, time: int | None = None) -> Any:
        """The better of stopping at `time` and the fitted worth of going on."""
        points, many = self._points(state)
        worth = self._stop(points)
        values = np.maximum(worth, self._going_on(points, worth, self._time(points, time)))
        return values if many else float(values[0])

    def stops(self, state: Any, time: int | None = None) -> Any:
        """Whether stopping at `time` is worth at least as much as going on."""
        points, many = self._points(state)
        stops = self._stops(points, self._stop(points), self._time(points, time))
        return stops if many else bool(stops[0])

    def payoffs(self, paths: ArrayLike) -> Floats:
        """What the rule earns on each of `paths`, discounted to their first column.

        It stops at their end at the latest. On fresh paths, their mean is an unbiased estimate of its worth.
        """
        given = _checked(paths)
        if given.shape[2:] != self._shape or (self._floors is not None and given.shape[1] != len(self._floors) + 1):
            raise ModelError(f"paths has shape {given.shape}. Give paths like those that the rule was fitted on.")
        earned, going = np.zeros(len(given)), np.arange(len(given))
        for time in range(given.shape[1]):
            points = given[going, time]
            worth = self._stop(points)
            stops = self._stops(points, worth, time) | (time == given.shape[1] - 1)
            earned[going] += self._discount**time * np.where(
                stops, worth, self._running(points) if self._running else 0
            )
            going = going[~stops]
            if not len(going):
                break
        return earned

    def _stops(self, points: Floats, worth: Floats, time: int) -> Array:
        if self._floors is None or time == len(self._floors):
            return worth >= self._going_on(points, worth, time)
        stops: Array = worth > self._floors[time]
        stops[stops] = worth[stops] >= self._features(points[stops]) @ self.coefficients[time]
        return stops

    def _going_on(self, points: Floats, worth: Floats, time: int) -> Floats:
        if self._floors is None or self._idle is None:
            return np.asarray(self._features(points) @ self.coefficients)
        if time == len(self._floors):
            return np.full(len(points), -np.inf)
        X, floor = self._features(points), self._floors[time]
        return np.asarray(np.where(worth > floor, X @ self.coefficients[time], (X @ self._idle[time]).clip(floor)))

    def _points(self, state: Any) -> tuple[Floats, bool]:
        points = as_floats(state, "The state")
        if self._shape not in (points.shape, points.shape[1:]):
            raise ModelError(f"The state has shape {points.shape}, but those of the paths have {self._shape}.")
        return points.reshape(-1, *self._shape), points.shape != self._shape

    def _time(self, points: Floats, time: Any) -> int:
        if self._floors is None:
            return 0
        if time is None and self._clock:
            readings = points.reshape(len(points), -1)[:, self._clock[0]]
            time = np.abs(self._clock[1] - readings[0]).argmin() if (readings == readings[0]).all() else None
        if not (isinstance(time, numbers.Integral) and 0 <= int(time) <= len(self._floors)):
            raise ModelError(f"This rule needs the time, a whole number from 0 to {len(self._floors)}; got {time!r}.")
        return int(time)

    def __repr__(self) -> str:
        deadline = "no deadline" if self._floors is None else f"a deadline at time {len(self._floors):,}"
        return f"<StoppingRule: {self.coefficients.shape[-1]:,} features, {deadline}>"


def optimal_stopping(
    paths: ArrayLike,
    stop: Callable[[Any], float],
    features: FeaturesLike,
    discount: float,
    *,
    running: Callable[[Any], float] | None = None,
    fit: FitName = "least-squares",
    finite: bool | None = None,
) -> StoppingRule:
    """When to stop a process for a reward, fitted from simulated paths. No bound is claimed.

    It always ends, and either the weights are finite or it raises a `ModelError` that says why not.

    Args:
        paths: Real states, with shape (paths, steps) or (paths, steps, d).
        stop: The reward for stopping, as a function of the state.
        features: As for `lralp`. The worth of going on is fitted as their weighted sum.
        discount: For each step; below 1, unless the paths are finite.
        running: The reward for going on for a step, as a function of the state; 0 by default.
        fit: "least-squares" or, without a deadline, "td" for temporal differences.
        finite: Whether the paths end at a deadline, where stopping is forced. The rule then depends on the time, which
            counts from 0 at the first column. By default they do if a part of the state is a clock: the same on all
            paths, and always moving one way.

    Example:
        >>> offers = np.random.default_rng(0).uniform(size=(20, 50))
        >>> rule = mk.optimal_stopping(offers, lambda offer: offer, mk.features.polynomial(0), discount=0.9)
        >>> rule.stops(0.5), rule.stops(0.8)
        (False, True)
    """
    given = _checked(paths)
    check_fit(fit)
    clock = _clock(given)
    finite = clock is not None if finite is None else finite
    discount = checked_discount(discount, undiscounted=finite)
    if needs_stored_model(features):
        raise ModelError("Real-valued states need features that are builders or functions of the state.")
    points = given.reshape(-1, *given.shape[2:])
    of_points, worth, reward = _PointFeatures(features, points), Vectorised(stop, "stop()"), None
    if running:
        reward = Vectorised(running, "running()")
    terms = of_points, worth, reward, discount, given.shape[2:]
    if not finite:
        rewards = reward(points) if reward else np.zeros(len(points))
        return StoppingRule(
            _fit_for_ever(given.shape[:2], of_points(points), worth(points), rewards, discount, fit), *terms
        )
    with np.errstate(over="raise", invalid="raise"):
        try:
            floors, weights = fit_backwards(given, worth, reward, of_points, discount)
        except (FloatingPointError, np.linalg.LinAlgError):
            weights = floors = np.full(1, np.nan)
    if not np.isfinite(weights).all():
        raise ModelError("The features or the rewards are too large to be fitted. Rescale them.")
    return StoppingRule(weights[:, 1], *terms, floors, weights[:, 0], clock)


def _checked(paths: ArrayLike) -> Floats:
    given = as_floats(paths, "paths")
    if given.ndim not in (2, 3) or given.shape[1] < 2 or not given.size or not np.isfinite(given).all():
        raise ModelError(f"paths has shape {given.shape}. Give finite numbers as (paths, steps) or (paths, steps, d).")
    return given


def _clock(paths: Floats) -> tuple[int, Floats] | None:
    for part in range(paths.shape[2] if paths.ndim == 3 else 0):
        readings = paths[0, :, part]
        if abs(np.sign(np.diff(readings)).sum()) == len(readings) - 1 and (paths[:, :, part] == readings).all():
            return part, readings.copy()
    return None


def _fit_for_ever(
    shape: tuple[int, ...], X: Floats, worth: Floats, reward: Floats, discount: float, fit: str
) -> Floats:
    rotation = dense(whitening(X))
    source = np.arange(len(X)).reshape(shape)[:, :-1].ravel()
    problem = StoppingProblem(X @ rotation, Samples(source, source + 1, reward[source]), False, discount)
    most = _RUNAWAY * (np.abs(worth).max() + np.abs(reward).max() / (1 - discount))
    passes = max(_TD_PASSES, min(_TD_UPDATES // len(source), _FEWEST_SWEEPS))
    affordable = max(_MOST_WORK / (problem.X.nnz + _WORK_PER_SWEEP), _FEWEST_SWEEPS)
    r = np.zeros(rotation.shape[1])
    for done in range(passes if fit == "td" else int(min(_MOST_HORIZONS / (1 - discount), affordable))):
        before = r
        if fit == "td":
            r = problem.temporal_differences(r, worth, slice(None), td_step(done / passes))
        else:
            r = problem.least_squares(r, worth)
        if not np.abs(r).max(initial=0) <= most:
            break
        settled = np.abs(r - before).max(initial=0) <= max(_SETTLED * (1 - discount), 1e-14) * np.abs(r).max(initial=0)
        if done == passes - 1 if fit == "td" else settled:
            coefficients: Floats = rotation @ r
            return coefficients
    raise ModelError(
        "The fit does not settle. If the paths end at a deadline, give finite=True. Otherwise use longer paths, which "
        "stay among the states that they have seen."
    )
