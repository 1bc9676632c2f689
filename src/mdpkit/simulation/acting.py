"""A policy in any of its forms, as a function that a simulation of a `Model` can call."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import actions_at, check_state, outcomes_of
from mdpkit.compiler.primitives import conform, draw, locate, read, shared_with_users
from mdpkit.compiler.runner import Dynamics, Runner
from mdpkit.compiler.tabulate import tabulate
from mdpkit.errors import ModelError, blaming
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import encode_objects
from mdpkit.model.rows import offsets
from mdpkit.model.terms import signed
from mdpkit.policy.reading import checked_mixes, is_uniform, policy_rows
from mdpkit.runtime.jit import Array, Floats, Ints, signed_int
from mdpkit.simulation.episodes import pick


class Table(NamedTuple):
    """State i takes action `actions[code[k]]` with `probability[k]`, for k from `first[i]` up to `first[i + 1]`."""

    states: Labels
    first: Ints
    probability: Floats
    actions: Labels
    code: Ints


class Acting:
    def __init__(self, model: Model, policy: Any) -> None:
        self._model = model
        self._ruled = policy if hasattr(policy, "rule") else None
        self._extra: tuple[Any, ...] = ()
        self._source: Table | Callable[..., Any] | None
        if is_uniform(policy):
            self._source = None
        elif hasattr(policy, "chosen"):
            first = offsets(~policy.mdp.terminal)
            self._source = Table(policy.mdp.state_labels, first, np.ones(first[-1]), *policy.chosen)
        elif isinstance(policy, Mapping):
            self._source = _table_of_dict(policy)
        elif callable(function := getattr(policy, "action", policy)):
            self._source, self._extra = function, model.extra_for(function)
        else:
            mdp = tabulate(model)
            first, pairs, probability = policy_rows(mdp, policy)
            self._source = Table(mdp.state_labels, first, probability, mdp.action_labels, mdp.action_code[pairs])

    @property
    def functions(self) -> list[Callable[..., Any]]:
        """The user's code in it."""
        if self._ruled:
            return list(self._ruled.functions)
        return [self._source] if callable(self._source) else []

    def callable_by(self, runner: Runner) -> tuple[Any, tuple[Any, ...]]:
        """f and arguments, where f(state, a uniform number, *arguments) is the action."""
        if self._ruled:
            return self._ruled.rule(runner)  # type: ignore[no-any-return]
        if (table := self._source) is None:
            return runner.own(_any_action), (runner.dynamics, signed(-np.inf, self._model.sense))
        if not isinstance(table, Table):
            return runner.own(_ask), (runner.dynamics.extra[: len(self._extra)], runner.users(table))
        actions, first = runner.column("action", table.actions, table.code), table.first.astype(np.int64)
        rows = runner.index(table.states), first, table.probability.copy(), actions, runner.dynamics.like_action
        return runner.own(_look_up), rows

    def check(self, state: Any) -> None:
        """Raise `ModelError` if the model or the policy is at fault in this state."""
        check_state(self._model, state, None if self._model.grid is None else self._model.grid_labels())
        if not (feasible := actions_at(self._model, state)):
            return
        for action in self._candidates(state):
            if action not in feasible or not all(
                np.isfinite(x) for p, _, x in outcomes_of(self._model, state, action) if p
            ):
                choices = ", ".join(map(repr, feasible[:10])) + ", ..." * (len(feasible) > 10)
                raise ModelError(
                    f"The policy takes action {action!r} in state {state!r}, where it is not feasible. "
                    f"Choose from {choices}."
                )

    def _candidates(self, state: Any) -> list[Any]:
        if (table := self._source) is None:
            return []
        if not isinstance(table, Table):
            with blaming(f"State {state!r}, in the policy"):
                choice = table(state, *self._extra)
                draw(choice, 0.0)
            return [action for action, p in choice.items() if p] if isinstance(choice, Mapping) else [choice]
        i = table.states.position(state) if state in table.states else None
        if i is None or table.first[i] == table.first[i + 1]:
            raise ModelError(
                f"The policy has no action for state {state!r}, which a run reached. "
                "Give one, or use a function of the state."
            )
        return table.actions.listed(table.code[table.first[i] : table.first[i + 1]])


def _table_of_dict(policy: Mapping[Any, Any]) -> Table:
    states, position = encode_objects("state", list(policy), exact=True)
    choices = np.empty(len(policy), object)
    choices[position] = np.fromiter(policy.values(), object, len(policy))
    idle = np.array([choice is None for choice in choices], bool)
    first, _, action, probability = checked_mixes(states, idle, choices)
    return Table(states, first, probability, *encode_objects("action", action.tolist(), exact=False))


def _ask(state: Any, uniform: float, extra: tuple[Any, ...], function: Any) -> Any:
    return draw(function(state, *extra), uniform)


def _any_action(state: Any, uniform: float, dynamics: Dynamics, forbidden: float) -> Any:
    choice, count = dynamics.like_action, 0
    for action in dynamics.actions(state, *dynamics.action_args):
        count += _is_feasible(state, action, dynamics, forbidden)
    if not count:
        raise ValueError("no action")
    left = int(uniform * count)
    for action in dynamics.actions(state, *dynamics.action_args):
        if left >= 0 and _is_feasible(state, action, dynamics, forbidden):
            choice, left = conform(action, dynamics.like_action), left - 1
    return choice


@shared_with_users
def _is_feasible(state: Any, action: Any, dynamics: Dynamics, forbidden: float) -> bool:
    feasible = True
    for chance, _, payoff in dynamics.transitions(state, action, *dynamics.extra):
        feasible = feasible and not (chance != 0 and payoff == forbidden)
    return feasible


def _look_up(
    state: Any, uniform: float, index: Any, first: Ints, probability: Floats, actions: Array, like: Any
) -> Any:
    i = locate(index, state)
    if i < 0 or first[i] == first[i + 1]:
        raise ValueError("no action")
    return read(
        actions, first[i] if first[i + 1] - first[i] == 1 else signed_int(pick(first, probability, i, uniform)), like
    )
