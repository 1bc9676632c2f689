"""A preconditioner for storage that can only multiply: several sweeps taken as one step."""

from collections.abc import Callable

from mdpkit.bellman.operator import Space, Vector

Step = Callable[[float, Vector, float, Vector, Vector], None]
"""(weight, y, sign, x, out): out ← weight·y + sign·αPx"""


class PolynomialSystem:
    """(I - (αP)^m)x = (I + αP + ... + (αP)^(m-1))r, for an even degree m.

    The power leaves fewer eigenvalues far from 0, and folds together those of a chain whose period divides m.
    """

    patience, exact = 100, False

    def __init__(self, space: Space, step: Step, like: Vector, degree: int = 2) -> None:
        self._space, self._step, self._degree = space, step, degree
        self._spare = space.combine((0, like))

    def transform(self, residual: Vector) -> Vector:
        out = self._space.combine((0, residual))
        self._step(1, residual, 1, residual, out)
        for _ in range(self._degree // 2 - 1):
            self._step(1, residual, 1, out, self._spare)
            self._step(1, residual, 1, self._spare, out)
        return out

    def apply(self, y: Vector, out: Vector) -> None:
        self._step(0, y, 1, y, self._spare)
        for _ in range(self._degree // 2 - 1):
            self._step(0, y, 1, self._spare, out)
            self._step(0, y, 1, out, self._spare)
        self._step(1, y, -1, self._spare, out)

    def recover(self, y: Vector) -> Vector:
        return y
