"""The model that users write as two functions."""

import dataclasses
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.labels import RESERVED_COLUMNS, Labels
from mdpkit.model.lattice import Form, GridLabels, encode_objects
from mdpkit.model.terms import Sense, aim, check_sense, checked_discount, start_distribution


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A Markov decision process given by two functions. Its state space may be infinite.

    `actions(state)` gives the feasible actions, and none in a terminal state. `transitions(state, action)` yields
    (probability, next state, payoff). The payoff is a reward if `sense` is "max", and a cost if it is "min".
    States and actions are any hashable values; with ints and tuples of ints, the functions are compiled.
    """

    actions: Callable[..., Iterable[Any]]
    transitions: Callable[..., Iterable[tuple[Any, Any, Any]]]
    _: dataclasses.KW_ONLY
    discount: float
    sense: Sense = "max"
    start: Any = None
    """A state, or {state: probability}."""
    params: Any = None
    """A NamedTuple, passed as the last argument of both functions. Changing its values compiles nothing."""
    grid: Any = None
    """All the states, where they form a box: a size or a range, or a tuple with one for each part of the state."""
    fields: Sequence[str] | None = None
    """Names for the parts of a state."""
    terminal: Any = None
    """Further states where the process ends: a list, or {state: worth}."""
    normalize: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "discount", checked_discount(self.discount, undiscounted=True))
        for name in ("actions", "transitions"):
            if not callable(function := getattr(self, name)):
                raise ModelError(f"{name} must be a function of the state; got {function!r}.")
        check_sense(self.sense)
        if self.params is not None and not (isinstance(self.params, tuple) and hasattr(self.params, "_fields")):
            raise ModelError(f"params must be a NamedTuple, not a {type(self.params).__name__}.")
        if self.start is None and self.grid is None:
            raise ModelError("Give the model a start= state, or list all its states with grid=.")
        if isinstance(self.fields, str):
            object.__setattr__(self, "fields", self.fields.replace(",", " ").split())
        example = self.some_state()
        width = len(example) if isinstance(example, tuple) else 1
        if self.grid is not None and self.start is not None:
            for state in (state for state in self.starts()[0] if not self.on_grid(state)):
                raise ModelError(f"The start, {state!r}, is not on the grid, {self.grid!r}. Give one that is.")
        for state in (state for state in self.ends() if Form.of(example) and width > 1 and Form.of(state)):
            if not isinstance(state, tuple):
                raise ModelError(f"terminal= has {state!r}, but the states are tuples. Give a list of tuples.")
        if self.fields and (len(set(self.fields) - RESERVED_COLUMNS) != width or len(self.fields) != width):
            raise ModelError(
                f"fields= must name each of the state's {width} parts once, and not as "
                f"{', '.join(sorted(RESERVED_COLUMNS))}; got {self.fields!r}."
            )

    def replace(self, **changes: Any) -> "Model":
        """A copy with other settings, such as `discount`, or other values for fields of `params`."""
        settings = {field.name for field in dataclasses.fields(self)}
        in_params = getattr(changes.get("params", self.params), "_fields", ())
        for name in set(changes) - settings - set(in_params):
            raise ModelError(f"The model has no setting {name!r}. Choose from {', '.join((*in_params, 'discount'))}.")
        if values := {name: changes[name] for name in in_params if name in changes}:
            changes["params"] = changes.get("params", self.params)._replace(**values)
        return dataclasses.replace(self, **{name: changes[name] for name in settings & set(changes)})

    @property
    def extra(self) -> tuple[Any, ...]:
        """The last arguments of the user's functions."""
        return () if self.params is None else (self.params,)

    def extra_for(self, policy: Callable[..., Any]) -> tuple[Any, ...]:
        """The same for a policy, which may do without them."""
        try:
            inspect.signature(policy).bind(0)
        except TypeError:
            return self.extra
        except ValueError:  # a built-in without a signature
            pass
        return ()

    def some_state(self) -> Any:
        if self.start is not None:
            return self.starts()[0][0]
        corner = tuple(axis[0] for axis in self.axes())
        return corner if isinstance(self.grid, tuple | list) else corner[0]

    def starts(self) -> tuple[list[Any], np.ndarray[Any, Any]]:
        """The states where the process may start, and their probabilities."""
        given = self.start if isinstance(self.start, Mapping) else {_hashable("start", self.start): 1.0}
        labels = Labels("state", np.fromiter(given, object, len(given)))
        weights = start_distribution(given, labels, self.normalize)
        assert weights is not None
        return [state for state, weight in zip(given, weights, strict=True) if weight], weights[weights > 0]

    def ends(self) -> dict[Any, float]:
        """The states of `terminal`, with their worth."""
        if self.terminal is None or isinstance(self.terminal, Mapping):
            return dict(self.terminal or {})
        form = Form.of(self.some_state())
        one = isinstance(self.terminal, str) or not isinstance(self.terminal, Iterable)
        if one or (isinstance(self.terminal, tuple) and (form is None or form.fits(self.terminal))):
            return {self.terminal: 0.0}
        return {_hashable("terminal", state): 0.0 for state in self.terminal}

    def axes(self) -> list[range]:
        given = self.grid if isinstance(self.grid, tuple | list) else [self.grid]
        axes = [range(axis) if isinstance(axis, int | np.integer) else axis for axis in given]
        if not axes or not all(isinstance(axis, range) and axis for axis in axes):
            raise ModelError(
                f"The grid's size must be a whole number from 1 up or a range, or a tuple of them; got {self.grid!r}."
            )
        return axes

    def on_grid(self, state: Any) -> bool:
        parts, axes = state if isinstance(state, tuple) else (state,), self.axes()
        return (
            Form.of(state) is not None
            and len(parts) == len(axes)
            and all(map(operator.contains, axes, map(int, parts)))
        )

    def grid_size(self) -> int:
        return math.prod(map(len, self.axes()))

    def grid_labels(self) -> Labels:
        axes, form = self.axes(), Form.of(self.some_state(), self.fields)
        assert form is not None
        if all(axis.step == 1 for axis in axes):
            return GridLabels("state", form, [axis.start for axis in axes], [len(axis) for axis in axes])
        return encode_objects("state", list(map(form.label, itertools.product(*axes))), self.fields, exact=True)[0]

    def __repr__(self) -> str:
        states = f"from {self.start!r}" if self.grid is None else f"{self.grid_size():,} states on a grid"
        return f"<Model: {states}; {aim(self.sense)} at discount {self.discount}>"


def _hashable(argument: str, state: Any) -> Any:
    try:
        hash(state)
    except TypeError:
        raise ModelError(f"{argument}= has the state {state!r}, which is not hashable. Use a tuple.") from None
    return state
