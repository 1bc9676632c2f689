"""Find the states of each time in a list of models."""

import abc
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import check_state
from mdpkit.compiler.runner import Runner, run
from mdpkit.compiler.states import Listing, check_grid_fits, states_of
from mdpkit.compiler.tabulate import start_of
from mdpkit.errors import TooLargeError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import MAX_GRID, encode_objects
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import start_distribution
from mdpkit.model.timeline import Epoch, Leading, Timeline, at_time, lacking_state, moves_onto, places
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.memory import available_memory

_MOST_SEASONS = 200  # in which the search may go on finding new states; it bounds the time on an endless model


class Time(NamedTuple):
    model: Model | MDP
    """One whose states are `states`."""
    states: Labels
    closed: Model | MDP
    """The same, with any other state that it leads to as a terminal one."""


class Course(abc.ABC):
    """A list of models with the states of each time. Unless it repeats, it keeps only the last epoch that it built."""

    def __init__(self, timeline: Timeline, max_states: int | None = None) -> None:
        self.timeline, self.times = timeline, times_of(timeline, max_states)
        self._built: dict[Any, Enumerated] = {}

    @abc.abstractmethod
    def build(self, time: int) -> Enumerated:
        """From the time's `closed` model."""

    def key(self, time: int) -> Any:
        """It is the same for times that would build the same."""
        return id(self.times[time].closed)

    def epoch(self, time: int) -> Epoch:
        if self.key(time) not in self._built:
            if not self.timeline.repeat:
                self._built.clear()
            with at_time(time):
                self._built[self.key(time)] = self.build(time)
        mdp, after = self._built[self.key(time)], self.timeline.after(time)
        return Epoch(mdp, self.times[time].states, mdp.state_labels if after is None else self.times[after].states)

    @property
    def start(self) -> Floats | None:
        first = self.timeline.models[0]
        if isinstance(first, MDP):
            return first.start
        return start_distribution(start_of(first), self.times[0].states, normalize=False)


def times_of(timeline: Timeline, max_states: int | None = None) -> list[Time]:
    times = _listed(timeline, max_states)
    grids_differ = any(time.states is not times[0].states for time in times)
    for number, time in enumerate(times):
        after = timeline.after(number)
        with at_time(number):
            if after is not None and times[after].states is not time.states:
                times[number] = _leading_to(time, times[after], after)
            elif after is None and grids_differ and _may_leave_grid(time.model):
                times[number] = _closed(time, _outside(_arrivals(time), time.states))
    return times


def _may_leave_grid(model: Model | MDP) -> bool:
    return isinstance(model, Model) and model.grid is not None and not model.moves_onto_grid


def _listed(timeline: Timeline, max_states: int | None) -> list[Time]:
    """Times that follow each other, and have the same states, share their labels."""
    memory = available_memory()
    times: list[Time] = []
    for number, model in enumerate(timeline.models):
        with at_time(number):
            if times and model is timeline.models[number - 1]:
                times.append(times[-1])
                continue
            if isinstance(model, Model):
                check_grid_fits(model, memory)
            states = model.state_labels if isinstance(model, MDP) else states_of(model, max_states)
            if times and isinstance(places(states, times[-1].states), slice):
                states = times[-1].states
            times.append(Time(model, states, model))
    for _ in range(_MOST_SEASONS):
        if not (_widen_searches(timeline, times, max_states) and timeline.repeat):
            return times
    raise TooLargeError(
        f"After {_MOST_SEASONS} seasons the process still reaches new states, so there may be no end to them. "
        "Truncate the models, or list their states with grid=."
    )


def _widen_searches(timeline: Timeline, times: list[Time], max_states: int | None) -> bool:
    """A model without a grid has all the states that it reaches from where the time before can leave the process."""
    widened = False
    for number in range(len(times)):
        after = timeline.after(number)
        if after is None:
            break
        model, states, _ = times[after]
        if isinstance(model, MDP) or model.grid is not None:
            continue
        if not (_may_leave_grid(times[number].model) or _outside(times[number].states, states)):
            continue
        with at_time(number):
            new = _outside(_arrivals(times[number]), states)
        if new:
            with at_time(after):
                starts = [*model.starts()[0], *new]
                model = dataclasses.replace(model, start=dict.fromkeys(starts, 1 / len(starts)))
                times[after] = Time(model, states_of(model, max_states), model)
            widened = True
    return widened


def _leading_to(time: Time, following: Time, after: int) -> Time:
    if moves_onto(time.model, following.model):
        own = set(_all_of(time.states))
        return _closed(time, [state for state in _all_of(following.states) if state not in own], following.model)
    if not (_may_leave_grid(time.model) or _outside(time.states, following.states)):
        return time
    arrivals = _arrivals(time)
    for state in _outside(arrivals, following.states):
        if not (isinstance(time.model, MDP) and time.model.terminal[time.states.position(state)]):
            raise lacking_state(state, after)
    return _closed(time, _outside(arrivals, time.states))


def _closed(time: Time, beyond: list[Any], onto: Any = None) -> Time:
    if isinstance(time.model, MDP) or not (beyond or onto):
        return time
    listing = encode_objects("state", [*_all_of(time.states), *beyond], time.model.fields, exact=True)[0]
    return time._replace(closed=Leading.of(time.model, listing, beyond, onto))


def _all_of(labels: Labels) -> list[Any]:
    return labels.listed(np.arange(len(labels)))


def _outside(labels: Labels, others: Labels) -> list[Any]:
    found = places(labels, others)
    return [] if isinstance(found, slice) else labels.listed(np.flatnonzero(found < 0))


def _arrivals(time: Time) -> Labels:
    """The states that some action can lead to."""
    model, states, _ = time
    if isinstance(model, MDP):
        reached = np.flatnonzero(np.bincount(model.rows.successor[model.rows.probability > 0].astype(np.int64)))
        return Labels("state", states.flat(reached))

    def job(runner: Runner) -> Labels:
        def blame(position: int) -> None:
            check_state(runner.model, states[position])

        found = Listing(runner, "state", MAX_GRID)
        found.add_successors(runner.dynamics, runner.index(states), "state", range(len(states)), blame)
        return runner.encode("state", found.column(), exact=True)[0]

    return run(model, job, "arrivals")
