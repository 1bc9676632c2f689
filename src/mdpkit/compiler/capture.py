"""Split a user's function, with all that it reads, into a `Shape` and data.

Only the shape is compiled. The data, such as the numbers and arrays of a closure, is laid out afresh for every job.
So compiled code cannot hold an old value.

A collection's entries are rows of a key and a value, or of an item alone. Before them lie the values that can be
asked for by name, such as p["fee"] or Colour.RED. After those of a dict or a set lies a hash table: its size less one,
and then in each slot the number of an entry, or -1.
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numba.extending import is_jitted

from mdpkit.compiler import primitives
from mdpkit.compiler.shapes import (
    Shape,
    class_shape,
    enum_shape,
    member_words,
    opaque,
    reading_of,
    tuple_shape,
    word_of,
)
from mdpkit.errors import ModelError, is_users_file
from mdpkit.runtime.jit import Array, Ints

EXACT = 2.0**53
"""Every integer of a smaller size is a float."""

MIX = 0x9E3779B97F4A7C15
"""Of the hash of a key, which `backend.tables` repeats."""

NONE = Shape("none")

# Only the time of compiling rests on these.
_LONGEST_TUPLE = 32  # beyond this, a tuple of like items is held as a list is
_MOST_NAMED = 64  # keys of a dict that each keep a shape of their own
_DEEPEST = 30  # levels of things within things
_MOST_NESTED = 3  # levels of objects of one class, since the paths through a graph of them multiply

_DICTS = {dict, collections.OrderedDict, collections.defaultdict, collections.Counter, types.MappingProxyType}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MISSING = object()

Packed = tuple[Shape, Ints]
"""The common shape of some values, and a row of words for each."""

Place = Callable[[Array], tuple[Any, int]]
"""Puts a contiguous array where compiled code will read it. Returns what to keep alive, and the address."""


@dataclasses.dataclass(frozen=True, eq=False)
class Captured:
    """A function or params, as an argument of a compiled loop."""

    shape: Shape
    words: Ints
    kept: list[Any]
    """The arrays whose addresses are among the words."""
    source: tuple["Capture", Any]

    def moved(self, place: "Place") -> "Captured":
        """The same with its data elsewhere, as on a GPU."""
        capture, thing = self.source
        before, after = capture.of(thing), capture.elsewhere(place).of(thing)
        if before.shape != after.shape:
            raise ModelError("The model's functions or data changed while it was being solved. Solve it again.")
        return dataclasses.replace(after, shape=self.shape)

    def __reduce__(self) -> Any:
        raise TypeError("It holds addresses, so it cannot be copied.")


class Capture:
    """Of one job's functions and params. With `fixed`, the ints that functions read become part of their shapes."""

    def __init__(self, things: Sequence[Any], *, room: int, fixed: bool) -> None:
        self._room, self._fixed = room, fixed
        self._attributes: set[str] = set()
        """All that any of the functions reads of anything, since objects are handed from one to another."""
        self._open: list[Any] = []
        self._place: Place = _in_place
        while True:
            self._kept: list[Any] = []
            self._done: dict[int, tuple[Any, Packed]] = {}
            self._known_at_first_object: int | None = None
            self.shapes = [self.of(thing).shape for thing in things]
            if self._known_at_first_object in (None, len(self._attributes)):
                break

    def of(self, thing: Any) -> Captured:
        shape, words = self._pack([thing])
        return Captured(shape, np.ascontiguousarray(words[0]), self._kept, (self, thing))

    def elsewhere(self, place: Place) -> "Capture":
        other = copy.copy(self)
        other._place, other._kept, other._done = place, [], {}
        return other

    def shapes_of(self, things: Sequence[Any]) -> list[Shape]:
        return [self._pack([thing])[0] for thing in things]

    def continued(self) -> "Capture":
        """One that knows what this one has captured, and keeps anything more to itself."""
        other = copy.copy(self)
        other._kept, other._done, other._attributes = list(self._kept), dict(self._done), set(self._attributes)
        return other

    def _pack(self, values: Sequence[Any]) -> Packed:
        if not values:
            return Shape("int", detail=()), np.empty((0, 1), np.int64)
        first = values[0]
        if len(values) == 1 and id(first) in self._done:
            return self._done[id(first)][1]
        is_open = not isinstance(first, tuple) and any(first is each for each in self._open)
        if is_open or len(self._open) > _DEEPEST:
            return _refused(values, "it calls itself; write it as a loop" if callable(first) else "it holds itself")
        self._open.append(first)
        try:
            packed = self._by_type(values, set(map(type, values)))
        except (ValueError, OverflowError, AttributeError, TypeError):  # plain Python can use what has no words
            packed = _refused(values, _unknown(first))
        self._open.pop()
        if len(values) == 1:
            self._done[id(first)] = first, packed
        return packed

    def _by_type(self, values: Sequence[Any], kinds: set[type]) -> Packed:
        first, kind = values[0], type(values[0])
        if all(each in (int, float, bool) or issubclass(each, np.number | np.bool_) for each in kinds):
            return _numbers(values, kinds)
        if kinds <= {str, np.str_}:
            return Shape("text"), _column([word_of(str(value)) for value in values])
        if kinds <= _DICTS:
            return self._dicts(values)
        if len(kinds) > 1:
            return _refused(values, f"it mixes {' and '.join(sorted(each.__name__ for each in kinds))}")
        if first is None:
            return NONE, _no_words(values)
        if isinstance(first, enum.Enum):
            return _members(values)
        if kind is range and all(max(abs(r.start), abs(r.stop), abs(r.step)) < 2**62 for r in values):
            return Shape("range"), np.array([(r.start, r.stop, r.step) for r in values], np.int64)
        if kind in (np.ndarray, np.memmap):  # other subclasses, such as the matrix, have their own arithmetic
            return self._arrays(values)
        if kind in (set, frozenset):
            return self._collections("set", values)
        if kind is list or isinstance(first, tuple):
            return self._sequences(values, kind)
        if isinstance(first, enum.EnumType) and len(values) == 1:
            return self._collections(
                "enum", values, fields={name: [x] for name, x in dict[str, Any](first.__members__).items()}
            )
        if all(value is first for value in values):
            if named := class_shape(first):
                return named, _no_words(values)
            if name := _name_of_constant(first):
                return Shape("constant", detail=name, thing=first), _no_words(values)
        if callable(first) and (packed := self._callables(values)):
            return packed
        return self._objects(values) if _is_plain_object(first) else _refused(values, _unknown(first))

    def _arrays(self, arrays: Sequence[Array]) -> Packed:
        forms = {(array.dtype, array.ndim) for array in arrays}
        dtype, ndim = forms.pop()
        if forms or dtype.kind not in "biuf" or not dtype.isnative:
            return _refused(arrays, "it is not an array of numbers of one kind")
        words = [(self._address(array), *array.shape) for array in arrays]
        return Shape("array", detail=(dtype.name, ndim)), np.array(words, np.int64)

    def _sequences(self, values: Sequence[Any], kind: type) -> Packed:
        lengths = set(map(len, values))
        named = hasattr(kind, "_fields")
        if named and any(hasattr(kind, name) for name in self._wanted() - {*dir(tuple), *kind._fields, "_replace"}):  # type: ignore[attr-defined]
            return self._objects(values)  # for its methods and properties
        if kind is list or (kind is tuple and (len(lengths) > 1 or max(lengths) > _LONGEST_TUPLE)):
            packed = self._collections(kind.__name__, values)
            if packed[0].parts[0].kind != "opaque" or len(lengths) > 1 or max(lengths) > _LONGEST_TUPLE:
                return packed
        columns: list[Any] = list(zip(*values, strict=True))
        if named:
            columns = [self._steady(kind, *each) for each in zip(kind._fields, columns, strict=True)]  # type: ignore[attr-defined]
        parts, words = self._side_by_side(columns, len(values))
        shape = Shape("tuple", tuple(parts), detail="list") if kind is list else tuple_shape(kind, parts)
        return shape, words[:, : shape.width]

    def _dicts(self, dicts: Sequence[Any]) -> Packed:
        keys = list(dicts[0])
        named = len(keys) <= _MOST_NAMED and all(type(key) is str for key in keys)
        alike = named and all(each.keys() == dicts[0].keys() for each in dicts)
        return self._collections("dict", dicts, {key: [each[key] for each in dicts] for key in keys} if alike else {})

    def _collections(self, kind: str, groups: Sequence[Any], fields: dict[str, list[Any]] | None = None) -> Packed:
        keys = list(itertools.chain.from_iterable(groups))
        values = [value for group in groups for value in group.values()] if kind == "dict" else [None] * len(keys)
        parts, entries = self._side_by_side([keys, values], len(keys))
        parts[1] = parts[1] if kind == "dict" else NONE
        named, leading = self._side_by_side((fields or {}).values(), len(groups))
        entries = entries[:, : parts[0].width + parts[1].width]
        counts = np.array(list(map(len, groups)))
        ends = counts.cumsum().tolist()
        if kind in ("dict", "set"):
            try:
                hashes = list(map(_hash, keys))
            except (TypeError, ValueError, OverflowError):
                return _refused(groups, "its keys are not numbers, strings, enums or tuples of them")
        blocks = []
        for before, begin, end in zip(leading, [0, *ends], ends, strict=False):
            table = _hash_table(hashes[begin:end]) if kind in ("dict", "set") else []
            blocks.append(np.concatenate([before, entries[begin:end].ravel(), np.array(table, np.int64)]))
        starts = np.cumsum([0, *map(len, blocks[:-1])]) + leading.shape[1]
        addresses = self._address(np.concatenate(blocks)) + 8 * starts
        return Shape("collection", (*parts, *named), tuple(fields or ()), kind), np.column_stack([addresses, counts])

    def _objects(self, objects: Sequence[Any]) -> Packed:
        kind = type(objects[0])
        if len(objects) > 1 and sum(type(each) is kind for each in self._open) > _MOST_NESTED:
            return _refused(objects, f"each {kind.__name__} leads to others; number them, and hold the numbers")
        fields, methods = {}, {}
        for name in sorted(self._wanted() | ({"__call__"} if not isinstance(objects[0], type) else set())):
            with contextlib.suppress(Exception):  # it has no such attribute, or Python will say what is wrong
                values = [getattr(each, name) for each in objects]
                if all(
                    isinstance(x, types.MethodType) and x.__self__ is y for x, y in zip(values, objects, strict=True)
                ):
                    methods[name] = [value.__func__ for value in values]
                else:
                    fields[name] = self._steady(kind, name, values)
        shape, words = self._record("record", fields | methods, len(objects))
        parts = [
            Shape("method", (part,)) if name in methods and part.kind == "function" else part
            for name, part in zip(shape.names, shape.parts, strict=True)
        ]
        return Shape("record", tuple(parts), shape.names), words

    def _callables(self, callables: Sequence[Any]) -> Packed | None:
        """The parts of a function are what it reads, and the arguments that it has of itself: "*0" or "=name"."""
        found = list(map(_unwrapped, callables))
        if not all(_is_users_function(function) for function, _ in found):
            return None
        code = found[0][0].__code__
        reading = reading_of(code)
        self._attributes |= reading.attributes
        if reading.assigns_outside:
            return _refused(callables, "it assigns to a variable outside itself")
        scopes = [_scope_of(function) | arguments for function, arguments in found]
        if any(each.__code__ != code for each, _ in found) or any(each.keys() != scopes[0].keys() for each in scopes):
            return _refused(callables, "it holds several functions; choose among them with if")
        columns = {name: [scope[name] for scope in scopes] for name in scopes[0]}
        fixed = {
            name: x for name, x in scopes[0].items() if self._fixed and len(scopes) == 1 and type(x) in (int, bool)
        }
        shape, words = self._record("function", columns, len(callables))
        return Shape("function", shape.parts, shape.names, (reading.digest, self._room, fixed), code), words

    def _record(self, kind: str, columns: dict[str, Any], count: int) -> Packed:
        parts, words = self._side_by_side(columns.values(), count)
        addresses = self._address(words) + 8 * words.shape[1] * np.arange(count)
        return Shape(kind, tuple(parts), tuple(columns)), addresses[:, None]

    def _side_by_side(self, columns: Iterable[Sequence[Any]], count: int) -> tuple[list[Shape], Ints]:
        packed = list(map(self._pack, columns))
        return [shape for shape, _ in packed], np.hstack([np.empty((count, 0), np.int64), *(w for _, w in packed)])

    def _address(self, array: Array) -> int:
        kept, address = self._place(np.require(array, requirements=["C", "A"]))
        self._kept.append(kept)
        return address

    def _wanted(self) -> set[str]:
        if self._known_at_first_object is None:
            self._known_at_first_object = len(self._attributes)
        return set(self._attributes)

    def _steady(self, owner: type, field: str, values: Sequence[Any]) -> Sequence[Any]:
        """An int in a field annotated `float` counts as one, so that a sweep over the field compiles once."""
        hint = getattr(owner, "__annotations__", {}).get(field)
        if self._fixed or getattr(hint, "__forward_arg__", hint) not in (float, "float"):
            return values
        return [float(x) if type(x) is int and abs(x) < EXACT else x for x in values]


def _in_place(array: Array) -> tuple[Array, int]:
    return array, int(array.ctypes.data)


def _no_words(values: Sequence[Any]) -> Ints:
    return np.empty((len(values), 0), np.int64)


def _refused(values: Sequence[Any], why: str) -> Packed:
    return opaque(why), _no_words(values)


def _unknown(thing: Any) -> str:
    return f"compiled code cannot use a {type(thing).__name__} of {type(thing).__module__.partition('.')[0]}"


def _column(words: Any) -> Ints:
    return np.asarray(words, np.int64)[:, None]


def _numbers(values: Sequence[Any], kinds: set[type]) -> Packed:
    """The detail names what the kind hides: that some are NumPy's, or are ints or bools among others."""
    names = {np.dtype(kind).name for kind in kinds}
    if others := sorted(names - {"bool", "float64", "int64", *(f"{s}int{n}" for s in ("", "u") for n in (8, 16, 32))}):
        return _refused(values, f"it is a {others[0]}; use float64 and int64")
    kind = "float" if "float64" in names else "bool" if names == {"bool"} else "int"
    whole = values if kind != "float" else [x for x in values if not isinstance(x, float)] if len(names) > 1 else []
    if max((abs(int(x)) for x in whole), default=0) >= (EXACT if kind == "float" else 2**63):
        return _refused(values, "it is too large an integer")
    hidden = sorted(names - {"float64", "int64" if kind == "int" else kind})
    detail = (*hidden, "numpy") if kinds - {int, float, bool} else tuple(hidden)
    return Shape(kind, detail=detail), _column(np.array(values, float).view(np.int64) if kind == "float" else values)


def _members(members: Sequence[Any]) -> Packed:
    shape = enum_shape(type(members[0]))
    if shape.kind == "opaque":
        return shape, _no_words(members)
    words = dict(zip(shape.thing, member_words(shape), strict=True))
    return shape, _column([words[member] for member in members])


def _hash(key: Any, before: int = 0) -> int:
    """Numbers count by their value as floats, since 1 and 1.0 are one key."""
    if isinstance(key, tuple):
        return functools.reduce(lambda total, part: _hash(part, total), key, before)
    if isinstance(key, enum.Enum) and not isinstance(key, int):
        word = list(type(key)).index(key)
    elif isinstance(key, str):
        word = word_of(str(key))
    else:
        word = 0 if key is None else int(np.float64(float(key) + 0.0).view(np.uint64))
    mixed = (before ^ word ^ word >> 32) * MIX % 2**64
    return mixed ^ mixed >> 32


def _hash_table(hashes: list[int]) -> list[int]:
    last = (1 << (2 * len(hashes)).bit_length()) - 1
    slots = [-1] * (last + 1)
    for entry, slot in enumerate(hashes):
        while slots[slot & last] >= 0:
            slot += 1
        slots[slot & last] = entry
    return [last, *slots]


def _unwrapped(thing: Any) -> tuple[Any, dict[str, Any]]:
    """The function within a partial or a method, and the arguments that it is given."""
    given: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while True:
        if type(thing) is functools.partial:
            thing, given, keywords = thing.func, thing.args + given, thing.keywords | keywords
        elif isinstance(thing, types.MethodType):
            thing, given = thing.__func__, (thing.__self__, *given)
        elif is_jitted(thing):
            thing = thing.py_func
        else:
            return thing, {f"*{i}": x for i, x in enumerate(given)} | {f"={name}": x for name, x in keywords.items()}


def code_of(function: Any) -> types.CodeType | None:
    inner = _unwrapped(function)[0]
    return getattr(inner, "__code__", None) or getattr(vars(type(inner)).get("__call__"), "__code__", None)


def _scope_of(function: Any) -> dict[str, Any]:
    """What it reads from outside itself, and its defaults as "?name"."""
    code = function.__code__
    names = sorted(reading_of(code).globals)
    scope = {name: function.__globals__.get(name, function.__builtins__.get(name, _MISSING)) for name in names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            scope[name] = cell.cell_contents
    defaults = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    return scope | {f"?{name}": value for name, value in (defaults | (function.__kwdefaults__ or {})).items()}


def _name_of_constant(thing: Any) -> Any:
    """What tells one of a library's functions, classes or modules from all others."""
    if isinstance(thing, types.ModuleType):
        return thing.__name__ if _is_library(thing.__name__) else None
    if isinstance(thing, np.dtype):
        return repr(thing)
    if not callable(thing) or not (isinstance(thing, type) or _is_library(type(thing).__module__)):
        return None
    module, name = getattr(thing, "__module__", None) or "numpy", getattr(thing, "__name__", "")
    return (module, name) if _is_library(module) and getattr(sys.modules[module], name, None) is thing else None


def _is_users_function(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType) and not _is_library(thing.__globals__.get("__name__"))


def _is_plain_object(thing: Any) -> bool:
    """Whether its attributes may be read ahead: a user's module, class or object, or a namespace."""
    if isinstance(thing, types.ModuleType | types.SimpleNamespace):
        return True
    kind = thing if isinstance(thing, type) else type(thing)
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    foreign = kind.__module__.partition(".")[0] in ("pandas", "polars") or (file and not is_users_file(file))
    return kind.__name__ == "Namespace" or not (foreign or _is_library(kind.__module__))


def _is_library(name: str | None) -> bool:
    """Whether Numba should see the module as it is."""
    module = sys.modules.get(name or "")
    if module is None:
        return False
    package = module.__name__.partition(".")[0]
    if module is primitives or package in ("numpy", "numba", "scipy"):
        return True
    file = getattr(module, "__file__", None) or _STANDARD_LIBRARY
    return package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
