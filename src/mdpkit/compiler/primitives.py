"""The few operations on labels that loops over a model need, each in two dialects.

The plain function works on any hashable label, kept in lists, dicts and object arrays. Its overload is what compiled
loops get: it works on the labels that `codec` keeps as rows of words. `like` is an example of a label, which
tells compiled code its type.

Stored models and plain runs import this file too, so it needs only Numba's public interface.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, overload, register_jitable, type_callable

from mdpkit.model.terms import NEGATIVE_TOLERANCE, SUM_TOLERANCE
from mdpkit.runtime.jit import Array, Floats, Ints, unsigned

_MIX = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, which spreads the bits that it multiplies
_LARGEST_POSITION = 2**63 - 1
_NUMPY = np.integer, np.bool_, np.float64
_INLINE = {"forceinline": True, "_nrt": False, "error_model": "numpy", "boundscheck": False}
WITH_USERS = {name: value for name, value in _INLINE.items() if name != "_nrt"}
_REORDERING = {"forceinline": True, "boundscheck": False, "fastmath": {"reassoc", "contract"}}

shared = register_jitable(**_INLINE)
"""For a function that is the same in both dialects."""

shared_with_users = register_jitable(**WITH_USERS)
"""The same for one that allocates, or calls the user's code, which may. It counts references if its caller does."""


class ListIndex(NamedTuple):
    states: list[Any]
    positions: dict[Any, int]


class PointIndex(NamedTuple):
    """A box if `slots` is empty, and otherwise a hash table of positions in `points`, with -1 in free slots."""

    low: tuple[int, ...]
    shape: tuple[int, ...]
    points: Ints
    slots: Ints


class Crossing(NamedTuple):
    """The index of a step that leads from one list of states to another: `state_at` reads one, `locate` the other."""

    source: Any
    like: Any
    """A state of the source."""
    target: Any


def compiled_for(
    plain: Callable[..., Any], first: type | None = None, options: Mapping[str, Any] = _INLINE
) -> Callable[[Callable[..., Any]], Any]:
    """Give a function its compiled dialect; with `first`, for a first argument of that class of named tuple."""

    def register(compiled: Callable[..., Any]) -> Any:
        def choose(*kinds: Any) -> Any:
            return compiled if first is None or getattr(kinds[0], "instance_class", None) is first else None

        compiled.__qualname__ = plain.__name__  # machine code is linked by name
        overload(plain, jit_options=dict(options), strict=False)(choose)
        return compiled

    return register


def by_class(special: dict[type, Any], otherwise: Callable[..., Any], *, inline: bool = True) -> Callable[..., Any]:
    """One function for both dialects, which hands on to another by the class of named tuple of its first argument."""

    def chosen(*arguments: Any) -> Any:
        return special.get(type(arguments[0]), otherwise)(*arguments)

    def choose(*kinds: Any) -> Any:
        return special.get(getattr(kinds[0], "instance_class", tuple), otherwise)

    overload(chosen, jit_options=WITH_USERS | {"forceinline": inline}, strict=False)(choose)
    return chosen


def usually(condition: Any) -> Any:
    """The condition. Compiled code is laid out to run straight on where it holds."""
    return condition


@type_callable(usually)
def _(context: Any) -> Any:
    return lambda condition: types.boolean


@lower_builtin(usually, types.Boolean)
def _(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Not an overload, since LLVM would drop the hint before it inlined that."""
    bit = arguments[0].type
    expect = builder.module.declare_intrinsic("llvm.expect", [bit], ir.FunctionType(bit, [bit, bit]))
    return builder.call(expect, [arguments[0], bit(1)])


def _members(kind: Any) -> list[Any] | None:
    """The types within a label's, unless it is one word."""
    return list(kind) if isinstance(kind, types.BaseTuple) else getattr(kind, "word_types", None)


def _width(kind: Any) -> int:
    members = _members(kind)
    return 1 if members is None else sum(map(_width, members))


def _spread_bits(builder: Any, word: Any) -> Any:
    """It undoes itself. Round floats differ only in their top bits, which would crowd a hash table."""
    return builder.xor(word, builder.lshr(word, word.type(32)))


@intrinsic
def words_of(_: Any, label: Any) -> Any:
    """Its words."""
    target = types.UniTuple(types.int64, _width(label))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        def words(kind: Any, value: Any) -> list[Any]:
            if (members := _members(kind)) is not None:
                return [word for i, own in enumerate(members) for word in words(own, builder.extract_value(value, i))]
            if kind == types.float64:
                return [_spread_bits(builder, builder.bitcast(value, context.get_value_type(types.int64)))]
            return [context.cast(builder, value, kind, types.int64) if isinstance(kind, types.Integer) else value]

        return context.make_tuple(builder, target, words(label, arguments[0]))

    return target(label), generate


@intrinsic
def label_of(_: Any, parts: Any, like: Any) -> Any:
    """The label with these words."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        words = (builder.extract_value(arguments[0], i) for i in range(len(parts)))

        def label(kind: Any) -> Any:
            if kind == types.float64:
                return builder.bitcast(_spread_bits(builder, next(words)), context.get_value_type(kind))
            if (members := _members(kind)) is None:
                return next(words)
            value = context.get_constant_null(kind)
            for i, member in enumerate(members):
                value = builder.insert_value(value, label(member), i)
            return value

        return label(like)

    return like(parts, like), generate


@intrinsic
def with_item(_: Any, parts: Any, axis: Any, value: Any) -> Any:
    """The tuple with one item replaced."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        whole, position, part = arguments
        with builder.goto_entry_block():  # memory taken there is kept in registers
            memory = builder.alloca(whole.type)
        builder.store(whole, memory)
        builder.store(part, builder.gep(memory, [position.type(0), position], inbounds=True))
        return builder.load(memory)

    return parts(parts, types.intp, parts.dtype), generate


@intrinsic
def _conformed(_: Any, label: Any, like: Any) -> Any:
    if label == like == types.int64:
        return like(label, like), lambda _context, _builder, _signature, arguments: arguments[0]
    from mdpkit.compiler.backend import objects, operations  # on Numba's internals, so not for stored models

    convert = objects.as_label(label, like)
    return like(label, like), lambda context, builder, _, given: convert(operations.Writer(context, builder), given[0])


def conform(label: Any, like: Any) -> Any:
    """The label in exactly the type of `like`. In both dialects, NumPy's numbers in it become Python's."""
    if not isinstance(label, tuple):
        return label.item() if isinstance(label, _NUMPY) else label
    for part in label:
        if type(part) is not int and conform(part, like) is not part:
            return getattr(label, "_make", tuple)(conform(each, like) for each in label)
    return label


@compiled_for(conform)
def _(label: Any, like: Any) -> Any:
    return _conformed(label, like)


def same(label: Any, other: Any) -> Any:
    """Whether two labels of one type are equal."""
    return label == other


@compiled_for(same)
def _(label: Any, other: Any) -> Any:
    return words_of(label) == words_of(other)


def read(column: Array, i: int, like: Any) -> Any:
    return column[i]


@compiled_for(read)
def _(column: Array, i: int, like: Any) -> Any:
    parts = words_of(like)
    for axis in range(len(parts)):
        parts = with_item(parts, axis, column[unsigned(i), axis])
    return label_of(parts, like)


def write(column: Array, i: int, label: Any) -> None:
    column[i] = label


@compiled_for(write)
def _(column: Array, i: int, label: Any) -> None:
    parts = words_of(label)
    for axis in range(len(parts)):
        column[unsigned(i), axis] = parts[axis]


def state_at(index: Any, i: int, like: Any) -> Any:
    return index.states[i]


@compiled_for(state_at, PointIndex)
def _(index: PointIndex, i: int, like: Any) -> Any:
    if len(index.slots):
        return read(index.points, i, like)
    parts = index.low
    rest = unsigned(i)
    for axis in range(len(parts) - 1, 0, -1):
        rest, step = divmod(rest, unsigned(index.shape[axis]))
        parts = with_item(parts, axis, index.low[axis] + np.int64(step))
    return label_of(with_item(parts, 0, index.low[0] + np.int64(rest)), like)


@shared
def _slot(index: PointIndex, parts: tuple[int, ...]) -> int:
    """Where the state is, or would go. Runs of eight neighbours share a cache line."""
    key = np.uint64(parts[-1] >> 3) * _MIX
    for axis in range(len(parts) - 1):
        key = ((key >> np.uint64(29)) ^ key ^ np.uint64(parts[axis])) * _MIX
    last = len(index.slots) - 1
    slot = ((np.int64(key >> np.uint64(32)) << 3) | (parts[-1] & 7)) & last
    while True:
        position = index.slots[unsigned(slot)]
        if position < 0 or read(index.points, position, parts) == parts:
            return unsigned(slot)
        slot = (slot + 9) & last


def hashed(label: Any) -> int:
    return hash(label)


@compiled_for(hashed)
def _(label: Any) -> Any:
    key = _MIX
    for part in words_of(label):
        key = (key ^ np.uint64(part)) * _MIX
        key = (key ^ (key >> np.uint64(32))) * _MIX
        key ^= key >> np.uint64(29)
    return np.int64(key)


def checksum(before: int, x: float, y: float, n: int) -> int:
    """Extend a checksum by every bit of some numbers."""
    return zlib.crc32(struct.pack("qddq", before, x, y, n))


@intrinsic
def _bits(_: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.int64))

    return types.int64(types.float64), generate


@compiled_for(checksum)
def _(before: int, x: float, y: float, n: int) -> int:
    return _mixed_in(before + n, _bits(y)) + _mixed_in(_bits(x), 0)  # type: ignore[no-any-return]


@shared
def _mixed_in(key: int, word: int) -> int:
    """Cheap, since it is done for every outcome. The rotation carries changes in the top bits down."""
    bits = np.uint64(key)
    return np.int64((((bits << np.uint64(23)) | (bits >> np.uint64(41))) ^ np.uint64(word)) * _MIX)  # type: ignore[return-value]


def checksum_with(before: int, label: Any) -> int:
    return before ^ hash(label)


@compiled_for(checksum_with)
def _(before: int, label: Any) -> int:
    words = words_of(label)
    for i in range(1, len(words)):
        before = _mixed_in(before, words[i])
    return before + words[0]  # type: ignore[no-any-return]


def locate(index: Any, state: Any) -> Any:
    """The state's position, or -1."""
    return index.positions.get(state, -1)


@compiled_for(locate, PointIndex)
def _(index: PointIndex, state: Any) -> Any:
    parts = words_of(state)
    if len(index.slots):
        return np.int64(index.slots[_slot(index, parts)])
    position = 0
    inside = True
    for axis in range(len(parts)):
        step = parts[axis] - index.low[axis]
        inside &= unsigned(step) < unsigned(index.shape[axis])
        position = position * index.shape[axis] + step
    return position & _LARGEST_POSITION if inside else -1  # it wraps on a huge grid, where only membership is asked


@compiled_for(state_at, Crossing)
def _(index: Crossing, i: int, like: Any) -> Any:
    return state_at(index.source, i, index.like)


@compiled_for(locate, Crossing)
def _(index: Crossing, state: Any) -> Any:
    return locate(index.target, state)


def admit(index: Any, count: int, room: int, state: Any) -> int:
    """Add the state to the `count` in the index, if it is new. Returns the new count; past `room`, nothing is added."""
    if state in index.positions:
        return count
    if count < room:
        index.positions[state] = count
        index.states.append(state)
    return count + 1


@compiled_for(admit)
def _(index: PointIndex, count: int, room: int, state: Any) -> int:
    slot = _slot(index, words_of(state))
    if index.slots[slot] >= 0:
        return count
    if count < room:
        index.slots[slot] = count
        write(index.points, count, state)
    return count + 1


@intrinsic
def _as_floats(_: Any, values: Any) -> Any:
    target = types.UniTuple(types.float64, len(values))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        members = [(builder.extract_value(arguments[0], i), kind) for i, kind in enumerate(values)]
        return context.make_tuple(
            builder, target, [context.cast(builder, *member, types.float64) for member in members]
        )

    return target(values), generate


def indexable(values: Any) -> Any:
    """A number or numbers, as something that a variable can index."""
    return values if hasattr(values, "__len__") else (values,)


@overload(indexable, strict=False, jit_options={"forceinline": True})
def _(values: Any) -> Any:
    if isinstance(values, types.BaseTuple):
        return lambda values: _as_floats(values)
    return (lambda values: (values,)) if isinstance(values, types.Number | types.Boolean) else lambda values: values


def add_scaled(out: Floats, first: int, weight: float, values: Any) -> None:
    """out[first + j] += weight·values[j]. The caller has checked that they fit."""
    out[first : first + len(values)] += weight * np.asarray(values, float)


@compiled_for(add_scaled, options=WITH_USERS)
def _(out: Floats, first: int, weight: float, values: Any) -> None:
    for value in values:
        out[unsigned(first)] += weight * value
        first += 1


def weighed(weights: Floats, first: int, values: Any) -> float:
    """The sum of weights[first + j]·values[j], in any order."""
    return float(weights[first : first + len(values)].dot(np.asarray(values, float)))


@compiled_for(weighed, options=_REORDERING)
def _(weights: Floats, first: int, values: Any) -> float:
    total = 0.0
    for value in values:
        total += weights[unsigned(first)] * value
        first += 1
    return total


@shared
def closeness(value: float, edge: float, slope: float) -> float:
    """1 at the edge, and falling smoothly to 0 at a distance of 1 / slope."""
    y = min(max(1 - (value - edge) * slope, 0.0), 1.0)
    return (y * y) * (y * y)


@shared_with_users
def add_closeness(out: Floats, weight: float, values: Any, edges: Floats) -> None:
    """Each row of `edges` has a position in `values`, an edge, a slope and a position in `out`. They come in order."""
    if not len(edges):
        return
    e = 0
    for position, value in enumerate(values):
        while e < len(edges) and edges[e, 0] == position:
            out[int(edges[e, 3])] += weight * closeness(value, edges[e, 1], edges[e, 2])
            e += 1


@register_jitable(**_REORDERING)
def weighed_closeness(weights: Floats, values: Any, edges: Floats) -> float:
    if not len(edges):
        return 0.0
    total = 0.0
    e = 0
    for position, value in enumerate(values):
        while e < len(edges) and edges[e, 0] == position:
            total += weights[int(edges[e, 3])] * closeness(value, edges[e, 1], edges[e, 2])
            e += 1
    return total


def count_of(options: Iterable[Any]) -> int:
    total = 0
    for _option in options:
        total += 1
    return total


@overload(count_of, strict=False)
def _(options: Any) -> Any:
    return (lambda options: len(options)) if isinstance(options, types.RangeType) else count_of


def has_any(options: Iterable[Any]) -> bool:
    for _option in options:
        return True
    return False


@overload(has_any, strict=False, jit_options={"forceinline": True})
def _(options: Any) -> Any:
    leaks = isinstance(options, types.Generator) and owns_memory(options)
    return (lambda options: count_of(options) > 0) if leaks else has_any


def owns_memory(generator: Any) -> bool:
    """If so, compiled code must run it to its end, where it frees what it holds."""
    from numba.core.datamodel import default_manager  # an internal, so not until something is compiled

    return any(default_manager[kind].contains_nrt_meminfo() for kind in generator.state_types)


@shared_with_users
def nth(options: Iterable[Any], wanted: int, like: Any) -> Any:
    choice = like
    number = 0
    for option in options:
        if number == wanted:
            choice = conform(option, like)
        number += 1  # noqa: SIM113 (enumerate costs compile time)
    return choice


def with_positions(options: Iterable[Any], scratch: Array, like: Any) -> Any:
    """Something that has a length, and that `item_of` can read. Compiled code may copy the actions to the column."""
    return options if isinstance(options, range | list | tuple | np.ndarray) else list(options)


@overload(with_positions, strict=False, jit_options=WITH_USERS)
def _(options: Any, scratch: Any, like: Any) -> Any:
    def copied(options: Any, scratch: Array, like: Any) -> Array:
        count = 0
        for option in options:
            if count == len(scratch):
                raise ValueError("the actions differ between calls")
            write(scratch, count, conform(option, like))
            count += 1
        return scratch[:count]

    is_direct = isinstance(options, types.RangeType) or (isinstance(options, types.Array) and options.ndim == 1)
    return (lambda options, scratch, like: options) if is_direct else copied


def item_of(options: Any, i: int, like: Any) -> Any:
    return options[i]


@overload(item_of, strict=False, jit_options=WITH_USERS)
def _(options: Any, i: Any, like: Any) -> Any:
    if isinstance(options, types.RangeType):
        return lambda options, i, like: options.start + i * options.step
    return (
        (lambda options, i, like: options[i]) if options.ndim == 1 else lambda options, i, like: read(options, i, like)
    )


def offers(options: Iterable[Any], action: Any) -> bool:
    found = False
    for option in options:  # to the end, so that a compiled generator frees what it holds
        found |= same(conform(option, action), action)
    return found


def _in_array(options: Array, action: Any) -> Any:
    """Such actions nearly always rise."""
    low, high = 0, len(options)
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if options[middle] <= action else (low, middle)
    return (low < high and options[low] == action) or action in options


@overload(offers, strict=False)
def _(options: Any, action: Any) -> Any:
    if isinstance(options, types.Array) and options.ndim == 1 and options.dtype == action:
        return _in_array
    is_quick = isinstance(options, types.RangeType) and action == types.int64
    return (lambda options, action: action in options) if is_quick else offers


def draw(choice: Any, uniform: float) -> Any:
    """An action, from an action or from {action: probability}. Only plain Python can give the latter."""
    if not isinstance(choice, Mapping):
        return choice
    total = sum(choice.values())
    if not (abs(total - 1) < SUM_TOLERANCE and min(choice.values()) >= -NEGATIVE_TOLERANCE):
        raise ValueError(f"the probabilities {choice!r} are not a distribution")
    for action, probability in choice.items():
        if probability > 0:
            drawn = action
            uniform -= probability / total
            if uniform < 0:
                break
    return drawn


@compiled_for(draw)
def _(choice: Any, uniform: float) -> Any:
    return choice
