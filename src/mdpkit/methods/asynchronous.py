"""Asynchronous enhanced policy iteration, in the reduced space (Bertsekas, Abstract Dynamic Programming, 2.6.3)."""

import math
import time
from collections.abc import Iterator

from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.bellman.storage.stored.stopping import StoppingSweeps
from mdpkit.methods.goal import Goal
from mdpkit.runtime.helpers import side_by_side

_WORK_PER_CALL = 100_000  # transitions, which keeps Python out of the way of small models
_LONGEST_STRETCH = 0.5  # seconds between certificates
_SWEEPS_PER_ACTION = 2


class Asynchronous:
    """Each thread of each rank improves and evaluates its own states, with whatever it has heard from the others.

    That converges in any order and with any delays. They meet only for a certificate, so the bits may vary by run.
    """

    def __init__(self, stopping: StoppingSweeps) -> None:
        self._stopping, self._sweeps = stopping, 2 * math.ceil(_SWEEPS_PER_ACTION * stopping.actions_per_state)

    def __call__(self, operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
        alpha, least_lift = operator.discount, -math.inf
        while True:
            yield (backup := operator.backup(v))
            # From below is the quick way, and the lower bound stays below.
            v = operator.shifted(backup.value, max(alpha / (1 - alpha) * backup.change.low, least_lift))
            self._stretch(v, backup, max(backup.change.radius / 10, goal.residual), goal)
            least_lift = 0.0

    def _stretch(self, W: Vector, backup: Backup, target: float, goal: Goal) -> None:
        """Until every thread's last improvement was below the target."""
        blocks, stop, policy = self._stopping.blocks, W.copy(), backup.policy.copy()
        changes, deadline = [math.inf] * blocks.threads, time.perf_counter() + _LONGEST_STRETCH
        most_rounds = max(1, _WORK_PER_CALL // (blocks.work + 10))

        referee, going = self._stopping.referee(W), [True]

        def work(thread: int) -> None:
            own, rounds = blocks.ranges[thread :: blocks.threads], 1
            while going[0]:
                arguments = min(rounds, most_rounds), self._sweeps, stop, policy, W
                changes[thread] = max(self._stopping.improve_and_evaluate(block, *arguments) for block in own)
                rounds += 1
                if thread == 0:
                    late = time.perf_counter() > deadline or goal.past_deadline()
                    going[0] = referee.goes_on(max(changes), target, late=late)

        def guarded(thread: int) -> None:
            try:
                work(thread)
            finally:
                going[0] = False

        side_by_side(guarded, [(thread,) for thread in range(blocks.threads)])
