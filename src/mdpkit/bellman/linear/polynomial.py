"""A preconditioner for storage that can only multiply: several sweeps taken as one step."""

from collections.abc import Callable

from mdpkit.bellman.operator import Space, Vector

Step = Callable[[float, Vector, float, Vector, Vector], None]
"""(weight, y, sign, x, out): out ← weight·y + sign·αPx"""


class PolynomialSystem:
    """(I - (αP)^m)x = (I + αP + ... + (αP)^(m-1))r, for an even m.

    The power leaves few eigenvalues far from 0, and folds together those of a chain whose period divides m.
    """

    patience, exact = 100, False

    def __init__(self, space: Space, step: Step, degree: int) -> None:
        self._space, self._step, self._degree = space, step, degree

    def transform(self, residual: Vector) -> Vector:
        total, self._spare = self._space.combine((1, residual)), self._space.combine((0, residual))
        for _ in range(self._degree - 1):
            self._step(1, residual, 1, total, self._spare)
            total, self._spare = self._spare, total
        return total

    def apply(self, y: Vector, out: Vector) -> None:
        power = y
        for left in reversed(range(1, self._degree)):
            self._step(0, y, 1, power, power := self._spare if left % 2 else out)
        self._step(1, y, -1, power, out)

    def recover(self, y: Vector) -> Vector:
        return y
