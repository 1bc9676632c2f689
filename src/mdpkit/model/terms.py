"""Checks of the arguments that all models share: discount, payoffs, terminal states and start."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.rows import as_floats
from mdpkit.runtime.jit import Array, Floats, Ints

Sense = Literal["max", "min"]

SUM_TOLERANCE = 1e-5
"""Probabilities that sum to within this of 1 count as rounded, and are rescaled."""

LARGEST_DISCOUNT = 1 - 1e-10
LARGEST_PAYOFF = 1e100


def signed(values: Any, sense: Sense) -> Any:
    """Between the user's sign and the solvers', which always maximise. The one place where the two senses meet."""
    return values if sense == "max" else 0.0 - values  # not -values, which would print 0 as -0


def payoff_name(sense: Sense) -> str:
    return "reward" if sense == "max" else "cost"


def aim(sense: Sense) -> str:
    return "maximise rewards" if sense == "max" else "minimise costs"


def either_payoff(rewards: Any, costs: Any) -> tuple[Any, Sense]:
    if (rewards is None) == (costs is None):
        raise ModelError("Give either rewards= (to maximise) or costs= (to minimise), and not both.")
    return (rewards, "max") if costs is None else (costs, "min")


def check_sense(sense: Any) -> None:
    if sense not in ("max", "min"):
        raise ModelError(f'sense must be "max" (rewards) or "min" (costs); got {sense!r}.')


def checked_discount(discount: Any, *, undiscounted: bool = False) -> float:
    """1 is allowed only if `undiscounted`."""
    if not isinstance(discount, numbers.Real) or not 0 <= float(discount) <= 1:
        raise ModelError(f"The discount must be a number from 0 to 1, such as 0.95; got {discount!r}.")
    if discount == 1 and not undiscounted:
        raise ModelError(
            "This method needs a discount below 1, such as 0.99. A discount of 1 applies to solve, evaluate, simulate "
            "and stationary_distribution."
        )
    if LARGEST_DISCOUNT < float(discount) < 1:
        raise ModelError(f"The discount {discount} is too near 1 for float64. Use at most {LARGEST_DISCOUNT}, or 1.")
    return float(discount)


def is_pandas(values: Any) -> bool:
    """Whether its entries carry labels of their own."""
    return hasattr(values, "iloc")


def check_order(values: Any, states: Labels, name: str) -> None:
    """Refuse a pandas object that is indexed by the states, but in another order."""
    if is_pandas(values) and len(values) == len(states):
        positions = states.positions(label_array(values.index))
        if (positions >= 0).all() and (positions != np.arange(len(states))).any():
            raise ModelError(f"{name} is indexed by the states in another order than the model's. Reindex it.")


def terminal_states(terminal: Any, states: Labels) -> tuple[Ints, Floats]:
    """The positions and values of `terminal`: a state, several, a mask over the states, or {state: value}."""
    if terminal is None:
        return np.empty(0, np.int64), np.empty(0)
    if is_pandas(terminal):
        if terminal.dtypes is not np.dtype(bool):
            raise ModelError("terminal= could mean this Series' values or its index. Give a list, or {state: worth}.")
        terminal = list(terminal.index[terminal])
    if isinstance(terminal, np.ndarray) and terminal.ndim == 0:
        terminal = terminal.item()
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
    elif len(labels) == len(states) > 2 and labels.dtype != object and np.isin(labels, (0, 1)).all():
        raise ModelError("terminal= looks like a mask of 0s and 1s. Give booleans, or a list of states.")
    else:
        positions = _positions("terminal", labels, states)
    return positions, np.zeros(len(positions))


def start_distribution(start: Any, states: Labels, normalize: bool) -> Floats | None:
    """A probability per state, from a state, {state: probability} or an array."""
    if start is None:
        return None
    start = start.to_dict() if is_pandas(start) else start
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
    if not (0 < total < math.inf and (normalize or abs(total - 1) < SUM_TOLERANCE)):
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
