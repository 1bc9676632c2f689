"""A `Model` with its states listed and its transitions checked, but not stored."""

import contextlib
import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.obstacles import Obstacle
from mdpkit.compiler.outcomes import Dynamics, walk
from mdpkit.compiler.primitives import checksum, conform, hashed, locate, shared, state_at
from mdpkit.compiler.runner import Runner, run
from mdpkit.compiler.states import check_grid_fits, states_of
from mdpkit.compiler.tabulate import NoRoomError, Size, Tabulation, check_fits, start_of, store_dynamics
from mdpkit.errors import ModelError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed, start_distribution, terminal_states
from mdpkit.runtime.jit import Array, Ints, frozen
from mdpkit.runtime.memory import available_memory

# Only the choice between storing and recomputing rests on these, and so only speed.
_BACKUPS = 30  # in a typical solve
_ALWAYS_STORED = 2e9  # bytes
_STORED_PER_STATE = 4096  # past this many bytes, a state has so many actions that recomputing them is as quick


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Implicit(Enumerated):
    runner: Runner
    checksum: int
    """Of every outcome, as it was when the model was surveyed."""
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
        """The model that was surveyed. Its functions may read data that has changed since, so it is surveyed again."""
        check_fits(self.size.bytes, available_memory())
        changed = ModelError("The model's functions or data have changed since it was solved. Solve it again.")
        runner = self.runner
        try:
            now, _ = _survey_all(runner, self.state_labels, self.index, self.size)
        except (ModelError, Obstacle) as error:
            raise changed from error
        if now.checksum != self.checksum:
            raise changed
        mdp = store_dynamics(runner, runner.dynamics, self.state_labels, self.index, self.size, available_memory())
        return mdp.replace(discount=self.discount)

    def __repr__(self) -> str:
        return f"<{self.n_states:,} states and {self.n_pairs:,} pairs of {self.runner.model}, not stored>"


def enumerated(model: Model, stored: bool | None, max_states: int | None, threads: int | None) -> Enumerated:
    """The model with its transitions stored if `stored` is true or, by default, if they fit with ease."""
    memory = available_memory()
    check_grid_fits(model, memory)
    tabulation = Tabulation(model, max_states)
    if stored:
        return tabulation.stored(lambda _: memory, threads)
    if stored is None:
        with contextlib.suppress(NoRoomError):
            return tabulation.stored(lambda n: min(memory / 2, max(_ALWAYS_STORED, _STORED_PER_STATE * n)), threads)
    states = tabulation.states or states_of(model, max_states)
    del tabulation  # and what it has recorded
    size = Size.of(model, states)
    return run(model, lambda runner: _surveyed(runner, states, size), "survey", threads)


class _Survey(NamedTuple):
    pairs: int
    outcomes: int
    checksum: int
    longest: int
    mass_error: float
    largest_reward: float
    cancelled_reward: float


def _surveyed(runner: Runner, states: Labels, size: Size) -> Implicit:
    runner.spend(_BACKUPS * size.outcomes)
    model = runner.model
    index = runner.index(states)
    survey, idle = _survey_all(runner, states, index, size)
    ends, worth = terminal_states(model.ends(), states)
    terminal_reward = np.zeros(len(states))
    terminal_reward[ends] = signed(worth, model.sense)
    return Implicit(
        state_labels=states,
        terminal_reward=frozen(terminal_reward),
        start=start_distribution(start_of(model), states, normalize=False),
        discount=model.discount,
        sense=model.sense,
        runner=runner,
        checksum=survey.checksum,
        index=index,
        size=Size(survey.pairs, survey.outcomes, survey.outcomes),
        idle=frozen(idle),
        longest=survey.longest,
        mass_error=survey.mass_error,
        largest_reward=survey.largest_reward,
        cancelled_reward=survey.cancelled_reward,
    )


def _survey_all(runner: Runner, states: Labels, index: Any, size: Size) -> tuple[_Survey, Array]:
    """The findings, and whether each state is without actions."""
    idle = np.empty(len(states), bool)
    blame = runner.blame_state(states)

    def survey(begin: int, end: int) -> tuple[Any, ...]:
        return runner.call(_survey, blame, runner.dynamics, index, begin, end, idle)

    pairs, outcomes, checksums, *extremes = zip(*size.blocks(len(states), runner.threads).run(survey), strict=True)
    return _Survey(sum(pairs), sum(outcomes), functools.reduce(operator.xor, checksums), *map(max, extremes)), idle


@shared
def _note(noted: tuple[Any, ...], mass: float, probability: float, state: Any, reward: float, index: Any) -> Any:
    """Keeps a pair's checksum, its number of outcomes, and the means of its rewards and of their sizes."""
    before, length, total, size = noted
    successor = locate(index, state)
    if successor < 0:
        raise ValueError("an unknown state")
    after = checksum(before, probability, reward, successor)
    return after, length + 1, total + probability * reward, size + probability * abs(reward)


def _survey(at: Ints, dynamics: Dynamics, index: Any, begin: int, end: int, idle: Array) -> tuple[Any, ...]:
    """Check some states, and return the fields of their `_Survey`."""
    pairs = outcomes = checksums = longest = 0
    mass_error = largest = cancelled = 0.0
    for i in range(begin, end):
        at[0] = i
        state = state_at(index, i, dynamics.like)
        idle[i] = True
        pairs_before = pairs
        own_checksum = i
        for action in dynamics.actions(state, *dynamics.action_args):
            idle[i] = False
            own_checksum ^= hashed(conform(action, dynamics.like_action))
            found = walk(dynamics, state, action, _note, (own_checksum, 0, 0.0, 0.0), index)
            own_checksum, length, total, size = found.total
            mass, lost = found.mass, found.lost
            if found.forbidden:
                own_checksum = checksum(own_checksum, 0.0, -np.inf, 0)
            else:
                pairs += 1
                outcomes += length
                longest = max(longest, length)
                mass_error = max(mass_error, abs(mass - 1 + lost))
                largest = max(largest, abs(total) / mass)
                cancelled = max(cancelled, (size - abs(total)) / mass)
        if pairs == pairs_before and not idle[i]:
            raise ValueError("no feasible action")
        checksums ^= own_checksum  # so that it does not matter how the states are cut into blocks
    return pairs, outcomes, checksums, longest, mass_error, largest, cancelled
