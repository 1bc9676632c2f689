"""The passes over a model's functions that backups and sweeps share."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mdpkit.bellman.rules.rule import Rule, newton_step
from mdpkit.bellman.vectors import NOTHING_YET, Tally, tallied
from mdpkit.compiler.implicit import Implicit
from mdpkit.compiler.outcomes import Dynamics, walk
from mdpkit.compiler.primitives import conform, count_of, locate, read, same, shared, shared_with_users, state_at, write
from mdpkit.runtime.jit import Array, Floats, Ints, unsigned
from mdpkit.runtime.rounding import add_product

T = TypeVar("T")


class Weights(NamedTuple):
    """A pass computes E[reward·`reward` + v(next)·`future`]."""

    reward: float
    future: float
    compensated: bool = False


def on_states(process: Implicit, loop: Callable[..., T], dynamics: Dynamics, states: range, *arguments: Any) -> T:
    """Run one of the loops below, on the period's decision."""
    runner, index = process.runner, process.period.index
    blame = runner.blame_state(process.state_labels)
    return runner.call(loop, blame, dynamics, index, states.start, states.stop, states.step, *arguments)


def following(process: Implicit, policy: Array, dynamics: Dynamics | None = None) -> Dynamics:
    """The model, by default of a whole period, in which each state has only the policy's action."""
    dynamics = dynamics or process.runner.dynamics
    arguments = process.index, process.idle, policy, dynamics.like_action
    return dynamics._replace(actions=process.runner.own(_only_action), action_args=arguments)


def _only_action(state: Any, index: Any, idle: Array, policy: Array, like: Any) -> Iterator[Any]:
    i = locate(index, state)
    if not idle[i]:
        yield read(policy, i, like)


@shared
def _add(sums: tuple[float, ...], mass: float, probability: float, state: Any, reward: float, given: Any) -> Any:
    rewards, future, lost = sums
    index, v, compensated = given
    value = v[unsigned(max(locate(index, state), 0))]  # only a forbidden outcome can miss
    if compensated:
        future, lost = add_product(future, lost, probability, value)
    else:
        future += probability * value
    return rewards + probability * reward, future, lost


@shared_with_users
def q_factor(dynamics: Dynamics, index: Any, state: Any, action: Any, weights: Weights, v: Floats) -> Any:
    found = walk(dynamics, state, action, _add, (0.0, 0.0, 0.0), (index, v, weights.compensated), 0.0, True)
    rewards, future, lost = found.total
    mass = found.mass + found.lost if weights.compensated else found.mass
    return (weights.reward * rewards + weights.future * (future + lost)) / mass


def maximise(
    at: Ints,
    dynamics: Dynamics,
    index: Any,
    begin: int,
    end: int,
    step: int,
    weights: Weights,
    otherwise: Floats,
    v: Floats,
    ahead: Floats,
    out: Floats,
    policy: Array,
) -> tuple[Tally, Tally]:
    """out ← the greatest Q-factor, or `otherwise` in a state without actions. Successors are worth `ahead`."""
    change = extent = NOTHING_YET
    for i in range(begin, end, step):
        at[0] = i
        state = state_at(index, i, dynamics.like)
        best, choice = -np.inf, dynamics.like_action
        for action in dynamics.actions(state, *dynamics.action_args):
            q = q_factor(dynamics, index, state, action, weights, ahead)
            if q > best:
                best, choice = q, conform(action, dynamics.like_action)
        best = best if best > -np.inf else otherwise[i]
        change, extent = tallied(change, best - v[i]), tallied(extent, best)
        out[i] = best
        write(policy, i, choice)
    return change, extent


@shared
def _write(entry: int, mass: float, probability: float, state: Any, reward: float, given: Any) -> int:
    index, end, successors, probabilities = given
    if entry == end:
        raise ValueError("the outcomes differ between calls")
    successors[unsigned(entry)], probabilities[unsigned(entry)] = max(locate(index, state), 0), probability
    return entry + 1


def write_rows(
    at: Ints,
    dynamics: Dynamics,
    index: Any,
    begin: int,
    end: int,
    step: int,
    room: int,
    successor: Ints,
    probability: Floats,
) -> None:
    """Each state's one row, rescaled, into arrays of zeros that have the same room for every state."""
    for i in range(begin, end, step):
        at[0] = i
        state = state_at(index, i, dynamics.like)
        for action in dynamics.actions(state, *dynamics.action_args):
            given = index, (i + 1) * room, successor, probability
            found = walk(dynamics, state, action, _write, i * room, given, 0.0, True)
            for entry in range(i * room, found.total):
                probability[unsigned(entry)] /= found.mass


def count_actions(at: Ints, dynamics: Dynamics, index: Any, begin: int, end: int, step: int, counts: Ints) -> None:
    for i in range(begin, end, step):
        at[0] = i
        counts[i] = count_of(dynamics.actions(state_at(index, i, dynamics.like), *dynamics.action_args))


def q_factors(
    at: Ints,
    dynamics: Dynamics,
    index: Any,
    begin: int,
    end: int,
    step: int,
    weights: Weights,
    first_pair: Ints,
    v: Floats,
    q: Floats,
    actions: Array,
) -> None:
    """Each pair's Q-factor and action, forbidden ones included."""
    for i in range(begin, end, step):
        at[0] = i
        state, pair = state_at(index, i, dynamics.like), first_pair[i]
        for action in dynamics.actions(state, *dynamics.action_args):
            if pair == first_pair[i + 1]:
                raise ValueError("the actions differ between calls")
            q[pair] = q_factor(dynamics, index, state, action, weights, v)
            write(actions, pair, conform(action, dynamics.like_action))
            pair += 1


@shared
def _add_stay(stay: float, mass: float, probability: float, following: Any, reward: float, state: Any) -> Any:
    return stay + probability * same(following, state)


def sweep_by_rule(
    at: Ints,
    dynamics: Dynamics,
    index: Any,
    begin: int,
    end: int,
    step: int,
    weights: Weights,
    rule: Rule,
    q: Floats,
    stay: Floats,
    v: Floats,
) -> None:
    """Gauss-Seidel, with a Newton step in each state. `q` and `stay` have room for any state."""
    for i in range(begin, end, step):
        at[0] = i
        state, count = state_at(index, i, dynamics.like), 0
        for action in dynamics.actions(state, *dynamics.action_args):
            if count == len(q):
                raise ValueError("the actions differ between calls")
            q[count] = q_factor(dynamics, index, state, action, weights, v)
            found = walk(dynamics, state, action, _add_stay, 0.0, state, 0.0, True)
            stay[count] = found.total / found.mass
            count += 1
        if count:
            v[i] += newton_step(rule, q[:count], stay[:count], weights.future, v[i])
