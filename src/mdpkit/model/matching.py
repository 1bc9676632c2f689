"""Put what users give by state into a model's own order. This is the one place where their labels are matched."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.errors import ModelError, blaming
from mdpkit.model.axes import AxisGrid
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.rows import as_floats
from mdpkit.runtime.jit import Array, Floats, Ints

Sense = Literal["max", "min"]
"""Whether payoffs are rewards, to maximise, or costs, to minimise."""


class StateValues(abc.ABC):
    """Something with a value for each of its own states, such as an earlier result."""

    @property
    @abc.abstractmethod
    def sense(self) -> Sense:
        """ "max" if the values are rewards, and "min" if they are costs."""

    @abc.abstractmethod
    def values_for(self, states: Labels, name: str) -> Floats:
        """The values of these states. `name` is the argument to blame for a state that has none."""

    def warm_start(self) -> "StateValues":
        """What it stands for as `initial` or as `terminal_values`."""
        return self


class LabelledValues(StateValues):
    def __init__(self, states: Labels, values: Floats, sense: Sense) -> None:
        self.states, self.values, self._sense = states, values, sense

    @property
    def sense(self) -> Sense:
        return self._sense

    def values_for(self, states: Labels, name: str) -> Floats:
        return values_in(self.values, self.states, states, name)


ByState: TypeAlias = ArrayLike | Mapping[Any, float] | Callable[[Any], float] | StateValues
"""A number for all states, an array in the model's order, a pandas Series, a dict that leaves out the zeros, a function
of the state, or an earlier result."""


def by_state(given: ByState, states: Labels, name: str) -> Floats:
    """A number for each state. `name` is the argument that it was given as."""
    if isinstance(given, StateValues):
        return given.values_for(states, name)
    if isinstance(given, Mapping):
        values = np.zeros(len(states))
        values[positions_of(label_array(given), states, name)] = as_floats(list(given.values()), name)
        return values
    if callable(given):
        with blaming(f"In {name}"):
            given = list(map(given, states.listed(np.arange(len(states)))))
    values = as_floats(in_order(given, states, name), name)
    if values.shape not in ((), (len(states),)):
        raise ModelError(f"{name} has shape {values.shape}. Give a value for each of the {len(states):,} states.")
    return np.broadcast_to(values, len(states))


def is_pandas(values: Any) -> bool:
    """Whether its entries carry labels of their own."""
    return hasattr(values, "iloc")


def in_order(values: Any, states: Labels, name: str, actions: Labels | None = None) -> Any:
    """A pandas object as an array whose rows follow `states`, and whose columns follow `actions`. Else unchanged."""
    if not is_pandas(values):
        return values
    array = values.to_numpy()[_order(values.index, states, name)]
    return array if actions is None or array.ndim == 1 else array[:, _order(values.columns, actions, name)]


def _order(index: Any, labels: Labels, name: str) -> Ints | slice:
    """Where each label stands in a pandas index. The index 0, 1, 2, ... is pandas' default, and may mean positions."""
    given = label_array(index)
    is_default = _counts_up(given)
    given = given if is_default else _respelt(given, labels)
    positions = labels.positions(given)
    known = positions >= 0
    if is_default and known.all() and not _counts_up(positions):
        raise ModelError(
            f"{name} is indexed by 0, 1, 2, ..., which could be positions or {labels.kind}s, since the model has its "
            f"{labels.kind}s in another order. Give a dict for {labels.kind}s, or a NumPy array for positions."
        )
    if is_default or (labels.numbered and not known.any()):  # one side has no names, so only the order can be meant
        return slice(None)
    counts = np.bincount(positions_of(given, labels, name), minlength=len(labels))
    if (counts != 1).any():
        wrong = int(np.argmax(counts != 1))
        raise ModelError(f"{name} has {counts[wrong]} entries for the {labels.kind} {labels[wrong]!r}. Give it one.")
    return np.argsort(positions)


def _counts_up(labels: Array) -> bool:
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def _respelt(given: Array, labels: Labels) -> Array:
    """Text such as "2" as the number that it spells, if all of it spells labels. A CSV file's header is such text."""
    if given.dtype != object or not labels or not isinstance(labels[0], int | float):
        return given
    spelt = {str(label): label for label in labels.array.tolist()} | {label: label for label in labels.array.tolist()}
    return label_array([spelt[text] for text in given]) if all(text in spelt for text in given) else given


class Axis:
    """The states, actions or pairs of a model that is being built from several pandas objects.

    These may use names that the model will not have. The first one to use such names sets their order for the rest.
    """

    def __init__(self, kind: str, labels: Labels | None = None) -> None:
        self._kind = kind
        self._namings = [] if labels is None else [labels]

    def order(self, index: Any, name: str, *, strict: bool = False) -> Ints | slice:
        """Where each entry stands in a pandas index. If `strict`, it may not bring new names where there are some."""
        given = Labels(self._kind, label_array(index).copy())
        if not _counts_up(given.array):
            for naming in self._namings:
                if same_labels(given, naming):
                    return slice(None)
                known = naming.positions(_respelt(given.array, naming)) >= 0
                if known.all() if naming.numbered else known.any():
                    order = _order(index, naming, name)
                    return slice(None) if isinstance(order, slice) or _counts_up(order) else order
            self._namings.append(given)
        return _order(index, self._namings[0], name) if strict else slice(None)

    def check_square(self, frame: Any, name: str) -> None:
        """Refuse a frame with states both ways, if one way has no names and the other must be put in order."""
        unnamed = [_counts_up(label_array(index)) for index in frame.axes]
        moved = [not isinstance(self.order(index, name), slice) for index in frame.axes]
        if any(unnamed) and any(moved) and not _counts_up(self._namings[0].array):
            raise ModelError(
                f"{name} names only its rows or only its columns, and in another order than states=. Name both."
            )


def holds_pandas(values: Any, ndim: int) -> bool:
    """Whether an array of `ndim` axes is a pandas object, or is nested lists with one among them."""
    is_list = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object)
    return is_pandas(values) or (ndim > 1 and is_list and any(holds_pandas(item, ndim - 1) for item in values))


def aligned(values: Any, axes: list[Axis], name: str, *, strict: bool = False) -> Any:
    """An array with each pandas object in it put in the order of its `axes`."""
    if not holds_pandas(values, len(axes)):
        return values
    if not is_pandas(values):
        return [aligned(item, axes[1:], f"{name}[{i}]") for i, item in enumerate(values)]
    array = values.to_numpy()[axes[0].order(values.index, name, strict=strict)]
    if array.ndim == 1 or len(axes) == 1:
        return array
    if axes[0] is axes[1]:
        axes[0].check_square(values, name)
    return array[:, axes[1].order(values.columns, name, strict=strict)]


def positions_of(given: Array, labels: Labels, name: str) -> Ints:
    """Where some labels stand among the model's. One that the model lacks is refused."""
    positions = labels.positions(given)
    if (positions < 0).any():
        unknown = label_array(given[positions < 0][:1]).tolist()[0]
        raise ModelError(f"{name} names an unknown {labels.kind}. {labels.describe_unknown(unknown)}")
    return positions


def values_in(values: Floats, own: Labels, states: Labels, name: str) -> Floats:
    """Those of a result's `own` states, for a model's `states`. Between real points they are interpolated."""
    if isinstance(own, AxisGrid) and not same_labels(own, states):
        around = list(map(own.shares, states.listed(np.arange(len(states)))))
        if all(around):
            return np.array([sum(share * values[position] for share, position in shares) for shares in around])
    return values[positions_in(own, states, name)]


def positions_in(own: Labels, states: Labels, name: str) -> Ints | slice:
    """Where each of a model's `states` stands among a result's `own`. One that the result lacks is refused."""
    if same_labels(own, states):
        return slice(None)
    positions = own.positions(states.array)
    if (positions < 0).any():
        missing = states[np.argmax(positions < 0)]
        raise ModelError(
            f"{name} is a result without the state {missing!r}. Give one of a model with the same states, or an array "
            "in this model's order."
        )
    return positions


def same_labels(one: Labels, other: Labels) -> bool:
    """Whether they are equal, and in the same order."""
    if isinstance(one, AxisGrid) and isinstance(other, AxisGrid) and one.axes == other.axes:
        return True
    return one is other or (len(one) == len(other) and np.array_equal(one.array, other.array))
