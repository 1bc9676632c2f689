"""A preconditioner for storage that can only multiply: two sweeps taken as one step."""

from collections.abc import Callable

from mdpkit.bellman.operator import Space, Vector

Step = Callable[[float, Vector, float, Vector, Vector], None]
"""(weight, y, sign, x, out): out ← weight·y + sign·αPx"""


class PolynomialSystem:
    """(I - (αP)²)x = (I + αP)r.

    The square leaves fewer eigenvalues far from 0, and folds together those of a chain of period 2.
    """

    patience, exact = 100, False

    def __init__(self, space: Space, step: Step, like: Vector) -> None:
        self._space, self._step = space, step
        self._spare = space.combine((0, like))

    def transform(self, residual: Vector) -> Vector:
        out = self._space.combine((0, residual))
        self._step(1, residual, 1, residual, out)
        return out

    def apply(self, y: Vector, out: Vector) -> None:
        self._step(0, y, 1, y, self._spare)
        self._step(1, y, -1, self._spare, out)

    def recover(self, y: Vector) -> Vector:
        return y
