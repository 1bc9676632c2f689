"""BiCGStab (van der Vorst, 1992), on any operator's vectors."""

import math
from collections.abc import Callable

from mdpkit.bellman.operator import Chain, Space, System, Vector
from mdpkit.bellman.stalling import Stall

# Only speed rests on these.
_PROGRESS = 10  # the factor by which the residual must fall within the patience
_DIVERGED = 1e10  # growth of the residual past which the digits that matter are gone


class PlainSystem:
    """No preconditioner. It is enough where few modes are slow, such as a small leak to a terminal state."""

    patience, exact = 4, False

    def __init__(self, chain: Chain, like: Vector) -> None:
        self._chain, self._combine = chain, chain.space.combine
        self._zeros = self._combine((0, like))

    def transform(self, residual: Vector) -> Vector:
        return self._combine((1, residual))

    def apply(self, y: Vector, out: Vector) -> None:
        self._combine((1, y), (-1, self._chain.sweep(self._zeros, self._combine((1, y)), 1)[0]), out=out)

    def recover(self, y: Vector) -> Vector:
        return y


def bicgstab(
    space: Space, system: System, residual: Vector, reduction: float, patience: int, expired: Callable[[], bool]
) -> tuple[Vector, bool]:
    """An x that shrinks the residual of (I - αP)x = residual by `reduction`, in the preconditioned 2-norm.

    Also returns whether it got there. It stops early at a breakdown, or after `patience` steps that have not cut the
    residual to a tenth, so the caller must check x in any case.
    """
    combine, dots = space.combine, space.dots
    r = system.transform(residual)
    if system.exact:
        return system.recover(r), True
    shadow, p, y, v, t = (combine((weight, r)) for weight in (1, 1, 0, 0, 0))
    rho = first = left = dots(r, r)[0]  # squared norms
    enough, stall = first * reduction**2, Stall(factor=_PROGRESS**2, record=first)
    while stall.waited < patience:
        system.apply(p, v)
        alpha = _ratio(rho, dots(shadow, v)[0])
        if alpha == 0:
            break
        combine((1, r), (-alpha, v), out=r)
        left = dots(r, r)[0]
        if left <= enough:
            combine((1, y), (alpha, p), out=y)
            break
        system.apply(r, t)
        omega = _ratio(*dots(r, t))
        combine((1, y), (alpha, p), (omega, r), out=y)
        combine((1, r), (-omega, t), out=r)
        previous = rho
        rho, left = dots(shadow, r)
        if not enough < left < first * _DIVERGED**2 or expired():
            break
        stall.update(left)
        beta = _ratio(rho * alpha, previous * omega)
        if beta == 0:
            break
        combine((1, r), (beta, p), (-beta * omega, v), out=p)
    return system.recover(y), left <= enough


def _ratio(numerator: float, denominator: float) -> float:
    """0 at a breakdown."""
    ratio = numerator / denominator if denominator else 0.0
    return ratio if math.isfinite(ratio) else 0.0
