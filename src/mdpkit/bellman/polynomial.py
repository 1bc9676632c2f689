"""A preconditioner for storage that can only multiply: several sweeps taken as one step."""

from typing import Protocol

from mdpkit.bellman.operator import Space, Vector


class Splitting(Protocol):
    """(I - αP)x = r, rewritten as x = z + Jx with a contraction J."""

    @property
    def finest(self) -> float:
        """The smallest reduction of a residual that its precision allows."""

    def enter(self, residual: Vector) -> Vector:
        """z, in the splitting's own units and precision."""

    def step(self, weight: float, y: Vector, sign: float, x: Vector, out: Vector) -> object:
        """out ← weight·y + sign·Jx"""

    def leave(self, x: Vector) -> Vector:
        """x, back in the operator's units and precision."""


class PlainSplitting:
    """The parts of the splitting with J = αP and z = r."""

    finest = 0.0

    def enter(self, residual: Vector) -> Vector:
        return residual

    def leave(self, x: Vector) -> Vector:
        return x


class PolynomialSystem:
    """(I - J^m)x = (I + J + ... + J^(m-1))z, for an even m.

    The power leaves few eigenvalues far from 0, and folds together those of a chain whose period divides m.
    """

    def __init__(self, space: Space, splitting: Splitting, degree: int) -> None:
        self._space, self._splitting, self._degree = space, splitting, degree
        self.finest = splitting.finest

    def transform(self, residual: Vector) -> Vector:
        z = self._splitting.enter(residual)
        total, self._spare = self._space.combine((1, z)), self._space.combine((0, z))
        for _ in range(self._degree - 1):
            self._splitting.step(1, z, 1, total, self._spare)
            total, self._spare = self._spare, total
        return total

    def apply(self, y: Vector, out: Vector) -> None:
        power = y
        for left in reversed(range(1, self._degree)):
            self._splitting.step(0, y, 1, power, power := self._spare if left % 2 else out)
        self._splitting.step(1, y, -1, power, out)

    def recover(self, y: Vector) -> Vector:
        return self._splitting.leave(y)
