"""What `simulate` returns, and its confidence intervals."""

import dataclasses
import math
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from mdpkit.criteria.average import Average
from mdpkit.criteria.criterion import Criterion
from mdpkit.model.clock import Clock
from mdpkit.model.display import Framed
from mdpkit.runtime.jit import Array, Floats, Ints

if TYPE_CHECKING:
    import polars as pl

# How often an interval covers the long-run average rests on these.
_DRIFT_CONFIDENCE = 0.999  # with which two stretches of the runs must differ for the average to be drifting
_AMPLE_WARMUP = 0.2  # of the steps; after that much, runs that show no drift count as having forgotten their start
_DECAY = 3  # the factor by which that drift must have shrunk, for what is still to come to be smaller than it


class Interval(NamedTuple):
    """A confidence interval."""

    low: float
    high: float

    @classmethod
    def around(cls, centre: float, samples: Floats, confidence: float) -> "Interval":
        """Student's, for an estimate that varies as the mean of independent samples."""
        from scipy.special import stdtrit

        if len(samples) < 2:
            return cls(-math.inf, math.inf)
        quantile = stdtrit(len(samples) - 1, (1 + confidence) / 2)
        radius = float(quantile * samples.std(ddof=1)) / math.sqrt(len(samples))
        return cls(centre - radius, centre + radius)

    @classmethod
    def of_mean(cls, samples: Floats, confidence: float) -> "Interval":
        return cls.around(float(samples.mean()), samples, confidence)

    def margin(self, centre: float) -> float:
        """How far it reaches from an estimate within it."""
        return max(self.high - centre, centre - self.low)


class Difference(NamedTuple):
    """One policy's figures minus another's."""

    mean: float
    mean_interval: Interval
    average: float
    average_interval: Interval


def stretch_ends(steps: int, warmup: int) -> list[int]:
    """Where the first quarter, the second quarter and the second half of the steps after the warm-up end."""
    return [warmup + (steps - warmup) * quarters // 4 for quarters in (1, 2, 4)]


def settled_interval(stretches: Floats, confidence: float) -> Interval:
    """For the long-run average, from each run's averages over those three stretches, in columns.

    The second half has had the longest to forget the start. If the average still drifts there, the interval allows for
    as much again; or, if the drift is not dying out, for anything.
    """
    first, second, late = stretches.T
    interval, drift = Interval.of_mean(late, confidence), Interval.of_mean(late - second, _DRIFT_CONFIDENCE)
    if drift.low <= 0 <= drift.high:
        return interval
    recent, early = float((late - second).mean()), float((second - first).mean())
    dying_out = abs(early) >= _DECAY * abs(recent) or abs(recent) <= 1e-9 * abs(late.mean())
    allowance = abs(recent) if dying_out else math.inf
    return Interval(interval.low - allowance, interval.high + allowance)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Simulation(Framed):
    """Independent runs of a policy. Figures are in the sign of the payoffs, and arrays have an entry per run.

    Attributes:
        returns: The sum of payoffs, discounted as the criterion has it, with the worth of a terminal state reached.
        totals: The plain sum of payoffs after the warm-up.
        lengths: The steps made.
        cut_short: Whether the run reached the limit of `steps`, and no terminal state.
        trajectories: If asked for, a frame with a row per step: run, step, state, action and payoff.
    """

    _public: ClassVar[tuple[str, ...]] = (
        *("average", "average_interval", "confidence", "cut_short", "lengths", "mean", "mean_interval", "minus"),
        *("returns", "seed", "steps", "to_frame", "totals", "trajectories", "warmup"),
    )

    returns: Floats
    totals: Floats
    lengths: Ints
    cut_short: Array
    steps: int
    warmup: int
    seed: int
    confidence: float
    trajectories: "pl.DataFrame | None"
    judged_by: Criterion
    marked: Floats
    """If the average stands for the long run, each run's totals at the `stretch_ends`, in columns."""
    clock: Clock | None = None

    def to_frame(self) -> "pl.DataFrame":
        """The trajectories."""
        if self.trajectories is None:
            raise ValueError("This simulation kept no steps. Run it with trajectories=True.")
        return self.trajectories

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return float(self.returns.mean())

    @property
    def mean_interval(self) -> Interval:
        """For the expected return."""
        return Interval.of_mean(self.returns, self.confidence)

    @property
    def average(self) -> float:
        """The payoff per step, or per unit of time, after the warm-up, over all runs together."""
        counted = int(self._counted().sum())
        return self._pace * float(self.totals.sum()) / counted if counted else math.nan

    @property
    def average_interval(self) -> Interval:
        """For the long-run average: it allows for the runs' memory of their start, and is infinite if that stays.

        But if `steps` or a horizon was given, other than under the average criterion, it is for just those steps.
        """
        return self._average_interval(self.average, self._influence_on_average(), self._stretches())

    def minus(self, other: "Simulation") -> Difference:
        """Compare with an `other` simulation run by run. With the same seed, the intervals are narrow."""
        if len(other.returns) != len(self.returns):
            raise ValueError("The two simulations have different numbers of runs. Give both the same runs= and seed=.")
        average = self.average - other.average
        influence = self._influence_on_average() - other._influence_on_average()
        own, others = self._stretches(), other._stretches()
        stretches = None if own is None or others is None else own - others
        mean_interval = Interval.of_mean(self.returns - other.returns, self.confidence)
        average_interval = self._average_interval(average, influence, stretches)
        return Difference(self.mean - other.mean, mean_interval, average, average_interval)

    def scores(self) -> Floats:
        """What the criterion makes of each run."""
        return self.judged_by.scores(self.returns, self._pace * self.totals / max(self.steps - self.warmup, 1))

    @property
    def _pace(self) -> float:
        """The steps in the time that an average is per."""
        return 1.0 if self.clock is None else self.clock.rate if self.clock.keeps_shares else math.nan

    def _counted(self) -> Ints:
        if isinstance(self.judged_by, Average):  # a terminal state pays 0 for ever
            return np.full(len(self.lengths), self.steps - self.warmup)
        return (self.lengths - self.warmup).clip(0)

    def _influence_on_average(self) -> Floats:
        """The average is a ratio of two means; to first order it varies as the mean of these."""
        excess = self._pace * self.totals - self.average * self._counted()
        influence: Floats = excess / (self._counted().mean() or math.nan)
        return influence

    def _stretches(self) -> Floats | None:
        """Each run's averages over the three stretches, if the average stands for the long run."""
        if not self.marked.size or (self._counted() < self.steps - self.warmup).any():
            return None
        lengths = np.diff([self.warmup, *stretch_ends(self.steps, self.warmup)])
        stretches: Floats = self._pace * np.diff(self.marked, prepend=0) / np.where(lengths, lengths, math.nan)
        return stretches

    def _average_interval(self, average: float, influence: Floats, stretches: Floats | None) -> Interval:
        whole = Interval.around(average, influence, self.confidence)
        if stretches is None:
            return whole
        if np.isnan(stretches).any():
            return Interval(-math.inf, math.inf)
        late = settled_interval(stretches, self.confidence)
        change = Interval.of_mean(stretches[:, 2] - stretches[:, 0], _DRIFT_CONFIDENCE)
        if self.warmup >= _AMPLE_WARMUP * self.steps and change.low <= 0 <= change.high:
            return whole
        return Interval(min(whole.low, late.low), max(whole.high, late.high))

    def __repr__(self) -> str:
        return (
            f"<Simulation: {len(self.returns):,} runs, {self.cut_short.sum():,} cut short at {self.steps:,} steps; "
            f"mean {self.mean:.6g} ± {self.mean_interval.margin(self.mean):.2g}, "
            f"average {self.average:.6g} ± {self.average_interval.margin(self.average):.2g}>"
        )
