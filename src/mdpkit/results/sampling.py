"""What a policy is worth in the process that a log came from, as far as the log can tell."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.display import Public
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Floats

if TYPE_CHECKING:
    from mdpkit.tables.estimate import Estimate

# How often an interval covers rests on these.
_TAIL = 0.025
_TAIL_AVERAGED = 0.06  # the mean of this share of normal draws is their quantile at _TAIL, and varies less

# Only speed, and how much an interval's ends vary by chance, rest on these.
_WORK = 1e7  # transitions, in all the draws
_FEWEST_DRAWS, _MOST_DRAWS = 40, 120
_DRAWS_PER_CHOICE = 6


def described(estimate: float, interval: tuple[float, float]) -> str:
    """With as many digits as the interval warrants."""
    low, high = interval
    width = high - low
    digits = max(0, 1 - math.floor(math.log10(width))) if 1e-6 < width < math.inf else None
    centre, least, most = (f"{x:.6g}" if digits is None else f"{x:z.{digits}f}" for x in (estimate, low, high))
    return f"{centre} (95% interval {least} to {most})"


def is_logged(mdp: Enumerated) -> TypeGuard["Estimate"]:
    """Without importing `Estimate`, and Polars with it."""
    return getattr(mdp, "is_logged", False)


def at_face_value(mdp: MDP) -> MDP:
    """The model, such that `solve` gives its own optimum even if it came from a log."""
    return dataclasses.replace(mdp, cautious=False) if is_logged(mdp) else mdp


def future_of(result: Any) -> Floats:
    """What each state is worth to the step before it, in the solvers' sign."""
    values = result.bias if result.criterion == "average" else result.value
    future: Floats = result.judged_by.applied(result.mdp).discount * signed(values, result.sense)
    return future


def _low_end(draws: Floats) -> Floats:
    ranked = np.sort(draws[~np.isnan(draws[:, 0])], axis=0)
    end: Floats = ranked[: max(int(_TAIL_AVERAGED * len(ranked)), 1)].mean(axis=0)
    return end


def sampling_figures(
    mdp: "Estimate",
    evaluate: Callable[[MDP, Any], Any],
    policy: Any,
    choose: Callable[[MDP], Any] | None,
) -> Floats | None:
    """Rows of estimate, low and high, with a column for each state and then one for the start.

    The policy's values in models drawn from the posterior give the interval. If it was chosen on the same log, as
    `choose` does, it is widened to reach what such a choice earns on rows that had no part in it.
    """
    if policy.horizon == 0:  # nothing rests on the log
        return None
    posterior = mdp.posterior
    rng = np.random.default_rng(0)
    start = np.full(mdp.n_states, 1 / mdp.n_states) if mdp.start is None else mdp.start

    def worth(model: MDP, acting: Any) -> Floats:
        try:
            values = signed(evaluate(model, acting).value, mdp.sense)
        except ModelError:  # without a discount, a drawn model may give the policy no value
            return np.full(mdp.n_states + 1, np.nan)
        return np.append(values, start @ values)

    count = int(np.clip(_WORK / posterior.size, _FEWEST_DRAWS, _MOST_DRAWS))
    counted = posterior.counted()
    claimed = worth(counted, policy)
    likeliest = TablePolicy.of_codes(mdp, policy.table.actions, policy.table.likeliest[~mdp.terminal])
    mishap = posterior.mishap(likeliest.rows_in(counted).successor.astype(np.int64), future_of(policy))
    drawn, unlucky = (
        np.array([worth(posterior.drawn(rng, extra), policy) for _ in range(count)]) for extra in (None, mishap)
    )
    if np.isnan(drawn[:, 0] + unlucky[:, 0]).mean() > _TAIL:
        return np.array([signed(claimed, mdp.sense), claimed - np.inf, claimed + np.inf])
    centre = np.nanmean([*drawn, *unlucky], axis=0)
    low, high = _low_end(unlucky), -_low_end(-drawn)

    # A resampled log errs like one half of the log, and the other half then errs as much the other way.
    crossed = [claimed]
    for _ in range(count // _DRAWS_PER_CHOICE if choose else 0):
        half = posterior.resampled(rng)
        try:
            rival = choose and choose(half)
        except ModelError:
            continue
        crossed.append(2 * worth(counted, rival) - worth(half, rival) + worth(half, policy) - claimed)
    optimism = (centre - np.nanmean(crossed, axis=0)).clip(0)
    pessimism = (claimed - np.nanmean(drawn, axis=0)).clip(0)  # of the borrowed rows
    figures = np.array([centre - optimism / 2, low - optimism, high + pessimism]).clip(*posterior.limits())
    figures = signed(figures, mdp.sense)
    return np.vstack([figures[0], np.sort(figures[1:], axis=0)])


class Sampled(Public):
    """A result that may come from a log. Its figures are worked out on first use, and are None for any other."""

    _public: ClassVar[tuple[str, ...]] = ("estimate", "estimate_of", "interval", "interval_of")

    mdp: Enumerated
    find_sampling: Callable[[], Floats | None] | None = None
    chosen_by: Callable[[MDP], Any] | None = None
    """How its policy was chosen, if on a log."""

    @cached_property
    def sampling(self) -> Floats | None:
        return self.find_sampling() if self.find_sampling else None

    @property
    def estimate(self) -> float | None:
        """From a log: what the policy is really worth from the start or, without one, on average over the states."""
        return None if self.sampling is None else float(self.sampling[0, -1])

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `estimate`. It allows for sampling, and for having chosen the policy on the same log."""
        return self._interval(-1)

    def estimate_of(self, state: Any) -> float | None:
        """As `estimate`, from `state`."""
        return None if self.sampling is None else float(self.sampling[0, self.mdp.state_labels.position(state)])

    def interval_of(self, state: Any) -> tuple[float, float] | None:
        """As `interval`, from `state`."""
        return self._interval(self.mdp.state_labels.position(state))

    def _interval(self, column: int) -> tuple[float, float] | None:
        return None if self.sampling is None else (float(self.sampling[1, column]), float(self.sampling[2, column]))

    def sampling_columns(self) -> dict[str, Floats]:
        if self.sampling is None:
            return {}
        return dict(zip(("estimate", "low", "high"), self.sampling[:, : self.mdp.n_states], strict=True))

    def sampling_summary(self) -> str | None:
        if self.estimate is None or self.interval is None:
            return None
        where = "on average over the states" if self.mdp.start is None else "from the start"
        return f"worth {described(self.estimate, self.interval)} {where}"

    def pickled_sampling(self) -> dict[str, Any]:
        return {"sampling": self.sampling, "find_sampling": None, "chosen_by": None}
