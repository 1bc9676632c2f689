"""Proven bounds on the expected total reward.

A small change between backups proves nothing without a discount. Instead the model is solved with a small charge δ on
every step, which gives an l with Tl > l, and with a small bonus, which gives a u with Tu < u. Then l ≤ V^μ ≤ V* ≤ u,
where μ is greedy for l, and u - l is about 2δ times the expected number of steps. Strict inequalities need every cycle
to lose, and every value to be finite, which `qualitative.py` has seen to.

Some policy may put off the end for very many steps at almost no loss. The bonus would then have to be smaller than
float64 allows. The states that such a policy wanders among have nearly one value: they form a plateau. In that case u
comes from a model that can only be worth more: it ends as soon as nearly the greatest possible value is assured, and
has each other plateau merged into one state.
"""

import math
from collections.abc import Generator, Iterator

import numpy as np

from mdpkit.bellman.certificate import Certificate, backup_error
from mdpkit.bellman.operator import Backup, Notes, Range
from mdpkit.bellman.stalling import Stall
from mdpkit.bellman.storage.choice import Storage
from mdpkit.bellman.undiscounted import Undiscounted
from mdpkit.methods.auto import adaptive
from mdpkit.methods.certifier import Certifier, Enclosure
from mdpkit.methods.goal import DEFAULT_TOL, Goal
from mdpkit.methods.method import Backups
from mdpkit.model.mdp import MDP
from mdpkit.model.transforms.collapse import Collapsed, ended_at, value_range, without_plateaus
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.rounding import UNIT

_CHARGE, _BONUS = -1, 1

# Soundness rests on these two.
_OWN_ROUNDINGS = 3  # in adding δ to a backup, and in taking Tv - v
_PROOF_SHARE = 0.75  # the residual must be below this share of δ; any share below 1 keeps the inequality strict

# The rest decide what to try and when to give up, and never what is claimed.
_FIRST_STEPS = 1000  # a guess at the expected number of steps
_FIRST_PATIENCE = 200  # how many backups a small residual may go without progress, before any bound is proven
_PATIENCE = 20  # the same, once a bound is proven
_PROGRESS = 1.01  # the residual must fall by this factor to count as progress
_LEAST_DELTA = 2.5  # δ is at least this many times the rounding error of a backup
_NEAR_ROUNDING = 250  # a residual below this many times that error may be stuck
_LOOSEST = 1e-4  # a default solve has not converged if rounding stops it above this share of the values
_PLATEAUS = (1e-4, 1e-2, 1, 100)  # the heights of plateau to try, as multiples of the error wanted

# A bonus has run away if it lifts the values by more than the sum of these two allowances.
_HOPELESS_ERRORS = 100  # times the error
_HOPELESS_STEPS = 1e6  # times δ


class TotalCertifier(Certifier):
    operator: Undiscounted
    stall_cause = "rounding, over policies that take too many steps to end,"

    def __init__(self, mdp: MDP, storage: Storage, notes: Notes | None) -> None:
        self._mdp, self._storage = mdp, storage
        self.operator = Undiscounted(storage.operator(mdp, notes=notes))

        payoffs = np.abs(mdp.reward)
        self._least_size = UNIT * float(payoffs.min(where=payoffs > 0, initial=1))  # what is "small" where V* is 0
        self._size = self._least_size
        self._delta = self._least_delta = self.gap = 0.0
        self._charged: Backup | None = None
        """The latest backup with a charge, or the one that proves the lower bound."""
        self._proven = False
        least, self._most = value_range(mdp)
        self._set_bounds(*(np.where(mdp.terminal, mdp.terminal_reward, x) for x in (least, self._most)))

    def backups(self, method: Backups, v: Floats, goal: Goal) -> Iterator[Backup]:
        """Both sides in turn, with an ever smaller δ, down to what rounding allows."""
        steps = float(_FIRST_STEPS)
        sharpened = False
        while True:
            low = yield from self._side(method, self.operator, v, goal, _CHARGE, steps)
            if low is None:
                if method is adaptive or self._charged is None:
                    break
                method, v = adaptive, self._charged.source
                continue
            method, v = adaptive, low
            at_floor = self._delta <= 2 * self._least_delta
            capped = self._capped(goal)
            operator = self.operator if capped is self._mdp else self._operator_of(capped, sharpened=sharpened)
            high = yield from self._side(method, operator, operator.vector(low), goal, _BONUS, steps)
            if high is not None:
                steps = max(2 * steps, self._spread / self._delta)
            else:
                if steps > _FIRST_STEPS:  # the first l is too coarse to show the plateaus
                    yield from self._over_plateaus(goal)
                steps *= _FIRST_STEPS
            if at_floor and sharpened:
                break
            if at_floor:
                self.operator.sharpen()
                sharpened = True
        if self._proven:
            yield from self._over_plateaus(goal)

    def _over_plateaus(self, goal: Goal) -> Iterator[Backup]:
        low, capped = self._low, self._capped(goal)
        wanted = goal.wanted_for(self._size) or DEFAULT_TOL * min(1, self._size)
        for share in _PLATEAUS:
            if self._spread <= wanted * max(share, 1):
                continue
            merged = without_plateaus(capped, low, wanted * share)
            if merged.mdp is not capped:
                operator = self._operator_of(merged.mdp, sharpened=True)
                start = operator.vector(merged.contracted(low))
                yield from self._side(adaptive, operator, start, goal, _BONUS, math.inf, merged)

    def _capped(self, goal: Goal) -> MDP:
        """With the states that come near the most that any can be worth turned into terminal ones, worth that."""
        top = ~self._mdp.terminal & (self._low >= self._most - goal.wanted_for(self._size))
        return ended_at(self._mdp, top, self._most) if top.any() else self._mdp

    def _operator_of(self, mdp: MDP, *, sharpened: bool) -> Undiscounted:
        operator = Undiscounted(self._storage.operator(mdp))
        if sharpened:
            operator.sharpen()
        return operator

    def _side(
        self,
        method: Backups,
        operator: Undiscounted,
        v: Floats,
        goal: Goal,
        sign: int,
        steps: float,
        merged: Collapsed | None = None,
    ) -> Generator[Backup, None, Floats | None]:
        """Solve with a charge or a bonus that would take this many steps to use up the error wanted.

        Returns the values, or None if rounding keeps them from being proved or a bonus makes them run away.
        """
        stall = Stall(_PROGRESS)
        operator.bonus = sign * self._delta
        for backup in method(operator, v, goal):
            residual, delta = backup.change.largest, abs(operator.bonus)
            size = max(backup.extent.largest, self._least_size)
            reach = size + residual + delta
            error = backup_error(backup.rounding, 1.0, reach, size) + _OWN_ROUNDINGS * UNIT * reach
            self._least_delta = _LEAST_DELTA * error
            fitting_delta = max(goal.wanted_for(size) / (2 * steps), self._least_delta, 1e-290)
            solved = residual + error < _PROOF_SHARE * delta and delta <= 4 * fitting_delta
            if sign == _CHARGE:
                self._size = size
                if solved or not self._proven:
                    self._charged = backup
            if solved:
                self._prove(backup.source if merged is None else merged.expanded(backup.source), sign)
                yield backup
                return backup.source  # type: ignore[no-any-return]
            self._delta = fitting_delta
            operator.bonus = sign * self._delta
            yield backup

            waited = stall.update(residual)
            stuck = stall.record < max(_NEAR_ROUNDING * error, _LOOSEST * size) or operator.exhausted
            if stuck and waited > (_PATIENCE if self._proven else _FIRST_PATIENCE):
                return None
            if sign == _BONUS and operator.space.range_of_difference(backup.value, v).high > self._hopeless(goal):
                return None
        return None

    def _hopeless(self, goal: Goal) -> float:
        error = max(goal.wanted_for(self._size), _LOOSEST * self._size)
        return _HOPELESS_ERRORS * error + _HOPELESS_STEPS * self._delta

    def _prove(self, bound: Floats, sign: int) -> None:
        if sign == _CHARGE:
            self._proven = True
            self._set_bounds(bound, self._high)
        else:
            self._set_bounds(self._low, np.minimum(self._high, bound))

    def _set_bounds(self, low: Floats, high: Floats) -> None:
        self._low, self._high = low, high
        self._spread = float((high - low).max()) / 2

    def certify(self, backup: Backup, goal: Goal) -> Certificate:
        assert self._charged is not None
        self._tolerance = goal.wanted_for(self._size)
        self.gap = self._delta / 4 / max(self._tolerance, 1e-300)
        spread = self._spread + 4 * UNIT * (self._size + self._spread)
        bounds = self._low, self._charged.value, self._high
        return Certificate(self._charged, Range(0.0, 0.0), self._size, 0.0, spread, bounds)

    def near_rounding(self, certificate: Certificate, goal: Goal) -> bool:
        return False  # each side watches for that itself

    def good_enough(self, certificate: Certificate) -> bool:
        return certificate.error_bound <= _LOOSEST * certificate.size

    def enclosure(self, certificate: Certificate) -> Enclosure:
        assert certificate.bounds is not None
        low, latest, high = certificate.bounds
        error = certificate.error_bound
        if error > self._tolerance and not self.good_enough(certificate):  # the upper bound is the loose one
            return Enclosure(low, latest.clip(low, high), high, certificate.offset, 2 * error)
        return Enclosure(low, (low + high) / 2, high, certificate.offset, error)
