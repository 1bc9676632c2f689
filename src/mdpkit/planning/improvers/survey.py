"""States drawn from all over a map.

A place that a sample has missed may look far better than it is, and would then hold the policy for good. So short runs
set out from the latest states of every place, and most often from those that have been seen least.
"""

from typing import Any

import numpy as np

from mdpkit.features.places import Map
from mdpkit.model.labels import Labels
from mdpkit.planning.features import coordinates
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.improver import Situation
from mdpkit.planning.trials import RUNS, Candidate, Sample
from mdpkit.runtime.jit import Ints

MOST_PLACES = 5000
"""Combinations of the values of a place's parts, seen or not."""

# Only the quality of the candidates, and the keeping of time, rest on these.
_LEGS, _MOST_LEGS = 4, 16  # of a tour, and of the first
_NOTED, _WIDEST_SPACING = 2, 12  # states of each run, and the steps between them
_EXPLORATION = 0.1  # the chance of a random action, when a policy is followed
_STATES_PER_SECOND, _MOST_STATES = 600, 8000  # of a tour; the first for each second of the time
_WORK_PER_SECOND = 1e6  # the same in outcomes times parts


class Survey:
    def __init__(self, situation: Situation, sample: Sample, axes: tuple[int, ...]) -> None:
        self._situation, self.sample, self._axes = situation, sample, axes
        self.recipe = situation.recipe(sample, degree=0, hinges=0)
        self.architecture = situation.architecture(situation.planning_model(), self.recipe, sample)
        self.states: list[Any] = []
        """None of them is terminal."""
        self.points = np.empty((0, len(self.recipe.hinges) - 1))
        self.ends = False
        """Whether any run has ended."""
        self._keep(sample.states, np.arange(len(sample.states)))
        self.map = Map.of(self.points, axes)

    def explore(self) -> bool:
        """By random actions. Returns whether the map stopped growing: otherwise a part is a quantity, like a queue."""
        fitted = self._situation.fitted
        for _ in range(_MOST_LEGS // _LEGS):
            size = self.map.size
            for _ in range(_LEGS):
                self._leg(Candidate("", fitted, fitted, exploration=1.0))
                self.map = Map.of(self.points, self._axes)
                if self.map.size > MOST_PLACES:
                    return False
            if self.map.size == size:
                return True
        return False

    def follow(self, policy: Greedy) -> None:
        for _ in range(_LEGS):
            self._leg(Candidate("", policy, policy, _EXPLORATION))

    def _leg(self, candidate: Candidate) -> None:
        situation = self._situation
        work = self.architecture.outcomes_per_state * (1 + self.points.shape[1])
        states = min(situation.budget.scale * min(_STATES_PER_SECOND, _WORK_PER_SECOND / work), _MOST_STATES)
        starts = self._starts(max(int(states / _LEGS / _NOTED), RUNS))
        spacing = int(situation.rng.integers(1, 1 + _WIDEST_SPACING))
        self._keep(*situation.simulator.onward(candidate, situation.seed(), starts, spacing, _NOTED))

    def _starts(self, runs: int) -> list[Any]:
        rng, numbers = self._situation.rng, self.map.numbers(self.points)
        by_place = np.argsort(numbers, kind="stable")
        counts = np.unique(numbers, return_counts=True)[1]
        rarity = counts**-0.5
        places = rng.choice(len(counts), runs, p=rarity / rarity.sum())
        ages = rng.integers(np.minimum(counts[places], 1 + runs * _NOTED // len(counts)))
        return [self.states[i] for i in by_place[counts.cumsum()[places] - 1 - ages]]

    def _keep(self, states: Labels, positions: Ints) -> None:
        acts = self.architecture.acts(states)[positions]
        self.ends |= not acts.all()
        self.states += states.listed(positions[acts])
        self.points = np.vstack([self.points, coordinates(states, self._situation.model)[0][positions[acts]]])
