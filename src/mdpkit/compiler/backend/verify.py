"""The check behind the compiler: recompute a sample of a job's states in plain Python, and compare.

The users' functions are not compiled again for it. Small loops link to the code that the job compiled.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mdpkit.compiler.diagnose import actions_at, evenly_spread, reached_by, step_outcomes
from mdpkit.compiler.obstacles import Difference, Obstacle, Uncompilable, place_of
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import conform, read, write
from mdpkit.compiler.runner import Features, Runner
from mdpkit.compiler.steps import with_any_action
from mdpkit.model.axes import AxisGrid
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import LatticeLabels
from mdpkit.runtime.jit import Array, Floats, Ints

# The size of the sample trades the time of a first compilation against the chance of noticing a difference.
_SPREAD_STATES = 32
_ACTIONS_PER_STATE = 8
_MOST_ACTIONS = 1_000_000  # of one state; a simulation can afford a range that is far too long to list
_MOST_WORK = 20_000  # actions and outcomes

_ROUNDING = 1e-12  # the relative difference that is put down to the last bits of floats
_FAILED = object()


def sample_of(listings: Iterable[Labels]) -> list[Any]:
    """Each listing's extreme states, in turn with states from all over it."""
    groups = []
    for labels in filter(len, listings):
        extremes = labels.extremes() if isinstance(labels, LatticeLabels | AxisGrid) else np.array([0, len(labels) - 1])
        spread = (evenly_spread(_SPREAD_STATES) * len(labels)).astype(np.int64)
        groups += [labels.listed(extremes), labels.listed(spread)]
    return list(dict.fromkeys(state for row in itertools.zip_longest(*groups) for state in row if state is not None))


def verify_dynamics(runner: Runner, states: list[Any]) -> list[Any]:
    """Raise `Obstacle` on a difference. Returns the states that have actions."""
    acting, reached = _verify_step(runner, 0, states)
    for step in range(1, len(runner.steps)):
        chosen = (evenly_spread(_SPREAD_STATES) * len(reached)).astype(int).tolist() if reached else []
        reached = _verify_step(runner, step, [*reached[:1], *reached[-1:], *(reached[i] for i in chosen)])[1]
    return acting


def _verify_step(runner: Runner, step: int, states: list[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the states that have actions, and those that they lead to."""
    model, work = runner.model, 0
    acting, reached = list[Any](), list[Any]()
    source, target = runner.kind_after(step - 1) if step else "state", runner.kind_after(step)
    dynamics = with_any_action(runner.own, runner.steps[step]) if step else runner.steps[0]
    for turn, given in enumerate(states):
        if (column := _attempt(runner.column_of, source, [given])) is _FAILED:
            continue
        state = runner.label(source, column, 0)
        options = [None] if step else _attempt(actions_at, model, state)
        count = 0 if options is _FAILED else len(options)
        acting += [state] if count else []
        if count > _MOST_ACTIONS:
            continue
        stride = 1 + count // _ACTIONS_PER_STATE
        expected = _attempt(_expected, runner, step, state, options, slice(turn % stride, None, stride))
        n = 0 if expected is _FAILED else len(expected[1])
        found = runner.empty("action", count), runner.empty(target, n), np.empty((n, 2))
        arguments = dynamics, column, runner.like(source), stride, turn % stride, *found
        counts = _attempt_compiled(runner, _replay, *arguments)
        if counts is _FAILED:  # a guard has fired, as it will if the job needs this answer
            continue
        if (
            options is _FAILED
            or counts[0] != count
            or (not step and expected is not _FAILED and not np.array_equal(expected[0], found[0]))
        ):
            raise _difference(model.actions, state)
        if (
            expected is _FAILED
            or counts[1] != n
            or not (np.array_equal(expected[1], found[1]) and _close(expected[2], found[2]))
        ):
            raise _difference(model.functions[1 + step], state)
        reached += expected[3]
        work += count + n
        if work > _MOST_WORK:
            break
    return acting, list(dict.fromkeys(reached))


def _expected(runner: Runner, step: int, state: Any, options: Any, tried: slice) -> tuple[Any, ...]:
    """The actions, the next states and the numbers, as `_replay` writes them; and the states that can follow."""
    outcomes = [outcome for action in options[tried] for outcome in step_outcomes(runner.model, step, state, action)]
    numbers = [(float(probability), float(payoff)) for probability, _, payoff in outcomes]
    actions = None if step else runner.column_of("action", list(options))
    successors = runner.column_of(runner.kind_after(step), [each[1] for each in outcomes])
    return actions, successors, numbers, reached_by(outcomes)


def _replay(
    at: Ints,
    dynamics: Dynamics,
    states: Array,
    like: Any,
    stride: int,
    first: int,
    actions: Array,
    successors: Array,
    numbers: Floats,
) -> tuple[int, int]:
    """Write all of a state's actions, and the outcomes of every `stride`-th one. Returns the two counts."""
    at[0] = count = n = 0
    state = read(states, count, like)
    for action in dynamics.actions(state, *dynamics.action_args):
        if count < len(actions):
            write(actions, count, conform(action, dynamics.like_action))
        if count % stride == first:
            for probability, following, payoff in dynamics.transitions(state, action, *dynamics.extra):
                if n < len(numbers):
                    write(successors, n, conform(following, dynamics.like))
                    numbers[n, 0], numbers[n, 1] = probability, payoff
                n += 1
        count += 1
    return count, n


def verify_function(runner: Runner, function: Any, compiled: Any, features: Features | None, states: list[Any]) -> None:
    """The same for a policy, or for features."""
    model, likes = runner.model, (runner.like("state"), runner.like("action"))
    for state in states:
        column = runner.column_of("state", [state])
        if features:
            expected, found = np.zeros(features.length), np.zeros(features.length)
            outcome = _attempt_compiled(
                runner, _add_features, runner.like("state"), column, compiled, runner.extra, found
            )
            agree = _attempt(function, state, 1.0, expected, model.extra) is not _FAILED and _close(expected, found)
        else:
            extra, chosen = model.extra_for(function), runner.empty("action", 1)
            outcome = _attempt_compiled(runner, _decide, likes, column, compiled, runner.extra[: len(extra)], chosen)
            wanted = _attempt(runner.column_of, "action", [_attempt(function, state, *extra)])
            agree = outcome is not _FAILED and wanted is not _FAILED and np.array_equal(wanted, chosen)
        if outcome is not _FAILED and not agree:
            raise _difference(features.functions[0] if features else function, state)


def _add_features(at: Ints, like: Any, states: Array, add: Any, extra: tuple[Any, ...], out: Floats) -> None:
    at[0] = 0
    add(read(states, at[0], like), 1.0, out, extra)


def _decide(at: Ints, likes: tuple[Any, Any], states: Array, policy: Any, extra: tuple[Any, ...], out: Array) -> None:
    at[0] = 0
    write(out, at[0], conform(policy(read(states, at[0], likes[0]), *extra), likes[1]))


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        return function(*arguments)
    return _FAILED


def _attempt_compiled(runner: Runner, loop: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return runner.call(loop, lambda _: None, *arguments)
    except Uncompilable:
        raise
    except Obstacle:
        return _FAILED


def _close(expected: Any, found: Any) -> bool:
    """A number that results from cancellation is judged by the size of a typical one beside it."""
    expected, found = np.atleast_1d(np.array(expected, float), np.array(found, float))
    if expected.shape != found.shape or not expected.size:
        return not (expected.size or found.size)
    typical = np.median(np.abs(np.nan_to_num(expected, posinf=0, neginf=0)), axis=0)
    return bool(np.isclose(found, expected, rtol=_ROUNDING, atol=_ROUNDING * typical, equal_nan=True).all())


def _difference(function: Any, state: Any) -> Difference:
    return Difference(f"{place_of(function)}: in state {state!r}, compiled code gives another answer than Python.")
