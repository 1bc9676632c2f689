"""What `simulate` returns."""

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

from mdpkit.runtime.jit import Array, Floats, Ints

if TYPE_CHECKING:
    import polars as pl


class Interval(NamedTuple):
    low: float
    high: float


class Difference(NamedTuple):
    """One policy's figures minus another's."""

    mean: float
    mean_interval: Interval
    average: float
    average_interval: Interval


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """Independent runs of a policy. Figures are in the user's own sign, and arrays have an entry per run."""

    returns: Floats
    """The discounted sum of payoffs, with the worth of a terminal state reached."""
    totals: Floats
    """The plain sum of payoffs after the warm-up."""
    lengths: Ints
    cut_short: Array
    """Whether the run reached the limit of steps, and no terminal state."""
    steps: int
    warmup: int
    seed: int
    confidence: float
    trajectories: "pl.DataFrame | None"
    """If asked for, a row per step: run, step, state, action and payoff."""

    def to_frame(self) -> "pl.DataFrame":
        if self.trajectories is None:
            raise ValueError("This simulation kept no steps. Run it with trajectories=True.")
        return self.trajectories

    @property
    def mean(self) -> float:
        """The mean of the discounted returns."""
        return float(self.returns.mean())

    @property
    def mean_interval(self) -> Interval:
        return self._interval(self.mean, self.returns)

    @property
    def average(self) -> float:
        """The payoff per step after the warm-up, over all runs together."""
        counted = int(self._counted().sum())
        return float(self.totals.sum()) / counted if counted else math.nan

    @property
    def average_interval(self) -> Interval:
        return self._interval(self.average, self._influence_on_average())

    def minus(self, other: "Simulation") -> Difference:
        """Compare run by run. With the same seed both policies met the same luck, and the intervals are narrow."""
        if len(other.returns) != len(self.returns):
            raise ValueError("The two simulations have different numbers of runs. Give both the same runs= and seed=.")
        mean, average = self.mean - other.mean, self.average - other.average
        influence = self._influence_on_average() - other._influence_on_average()
        return Difference(
            mean, self._interval(mean, self.returns - other.returns), average, self._interval(average, influence)
        )

    def _counted(self) -> Ints:
        return (self.lengths - self.warmup).clip(0)

    def _influence_on_average(self) -> Floats:
        """The average is a ratio of two means; to first order it varies as the mean of these."""
        influence: Floats = (self.totals - self.average * self._counted()) / (self._counted().mean() or math.nan)
        return influence

    def _interval(self, centre: float, samples: Floats) -> Interval:
        from scipy.special import stdtrit

        if (n := len(samples)) < 2:
            return Interval(-math.inf, math.inf)
        radius = float(stdtrit(n - 1, (1 + self.confidence) / 2) * samples.std(ddof=1)) / math.sqrt(n)
        return Interval(centre - radius, centre + radius)

    def __repr__(self) -> str:
        return (
            f"<Simulation: {len(self.returns):,} runs, {self.cut_short.sum():,} cut short at {self.steps:,} steps; "
            f"mean {self.mean:.6g} ± {self.mean_interval.high - self.mean:.2g}, "
            f"average {self.average:.6g} ± {self.average_interval.high - self.average:.2g}>"
        )
