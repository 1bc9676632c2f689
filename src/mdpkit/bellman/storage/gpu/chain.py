"""One policy's transitions on the card."""

from collections.abc import Callable

import numpy as np

from mdpkit.bellman.linear.polynomial import PolynomialSystem, Step
from mdpkit.bellman.operator import Range, Vector
from mdpkit.bellman.storage.gpu.vectors import DeviceSpace

# Only speed rests on these.
_OUTCOMES_PER_STEP = 130  # of BiCGStab, for each state: enough sweeps to outweigh its own sums, and no more
_MOST_DEGREE = 32
_MOST_SWEEPS = 256  # between two looks at the clock


class DeviceChain:
    """`step_of(policy)` gives the step out ← weight·y + factor·Px."""

    scattered = False

    def __init__(
        self, step_of: Callable[[Vector], Step], space: DeviceSpace, discount: float, cost: float, row_length: float
    ) -> None:
        self._step_of, self.space, self.discount, self.cost = step_of, space, discount, cost
        self._degree = int(np.clip(2 * round(_OUTCOMES_PER_STEP / max(row_length, 1) / 2), 2, _MOST_DEGREE))
        self.steps = 0
        """Made so far."""
        self._policy: Vector | None = None
        self._plain_step: Step | None = None

    def set_discount(self, discount: float) -> None:
        self.discount = discount

    def follow(self, policy: Vector) -> float:
        changed = self.space.n if self._policy is None else self.space.count_changed(policy, self._policy)
        if changed:
            self._policy, self._plain_step = policy, None
        return min(changed / self.space.n, 1.0)

    def sweep(self, rhs: Vector, x: Vector, times: int) -> tuple[Vector, Range, int]:
        times, before = min(times, _MOST_SWEEPS), self.space.empty()
        for _ in range(times):
            self._step(1, rhs, 1, x, before)
            x, before = before, x
        return x, self.space.range_of_difference(x, before), times

    def solve_directly(self, rhs: Vector, *, last_resort: bool = False) -> None:
        return None

    def precondition(self, v: Vector) -> PolynomialSystem:
        return PolynomialSystem(self.space, self._step, like=v, degree=self._degree)

    def reorder(self) -> None:
        """Neither its sweeps nor its preconditioner depend on an order."""

    def _step(self, weight: float, y: Vector, sign: float, x: Vector, out: Vector) -> None:
        self.steps += 1
        self._plain_step = self._plain_step or self._step_of(self._policy)
        self._plain_step(float(weight), y, float(sign * self.discount), x, out)
