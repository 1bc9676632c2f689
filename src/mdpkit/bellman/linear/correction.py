"""Move v towards the value of its greedy policy, by solving (I - αP)x = Tv - v for the correction x.

Solving for the correction, not the value, makes each round an iterative refinement of the one before. Residuals are
measured by their radius (half their span), because the certificate removes a constant for free.
"""

import math
from collections.abc import Callable
from typing import Self

from mdpkit.bellman.certificate import backup_error
from mdpkit.bellman.linear.krylov import PlainSystem, bicgstab
from mdpkit.bellman.operator import Backup, Chain, Operator, System, Vector
from mdpkit.runtime.rounding import UNIT

# Only speed rests on these: whatever a correction achieves, the next backup certifies it.
_FIRST_SWEEPS = 2  # before the rate of convergence is first measured
_SWEEPS_TO_JUDGE = 4  # at least, before a chain counts as slow
_GAUSS_SEIDEL_COST = 1.4  # in backups; where they would follow, plain sweeps get that much time to prove themselves
_SLOW_SWEEP = 0.8  # the share of the residual that a sweep must leave, in a full solve, for BiCGStab to take over
_PATIENCE_GROWTH, _MOST_PATIENCE = 1.5, 3  # after a few failures, BiCGStab has had its chance
_CAUTION_GROWTH, _MOST_CAUTION = 30, 1e-9  # how much further it aims, where its own residual was misleading
_SWEEPS_PER_STEP = 4  # cost as much as one of its steps
_NOISE, _FINEST = 16, 64  # roundings, below which a residual means nothing, and a reduction cannot be had


class Correction:
    """One such solve, for the policy that `chain` follows. Improve it by any of the methods, then take `result`."""

    def __init__(self, operator: Operator, chain: Chain, backup: Backup, expired: Callable[[], bool]) -> None:
        self._chain, self._space, self._expired = chain, chain.space, expired
        self._source = backup.source
        gap = 1 - chain.discount
        constant = backup.change.nearest_zero  # shared by all states, and so solved by a division
        self._shift = constant / gap if operator.discount < 1 else 0.0
        self._rhs = self._space.combine((1, backup.value), (-1, backup.source), plus=-constant)

        size = backup.extent.largest
        noise = min(backup_error(backup.rounding, operator.discount, size, size) / 3, _NOISE * UNIT * size)
        if backup.change.radius * gap < _NOISE * noise:
            # Correcting for noise would move each recurrent class by noise/(1-α), and flip ties between them forever.
            self._rhs *= abs(self._rhs) > noise
        self._x = self._rhs
        self.radius = backup.change.radius
        """Of the residual."""
        self.sweeps = 0
        self._fair_trial = max(_SWEEPS_TO_JUDGE, _GAUSS_SEIDEL_COST / chain.cost if operator.gauss_seidel_pays else 0)
        self._finest = self.radius * min(0.1, _FINEST * UNIT * (1 + backup.rounding.depth) / gap)

    def result(self) -> Vector:
        return self._space.combine((1, self._source), (1, self._x), plus=self._shift, out=self._x)

    def solve(self, target: float) -> Self:
        """Reach `target` by whatever it takes."""
        return self if self.solve_directly() else self.sweep(target, slowest=_SLOW_SWEEP).krylov(target)

    def solve_directly(self, *, last_resort: bool = False) -> bool:
        """Whether the chain agreed to."""
        if (x := self._chain.solve_directly(self._rhs, last_resort=last_resort)) is not None:
            self._x, self.radius = x, 0.0
        return x is not None

    def wants(self, target: float) -> bool:
        """Whether there is still work, and time, to bring the radius down to `target`."""
        return self.radius > max(target, self._finest) and not self._expired()

    def sweep(self, target: float, most: float = math.inf, slowest: float = math.inf) -> Self:
        """Sweep down to `target`; but stop after `most` sweeps, or when one keeps over `slowest` of the residual."""
        times, end = _FIRST_SWEEPS, self.sweeps + most
        while self.wants(target) and self.sweeps + 1 <= end:
            before, made = self.radius, 0
            times = int(min(times, end - self.sweeps))
            while made < times and self.wants(target):
                spare = self._space.combine((1, self._x)) if self._x is self._rhs else self._x
                self._x, change, more = self._chain.sweep(self._rhs, spare, times - made)
                self.radius = change.radius
                made += more
            self.sweeps += made
            rate = (self.radius / before) ** (1 / max(made, 1))
            if rate == 0 or (rate > slowest and self.sweeps >= self._fair_trial):
                break
            # Look again when the target should be reached, when the sweeps have doubled, or when the trial ends.
            needed = math.log(max(target, self._finest) / self.radius) / math.log(rate) if rate < 1 else math.inf
            left_of_trial = self._fair_trial - self.sweeps if self.sweeps < self._fair_trial else math.inf
            times = max(1, math.ceil(min(needed, self.sweeps, left_of_trial)))
        return self

    def accelerate(self, target: float) -> Self:
        """Aim for `target` by BiCGStab without a preconditioner, for as long as that goes quickly."""
        for caution in (1 / 2, 1 / 60, 1 / 2000):  # the 2-norm can understate a few states' residuals
            if not self.wants(target):
                break
            step, reached = self._step(PlainSystem(self._chain, self._rhs), caution * max(target, self._finest), 1)
            self._try(step)
            if not reached:
                break
        return self

    def krylov(self, target: float, good_enough: float = 0.0, *, on_trial: bool = False) -> Self:
        """Aim for `target` by preconditioned BiCGStab. Where that fails, sweeps or elimination take over.

        If the order of the states is `on_trial` and fails, the solve ends there.
        """
        caution, patience = 0.5, 1.0
        while self.wants(max(target, good_enough)) and patience < _MOST_PATIENCE:
            system, before = self._chain.precondition(self._source), self.radius
            step, reached = self._step(system, caution * max(target, self._finest), patience)
            if not reached:
                self._chain.reorder()
                if on_trial:
                    return self
            self._try(step)
            if self.radius < before / 2:
                continue
            if reached and caution > _MOST_CAUTION:
                caution /= _CAUTION_GROWTH  # the preconditioned residual can understate the true one
                self.sweep(target, most=1)
            else:
                self.sweep(target, most=_SWEEPS_PER_STEP * system.patience * patience)
                patience *= _PATIENCE_GROWTH
        if self.wants(max(target, good_enough)):
            self.solve_directly(last_resort=True)
        return self

    def _step(self, system: System, target: float, patience: float) -> tuple[Vector, bool]:
        """An x from BiCGStab, and whether it claims to have reached the target."""
        space, x, residual = self._space, self._x, self._rhs
        if x is not self._rhs:  # otherwise it starts from 0, which needs no sweep to find the residual
            residual = self._chain.sweep(self._rhs, space.combine((1, x)), 1)[0]
            space.combine((1, residual), (-1, x), out=residual)
        reduction = max(target / self.radius, _FINEST * UNIT)
        step, reached = bicgstab(space, system, residual, reduction, int(system.patience * patience), self._expired)
        return step if x is self._rhs else space.combine((1, step), (1, x), out=step), reached

    def _try(self, x: Vector) -> None:
        x, change, _ = self._chain.sweep(self._rhs, x, 1)
        if change.radius < self.radius:
            self._x, self.radius = x, change.radius
