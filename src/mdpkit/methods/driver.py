"""The one loop that runs a method's backups through the certificate until the goal is met."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Vector
from mdpkit.bellman.stalling import Stall
from mdpkit.methods.certifier import Certifier
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Backups
from mdpkit.methods.policy import policy_iteration
from mdpkit.runtime.helpers import interruptibly
from mdpkit.runtime.rounding import UNIT

# These decide when to give up, and never what is claimed.
_PATIENCE = 40  # certificates without progress that show rounding to be in the way
_NEAR_FLOOR = 8  # times the error that rounding allows, from which compensated sums pay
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
    certifier: Certifier
    """The one that made the certificates."""
    ending: Literal["converged", "max_iter", "time_limit", "rounding", "interrupted", None]


def run(
    method: Backups, certifier: Certifier, v: Vector, goal: Goal, watch: Callable[[Run], None] | None = None
) -> Run:
    """Ctrl-C ends it with the best so far, if there is one."""
    state = None
    try:
        for state in _finer_and_finer(method, certifier, v, goal):
            if watch:
                watch(state)
    except KeyboardInterrupt:
        goal.cancel()
        if state is None:
            raise
        return state._replace(ending="interrupted")
    assert state is not None
    return state


def _finer_and_finer(method: Backups, certifier: Certifier, v: Vector, goal: Goal) -> Iterator[Run]:
    for state in rounds(method, certifier, v, goal):
        if (
            state.ending == "converged"
            and goal.iterations_left > 0
            and (finer := certifier.finer(state.certificate, goal))
        ):
            yield state._replace(ending=None)
            yield from rounds(method, finer, None, goal, state.history)
        else:
            yield state


def rounds(method: Backups, certifier: Certifier, v: Vector, goal: Goal, earlier: Sequence[Step] = ()) -> Iterator[Run]:
    """Only the last one has an ending."""
    backups = certifier.backups(method, v, goal)
    history = list(earlier)
    best: Certificate | None = None
    stall = Stall(factor=1 + UNIT**0.5)
    iterations = history[-1].iteration if history else 0
    sharpened = False
    while True:
        backup = interruptibly(partial(next, backups, None)) if certifier.work > _LONG_WORK else next(backups, None)
        if backup is None:
            assert best is not None
            yield Run(best, best, history, certifier, "converged" if certifier.good_enough(best) else "rounding")
            return
        certificate = certifier.certify(backup, goal)
        error = certificate.error_bound
        iterations += backup.steps
        goal.iterations_left -= backup.steps
        history.append(Step(iterations, time.perf_counter() - goal.started, error))
        if best is None:
            least_size = UNIT * backup.extent.largest  # where V* is 0, the start is the only measure of "small"
        if best is None or error <= best.error_bound:
            best = certificate
        goal.update(certificate._replace(size=max(certificate.size, best.size)), least_size, certifier.gap)

        stalled = stall.update(error) > _PATIENCE and certifier.near_rounding(certificate, goal)
        near_floor = goal.wanted < goal.floor and error < _NEAR_FLOOR * goal.floor
        state = Run(best, certificate, history, certifier, None)
        if certifier.finished and (best.error_bound <= goal.wanted or (sharpened and best.error_bound <= goal.floor)):
            state = state._replace(ending="converged")
        elif goal.iterations_left <= 0 or goal.expired():
            state = state._replace(ending="max_iter" if goal.iterations_left <= 0 else "time_limit")
        elif not sharpened and (stalled or near_floor or certificate.offset.high == math.inf):
            certifier.operator.sharpen()
            sharpened, stall.waited = True, 0
        elif stalled and method is not policy_iteration:
            # Rounded sweeps can circle for ever, as on a periodic chain; a linear solve does not.
            method, stall.waited = policy_iteration, 0
            backups = method(certifier.operator, best.backup.value, goal)
        elif stalled and stall.waited > len(history) // 2:
            state = state._replace(ending="converged" if certifier.good_enough(best) else "rounding")
        yield state
        if state.ending:
            return
