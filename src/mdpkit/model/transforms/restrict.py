"""Some of a model's states as a model of their own, given bounds on the values of the others."""

import dataclasses

import numpy as np

from mdpkit.model.mdp import MDP
from mdpkit.model.rows import entries_of, expected_payoffs
from mdpkit.model.transforms.collapse import regrouped
from mdpkit.runtime.jit import Floats, Ints, frozen
from mdpkit.runtime.rounding import UNIT

NEGLIGIBLE = 1e-280
"""An error that is allowed whatever the value, since float64 has few digits for smaller numbers."""

# Soundness rests on these.
_SAFETY = 1 + 2.0**-20  # covers the roundings in widening a bound
_UNDERFLOW = 1e-300
_WORST_REWARD = -1e30  # in place of a worse one, after scaling: so far below any value that neither is ever chosen


class Restricted:
    """A move to any other state ends the process, and pays that state's lower bound. Values are times `scale`.

    A pair that risks an infinite loss is left out. Payoffs of one `sign` let errors stay relative, and allow a `scale`.
    With None for `states`, it is the model itself.
    """

    def __init__(self, mdp: MDP, states: Ints | None, bounds: Floats, sign: int, scale: float = 1.0) -> None:
        self.states = np.arange(mdp.n_states) if states is None else states
        self.scale, self._original = scale, mdp
        self._pairs: Ints | None = None
        self._relative_gap = self._underflow = self.gap = 0.0
        """The widest between the bounds of a state outside that these lead to."""
        self.unpaid = 0.0
        """The most that one of those may be worth, if a move to it pays nothing."""
        if states is None:
            self.mdp = mdp
            return
        pairs, owner = entries_of(mdp.first_pair, states)
        place = np.full(mdp.n_states, len(states))
        place[states] = np.arange(len(states))
        while True:
            counts = np.bincount(owner, minlength=len(states) + 1)
            part = regrouped(mdp, pairs, counts, place, np.zeros(len(counts)))
            exits = np.flatnonzero((part.rows.successor == len(states)) & (part.rows.probability > 0))
            row = part.rows.row_at(exits)
            entries = exits - part.rows.first[row].astype(np.int64) + mdp.rows.first[pairs[row]].astype(np.int64)
            low, high = bounds[mdp.rows.successor[entries]].T
            if np.isfinite(low).all():
                break
            pairs, owner = (np.delete(array, row[np.isinf(low)]) for array in (pairs, owner))
        self._pairs = pairs
        self.gap = float((high - low).max(initial=0))
        self.unpaid = float(high.max(where=np.abs(low) < NEGLIGIBLE, initial=0))
        relative = (np.maximum(high - low - NEGLIGIBLE, 0) / np.maximum(np.abs(low), _UNDERFLOW)).max(initial=0)
        self._relative_gap = float(relative) if sign and relative < 1 else np.inf
        self.mdp = self._paying(part, exits, low)

    def _paying(self, part: MDP, exits: Ints, worth: Floats) -> MDP:
        payoff = np.zeros(part.n_transitions)
        payoff[exits] = part.discount * worth
        future, cancelled = expected_payoffs(part.rows, payoff)
        reward = part.reward + future
        opposed = np.sign(part.reward) * np.sign(future) < 0
        cancelled += part.cancelled_reward + 2 * np.minimum(abs(part.reward), abs(future)).max(where=opposed, initial=0)
        self._underflow = _UNDERFLOW if worth.any() else 0.0
        if self.scale != 1:
            reward = np.maximum(reward, _WORST_REWARD / self.scale) * self.scale
        return dataclasses.replace(
            part,
            reward=frozen(reward),
            largest_reward=float(np.abs(reward).max()),
            cancelled_reward=float(cancelled * self.scale),
            extra_roundings=part.extra_roundings + int(worth.any()),  # the product and the sum above
        )

    def widened(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Bounds for `states` in the original model, from bounds in this one."""
        if self._pairs is None:
            return low, high
        low, high = low[:-1] / self.scale, high[:-1] / self.scale
        more: float | Floats = self.gap
        if self.gap and self._relative_gap < np.inf:
            more = np.minimum(more, (self._relative_gap + UNIT) * np.abs(high) + NEGLIGIBLE)
        if self.gap:
            high = high + (_SAFETY * more + 2 * UNIT * np.abs(high))
        return low - self._underflow, high + self._underflow

    def choices(self, choice: Ints) -> Ints:
        """For `states` in the original model, from a policy in this one."""
        if self._pairs is None:
            return choice
        original: Ints = self._pairs[self.mdp.first_pair[:-2] + choice[:-1]] - self._original.first_pair[self.states]
        return original
