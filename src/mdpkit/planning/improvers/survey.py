"""States drawn from all over a map.

A place that a sample has missed may look far better than it is, and would then hold the policy for good. So short runs
set out from the latest states of every place, and most often from those that have been seen least.
"""

import math
from typing import Any

import numpy as np

from mdpkit.features.places import Map
from mdpkit.model.labels import Labels
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.arrivals import arrivals_from
from mdpkit.planning.improvers.curves import terms_for
from mdpkit.planning.improvers.improver import Situation
from mdpkit.planning.improvers.placing import MOST_NUMBERS, MOST_PLACES
from mdpkit.planning.trials import RUNS, Candidate
from mdpkit.runtime.jit import Ints

# Only the quality of the candidates, and the keeping of time, rest on these.
_FIRST_SHARE, _LEASH = 0.004, 100  # of the time, for the first sample; and the mean steps of its runs
_PROBED = 200  # states, that show whether places are steered
_LEGS, _MOST_LEGS = 4, 16  # of a tour, and of the first
_NOTED, _WIDEST_SPACING = 2, 12  # states of each run, and the steps between them
_EXPLORATION = 0.1  # the chance of a random action, when a policy is followed
_STATES_PER_SECOND, _MOST_STATES = 600, 8000  # of a tour; the first for each second of the time
_FEWEST_PARTS = 32  # that a state counts as having, so that many tours fit in memory
_WORK_PER_SECOND = 1e6  # the same in outcomes times parts


def _affordable_states(situation: Situation) -> float:
    """For one tour."""
    outcomes, parts = situation.fitted.architecture.outcomes_per_state, len(situation.fitted.recipe.hinges)
    by_time = situation.budget.scale * min(_STATES_PER_SECOND, _WORK_PER_SECOND / outcomes / parts)
    return min(by_time, MOST_NUMBERS / outcomes / max(parts, _FEWEST_PARTS), _MOST_STATES)


class Survey:
    def __init__(self, situation: Situation, axes: tuple[int, ...], blank: Greedy) -> None:
        """It begins with the visits of random actions. `blank` has values of 0."""
        self._situation, self._axes, self._architecture = situation, axes, blank.architecture
        self._random = Candidate("", blank, blank, exploration=1.0)
        count, seconds = math.ceil(2 * _affordable_states(situation)), _FIRST_SHARE * situation.budget.scale
        sample = situation.simulator.sample(self._random, count, seconds, np.zeros(RUNS), situation.seed(), _LEASH)
        self.states: list[Any] = []
        """None of them is terminal."""
        self.points = np.empty((0, len(blank.recipe.hinges) - 1))
        self.ends = False
        """Whether any run has ended."""
        self._keep(sample.states, np.arange(len(sample.states)))
        self.map = Map.of(self.points, axes)

    def is_steered(self) -> bool:
        """Whether actions have a say in the next place, as they have none in the next day."""
        some = self.states[:: 1 + len(self.states) // _PROBED]
        arrivals = arrivals_from(some, self.map, terms_for(self.map, self.points), self._architecture)
        mean_place = np.bincount(arrivals.pair, arrivals.terms[:, 0] * arrivals.place, len(arrivals.state))
        return bool((~np.isclose(mean_place[1:], mean_place[:-1]) & (np.diff(arrivals.state) == 0)).any())

    def explore(self) -> bool:
        """By random actions. Returns whether the map stopped growing: otherwise a part is a quantity, like a queue."""
        for _ in range(_MOST_LEGS // _LEGS):
            size = self.map.size
            for _ in range(_LEGS):
                self._leg(self._random)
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
        starts = self._starts(max(int(_affordable_states(situation) / _LEGS / _NOTED), RUNS))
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
        acts = self._architecture.acts(states)[positions]
        self.ends |= not acts.all()
        self.states += states.listed(positions[acts])
        self.points = np.vstack([self.points, self._situation.points(states)[positions[acts]]])
