"""Run loops over a `Model`: as plain Python while the work is small, and compiled once that pays."""

import abc
import contextlib
import functools
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numba
import numpy as np

from mdpkit.compiler import cache
from mdpkit.compiler.capture import Capture, code_of
from mdpkit.compiler.codec import label_shape
from mdpkit.compiler.diagnose import check_state, some_labels
from mdpkit.compiler.obstacles import NO_ROOM, NUMBA_REMEDY, Difference, Obstacle, Uncompilable
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import ListIndex, locate
from mdpkit.compiler.remembered import Remembered
from mdpkit.compiler.shapes import digest_of
from mdpkit.compiler.steps import chained, chance_step, onto_grid, thinned
from mdpkit.errors import SlowModelWarning
from mdpkit.model.functions import Model, ThinnedModel
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import Form, encode_objects, on_axes
from mdpkit.model.terms import SUM_TOLERANCE, signed
from mdpkit.runtime.jit import Array, Ints

if TYPE_CHECKING:
    from mdpkit.compiler.backend.compiled import CompiledRunner

T = TypeVar("T")

PLAIN_WORK = 200_000
"""Outcomes that plain Python gets through in a fraction of the time that compiling takes. Only speed rests on it."""


_LOADING_SHARE = 0.05  # of that time, that loading from the disk takes; only speed rests on it

# The room of a tuple whose length shows only at run time. Only speed, and what compiles, rest on these.
_LEAST_ROOM, _SPARE_ROOM, _MOST_ROOM = 8, 2, 64


class Features(NamedTuple):
    """What it takes to check a function that adds features: their number, and the user's functions within it."""

    length: int
    functions: Sequence[Callable[..., Any]]


class Runner(abc.ABC):
    """One dialect of the `primitives`, for one model."""

    threads: int | None
    may_hold_floats = True
    """In its states."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.actions, (transitions, *then), self.extra = self._functions()
        """The user's own `actions`, which knows nothing of `terminal`; and the params, if there are any."""
        actions, action_args = self.actions, self.extra
        if ends := list(model.ends()):
            index = self.growing_index(self.column_of("state", ends), len(ends))
            actions, action_args = self.own(_unless_ended), (index, actions, self.extra)
        likes = self.like(self.kind_after(0)), self.like("action")
        terms = signed(1.0, model.sense), math.inf if model.normalize else SUM_TOLERANCE
        self.steps = [Dynamics(*likes, actions, action_args, transitions, self.extra, *terms)]
        """The decision, and each chance step. Each gives the states that the user's function gives."""
        for step, function in enumerate(then, 1):
            extra = self.extra[: len(model.step_extras[step])]
            self.steps.append(chance_step(self.own, self.steps[0], function, extra, self.like(self.kind_after(step))))

    @functools.cached_property
    def dynamics(self) -> Dynamics:
        """Of a whole period."""
        whole = self.onto_grid(chained(self.own, self.steps[0], self.steps[1:]))
        return thinned(self.own, whole) if isinstance(self.model, ThinnedModel) else whole

    def onto_grid(self, last: Dynamics) -> Dynamics:
        """The step that ends a period, with the move onto the grid if the model has one."""
        return onto_grid(self.own, last, *self.sharing()) if self.model.moves_onto_grid else last

    def sharing(self) -> tuple[Any, bool]:
        """The grid and the `clip` that `neighbour` takes."""
        return self._axes(), bool(self.model.clip)

    def kind_after(self, step: int) -> str:
        """The kind of label that a step leads to. States part-way through a period need not be like the others."""
        return "state" if step == len(self.model.then) else f"state after step {step}"

    def like(self, kind: str) -> Any:
        """An example that tells compiled code the type of such labels."""
        return None

    def are_alike(self, kind: str, other: str) -> bool:
        """Whether labels of the two kinds have the same types, as 3 and 3.0 have not."""
        states, _, part_way = self._examples
        examples = {self.kind_after(step): labels for step, labels in enumerate([*part_way, states])}
        return label_shape(examples[kind], 0) == label_shape(examples[other], 0)

    @functools.cached_property
    def _examples(self) -> tuple[list[Any], list[Any], list[list[Any]]]:
        return some_labels(self.model)

    def crossing(self, source: Any, kind: str, target: Any) -> Any:
        """The index of a step from labels of this `kind`."""
        return ListIndex(source.states, target.positions)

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
        return column[i]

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

    def with_data_of(self, model: Model) -> "Runner | None":
        """The same, made quickly, for a model with the same states. None if it differs in more than its data."""
        return self.for_model(model) if len(model.then) == len(self.model.then) else None

    @abc.abstractmethod
    def users(self, function: Callable[..., Any], features: Features | None = None) -> Any:
        """A policy, or with `features` a function that adds them, for loops to call."""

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

    def _functions(self) -> tuple[Any, list[Any], tuple[Any, ...]]:
        return self.model.actions, [self.model.transitions, *self.model.then], self.model.extra

    def _axes(self) -> Any:
        return self.model.axis_grid

    def _enter(self, loop: Callable[..., Any], *arguments: Any) -> Any:
        return loop(*arguments)

    def _unexplained(self, error: Exception, *, started: bool) -> None:  # noqa: B027
        pass


def _unless_ended(state: Any, ends: Any, actions: Any, extra: tuple[Any, ...]) -> Iterator[Any]:
    if locate(ends, state) < 0:
        for action in actions(state, *extra):  # noqa: UP028 (Numba has no `yield from`)
            yield action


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

    def users(self, function: Callable[..., Any], features: Features | None = None) -> Any:
        return function

    def own(self, function: Callable[..., Any]) -> Any:
        return function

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
        return encode_labels(self.model, kind, column.tolist(), exact=exact)


def encode_labels(model: Model, kind: str, items: list[Any], *, exact: bool) -> tuple[Labels, Ints]:
    if kind == "action":
        return encode_objects(kind, items, exact=exact)
    form = Form.of(model.some_state())
    if items and form and hasattr(form.example, "_make") and form.fits(items[0]):
        items = [form.label(items[0]), *items[1:]]  # the first state sets the type of all, and the start has the fields
    return encode_objects(kind, items, model.fields, exact=exact)


class Variant(NamedTuple):
    """A way to compile. The first is tried first, and the others where it fails."""

    fixed: bool = False
    """Whether the ints that functions read are constants, as they must be to index a tuple of unlike items."""
    roomy: bool = False
    """Whether a list that becomes a tuple may be far longer than a state."""


def room_for(examples: tuple[list[Any], list[Any], list[list[Any]]]) -> int:
    """The items that a tuple of varying length may have, in a model that has `some_labels` like these."""
    states, actions, part_way = examples
    return max(_LEAST_ROOM, _SPARE_ROOM + max(label_shape(own[:1], 0).width for own in (states, actions, *part_way)))


class Sketch:
    """All that compiling needs to know of a model, and of some functions that go with it `also`."""

    def __init__(self, model: Model, also: Sequence[Callable[..., Any]], variant: Variant) -> None:
        self.model, self.also, self.variant = model, also, variant
        self.examples = states, actions, part_way = some_labels(model)
        self._labels = [label_shape(own[:1], 0) for own in (states, actions, *part_way)]
        self.room = room_for(self.examples)
        room = max(self.room, _MOST_ROOM) if variant.roomy else self.room
        self.capture = Capture([*model.functions, *also, *model.extra], room=room, fixed=variant.fixed)

    def version(self) -> "_Version":
        """Models that differ in the types of their labels have different ones, since they may need other variants."""
        return _version(digest_of([shape.digest for shape in (*self.capture.shapes, *self._labels)]))


class _Version:
    """What is known of some functions, whatever their data."""

    def __init__(self, digest: str) -> None:
        self._digest = digest
        self.causes: set[str] = set()
        """Of running as plain Python, that the user has been told of."""
        self.variants: dict[str, Variant] = {}
        """By job, the way that has worked and been verified in this process."""
        self.difference = ""
        """Once compiled code has been seen to differ from Python, no job trusts it again."""

    def variant(self, job: str) -> Variant | None:
        """The way that has worked, here or in another process."""
        if job in self.variants:
            return self.variants[job]
        noted = cache.read(self._digest + job)
        return Variant(*json.loads(noted)) if noted else None

    def note(self, job: str, variant: Variant) -> None:
        if self.variant(job) != variant:
            cache.write(self._digest + job, json.dumps(variant).encode())
        self.variants[job] = variant


def run(
    model: Model,
    job: Callable[[Runner], T],
    name: str,
    threads: int | None = None,
    also: Sequence[Callable[..., Any]] = (),
) -> T:
    """Do a job with the best runner. It may be begun more than once. `also` are other user functions that it calls."""
    if any(isinstance(function, Remembered) for function in (*model.functions, *also)):
        return job(PlainRunner(model))
    codes: Any = *(code_of(each) or type(each) for each in (*model.functions, *also)), type(model.some_state())
    plain_work = _plain_work(codes)
    sketch = functools.cache(lambda: Sketch(model, also, Variant()))

    def spend(work: float) -> None:
        plain_work[name] += work
        if plain_work[name] > PLAIN_WORK or (plain_work[name] > _LOADING_SHARE * PLAIN_WORK and was_compiled()):
            raise _WorthCompiling

    was_compiled = functools.cache(lambda: sketch().version().variant(name) is not None)
    if plain_work[name] <= PLAIN_WORK:
        with contextlib.suppress(_WorthCompiling):
            return job(PlainRunner(model, spend))
    try:
        return _run_compiled(sketch(), job, name, threads)
    except Obstacle as obstacle:
        cause = str(obstacle)
    told = (Sketch(model, (), Variant()) if also else sketch()).version().causes
    if cause not in told and plain_work[name] > PLAIN_WORK:
        told.add(cause)
        message = f"The model runs as plain Python, with the same results but far more slowly. {cause}"
        warnings.warn(message, SlowModelWarning, stacklevel=2)
    return job(PlainRunner(model))


def run_compiled(model: Model, job: Callable[[Runner], T], name: str, threads: int | None = None) -> T:
    """The same for a job that plain Python cannot do. Raises `Obstacle`."""
    return _run_compiled(Sketch(model, (), Variant()), job, name, threads)


def _run_compiled(sketch: Sketch, job: Callable[[Runner], T], name: str, threads: int | None) -> T:
    version = sketch.version()
    backend = _backend()
    if isinstance(backend, str):
        raise Obstacle(backend)
    if version.difference:
        raise Obstacle(version.difference)
    variant = version.variant(name) or Variant()
    while True:
        sketch = sketch if sketch.variant == variant else Sketch(sketch.model, sketch.also, variant)
        runner = backend(sketch, threads)
        try:
            result = job(runner)
            if version.variants.get(name) != variant or variant.fixed:
                runner.verify()
        except Difference as difference:
            version.difference = str(difference)
            raise
        except Obstacle as obstacle:
            fixed = variant.fixed or (isinstance(obstacle, Uncompilable) and runner.reads_ints())
            tried, variant = variant, Variant(fixed, variant.roomy or NO_ROOM in str(obstacle))
            if variant == tried:
                raise
        else:
            version.note(name, variant)
            return result


@functools.cache
def _backend() -> "type[CompiledRunner] | str":
    """The class, or why it cannot be had. It builds on Numba's internals, which any release may change."""
    try:
        from mdpkit.compiler.backend.compiled import CompiledRunner
    except Exception as error:
        return f"mdpkit cannot compile with Numba {numba.__version__} ({error!r}). {NUMBA_REMEDY}"
    return CompiledRunner


@functools.lru_cache(maxsize=512)
def _plain_work(codes: Hashable) -> defaultdict[str, float]:
    """The outcomes that these functions have given in plain Python, by job."""
    return defaultdict(float)


_version = functools.lru_cache(maxsize=512)(_Version)
