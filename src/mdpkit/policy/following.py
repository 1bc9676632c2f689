"""The chain that a policy makes of a model. Of a `Model`, only the actions that the policy takes are tabulated."""

import contextlib
import dataclasses
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from mdpkit.compiler.deferred import Deferred, deferred
from mdpkit.compiler.diagnose import actions_at, evenly_spread, outcomes_of
from mdpkit.compiler.primitives import locate, offers, read
from mdpkit.compiler.runner import Runner, run
from mdpkit.compiler.tabulate import Size, store_dynamics
from mdpkit.errors import ModelError
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.model.transforms.mixture import under_policy
from mdpkit.policy.base import Policy
from mdpkit.policy.reading import PolicyLike, read_policy
from mdpkit.policy.table import TablePolicy, infeasible
from mdpkit.runtime.jit import Array, Ints
from mdpkit.runtime.memory import available_memory

# Only speed rests on these.
_OFFERS_PER_OUTCOME = 20  # actions that can be looked through in the time of one outcome
_SAMPLED_PAIRS = 4


class Followed(NamedTuple):
    chain: MDP
    """The model whose only action is to follow the policy."""
    table: TablePolicy
    """The policy, over the model's states."""


def listed_with(model: Model | MDP, given: PolicyLike, threads: int | None = None) -> tuple[MDP | Deferred, Policy]:
    """The model with its states listed, and the policy read for it."""
    listed = model if isinstance(model, MDP) else deferred(model, threads)
    return listed, read_policy(given, model, listed)


def table_in(model: MDP | Deferred, policy: Policy) -> TablePolicy:
    """Most policies need only the states. One that needs the pairs, as the uniform one does, has them tabulated."""
    return policy.table_over(cast(MDP, model))


def followed(model: MDP | Deferred, policy: Policy) -> Followed:
    table = table_in(model, policy)
    if isinstance(model, Deferred):
        table = table.fitted_to(model)
        model = _own_rows(model, table)
    rows = table.rows_in(model)
    return Followed(under_policy(model, rows), TablePolicy.of_rows(model, rows))


def as_followed(model: MDP | Deferred, chain: MDP, table: TablePolicy) -> MDP | Deferred:
    """The model for a result to keep. It will be tabulated later only if the policy's chain is then still the same."""
    if isinstance(model, MDP):
        return model
    checksum = _checksum(chain)
    return dataclasses.replace(model, unchanged=lambda: _checksum(followed(model, table).chain) == checksum)


def _checksum(chain: MDP) -> tuple[int, int]:
    return chain.rows.checksum(), zlib.crc32(chain.reward.data)


def _own_rows(listed: Deferred, table: TablePolicy) -> MDP:
    model, states = listed.source, listed.state_labels
    actions = _as_offered(table.actions, listed.example_actions)

    def job(runner: Runner) -> MDP:
        size, offers = _estimates(model, table, actions)
        runner.spend(size.outcomes + offers / _OFFERS_PER_OUTCOME)
        dynamics, index = runner.dynamics, runner.index(states)
        taken = table.first.astype(np.int64), runner.column("action", actions, table.code), dynamics.like_action
        arguments = index, *taken, dynamics.actions, dynamics.action_args
        dynamics = dynamics._replace(actions=runner.own(_taken), action_args=arguments)
        return store_dynamics(runner, dynamics, states, index, size, available_memory())

    try:
        own = run(model, job, "follow", listed.threads)
    except ModelError:
        _check_states(model, table, np.flatnonzero(table.acting))
        raise
    _check_states(model, table, np.flatnonzero(np.diff(own.first_pair) < np.diff(table.first)))
    return own


def _estimates(model: Model, table: TablePolicy, actions: Labels) -> tuple[Size, float]:
    """From a few of the policy's pairs: the size of its rows, and the actions offered along with them."""
    count = len(table.code)
    entries = np.unique((evenly_spread(_SAMPLED_PAIRS) * count).astype(np.int64))[:count]
    outcomes = offers = 0
    for entry in entries:
        state, action = table.states[table.first.searchsorted(entry, side="right") - 1], actions[table.code[entry]]
        offered = actions_at(model, state)
        offers += len(offered)
        outcomes += len(outcomes_of(model, state, action)) if action in offered else 0
    scale = count / max(len(entries), 1)
    return Size(count, scale * outcomes, scale * outcomes), scale * offers


def _taken(state: Any, index: Any, first: Ints, taken: Array, like: Any, actions: Any, extra: Any) -> Iterator[Any]:
    """The policy's actions, less any that the model does not offer."""
    i = locate(index, state)
    for entry in range(first[i], first[i + 1]):
        action = read(taken, entry, like)
        if offers(actions(state, *extra), action):
            yield action


def _as_offered(actions: Labels, examples: Labels) -> Labels:
    """As a dict would see it, 3.0 is 3; but the model's functions may index by it."""
    if examples.array.dtype.kind == "i" and actions.array.dtype.kind == "f" and (actions.array % 1 == 0).all():
        return Labels("action", actions.array.astype(np.int64))
    return actions


def _check_states(model: Model, table: TablePolicy, suspects: Ints) -> None:
    for position in suspects:
        check_feasible(model, table, table.states[position])


def check_feasible(model: Model, policy: Policy, state: Any) -> None:
    """Refuse an action of the policy's that the model does not offer in this state, or forbids."""
    if offered := actions_at(model, state):
        for action in policy.possible_actions(state):
            if action not in offered or _is_forbidden(model, state, action):
                raise infeasible(state, action, [own for own in offered if not _is_forbidden(model, state, own)])


def _is_forbidden(model: Model, state: Any, action: Any) -> bool:
    forbidding = signed(-math.inf, model.sense)
    with contextlib.suppress(TypeError, ValueError):  # what is wrong with its outcomes is said elsewhere
        return any(chance > 0 and payoff == forbidding for chance, _, payoff in outcomes_of(model, state, action))
    return False
