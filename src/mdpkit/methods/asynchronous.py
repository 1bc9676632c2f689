"""Asynchronous enhanced policy iteration, in the reduced space (Bertsekas, Abstract Dynamic Programming, 2.6.3)."""

import math
import time
from collections.abc import Callable, Iterator

from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.methods.enhanced import NEEDS
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method

# Only speed rests on these.
_LONGEST_STRETCH = 0.5  # seconds between certificates
_SWEEPS_PER_ACTION = 2  # there and back, after each improvement


def asynchronous_policy_iteration(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """Each thread of each rank improves and evaluates its own states, with whatever it has heard from the others.

    That converges in any order and with any delays. They meet only for a certificate, so the bits may vary by run.
    """
    stopping, alpha = operator.stopping(), operator.discount
    sweeps = 2 * math.ceil(_SWEEPS_PER_ACTION * stopping.actions_per_state)
    least_shift = -math.inf
    while True:
        backup = operator.backup(v)
        yield backup
        # From below is the quick way, so start at the lower bound. Later iterates stay below, and need not fall back.
        v = operator.shifted(backup.value, max(alpha / (1 - alpha) * backup.change.low, least_shift))
        least_shift = 0.0
        stopping.iterate_freely(v, backup.policy, sweeps, max(backup.change.radius / 10, goal.residual), _timer(goal))


def _timer(goal: Goal) -> Callable[[], bool]:
    deadline = time.perf_counter() + _LONGEST_STRETCH
    return lambda: time.perf_counter() > deadline or goal.past_deadline()


METHOD = Method(asynchronous_policy_iteration, NEEDS)
