"""Run loops over a `Model`: as plain Python while the work is small, and compiled once that pays."""

import abc
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mdpkit.compiler import freeze, fuse
from mdpkit.compiler.diagnose import check_state, first_pair
from mdpkit.compiler.extensions import as_constant
from mdpkit.compiler.obstacles import Obstacle, explain, place_of
from mdpkit.compiler.primitives import ListIndex, PointIndex, admit, locate, read
from mdpkit.errors import SlowModelWarning
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import Form, GridLabels, LatticeLabels, encode_objects, encode_points
from mdpkit.runtime.jit import Array, Ints, frozen, kernel

T = TypeVar("T")

PLAIN_WORK = 200_000
"""Outcomes that plain Python gets through in a fraction of the time that compiling takes."""


class Dynamics(NamedTuple):
    """A model as a loop sees it: `actions(state, *action_args)` and `transitions(state, action, *extra)`."""

    like: Any  # Numba warns of any tuple that begins with a function
    like_action: Any
    actions: Any
    action_args: tuple[Any, ...]
    transitions: Any
    extra: tuple[Any, ...]


class Runner(abc.ABC):
    """One dialect of the `primitives`, for one model."""

    threads: int | None
    spend: Callable[[float], None]
    """Announce work, in outcomes."""

    def __init__(self, model: Model, form: Form | None = None, action_form: Form | None = None) -> None:
        self.model, self.forms = model, {"state": form, "action": action_form}
        actions, extra = self.users(model.actions, yielding=True), self._data(model.extra)
        ends = list(model.ends())
        arguments = (self.growing_index(self.column_of("state", ends), len(ends)), actions, extra) if ends else extra
        like, like_action = (None if form is None else form.example for form in self.forms.values())
        actions = self.own(_unless_ended) if ends else actions
        self.dynamics = Dynamics(
            like, like_action, actions, arguments, self.users(model.transitions, yielding=True), extra
        )

    def call(self, loop: Callable[..., T], blame: Callable[[int], None], *arguments: Any) -> T:
        """`loop(at, rules, ...)`. The loop keeps in `at[0]` where it is, so that `blame` can explain a failure."""
        at = np.full(1, -1)
        try:
            return self._enter(loop, at, *arguments)  # type: ignore[no-any-return]
        except Exception as error:
            if at[0] >= 0:
                blame(int(at[0]))
            self._unexplained(error, started=at[0] >= 0)
            raise

    def blame_state(self, states: Labels) -> Callable[[int], None]:
        return lambda position: check_state(self.model, states[position], states)

    def grid_index(self) -> Any:
        """Only for telling whether a state is on the model's grid."""
        return self.index(self.model.grid_labels())

    def label(self, kind: str, column: Array, i: int) -> Any:
        return self.encode(kind, column[i : i + 1], exact=True)[0][0]

    def column(self, kind: str, labels: Labels, positions: Ints) -> Array:
        return self.column_of(kind, labels.listed(positions))

    @abc.abstractmethod
    def for_model(self, model: Model) -> "Runner":
        """The same dialect for another model."""

    @abc.abstractmethod
    def users(self, function: Callable[..., Any], *, yielding: bool = False) -> Any:
        """One of the user's functions, for loops to call."""

    @abc.abstractmethod
    def own(self, function: Callable[..., Any]) -> Any:
        """A function written on the primitives, for loops to call."""

    @abc.abstractmethod
    def index(self, labels: Labels) -> Any: ...

    @abc.abstractmethod
    def growing_index(self, states: Array, room: int) -> Any:
        """A column of states, with room to `admit` more."""

    @abc.abstractmethod
    def admitted(self, index: Any, count: int) -> Array: ...

    @abc.abstractmethod
    def empty(self, kind: str, n: int) -> Array:
        """A column for n states or actions."""

    @abc.abstractmethod
    def column_of(self, kind: str, items: list[Any]) -> Array: ...

    @abc.abstractmethod
    def encode(self, kind: str, column: Array, *, exact: bool) -> tuple[Labels, Ints]: ...

    def _data(self, extra: tuple[Any, ...]) -> tuple[Any, ...]:
        return extra

    def _enter(self, loop: Callable[..., Any], *arguments: Any) -> Any:
        return loop(*arguments)

    def _unexplained(self, error: Exception, *, started: bool) -> None:  # noqa: B027
        pass


def _unless_ended(state: Any, ends: Any, actions: Any, extra: tuple[Any, ...]) -> Iterator[Any]:
    if locate(ends, state) < 0:
        for action in actions(state, *extra):  # noqa: UP028 (Numba has no `yield from`)
            yield action


class _Account:
    """What has been done with one version of a model's code."""

    def __init__(self) -> None:
        self.plain_work: defaultdict[str, float] = defaultdict(float)
        self.warned = False

    def spend(self, job: str, work: float) -> None:
        self.plain_work[job] += work
        if self.plain_work[job] > PLAIN_WORK:
            raise _WorthCompiling


class _WorthCompiling(Exception):
    pass


class _GridPositions(dict[Any, int]):
    """Spares a short simulation the listing of a large grid."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def get(self, state: Any, default: Any = None) -> Any:
        return 0 if self._model.on_grid(state) or state in self._model.grid_labels() else default


class PlainRunner(Runner):
    threads = 1

    def __init__(self, model: Model, on_spend: Callable[[float], None] = lambda _: None) -> None:
        super().__init__(model)
        self.spend = on_spend

    def for_model(self, model: Model) -> Runner:
        return PlainRunner(model)

    def users(self, function: Callable[..., Any], *, yielding: bool = False) -> Any:
        return function

    own = users

    def index(self, labels: Labels) -> ListIndex:
        return self.growing_index(self.column(labels.kind, labels, np.arange(len(labels))), 0)

    def grid_index(self) -> ListIndex:
        return ListIndex([], _GridPositions(self.model))

    def growing_index(self, states: Array, room: int) -> ListIndex:
        return ListIndex(list(states), {state: i for i, state in enumerate(states)})

    def admitted(self, index: ListIndex, count: int) -> Array:
        return np.fromiter(index.states, object, count)

    def empty(self, kind: str, n: int) -> Array:
        return np.empty(n, object)

    def column_of(self, kind: str, items: list[Any]) -> Array:
        return np.fromiter(items, object, len(items))

    def encode(self, kind: str, column: Array, *, exact: bool) -> tuple[Labels, Ints]:
        items = column.tolist()
        if kind == "state" and (form := Form.of(self.model.some_state())) and hasattr(form.example, "_make"):
            items[:1] = [form.label(state) if form.fits(state) else state for state in items[:1]]
        return encode_objects(kind, items, self.model.fields if kind == "state" else None, exact=exact)


class CompiledRunner(Runner):
    def __init__(self, model: Model, threads: int | None) -> None:
        self.threads, self.spend = threads, lambda _: None
        self._functions: list[Callable[..., Any]] = []
        state, (_, action) = model.some_state(), first_pair(model) or (0, 0)
        forms = Form.of(state, model.fields), Form.of(action)
        for form, label, function in zip(forms, (state, action), (model.transitions, model.actions), strict=True):
            if form is None:
                raise Obstacle(f"{place_of(function)}: {label!r} is not an int or a tuple of ints.")
        super().__init__(model, *forms)

    def for_model(self, model: Model) -> Runner:
        return CompiledRunner(model, self.threads)

    def users(self, function: Callable[..., Any], *, yielding: bool = False) -> Any:
        if freeze.draws_random_numbers(function):
            raise Obstacle(f"{place_of(function)}: it draws random numbers.")
        slot = _snapshot_slot((freeze.fingerprint(function), yielding))
        try:
            slot[:] = slot or [freeze.snapshot_of(function, yielding=yielding)]
        except RecursionError as error:
            raise Obstacle(f"{place_of(error.args[0])}: it calls itself; write it as a loop.") from None
        if slot[0] is None:
            raise Obstacle(f"{function!r} is not a plain function, written with def or lambda.")
        self._functions.append(function)
        return slot[0]

    def own(self, function: Callable[..., Any]) -> Any:
        return fuse.part(function)

    def index(self, labels: Labels) -> PointIndex:
        if isinstance(labels, GridLabels) and labels.form.example == self._form("state").example:
            return PointIndex(labels.low, labels.shape, self.empty("state", 0), np.empty(0, np.int32))
        return self.growing_index(self.column("state", labels, np.arange(len(labels))), len(labels))

    def growing_index(self, states: Array, room: int) -> PointIndex:
        origin, slots = (0,) * states.shape[1], np.full(1 << (2 * room + 8).bit_length(), -1, np.int32)
        index = PointIndex(origin, origin, self.empty("state", room), slots)
        _admit_all(index, frozen(states))
        return index

    def admitted(self, index: PointIndex, count: int) -> Array:
        return index.points[:count]

    def empty(self, kind: str, n: int) -> Array:
        return np.empty((n, self._form(kind).width), np.int64)

    def column(self, kind: str, labels: Labels, positions: Ints) -> Array:
        if isinstance(labels, LatticeLabels) and labels.form.example == self._form(kind).example:
            return np.ascontiguousarray(labels.coordinates(positions))
        return super().column(kind, labels, positions)

    def column_of(self, kind: str, items: list[Any]) -> Array:
        form = self._form(kind)
        for label in (label for label in items if not form.fits(label)):
            raise Obstacle(f"The {kind} {label!r} is not made of ints in the way that {form.example!r} is.")
        return np.array(items, np.int64).reshape(-1, form.width)

    def encode(self, kind: str, column: Array, *, exact: bool) -> tuple[Labels, Ints]:
        return encode_points(kind, self._form(kind), column, exact=exact)

    def _form(self, kind: str) -> Form:
        form = self.forms[kind]
        assert form is not None
        return form

    def _data(self, extra: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(_steady_types, extra))

    def _enter(self, loop: Callable[..., Any], *arguments: Any) -> Any:
        return fuse.whole(loop)(*arguments[:2], arguments[2:])

    def _unexplained(self, error: Exception, *, started: bool) -> None:
        raise Obstacle(explain(error, self._functions[-1], started=started)) from error


def run(
    model: Model,
    job: Callable[[Runner], T],
    name: str,
    threads: int | None = None,
    also: Sequence[Callable[..., Any]] = (),
) -> T:
    """Do a job with the best runner. It may be begun twice. `also` are further user functions that it calls."""
    functions = tuple(map(freeze.fingerprint, (model.actions, model.transitions, *also)))
    version: Any = functions, type(model.params), type(model.some_state())
    account = _account(version)
    if account.plain_work[name] <= PLAIN_WORK:
        try:
            return job(PlainRunner(model, functools.partial(account.spend, name)))
        except _WorthCompiling:
            pass
    try:
        return job(CompiledRunner(model, threads))
    except Obstacle as obstacle:
        if not account.warned:
            account.warned = True
            message = f"The model runs as plain Python, with the same results but far more slowly. {obstacle}"
            warnings.warn(message, SlowModelWarning, stacklevel=2)
    return job(PlainRunner(model))


@functools.lru_cache(maxsize=512)
def _account(key: tuple[Any, ...]) -> _Account:
    return _Account()


@functools.lru_cache(maxsize=128)
def _snapshot_slot(fingerprint: Hashable) -> list[Any]:
    return []


@kernel
def _admit_all(index: PointIndex, states: Ints) -> None:
    for count in range(len(states)):
        admit(index, count, len(states), read(states, count, index.low))


def _steady_types(params: Any) -> Any:
    """The same values in types that do not change along a sweep, and that compiled code can take."""
    hints = getattr(params, "__annotations__", {})

    def steady(name: str, value: Any) -> Any:
        hint = hints.get(name)
        if isinstance(value, int) and getattr(hint, "__forward_arg__", hint) in (float, "float"):
            return float(value)
        if isinstance(value, list):
            return as_constant(value)
        return frozen(np.require(value, requirements="C")) if type(value) is np.ndarray else value

    return params._make(steady(name, value) for name, value in params._asdict().items())
