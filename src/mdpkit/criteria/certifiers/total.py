"""The expected total reward until the process ends, with a discount of 1.

A small change between backups proves nothing here. Instead the model is solved with a small charge δ on every step,
which gives an l with Tl > l, and with a small bonus, which gives a u with Tu < u. Then l ≤ V^μ ≤ V* ≤ u, where μ is
greedy for l, and u - l is about 2δ times the expected number of steps. Strict inequalities need every cycle to lose,
so cycles that pay nothing are collapsed first, and those that gain are refused.

Where a policy can dawdle for ages at almost no loss, no bonus is small enough. The states among which it dawdles have
nearly one value, and u then comes from a model that can only be worth more: one that ends as soon as nearly the
greatest possible value is assured, and has each other such plateau merged.
"""

import math
from collections.abc import Generator, Iterator
from functools import cached_property

import numpy as np

from mdpkit.bellman.certificate import Certificate, backup_error
from mdpkit.bellman.operator import Backup, Notes, Range
from mdpkit.bellman.storage.choice import operator_of
from mdpkit.bellman.undiscounted import Undiscounted
from mdpkit.criteria.certifiers.cycles import check_cycles
from mdpkit.methods.auto import adaptive
from mdpkit.methods.certifier import Answer, Discounted, Method
from mdpkit.methods.goal import DEFAULT_TOL, Goal
from mdpkit.model.mdp import MDP
from mdpkit.model.transforms.collapse import Collapsed, ended_at, value_range, without_free_cycles, without_plateaus
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.rounding import UNIT

_FIRST_STEPS = 1000  # a guess at the expected number of steps
_PATIENCE = 20  # backups without progress, once the residual is small; more before there is any bound
_MARGIN = 2.5  # the least δ, in rounding errors of a backup
_LOOSEST = 1e-4  # relative to the values: a default solve that rounding stops above this has not converged
_PLATEAUS = (1e-4, 1e-2, 1, 100)  # their heights, relative to the error wanted


class Total(Discounted):
    name = "total"
    operator: Undiscounted

    def __init__(self, mdp: MDP, threads: int | None, notes: Notes | None) -> None:
        self._collapsed, self._threads = without_free_cycles(mdp), threads
        check_cycles(self._collapsed, threads)
        self._mdp = smaller = self._collapsed.mdp
        self.operator = Undiscounted(operator_of(smaller, threads, notes if smaller is mdp else None))
        self.notes = self.operator.notes if smaller is mdp else None
        payoffs = np.abs(mdp.reward)
        self._least_size = UNIT * float(payoffs.min(where=payoffs > 0, initial=1))  # what is "small" where V* is 0
        self._size, self._delta, self._least_delta, self.gap = self._least_size, 0.0, 0.0, 0.0
        self._charged: Backup | None = None
        """The latest backup with a charge, or the one that proves the lower bound."""

        least, self._most = value_range(smaller)
        self._low, self._high = (
            np.where(smaller.terminal, smaller.terminal_reward, bound) for bound in (least, self._most)
        )
        self._proven = False

    def start(self, values: Floats | None) -> Floats:
        start: Floats = self.operator.vector(None if values is None else self._collapsed.contracted(values))
        return start

    def backups(self, method: Method, v: Floats, goal: Goal) -> Iterator[Backup]:
        """Both sides in turn, with an ever smaller δ, down to what rounding allows."""
        steps, sharp = float(_FIRST_STEPS), False
        while True:
            if (low := (yield from self._side(method, self.operator, v, goal, -1, steps))) is None:
                if method is adaptive or self._charged is None:
                    break
                method, v = adaptive, self._charged.source
                continue
            at_floor, method, v = self._delta <= 2 * self._least_delta, adaptive, low
            capped = self._capped(goal)
            operator = self.operator if capped is self._mdp else self._operator_of(capped, sharp=sharp)
            if (yield from self._side(method, operator, operator.vector(low), goal, 1, steps)) is not None:
                steps = max(2 * steps, self._spread / self._delta)
            else:
                if steps > _FIRST_STEPS:  # the first l is too coarse to show the plateaus
                    yield from self._over_plateaus(goal)
                steps *= _FIRST_STEPS
            if at_floor and sharp:
                break
            if at_floor:
                self.operator.sharpen()
                sharp = True
        if self._proven:
            yield from self._over_plateaus(goal)

    def _over_plateaus(self, goal: Goal) -> Iterator[Backup]:
        low, capped, wanted = self._low, self._capped(goal), self._wanted(goal)
        for height in (wanted * share for share in _PLATEAUS if self._spread > wanted * max(share, 1)):
            if (merged := without_plateaus(capped, low, height)).mdp is not capped:
                operator = self._operator_of(merged.mdp, sharp=True)
                start = operator.vector(merged.contracted(low))
                yield from self._side(adaptive, operator, start, goal, 1, math.inf, merged)

    def _capped(self, goal: Goal) -> MDP:
        """With the states that come near the most that any can be worth turned into terminal ones, worth that."""
        top = ~self._mdp.terminal & (self._low >= self._most - goal.wanted_for(self._size))
        return ended_at(self._mdp, top, self._most) if top.any() else self._mdp

    def _wanted(self, goal: Goal) -> float:
        return goal.wanted_for(self._size) or DEFAULT_TOL * min(1, self._size)

    def _operator_of(self, mdp: MDP, *, sharp: bool) -> Undiscounted:
        operator = Undiscounted(operator_of(mdp, self._threads))
        if sharp:
            operator.sharpen()
        return operator

    def _side(
        self,
        method: Method,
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
        record, waited, operator.tilt = math.inf, 0, sign * self._delta
        for backup in method(operator, v, goal):
            change, tilt = backup.change, operator.tilt
            size = max(backup.extent.largest, self._least_size)
            reach = size + change.largest + abs(tilt)
            error = backup_error(backup.rounding, 1.0, reach, size) + 3 * UNIT * reach
            solved = change.largest + error < 0.75 * abs(tilt) <= 3 * self._next_delta(goal, size, error, steps)
            if sign < 0:
                self._size, self._charged = size, backup if solved or not self._proven else self._charged
            self._least_delta = _MARGIN * error
            if solved:
                self._prove(backup.source if merged is None else merged.expanded(backup.source), sign)
            else:
                self._delta = self._next_delta(goal, size, error, steps)
                operator.tilt = sign * self._delta
            yield backup
            if solved:
                return backup.source  # type: ignore[no-any-return]
            record, waited = (change.largest, 0) if change.largest < record / 1.01 else (record, waited + 1)
            small = record < max(250 * error, _LOOSEST * size)
            if waited > _PATIENCE * (1 if self._proven else 10) and (small or operator.exhausted):
                return None
            if sign > 0 and operator.space.range_of_difference(backup.value, v).high > self._hopeless(goal):
                return None
        return None

    def _next_delta(self, goal: Goal, size: float, error: float, steps: float) -> float:
        return max(goal.wanted_for(size) / (2 * steps), _MARGIN * error, 1e-290)

    def _hopeless(self, goal: Goal) -> float:
        return 100 * max(goal.wanted_for(self._size), _LOOSEST * self._size) + 1e6 * self._delta

    def _prove(self, bound: Floats, sign: int) -> None:
        if sign < 0:
            self._low, self._proven = bound, True
        else:
            self._high = np.minimum(self._high, bound)
        vars(self).pop("_spread", None)

    @cached_property
    def _spread(self) -> float:
        return float((self._high - self._low).max()) / 2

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

    def answer(self, certificate: Certificate) -> Answer:
        assert certificate.bounds is not None
        low, latest, high = map(self._collapsed.expanded, certificate.bounds)
        middle, error = (low + high) / 2 if certificate.error_bound < math.inf else latest, certificate.error_bound
        if error > self._tolerance and not self.good_enough(certificate):
            middle, error = latest.clip(low, high), 2 * error  # the upper bound is the loose one
        choice = self._collapsed.policy(certificate.backup.policy)
        return Answer(low, middle, high, certificate.offset, error, choice)
