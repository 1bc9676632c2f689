"""Enhanced policy iteration (Bertsekas and Yu, 2012): their equations 2.8 and 2.9, written out in docs/learning.md."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from mdpkit.bellman.capabilities import Capability
from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method
from mdpkit.policy.exploration import at_step

Sweeps: TypeAlias = float | Sequence[float] | Callable[[int], float]
"""m: a whole number or `math.inf`; a list of them, whose last goes on for ever; or a function of the iteration."""

NEEDS = frozenset({Capability.CONTRACTION, Capability.MAXIMUM, Capability.STORED_ROWS})


def enhanced_policy_iteration(
    operator: Operator, v: Vector, goal: Goal, sweeps: Sweeps | None = None, exploration: Any = "greedy"
) -> Iterator[Backup]:
    """Q ← F^m Q with J and ν fixed, then J ← max Q. It converges for any start, any m and any ν.

    The first of the m sweeps sees J itself, and the last, with the maximum that follows it, is a backup.
    """
    stopping, alpha = operator.stopping(), operator.discount
    given = at_step(exploration, 0)
    nu, schedule = stopping.exploration(given), _schedule(sweeps)
    may_lower = not goal.warm
    backup = operator.backup(v)
    yield backup
    for iteration, m in enumerate(schedule):
        if (now := at_step(exploration, iteration)) is not given:
            given, nu = now, stopping.exploration(now)
        J = backup.value
        if may_lower and m != 1:  # from above, stopping is always best, and the sweeps would do nothing
            J = operator.shifted(J, alpha / (1 - alpha) * backup.change.low)
            may_lower = False
        if m in (None, math.inf):
            target = max(backup.change.radius / 10 if m is None else 0, goal.residual)
            most = _enough(target, backup, alpha)
        else:
            target, most = 0.0, m - 1
        W, done = J, 0
        while done < most and not goal.expired():
            W, change, made = stopping.sweep(J, backup.policy, nu, W, min(most - done, 1 + done))
            done += made
            if change.largest == 0 or change.radius < target:
                break
        backup = operator.backup(W)
        yield backup


def _enough(target: float, backup: Backup, alpha: float) -> int:
    """Sweeps after which only rounding could keep the change above the target."""
    return math.ceil(math.log(target / (2 * backup.change.largest / (1 - alpha) + 2 * target), alpha)) if alpha else 1


def _schedule(sweeps: Any) -> Iterator[Any]:
    """m for each iteration. None means until the change is a tenth."""
    if callable(sweeps):
        return map(_checked, map(sweeps, itertools.count()))
    given = list(sweeps) if np.iterable(sweeps) else []
    listed = list(map(_checked, given or [sweeps]))
    return itertools.chain(listed, itertools.repeat(listed[-1]))


def _checked(m: Any) -> Any:
    whole = isinstance(m, numbers.Integral) and int(m) > 0
    if not (m is None or whole or (isinstance(m, float) and m == math.inf)):
        raise ValueError(
            f"sweeps must be a whole number from 1 up, math.inf, or a list or a function of them; got {m!r}."
        )
    return m


METHOD = Method(enhanced_policy_iteration, NEEDS, options=("sweeps", "exploration"))
