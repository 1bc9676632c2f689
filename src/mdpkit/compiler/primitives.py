"""The few operations on labels that loops over a model need, each in two dialects.

The plain function works on any hashable label, kept in lists, dicts and object arrays. Its overload is what compiled
loops get: it works on ints and tuples of ints, kept as rows of integer arrays. `like` is an example of a label, which
tells compiled code its type.

Stored models and plain runs import this file too, so it needs only Numba's public interface.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numba import errors, types
from numba.extending import intrinsic, overload, register_jitable

from mdpkit.model.terms import LARGEST_PAYOFF, NEGATIVE_TOLERANCE, SUM_TOLERANCE
from mdpkit.runtime.jit import Array, Floats, Ints, unsigned

_MIX = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, which spreads the bits that it multiplies
_LARGEST_POSITION = 2**63 - 1
_INLINE = {"forceinline": True, "_nrt": False, "error_model": "numpy", "boundscheck": False}

shared = register_jitable(**_INLINE)
"""For a function that is the same in both dialects."""

shared_with_users = register_jitable(**_INLINE | {"_nrt": True})
"""The same for one that allocates, or calls the user's code, which may."""


class ListIndex(NamedTuple):
    states: list[Any]
    positions: dict[Any, int]


class PointIndex(NamedTuple):
    """A box if `slots` is empty, and otherwise a hash table of positions in `points`, with -1 in free slots."""

    low: tuple[int, ...]
    shape: tuple[int, ...]
    points: Ints
    slots: Ints


@shared
def checked_probability(chance: Any, payoff: Any, sign: float) -> float:
    """What a valid outcome is. Returns its probability, which is 0 for an outcome that is to be ignored.

    `sign` turns the payoff into a reward, and a reward of -inf forbids the action. `diagnose` words the errors.
    """
    probability = float(chance)
    if probability > 0:
        reward = float(sign * payoff)
        if abs(reward) <= LARGEST_PAYOFF or reward == -np.inf:
            return probability
    elif probability >= -NEGATIVE_TOLERANCE:
        return 0.0
    raise ValueError("a bad outcome")


def _compiled(plain: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def register(compiled: Callable[..., Any]) -> Any:
        overload(plain, jit_options=_INLINE, strict=False)(lambda *_: compiled)
        return compiled

    return register


def _members(label_type: Any) -> list[Any]:
    members = list(label_type) if isinstance(label_type, types.BaseTuple) else [label_type]
    if not all(isinstance(member, types.Integer | types.Boolean) for member in members):
        raise errors.TypingError(f"a state or an action has the type {label_type}, not int or a tuple of ints")
    return members


def _recast(source: Any, target: Any) -> tuple[Any, Any]:
    """Code that turns the integers of one label into those of another."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        members = _members(source)
        values = [arguments[0]]
        if isinstance(source, types.BaseTuple):
            values = [builder.extract_value(arguments[0], i) for i in range(len(members))]
        values = [context.cast(builder, value, kind, types.int64) for value, kind in zip(values, members, strict=True)]
        return context.make_tuple(builder, target, values) if isinstance(target, types.BaseTuple) else values[0]

    return target, generate


@intrinsic
def _parts(_: Any, label: Any) -> Any:
    target, generate = _recast(label, types.UniTuple(types.int64, len(_members(label))))
    return target(label), generate


@intrinsic
def _whole(_: Any, parts: Any, like: Any) -> Any:
    target, generate = _recast(parts, like)
    return target(parts, like), generate


@intrinsic
def _with_part(_: Any, parts: Any, axis: Any, value: Any) -> Any:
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
    tuples = [isinstance(kind, types.BaseTuple) for kind in (label, like)]
    if len(_members(label)) != len(_members(like)) or tuples[0] != tuples[1]:
        raise errors.TypingError(f"a state or an action has the type {label}, unlike the first one, {like}")
    target, generate = _recast(label, like)
    return target(label, like), generate


def conform(label: Any, like: Any) -> Any:
    """The label in exactly the type of `like`. In both dialects, NumPy's integers in it become Python's."""
    if not isinstance(label, tuple):
        return int(label) if isinstance(label, np.integer) else label
    for part in label:
        if type(part) is not int and isinstance(part, np.integer):
            return getattr(label, "_make", tuple)(conform(each, like) for each in label)
    return label


@_compiled(conform)
def _(label: Any, like: Any) -> Any:
    return _conformed(label, like)


def read(column: Array, i: int, like: Any) -> Any:
    return column[i]


@_compiled(read)
def _(column: Array, i: int, like: Any) -> Any:
    parts = _parts(like)
    for axis in range(len(parts)):
        parts = _with_part(parts, axis, column[unsigned(i), axis])
    return _whole(parts, like)


def write(column: Array, i: int, label: Any) -> None:
    column[i] = label


@_compiled(write)
def _(column: Array, i: int, label: Any) -> None:
    parts = _parts(label)
    for axis in range(len(parts)):
        column[unsigned(i), axis] = parts[axis]


def state_at(index: Any, i: int, like: Any) -> Any:
    return index.states[i]


@_compiled(state_at)
def _(index: PointIndex, i: int, like: Any) -> Any:
    if len(index.slots):
        return read(index.points, i, like)
    parts = index.low
    rest = unsigned(i)
    for axis in range(len(parts) - 1, 0, -1):
        rest, step = divmod(rest, unsigned(index.shape[axis]))
        parts = _with_part(parts, axis, index.low[axis] + np.int64(step))
    return _whole(_with_part(parts, 0, index.low[0] + np.int64(rest)), like)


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


@_compiled(hashed)
def _(label: Any) -> Any:
    key = _MIX
    for part in _parts(label):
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


@_compiled(checksum)
def _(before: int, x: float, y: float, n: int) -> int:
    return hashed((_bits(x), _bits(y), n, before))


def locate(index: Any, state: Any) -> Any:
    """The state's position, or -1."""
    return index.positions.get(state, -1)


@_compiled(locate)
def _(index: PointIndex, state: Any) -> Any:
    parts = _parts(state)
    if len(index.slots):
        return np.int64(index.slots[_slot(index, parts)])
    position = 0
    inside = True
    for axis in range(len(parts)):
        step = parts[axis] - index.low[axis]
        inside &= unsigned(step) < unsigned(index.shape[axis])
        position = position * index.shape[axis] + step
    return position & _LARGEST_POSITION if inside else -1  # it wraps on a huge grid, where only membership is asked


def admit(index: Any, count: int, room: int, state: Any) -> int:
    """Add the state to the `count` in the index, if it is new. Returns the new count; past `room`, nothing is added."""
    if state in index.positions:
        return count
    if count < room:
        index.positions[state] = count
        index.states.append(state)
    return count + 1


@_compiled(admit)
def _(index: PointIndex, count: int, room: int, state: Any) -> int:
    slot = _slot(index, _parts(state))
    if index.slots[slot] >= 0:
        return count
    if count < room:
        index.slots[slot] = count
        write(index.points, count, state)
    return count + 1


def spread(label: Any, out: Floats) -> None:
    """Write a number, or a tuple's numbers, at the start of `out`."""
    out[: np.size(label)] = label


@_compiled(spread)
def _(label: Any, out: Floats) -> None:
    parts = _parts(label)
    for axis in range(len(parts)):
        out[axis] = parts[axis]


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


def offers(options: Iterable[Any], action: Any) -> bool:
    found = False
    for option in options:  # to the end, so that a compiled generator frees what it holds
        found |= conform(option, action) == action
    return found


@overload(offers, strict=False)
def _(options: Any, action: Any) -> Any:
    return (lambda options, action: action in options) if isinstance(options, types.RangeType) else offers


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


@_compiled(draw)
def _(choice: Any, uniform: float) -> Any:
    return choice
