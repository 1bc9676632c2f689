"""Say what is wrong with a model at one state. Loops only notice trouble; this replays the state in plain Python."""

import contextlib
import functools
import itertools
import math
import numbers
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.compiler.primitives import conform
from mdpkit.errors import ModelError, blaming
from mdpkit.model.functions import Model, ThinnedModel
from mdpkit.model.labels import Labels
from mdpkit.model.terms import LARGEST_PAYOFF, NEGATIVE_TOLERANCE, SUM_TOLERANCE, payoff_name, signed, sum_advice
from mdpkit.runtime.jit import Floats

_FORBIDDEN = "forbidden"
_MOST_FOLLOWED, _FEW_FOLLOWED = 2048, 16  # states after a step; only the time and the wording of an error rest on these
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


def step_outcomes(model: Model, step: int, state: Any, action: Any = None) -> list[Any]:
    """What `transitions` gives, as step 0, or else a function of `then`, unchecked."""
    if step:
        with blaming(_part_way(model, step, state)):
            return list(model.then[step - 1](state, *model.step_extras[step]))
    try:
        with blaming(f"State {state!r}, action {conform(action, None)!r}, in transitions()"):
            hash(action)  # an action must be hashable
            return list(model.transitions(state, action, *model.extra))
    except ModelError:
        if check_pair := getattr(model.transitions, "check_pair", None):  # it wraps functions of the user's
            check_pair(state, conform(action, None), *model.extra)
        raise


def _part_way(model: Model, step: int, state: Any) -> str:
    return f"State {state!r}, part-way through a period, in {_name_of(model, step)}"


def _name_of(model: Model, step: int) -> str:
    name = getattr(model.then[step - 1], "__name__", "") if step else "transitions"
    return f"{name}()" if not step else f"then[{step - 1}], {name}()" if name.isidentifier() else f"then[{step - 1}]"


def outcomes_of(model: Model, state: Any, action: Any, most: int | None = None) -> list[Any]:
    """Those of a whole period. After each step, those with one next state are merged.

    Of those part-way through it, only the `most` are followed; in a thinned model, a few.
    """
    most = _FEW_FOLLOWED if isinstance(model, ThinnedModel) else most
    outcomes = step_outcomes(model, 0, state, action)
    for step in range(1, len(model.then) + 1):
        outcomes = outcomes if most is None else _some_of(outcomes, most)
        outcomes = _followed(outcomes, functools.partial(step_outcomes, model, step))
    if model.moves_onto_grid:
        outcomes = _followed(outcomes, functools.partial(_onto_grid, model))
    return outcomes


def _onto_grid(model: Model, state: Any) -> list[Any]:
    shares = model.axis_grid.shares(state, model.clip)
    return [(share, model.axis_grid[position], 0.0) for share, position in shares] or [(1.0, state, 0.0)]


def _followed(outcomes: list[Any], step: Callable[[Any], list[Any]]) -> list[Any]:
    merged: dict[Any, tuple[float, float]] = {}
    for chance, middle, paid in (outcome for outcome in outcomes if outcome[0] > 0):
        if math.isinf(paid):
            return [(1.0, middle, paid)]
        following = [outcome for outcome in step(conform(middle, None)) if outcome[0] > 0]
        scale = chance / math.fsum(outcome[0] for outcome in following) if following else 0.0
        for probability, state, payoff in following:
            mass, total = merged.get(state, (0.0, 0.0))
            merged[state] = mass + scale * probability, total + scale * probability * (paid + payoff)
    return [(mass, state, total / mass) for state, (mass, total) in merged.items() if mass > 0]


def _some_of(items: list[Any], most: int) -> list[Any]:
    return items if len(items) <= most else random.Random(0).sample(items, most)


def one_path(model: Model, state: Any, action: Any) -> list[list[Any]]:
    """The outcomes of each step, from the last state that the step before can reach, for as long as there is one."""
    steps = [step_outcomes(model, 0, state, action)]
    with contextlib.suppress(ModelError, TypeError, ValueError):  # the job will say what is wrong
        while len(steps) <= len(model.then) and (reached := reached_by(steps[-1])):
            steps.append(step_outcomes(model, len(steps), reached[-1]))
    return steps


def reached_by(outcomes: list[Any]) -> list[Any]:
    return [conform(state, None) for chance, state, payoff in outcomes if chance > 0 and math.isfinite(payoff)]


def first_pair(model: Model) -> tuple[Any, Any] | None:
    """A state and one of its actions, to show what they look like."""
    starts = [] if model.start is None else model.starts()[0]
    grid = () if model.grid is None else map(model.grid_labels().__getitem__, range(model.grid_size()))
    for state in itertools.chain(starts, grid):
        if actions := actions_at(model, state):
            return state, actions[0]
    return None


def step_lengths(model: Model) -> list[float]:
    """About how many outcomes each chance step has, judging by the first state."""
    with contextlib.suppress(ModelError):  # the job will say what is wrong
        if model.then and (pair := first_pair(model)):
            options = actions_at(model, pair[0])
            paths = [one_path(model, pair[0], action)[1:] for action in (options[0], options[-1])]
            return max(([float(len(outcomes)) for outcomes in path] for path in paths), key=math.prod)
    return []


def paths_per_outcome(model: Model) -> float:
    """About how many lead from an outcome of the decision through the chance steps."""
    return math.prod(step_lengths(model))


def some_labels(model: Model) -> tuple[list[Any], list[Any], list[list[Any]]]:
    """Some states and actions near the start, and some states before each chance step, to show what they look like."""
    pair = first_pair(model)
    states, actions = [model.some_state()], []
    part_way: list[list[Any]] = [[] for _ in model.then]
    with contextlib.suppress(ModelError, TypeError, ValueError):  # the job will say what is wrong
        state = pair[0] if pair else states[0]
        for _ in range(_STEPS_SHOWN):
            options = actions_at(model, state)
            actions += [*options[:_LABELS_SHOWN], *options[-1:]]
            if not options:
                break
            for action in (options[0], options[-1]) if model.then else options[-1:]:
                path = list(map(reached_by, one_path(model, state, action)))
                for labels, reached in zip(part_way, path, strict=False):
                    labels += [*reached[:_LABELS_SHOWN], *reached[-1:]]
            reached = path[-1] if len(path) > len(model.then) else []
            if model.grid is not None or not reached:
                break
            states += [*reached[:_LABELS_SHOWN], reached[-1]]
            state = next((each for each in reached if each != state), state)
    return states, actions or [0], [labels or states for labels in part_way]


def evenly_spread(count: int) -> Floats:
    """Shares from 0 to 1 for sampling states, spread by the golden ratio so as not to fall in step with a grid."""
    shares: Floats = np.arange(0.5, count) * (math.sqrt(5) - 1) / 2 % 1
    return shares


def check_state(model: Model, state: Any, states: Labels | None = None, most: int = _MOST_FOLLOWED) -> None:
    """Raise `ModelError` if anything is wrong, such as a next state that is not among `states`.

    Of the states that an action can reach part-way through the period, the `most` are followed after each step.
    """
    feasible = [check_step(model, 0, state, action, states, most) for action in actions_at(model, state)]
    if feasible and not any(feasible):
        raise ModelError(
            f"State {state!r} has no feasible action. Give it one, or none at all if the process ends there."
        )


def check_step(
    model: Model, first: int, state: Any, action: Any, states: Labels | None, most: int = _MOST_FOLLOWED
) -> bool:
    """The same for the rest of a period, from one of its steps on. Returns whether no payoff forbids it."""
    sources, shown = [state], conform(action, None)
    for step in range(first, len(model.then) + 1):
        reached: list[Any] = []
        for source in _some_of(sources, most):
            outcomes = step_outcomes(model, step, source, action)
            if (problem := _problem(model, step, outcomes, states)) == _FORBIDDEN:
                return False
            if problem:
                place = _part_way(model, step, source) if step else f"State {state!r}, action {shown!r}"
                origin = f" That state follows action {shown!r} in state {state!r}." if step > first == 0 else ""
                raise ModelError(f"{place}: {problem}{origin}")
            reached += reached_by(outcomes)
        sources = list(dict.fromkeys(reached))
    return True


def _problem(model: Model, step: int, outcomes: list[Any], states: Labels | None) -> str | None:
    name = payoff_name(model.sense)
    forbidding = signed(-math.inf, model.sense)
    for outcome in outcomes:
        if not (isinstance(outcome, tuple | list) and len(outcome) == 3):
            source = "it" if step else "transitions()"
            return f"{source} gave {outcome!r}. Yield (probability, next state, {name}) for each outcome."
        probability, following, payoff = outcome
        if not (is_number(probability) and -NEGATIVE_TOLERANCE <= probability < math.inf):
            return f"the probability of going to {following!r} is {probability!r}. Give a number from 0 to 1."
        if probability <= 0:
            continue
        if not (is_number(payoff) and (abs(float(payoff)) <= LARGEST_PAYOFF or payoff == forbidding)):
            return f"the {name} is {payoff!r}. Give a finite number, or {forbidding} to forbid the action."
        if payoff == forbidding:
            return _FORBIDDEN
        try:
            hash(following)
        except TypeError:
            return f"the next state {following!r} is not hashable. Use a tuple."
        if step == len(model.then) and (problem := _off_grid(model, following, states)):
            return problem
    total = math.fsum(max(outcome[0], 0) for outcome in outcomes)
    if total == 0:
        remedy = (
            "Yield (1, state, 0) where nothing happens" if step else "Yield some, or leave the action out of actions()"
        )
        return f"it has no outcomes. {remedy}."
    if not model.normalize and abs(total - 1) >= SUM_TOLERANCE:
        return f"the probabilities sum to {total:.10g}, not 1. {sum_advice(total)}"
    return None


def _off_grid(model: Model, state: Any, states: Labels | None) -> str | None:
    if not model.moves_onto_grid:
        is_off = states is not None and state not in states
        return f"the next state {state!r} is off the grid. Keep it inside, or widen grid=." if is_off else None
    grid = model.axis_grid
    if grid.shares(state, model.clip):
        return None
    if grid.shares(state, clip=True):
        remedy = "Keep it inside, widen grid=, or give clip=True to move it to the nearest end"
    else:
        remedy = "Give a number for each axis, and a point of the axis unless that is an array of floats"
    return f"the next state {conform(state, None)!r} is off the grid, {grid.describe_axes()}. {remedy}."


def is_number(x: Any) -> bool:
    return hasattr(x, "__float__") and not getattr(x, "ndim", 0) and not isinstance(x, complex)
