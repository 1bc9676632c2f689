"""Solve a list of models, or evaluate a policy in one: backwards over a horizon, or round and round a season."""

import dataclasses
import itertools
import time as clock
from functools import partial
from typing import Any

import numpy as np

from mdpkit.bellman.capabilities import Capability
from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Operator, Range
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.season import step_back, table_of
from mdpkit.bellman.storage.choice import Storage
from mdpkit.compiler.deferred import is_small
from mdpkit.compiler.tabulate import Size
from mdpkit.compiler.times import Course
from mdpkit.criteria.criterion import Criterion
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import Problem
from mdpkit.criteria.season import Moment, Season, Seasonal, SeasonCertifier
from mdpkit.exact.induction import History, padded
from mdpkit.methods.certifier import Certifier, Enclosure
from mdpkit.methods.driver import Step
from mdpkit.methods.goal import Goal
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.timeline import Epoch, Timeline
from mdpkit.model.transforms.unrolling import Unrolled, unrolled
from mdpkit.results.times import SolutionByTime
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.progress import Progress

_BACKUPS_WORTH_STORING = 10  # of one model; only speed rests on it
_BYTES_PER_STATE = 24  # of one time's values and policy; only the check for memory rests on it


class ListedCourse(Course):
    """In the storage that suits a solve."""

    def __init__(self, problem: Problem, needs: frozenset[Capability]) -> None:
        assert isinstance(problem.model, Timeline)
        problem.require(frozenset({Capability.WHOLE_MODEL}), "A list of models")
        super().__init__(problem.model, problem.storage.max_states)
        self._storage, self._needs = problem.storage, needs
        first = self.times[0]
        if self._storage.store is None and not self.timeline.repeat and isinstance(first.closed, Model):
            # Storing pays only for a model that serves many backups, or that is not worth compiling.
            stretches = len(list(itertools.groupby(range(len(self.times)), self.key)))
            outcomes = stretches * Size.of(first.closed, first.states).outcomes
            if not is_small(outcomes) and stretches * _BACKUPS_WORTH_STORING > len(self.times):
                self._storage = dataclasses.replace(self._storage, store=False)

    def build(self, time: int) -> Enumerated:
        return self._storage.listed(self.times[time].closed, self._needs)


def solve_by_time(problem: Problem, course: Course, goal: Goal, line: Progress) -> SolutionByTime:
    assert isinstance(problem.criterion, Horizon)
    induce = partial(induce_by_time, course, problem.criterion, problem.storage, problem.rule, line)
    moments, criterion, history = induce()
    if max(moment.enclosure.error_bound for moment in moments) > goal.wanted_for(1):
        moments, criterion, history = induce(sharp=True)
    return SolutionByTime(moments, criterion, "backward induction", history, converged=True)


def induce_by_time(
    course: Course, criterion: Horizon, storage: Storage, rule: Rule | None, line: Progress, *, sharp: bool = False
) -> tuple[list[Moment], Horizon, list[Step]]:
    """Backward induction that holds one time's model at once. The criterion comes back with its values settled."""
    size = _BYTES_PER_STATE * sum(len(time.states) for time in course.times)
    require_room(size, "The values and policy for this horizon", "Shorten the horizon.")
    began, history = clock.perf_counter(), History()
    moments: list[Moment] = []
    error = 0.0
    operator: Operator | None = None
    for time in reversed(range(criterion.horizon)):
        if moments and course.key(time) != course.key(time + 1):
            operator = None  # before the next is built
        epoch = course.epoch(time)
        if operator is None:
            operator = storage.operator(criterion.applied(epoch.mdp), rule)
            if sharp:
                operator.sharpen()
        if not moments:
            criterion, values = _settled(criterion, epoch)
        step = step_back(epoch, operator, values, error)
        values, error = step.value, step.error
        bound = padded(error, float(np.abs(values).max()))
        enclosure = Enclosure(values, values, values, Range(-bound, bound), bound)
        moments.append(Moment(epoch.outline(), enclosure, table_of(epoch, operator, step)))
        del epoch
        history.add(Step(len(moments), clock.perf_counter() - began, bound))
        line.show(history.last.seconds, lambda: f"step {len(moments):,} of {len(course.times):,}")
    return _started(moments[::-1], course.start), criterion, history.steps()


def _settled(criterion: Horizon, last: Epoch) -> tuple[Horizon, Floats]:
    """At the horizon, the last model's own terminal states keep their worth."""
    mdp, ends = last.mdp, np.zeros(last.mdp.n_states, bool)
    ends[last.own] = mdp.terminal[last.own]
    return criterion.settled(mdp.state_labels, mdp.sense, ends, mdp.terminal_reward)


def season_of(course: Course, criterion: Criterion) -> Season | Unrolled:
    """One model for the methods to work on. Without a discount, it stores all the times together."""
    epochs = [course.epoch(time) for time in range(len(course.times))]
    if not isinstance(criterion, Seasonal):
        return unrolled(epochs, course.start)
    first = dataclasses.replace(epochs[0].outline(), start=course.start, discount=course.timeline.discount)
    return Season(**vars(first), epochs=epochs)


def moments_of(season: Season | Unrolled, certifier: Certifier, certificate: Certificate) -> list[Moment]:
    if isinstance(certifier, SeasonCertifier):
        return _started(certifier.moments(certificate), season.start)
    assert isinstance(season, Unrolled)
    enclosure, table = certifier.enclosure(certificate), certifier.policy(certificate)()
    moments, begin = [], 0
    for mdp in season.outlines:
        own = slice(begin, begin + mdp.n_states)
        parts: Any = {name: x[own] for name, x in enclosure._asdict().items() if isinstance(x, np.ndarray)}
        moments.append(Moment(mdp, enclosure._replace(**parts), table.part(mdp.state_labels, own)))
        begin = own.stop
    return _started(moments, None if season.start is None else season.start[: moments[0].mdp.n_states])


def _started(moments: list[Moment], start: Floats | None) -> list[Moment]:
    return [moments[0]._replace(mdp=dataclasses.replace(moments[0].mdp, start=start)), *moments[1:]]
