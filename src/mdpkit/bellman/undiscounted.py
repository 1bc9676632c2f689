"""An operator with a discount of 1, made fit for the methods that were written for a discount below it.

Backups stay exact. Only a policy's linear system is given a discount λ just below 1, so that it has a solution even if
the policy never ends: v ← v + (I - λP)⁻¹(Tv - v) is λ-policy iteration (Bertsekas and Ioffe, 1996). The next residual
keeps about (1 - λ) times the step, and λ rises whenever that is what holds it up.
"""

import math

from mdpkit.bellman.operator import Backup, Chain, Operator, Vector
from mdpkit.runtime.jit import Array, Floats

_FIRST_GAP, _LEAST_GAP, _SHRINK = 3e-4, 1e-13, 100
_PATIENCE = 5  # backups without progress, after which a smaller share of the residual counts
_FEW = 20  # states


class Undiscounted:
    def __init__(self, inner: Operator, *, lazy: bool = False) -> None:
        """A `lazy` backup goes only half way, which lets value iteration settle on a periodic chain."""
        self._inner, self._lazy, self.share = inner, lazy, 0.5 if lazy else 1.0
        self.discount, self.space, self.notes = 1.0, inner.space, inner.notes
        self.has_terminals, self.few_actions, self.work = inner.has_terminals, inner.few_actions, inner.work
        self._zeros = self.space.combine((0, inner.vector(None)))
        self._acting = self.space.combine((1, inner.shifted(self._zeros, 1.0)), (-1, inner.shifted(self._zeros, 0.0)))
        self._chain: Chain | None = None
        self._last: Vector | None = None
        self._record, self._waited = math.inf, 0
        self.gap = _FIRST_GAP
        """1 - λ"""
        self.tilt = 0.0
        """Added to every pair's gain."""

    @property
    def exhausted(self) -> bool:
        """Whether λ can rise no further."""
        return self.gap <= _LEAST_GAP

    def vector(self, values: Floats | None) -> Vector:
        return self._inner.vector(values)

    def to_numpy(self, vector: Vector) -> Array:
        return self._inner.to_numpy(vector)

    def shifted(self, v: Vector, shift: float) -> Vector:
        return self._inner.shifted(v, shift)

    def sharpen(self) -> None:
        self._inner.sharpen()

    def chain(self) -> Chain:
        if self._chain is None:
            self._chain = self._inner.chain()
            self._chain.set_discount(1 - self.gap)
        return self._chain

    def backup(self, v: Vector, times: int = 1) -> Backup:
        space = self.space
        if not self.has_terminals:  # only differences matter, and a large constant would drown them
            extent = space.range_of_difference(v, self._zeros)
            v = space.combine((1, v), plus=-(extent.low + extent.high) / 2)
        backup = self._inner.backup(v)
        if self.tilt or self._lazy:
            terms = (self.share, backup.value), (1 - self.share, v), (self.share * self.tilt, self._acting)
            value = space.combine(*terms)
            backup = backup._replace(value=value, change=space.range_of_difference(value, v))
        step = 0.0 if self._last is None else space.range_of_difference(v, self._last).radius
        residual = backup.change.radius
        self._record, self._waited = (residual, 0) if residual < self._record / 2 else (self._record, self._waited + 1)
        share = 1 / 4 if self._waited < _PATIENCE else 1 / 100
        if self._chain and not self.exhausted and self.gap * step > share * residual > 0:
            self.gap, self._record = max(self.gap / _SHRINK, _LEAST_GAP), math.inf
            self._chain.set_discount(1 - self.gap)
        self._last = v
        return backup

    def gauss_seidel(self, v: Vector, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Vector:
        v = self.shifted(v, shift)
        if self.has_terminals:
            return self._inner.gauss_seidel(v, 0.0, self.tilt, threshold)
        # The average gain must come off each step, and any error in it piles up along a sweep. It is known well only
        # where Tv - v stays at its least in nearly all states, which is also when news travels slowly without sweeps.
        backup = self._inner.backup(v)
        excess = self.space.combine((1, backup.value), (-1, v), plus=-backup.change.low)
        known = self.space.dots(excess, self._acting)[0] <= _FEW * backup.change.radius
        return self._inner.gauss_seidel(v, 0.0, -backup.change.low, threshold) if known else v
