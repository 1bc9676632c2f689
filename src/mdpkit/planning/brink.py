"""Compare policies whose runs hardly ever end, by starting them where an end is near.

Once a good policy outlasts every trial, trials cannot tell it from a better one. Short episodes from a pool of
precarious states still can, and the pool moves with the policy, as in multilevel splitting. Such scores only steer a
search: what is reported always comes from the model's own start.
"""

import math
from typing import Any

import numpy as np

from mdpkit.planning.trials import RUNS, Candidate, Simulator
from mdpkit.planning.walking import RESTARTS, REWARD, STEPS
from mdpkit.runtime.jit import Floats

# Only the quality of the candidates rests on these.
_POOL = 300  # states
_ENDING_SHARE = 0.1  # of the episodes should end
_DOOMED = 0.25  # of an episode; a state whose run ends sooner says little about the policy
_OFFSPRING = 4  # places in the pool for a state whose run ended later than that
_SCOUTS = 2 * RUNS  # episodes, at least, from which the pool is renewed


class Brink:
    def __init__(self, simulator: Simulator, steps: int, rng: np.random.Generator) -> None:
        """An episode takes at most this many `steps`."""
        self._simulator, self._steps, self._rng = simulator, steps, rng
        self._pool = simulator.drawn_starts(self._seed(), _POOL)

    def merits(self, centre: Candidate, rivals: list[Candidate], worth: float, seconds: float) -> Floats:
        """Of the `rivals`, which lie around the `centre`, in about this time. To be still going is of this `worth`."""
        count = math.ceil(seconds * self._simulator.speed(centre) / (len(rivals) * self._steps))
        self._renew(centre, max(count, _SCOUTS))
        starts, seed = self._drawn(count), self._seed()
        sums = np.array([self._simulator.episodes(rival, seed, starts, self._steps)[0] for rival in rivals])
        merits: Floats = (sums[..., REWARD] + worth * (1 - sums[..., RESTARTS])).mean(axis=1)
        return merits

    def _renew(self, centre: Candidate, count: int) -> None:
        """Move some of the pool on a little. Keep the states that then end if too few do, and otherwise the rest."""
        moves = int(self._rng.integers(1, self._steps // 2 + 2))
        sums, moved = self._simulator.episodes(centre, self._seed(), self._drawn(count), moves)
        moved = [moved[run] for run in np.flatnonzero(sums[:, RESTARTS] == 0)]
        if not moved:
            return
        sums, _ = self._simulator.episodes(centre, self._seed(), moved, self._steps)
        ended = sums[:, RESTARTS] > 0
        excess = ended.mean() / _ENDING_SHARE - 1
        if excess < 0:
            kept = np.flatnonzero(ended & (sums[:, STEPS] >= _DOOMED * self._steps)).repeat(_OFFSPRING)
        else:
            kept = np.flatnonzero(~ended)[: int(min(excess, 1) * min(count, _POOL) / 2)]
        self._pool = ([moved[run] for run in kept] + self._pool)[:_POOL]

    def _drawn(self, count: int) -> list[Any]:
        return [self._pool[i] for i in self._rng.integers(_POOL, size=count)]

    def _seed(self) -> int:
        return int(self._rng.integers(2**62))
