"""A `Model` with its states listed and its transitions checked, but not stored."""

import contextlib
import dataclasses
import functools
from typing import Any, cast

from mdpkit.compiler.obstacles import Obstacle
from mdpkit.compiler.runner import Runner, run
from mdpkit.compiler.stages import Period, period_of
from mdpkit.compiler.states import check_grid_fits, states_of
from mdpkit.compiler.tabulate import NoRoomError, Size, Tabulation, check_fits, start_of, store_dynamics, worth_in
from mdpkit.errors import ModelError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import start_distribution
from mdpkit.runtime.jit import Array, Ints, frozen
from mdpkit.runtime.memory import available_memory

# Only the choice between storing and recomputing rests on these, and so only speed.
_BACKUPS = 30  # in a typical solve
_SAMPLED_DECISIONS = 3  # states, for an estimate that only shares out the work
_ALWAYS_STORED = 2e9  # bytes
_STORED_PER_STATE = 4096  # past this many bytes, a state has so many actions that recomputing them is as quick


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Implicit(Enumerated):
    runner: Runner
    index: Any
    period: Period
    size: Size
    """Of the decision: exact, with repeated successors counted apart."""
    idle: Array

    @functools.cached_property
    def whole_size(self) -> Size:
        """With the steps multiplied out."""
        outcomes = self.size.outcomes * self.period.paths()
        merged = min(outcomes, self.size.pairs * self.n_states) if self.period.stages else outcomes
        return Size(self.size.pairs, outcomes, merged)

    @property
    def source(self) -> Model:
        return self.runner.model

    @property
    def n_pairs(self) -> int:
        return int(self.size.pairs)

    @property
    def n_transitions(self) -> int:
        return int(self.size.outcomes) + sum(len(stage.rows.successor) for stage in self.period.stages)

    @property
    def terminal(self) -> Array:
        return self.idle

    def chosen_in(self, states: Ints | slice, choices: Array) -> tuple[Labels, Ints]:
        return self.runner.encode("action", choices, exact=False)

    def stored(self) -> MDP:
        """The model that was surveyed. Its functions may read data that has changed since, so it is surveyed again."""
        check_fits(self.whole_size.bytes, available_memory())
        changed = ModelError("The model's functions or data have changed since it was solved. Solve it again.")
        runner = self.runner
        try:
            now = period_of(runner, self.state_labels, self.index, self.size)
        except (ModelError, Obstacle) as error:
            raise changed from error
        if now.checksum() != self.period.checksum():
            raise changed
        size, memory = self.whole_size, available_memory()
        mdp = store_dynamics(runner, runner.dynamics, self.state_labels, self.index, size, memory)
        return mdp.replace(discount=self.discount)

    def __getstate__(self) -> dict[str, Any]:
        """Compiled functions hold addresses, so a copy takes them from its own runner."""
        return vars(self) | {"period": self.period._replace(decision=cast(Any, None))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, period=state["period"].made_by(state["runner"]))

    def __repr__(self) -> str:
        return f"<{self.n_states:,} states and {self.n_pairs:,} pairs of {self.runner.model}, not stored>"


def enumerated(model: Model, stored: bool | None, max_states: int | None, threads: int | None) -> Enumerated:
    """The model with its transitions stored if `stored` is true or, by default, if they fit with ease.

    By default, the steps of a period are never multiplied out.
    """
    memory = available_memory()
    check_grid_fits(model, memory)
    if model.then and not stored:
        states = states_of(model, max_states)
        size = Size.of_backup(model, states, _SAMPLED_DECISIONS)
        return run(model, lambda runner: _surveyed(runner, states, size), "survey", threads)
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


def _surveyed(runner: Runner, states: Labels, size: Size) -> Implicit:
    runner.spend(_BACKUPS * size.outcomes)
    model = runner.model
    index = runner.index(states)
    period = period_of(runner, states, index, size)
    return Implicit(
        state_labels=states,
        terminal_reward=worth_in(model, states),
        start=start_distribution(start_of(model), states, normalize=False),
        discount=model.discount,
        sense=model.sense,
        clock=model.clock,
        runner=runner,
        index=index,
        period=period,
        size=Size(period.survey.pairs, period.survey.outcomes, period.survey.outcomes),
        idle=frozen(period.marks.idle),
    )
