"""Say what is wrong with a model at one state. Loops only notice trouble; this replays the state in plain Python."""

import contextlib
import itertools
import math
import numbers
from typing import Any

import numpy as np

from mdpkit.errors import ModelError, blaming
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.terms import LARGEST_PAYOFF, NEGATIVE_TOLERANCE, SUM_TOLERANCE, payoff_name, signed, sum_advice
from mdpkit.runtime.jit import Floats

_FORBIDDEN = "forbidden"
_STEPS_SHOWN, _LABELS_SHOWN = 3, 16  # only what compiles rests on these


def actions_at(model: Model, state: Any) -> Any:
    """The actions as a range or a list."""
    if state in model.ends():
        return []
    with blaming(f"State {state!r}, in actions()"):
        actions = model.actions(state, *model.extra)
        if actions is None or isinstance(actions, str | numbers.Number):
            raise ModelError(
                f"State {state!r}: actions() gave {actions!r}. Give a range or a list of actions, "
                "and an empty one where the process ends."
            )
        return actions if isinstance(actions, range) else list(actions)


def outcomes_of(model: Model, state: Any, action: Any) -> list[Any]:
    with blaming(f"State {state!r}, action {action!r}, in transitions()"):
        hash(action)  # an action must be hashable
        return list(model.transitions(state, action, *model.extra))


def first_pair(model: Model) -> tuple[Any, Any] | None:
    """A state and one of its actions, to show what they look like."""
    starts = [] if model.start is None else model.starts()[0]
    grid = () if model.grid is None else map(model.grid_labels().__getitem__, range(model.grid_size()))
    for state in itertools.chain(starts, grid):
        if actions := actions_at(model, state):
            return state, actions[0]
    return None


def some_labels(model: Model) -> tuple[list[Any], list[Any]]:
    """Some states and actions near the start, to show what they look like."""
    pair = first_pair(model)
    states, actions = [model.some_state()], []
    with contextlib.suppress(ModelError, TypeError, ValueError):  # the job will say what is wrong
        state = pair[0] if pair else states[0]
        for _ in range(_STEPS_SHOWN):
            options = actions_at(model, state)
            actions += [*options[:_LABELS_SHOWN], *options[-1:]]
            if not options:
                break
            outcomes = outcomes_of(model, state, options[-1])
            reached = [following for chance, following, payoff in outcomes if chance > 0 and math.isfinite(payoff)]
            if model.grid is not None or not reached:
                break
            states += [*reached[:_LABELS_SHOWN], reached[-1]]
            state = next((each for each in reached if each != state), state)
    return states, actions or [0]


def evenly_spread(count: int) -> Floats:
    """Shares from 0 to 1 for sampling states, spread by the golden ratio so as not to fall in step with a grid."""
    shares: Floats = np.arange(0.5, count) * (math.sqrt(5) - 1) / 2 % 1
    return shares


def check_state(model: Model, state: Any, states: Labels | None = None) -> None:
    """Raise `ModelError` if anything is wrong, such as a next state that is not among `states`."""
    problems = set()
    for action in actions_at(model, state):
        problem = _problem(model, outcomes_of(model, state, action), states)
        problems.add(problem)
        if problem not in (None, _FORBIDDEN):
            raise ModelError(f"State {state!r}, action {action!r}: {problem}")
    if problems == {_FORBIDDEN}:
        raise ModelError(
            f"State {state!r} has no feasible action. Give it one, or none at all if the process ends there."
        )


def _problem(model: Model, outcomes: list[Any], states: Labels | None) -> str | None:
    name = payoff_name(model.sense)
    forbidding = signed(-math.inf, model.sense)
    for outcome in outcomes:
        if not (isinstance(outcome, tuple | list) and len(outcome) == 3):
            return f"transitions() gave {outcome!r}. Yield (probability, next state, {name}) for each outcome."
        probability, following, payoff = outcome
        if not (_is_number(probability) and -NEGATIVE_TOLERANCE <= probability < math.inf):
            return f"the probability of going to {following!r} is {probability!r}. Give a number from 0 to 1."
        if probability <= 0:
            continue
        if not (_is_number(payoff) and (abs(float(payoff)) <= LARGEST_PAYOFF or payoff == forbidding)):
            return f"the {name} is {payoff!r}. Give a finite number, or {forbidding} to forbid the action."
        if payoff == forbidding:
            return _FORBIDDEN
        try:
            hash(following)
        except TypeError:
            return f"the next state {following!r} is not hashable. Use a tuple."
        if states is not None and following not in states:
            return f"the next state {following!r} is off the grid. Keep it inside, or widen grid=."
    total = math.fsum(max(outcome[0], 0) for outcome in outcomes)
    if total == 0:
        return "it has no outcomes. Yield some, or leave the action out of actions()."
    if not model.normalize and abs(total - 1) >= SUM_TOLERANCE:
        return f"the probabilities sum to {total:.10g}, not 1. {sum_advice(total)}"
    return None


def _is_number(x: Any) -> bool:
    return hasattr(x, "__float__") and not getattr(x, "ndim", 0) and not isinstance(x, complex)
