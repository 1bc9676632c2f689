"""Say what is wrong with a model at one state. Loops only notice trouble; this replays the state in plain Python."""

import itertools
import math
import numbers
from typing import Any

from mdpkit.errors import ModelError, blaming
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.terms import LARGEST_PAYOFF, SUM_TOLERANCE, payoff_name, signed

_FORBIDDEN = "forbidden"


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
        hash(action)
        return list(model.transitions(state, action, *model.extra))


def first_pair(model: Model) -> tuple[Any, Any] | None:
    """A state and one of its actions, to show what they look like."""
    starts = [] if model.start is None else model.starts()[0]
    grid = () if model.grid is None else model.grid_labels()
    for state in itertools.chain(starts, (grid[position] for position in range(len(grid)))):
        for action in actions_at(model, state)[:1]:
            return state, action
    return None


def check_state(model: Model, state: Any, states: Labels | None = None) -> None:
    """Raise `ModelError` if anything is wrong, such as a next state that is not among `states`."""
    problems = set()
    for action in actions_at(model, state):
        problems.add(problem := _problem(model, outcomes_of(model, state, action), states))
        if problem not in (None, _FORBIDDEN):
            raise ModelError(f"State {state!r}, action {action!r}: {problem}")
    if problems == {_FORBIDDEN}:
        raise ModelError(
            f"State {state!r} has no feasible action. Give it one, or none at all if the process ends there."
        )


def _problem(model: Model, outcomes: list[Any], states: Labels | None) -> str | None:
    name, forbidding = payoff_name(model.sense), signed(-math.inf, model.sense)
    for outcome in outcomes:
        if not (isinstance(outcome, tuple | list) and len(outcome) == 3):
            return f"transitions() gave {outcome!r}. Yield (probability, next state, {name}) for each outcome."
        probability, following, payoff = outcome
        if not (_is_number(probability) and 0 <= probability < math.inf):
            return f"the probability of going to {following!r} is {probability!r}. Give a number from 0 to 1."
        if probability == 0:
            continue
        if not (_is_number(payoff) and (abs(payoff) <= LARGEST_PAYOFF or payoff == forbidding)):
            return f"the {name} is {payoff!r}. Give a finite number, or {forbidding} to forbid the action."
        if payoff == forbidding:
            return _FORBIDDEN
        try:
            hash(following)
        except TypeError:
            return f"the next state {following!r} is not hashable. Use a tuple."
        if states is not None and following not in states:
            return f"the next state {following!r} is off the grid. Keep it inside, or widen grid=."
    total = math.fsum(outcome[0] for outcome in outcomes)
    if total == 0:
        return "it has no outcomes. Yield some, or leave the action out of actions()."
    if not model.normalize and abs(total - 1) >= SUM_TOLERANCE:
        return f"the probabilities sum to {total:.10g}, not 1. Correct them, or rescale with normalize=True."
    return None


def _is_number(x: Any) -> bool:
    return hasattr(x, "__float__") and not getattr(x, "ndim", 0) and not isinstance(x, complex)
