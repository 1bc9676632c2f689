"""Enhanced policy iteration (Bertsekas and Yu, 2012): equations 2.8 and 2.9."""

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.bellman.storage.stored.stopping import StoppingSweeps
from mdpkit.methods.goal import Goal
from mdpkit.policy.exploration import Exploration


class EnhancedPolicyIteration:
    """Q ← F^m Q with J and ν fixed, then J ← max Q. It converges for any start, any m and any ν.

    The first of the m sweeps sees J itself, and the last, with the maximum that follows it, is a backup.
    """

    def __init__(self, stopping: StoppingSweeps, sweeps: Any, exploration: Any, *, cold: bool) -> None:
        self._stopping, self._nu = stopping, Exploration.of(stopping.mdp, exploration)
        self._schedule, self._cold = _schedule(sweeps), cold

    def __call__(self, operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
        alpha, from_below = operator.discount, self._cold
        yield (backup := operator.backup(v))
        for m in self._schedule:
            J = backup.value
            if from_below and m != 1:  # from above, stopping is always best, and the sweeps would do nothing
                J, from_below = operator.shifted(J, alpha / (1 - alpha) * backup.change.low), False
            if m in (None, math.inf):
                target = max(backup.change.radius / 10 if m is None else 0, goal.residual)
                yield (
                    backup := operator.backup(self._evaluate(J, backup, _enough(target, backup, alpha), target, goal))
                )
            else:
                yield (backup := operator.backup(self._evaluate(J, backup, m - 1, 0.0, goal)))

    def _evaluate(self, J: Vector, backup: Backup, most: int, target: float, goal: Goal) -> Vector:
        W, done = J, 0
        while done < most and not goal.expired():
            W, change, made = self._stopping.sweep(J, backup.policy, self._nu, W, min(most - done, 1 + done))
            done += made
            if change.largest == 0 or change.radius < target:
                break
        return W


def _enough(target: float, backup: Backup, alpha: float) -> int:
    """Sweeps after which only rounding could keep the change above the target."""
    return math.ceil(math.log(target / (2 * backup.change.largest / (1 - alpha) + 2 * target), alpha)) if alpha else 1


def _schedule(sweeps: Any) -> Iterator[Any]:
    """m for each iteration; the last of a list goes on for ever. None means until the change is a tenth."""
    if callable(sweeps):
        return map(_checked, map(sweeps, itertools.count()))
    listed = list(map(_checked, sweeps if isinstance(sweeps, Iterable) and len(sweeps) else [sweeps]))  # type: ignore[arg-type]
    return itertools.chain(listed, itertools.repeat(listed[-1]))


def _checked(m: Any) -> Any:
    if m is not None and not (
        m == math.inf if isinstance(m, float) else isinstance(m, numbers.Integral) and int(m) > 0
    ):
        raise ValueError(
            f"sweeps must be a whole number from 1 up, math.inf, or a list or a function of them; got {m!r}."
        )
    return m
