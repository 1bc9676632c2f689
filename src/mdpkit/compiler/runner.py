"""Run loops over a `Model`: as plain Python while the work is small, and compiled once that pays."""

import abc
import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numba
import numpy as np

from mdpkit.compiler.diagnose import check_state
from mdpkit.compiler.fingerprint import fingerprint
from mdpkit.compiler.obstacles import Difference, Obstacle
from mdpkit.compiler.primitives import ListIndex, locate
from mdpkit.errors import SlowModelWarning
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import Form, encode_objects, on_axes
from mdpkit.runtime.jit import Array, Ints

if TYPE_CHECKING:
    from mdpkit.compiler.backend.compiled import CompiledRunner

T = TypeVar("T")

PLAIN_WORK = 200_000
"""Outcomes that plain Python gets through in a fraction of the time that compiling takes. Only speed rests on it."""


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

    def __init__(self, model: Model, like: Any = None, like_action: Any = None) -> None:
        self.model = model
        extra = self._data(model.extra)
        actions, action_args = self.users(model.actions, yielding=True), extra
        if ends := list(model.ends()):
            index = self.growing_index(self.column_of("state", ends), len(ends))
            actions, action_args = self.own(_unless_ended), (index, actions, extra)
        transitions = self.users(model.transitions, yielding=True)
        self.dynamics = Dynamics(like, like_action, actions, action_args, transitions, extra)

    repeats = False
    """A promise that each loop will always be called with arguments of the same types."""

    def call(self, loop: Callable[..., T], blame: Callable[[int], None], *arguments: Any) -> T:
        """`loop(at, dynamics, ...)`. The loop keeps in `at[0]` where it is, so that `blame` can explain a failure."""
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

    def label(self, kind: str, column: Array, i: int) -> Any:
        return self.encode(kind, column[i : i + 1], exact=True)[0][0]

    def column(self, kind: str, labels: Labels, positions: Ints) -> Array:
        return self.column_of(kind, labels.listed(positions))

    @abc.abstractmethod
    def spend(self, work: float) -> None:
        """Announce work, in outcomes."""

    @abc.abstractmethod
    def grid_index(self) -> Any:
        """Only for telling whether a state is on the model's grid."""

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
        self.verified: set[Hashable] = set()
        self.difference = ""
        """Once compiled code has been seen to differ from Python, no job trusts it again."""

    def spend(self, job: str, work: float) -> None:
        self.plain_work[job] += work
        if self.plain_work[job] > PLAIN_WORK:
            raise _WorthCompiling


class _WorthCompiling(Exception):
    pass


class _GridPositions(dict[Any, int]):
    """Spares a short simulation the listing of a large grid."""

    def __init__(self, model: Model) -> None:
        self._axes = model.axes()

    def get(self, state: Any, default: Any = None) -> Any:
        return 0 if on_axes(self._axes, state) else default


class PlainRunner(Runner):
    threads = 1

    def __init__(self, model: Model, on_spend: Callable[[float], None] = lambda _: None) -> None:
        super().__init__(model)
        self._on_spend = on_spend

    def spend(self, work: float) -> None:
        self._on_spend(work)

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
        if kind == "action":
            return encode_objects(kind, items, exact=exact)
        form = Form.of(self.model.some_state())
        if items and form and hasattr(form.example, "_make") and form.fits(items[0]):
            items[0] = form.label(items[0])  # the first state sets the type of all, and the start has the fields
        return encode_objects(kind, items, self.model.fields, exact=exact)


def run(
    model: Model,
    job: Callable[[Runner], T],
    name: str,
    threads: int | None = None,
    also: Sequence[Callable[..., Any]] = (),
) -> T:
    """Do a job with the best runner. It may be begun more than once. `also` are other user functions that it calls."""
    functions = tuple(map(fingerprint, (model.actions, model.transitions, *also)))
    version: Any = functions, type(model.params), type(model.some_state())
    account = _account(version)
    if account.plain_work[name] <= PLAIN_WORK:
        with contextlib.suppress(_WorthCompiling):
            return job(PlainRunner(model, functools.partial(account.spend, name)))
    try:
        return _run_compiled(model, job, name, threads, account)
    except Obstacle as obstacle:
        cause = str(obstacle)
    if not account.warned:
        account.warned = True
        message = f"The model runs as plain Python, with the same results but far more slowly. {cause}"
        warnings.warn(message, SlowModelWarning, stacklevel=2)
    return job(PlainRunner(model))


def _run_compiled(model: Model, job: Callable[[Runner], T], name: str, threads: int | None, account: _Account) -> T:
    backend = _backend()
    if isinstance(backend, str):
        raise Obstacle(backend)
    if account.difference:
        raise Obstacle(account.difference)
    runner = backend(model, threads)
    result = job(runner)
    compilation = name, runner.argument_types()
    if compilation not in account.verified:
        try:
            runner.verify()
        except Difference as difference:
            account.difference = str(difference)
            raise
        account.verified.add(compilation)
    return result


@functools.cache
def _backend() -> "type[CompiledRunner] | str":
    """The class, or why it cannot be had. It builds on Numba's internals, which any release may change."""
    try:
        from mdpkit.compiler.backend.compiled import CompiledRunner
    except Exception as error:
        return f"mdpkit cannot compile with Numba {numba.__version__} ({error!r}). Upgrade mdpkit, or downgrade Numba."
    return CompiledRunner


@functools.lru_cache(maxsize=512)
def _account(key: tuple[Any, ...]) -> _Account:
    return _Account()
