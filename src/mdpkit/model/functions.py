"""The model that users write as two functions."""

import argparse
import copy
import dataclasses
import functools
import inspect
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.errors import ModelError
from mdpkit.model.axes import Axis, AxisGrid, RealAxis, axes_of, axis_length
from mdpkit.model.clock import Clock, timing_of
from mdpkit.model.display import Public
from mdpkit.model.labels import RESERVED_COLUMNS, Labels
from mdpkit.model.lattice import MAX_GRID, Form, GridLabels, SortedLabels, UnlistedGrid, on_axes
from mdpkit.model.matching import positions_of
from mdpkit.model.terms import Sense, Start, Terminal, aim, check_sense, checked_discount, start_distribution
from mdpkit.runtime.jit import Floats


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model(Public):
    """A Markov decision process given by two functions. Its state space may be infinite.

    States and actions are any hashable values. Large jobs are compiled, and give the same answers as plain
    Python. Both functions must give the same answer each time they are asked.

    Args:
        actions: `actions(state)` gives the feasible actions, and none in a terminal state.
        transitions: `transitions(state, action)` yields (probability, next state, payoff) for each outcome.
        then: Chance steps that follow the decision within a period. `transitions` then leads to a state part-way
            through the period, and each of these functions yields (probability, state, payoff) from there. The
            probabilities multiply, the payoffs add, and the discount applies once a period.
        discount: The worth of a payoff one step later, from 0 to 1.
        sense: "max" if the payoffs are rewards, and "min" if they are costs.
        start: A state, or {state: probability}. It may be left out if there is a grid.
        params: A dataclass, a dict, a named tuple or another object with attributes, passed last to the functions.
        grid: All the states, where they form a box: a size, a range or an increasing array of reals, or a tuple with
            one for each part of the state. A next state between real points is shared linearly among them.
        clip: Whether a next state beyond an end of the grid counts as at that end. By default it is an error.
        fields: Names for the parts of a state, which become the columns of tables of results.
        terminal: Further states where the process ends: a list, or {state: worth}.
        normalize: Whether to rescale each action's probabilities to sum to 1.

    Example:
        >>> def actions(stock):
        ...     return range(3 - stock)
        >>> def transitions(stock, order):
        ...     yield 0.5, stock + order, -order
        ...     yield 0.5, max(stock + order - 1, 0), 4 * min(stock + order, 1) - order
        >>> mk.solve(mk.Model(actions, transitions, start=0, discount=0.9)).action(0)
        1
    """

    _public: ClassVar[tuple[str, ...]] = (
        *("actions", "transitions", "discount", "sense", "start", "params", "grid", "fields", "terminal", "normalize"),
        *("then", "clip", "replace"),
    )

    actions: Callable[..., Iterable[Any]]
    transitions: Callable[..., Iterable[tuple[Any, Any, Any]]]
    _: dataclasses.KW_ONLY
    then: Sequence[Callable[..., Iterable[tuple[Any, Any, Any]]]] = ()
    discount: float
    sense: Sense = "max"
    start: Start | None = None
    params: object = None
    grid: int | range | ArrayLike | Sequence[int | range | ArrayLike] | None = None
    clip: bool = False
    fields: Sequence[str] | None = None
    terminal: Terminal | None = None
    normalize: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "discount", checked_discount(self.discount, undiscounted=True))
        for name in ("actions", "transitions"):
            function = getattr(self, name)
            if not callable(function):
                raise ModelError(f"{name} must be a function of the state; got {function!r}.")
        object.__setattr__(self, "then", _checked_steps(self.then))
        check_sense(self.sense)
        if self.params is not None and fields_of(self.params) is None:
            raise ModelError(
                f"params must be a dataclass, a dict, a NamedTuple or a namespace, not a {type(self.params).__name__}."
            )
        if self.start is None and self.grid is None:
            raise ModelError("Give the model a start= state, or list all its states with grid=.")
        if self.clip and self.grid is None:
            raise ModelError("clip= keeps the states within the grid, and the model has none. Give it a grid=.")
        if isinstance(self.fields, str):
            object.__setattr__(self, "fields", self.fields.replace(",", " ").split())
        for name in ("start", "grid", "terminal"):  # own copies, so that the model cannot change under its solution
            given = getattr(self, name)
            if isinstance(given, Iterator):
                object.__setattr__(self, name, list(given))
            elif isinstance(given, dict | list | set | np.ndarray):
                object.__setattr__(self, name, copy.copy(given))
        if self.grid is not None:
            vars(self)["_axes"] = axes_of(self.grid)
            if self.real_axes:
                object.__setattr__(self, "grid", copy.deepcopy(self.grid))
        self._check_states()

    def _check_states(self) -> None:
        example = self.some_state()
        width = len(example) if isinstance(example, tuple) else 1
        if self.grid is not None and self.start is not None and not self.real_axes:
            for state in self.starts()[0]:
                if Form.of(state) is None or not on_axes(self.axes(), state):
                    raise ModelError(f"The start, {state!r}, is not on the grid, {self.grid!r}. Give one that is.")
        for state in self.ends():
            if width > 1 and Form.of(example) and Form.of(state) and not isinstance(state, tuple):
                raise ModelError(f"terminal= has {state!r}, but the states are tuples. Give a list of tuples.")
        if self.fields and (len(set(self.fields) - RESERVED_COLUMNS) != width or len(self.fields) != width):
            raise ModelError(
                f"fields= must name each of the state's {width} parts once, and not as "
                f"{', '.join(sorted(RESERVED_COLUMNS))}; got {self.fields!r}."
            )

    def replace(self, **changes: Any) -> "Model":
        """A copy with other settings. The model itself stays as it is.

        Args:
            **changes: New values for any arguments of `Model`, such as `discount`, or for fields of `params`.

        Example:
            >>> model = mk.gallery.forest(fire=0.01).replace(discount=0.9, fire=0.1)
            >>> model.discount, model.params.fire
            (0.9, 0.1)
        """
        settings = {field.name for field in dataclasses.fields(self)}
        params: Any = changes.get("params", self.params)
        in_params = fields_of(params) or ()
        if unknown := sorted(set(changes) - settings - set(in_params)):
            choices = ", ".join((*in_params, "discount"))
            raise ModelError(f"The model has no setting {unknown[0]!r}. Choose from {choices}.")
        if values := {name: changes[name] for name in in_params if name in changes}:
            changes["params"] = _with_fields(params, values)
        return dataclasses.replace(self, **{name: changes[name] for name in settings & set(changes)})

    def settings(self) -> dict[str, Any]:
        """The arguments of `Model` that give it."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Model)}

    @property
    def clock(self) -> Clock | None:
        """How its steps stand for continuous time, if they do."""
        return None

    def stepwise(self) -> "Model":
        """The same without a clock."""
        return self

    def without_interest(self, *, averaged: bool) -> "Model":
        """Of one with a clock. `averaged` is the new clock's."""
        raise NotImplementedError

    @property
    def extra(self) -> tuple[Any, ...]:
        """The last arguments of the user's functions."""
        return () if self.params is None else (self.params,)

    def extra_for(self, policy: Callable[..., Any]) -> tuple[Any, ...]:
        """The same for a policy, which may do without them."""
        return self.extra if needs_more_arguments(policy, 1) else ()

    @functools.cached_property
    def step_extras(self) -> list[tuple[Any, ...]]:
        """The same for `transitions` and for each of `then`, which may do without them."""
        return [self.extra, *(self.extra if _takes_params(step, self.params) else () for step in self.then)]

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [self.actions, self.transitions, *self.then]

    def some_state(self) -> Any:
        return self._corner() if self.start is None else self.starts()[0][0]

    def _corner(self) -> Any:
        axes, is_tuple = vars(self)["_axes"]
        return tuple(axis[0] for axis in axes) if is_tuple else axes[0][0]

    def starts(self) -> tuple[list[Any], Floats]:
        """The states where the process may start, and their probabilities. One between real points is shared."""
        states, weights = self._starts
        return list(states), weights.copy()

    @functools.cached_property
    def _starts(self) -> tuple[list[Any], Floats]:
        states, weights = self._given_starts()
        if not self.real_axes:
            return states, weights
        grid, shared = self.axis_grid, dict[int, float]()
        for state, weight in zip(states, weights.tolist(), strict=True):
            if not (shares := grid.shares(state)):
                raise ModelError(f"The start, {state!r}, is not on the grid, {grid.describe_axes()}. Give one that is.")
            for share, position in shares:
                shared[position] = shared.get(position, 0.0) + share * weight
        return [grid[position] for position in shared], np.array(list(shared.values()))

    def _given_starts(self) -> tuple[list[Any], Floats]:
        given = self.start if isinstance(self.start, Mapping) else {_hashable("start", self.start): 1.0}
        labels = Labels("state", np.fromiter(given, object, len(given)))
        weights = start_distribution(given, labels, self.normalize)
        assert weights is not None
        return [state for state, weight in zip(given, weights, strict=True) if weight], weights[weights > 0]

    def ends(self) -> dict[Any, float]:
        """The states of `terminal`, with their worth."""
        ends = self._given_ends()
        if not (ends and self.real_axes):
            return ends
        positions = positions_of(np.fromiter(ends, object, len(ends)), self.axis_grid, "terminal=")
        return dict(zip(self.axis_grid.listed(positions), ends.values(), strict=True))

    def _given_ends(self) -> dict[Any, float]:
        if self.terminal is None or isinstance(self.terminal, Mapping):
            return dict(self.terminal or {})
        form = Form.of(self.some_state())
        if isinstance(self.terminal, str) or not isinstance(self.terminal, Iterable):
            return {self.terminal: 0.0}
        is_one = self.terminal in self.axis_grid if self.real_axes else form is None or form.fits(self.terminal)
        if isinstance(self.terminal, tuple) and is_one:
            return {self.terminal: 0.0}
        return {_hashable("terminal", state): 0.0 for state in self.terminal}

    def axes(self) -> list[Axis]:
        """The grid's axis for each part of the state, rising."""
        return list(vars(self)["_axes"][0])

    @property
    def real_axes(self) -> int:
        return 0 if self.grid is None else sum(isinstance(axis, RealAxis) for axis in self.axes())

    @property
    def moves_onto_grid(self) -> bool:
        """Whether the state at which a period ends is shared among the grid's points, or clipped."""
        return bool(self.real_axes or self.clip)

    @functools.cached_property
    def axis_grid(self) -> AxisGrid:
        """The grid, as what does that."""
        example = self._corner()
        given = example if self.start is None else self._given_starts()[0][0]
        if hasattr(given, "_make") and len(given) == len(self.axes()):
            example = given._make(axis[0] for axis in self.axes())
        return AxisGrid(self.axes(), example, self.fields)

    def grid_size(self) -> int:
        return math.prod(map(axis_length, self.axes()))

    def grid_labels(self) -> GridLabels | UnlistedGrid | AxisGrid:
        """They take no memory, however large the grid."""
        if self.real_axes:
            return self.axis_grid
        axes = [axis for axis in self.axes() if isinstance(axis, range)]
        form = Form.of(self.some_state(), self.fields)
        if form is None:
            raise ModelError(f"The grid, {self.grid!r}, begins beyond 64 bits. Give a start=, or shift the grid.")
        if all(axis.step == 1 for axis in axes) and self.grid_size() <= MAX_GRID:
            return GridLabels("state", form, [axis.start for axis in axes], [len(axis) for axis in axes])
        return UnlistedGrid("state", form, axes)

    def listed_grid(self) -> Labels:
        """The same for a grid that fits in memory, in a form that is quick to search and can be saved."""
        grid = self.grid_labels()
        if not isinstance(grid, UnlistedGrid):
            return grid
        return SortedLabels(grid.kind, grid.form, grid.coordinates(np.arange(len(grid))))

    def __repr__(self) -> str:
        states = f"from {self.start!r}" if self.grid is None else f"{self.grid_size():,} states on a grid"
        return f"<Model: {states}; {aim(self.sense)} {timing_of(self.discount, self.clock)}>"


class ThinnedModel(Model):
    """One whose periods have too many paths to walk. Expectations are over a sample of them, and draws are exact."""


def _checked_steps(then: Any) -> tuple[Callable[..., Any], ...]:
    if then is None:
        return ()
    steps = tuple(then) if isinstance(then, Iterable) and not isinstance(then, str) else (then,)
    if wrong := [step for step in steps if not callable(step)]:
        raise ModelError(f"then= must be a list of functions of the state; got {wrong[0]!r}.")
    return steps


def needs_more_arguments(function: Callable[..., Any], count: int) -> bool:
    """Whether it cannot be called with just so many: as a rule, because it must be given the params too."""
    try:
        inspect.signature(function).bind(*[0] * count)
    except TypeError:
        return True
    except ValueError:  # a built-in without a signature
        pass
    return False


def _takes_params(step: Callable[..., Any], params: Any) -> bool:
    """As its second argument. One like `part=part`, which keeps the value that a loop had, is not meant for them."""
    try:
        signature = inspect.signature(step)
        *_, second = signature.bind(0, 0).arguments
    except (TypeError, ValueError):  # it takes one argument, or is a built-in without a signature
        return False
    default = signature.parameters[second].default
    return default is None or default is signature.empty or isinstance(default, type(params))


def fields_of(params: Any) -> list[str] | None:
    if isinstance(params, Mapping):
        return [name for name in params if isinstance(name, str)]
    if dataclasses.is_dataclass(params):
        return [field.name for field in dataclasses.fields(params) if field.init]
    if hasattr(params, "_fields"):
        return list(params._fields)
    return [name for name in dir(params) if not name.startswith("_")] if hasattr(params, "__dict__") else None


def _with_fields(params: Any, values: dict[str, Any]) -> Any:
    if isinstance(params, Mapping):
        return {**params, **values}
    if dataclasses.is_dataclass(params) and not isinstance(params, type):
        return dataclasses.replace(params, **values)
    if hasattr(params, "_fields"):
        return params._replace(**values)
    if not isinstance(params, types.SimpleNamespace | argparse.Namespace):
        raise ModelError(  # its constructor may have worked out other attributes from these
            f"The fields of a {type(params).__name__} cannot be replaced one by one. Give a new one as params=."
        )
    return type(params)(**vars(params) | values)


def _hashable(argument: str, state: Any) -> Any:
    try:
        hash(state)
    except TypeError:
        raise ModelError(f"{argument}= has the state {state!r}, which is not hashable. Use a tuple.") from None
    return state
