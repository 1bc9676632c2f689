"""An operator with a discount of 1, made fit for the methods that were written for a discount below it.

Backups stay exact. Only a policy's linear system is given a discount λ just below 1, so that it has a solution even if
the policy never ends: v ← v + (I - λP)⁻¹(Tv - v) is λ-policy iteration (Bertsekas and Ioffe, 1996). The next residual
keeps about (1 - λ) times the step, and λ rises whenever that is what holds it up.
"""

import math

from mdpkit.bellman.operator import Backup, Chain, LazyPolicy, Operator, Vector
from mdpkit.bellman.stalling import Stall
from mdpkit.runtime.jit import Array, Floats

# Only speed rests on these.
_FIRST_GAP = 3e-4  # 1 - λ at first
_LEAST_GAP = 1e-13  # nearer to 1, the linear system is singular to float64
_SHRINK = 100  # the factor by which the gap falls at a time
_PATIENCE = 5  # backups without progress, after which λ rises more readily
_SHARE, _SHARE_WHEN_STALLED = 1 / 4, 1 / 100  # of the residual that must be λ's doing for it to rise
_FEW_STATES = 20


class Undiscounted(Operator):
    def __init__(self, inner: Operator, *, damped: bool = False) -> None:
        """A `damped` backup goes only half way, which lets value iteration settle on a periodic chain."""
        self._inner = inner
        self.discount = 1.0
        self.space, self.notes, self.work = inner.space, inner.notes, inner.work
        self.has_terminals, self.gauss_seidel_pays = inner.has_terminals, inner.gauss_seidel_pays
        self.near_search_pays = inner.near_search_pays
        self._zeros = self.space.combine((0, inner.vector(None)))
        self._acting = self.space.combine((1, inner.shifted(self._zeros, 1.0)), (-1, inner.shifted(self._zeros, 0.0)))
        self._chain: Chain | None = None
        self._last: Vector | None = None
        self._stall = Stall(factor=2)
        self.step_size = 0.5 if damped else 1.0
        self.gap = _FIRST_GAP
        """1 - λ"""
        self.bonus = 0.0
        """Added to every pair's reward."""

    @property
    def exhausted(self) -> bool:
        """Whether λ can rise no further."""
        return self.gap <= _LEAST_GAP

    def vector(self, values: Floats | None) -> Vector:
        return self._inner.vector(values)

    def to_numpy(self, vector: Vector) -> Array:
        return self._inner.to_numpy(vector)

    def to_policy(self, policy: Vector) -> LazyPolicy:
        return self._inner.to_policy(policy)

    def shifted(self, v: Vector, shift: float) -> Vector:
        return self._inner.shifted(v, shift)

    def sharpen(self) -> None:
        self._inner.sharpen()

    def search_nearby(self, wanted: bool) -> None:
        self._inner.search_nearby(wanted)

    def audit(self) -> None:
        self._inner.audit()

    def chain(self) -> Chain:
        if self._chain is None:
            self._chain = self._inner.chain()
            self._chain.set_discount(1 - self.gap)
        return self._chain

    def backup(self, v: Vector, times: int = 1) -> Backup:
        space, size = self.space, self.step_size
        if not self.has_terminals:  # only differences matter, and a large constant would drown them
            extent = space.range_of_difference(v, self._zeros)
            v = space.combine((1, v), plus=-(extent.low + extent.high) / 2)
        backup = self._inner.backup(v)
        if self.bonus or size < 1:
            value = space.combine((size, backup.value), (1 - size, v), (size * self.bonus, self._acting))
            backup = backup._replace(value=value, change=space.range_of_difference(value, v))
        self._raise_lambda_if_needed(v, backup.change.radius)
        return backup

    def _raise_lambda_if_needed(self, v: Vector, residual: float) -> None:
        step = 0.0 if self._last is None else self.space.range_of_difference(v, self._last).radius
        self._last = v
        share = _SHARE if self._stall.update(residual) < _PATIENCE else _SHARE_WHEN_STALLED
        if self._chain and not self.exhausted and self.gap * step > share * residual > 0:
            self.gap = max(self.gap / _SHRINK, _LEAST_GAP)
            self._stall.record = math.inf
            self._chain.set_discount(1 - self.gap)

    def gauss_seidel(self, v: Vector, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Vector:
        v = self.shifted(v, shift)
        if self.has_terminals:
            return self._inner.gauss_seidel(v, 0.0, self.bonus, threshold)
        # The average reward must come off each step, and any error in it piles up along a sweep. It is known well only
        # where Tv - v stays at its least in all but a few states, which is also when values spread slowly otherwise.
        backup = self._inner.backup(v)
        excess = self.space.combine((1, backup.value), (-1, v), plus=-backup.change.low)
        known = self.space.dots(excess, self._acting)[0] <= _FEW_STATES * backup.change.radius
        return self._inner.gauss_seidel(v, 0.0, -backup.change.low, threshold) if known else v
