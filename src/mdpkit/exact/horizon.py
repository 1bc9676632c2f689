"""A finite horizon, by backward induction. The only error is that of rounding, which adds up over the steps."""

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from mdpkit.bellman.certificate import backup_error
from mdpkit.bellman.operator import Backup, Operator, Range
from mdpkit.methods.certifier import Answer
from mdpkit.methods.driver import Step
from mdpkit.methods.goal import Goal
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.rounding import UNIT

if TYPE_CHECKING:
    pass


def induce(
    stages: Iterable[tuple[int, Operator]], final: Floats | None, goal: Goal, each: Callable[[Backup, Step], None]
) -> tuple[Answer, list[Step]]:
    """Apply each operator so many times, from the last step to the first."""
    v, error, done, history = None, 0.0, 0, list[Step]()
    for steps, operator in stages:
        v = operator.vector(final) if v is None else v
        for _ in range(steps):
            backup, alpha = operator.backup(v), operator.discount
            size, growth = backup.extent.largest, alpha * (1 + backup.rounding.mass + 8 * UNIT)
            error = growth * error + backup_error(backup.rounding, alpha, size + backup.change.largest, size)
            v, done = backup.value, done + 1
            each(backup, step := Step(done, time.perf_counter() - goal.started, error))
            if done >= 1.03 * (history[-1].iteration if history else 0):
                history.append(step)
    error += 2 * UNIT * (size + error)  # for adding it to the value
    value, choice, future = map(operator.to_numpy, (backup.value, backup.policy, backup.source))
    history[-1:] = [*history[-1:][: history[-1].iteration < done], step._replace(error_bound=error)]
    return Answer(value, value, value, Range(-error, error), error, choice, future), history
