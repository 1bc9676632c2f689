"""The runner that compiles a model's loops."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numba
import numpy as np

from mdpkit.compiler.backend import fuse, traits, verify
from mdpkit.compiler.backend.snapshot import snapshot_of, steady_params
from mdpkit.compiler.diagnose import first_pair
from mdpkit.compiler.fingerprint import fingerprint
from mdpkit.compiler.obstacles import Obstacle, explain, place_of
from mdpkit.compiler.primitives import PointIndex, admit, read
from mdpkit.compiler.runner import Runner
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import Form, GridLabels, LatticeLabels, encode_points
from mdpkit.runtime.jit import Array, Ints, frozen, kernel

_LISTINGS_SAMPLED = 4  # the latest listings of states that `verify` draws on
_MOST_LISTED = 10_000_000  # states of a grid with steps that are listed only to test membership; bounds the memory
_FARTHEST = 2**62 - 1  # from 0 on a grid's axis, so that differences of coordinates fit 64 bits


class CompiledRunner(Runner):
    def __init__(self, model: Model, threads: int | None) -> None:
        self.threads = threads
        self._copies: dict[Any, Any] = {}
        """The compiled copy of each of the user's functions."""
        self._others: list[CompiledRunner] = []
        self._entries: dict[Callable[..., Any], Any] = {}
        self._listings: collections.deque[Labels] = collections.deque(maxlen=_LISTINGS_SAMPLED)
        state = model.some_state()
        _, action = first_pair(model) or (0, 0)
        self._forms = {
            "state": _form_of(state, model.transitions, model.fields),
            "action": _form_of(action, model.actions),
        }
        super().__init__(model, self._forms["state"].example, self._forms["action"].example)

    def spend(self, work: float) -> None:
        pass

    def for_model(self, model: Model) -> Runner:
        self._others.append(CompiledRunner(model, self.threads))
        return self._others[-1]

    def users(self, function: Callable[..., Any], *, yielding: bool = False) -> Any:
        slot = _snapshot_slot((fingerprint(function), yielding))
        if not slot:
            slot.append(snapshot_of(function, yielding=yielding))
        self._copies[function] = slot[0]
        return slot[0]

    def own(self, function: Callable[..., Any]) -> Any:
        return fuse.part(function)

    def argument_types(self) -> Hashable:
        """With the model's code, this settles what a job compiles."""
        own = numba.typeof(self.dynamics.extra), traits.of_constant(self.model.extra), self._forms["state"]
        return own, *(other.argument_types() for other in self._others)

    def verify(self, states: list[Any] | None = None) -> None:
        """Raise `Obstacle` if plain Python gives another answer in a sample of the states that the job has met."""
        model = self.model
        if states is None:
            states = [model.some_state(), *verify.sample_of(self._listings)]
        form = self._forms["state"]
        fitting = list(map(form.label, self.column_of("state", list(filter(form.fits, states))).tolist()))
        acting = verify.verify_dynamics(model, self.dynamics, self._copies[model.actions], fitting)
        for function, copy in self._copies.items():
            if function not in (model.actions, model.transitions):
                verify.verify_function(model, self.dynamics, function, copy, acting)
        for other in self._others:
            other.verify(states)

    def index(self, labels: Labels) -> PointIndex:
        if isinstance(labels, GridLabels) and labels.form.example == self._forms["state"].example:
            self._listings.append(labels)
            return self._box(labels.low, labels.shape)
        return self.growing_index(self.column("state", labels, np.arange(len(labels))), len(labels))

    def grid_index(self) -> PointIndex:
        axes = self.model.axes()
        if all(axis.step == 1 for axis in axes):
            low = [min(max(axis.start, -_FARTHEST), _FARTHEST) for axis in axes]
            shape = [max(min(axis.stop, _FARTHEST) - start, 0) for axis, start in zip(axes, low, strict=True)]
            return self._box(tuple(low), tuple(shape))
        if self.model.grid_size() > _MOST_LISTED:
            raise Obstacle("Its grid has steps, and is too large to list. Number the points of each axis 0, 1, 2, ...")
        return self.index(self.model.listed_grid())

    def _box(self, low: tuple[int, ...], shape: tuple[int, ...]) -> PointIndex:
        return PointIndex(low, shape, self.empty("state", 0), np.empty(0, np.int32))

    def growing_index(self, states: Array, room: int) -> PointIndex:
        origin = (0,) * states.shape[1]
        slots = np.full(1 << (2 * room + 8).bit_length(), -1, np.int32)  # a power of two, and at most half full
        index = PointIndex(origin, origin, self.empty("state", room), slots)
        _admit_all(index, frozen(states))
        return index

    def admitted(self, index: PointIndex, count: int) -> Array:
        return index.points[:count]

    def empty(self, kind: str, n: int) -> Array:
        return np.empty((n, self._forms[kind].width), np.int64)

    def column(self, kind: str, labels: Labels, positions: Ints) -> Array:
        if kind == "state":
            self._listings.append(labels)
        if isinstance(labels, LatticeLabels) and labels.form.example == self._forms[kind].example:
            return np.ascontiguousarray(labels.coordinates(positions))
        return super().column(kind, labels, positions)

    def column_of(self, kind: str, items: list[Any]) -> Array:
        form = self._forms[kind]
        for label in items:
            if not form.fits(label):
                raise Obstacle(f"The {kind} {label!r} is not made of ints in the way that {form.example!r} is.")
        return np.array(items, np.int64).reshape(-1, form.width)

    def encode(self, kind: str, column: Array, *, exact: bool) -> tuple[Labels, Ints]:
        labels, positions = encode_points(kind, self._forms[kind], column, exact=exact)
        if kind == "state" and exact:
            self._listings.append(labels)
        return labels, positions

    def _data(self, extra: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(steady_params, extra))

    def _enter(self, loop: Callable[..., Any], *arguments: Any) -> Any:
        at, dynamics, *others = arguments
        entry, packed = fuse.whole(loop), (at, dynamics, tuple(others))
        if self.repeats:  # Numba takes a third of a millisecond to find the arguments' types
            if loop not in self._entries:
                self._entries[loop] = entry.compile(tuple(map(numba.typeof, packed)))
            entry = self._entries[loop]
        return entry(*packed)

    def _unexplained(self, error: Exception, *, started: bool) -> None:
        raise Obstacle(explain(error, list(self._copies)[-1], started=started)) from error


def _form_of(label: Any, source: Callable[..., Any], fields: Any = None) -> Form:
    form = Form.of(label, fields)
    if form is None:
        raise Obstacle(f"{place_of(source)}: {label!r} is not an int or a tuple of ints.")
    return form


@functools.lru_cache(maxsize=128)
def _snapshot_slot(fingerprint: Hashable) -> list[Any]:
    """Empty, or the compiled copy of the function with this fingerprint."""
    return []


@kernel
def _admit_all(index: PointIndex, states: Ints) -> None:
    for count in range(len(states)):
        admit(index, count, len(states), read(states, count, index.low))
