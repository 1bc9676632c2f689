"""Take runs through a list of models, one step in each."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from mdpkit.compiler.capture import code_of
from mdpkit.compiler.diagnose import actions_at
from mdpkit.compiler.runner import Runner, run
from mdpkit.compiler.times import Course
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.model.timeline import Leading, Timeline, at_time, moves_onto, stacked
from mdpkit.policy.base import Policy
from mdpkit.policy.reading import PolicyLike, read_policy, stored
from mdpkit.policy.times import policies_by_time
from mdpkit.runtime.jit import Ints
from mdpkit.simulation import running
from mdpkit.simulation.episodes import Setting
from mdpkit.simulation.running import Batch, Done, Leg, Loop


def advance_by_time(timeline: Timeline, given: PolicyLike, batch: Batch, *, discounts: bool) -> Done:
    policies = policies_by_time(given, timeline)
    settings = [
        batch.setting._replace(discount=model.discount if discounts else 1.0, hands_over=True)
        for model in timeline.models
    ]
    models = [model for model in timeline.models if isinstance(model, Model)]
    if len(models) < len(timeline):
        return _stored(_StoredCourse(timeline), policies, settings, batch)
    read = []
    for time, model in enumerate(models):
        with at_time(time):
            read.append(read_policy(policies[time], model))
    others = {code_of(function) or function: function for model in models for function in model.functions}
    functions = dict.fromkeys(function for policy in read for function in policy.user_functions())
    job = partial(_functional, timeline=timeline, policies=read, settings=settings, batch=batch)
    return run(models[0], job, "simulate", batch.threads, [*others.values(), *functions])


class _StoredCourse(Course):
    def build(self, time: int) -> Enumerated:
        return stored(self.times[time].closed)


def _stored(course: Course, policies: list[Any], settings: list[Setting], batch: Batch) -> Done:
    """Between two steps, a run's state is a position among the states of the time to come."""
    timeline, steps = course.timeline, batch.setting.steps
    start = course.start
    assert start is not None
    runs, trace = running.stored_start(start, batch)
    state, worth = runs.state[:, 0], np.zeros(len(runs.ended))
    labels = course.times[0].states
    traced: list[tuple[Ints, running.Columns]] = []

    def prepared(time: int) -> tuple[MDP, Ints, Ints, Loop]:
        epoch = course.epoch(time)
        mdp, model = epoch.mdp, course.times[time].model
        assert isinstance(mdp, MDP)
        with at_time(time):
            loop = running.stored_loop(mdp, read_policy(policies[time], model), settings[time], runs, trace)
        return mdp, np.arange(mdp.n_states)[epoch.own], epoch.ahead(np.arange(len(epoch.following)), -1), loop

    def end(mdp: MDP, ending: Ints) -> None:
        worth[ending], runs.ended[ending] = signed(mdp.terminal_reward[state[ending]], mdp.sense), True

    def legs() -> Iterator[Leg]:
        nonlocal labels
        prepare = cache(prepared) if timeline.repeat else prepared
        for step in range(steps + 1):
            going = np.flatnonzero(~runs.ended)
            if step < len(timeline) or timeline.repeat:
                mdp, own, onward, loop = prepare(step % len(timeline))
                state[going] = own[state[going]]
            else:  # at the horizon, only the last model's own states can be terminal
                going = going[np.isin(state[going], own)]
            end(mdp, going[mdp.terminal[state[going]]])
            labels = mdp.state_labels
            if step == steps:
                return
            yield Leg(step, step + 1, loop)
            going = np.flatnonzero(~runs.ended)
            if batch.traced:
                traced.append((going * steps + step, running.stored_columns(mdp, trace, going * steps + step)))
            end(mdp, going[onward[state[going]] < 0])
            state[going] = onward[state[going]]

    marked = running.advance(legs(), runs, batch, batch.threads)
    _, columns = running.steps_made(batch, runs)
    if traced:
        order = np.argsort(np.concatenate([entries for entries, _ in traced]))
        columns |= {name: column[order] for name, column in stacked([part for _, part in traced]).items()}
    return Done(runs, worth, columns, (labels, np.where(runs.ended, 0, state)), marked)


def _functional(
    first: Runner, timeline: Timeline, policies: list[Policy], settings: list[Setting], batch: Batch
) -> Done:
    """All the times' runners keep their states in the form of the first's."""
    steps, models = batch.setting.steps, [model for model in timeline.models if isinstance(model, Model)]
    runs, trace = running.model_start(first, batch)
    worth = np.zeros(len(runs.ended))
    runner_of = cache(first.for_model)
    grids_differ = any(_axes(model) != _axes(models[0]) for model in models)

    def prepared(time: int) -> Loop:
        after = timeline.after(time)
        bounds = models[after] if after is not None else None if grids_differ else models[time]
        terms = settings[time], runs, trace, runner_of(bounds) if bounds else None
        model = models[time]
        if bounds and moves_onto(model, bounds):
            model = Leading.of(model, model.grid_labels(), (), bounds)
        loop = running.model_loop(runner_of(model), policies[time], *terms)
        return loop._replace(advance=at_time(time)(loop.advance))

    def collect(model: Model, ending: Ints) -> None:
        if len(ending) and any(model.ends().values()):
            worth[ending] = running.worth_of(model, *first.encode("state", runs.state[ending], exact=True))

    def legs() -> Iterator[Leg]:
        prepare = cache(prepared) if timeline.repeat else prepared
        for step in range(steps):
            going = ~runs.ended
            yield Leg(step, step + 1, prepare(step % len(timeline)))
            collect(models[step % len(timeline)], np.flatnonzero(going & runs.ended))

    marked = running.advance(legs(), runs, batch, first.threads)
    last = models[steps % len(timeline) if timeline.repeat else min(steps, len(timeline) - 1)]
    labels, positions = first.encode("state", runs.state, exact=True)
    going, idle = np.flatnonzero(~runs.ended), np.zeros(len(labels), bool)
    reached, grid = np.unique(positions[going]), None if last.grid is None else last.grid_labels()
    idle[reached] = [
        (grid is None or state in grid) and not actions_at(last, state) for state in labels.listed(reached)
    ]
    runs.ended[going] = idle[positions[going]]
    collect(last, going[runs.ended[going]])
    return Done(runs, worth, running.model_columns(first, runs, trace, batch), (labels, positions), marked)


def _axes(model: Model) -> Any:
    return None if model.grid is None else model.axes()
