"""The policies that improvers propose: greedy for a sum of features, except in the states of a table."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mdpkit.approximation.architecture import start_states
from mdpkit.approximation.functional import FunctionalArchitecture, Setting, greedy
from mdpkit.compiler.coordinates import varying_shape
from mdpkit.compiler.diagnose import actions_at, first_pair
from mdpkit.compiler.memo import PLAIN_STATES, empty_memo
from mdpkit.compiler.obstacles import Obstacle
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import has_any, locate, read, shared_with_users, write
from mdpkit.compiler.runner import PlainRunner, Runner, run
from mdpkit.errors import ModelError
from mdpkit.features.basis import add_builtin_features
from mdpkit.features.builtin import dot
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, plain
from mdpkit.model.lattice import subset
from mdpkit.model.mdp import MDP
from mdpkit.planning.features import Recipe, coordinates
from mdpkit.policy.base import InLoop, Policy
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.threads import Blocks

T = TypeVar("T")

_FEW = 100  # states, whose values are not worth compiling for; only speed rests on it


class Table(NamedTuple):
    """A value, in the solvers' sign, and an action for some states that are not terminal."""

    states: Labels
    values: Floats
    actions: Labels
    codes: Ints


class Values(NamedTuple):
    """A `Greedy` in the form that loops take."""

    setting: Setting
    weights: Floats
    offset: float
    index: Any
    listed_values: Floats
    listed_actions: Array
    memo: Any


class Compiled(FunctionalArchitecture):
    """A search soon has work enough to compile, and must round alike whether or not an earlier one has."""

    def __init__(self, model: Model, features: Any, sample: Labels, threads: int | None = None) -> None:
        super().__init__(model, features, sample, threads)
        points = coordinates(sample, model)[0]
        self.extremes = subset(sample, np.unique([self.probe, *points.argmin(axis=0), *points.argmax(axis=0)]))
        """Features that take their ranges from the sample come out the same from these."""

    def with_features(self, features: Any, model: Model) -> "Compiled":
        """Those that take their ranges from the sample get the same ones. The `model` may have another discount."""
        other = copy.copy(self)
        other.model, other.basis = model, Compiled(model, features, self.extremes).basis
        return other

    def _run(self, job: Callable[[Runner], T], states: Labels) -> T:
        def compiled(runner: Runner) -> T:
            runner.spend(math.inf)
            return job(runner)

        return super()._run(compiled, states)

    def acts(self, states: Labels) -> Array:
        """Which of them are not terminal."""
        return self._run(lambda runner: self._counts(runner, states)[1] > 0, states)


class Greedy(Policy):
    def __init__(
        self,
        architecture: Compiled,
        recipe: Recipe,
        weights: Floats,
        offset: float,
        table: Table | None = None,
    ) -> None:
        self.architecture, self.recipe, self.table = architecture, recipe, table
        self.weights, self.offset = np.ascontiguousarray(weights, float), float(offset)
        self._prepared: dict[type, Values] = {}
        self._decide: Callable[[Any], Any] | None = None

    @property
    def model(self) -> Model:
        return self.architecture.model

    def with_table(self, table: Table | None, shift: float = 0.0) -> "Greedy":
        return Greedy(self.architecture, self.recipe, self.weights, self.offset + shift, table)

    def with_feature(self, name: str, weight: float, recipe: Recipe, given: Any, model: Model) -> "Greedy":
        """The `recipe` adds the feature of this name to its own. The `model` has the discount to act on."""
        architecture = self.architecture.with_features(recipe.features(given), model)
        weights = np.insert(self.weights, architecture.basis.names.index(name), weight)
        return Greedy(architecture, recipe, weights, self.offset)

    def prepared(self, runner: Runner) -> Values:
        """For this dialect. Listing a large table takes a while, so it is done once."""
        setting = self.architecture.setting(runner)
        if type(runner) not in self._prepared:
            if table := self.table:
                listed = (
                    runner.index(table.states),
                    table.values.copy(),
                    runner.column("action", table.actions, table.codes),
                )
            else:
                listed = runner.growing_index(runner.empty("state", 0), 0), np.empty(0), runner.empty("action", 0)
            if isinstance(runner, PlainRunner):
                setting = _weighing_once(setting, self.weights)
            self._prepared[type(runner)] = Values(setting, self.weights, self.offset, *listed, empty_memo(runner))
        values = self._prepared[type(runner)]
        return values if isinstance(runner, PlainRunner) else values._replace(setting=setting)

    def values(self, states: Labels) -> Floats:
        """In the solvers' sign."""

        def job(runner: Runner) -> Floats:
            runner.spend(math.inf if len(states) > _FEW else 0)
            column, out = runner.column("state", states, np.arange(len(states))), np.empty(len(states))
            arguments = column, self.prepared(runner), out
            Blocks(len(states), len(states) * len(self.weights), runner.threads).run(
                lambda *block: runner.call(_evaluate, self._blame(states), runner.dynamics, *block, *arguments)
            )
            return out

        return run(self.model, job, "values", None, self.user_functions())

    def action(self, state: Any) -> Any:
        state = plain(state)
        if not actions_at(self.model, state):
            return None
        self._decide = self._decide or run(self.model, self._decider, "decide", 1, self.user_functions())
        try:
            return self._decide(state)
        except Obstacle as obstacle:
            if varying_shape(self.model):  # a tuple may have outgrown its room after all
                return self._decider(PlainRunner(self.model))(state)
            raise ModelError(f"{obstacle} Give a state of the model.") from None

    def table_over(self, mdp: MDP) -> TablePolicy:
        def job(runner: Runner) -> TablePolicy:
            runner.spend(mdp.n_transitions)
            acting = np.flatnonzero(~mdp.terminal)
            states, actions = runner.column("state", mdp.state_labels, acting), runner.empty("action", len(acting))
            blame = self._blame(subset(mdp.state_labels, acting))
            values = self.prepared(runner)
            Blocks(len(acting), len(acting) * self.work_per_decision(), runner.threads).run(
                lambda *block: runner.call(_choose, blame, runner.dynamics, *block, states, values, actions)
            )
            return TablePolicy.of_codes(mdp, *runner.encode("action", actions, exact=False))

        return run(self.model, job, "decide", None, self.user_functions())

    def in_loop(self, runner: Runner) -> InLoop:
        own = runner.for_model(self.model)
        return runner.own(best_action), (self.prepared(own), own.dynamics)

    def user_functions(self) -> list[Callable[..., Any]]:
        return [*self.model.functions, self.architecture.basis.add_own]

    def work_per_decision(self) -> int:
        return self.architecture.work_per_state

    def _decider(self, runner: Runner) -> Callable[[Any], Any]:
        runner.spend(math.inf)
        values = self.prepared(runner)

        def decide(state: Any) -> Any:
            column, chosen = runner.column_of("state", [state]), runner.empty("action", 1)
            runner.call(
                _choose, lambda _: self.architecture.check(state), runner.dynamics, 0, 1, column, values, chosen
            )
            return runner.label("action", chosen, 0)

        pair = first_pair(self.model)
        if pair:
            decide(pair[0])  # so that a failure to compile is met here, where the job can fall back
        return decide

    def _blame(self, states: Labels) -> Callable[[int], None]:
        return lambda position: self.architecture.check(states[position])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": {}, "_decide": None}


def myopic(model: Model, given: Any, *, embedded: bool = False) -> Greedy:
    """Its values are 0, so it takes the best immediate payoff. It has the `given` features, so as to compile alike."""
    starts = start_states(model)[0]
    points, embedded = coordinates(starts, model, embedded=embedded)
    recipe = Recipe(given is not None, 0, np.zeros((1 + points.shape[1], 0)), embedded)
    architecture = Compiled(model, recipe.features(given), starts)
    return Greedy(architecture, recipe, np.zeros(len(architecture.basis)), 0.0)


def _weighing_once(setting: Setting, weights: Floats) -> Setting:
    """In plain Python, the features of a state take far longer than a look at a cache."""
    features = setting.features
    weigh = functools.lru_cache(PLAIN_STATES)(lambda state: features.weigh_own(state, weights, features.extra))
    return setting._replace(features=features._replace(weigh_own=lambda state, *_: weigh(state)))


@shared_with_users
def best_action(state: Any, uniform: float, values: Values, dynamics: Dynamics) -> Any:
    position = locate(values.index, state)
    if position >= 0:
        return read(values.listed_actions, position, dynamics.like_action)
    return greedy(state, uniform, dynamics, values.setting, values.weights, values.offset, values.memo)


@shared_with_users
def value_at(state: Any, values: Values, dynamics: Dynamics, room: Floats) -> float:
    """`room` is as from `room_for`."""
    position = locate(values.index, state)
    if position >= 0:
        return values.listed_values[position]  # type: ignore[no-any-return]
    if not has_any(dynamics.actions(state, *dynamics.action_args)):
        return values.setting.worth[locate(values.setting.ends, state)]  # type: ignore[no-any-return]
    features, weights = values.setting.features, values.weights
    value: float = values.offset + features.weigh_own(state, weights, features.extra)
    if features.width:
        builtin = room[: len(weights)]
        builtin[:] = 0
        add_builtin_features(features, state, 1.0, builtin, room[len(weights) :])
        value += dot(builtin, weights)
    return value


@shared_with_users
def room_for(values: Values) -> Floats:
    return np.empty(2 * len(values.weights) + values.setting.features.width)


def _evaluate(at: Ints, dynamics: Dynamics, begin: int, end: int, states: Array, values: Values, out: Floats) -> None:
    room = room_for(values)
    for i in range(begin, end):
        at[0] = i
        out[i] = value_at(read(states, i, dynamics.like), values, dynamics, room)


def _choose(at: Ints, dynamics: Dynamics, begin: int, end: int, states: Array, values: Values, out: Array) -> None:
    for i in range(begin, end):
        at[0] = i
        write(out, i, best_action(read(states, i, dynamics.like), 0.0, values, dynamics))
