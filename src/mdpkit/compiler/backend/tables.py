"""Equality of labels, and all that rests on it: dicts, sets, `in`, `index` and `count`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types
from numba.core.imputils import lower_builtin

from mdpkit.compiler.backend import traits
from mdpkit.compiler.backend.kinds import TEXT, Collection, IntMember, Symbol, common, dataclass_of, load_part, type_of
from mdpkit.compiler.backend.operations import ATTRIBUTE, FALSE, TRUE, Operation, Writer, defines
from mdpkit.compiler.backend.sequences import WORD, items_of, known, widened
from mdpkit.compiler.capture import MIX
from mdpkit.compiler.shapes import Shape, word_of

Test = Callable[[Writer, Any, Any], Any]

_NUMBERS = types.Integer | types.Boolean
_NOTHING = slice(0)


def _family(kind: Any) -> Any:
    """Values of different families are never equal. None for one that is not compared here."""
    if isinstance(kind, _NUMBERS) or kind == types.float64:
        return "number"
    if isinstance(kind, Symbol):
        return kind if kind.shape.kind == "text" or kind.shape.detail[2] in ("object", "str") else None
    if dataclass_of(kind):
        return dataclass_of(kind)
    if isinstance(kind, types.BaseTuple) and not hasattr(kind, "instance_class"):
        return "tuple"
    items = items_of(kind)
    if items is None and isinstance(kind, types.BaseTuple):
        return "tuple" if hasattr(kind.instance_class, "mdpkit_detail") else None
    return "none" if kind == types.none else items.flavour if items and items.flavour in ("tuple", "list") else None


def equality(left: Any, right: Any) -> Test | None:
    left, right = types.unliteral(left), types.unliteral(right)
    family, other = _family(left), _family(right)
    if family is None or other is None:
        return None
    if family != other:
        spelt = [
            isinstance(x, Symbol) and (x.shape.kind == "text" or x.shape.detail[2] == "str") for x in (left, right)
        ]
        by_items = {family, other} & {"tuple", "list"} and "number" in (family, other)  # as NumPy's numbers compare
        unclear = dataclass_of(left) or dataclass_of(right)
        return None if all(spelt) or by_items or unclear else lambda *_: FALSE
    if family == "number":
        both = types.float64 if types.float64 in (left, right) else types.int64

        def numbers(w: Writer, a: Any, b: Any) -> Any:
            compare = w.builder.fcmp_ordered if both == types.float64 else w.builder.icmp_signed
            return compare("==", w.cast(a, left, both), w.cast(b, right, both))

        return numbers
    if family in ("tuple", "list") or dataclass_of(left):
        return _equal_items(left, right)
    return (lambda *_: TRUE) if family == "none" else lambda w, a, b: w.compare(a, "==", b)


def _equal_items(left: Any, right: Any) -> Test | None:
    if isinstance(left, types.BaseTuple) and isinstance(right, types.BaseTuple):
        if len(left) != len(right):
            return lambda *_: FALSE
        tests = list(filter(None, map(equality, left, right)))

        def members(w: Writer, a: Any, b: Any) -> Any:
            pairs = zip(tests, w.members(a, left), w.members(b, right), strict=True)
            return functools.reduce(w.builder.and_, (_as_item(w, *pair) for pair in pairs), TRUE)

        return members if len(tests) == len(left) else None
    first, second = items_of(left), items_of(right)
    if not (first and second):
        return None
    if 0 in (first.room, second.room):
        return lambda w, a, b: w.compare(first.length(w, a), "==", second.length(w, b))
    if not (test := equality(first.dtype, second.dtype)):
        return None

    def items(w: Writer, a: Any, b: Any) -> Any:
        count = first.length(w, a)
        same = w.variable(alike := w.compare(count, "==", second.length(w, b)))
        with w.counting(w.builder.select(alike, count, WORD(0))) as i:
            equal = _as_item(w, test, first.at(w, a, i), second.at(w, b, i))
            w.builder.store(w.builder.and_(w.builder.load(same), equal), same)
        return w.builder.load(same)

    return items


def _as_item(w: Writer, test: Test, a: Any, b: Any) -> Any:
    """Within a container, Python takes a NaN to equal itself if it is the same object."""
    if str(a.type) == str(b.type) == "double":
        w.require(w.builder.fcmp_ordered("==", a, a), "NaN is compared within a container")
    return test(w, a, b)


def _comparison(negated: bool, left: Any, right: Any) -> Operation | None:
    if _family(left) == _family(right) == "number" or not (test := equality(left, right)):
        return None
    sources = slice(None) if "number" in (_family(left), _family(right)) else _NOTHING
    return Operation(
        types.boolean, lambda w, a, b: w.builder.xor(test(w, a, b), TRUE if negated else FALSE), sources=sources
    )


defines(operator.eq)(functools.partial(_comparison, False))
defines(operator.ne)(functools.partial(_comparison, True))


def _identity(negated: bool, left: Any, right: Any) -> Operation | None:
    if not (isinstance(left, Symbol | IntMember) and left == right and left.shape.kind == "enum"):
        return None
    return Operation(types.boolean, lambda w, a, b: w.compare(a, "!=" if negated else "==", b), sources=_NOTHING)


defines(operator.is_)(functools.partial(_identity, False))
defines(operator.is_not)(functools.partial(_identity, True))


@lower_builtin(operator.eq, Symbol, Symbol)
def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """For Numba's own lists."""
    return builder.icmp_signed("==", *values) if signature.args[0] == signature.args[1] else FALSE


def _hash(w: Writer, kind: Any, value: Any, before: Any) -> Any:
    """As `capture` has it."""
    if isinstance(kind, types.BaseTuple):
        for member, own in zip(w.members(value, kind), kind, strict=True):
            before = _hash(w, types.unliteral(own), member, before)
        return before
    if items := items_of(kind):
        total = w.variable(before)
        with w.counting(items.length(w, value)) as i:
            w.builder.store(_hash(w, items.dtype, items.at(w, value, i), w.builder.load(total)), total)
        return w.builder.load(total)
    word = WORD(0) if kind == types.none else value
    if _family(kind) == "number":
        number = w.context.cast(w.builder, value, kind, types.float64)
        word = w.builder.bitcast(w.builder.fadd(number, number.type(0.0)), WORD)

    def folded(x: Any) -> Any:
        return w.builder.xor(x, w.builder.lshr(x, WORD(32)))

    return folded(w.builder.mul(w.builder.xor(before, folded(word)), WORD(MIX - 2**64)))


def _search(kind: Any, wanted: Any) -> Test | None:
    """Gives the position of the first item that equals a value, or -1."""
    items = items_of(kind)
    if items is not None and items.room == 0:
        return lambda *_: WORD(-1)
    if not (items and items.flavour not in ("iterator", "array") and (test := equality(items.dtype, wanted))):
        return None
    hashed = items.flavour in ("dict", "set", "keys")
    if hashed and _family(wanted) == "list":
        return None

    def generate(w: Writer, value: Any, item: Any) -> Any:
        builder, count = w.builder, items.length(w, value)
        if hashed:
            width = WORD(sum(part.width for part in kind.shape.parts[:2]))
            table = builder.gep(builder.extract_value(value, 0), [builder.mul(count, width)])
        step, found = w.variable(_hash(w, wanted, item, WORD(0)) if hashed else WORD(0)), w.variable(WORD(-1))
        look, compare, done = (builder.append_basic_block(name) for name in ("look", "compare", "done"))
        builder.branch(look)
        builder.position_at_end(look)
        i = builder.load(step)
        builder.store(builder.add(i, WORD(1)), step)
        if hashed:
            i = builder.load(builder.gep(table, [builder.add(builder.and_(i, builder.load(table)), WORD(1))]))
        inside = builder.icmp_unsigned("<", i, count)
        builder.store(builder.select(inside, i, WORD(-1)), found)
        builder.cbranch(inside, compare, done)
        builder.position_at_end(compare)
        builder.cbranch(_as_item(w, test, items.at(w, value, i), item), done, look)
        builder.position_at_end(done)
        return builder.load(found)

    return generate


@defines(operator.contains)
def _(kind: Any, item: Any) -> Operation | None:
    if isinstance(kind, types.RangeType) or not (search := _search(kind, item)):
        return None
    return Operation(types.boolean, lambda w, *values: w.compare(search(w, *values), ">=", 0), sources=_NOTHING)


def _required(w: Writer, position: Any) -> Any:
    w.require(w.compare(position, ">=", 0), "a key or an item is missing")
    return position


@defines(".index()")
def _(kind: Any, item: Any) -> Operation | None:
    if not ((search := _search(kind, item)) and known(kind).flavour in ("tuple", "list")):
        return None
    return Operation(types.int64, lambda w, *values: _required(w, search(w, *values)), sources=_NOTHING)


@defines(".count()")
def _(kind: Any, item: Any) -> Operation | None:
    items = items_of(kind)
    if not (items and items.flavour in ("tuple", "list") and (test := equality(items.dtype, item))):
        return None

    def generate(w: Writer, value: Any, wanted: Any) -> Any:
        total = w.variable(WORD(0))
        with w.counting(items.length(w, value)) as i:
            equal = w.builder.zext(_as_item(w, test, items.at(w, value, i), wanted), WORD)
            w.builder.store(w.builder.add(w.builder.load(total), equal), total)
        return w.builder.load(total)

    return Operation(types.int64, generate, sources=_NOTHING)


def _view(name: str, table: Any) -> Operation | None:
    if getattr(table, "flavour", None) != "dict":
        return None
    return Operation(Collection(table.shape, name), lambda _, value: value)


for _name in ("keys", "values", "items"):
    defines(f".{_name}()")(functools.partial(_view, _name))


@defines(operator.getitem)
def look_up(table: Any, key: Any) -> Operation | None:
    if getattr(table, "flavour", None) != "dict" or not (search := _search(table, key)):
        return None
    values = known(Collection(table.shape, "values"))

    def generate(w: Writer, value: Any, wanted: Any) -> Any:
        return values.at(w, value, _required(w, search(w, value, wanted)))

    return Operation(values.dtype, generate, traits.of_shape(table.shape.parts[1]), _NOTHING)


@defines(".get()")
def _(table: Any, key: Any, default: Any = types.none) -> Operation | None:
    if getattr(table, "flavour", None) != "dict" or not (search := _search(table, key)):
        return None
    values = known(Collection(table.shape, "values"))
    result = types.Optional(values.dtype) if default == types.none else common([values.dtype, default])
    if result is None:
        return None

    def generate(w: Writer, value: Any, wanted: Any, otherwise: Any = None) -> Any:
        none = default == types.none
        found = w.variable(
            w.context.make_optional_none(w.builder, values.dtype) if none else w.cast(otherwise, default, result)
        )
        position = search(w, value, wanted)
        with w.builder.if_then(w.compare(position, ">=", 0)):
            w.builder.store(w.cast(values.at(w, value, position), values.dtype, result), found)
        return w.builder.load(found)

    hidden = traits.of_shape(table.shape.parts[1]) | widened([values.dtype, default], result)
    return Operation(result, generate, hidden, slice(2, None))


@defines(ATTRIBUTE)
def _(table: Any, name: str) -> Operation | None:
    """Colour.RED, or p["fee"], which `localise` writes as the attribute "[fee]"."""
    if not isinstance(table, Collection) or table.flavour not in ("enum", "dict"):
        return None
    is_key = name.startswith("[")
    if is_key:
        name = name[1:-1]
    if name in table.shape.names and (is_key or table.flavour == "enum"):
        fields, i = Shape("tuple", table.shape.parts[2:]), table.shape.names.index(name)

        def field(w: Writer, value: Any) -> Any:
            first = cgutils.gep(w.builder, w.builder.extract_value(value, 0), -fields.width)
            return load_part(w.context, w.builder, fields, first, i)

        return Operation(type_of(fields.parts[i]), field, traits.of_shape(fields.parts[i]), _NOTHING)
    if not (is_key and (entry := look_up(table, Symbol(TEXT)))):
        return None
    return entry._replace(generate=lambda w, value: entry.generate(w, value, WORD(word_of(name))))
