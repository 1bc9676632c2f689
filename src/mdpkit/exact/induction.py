"""A finite horizon, by backward induction. The only error is that of rounding, which adds up over the steps."""

import dataclasses
import time
from collections.abc import Callable, Iterable

import numpy as np

from mdpkit.bellman.certificate import backup_error
from mdpkit.bellman.operator import Backup, Operator, Range
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import Problem
from mdpkit.methods.certifier import Enclosure
from mdpkit.methods.driver import Step
from mdpkit.methods.goal import Goal
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.matching import LabelledValues
from mdpkit.model.terms import signed
from mdpkit.policy.schedule import PolicyByTime, PolicySequence, Recorder
from mdpkit.policy.table import TablePolicy
from mdpkit.results.horizon import HorizonSolution
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.progress import Progress
from mdpkit.runtime.rounding import UNIT

_GROWTH_ROUNDINGS = 8  # by which α times a row's sum may be off, beyond the row's own error; soundness rests on it
_HISTORY_SPACING = 1.03  # the ratio of the steps of one entry of the history to those of the last


def settled(criterion: Horizon, mdp: Enumerated) -> tuple[Horizon, Floats]:
    """The criterion with its terminal values tied to the model's labels, and those values in the solvers' sign."""
    final = np.where(mdp.terminal, mdp.terminal_reward, criterion.final_rewards(mdp.state_labels, mdp.sense))
    labelled = LabelledValues(mdp.state_labels, signed(final, mdp.sense), mdp.sense)
    return dataclasses.replace(criterion, terminal_values=labelled), final


def induce(
    stages: Iterable[tuple[int, Operator]], final: Floats, each: Callable[[Backup, Step], None] | None = None
) -> tuple[Enclosure, list[Step]]:
    """Apply each operator so many times, from the last step to the first."""
    began = time.perf_counter()
    v = backup = None
    step = Step(0, 0.0, 0.0)
    history: list[Step] = []
    for steps, operator in stages:
        v = operator.vector(final) if v is None else v
        for _ in range(steps):
            backup, alpha = operator.backup(v), operator.discount
            v, size = backup.value, backup.extent.largest
            growth = alpha * (1 + backup.rounding.mass + _GROWTH_ROUNDINGS * UNIT)
            error = growth * step.error_bound + backup_error(backup.rounding, alpha, size + backup.change.largest, size)
            step = Step(step.iteration + 1, time.perf_counter() - began, error)
            if each:
                each(backup, step)
            if not history or step.iteration >= _HISTORY_SPACING * history[-1].iteration:
                history.append(step)
    if backup is None:
        return Enclosure(final, final, final, Range(0.0, 0.0), 0.0), [step]
    error += 2 * UNIT * (size + error)  # for adding it to the value
    history = [*(entry for entry in history if entry is not step), step._replace(error_bound=error)]
    value, future = operator.to_numpy(backup.value), operator.to_numpy(backup.source)
    return Enclosure(value, value, value, Range(-error, error), error, future), history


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
        policy: PolicyByTime = PolicySequence(mdp.state_labels, tables[::-1])
        if criterion.horizon and not tables:
            policy = recorder.policy()
        return HorizonSolution(mdp, criterion, enclosure, policy, history)

    solution = attempt()
    if solution.error_bound <= goal.wanted_for(1):
        return solution
    operator.sharpen()
    return attempt()
