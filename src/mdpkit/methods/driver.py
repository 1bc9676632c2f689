"""The one loop that runs a method's backups through the certificate until the goal is met."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Vector
from mdpkit.methods.certifier import Discounted, Method
from mdpkit.methods.goal import Goal
from mdpkit.methods.policy import policy_iteration
from mdpkit.runtime.helpers import interruptibly
from mdpkit.runtime.rounding import UNIT

_PATIENCE = 40  # certificates without progress that show rounding to be in the way
_LONG_WORK = 20_000_000  # transitions from which one kernel could keep Ctrl-C waiting


class Step(NamedTuple):
    """One entry of a solution's history."""

    iteration: int
    seconds: float
    error_bound: float


class Run(NamedTuple):
    certificate: Certificate
    """The tightest one seen."""
    latest: Certificate
    """Often further on than the tightest, since bounds may widen on the way."""
    history: list[Step]
    ending: Literal["converged", "max_iter", "time_limit", "rounding", "interrupted", None]


def run(
    method: Method, criterion: Discounted, v: Vector, goal: Goal, watch: Callable[[Run], None] | None = None
) -> Run:
    """Ctrl-C ends it with the best so far, if there is one."""
    state = None
    try:
        for state in _rounds(method, criterion, v, goal):
            if watch:
                watch(state)
            if state.ending:
                break
    except KeyboardInterrupt:
        goal.cancel()
        if state is None:
            raise
        return state._replace(ending="interrupted")
    assert state is not None
    return state


def _rounds(method: Method, criterion: Discounted, v: Vector, goal: Goal) -> Iterator[Run]:
    operator, history = criterion.operator, list[Step]()
    backups = criterion.backups(method, v, goal)
    best: Certificate | None = None
    iterations, least_size, sharp = 0, 0.0, False
    record, waited, long = math.inf, 0, operator.work > _LONG_WORK
    while True:
        if (backup := interruptibly(partial(next, backups, None)) if long else next(backups, None)) is None:
            assert best is not None
            yield Run(best, best, history, "converged" if criterion.good_enough(best) else "rounding")
            return
        certificate = criterion.certify(backup, goal)
        error = certificate.error_bound
        iterations += backup.steps
        goal.iterations_left -= backup.steps
        history.append(Step(iterations, time.perf_counter() - goal.started, error))
        if best is None:
            least_size = UNIT * backup.extent.largest  # where V* is 0, the start is the only measure of "small"
        if best is None or error <= best.error_bound:
            best = certificate
        goal.update(certificate._replace(size=max(certificate.size, best.size)), least_size, criterion.gap)

        record, waited = (error, 0) if error < record * (1 - UNIT**0.5) else (record, waited + 1)
        stalled = waited > _PATIENCE and criterion.near_rounding(certificate, goal)
        state = Run(best, certificate, history, None)
        if best.error_bound <= goal.wanted or (sharp and best.error_bound <= goal.floor):
            state = state._replace(ending="converged")
        elif goal.iterations_left <= 0 or goal.expired():
            state = state._replace(ending="max_iter" if goal.iterations_left <= 0 else "time_limit")
        elif not sharp and (stalled or certificate.offset.high == math.inf or _needs_care(goal, error)):
            operator.sharpen()
            sharp, waited = True, 0
        elif stalled and method is not policy_iteration:
            # Rounded sweeps can circle for ever, as on a periodic chain; a linear solve does not.
            method, waited = policy_iteration, 0
            backups = method(operator, best.backup.value, goal)
        elif stalled and waited > max(_PATIENCE, len(history) // 2):
            state = state._replace(ending="rounding")
        yield state


def _needs_care(goal: Goal, error: float) -> bool:
    return goal.wanted < goal.floor and error < 8 * goal.floor
