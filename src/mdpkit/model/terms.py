"""Checks of the arguments that all models share: discount, payoffs, terminal states and start."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from mdpkit.model.errors import ModelError
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.rows import as_floats
from mdpkit.runtime.jit import Array, Floats, Ints

Sense = Literal["max", "min"]

SUM_SLACK = 1e-5
"""Probabilities that sum to within this of 1 count as rounded, and are rescaled."""

LARGEST_DISCOUNT = 1 - 1e-10
LARGEST_PAYOFF = 1e100


def signed(values: Any, sense: Sense) -> Any:
    """Between the user's sign and the solvers', which always maximise. The one place where the two senses meet."""
    return values if sense == "max" else 0.0 - values  # not -values, which would print 0 as -0


def payoff_name(sense: Sense) -> str:
    return "reward" if sense == "max" else "cost"


def either_payoff(rewards: Any, costs: Any) -> tuple[Any, Sense]:
    if (rewards is None) == (costs is None):
        raise ModelError("Give either rewards= (to maximise) or costs= (to minimise), and not both.")
    return (rewards, "max") if costs is None else (costs, "min")


def checked_discount(discount: Any) -> float:
    if not isinstance(discount, numbers.Real) or not 0 <= float(discount) < 1:
        raise ModelError(
            f"The discount must be a number from 0 up to but not including 1, such as 0.95; got {discount}."
        )
    if float(discount) > LARGEST_DISCOUNT:
        raise ModelError(f"The discount {discount} is too near 1 for float64. Use at most {LARGEST_DISCOUNT}.")
    return float(discount)


def terminal_states(terminal: Any, states: Labels) -> tuple[Ints, Floats]:
    """The positions and values of `terminal`: a state, several, a mask over the states, or {state: value}."""
    if terminal is None:
        return np.empty(0, np.int64), np.empty(0)
    if isinstance(terminal, Mapping):
        for state, value in terminal.items():
            if not (isinstance(value, numbers.Real) and abs(float(value)) <= LARGEST_PAYOFF):
                raise ModelError(f"terminal= gives state {state!r} the value {value!r}. Give a finite number.")
        return _positions("terminal", label_array(terminal), states), np.array(list(terminal.values()), float)
    labels = label_array([terminal] if _is_one_state(terminal, states) else terminal)
    if labels.dtype == bool and not isinstance(states[0], bool):
        if len(labels) != len(states):
            raise ModelError(f"terminal= is a mask of length {len(labels):,}, but there are {len(states):,} states.")
        positions: Ints = np.flatnonzero(labels)
    else:
        positions = _positions("terminal", labels, states)
    return positions, np.zeros(len(positions))


def start_distribution(start: Any, states: Labels, normalize: bool) -> Floats | None:
    """A probability per state, from a state, {state: probability} or an array."""
    if start is None:
        return None
    if _is_one_state(start, states):
        start = {start: 1.0}
    if isinstance(start, Mapping):
        weights = np.zeros(len(states))
        weights[_positions("start", label_array(start), states)] = as_floats(list(start.values()), "start=")
    elif (weights := as_floats(start, "start=")).shape != (len(states),):
        raise ModelError(
            f"start= has shape {weights.shape}. Give a state, a dict of probabilities, "
            f"or a probability for each of the {len(states):,} states."
        )
    if (bad := np.flatnonzero(~(weights >= 0))).size:
        raise ModelError(f"start= gives state {states[bad[0]]!r} the probability {weights[bad[0]]}. Give 0 or more.")
    total = float(weights.sum())
    if not (0 < total < math.inf and (normalize or abs(total - 1) < SUM_SLACK)):
        raise ModelError(f"The probabilities of start= sum to {total:.10g}. Make them sum to 1.")
    return weights / total


def _is_one_state(argument: Any, states: Labels) -> bool:
    return isinstance(argument, str) or not isinstance(argument, Iterable) or argument in states


def _positions(argument: str, labels: Array, states: Labels) -> Ints:
    positions = states.positions(labels)
    for unknown in labels[positions < 0][:1].tolist():
        try:
            states.position(unknown)
        except ModelError as error:
            raise ModelError(f"{argument}= names an unknown state. {error}") from None
    return positions
