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

_MOST_PATIENCE = 3  # after a few failures, what progress there is goes back to be certified
_FIRST_SWEEPS, _SWEEPS_TO_JUDGE = 2, 4


class Correction:
    """One such solve, for the policy that `chain` follows. Improve it by any of the methods, then take `result`."""

    def __init__(self, operator: Operator, chain: Chain, backup: Backup, expired: Callable[[], bool]) -> None:
        self._chain, self._space, self._source, self._expired = chain, chain.space, backup.source, expired
        gap = 1 - chain.discount
        constant = backup.change.nearest_zero  # shared by all states, and so solved by a division
        self._shift = constant / gap if operator.discount < 1 else 0.0
        self._rhs = self._space.combine((1, backup.value), (-1, backup.source), plus=-constant)

        size = backup.extent.largest
        noise = min(backup_error(backup.rounding, operator.discount, size, size) / 3, 16 * UNIT * size)
        if backup.change.radius * gap < 16 * noise:
            # Correcting for noise would move each recurrent class by noise/(1-α), and flip ties between them forever.
            self._rhs *= abs(self._rhs) > noise
        self._x = self._rhs
        self.radius = backup.change.radius
        """Of the residual."""
        self.sweeps = 0
        # Sweeps may stall at first. Giving up on them is dear where Gauss-Seidel sweeps follow.
        self._fair_trial = max(_SWEEPS_TO_JUDGE, operator.gauss_seidel_pays * 1.4 / chain.cost)
        self._finest = self.radius * min(0.1, 64 * UNIT * (1 + backup.rounding.depth) / gap)

    def result(self) -> Vector:
        return self._space.combine((1, self._source), (1, self._x), plus=self._shift, out=self._x)

    def solve_directly(self) -> bool:
        """Whether the chain was small enough for that."""
        if (x := self._chain.solve_directly(self._rhs)) is not None:
            self._x, self.radius = x, 0.0
        return x is not None

    def wants(self, target: float) -> bool:
        """Whether there is still work, and time, to bring the radius down to `target`."""
        return self.radius > max(target, self._finest) and not self._expired()

    def sweep(self, target: float, most: float = math.inf, slowest: float = math.inf) -> Self:
        """Sweep down to `target`; but stop after `most` sweeps, or when one keeps over `slowest` of the residual."""
        times, end = _FIRST_SWEEPS, self.sweeps + most
        while self.wants(target) and self.sweeps + 1 <= end:
            before = self.radius
            made, times = 0, int(min(times, end - self.sweeps))
            while made < times and self.wants(target):
                spare = self._space.combine((1, self._x)) if self._x is self._rhs else self._x
                self._x, change, more = self._chain.sweep(self._rhs, spare, times - made)
                self.radius, made = change.radius, made + more
            self.sweeps += made
            rate = (self.radius / before) ** (1 / max(made, 1))
            if rate == 0 or (rate > slowest and self.sweeps >= self._fair_trial):
                break
            needed = math.log(max(target, self._finest) / self.radius) / math.log(rate) if rate < 1 else math.inf
            times = max(1, math.ceil(min(needed, self.sweeps, max(self._fair_trial - self.sweeps, 0) or math.inf)))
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
        """Aim for `target` by preconditioned BiCGStab. Where that fails, sweeps of equal cost guarantee progress.

        If the order of the states is `on_trial` and fails, the solve ends there.
        """
        caution, patience = 0.5, 1.0
        while self.wants(max(target, good_enough)) and patience < _MOST_PATIENCE:
            system, before = self._chain.precondition(self._source), self.radius
            step, reached = self._step(system, caution * max(target, self._finest), patience)
            if not reached:
                self._chain.reorder()
                if on_trial:
                    break
            self._try(step)
            if self.radius < before / 2:
                continue
            if reached and caution > 1e-9:
                caution /= 30  # the preconditioned residual can understate the true one
                self.sweep(target, most=1)
            else:
                self.sweep(target, most=4 * system.patience * patience)
                patience *= 1.5
        return self

    def _step(self, system: System, target: float, patience: float) -> tuple[Vector, bool]:
        """An x from BiCGStab, and whether it claims to have reached the target."""
        space, x, residual = self._space, self._x, self._rhs
        if x is not self._rhs:  # otherwise it starts from 0, which needs no sweep to find the residual
            residual = self._chain.sweep(self._rhs, space.combine((1, x)), 1)[0]
            space.combine((1, residual), (-1, x), out=residual)
        reduction = max(target / self.radius, 64 * UNIT)
        step, reached = bicgstab(space, system, residual, reduction, int(system.patience * patience), self._expired)
        return step if x is self._rhs else space.combine((1, step), (1, x), out=step), reached

    def _try(self, x: Vector) -> None:
        x, change, _ = self._chain.sweep(self._rhs, x, 1)
        if change.radius < self.radius:
            self._x, self.radius = x, change.radius
