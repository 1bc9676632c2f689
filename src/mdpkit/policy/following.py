"""The chain that a policy makes of a model. Of a `Model`, only the actions that the policy takes are tabulated."""

import contextlib
import dataclasses
import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from mdpkit.compiler.deferred import Deferred, deferred
from mdpkit.compiler.diagnose import actions_at, check_step, evenly_spread, one_path
from mdpkit.compiler.factored import Factored
from mdpkit.compiler.filling import Piece
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import locate, offers, read
from mdpkit.compiler.runner import Runner, run
from mdpkit.compiler.stages import RESCALED_MASS, Stage, staged
from mdpkit.compiler.tabulate import Size, filled, step_roundings, store_dynamics
from mdpkit.errors import ModelError, TooLargeError
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.model.terms import signed
from mdpkit.model.transforms.mixture import under_policy
from mdpkit.policy.base import Policy
from mdpkit.policy.reading import PolicyLike, read_policy
from mdpkit.policy.table import TablePolicy, infeasible
from mdpkit.runtime.jit import Array, Ints, frozen
from mdpkit.runtime.memory import available_memory, require_room

# Only speed rests on these.
_OFFERS_PER_OUTCOME = 20  # actions that can be looked through in the time of one outcome
_SAMPLED_PAIRS = 4
_MOST_GROWTH, _MOST_PATHS = 2, 64  # a pair's steps are multiplied out if that gives so few outcomes, against their sum

_DECISION_ROUNDINGS = 6  # of a probability, in merging, rescaling and mixing the decisions; soundness rests on it


class Followed(NamedTuple):
    chain: MDP | Factored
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
    if isinstance(model, MDP):
        return _under(model, policy.table_over(model))
    rows = functools.cache(lambda: _OwnRows(model, table_in(model, policy).fitted_to(model)))

    def job(runner: Runner) -> Followed:
        model.find_terminal(runner)
        return (rows().steps_pay and rows().factored(runner)) or rows().multiplied_out(runner)

    return run(model.source, job, "follow", model.threads)


def _under(mdp: MDP, table: TablePolicy) -> Followed:
    rows = table.rows_in(mdp)
    return Followed(under_policy(mdp, rows), TablePolicy.of_rows(mdp, rows))


def as_followed(model: MDP | Deferred, chain: MDP | Factored, table: TablePolicy) -> MDP | Deferred:
    """The model for a result to keep. It will be tabulated later only if the policy's chain is then still the same."""
    if isinstance(model, MDP):
        return model
    checksum = _checksum(chain)
    return dataclasses.replace(model, unchanged=lambda: _checksum(followed(model, table).chain) == checksum)


def _checksum(chain: MDP | Factored) -> list[tuple[int, int]]:
    parts = chain.stages if isinstance(chain, Factored) else [chain]
    return [(part.rows.checksum(), zlib.crc32(part.reward.data)) for part in parts]


class _OwnRows:
    """Two ways to build them."""

    def __init__(self, listed: Deferred, table: TablePolicy) -> None:
        self._listed, self._model = listed, listed.source
        self.table = dataclasses.replace(table, actions=_as_offered(table.actions, listed.example_actions))
        self._sample()

    def _sample(self) -> None:
        """Estimate the work from a few of the policy's pairs."""
        model, table, count = self._model, self.table, len(self.table.code)
        found = []
        for entry in np.unique((evenly_spread(_SAMPLED_PAIRS) * count).astype(np.int64))[:count]:
            state = table.states[table.first.searchsorted(entry, side="right") - 1]
            offered, action = actions_at(model, state), table.actions[table.code[entry]]
            steps = [float(len(own)) for own in one_path(model, state, action)] if action in offered else [1.0]
            found.append([len(offered), steps[0], sum(steps), math.prod(steps)])
        offered, decided, apart, paths = np.mean(found or [[0.0] * 4], axis=0).tolist()
        self.steps_pay = bool(model.then) and paths > min(_MOST_GROWTH * apart, _MOST_PATHS)
        self._decisions = Size(count, count * decided, count * decided)
        self._whole = Size(count, count * paths, count * min(paths, len(table.states)))
        self._work = count * (apart + offered / _OFFERS_PER_OUTCOME)

    def multiplied_out(self, runner: Runner) -> Followed:
        runner.spend(self._work + self._whole.outcomes)
        require_room(self._whole.bytes, "Storing the policy's transitions", "simulate need not store them.")
        states = self._listed.state_labels
        index = runner.index(states)
        try:
            own = store_dynamics(
                runner, self._restricted(runner, runner.dynamics, index), states, index, self._whole, math.inf
            )
        except TooLargeError:
            raise
        except ModelError:
            self._check(np.flatnonzero(self.table.acting))
            raise
        self._check_counts(np.diff(own.first_pair))
        return Followed(own, self.table) if self.table.probability is None else _under(own, self.table)

    def factored(self, runner: Runner) -> Followed | None:
        """None if the steps cannot be kept apart."""
        listed, states = self._listed, self._listed.state_labels

        def blame(position: int) -> None:
            runner.blame_state(states)(position)
            self._check(np.array([position]))

        runner.spend(self._work)
        index = runner.index(states)
        period = staged(runner, self._restricted(runner, runner.steps[0], index), states, index, self._decisions, blame)
        if not (period and period.stages):
            return None
        sizes = period.stages[0].rows.count, self._decisions, available_memory()
        piece, findings = filled(runner, period.decision, period.index, *sizes, range(len(states)), blame)
        self._check_counts(np.bincount(piece.state[np.isfinite(piece.payoff)], minlength=len(states)))
        stages = self._decision(piece, findings[-1]), *period.stages
        terms = listed.terminal_reward, listed.start, listed.discount, listed.sense
        roundings = step_roundings(self._model) + _DECISION_ROUNDINGS
        return Followed(Factored(states, *terms, stages, listed.terminal, roundings, self._stored), self.table)

    def _stored(self) -> MDP:
        return run(self._model, self.multiplied_out, "follow", self._listed.threads).chain.stored()

    def _decision(self, piece: Piece, cancelled: float) -> Stage:
        """A row for each state, from one for each action that it may take."""
        table, rewards = self.table, signed(piece.payoff, self._model.sense)
        rows = Rows.of(offsets(piece.length), piece.successor, piece.probability).normalized()
        owner = np.repeat(np.arange(len(table.states)), np.diff(table.first))
        if table.probability is not None:
            chance = Rows.of(table.first, owner, table.probability).normalized().probability
            rows, rewards = rows.scaled(chance), rewards * chance
            cancelled += int(np.diff(table.first).max()) * float(np.bincount(owner, np.abs(rewards)).max())
        rows = rows._replace(first=frozen(rows.first[table.first]))
        reward = frozen(np.bincount(owner, rewards, len(table.states)))
        extremes = float(reward.max(initial=0)), -float(reward.min(initial=0))
        return Stage(rows, reward, int(rows.lengths().max()), 3 * RESCALED_MASS, *extremes, cancelled)

    def _restricted(self, runner: Runner, dynamics: Dynamics, index: Any) -> Dynamics:
        table = self.table
        taken = table.first.astype(np.int64), runner.column("action", table.actions, table.code), dynamics.like_action
        arguments = index, *taken, dynamics.actions, dynamics.action_args
        return dynamics._replace(actions=runner.own(_taken), action_args=arguments)

    def _check_counts(self, feasible: Ints) -> None:
        self._check(np.flatnonzero(feasible < np.diff(self.table.first)))

    def _check(self, suspects: Ints) -> None:
        for position in suspects:
            check_feasible(self._model, self.table, self.table.states[position])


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


def check_feasible(model: Model, policy: Policy, state: Any) -> None:
    """Refuse an action of the policy's that the model does not offer in this state, or forbids."""
    if offered := actions_at(model, state):
        for action in policy.possible_actions(state):
            if action not in offered or is_forbidden(model, state, action):
                raise infeasible(state, action, [own for own in offered if not is_forbidden(model, state, own)])


def is_forbidden(model: Model, state: Any, action: Any) -> bool:
    with contextlib.suppress(ModelError):  # what else is wrong with its outcomes is said elsewhere
        return not check_step(model, 0, state, action, None)
    return False
