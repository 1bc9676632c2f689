"""The check behind the compiler: recompute a sample of a job's states in plain Python, and compare.

The users' functions are not compiled again for it. Two small callers link to the code that the job compiled.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from mdpkit.compiler.backend import traits
from mdpkit.compiler.backend.analysis import SUMMARY
from mdpkit.compiler.diagnose import actions_at, evenly_spread
from mdpkit.compiler.fingerprint import unjitted
from mdpkit.compiler.obstacles import Difference, Obstacle, explain, place_of
from mdpkit.compiler.primitives import conform
from mdpkit.compiler.runner import Dynamics, PlainRunner
from mdpkit.errors import is_users_file
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import LatticeLabels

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
        extremes = labels.extremes() if isinstance(labels, LatticeLabels) else np.array([0, len(labels) - 1])
        spread = (evenly_spread(_SPREAD_STATES) * len(labels)).astype(np.int64)
        groups += [labels.listed(extremes), labels.listed(spread)]
    return list(dict.fromkeys(state for row in itertools.zip_longest(*groups) for state in row if state is not None))


def verify_dynamics(model: Model, dynamics: Dynamics, actions: Any, states: list[Any]) -> list[Any]:
    """Raise `Obstacle` on a difference. Returns the states that have actions. `actions` is the compiled function."""
    plain = PlainRunner(model).dynamics
    acting = []
    work = 0
    for result in actions.overloads.values():
        kind = getattr(result.signature.return_type, "yield_type", result.signature.return_type)
        if hidden := traits.concealed(result.metadata[SUMMARY].returned, kind):
            raise Obstacle(f"{place_of(model.actions)}: an action is {min(map(str, hidden))}; convert it with int().")
    for turn, state in enumerate(states):
        options = _attempt(actions_at, model, state)
        options = [] if options is _FAILED else options
        if len(options) > _MOST_ACTIONS:
            acting.append(state)
            continue
        stride = 1 + len(options) // _ACTIONS_PER_STATE
        expected = _attempt(_replay, state, plain, stride, turn % stride)
        found = _attempt_compiled(model.transitions, _replay, state, dynamics, stride, turn % stride)
        if found is _FAILED:  # a guard has fired, as it will if the job needs this answer
            continue
        if expected is _FAILED or expected[:2] != found[:2] or not _close(expected[2], found[2]):
            same_actions = expected is _FAILED or expected[0] == found[0]
            raise _difference(model.transitions if same_actions else model.actions, state)
        _check_arguments(model.actions, actions, [state, *model.extra])
        _check_arguments(model.transitions, dynamics.transitions, [state, list(options[:1]), *model.extra])
        acting += [state] if options else []
        work += len(found[0]) + len(found[1])
        if work > _MOST_WORK:
            break
    return acting


def verify_function(model: Model, dynamics: Dynamics, function: Any, compiled: Any, states: list[Any]) -> None:
    """The same for a policy or for features, which may be the user's function or our own wrapper around several."""
    for original, copy in _users_parts(function, compiled):
        extra = model.extra_for(original)
        for state in states if copy.overloads else ():
            found = _attempt_compiled(original, _ask, state, copy, dynamics.extra[: len(extra)])
            if found is _FAILED:
                continue
            expected = _attempt(_ask, state, original, extra)
            if expected is _FAILED or not _close(expected, found):
                raise _difference(original, state)
            _check_arguments(original, copy, [state, *extra])


def _users_parts(function: Any, compiled: Any) -> Iterator[tuple[Any, Any]]:
    function = unjitted(function)
    if is_users_file(function.__code__.co_filename):
        yield function, compiled
        return
    for cell, copy in zip(function.__closure__ or (), compiled.py_func.__closure__ or (), strict=True):
        if is_jitted(copy.cell_contents):
            yield from _users_parts(cell.cell_contents, copy.cell_contents)


def _replay(state: Any, dynamics: Dynamics, stride: int, first: int) -> tuple[list[Any], list[Any], list[Any]]:
    """All the state's actions; and the successors, probabilities and payoffs of every `stride`-th one."""
    actions, successors, numbers = [], [], []
    for action in dynamics.actions(state, *dynamics.action_args):
        actions.append(conform(action, dynamics.like_action))
        if (len(actions) - 1) % stride == first:
            for probability, following, payoff in dynamics.transitions(state, action, *dynamics.extra):
                successors.append(conform(following, dynamics.like))
                numbers.append((float(probability), float(payoff)))
    return actions, successors, numbers


def _ask(state: Any, function: Any, extra: tuple[Any, ...]) -> Any:
    return function(state, *extra)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    except Exception:
        return _FAILED


def _attempt_compiled(suspect: Any, caller: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return _compiled(caller)(*arguments)
    except numba.NumbaError as error:
        raise Obstacle(explain(error, suspect, started=False)) from error
    except Exception:
        return _FAILED


@functools.cache
def _compiled(caller: Callable[..., Any]) -> Any:
    return numba.njit(caller, no_cfunc_wrapper=True)


def _close(expected: Any, found: Any) -> bool:
    """A number that results from cancellation is judged by the size of a typical one beside it."""
    expected, found = np.atleast_1d(np.array(expected, float), np.array(found, float))
    if expected.shape != found.shape or not expected.size:
        return not (expected.size or found.size)
    typical = np.median(np.abs(np.nan_to_num(expected, posinf=0, neginf=0)), axis=0)
    return bool(np.isclose(found, expected, rtol=_ROUNDING, atol=_ROUNDING * typical, equal_nan=True).all())


def _check_arguments(function: Any, compiled: Any, arguments: list[Any]) -> None:
    """Compiled code cannot tell NumPy's scalars from Python's, so a function may have assumed that it gets none."""
    for result in compiled.overloads.values():
        assumed = [arguments[i] for i in result.metadata[SUMMARY].python_only if i < len(arguments)]
        if traits.NUMPY in traits.of_constant(assumed):
            raise Obstacle(
                f"{place_of(function)}: it computes with booleans, and an action or a field of params is a NumPy "
                "number, whose booleans follow other rules; convert it with int() or float()."
            )


def _difference(function: Any, state: Any) -> Difference:
    return Difference(f"{place_of(function)}: in state {state!r}, compiled code gives another answer than Python.")
