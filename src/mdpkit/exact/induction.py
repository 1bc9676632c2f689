"""A finite horizon, by backward induction. The only error is that of rounding, which adds up over the steps."""

import math
import time
from collections.abc import Callable, Iterable

import numpy as np

from mdpkit.bellman.certificate import grown_error
from mdpkit.bellman.operator import Backup, Operator, Range
from mdpkit.bellman.storage.stored.topological import relative_rounding
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import Problem
from mdpkit.criteria.qualitative import sign_of
from mdpkit.methods.certifier import Enclosure
from mdpkit.methods.driver import Step
from mdpkit.methods.goal import Goal
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.mdp import MDP
from mdpkit.model.transforms.restrict import NEGLIGIBLE
from mdpkit.policy.schedule import PolicyByTime, PolicySequence, Recorder
from mdpkit.policy.table import TablePolicy
from mdpkit.results.horizon import HorizonSolution
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.progress import Progress
from mdpkit.runtime.rounding import UNIT

_HISTORY_SPACING = 1.03  # the ratio of the steps of one entry of the history to those of the last


class History:
    """Keeps the last step, and ever fewer of those before it."""

    def __init__(self) -> None:
        self._kept: list[Step] = []
        self.last = Step(0, 0.0, 0.0)

    def add(self, step: Step) -> None:
        if self.last.iteration and (
            not self._kept or self.last.iteration >= _HISTORY_SPACING * self._kept[-1].iteration
        ):
            self._kept.append(self.last)
        self.last = step

    def steps(self) -> list[Step]:
        return [*self._kept, self.last]


def settled(criterion: Horizon, mdp: Enumerated) -> tuple[Horizon, Floats]:
    return criterion.settled(mdp.state_labels, mdp.sense, mdp.terminal, mdp.terminal_reward)


def padded(error: float, size: float) -> float:
    """With the rounding of adding it to values of this size."""
    return error + 2 * UNIT * (size + error)


def induce(
    stages: Iterable[tuple[int, Operator]], final: Floats, each: Callable[[Backup, Step], None] | None = None
) -> tuple[Enclosure, list[Step]]:
    """Apply each operator so many times, from the last step to the first."""
    began, history = time.perf_counter(), History()
    v = backup = None
    error = 0.0
    for steps, operator in stages:
        v = operator.vector(final) if v is None else v
        for _ in range(steps):
            backup = operator.backup(v)
            v, error = backup.value, grown_error(error, backup, operator.discount)
            bound = padded(error, backup.extent.largest)
            history.add(Step(history.last.iteration + 1, time.perf_counter() - began, bound))
            if each:
                each(backup, history.last)
    if backup is None:
        return Enclosure(final, final, final, Range(0.0, 0.0), 0.0), history.steps()
    operator.audit()
    value, future = operator.to_numpy(backup.value), operator.to_numpy(backup.source)
    return Enclosure(value, value, value, Range(-bound, bound), bound, future), history.steps()


def _relative(found: Enclosure, mdp: MDP, final: Floats, steps: int) -> Enclosure:
    """Where all payoffs have one sign nothing cancels, so each value's error is also a small share of that value."""
    sign = sign_of(mdp)
    if not (sign and steps and (sign * final >= 0).all()):
        return found
    share = math.expm1(steps * relative_rounding(mdp))
    error = np.minimum(share * (np.abs(found.middle) + steps * mdp.cancelled_reward) + NEGLIGIBLE, found.error_bound)
    error[mdp.terminal] = 0
    return found._replace(low=found.middle - error, high=found.middle + error, offset=Range(0.0, 0.0))


def solve_over_horizon(problem: Problem, mdp: Enumerated, goal: Goal, line: Progress) -> HorizonSolution:
    assert isinstance(problem.criterion, Horizon)
    criterion, final = settled(problem.criterion, mdp)
    operator = problem.storage.operator(criterion.applied(mdp), problem.rule)
    if problem.rule is not None:
        require_room(8 * mdp.n_pairs * criterion.horizon, "The policy for this horizon", "Shorten the horizon.")

    def attempt() -> HorizonSolution:
        recorder = Recorder(mdp)
        tables: list[TablePolicy] = []

        def record(backup: Backup, step: Step) -> None:
            if problem.rule is None:
                recorder.add(operator.to_numpy(backup.policy))
            else:
                tables.append(operator.to_policy(backup.policy)())
            line.show(step.seconds, lambda: f"step {step.iteration:,} of {criterion.horizon:,}")

        enclosure, history = induce([(criterion.horizon, operator)], final, record)
        if problem.rule is None and isinstance(mdp, MDP):
            enclosure = _relative(enclosure, mdp, final, criterion.horizon)
        policy: PolicyByTime = PolicySequence(mdp.state_labels, tables[::-1])
        if criterion.horizon and not tables:
            policy = recorder.policy()
        return HorizonSolution(mdp, criterion, enclosure, policy, history)

    solution = attempt()
    if solution.error_bound <= goal.wanted_for(1):
        return solution
    operator.sharpen()
    return attempt()
