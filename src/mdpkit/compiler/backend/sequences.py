"""Tuples whose length shows only at run time, and lists without the heap."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils, types
from numba.core.imputils import RefType, iternext_impl, lower_builtin, lower_cast
from numba.cpython import slicing
from numba.np.arrayobj import _empty_nd_impl

from mdpkit.compiler.backend import traits
from mdpkit.compiler.backend.kinds import (
    TYPING,
    Collection,
    Cursor,
    FixedList,
    Lazy,
    Row,
    Sequence,
    common,
    dataclass_of,
    tuple_of,
    was_list,
)
from mdpkit.compiler.backend.operations import Operation, Writer, defines, refuse
from mdpkit.compiler.obstacles import NO_ROOM

WORD = cgutils.intp_t
MOST_ROOM = 64
"""Items of a row; its code grows with the square of this."""

FIRST = slice(1)


class Room:
    """The items that a row gets room for where its length has no bound. It is set for each function compiled."""

    items = 0


class Items(NamedTuple):
    """How to reach the items of any sequence."""

    dtype: Any
    flavour: str
    room: int | None
    """The most that there can be, if that is known."""
    length: Callable[[Writer, Any], Any]
    at: Callable[[Writer, Any, Any], Any]
    hidden: traits.Traits = frozenset()
    """What `dtype` hides of unlike items."""

    @property
    def needed(self) -> int:
        return Room.items if self.room is None else self.room


LAZY_ITEMS: dict[str, Callable[[Lazy], Items]] = {}
"""By flavour; `iterators` fills it."""


def items_of(kind: Any) -> Items | None:
    if isinstance(kind, types.BaseTuple):
        return _tuple_items(kind)
    if isinstance(kind, Row):
        return Items(
            kind.dtype, kind.flavour, kind.room, _field(0), lambda w, row, i: _pick(w, kind, slots(w, kind, row), i)
        )
    if isinstance(kind, Collection):
        return Items(kind.dtype, kind.flavour, None, _field(1), functools.partial(_collection_item, kind))
    if isinstance(kind, Lazy):
        return LAZY_ITEMS[kind.flavour](kind)
    if kind == types.range_state64_type:
        return Items(types.int64, "range", None, _numba(len, types.int64, kind), _range_item)
    if (isinstance(kind, types.List) and kind.is_precise()) or (isinstance(kind, types.Array) and kind.ndim == 1):
        flavour = "list" if isinstance(kind, types.List) or was_list(kind) else "array"
        at = _numba(operator.getitem, kind.dtype, kind, types.intp)
        return Items(kind.dtype, flavour, None, _numba(len, types.intp, kind), at)
    return None


def known(kind: Any) -> Items:
    items = items_of(kind)
    assert items is not None
    return items


def _field(i: int) -> Callable[[Writer, Any], Any]:
    return lambda w, value: w.builder.extract_value(value, i)


def _numba(function: Any, result: Any, *operands: Any) -> Callable[..., Any]:
    """Numba's own operation, with its result only borrowed."""

    def generate(w: Writer, *values: Any) -> Any:
        callee = TYPING.resolve_value_type(function)
        value = w.context.get_function(callee, callee.get_call_type(TYPING, operands, {}))(w.builder, values)
        w.context.nrt.decref(w.builder, result, value)
        return value

    return generate


def _tuple_items(kind: Any) -> Items | None:
    dtype = None if dataclass_of(kind) else common(kind)
    return None if dtype is None else _members_as(kind, dtype)


def _ragged_items(kind: Any) -> Items | None:
    """Of a tuple of tuples that differ only in length, such as the neighbours of each node."""
    if not (isinstance(kind, types.Tuple) and all(isinstance(member, types.BaseAnonymousTuple) for member in kind)):
        return None
    dtypes, room = {types.unliteral(item) for member in kind for item in member}, max(map(len, kind), default=0)
    return _members_as(kind, Row(dtypes.pop(), room, "tuple")) if len(dtypes) == 1 and room <= MOST_ROOM else None


def _members_as(kind: Any, dtype: Any) -> Items:
    def at(w: Writer, value: Any, i: Any) -> Any:
        members = [w.cast(member, own, dtype) for member, own in zip(w.members(value, kind), kind, strict=True)]
        return _pick(w, Row(dtype, len(kind)), members, i)

    flavour = "list" if issubclass(getattr(kind, "instance_class", tuple), FixedList) else "tuple"
    return Items(dtype, flavour, len(kind), lambda *_: WORD(len(kind)), at, widened(kind, dtype))


def _collection_item(kind: Collection, w: Writer, value: Any, i: Any) -> Any:
    key, entry = kind.shape.parts[:2]
    offset = w.builder.add(
        w.builder.mul(i, WORD(key.width + entry.width)), WORD(key.width if kind.view == "values" else 0)
    )
    return w.load(kind.item, w.builder.gep(w.builder.extract_value(value, 0), [offset]))


def _range_item(w: Writer, value: Any, i: Any) -> Any:
    return w.builder.add(w.builder.extract_value(value, 0), w.builder.mul(i, w.builder.extract_value(value, 2)))


def widened(sources: Any, dtype: Any) -> traits.Traits:
    return frozenset().union(*(traits.widened(source, dtype) for source in sources))


# Rows. Their code has no loops and no memory, so that LLVM can drop all of it that is not needed.


def slots(w: Writer, kind: Row, row: Any) -> list[Any]:
    return list(cgutils.unpack_tuple(w.builder, w.builder.extract_value(row, 1), kind.room))


def _pick(w: Writer, kind: Row, members: list[Any], i: Any) -> Any:
    if isinstance(getattr(i, "constant", None), int) and 0 <= i.constant < len(members):
        return members[i.constant]
    chosen = members[0] if members else w.context.get_constant_null(kind.dtype)
    for slot, member in enumerate(members[1:], 1):
        chosen = w.builder.select(w.compare(i, "==", slot), member, chosen)
    return chosen


def make_row(w: Writer, kind: Row, count: Any, members: list[Any]) -> Any:
    w.require(w.compare(count, "<=", kind.room), NO_ROOM)
    padded = members[: kind.room] + [w.context.get_constant_null(kind.dtype)] * (kind.room - len(members))
    row = w.context.make_helper(w.builder, kind)
    row.count, row.items = count, w.tuple(types.UniTuple(kind.dtype, kind.room), padded)
    return row._getvalue()


def item_or_zero(w: Writer, kind: Any, value: Any, i: Any, dtype: Any, wanted: Any) -> Any:
    """The item cast to `dtype`, without touching memory unless it is `wanted`."""
    items, zero = known(kind), w.context.get_constant_null(dtype)
    if items.room == 0:
        return zero
    if items.room is not None and not isinstance(kind, Lazy) and items.dtype == dtype and not items.hidden:
        return w.builder.select(wanted, items.at(w, value, i), zero)
    result = w.variable(zero)
    with w.builder.if_then(wanted):
        w.builder.store(w.cast(items.at(w, value, i), items.dtype, dtype), result)
    return w.builder.load(result)


def as_row(w: Writer, kind: Any, value: Any, target: Row) -> Any:
    """With zeros beyond its length."""
    items = known(kind)
    count = items.length(w, value)
    room = min(target.room, target.room if items.room is None else items.room)
    members = [item_or_zero(w, kind, value, WORD(i), target.dtype, w.compare(count, ">", i)) for i in range(room)]
    return make_row(w, target, count, members)


@lower_cast(types.BaseTuple, Row)
@lower_cast(Row, Row)
def _(context: Any, builder: Any, source: Any, target: Row, value: Any) -> Any:
    return as_row(Writer(context, builder), source, value, target)


def converted(kind: Any, flavour: str) -> Operation | None:
    if (items := items_of(kind)) is None:
        return None
    row = Row(items.dtype, items.needed, flavour)
    return Operation(row, lambda w, value: as_row(w, kind, value, row), items.hidden)


def _joined(left: Any, right: Any, flavour: str, *, growing: bool) -> Operation | None:
    first, second = items_of(left), items_of(right)
    if not (first and second):
        return None
    filled = [items.dtype for items in (first, second) if items.room != 0]
    if (dtype := common(filled)) is None:
        return None
    room = Room.items if growing else min(first.needed + second.needed, MOST_ROOM)
    row = Row(dtype, max(room, first.needed, second.needed), flavour)

    def generate(w: Writer, a: Any, b: Any) -> Any:
        before, after = first.length(w, a), second.length(w, b)
        members = slots(w, row, as_row(w, left, a, row))
        for slot in range(row.room):
            i = w.builder.sub(WORD(slot), before)
            inside = w.builder.icmp_unsigned("<", i, after)
            members[slot] = w.builder.select(inside, item_or_zero(w, right, b, i, dtype, inside), members[slot])
        return make_row(w, row, w.builder.add(before, after), members)

    return Operation(row, generate, first.hidden | second.hidden | widened(filled, dtype))


def _position(w: Writer, i: Any, kind: Any, count: Any) -> Any:
    i = w.cast(i, kind, types.int64)
    i = w.builder.select(w.compare(i, "<", 0), w.builder.add(i, count), i)
    w.require(w.builder.icmp_unsigned("<", i, count), "an index is out of range")
    return i


def is_index(kind: Any) -> bool:
    return isinstance(kind, types.Integer | types.Boolean)


# What `syntax` writes in place of a list that no other name refers to.


def stacked(items: Any) -> Any:
    """list(items)"""


def filled(row: Any) -> Any:
    """The list itself. It has no type until that of its items is known, so that nothing is typed on a guess."""


def extended(row: Any, items: Any) -> Any:
    """The list after `extend`."""


def with_item(row: Any, i: Any, item: Any) -> Any:
    """The list after `row[i] = item`."""


def without(row: Any, i: Any) -> Any:
    """The list after `pop`."""


def no_array(items: Any) -> Any:
    """The items of `row += items`, which NumPy would add one by one if they were an array."""


@defines(no_array)
def _(kind: Any) -> Operation:
    if traits.outer_trait(kind) == traits.ARRAY:
        refuse("an array is added to a list; make the list an array, or use extend")
    return Operation(kind, lambda _, value: value)


defines(stacked)(lambda items: converted(items, "list"))
defines(filled)(lambda row: Operation(row, lambda _, value: value) if row.room else None)
defines(extended)(lambda row, items: _joined(row, items, "list", growing=True))


@defines(with_item)
def _(row: Any, index: Any, item: Any) -> Operation | None:
    if not (isinstance(row, Row) and is_index(index)) or (dtype := common([row.dtype, item])) is None:
        return None
    result = Row(dtype, row.room, row.flavour)

    def generate(w: Writer, value: Any, i: Any, new: Any) -> Any:
        count, new = w.builder.extract_value(value, 0), w.cast(new, item, dtype)
        i, members = _position(w, i, index, count), slots(w, result, w.cast(value, row, result))
        return make_row(
            w, result, count, [w.builder.select(w.compare(i, "==", k), new, x) for k, x in enumerate(members)]
        )

    return Operation(result, generate, widened([row.dtype, item], dtype), slice(0, 3, 2))


@defines(without)
def _(row: Any, index: Any) -> Operation | None:
    def generate(w: Writer, value: Any, i: Any) -> Any:
        count, members = w.builder.extract_value(value, 0), slots(w, row, value)
        i = _position(w, i, index, count)
        kept = [w.builder.select(w.compare(i, ">", k), *pair) for k, pair in enumerate(itertools.pairwise(members))]
        return make_row(w, row, w.builder.sub(count, WORD(1)), kept)

    return Operation(row, generate, sources=FIRST) if isinstance(row, Row) and is_index(index) else None


# Python's own operations.


@defines(tuple)
def _(items: Any) -> Operation | None:
    if isinstance(items, types.BaseTuple):
        return Operation(tuple_of(items), lambda w, value: w.tuple(tuple_of(items), w.members(value, items)))
    return converted(items, "tuple")


@defines(np.array, np.asarray)
def _(kind: Any) -> Operation | None:
    """Of the lists and tuples that Numba does not know as such."""
    items = items_of(kind) if isinstance(kind, Row | Collection) or was_list(kind) else None
    if not (items and items.flavour in ("tuple", "list")):
        return None
    is_table = isinstance(items.dtype, types.UniTuple)
    dtype = items.dtype.dtype if is_table else items.dtype
    if dtype not in (types.int64, types.float64):
        return None
    result = types.Array(dtype, 1 + is_table, "C")

    def generate(w: Writer, value: Any) -> Any:
        count = items.length(w, value)
        w.require(w.compare(count, ">", 0), "an array is made of no items, and so has no known type")
        array = _empty_nd_impl(w.context, w.builder, result, [count, WORD(len(items.dtype))] if is_table else [count])
        rows = w.builder.bitcast(array.data, w.context.get_value_type(items.dtype).as_pointer())
        with w.counting(count) as i:
            w.builder.store(items.at(w, value, i), w.builder.gep(rows, [i]))
        return array._getvalue()

    return Operation(result, generate, is_new=True)


@defines(operator.add)
def _(left: Any, right: Any) -> Operation | None:
    first, second = items_of(left), items_of(right)
    if not (first and second and first.flavour == second.flavour in ("tuple", "list")):
        return None
    numba_can = any(all(isinstance(x, kind) for x in (left, right)) for kind in (types.BaseAnonymousTuple, types.List))
    is_arithmetic = was_list(left) and was_list(right)  # to Numba, which would add them item by item
    return None if numba_can or is_arithmetic else _joined(left, right, first.flavour, growing=False)


@defines(operator.iadd)
def _(left: Any, right: Any) -> Operation | None:
    tuples = all((items := items_of(kind)) and items.flavour == "tuple" for kind in (left, right))
    return _joined(left, right, "tuple", growing=True) if tuples else None


@defines(operator.mul)
def _(kind: Any, times: Any) -> Operation | None:
    if not (isinstance(kind, Row | types.BaseTuple) and is_index(times) and (items := items_of(kind))):
        return None
    row = Row(items.dtype, max(items.needed, Room.items), items.flavour)

    def generate(w: Writer, value: Any, n: Any) -> Any:
        n, count = w.cast(n, times, types.int64), items.length(w, value)
        w.require(w.compare(n, "<=", MOST_ROOM), NO_ROOM)
        period = w.builder.select(w.compare(count, ">", 0), count, WORD(1))
        members = [items.at(w, value, w.builder.urem(WORD(slot), period)) for slot in range(row.room)]
        return make_row(w, row, w.builder.select(w.compare(n, ">", 0), w.builder.mul(n, count), WORD(0)), members)

    return Operation(row, generate, items.hidden, FIRST)


@defines(operator.getitem)
def _(kind: Any, index: Any) -> Operation | None:
    if not isinstance(kind, Row | Collection | types.BaseTuple | types.RangeType):
        return None
    items = items_of(kind) or (_ragged_items(kind) if is_index(index) else None)
    if not items or items.flavour not in ("tuple", "list", "range") or items.room == 0:
        return None
    if is_index(index) and not (isinstance(kind, types.UniTuple) and isinstance(index, types.Integer)):

        def item(w: Writer, value: Any, i: Any) -> Any:
            return items.at(w, value, _position(w, i, index, items.length(w, value)))

        return Operation(items.dtype, item, items.hidden, FIRST)
    if not isinstance(index, types.SliceType) or items.flavour == "range":
        return None
    if isinstance(kind, Collection) and not index.has_step:
        return Operation(kind, functools.partial(_stretch, kind, index), sources=FIRST)
    row = Row(items.dtype, items.needed, items.flavour)

    def cut(w: Writer, value: Any, bounds: Any) -> Any:
        bounds = w.context.make_helper(w.builder, index, bounds)
        w.require(w.compare(bounds.step, "!=", 0), "a slice has a step of 0")
        slicing.fix_slice(w.builder, bounds, items.length(w, value))
        count = slicing.get_slice_length(w.builder, bounds)
        places = [w.builder.add(bounds.start, w.builder.mul(bounds.step, WORD(k))) for k in range(row.room)]
        members = [item_or_zero(w, kind, value, i, row.dtype, w.compare(count, ">", k)) for k, i in enumerate(places)]
        return make_row(w, row, count, members)

    return Operation(row, cut, items.hidden, FIRST)


def _stretch(kind: Collection, index: Any, w: Writer, value: Any, bounds: Any) -> Any:
    """A slice without a step shares the entries, which never change, and so may have any length."""
    bounds, part = w.context.make_helper(w.builder, index, bounds), w.context.make_helper(w.builder, kind, value)
    slicing.fix_slice(w.builder, bounds, part.count)
    part.entries = w.builder.gep(part.entries, [w.builder.mul(bounds.start, WORD(kind.item.width))])
    part.count = slicing.get_slice_length(w.builder, bounds)
    return part._getvalue()


def _sized(kind: Any) -> Items | None:
    ours = isinstance(kind, Row | Collection | types.RangeType) or was_list(kind)
    return items_of(kind) if ours else None


@defines(len)
def _(kind: Any) -> Operation | None:
    items = _sized(kind) if isinstance(kind, Sequence) else None
    return items and Operation(types.int64, items.length, sources=slice(0))


def _emptiness(relation: str, kind: Any) -> Operation | None:
    if (items := _sized(kind)) is None:
        return None
    return Operation(types.boolean, lambda w, value: w.compare(items.length(w, value), relation, 0), sources=slice(0))


defines(bool)(functools.partial(_emptiness, "!="))
defines(operator.not_)(functools.partial(_emptiness, "=="))


@defines(".copy()")
def _(kind: Any) -> Operation | None:
    if isinstance(kind, Row):
        return Operation(kind, lambda _, value: value) if kind.flavour == "list" else None
    if not (items := items_of(kind)) or items.flavour != "list" or isinstance(kind, types.BaseTuple):
        return None
    result = types.List(items.dtype)
    return Operation(
        result, lambda w, value: w.context.get_function(list, result(kind))(w.builder, [value]), is_new=True
    )


# Loops.


def _start(w: Writer, kind: Sequence, value: Any) -> Any:
    items = known(kind)
    cursor = w.context.make_helper(w.builder, Cursor(kind))
    cursor.source, cursor.count, cursor.at = value, items.length(w, value), w.variable(WORD(0))
    return cursor._getvalue()


@lower_builtin("getiter", Sequence)
def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    context.nrt.incref(builder, signature.args[0], values[0])
    return _start(Writer(context, builder), signature.args[0], values[0])


@lower_builtin("iternext", Cursor)
@iternext_impl(RefType.BORROWED)
def _(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    w, items = Writer(context, builder), known(signature.args[0].source)
    cursor = context.make_helper(builder, signature.args[0], values[0])
    i = builder.load(cursor.at)
    result.set_valid(more := w.compare(i, "<", cursor.count))
    with builder.if_then(more):
        result.yield_(items.at(w, cursor.source, i))
        builder.store(builder.add(i, WORD(1)), cursor.at)


def _unlike(kind: Any) -> Operation | None:
    """A tuple such as (1, 0.5) as a row, since Numba cannot loop over it."""
    is_unlike = isinstance(kind, types.BaseTuple) and not isinstance(kind, types.UniTuple | types.NamedUniTuple)
    return converted(kind, "tuple") if is_unlike else None


@defines("getiter")
def _(kind: Any) -> Operation | None:
    if (row := _unlike(kind)) is None:
        return None
    return Operation(Cursor(row.result), lambda w, value: _start(w, row.result, row.generate(w, value)), row.hidden)


def _over_rows(function: Any, *operands: Any) -> Operation | None:
    rows = list(map(_unlike, operands))
    if not any(rows) or any(isinstance(kind, types.Generator | Lazy) for kind in operands):
        return None
    callee = TYPING.resolve_value_type(function)
    signature = callee.get_call_type(
        TYPING, [row.result if row else x for row, x in zip(rows, operands, strict=True)], {}
    )

    def generate(w: Writer, *values: Any) -> Any:
        converted = [row.generate(w, value) if row else value for row, value in zip(rows, values, strict=True)]
        return w.context.get_function(callee, signature)(w.builder, converted)

    return Operation(
        signature.return_type, generate, frozenset().union(*(row.hidden for row in rows if row)), is_new=True
    )


defines(zip)(functools.partial(_over_rows, zip))
defines(enumerate)(functools.partial(_over_rows, enumerate))


@defines(operator.getitem)
def _(array: Any, mask: Any) -> Operation | None:
    """As in assets[assets < cash]. Numba would not check the mask's length."""
    if not all(isinstance(kind, types.Array) and kind.ndim == 1 and not was_list(kind) for kind in (array, mask)):
        return None
    if mask.dtype != types.boolean:
        return None
    result = types.Array(array.dtype, 1, "C")

    def generate(w: Writer, *values: Any) -> Any:
        lengths = [known(kind).length(w, value) for kind, value in zip((array, mask), values, strict=True)]
        w.require(w.compare(lengths[0], "==", lengths[1]), "a mask's length differs from its array's")
        return w.context.compile_internal(w.builder, _masked, result(array, mask), values)

    return Operation(result, generate, sources=FIRST, is_new=True)


def _masked(array: Any, mask: Any) -> Any:
    return array[mask]
