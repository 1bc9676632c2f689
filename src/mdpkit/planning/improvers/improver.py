"""What improvers have in common, and what the search tells them."""

import abc
import dataclasses
import math
from typing import ClassVar, NamedTuple

import numpy as np

from mdpkit.approximation.architecture import reached_states
from mdpkit.compiler.tabulate import Size
from mdpkit.criteria.total import Total
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.planning.brink import Brink
from mdpkit.planning.budget import Budget
from mdpkit.planning.estimates import Trial
from mdpkit.planning.features import Recipe, coordinates, draw_hinges, useful_hinges
from mdpkit.planning.greedy import Compiled, Greedy
from mdpkit.planning.request import Request
from mdpkit.planning.trials import RUNS, Candidate, Sample, Simulator
from mdpkit.runtime.jit import Floats

# Only the quality of the candidates rests on these.
_EXPLORATION = (0.0, 0.03, 0.1, 0.2)  # the chance of a random action, in equal shares of the runs that draw states
_OLD_SHARE = 0.2  # of a sample comes from the one before, so that old mistakes are remembered
_SAMPLING_SHARE = 0.01  # of the time, for drawing one sample
_GLIMPSE_SHARE = 0.002  # and for drawing one that is only looked at
_FIRST_LEASH, _LEASH_GROWTH = 10, 1.3  # steps, and their factor for each round
_TRANSIENT = 100  # steps, within which worsening payoffs may only be leaving the start
_STATES_PER_FEATURE, _STRETCH = 10, 8  # that a fit needs, and the most that its share of the time grows to get them
_MEMORIES = 10  # the inner discount looks this many times as far ahead as the rewards stay correlated
_GAPS = (1e-6, 1e-3)  # the range of 1 - α for it
_SIZING_STATES = 256  # that show how many actions a state has, before there is any sample
_ROWS_BYTES = 400e6  # the most memory for a sample's rows


class EnvelopeFigures(NamedTuple):
    outcomes: float
    seconds: float
    coverage: float
    """The share of the leader's visits that it holds."""


@dataclasses.dataclass
class Situation:
    model: Model
    """The one to plan with."""
    request: Request
    simulator: Simulator
    rng: np.random.Generator
    leader: Candidate
    record: Trial
    """The leader's latest."""
    fitted: Greedy
    """The best so far that has no table."""
    compact: Greedy
    """The best of those that have few features."""
    brink: Brink
    stuck: bool = True
    """Whether nothing has yet beaten random actions by enough to matter."""
    last_envelope: EnvelopeFigures | None = None
    """Of either kind."""
    place_axes: tuple[int, ...] | None = None
    """The parts of a state that make up its place, once they have been sought."""
    _last_sample: Sample | None = None

    @property
    def budget(self) -> Budget:
        return self.request.budget

    def seed(self) -> int:
        return int(self.rng.integers(2**62))

    def planning_model(self) -> Model:
        """With the criterion's discount, or else with one near enough to 1 that it should not matter."""
        if self.request.criterion.discounts:
            return self.model
        reach = self.record.memory if self.simulator.averaged else self.record.cycle
        return self.model.replace(discount=1 - float(np.clip(1 / (_MEMORIES * max(reach, 1)), *_GAPS)))

    def affordable_states(self, n_features: int, share: float, most: int) -> int:
        """How many states' rows fit in this share of the time, and in memory.

        Where decisions are slow, the share is stretched: a fit on too few states wastes its trial, which costs more.
        """
        values = self.leader.values
        states = (self._last_sample or self.visits(_SIZING_STATES)).states
        pairs_per_state = max(Size.of(self.model, states).pairs / len(states), 1)
        greedy = self.leader if self.leader.policy is values else Candidate("", values, values)
        speed = self.simulator.exploring_speed(greedy)
        if self.simulator.plain:  # its decisions are mostly remembered, and rows are not
            speed = min(speed, self.simulator.nominal_speed(values))
        by_time = share * self.budget.scale * speed * min(1, (20 + len(values.weights)) / (20 + n_features))
        by_time = np.clip(_STATES_PER_FEATURE * n_features, by_time, _STRETCH * by_time)
        by_memory = _ROWS_BYTES / (8 * n_features * pairs_per_state)
        return max(RUNS, int(min(by_time, by_memory, most)))

    def visits(self, n: int) -> Sample:
        """Of the leader itself, with no random actions."""
        seconds = _GLIMPSE_SHARE * self.budget.scale
        return self.simulator.sample(self.leader, n, seconds, np.zeros(RUNS), self.seed(), self._leash())

    def _leash(self) -> float | None:
        """A leader that runs away visits states that no good policy does, so its samples are kept near the start."""
        leader, leash = self.leader, _FIRST_LEASH * _LEASH_GROWTH ** min(self.budget.round, 100)
        if leader.runs_away is None:
            steps = self.simulator.steps_for([leader], _GLIMPSE_SHARE * self.budget.scale)
            endless = not isinstance(self.request.criterion, Total)
            leader.runs_away = endless and steps > _TRANSIENT and self.simulator.runs_away(leader, steps)
        return leash if leader.runs_away else None

    def sample(self, n: int) -> Sample:
        """Distinct states, mostly from the leader's visits, and their weights."""
        exploration = np.resize(np.array(_EXPLORATION), RUNS)
        seconds = _SAMPLING_SHARE * self.budget.scale
        fresh = self.simulator.sample(self.leader, n, seconds, exploration, self.seed(), self._leash())
        old, self._last_sample = self._last_sample, fresh
        if old is None:
            return fresh
        kept = self.rng.choice(len(old.states), math.ceil(_OLD_SHARE * n), p=old.weights)
        both = fresh.states.listed(np.arange(len(fresh.states))) + old.states.listed(kept)
        weights = np.r_[(1 - _OLD_SHARE) * fresh.weights, np.full(len(kept), _OLD_SHARE / len(kept))]
        states, positions = reached_states(self.model, both)
        self._last_sample = Sample(states, np.bincount(positions, weights))
        return self._last_sample

    def points(self, states: Labels) -> Floats:
        """Their numbers, as a `recipe` reads them."""
        return coordinates(states, self.model, embedded=self.fitted.recipe.embedded)[0]

    def recipe(self, sample: Sample, *, degree: int, hinges: int, inherited: float = 0.0) -> Recipe:
        """At most the `inherited` share of the hinges come from the best fit so far, and the rest are new.

        Any feature for places is inherited too.
        """
        points, embedded = coordinates(sample.states, self.model, embedded=self.fitted.recipe.embedded)
        old = useful_hinges(self.fitted.recipe.hinges, self.fitted.weights, points, sample.weights)
        old = old[:, : int(inherited * hinges)]
        new = draw_hinges(points, sample.weights, hinges - old.shape[1], self.rng)
        given, places = self.request.features is not None, self.fitted.recipe.places
        return Recipe(given, degree, np.hstack([old, new]), embedded, places=places)

    def architecture(self, model: Model, recipe: Recipe, sample: Sample) -> Compiled:
        return Compiled(model, recipe.features(self.request.features), sample.states, self.request.threads)


class Improver(abc.ABC):
    """Its settings are positive numbers. Each attempt varies those of its last success, and so they tune themselves.

    A random variation that fails is followed by its opposite.
    """

    name: ClassVar[str]
    ranges: ClassVar[dict[str, tuple[float, float, float]]] = {}
    """The least, the first and the greatest value of each setting."""
    first_penalty: ClassVar[float] = 1.0
    """How many times its time a first attempt counts for, if it does not gain."""
    learns_on: ClassVar[bool] = False
    """Whether each attempt builds on its own last, so that even a win within the margin promises another."""
    needs_numbers: ClassVar[bool] = False
    """Whether it serves only for states that are rows of numbers, without being embedded."""

    def __init__(self) -> None:
        self._best = {name: first for name, (_, first, _) in self.ranges.items()}
        self.settings = dict(self._best)
        self.finished = False
        """Whether it has found that it will never have anything to offer."""
        self._best_score = -math.inf
        self._opposite: Floats | None = None

    @classmethod
    def applies(cls, situation: Situation) -> bool:
        return not (cls.needs_numbers and situation.fitted.recipe.embedded)

    def is_ready(self, situation: Situation) -> bool:
        """Whether an attempt is worth making now."""
        return True

    def wants_last_turn(self, situation: Situation) -> bool:
        """Whether it is so likely to gain that the search should not end without asking it again."""
        return False

    def deserves_patience(self, situation: Situation) -> bool:
        """Whether it is so likely to win in the end that its failures should not be held against it."""
        return False

    @abc.abstractmethod
    def propose(self, situation: Situation) -> Greedy | None:
        """A new candidate, or None if it has nothing to offer."""

    def report(self, lead: float, rng: np.random.Generator) -> None:
        """Take in how far the last candidate was ahead of the leader, and choose the next settings."""
        if lead > min(self._best_score, 0):
            self._best, self._best_score, self._opposite = self.settings, lead, None
        if self._opposite is None:
            factors = rng.choice([1 / 3, 1, 3], len(self.ranges))
            self._opposite = 1 / factors
        else:
            factors, self._opposite = self._opposite, None
        self.settings = {
            name: float(np.clip(self._best[name] * factor, least, most))
            for (name, (least, _, most)), factor in zip(self.ranges.items(), factors, strict=True)
        }
