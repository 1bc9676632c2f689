"""Checks of the arguments that all models share: discount, payoffs, terminal states and start."""

import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.errors import ModelError
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.matching import ByState, StateValues, by_state, in_order, is_pandas, positions_of
from mdpkit.model.matching import Sense as Sense
from mdpkit.model.rows import as_floats
from mdpkit.runtime.jit import Floats, Ints

Start: TypeAlias = Hashable | Mapping[Any, float] | ArrayLike
"""A state, {state: probability}, or a probability for each state."""

Terminal: TypeAlias = Hashable | Iterable[Any] | Mapping[Any, float]
"""A state, a list of states, a mask over the states, or {state: worth}."""

SUM_TOLERANCE = 1e-5
"""Probabilities that sum to within this of 1 count as rounded, and are rescaled."""

NEGATIVE_TOLERANCE = 1e-14
"""A probability this little below 0, as 1 - a - b - c may be, counts as 0."""

LARGEST_DISCOUNT = 1 - 1e-10
"""Of those below 1. Nearer to 1, rounding the discount itself would move the values by over a millionth."""

LARGEST_PAYOFF = 1e100
"""Soundness rests on it: no value, nor its square in a linear solve, can then overflow."""

_ROUNDED_SUM = 0.25  # how far from 1 a sum of probabilities that were rounded by hand may lie; only advice rests on it


def signed(values: Any, sense: Sense) -> Any:
    """Between the user's sign and the solvers', which always maximise. The one place where the two senses meet."""
    return values if sense == "max" else 0.0 - values  # not -values, which would print 0 as -0


def payoff_name(sense: Sense) -> str:
    return "reward" if sense == "max" else "cost"


def aim(sense: Sense) -> str:
    return "maximise rewards" if sense == "max" else "minimise costs"


def without_rounding_below_zero(probability: Floats) -> Floats:
    return np.where((probability < 0) & (probability >= -NEGATIVE_TOLERANCE), 0.0, probability)


def sum_advice(total: float) -> str:
    """What to do about probabilities with this sum. Rescaling rates would silently pose another problem."""
    if abs(total - 1) <= _ROUNDED_SUM:
        return "Correct them or, if they are rounded probabilities and not rates, rescale with normalize=True."
    return "Correct them. If they are rates, use mk.continuous, or a table whose column is named rate."


def check_terminal_payoffs(payoffs: Floats, ends: Ints, worth: Floats, states: Labels, name: str) -> None:
    """Refuse payoffs, by state or by state and action, that seem meant for reaching one of the terminal states `ends`.

    Such a state takes no action, so its payoff would never be paid. One that is 0, or the state's `worth`, or the same
    as all the others, is a mere filler. So is any row of an (S, A) array, unless nothing else in the array varies.
    """
    acting = np.delete(payoffs, ends, axis=0)
    acting = acting[np.isfinite(acting)]
    varies = len(acting) > 0 and acting.min() < acting.max()
    if not (len(acting) and len(ends)) or (payoffs.ndim == 2 and varies):
        return
    own = payoffs[ends].reshape(len(ends), -1)
    filler = (own == 0) | (own == worth[:, None]) | ~np.isfinite(own) | (own == (0 if varies else acting[0]))
    if not filler.all():
        row, column = np.argwhere(~filler)[0]
        state, payoff = states[ends[row]], own[row, column]
        raise ModelError(
            f"{name} gives {payoff:g} to the terminal state {state!r}, where no action is taken and nothing is paid. "
            f"Make it 0. To pay for getting there, build the model with terminal={{{state!r}: {payoff:g}}}."
        )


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
            "This method needs a discount below 1, such as 0.99, or in continuous time an interest above 0. A discount "
            "of 1 applies to solve, evaluate, simulate and stationary_distribution."
        )
    if LARGEST_DISCOUNT < float(discount) < 1:
        raise ModelError(f"The discount {discount} is too near 1 for float64. Use at most {LARGEST_DISCOUNT}, or 1.")
    return float(discount)


def rewards_by_state(given: ByState, states: Labels, sense: Sense, name: str, *, guess: bool = False) -> Floats:
    """Finite values in the solvers' sign. Those of a result are in its own model's sign, and all others in `sense`."""
    values = by_state(given, states, name)
    if guess and isinstance(given, StateValues):  # a result's infinite values are no reason to refuse its others
        values = np.where(np.isinf(values), 0.0, values)
    if (bad := np.flatnonzero(~(np.abs(values) <= LARGEST_PAYOFF / (1 - LARGEST_DISCOUNT)))).size:
        raise ModelError(f"{name} is {values[bad[0]]} in state {states[bad[0]]!r}. Give a finite number.")
    rewards: Floats = signed(values, given.sense if isinstance(given, StateValues) else sense)
    return rewards


def terminal_states(terminal: Any, states: Labels) -> tuple[Ints, Floats]:
    """The positions and values of `terminal`: a state, several, a mask over the states, or {state: value}."""
    if terminal is None:
        return np.empty(0, np.int64), np.empty(0)
    if is_pandas(terminal):
        if terminal.dtypes is not np.dtype(bool):
            raise ModelError("terminal= could mean this Series' values or its index. Give a list, or {state: worth}.")
        whole = len(terminal) == len(states)
        terminal = in_order(terminal, states, "terminal=") if whole else list(terminal.index[terminal])
    if isinstance(terminal, np.ndarray) and terminal.ndim == 0:
        terminal = terminal.item()
    if isinstance(terminal, Mapping):
        for state, value in terminal.items():
            if not (isinstance(value, numbers.Real) and abs(float(value)) <= LARGEST_PAYOFF):
                raise ModelError(f"terminal= gives state {state!r} the value {value!r}. Give a finite number.")
        return positions_of(label_array(terminal), states, "terminal="), np.array(list(terminal.values()), float)
    labels = label_array([terminal] if _is_one_state(terminal, states) else terminal)
    if labels.dtype == bool and not isinstance(states[0], bool):
        if len(labels) != len(states):
            raise ModelError(f"terminal= is a mask of length {len(labels):,}, but there are {len(states):,} states.")
        positions: Ints = np.flatnonzero(labels)
    elif len(labels) == len(states) > 2 and labels.dtype != object and np.isin(labels, (0, 1)).all():
        raise ModelError("terminal= looks like a mask of 0s and 1s. Give booleans, or a list of states.")
    else:
        positions = positions_of(labels, states, "terminal=")
    return positions, np.zeros(len(positions))


def start_distribution(start: Any, states: Labels, normalize: bool) -> Floats | None:
    """A probability per state, from a state, {state: probability} or an array."""
    if start is None:
        return None
    if is_pandas(start) and len(start) < len(states):
        start = start.to_dict()
    if _is_one_state(start, states):
        start = {start: 1.0}
    if not isinstance(start, Mapping) and (shape := as_floats(start, "start=").shape) != (len(states),):
        raise ModelError(
            f"start= has shape {shape}. Give a state, a dict of probabilities, "
            f"or a probability for each of the {len(states):,} states."
        )
    given = by_state(start, states, "start=")
    possible = np.flatnonzero(given)  # as a rule a few of very many
    weights = without_rounding_below_zero(given[possible])
    if (bad := np.flatnonzero(~(weights >= 0))).size:
        state = states[possible[bad[0]]]
        raise ModelError(f"start= gives state {state!r} the probability {weights[bad[0]]}. Give 0 or more.")
    total = float(weights.sum())
    if not (0 < total < math.inf and (normalize or abs(total - 1) < SUM_TOLERANCE)):
        raise ModelError(f"The probabilities of start= sum to {total:.10g}. Make them sum to 1.")
    distribution = np.zeros(len(states))
    distribution[possible] = weights / total
    return distribution


def _is_one_state(argument: Any, states: Labels) -> bool:
    if is_pandas(argument):
        return False
    return isinstance(argument, str) or not isinstance(argument, Iterable) or argument in states
