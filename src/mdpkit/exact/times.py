"""Solve a list of models, or evaluate a policy in one: backwards over a horizon, or round and round a season."""

import dataclasses
import itertools
import time as clock
from functools import partial
from typing import Any, cast

import numpy as np

from mdpkit.bellman.capabilities import Capability
from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Range
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.season import step_back, table_of
from mdpkit.bellman.storage.choice import Storage
from mdpkit.bellman.storage.implicit.once import backed_up_once
from mdpkit.compiler.deferred import deferred, is_small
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
from mdpkit.model.outline import Outline
from mdpkit.model.timeline import Epoch, Timeline, at_time
from mdpkit.model.transforms.unrolling import Unrolled, unrolled
from mdpkit.policy.table import TablePolicy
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
        problem.require(frozenset({Capability.CPU, Capability.WHOLE_MODEL}), "A list of models")
        super().__init__(problem.model, problem.storage.max_states)
        self.storage, self._needs = problem.storage, needs
        if self.storage.store is None and not self.timeline.repeat and not self._is_worth_storing():
            self.storage = dataclasses.replace(self.storage, store=False)

    def build(self, time: int) -> Enumerated:
        return self.storage.listed(self.times[time].closed, self._needs)

    def _is_worth_storing(self) -> bool:
        """A model is, if it serves many backups, or if the whole list is too small to be worth compiling."""
        _, states, model = self.times[0]
        stretches = len(list(itertools.groupby(range(len(self.times)), self.key)))
        if not isinstance(model, Model) or stretches * _BACKUPS_WORTH_STORING <= len(self.times):
            return True
        with at_time(0):
            return not model.then and is_small(stretches * Size.of(model, states).outcomes)


def solve_by_time(problem: Problem, course: ListedCourse, goal: Goal, line: Progress) -> SolutionByTime:
    assert isinstance(problem.criterion, Horizon)
    begin = partial(Induction, course, problem.criterion, course.storage, problem.rule, line)
    induction = begin()
    on_cpu = not any(Capability.CPU in own.lacks for own in course.storage.limits(course.timeline.models[0]))
    if problem.rule is None and course.storage.store is False and on_cpu:
        induction.hurry()
    moments = induction.finish()
    if max(moment.enclosure.error_bound for moment in moments) > goal.wanted_for(1):
        induction = begin()
        moments = induction.finish(sharp=True)
    return SolutionByTime(moments, induction.criterion, "backward induction", induction.history.steps(), converged=True)


class Induction:
    """Backward induction that holds one time's model at once. It settles the `criterion`'s terminal values."""

    def __init__(self, course: Course, criterion: Horizon, storage: Storage, rule: Rule | None, line: Progress) -> None:
        size = _BYTES_PER_STATE * sum(len(time.states) for time in course.times)
        require_room(size, "The values and policy for this horizon", "Shorten the horizon.")
        self._course, self._storage, self._rule, self._line = course, storage, rule, line
        self.criterion, self.history, self._began = criterion, History(), clock.perf_counter()
        self._moments: list[Moment] = []
        self._values: Floats | None = None
        self._error = 0.0

    def hurry(self) -> None:
        """Go back in single passes, for as long as the times are `Model`s with the same states."""
        times, threads = self._course.times, self._storage.threads
        states = times[-1].states
        alike = itertools.takewhile(lambda time: time.states is states and time.closed is time.model, times[::-1])
        models = list(itertools.takewhile(lambda model: isinstance(model, Model), (time.model for time in alike)))
        if not models:
            return
        with at_time(len(times) - 1):
            self._settle(Epoch(deferred(cast(Model, models[0]), threads), states, states))
        while left := cast(list[Model], models[len(self._moments) :]):
            assert self._values is not None
            options: Any = {"discounts": self.criterion.discounts, "threads": threads, "each": self._show}
            with at_time(len(times) - 1 - len(self._moments)):
                done = backed_up_once(left, states, self._values, self._error, **options)
            if not done:
                return
            for own in done:
                self._add(*own)

    def finish(self, *, sharp: bool = False) -> list[Moment]:
        course, operator = self._course, None
        for time in reversed(range(len(course.times) - len(self._moments))):
            if operator and course.key(time) != course.key(time + 1):
                operator = None  # before the next is built
            epoch = course.epoch(time)
            if operator is None:
                operator = self._storage.operator(self.criterion.applied(epoch.mdp), self._rule)
                if sharp:
                    operator.sharpen()
            step = step_back(
                epoch, operator, self._settle(epoch) if self._values is None else self._values, self._error
            )
            self._add(epoch.outline(), table_of(epoch, operator, step), step.value, step.error)
            self._show(0)
            del epoch
        return _started(self._moments[::-1], course.start)

    def _settle(self, last: Epoch) -> Floats:
        """At the horizon, the last model's own terminal states keep their worth."""
        mdp, ends = last.mdp, np.zeros(last.mdp.n_states, bool)
        ends[last.own] = self.criterion.terminal_values is None or mdp.terminal[last.own]  # the others' worth is 0
        self.criterion, self._values = self.criterion.settled(mdp.state_labels, mdp.sense, ends, mdp.terminal_reward)
        return self._values

    def _add(self, mdp: Outline, table: TablePolicy, values: Floats, error: float) -> None:
        self._values, self._error = values, error
        bound = padded(error, float(np.abs(values).max()))
        self._moments.append(Moment(mdp, Enclosure(values, values, values, Range(-bound, bound), bound), table))
        self.history.add(Step(len(self._moments), clock.perf_counter() - self._began, bound))

    def _show(self, more: int) -> None:
        seconds, steps = clock.perf_counter() - self._began, len(self._moments) + more
        self._line.show(seconds, lambda: f"step {steps:,} of {len(self._course.times):,}")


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
