"""A `Model` with its states listed and its transitions checked, but not stored."""

import dataclasses
import math
from typing import Any

import numpy as np

from mdpkit.compiler.freeze import fingerprint
from mdpkit.compiler.primitives import conform, locate, state_at
from mdpkit.compiler.runner import Dynamics, Runner, run
from mdpkit.compiler.states import states_of
from mdpkit.compiler.tabulate import Size, start_of, store
from mdpkit.errors import ModelError, TooLargeError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import LARGEST_PAYOFF, SUM_TOLERANCE, signed, start_distribution, terminal_states
from mdpkit.runtime.jit import Array, Floats, Ints, frozen
from mdpkit.runtime.memory import available_memory
from mdpkit.runtime.rounding import add_product

_BACKUPS = 30  # in a typical solve
_ALWAYS_STORED = 2e9  # bytes
_STORED_PER_STATE = 4096  # past this many bytes, a state has so many actions that recomputing them is as quick


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Implicit(Enumerated):
    runner: Runner
    version: Any
    """A fingerprint of the model's code and data, as they were."""
    index: Any
    size: Size
    """Exact, with repeated successors counted apart."""
    idle: Array
    longest: int
    mass_error: float
    largest_reward: float
    cancelled_reward: float

    @property
    def source(self) -> Model:
        return self.runner.model

    @property
    def n_pairs(self) -> int:
        return int(self.size.pairs)

    @property
    def n_transitions(self) -> int:
        return int(self.size.outcomes)

    @property
    def terminal(self) -> Array:
        return self.idle

    def chosen_in(self, states: Ints | slice, choices: Array) -> tuple[Labels, Ints]:
        return self.runner.encode("action", choices, exact=False)

    def stored(self) -> MDP:
        if self.version != _version(self.source):
            raise ModelError("The model's functions or data have changed since it was solved. Solve it again.")
        return store(self.source, self.state_labels, self.size, available_memory(), None).replace(
            discount=self.discount
        )

    def q(self, value: Floats) -> Floats:
        return self.stored().q(value)

    def __repr__(self) -> str:
        return f"<{self.n_states:,} states and {self.n_pairs:,} pairs of {self.runner.model}, not stored>"


def enumerated(model: Model, stored: bool | None, max_states: int | None, threads: int | None) -> Enumerated:
    """The model with its transitions stored if `stored` is true or, by default, if they fit with ease."""
    states = states_of(model, max_states)
    size, memory = Size.of(model, states), available_memory()
    if stored:
        return store(model, states, size, memory, threads)
    if stored is None:
        try:
            return store(
                model, states, size, min(memory / 2, max(_ALWAYS_STORED, _STORED_PER_STATE * len(states))), threads
            )
        except TooLargeError:
            pass
    return run(model, lambda runner: _surveyed(runner, states, size), "survey", threads)


def _version(model: Model) -> Any:
    return fingerprint((model.actions, model.transitions, model.params))


def _surveyed(runner: Runner, states: Labels, size: Size) -> Implicit:
    runner.spend(_BACKUPS * size.outcomes)
    model, index, idle = runner.model, runner.index(states), np.empty(len(states), bool)
    settings = signed(1.0, model.sense), math.inf if model.normalize else SUM_TOLERANCE

    def survey(begin: int, end: int) -> tuple[float, ...]:
        return runner.call(_survey, runner.blame_state(states), runner.dynamics, index, begin, end, *settings, idle)

    pairs, outcomes, *extremes = zip(*size.blocks(len(states), runner.threads).run(survey), strict=True)
    ends, worth = terminal_states(model.ends(), states)
    terminal_reward = np.zeros(len(states))
    terminal_reward[ends] = signed(worth, model.sense)
    start = start_distribution(start_of(model), states, normalize=False)
    size = Size(sum(pairs), sum(outcomes), sum(outcomes))
    longest, *errors = map(max, extremes)
    terms = frozen(terminal_reward), start, model.discount, model.sense
    return Implicit(states, *terms, runner, _version(model), index, size, frozen(idle), int(longest), *errors)


def _survey(
    at: Ints, dynamics: Dynamics, index: Any, begin: int, end: int, sign: float, tolerance: float, idle: Array
) -> tuple[float, ...]:
    pairs = outcomes = longest = 0
    mass_error = largest = cancelled = 0.0
    for i in range(begin, end):
        at[0], idle[i] = i, True
        state, before = state_at(index, i, dynamics.like), pairs
        for action in dynamics.actions(state, *dynamics.action_args):
            conform(action, dynamics.like_action)
            idle[i], length = False, 0
            mass = lost = total = size = 0.0
            for probability, following, payoff in dynamics.transitions(state, action, *dynamics.extra):
                if probability != 0:
                    reward, length = sign * payoff, length + 1
                    fine = abs(reward) <= LARGEST_PAYOFF and locate(index, conform(following, dynamics.like)) >= 0
                    if not (probability > 0 and (fine or reward == -np.inf)):
                        raise ValueError("a bad outcome")
                    mass, lost = add_product(mass, lost, float(probability), 1.0)
                    total, size = total + probability * reward, size + probability * abs(reward)
            if total != -np.inf:
                if not (mass > 0 and abs(mass - 1) < tolerance):
                    raise ValueError("bad probabilities")
                pairs, outcomes, longest = pairs + 1, outcomes + length, max(longest, length)
                mass_error = max(mass_error, abs(mass - 1 + lost))
                largest, cancelled = max(largest, abs(total) / mass), max(cancelled, (size - abs(total)) / mass)
        if pairs == before and not idle[i]:
            raise ValueError("no feasible action")
    return pairs, outcomes, longest, mass_error, largest, cancelled
