"""A `Model` with its states listed, whose transitions are not looked at until something needs them all."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from mdpkit.compiler import runner as running
from mdpkit.compiler.diagnose import first_pair
from mdpkit.compiler.implicit import enumerated
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import has_any, state_at
from mdpkit.compiler.runner import Runner, encode_labels, run
from mdpkit.compiler.states import check_grid_fits, states_of
from mdpkit.compiler.tabulate import Size, start_of, tabulate, worth_in
from mdpkit.errors import ModelError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import start_distribution
from mdpkit.runtime.jit import Array, Ints, frozen
from mdpkit.runtime.memory import available_memory

_WORK_PER_STATE = 4  # of asking for its actions, in outcomes; only speed rests on it
_OF_STORED = {*vars(MDP), *(field.name for field in dataclasses.fields(MDP))}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Deferred(Enumerated):
    """Asked for anything else that an `MDP` has, it tabulates the model."""

    source: Model
    threads: int | None
    found: dict[str, Array] = dataclasses.field(default_factory=dict)
    """Which states are terminal, once that is known. Copies share it."""
    unchanged: Callable[[], bool] = lambda: True
    """Whether the functions still give what a result was made from. They may read data that has changed since."""

    @property
    def terminal(self) -> Array:
        return self.found["idle"] if self.found else run(self.source, self.find_terminal, "idle", self.threads)

    def find_terminal(self, runner: Runner) -> Array:
        """A job that needs to know anyway is spared the making of another runner."""
        if not self.found:
            runner.spend(_WORK_PER_STATE * self.n_states)
            idle, states = np.empty(self.n_states, bool), self.state_labels
            runner.call(_mark_idle, runner.blame_state(states), runner.dynamics, runner.index(states), idle)
            self.found["idle"] = frozen(idle)
        return self.found["idle"]

    @property
    def n_pairs(self) -> int:
        return self._counted.n_pairs

    @property
    def n_transitions(self) -> int:
        return self._counted.n_transitions

    @cached_property
    def example_actions(self) -> Labels:
        """One, if there is any, to show what they look like."""
        pair = first_pair(self.source)
        return encode_labels(self.source, "action", [pair[1]] if pair else [], exact=True)[0]

    def chosen_in(self, states: Ints | slice, choices: Array) -> tuple[Labels, Ints]:
        return self.stored().chosen_in(states, choices)

    def stored(self) -> MDP:
        return self._stored

    @cached_property
    def _stored(self) -> MDP:
        if not self.unchanged():
            raise ModelError("The model's functions or data have changed since this result was found. Find it again.")
        return tabulate(self.source, threads=self.threads).replace(discount=self.discount)

    @cached_property
    def _counted(self) -> Enumerated:
        outcomes = Size.of(self.source, self.state_labels).outcomes
        return enumerated(self.source, is_small(outcomes), None, self.threads)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _OF_STORED:
            raise AttributeError(name)
        return getattr(self.stored(), name)

    def __repr__(self) -> str:
        return f"<{self.n_states:,} states of {self.source}, not stored>"


def is_small(outcomes: float) -> bool:
    """Whether, for one pass over so many, plain Python that stores them is quicker than compiling."""
    return outcomes <= running.PLAIN_WORK


def deferred(model: Model, threads: int | None = None) -> Deferred:
    check_grid_fits(model, available_memory())
    states = states_of(model)
    start = start_distribution(start_of(model), states, normalize=False)
    terms = worth_in(model, states), start, model.discount, model.sense
    return Deferred(states, *terms, model, threads, clock=model.clock)


def _mark_idle(at: Ints, dynamics: Dynamics, index: Any, idle: Array) -> None:
    for i in range(len(idle)):
        at[0] = i
        idle[i] = not has_any(dynamics.actions(state_at(index, i, dynamics.like), *dynamics.action_args))
