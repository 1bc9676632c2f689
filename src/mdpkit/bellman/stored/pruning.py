"""Skip the actions that cannot be best (after Hastings, 1976).

Since a pair's Q-factor was last computed, it can have risen by at most α times the largest rise of any value. If that
leaves it below the state's incumbent action, its row need not be read. The backup is the same as a full one.
"""

from typing import NamedTuple

import numpy as np

from mdpkit.bellman.operator import Backup, Rounding
from mdpkit.bellman.vectors import HostSpace
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.runtime.rounding import UNIT

_SHORTEST_ROW = 8  # shorter rows are read as quickly as they are ruled out
_LEAST_WORK = 50_000


class Ceilings(NamedTuple):
    ceiling: Floats
    """Plus `rise`, at least each pair's exact Q-factor."""
    known: bool
    """False until the first backup has filled in the ceilings."""
    rise: float
    margin: float
    """For the rounding of a Q-factor, relative to its size."""
    last_policy: Ints


def pays(mdp: MDP) -> bool:
    return mdp.n_pairs >= 2 * mdp.n_states and mdp.n_transitions >= max(_SHORTEST_ROW * mdp.n_pairs, _LEAST_WORK)


class Pruner:
    def __init__(self, mdp: MDP, space: HostSpace, rounding: Rounding) -> None:
        self._discount, self._space, self._cancelled = mdp.discount, space, rounding.cancelled_gain
        self._margin = 8 * ((rounding.depth + 16) * UNIT + rounding.mass)  # several times any backup's rounding
        self._ceiling, self._rise = np.empty(mdp.n_pairs), 0.0
        self.last: Backup | None = None
        """The backup made with the latest ceilings."""

    def ceilings(self, v: Floats) -> Ceilings:
        if (last := self.last) is None:
            return Ceilings(self._ceiling, False, 0.0, self._margin, np.zeros(len(v), np.int32))
        moved = self._space.range_of_difference(v, last.source)
        size = last.extent.largest + last.change.largest + moved.largest + abs(self._rise) + self._cancelled
        self._rise += self._discount * moved.high + self._margin * size
        return Ceilings(self._ceiling, True, self._rise, self._margin, last.policy)
