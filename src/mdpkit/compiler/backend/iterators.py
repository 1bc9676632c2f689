"""`product`, `combinations` and `reversed`, which work out each item from its position."""

import itertools
import operator
from typing import Any

from numba.core import cgutils, types

from mdpkit.compiler.backend.extensions import binomial
from mdpkit.compiler.backend.kinds import Lazy, Row, tuple_of
from mdpkit.compiler.backend.operations import Operation, Writer, defines, find
from mdpkit.compiler.backend.sequences import (
    FIRST,
    LAZY_ITEMS,
    WORD,
    Items,
    converted,
    is_index,
    item_or_zero,
    items_of,
    known,
    make_row,
    slots,
)


def product_of(pools: Any) -> Any:
    """itertools.product(*pools)"""


def _pool(kind: Any) -> Operation | None:
    """The sequence as it is now: `itertools` copies one that could change."""
    if (items := items_of(kind)) is None:
        return None
    if isinstance(kind, types.List | Lazy) or getattr(kind, "mutable", False):
        return converted(kind, "tuple")
    return Operation(kind, lambda _, value: value, items.hidden)


@defines(product_of)
def _(pools: Any) -> Operation | None:
    if isinstance(pools, types.BaseTuple):
        if not all(each := list(map(_pool, pools))):
            return None
        copies = [pool for pool in each if pool]
        source = tuple_of(pool.result for pool in copies)
        kind = Lazy("product", source, tuple_of(known(pool).dtype for pool in source))

        def generate(w: Writer, value: Any) -> Any:
            return w.tuple(
                source, (pool.generate(w, x) for pool, x in zip(copies, w.members(value, pools), strict=True))
            )

        return Operation(kind, generate, frozenset().union(*(pool.hidden for pool in copies)))
    if not ((outer := converted(pools, "tuple")) and (inner := _pool(outer.result.dtype))):
        return None
    rows = Row(inner.result, outer.result.room)

    def copied(w: Writer, value: Any) -> Any:
        row = outer.generate(w, value)
        count, members = w.builder.extract_value(row, 0), []
        for slot, pool in enumerate(slots(w, outer.result, row)):
            member = w.variable(w.context.get_constant_null(rows.dtype))
            with w.builder.if_then(w.compare(count, ">", slot)):
                w.builder.store(inner.generate(w, pool), member)
            members.append(w.builder.load(member))
        return make_row(w, rows, count, members)

    return Operation(
        Lazy("product", rows, Row(known(rows.dtype).dtype, rows.room)), copied, outer.hidden | inner.hidden
    )


@defines(itertools.product)
def _(*pools: Any, repeat: Any = None) -> Operation | None:
    together = tuple_of(pools)
    repeated = repeat and find(operator.mul, [together, repeat])
    if (repeat and not repeated) or not (product := find(product_of, [repeated.result if repeated else together])):
        return None

    def generate(w: Writer, *values: Any) -> Any:
        value = w.tuple(together, values[: len(pools)])
        if repeated:
            w.require(w.compare(w.cast(values[-1], repeat, types.int64), ">=", 0), "repeat is negative")
        return product.generate(w, repeated.generate(w, value, values[-1]) if repeated else value)

    return product._replace(generate=generate, hidden=product.hidden | (repeated.hidden if repeated else frozenset()))


def _product_items(kind: Lazy) -> Items:
    source = kind.source

    def pools(w: Writer, value: Any) -> list[tuple[Any, Any, Any, Any]]:
        """The type of each, its value, whether it is there, and its length or else 1."""
        if isinstance(source, Row):
            count, members = w.builder.extract_value(value, 0), slots(w, source, value)
            found = [(source.dtype, pool, w.compare(count, ">", slot)) for slot, pool in enumerate(members)]
        else:
            found = [(own, pool, cgutils.true_bit) for own, pool in zip(source, w.members(value, source), strict=True)]
        sized = []
        for own, pool, there in found:
            length = w.variable(WORD(1))
            with w.builder.if_then(there):
                w.builder.store(known(own).length(w, pool), length)
            sized.append((own, pool, there, w.builder.load(length)))
        return sized

    def count(w: Writer, value: Any) -> Any:
        total = WORD(1)
        for *_, length in pools(w, value):
            total, overflows = cgutils.unpack_tuple(w.builder, w.builder.smul_with_overflow(total, length), 2)
            w.require(w.builder.not_(overflows), "a product has too many items")
        return total

    def at(w: Writer, value: Any, i: Any) -> Any:
        members: list[Any] = []
        rest = w.variable(i)
        for own, pool, there, length in reversed(pools(w, value)):
            items = known(own)
            member = w.variable(w.context.get_constant_null(items.dtype))
            with w.builder.if_then(there):
                length = length if not isinstance(own, types.BaseTuple) else WORD(len(own))  # which needs no division
                left = w.builder.load(rest)
                w.builder.store(items.at(w, pool, w.builder.urem(left, length)), member)
                w.builder.store(w.builder.udiv(left, length), rest)
            members.insert(0, w.builder.load(member))
        if isinstance(source, Row):
            return make_row(w, kind.dtype, w.builder.extract_value(value, 0), members)
        return w.tuple(kind.dtype, members)

    return Items(kind.dtype, "iterator", None, count, at)


@defines(itertools.combinations)
def _(iterable: Any, r: Any) -> Operation | None:
    if not ((pool := _pool(iterable)) and is_index(r)):
        return None
    items, source = known(pool.result), types.Tuple([pool.result, types.int64])

    def generate(w: Writer, value: Any, size: Any) -> Any:
        return w.tuple(source, [pool.generate(w, value), w.cast(size, r, types.int64)])

    return Operation(Lazy("combinations", source, Row(items.dtype, items.needed)), generate, pool.hidden, FIRST)


def _combination_items(kind: Lazy) -> Items:
    pool = known(kind.source[0])

    def count(w: Writer, value: Any) -> Any:
        items, size = w.members(value, kind.source)
        return w.context.compile_internal(w.builder, _count_combinations, _TWO_INTS, [pool.length(w, items), size])

    def at(w: Writer, value: Any, i: Any) -> Any:
        items, size = w.members(value, kind.source)
        n, members, chosen = pool.length(w, items), [], WORD(-1)
        for slot in range(kind.dtype.room):
            left = w.builder.sub(size, WORD(slot))
            found = w.context.compile_internal(w.builder, _next_chosen, _NEXT_CHOSEN, [n, left, chosen, i])
            chosen, i = cgutils.unpack_tuple(w.builder, found, 2)
            members.append(item_or_zero(w, kind.source[0], items, chosen, pool.dtype, w.compare(left, ">", 0)))
        return make_row(w, kind.dtype, size, members)

    return Items(kind.dtype, "iterator", None, count, at)


_TWO_INTS = types.int64(types.int64, types.int64)
_NEXT_CHOSEN = types.UniTuple(types.int64, 2)(*[types.int64] * 4)


def _count_combinations(n: int, size: int) -> Any:
    return binomial(n, size)


def _next_chosen(n: int, left: int, last: int, rank: int) -> tuple[int, int]:
    """The position after `last` in the combination of this rank, and the rank among those that share it."""
    chosen = last + 1
    while left > 0:
        sharing = binomial(n - chosen - 1, left - 1)
        if rank < sharing:
            break
        rank -= sharing
        chosen += 1
    return chosen, rank


@defines(reversed)
def _(kind: Any) -> Operation | None:
    items = items_of(kind)
    if items is None or isinstance(kind, types.List | Lazy) or items.flavour == "set":
        return None
    return Operation(Lazy("reversed", kind, items.dtype), lambda _, value: value, items.hidden)


def _reversed_items(kind: Lazy) -> Items:
    items = known(kind.source)

    def at(w: Writer, value: Any, i: Any) -> Any:
        return items.at(w, value, w.builder.sub(w.builder.sub(items.length(w, value), WORD(1)), i))

    return Items(items.dtype, "iterator", items.room, items.length, at)


LAZY_ITEMS.update({"product": _product_items, "combinations": _combination_items, "reversed": _reversed_items})
