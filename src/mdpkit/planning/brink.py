"""Compare policies whose runs hardly ever end, by starting them where an end is near.

Once a good policy outlasts every trial, trials cannot tell it from a better one. Short episodes from a pool of
precarious states still can, and the pool moves with the policy, as in multilevel splitting. Such scores only steer a
search: what is reported always comes from the model's own start.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from mdpkit.planning.estimates import Trial
from mdpkit.planning.trials import RUNS, Candidate, Simulator
from mdpkit.planning.walking import RESTARTS, REWARD, STEPS
from mdpkit.runtime.jit import Floats

# Only the quality of the candidates rests on these.
_EPISODE = 10  # times as long as a run of random actions
_OUTLASTING = 3  # episodes, for which a policy's runs must last before the brink is needed
_POOL = 300  # states
_ENDING_SHARE = 0.1  # of the episodes should end
_OFFSPRING = 4  # places in the pool for a state whose run ended late
_SCOUTS = 2 * RUNS  # episodes, at least, from which the pool is renewed


class Brink:
    def __init__(self, simulator: Simulator, random_cycle: float, rng: np.random.Generator) -> None:
        """Runs of random actions last for `random_cycle` steps on average."""
        self._simulator, self._random_cycle, self._rng = simulator, random_cycle, rng
        self._steps = math.ceil(_EPISODE * random_cycle)
        self._pool = simulator.drawn_starts(self._seed(), _POOL)
        self._too_safe = False
        """Whether no episode ended at the last renewal."""

    def is_needed(self, trial: Trial) -> bool:
        return not self._simulator.averaged and trial.cycle > _OUTLASTING * self._steps

    def merits(self, centre: Candidate, rivals: list[Candidate], worth: float, seconds: float) -> Floats:
        """A row for each of the `rivals`, which are like the `centre`, and a column for each episode that time allows.

        An episode's merit is its reward, and this `worth` too if it is still going at the last step.
        """
        count = max(2, int(seconds * self._simulator.speed(centre) / (len(rivals) * self._steps)))
        self._renew(centre, max(min(count, _POOL), _SCOUTS))
        starts, seed = self._drawn(count), self._seed()
        sums = np.array([self._simulator.episodes(rival, seed, starts, self._steps)[0] for rival in rivals])
        merits: Floats = sums[..., REWARD] + worth * (1 - sums[..., RESTARTS])
        return merits

    def _renew(self, centre: Candidate, count: int) -> None:
        """Move some of the pool on. Keep the states that then end if too few do, and otherwise the rest."""
        moved = self._moved(centre, count)
        if not moved:
            return
        sums, _ = self._simulator.episodes(centre, self._seed(), moved, self._steps)
        ended = sums[:, RESTARTS] > 0
        self._too_safe = not ended.any()
        excess = ended.mean() / _ENDING_SHARE - 1
        if excess < 0:  # a run that ends at once was doomed, and says little about the policy
            by_length = np.flatnonzero(ended)[np.argsort(sums[ended, STEPS], kind="stable")]
            kept = by_length[len(by_length) // 3 :].repeat(_OFFSPRING)
        else:
            kept = np.flatnonzero(~ended)[: int(min(excess, 1) * count / 2)]
        self._pool = ([moved[run] for run in kept] + self._pool)[:_POOL]

    def _moved(self, centre: Candidate, count: int) -> list[Any]:
        """Where some runs from the pool stand a little later. Random actions lead out of a pool that is too safe."""
        if self._too_safe:
            mover, most = dataclasses.replace(centre, exploration=1.0), self._random_cycle
        else:
            mover, most = centre, self._steps / 2
        moves = math.ceil(most * self._rng.random())
        sums, states = self._simulator.episodes(mover, self._seed(), self._drawn(count), moves)
        return [states[run] for run in np.flatnonzero(sums[:, RESTARTS] == 0)]

    def _drawn(self, count: int) -> list[Any]:
        return [self._pool[i] for i in self._rng.integers(_POOL, size=count)]

    def _seed(self) -> int:
        return int(self._rng.integers(2**62))
