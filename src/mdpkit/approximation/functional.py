"""A `Model` with features. Nothing here depends on the number of its states."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mdpkit.approximation.architecture import Architecture, Branch, PairRows, reached_states
from mdpkit.compiler.diagnose import actions_at, check_state, outcomes_of
from mdpkit.compiler.memo import decided
from mdpkit.compiler.outcomes import Dynamics, walk
from mdpkit.compiler.primitives import (
    conform,
    count_of,
    has_any,
    locate,
    read,
    shared_with_users,
    write,
)
from mdpkit.compiler.runner import Runner, run
from mdpkit.compiler.tabulate import Size
from mdpkit.compiler.thinning import refuse_too_many_paths
from mdpkit.errors import ModelError
from mdpkit.features.basis import Basis, Inline, Matrix, add_builtin_features, add_features, check_fits
from mdpkit.features.builtin import dot, scale_if_finite, take_from
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.rows import offsets
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.threads import Blocks

T = TypeVar("T")


class Setting(NamedTuple):
    """All that a row needs besides the dynamics."""

    discount: float
    features: Inline
    ends: Any
    worth: Floats


class FunctionalArchitecture(Architecture):
    model: Model

    def __init__(self, model: Model, features: Any, sample: Labels, threads: int | None = None) -> None:
        refuse_too_many_paths(model)
        self.model, self._threads = model, threads
        self.probe = next((i for i in range(len(sample)) if actions_at(model, sample[i])), 0)
        """The position of a state in the sample that is not terminal."""
        self.basis = Basis(features, sample, model, self.probe)
        size = Size.of(model, sample)
        self.outcomes_per_state = 1 + size.outcomes / len(sample)
        self.work_per_state = int(self.outcomes_per_state * (4 + len(self.basis)))
        """Of its rows, or of a greedy decision, in transitions of a stored backup."""

    def setting(self, runner: Runner) -> Setting:
        model, ends = self.model, self.model.ends()
        index = runner.growing_index(runner.column_of("state", list(ends)), len(ends))
        worth = signed(np.array([*ends.values(), 0.0], float), model.sense)  # the last is for position -1
        return Setting(model.discount, self.basis.inline(runner), index, worth)

    def rows(self, states: Labels) -> PairRows:
        def job(runner: Runner) -> PairRows:
            column, counts = self._counts(runner, states)
            first, k = offsets(counts).astype(np.int64), len(self.basis)
            check_fits(m := int(first[-1]), k)
            A, constant, b, actions = np.zeros((m, k)), np.empty(m), np.empty(m), runner.empty("action", m)
            self._over(runner, states, _rows, column, self.setting(runner), first, A, constant, b, actions)
            labels, action = runner.encode("action", actions, exact=False)
            rows = [A, constant, b, np.repeat(np.arange(len(states)), counts), action]
            if not (feasible := b > -np.inf).all():
                rows = [array[feasible] for array in rows]
            return PairRows(rows[0], rows[1], rows[2], states, rows[3], labels, rows[4])

        return self._run(job, states)

    def features(self, states: Labels) -> tuple[Matrix, Floats, Floats]:
        def job(runner: Runner) -> tuple[Matrix, Floats, Floats]:
            column, counts = self._counts(runner, states)
            check_fits(len(states), len(self.basis))
            features, worth = np.zeros((len(states), len(self.basis))), np.zeros(len(states))
            self._over(runner, states, _features, column, self.setting(runner), counts, features, worth)
            return features, (counts > 0) * 1.0, worth

        return self._run(job, states)

    def branches(self, state: Any) -> list[Branch]:
        check_state(self.model, state)
        branches = []
        for action in actions_at(self.model, state):
            chances, successors, payoffs = zip(
                *(o for o in outcomes_of(self.model, state, action) if o[0] > 0), strict=True
            )
            probabilities = np.array(chances, float) / math.fsum(map(float, chances))
            if (reward := signed(float(probabilities @ np.array(payoffs, float)), self.model.sense)) > -math.inf:
                branches.append(Branch(action, reward, probabilities.tolist(), list(successors)))
        return branches

    def check(self, state: Any) -> None:
        """Raise `ModelError` if the model, or a feature, is at fault in or next to this state."""
        near = [state, *(successor for branch in self.branches(state) for successor in branch.successors)]
        acting = [other for other in near if actions_at(self.model, other)]
        if acting:
            labels = reached_states(self.model, acting)[0]
            self.basis.at(labels, np.arange(len(labels)))

    def _run(self, job: Callable[[Runner], T], states: Labels) -> T:
        def announced(runner: Runner) -> T:
            runner.spend(4 * self.outcomes_per_state * len(states))
            return job(runner)

        return run(self.model, announced, "rows", self._threads, [self.basis.add_own])

    def _counts(self, runner: Runner, states: Labels) -> tuple[Array, Ints]:
        column, counts = runner.column("state", states, np.arange(len(states))), np.empty(len(states), np.int64)
        self._over(runner, states, _count, column, counts)
        return column, counts

    def _over(self, runner: Runner, states: Labels, loop: Callable[..., None], *arguments: Any) -> None:
        def block(begin: int, end: int) -> None:
            runner.call(loop, lambda i: self.check(states[i]), runner.dynamics, begin, end, *arguments)

        Blocks(len(states), len(states) * self.work_per_state, runner.threads).run(block)


def check_on_grid(model: Model, states: Labels, name: str) -> None:
    if model.grid is not None:
        for outside in np.flatnonzero(model.grid_labels().positions(states.array) < 0):
            raise ModelError(f"{name} has the state {states[outside]!r}, which is off the model's grid. Leave it out.")


@shared_with_users
def _add(sums: tuple[float, float], mass: float, probability: float, state: Any, reward: float, given: Any) -> Any:
    rewards, going_on = sums
    dynamics, setting, out, work = given
    rewards += probability * reward
    if has_any(dynamics.actions(state, *dynamics.action_args)):
        add_features(setting.features, state, probability, out, work)
        return rewards, going_on + probability
    return rewards + probability * setting.discount * setting.worth[locate(setting.ends, state)], going_on


@shared_with_users
def _expect(
    dynamics: Dynamics, setting: Setting, state: Any, action: Any, out: Floats, work: Floats
) -> tuple[float, float]:
    """Set `out`, all zeros, to E[φ(next)]. Returns the expected reward with any terminal worth, and P(going on)."""
    found = walk(dynamics, state, action, _add, (0.0, 0.0), (dynamics, setting, out, work))
    if found.forbidden:
        return -np.inf, 0.0
    reward, going_on = found.total
    scale = 1 / found.mass
    if not scale_if_finite(out, scale):
        raise ValueError("a feature is not finite")
    return reward * scale, going_on * scale


def _count(at: Ints, dynamics: Dynamics, begin: int, end: int, states: Array, counts: Ints) -> None:
    for i in range(begin, end):
        at[0] = i
        counts[i] = count_of(dynamics.actions(read(states, i, dynamics.like), *dynamics.action_args))


def _features(
    at: Ints,
    dynamics: Dynamics,
    begin: int,
    end: int,
    states: Array,
    setting: Setting,
    counts: Ints,
    out: Floats,
    worth: Floats,
) -> None:
    work = np.empty(out.shape[1] + setting.features.width)
    for i in range(begin, end):
        at[0], state = i, read(states, i, dynamics.like)
        if counts[i]:
            add_features(setting.features, state, 1.0, out[i], work)
            if not np.isfinite(out[i].sum()):
                raise ValueError("a feature is not finite")
        else:
            worth[i] = setting.worth[locate(setting.ends, state)]


def _rows(
    at: Ints,
    dynamics: Dynamics,
    begin: int,
    end: int,
    states: Array,
    setting: Setting,
    first: Ints,
    A: Floats,
    constant: Floats,
    b: Floats,
    actions: Array,
) -> None:
    own, work = np.empty(A.shape[1]), np.empty(A.shape[1] + setting.features.width)
    for i in range(begin, end):
        at[0], state, row = i, read(states, i, dynamics.like), first[i]
        for action in dynamics.actions(state, *dynamics.action_args):
            if row == first[i + 1]:
                raise ValueError("the actions differ between calls")
            if row == first[i]:
                own[:] = 0
                add_features(setting.features, state, 1.0, own, work)
            out = A[row]
            b[row], going_on = _expect(dynamics, setting, state, action, out, work)
            constant[row] = 1 - setting.discount * going_on
            take_from(own, setting.discount, out)
            write(actions, row, conform(action, dynamics.like_action))
            row += 1


@shared_with_users
def greedy(
    state: Any, uniform: float, dynamics: Dynamics, setting: Setting, weights: Floats, offset: float, memo: Any
) -> Any:
    """The action with the best reward plus discounted approximate value, as a policy for simulations."""
    return decided(memo, state, dynamics, _best_action, (setting, weights, offset))


@shared_with_users
def _add_value(total: float, mass: float, probability: float, state: Any, reward: float, given: Any) -> Any:
    """Adds all of an outcome's worth but that of the built-in features, which are weighed once for all outcomes."""
    dynamics, setting, weights, offset, out, work = given
    features = setting.features
    if has_any(dynamics.actions(state, *dynamics.action_args)):
        add_builtin_features(features, state, probability, out, work)
        value = offset + features.weigh_own(state, weights, features.extra)
    else:
        value = setting.worth[locate(setting.ends, state)]
    return total + probability * (reward + setting.discount * value)


@shared_with_users
def _best_action(state: Any, dynamics: Dynamics, setting: Setting, weights: Floats, offset: float) -> int:
    n = len(weights) if setting.features.width else 0
    room = np.empty(2 * n + setting.features.width)
    out, work = room[:n], room[n:]
    best, choice, number = -np.inf, 0, -1
    for action in dynamics.actions(state, *dynamics.action_args):
        number += 1
        out[:] = 0
        found = walk(dynamics, state, action, _add_value, 0.0, (dynamics, setting, weights, offset, out, work))
        if not found.forbidden:
            q = (found.total + setting.discount * dot(out, weights)) / found.mass
            if not np.isfinite(q):
                raise ValueError("a feature is not finite")
            if q > best:
                best, choice = q, number
    return choice
