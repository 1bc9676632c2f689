"""Attributes of objects, enums and named tuples; and labels brought into their model's shape."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from numba.core import types

from mdpkit.compiler.backend import kinds, traits
from mdpkit.compiler.backend.kinds import TYPING, IntMember, Record, Row, Symbol, Unusable, Word, tuple_of, type_of
from mdpkit.compiler.backend.operations import ATTRIBUTE, Operation, Writer, defines, refuse
from mdpkit.compiler.backend.sequences import WORD, item_or_zero, items_of, known, make_row, widened
from mdpkit.compiler.shapes import Shape, member_words

Conversion = Callable[[Writer, Any], Any]


def with_words(constant: Any) -> Any:
    if type(constant) is tuple:
        return tuple(map(with_words, constant))
    return Word(constant) if type(constant) is str else constant


@defines(ATTRIBUTE)
def _(owner: Any, name: str) -> Operation | None:
    if not isinstance(owner, Record):
        return None
    if name not in owner.shape.names:
        refuse(f"an object has no attribute {name}")
    i = owner.shape.names.index(name)
    part = owner.shape.parts[i]
    if part.kind == "method":
        return Operation(kinds.Function(part.parts[0], owner.shape, name), lambda _, address: address)
    if isinstance(kind := type_of(part), Unusable):
        refuse(f"it uses {name}, and {kind.why}")
    return Operation(
        kind, lambda w, address: kinds.load_part(w.context, w.builder, owner.shape, address, i), traits.of_shape(part)
    )


@defines(ATTRIBUTE)
def _(member: Any, name: str) -> Operation | None:
    if not (isinstance(member, Symbol | IntMember) and member.shape.kind == "enum" and name in ("value", "name")):
        return None
    values = with_words(member.shape.detail[3] if name == "value" else member.shape.names)
    own = list(map(TYPING.resolve_value_type, values))
    if (result := kinds.common(own)) in (None, types.none):
        return None

    def generate(w: Writer, word: Any) -> Any:
        chosen = w.context.get_constant_null(result)
        for code, kind, value in zip(member_words(member.shape), own, values, strict=True):
            constant = w.cast(w.context.get_constant_generic(w.builder, kind, value), kind, result)
            chosen = w.builder.select(w.compare(word, "==", code), constant, chosen)
        return chosen

    return Operation(result, generate, widened(own, result))


@defines("._replace()", dataclasses.replace)
def _(named: Any, /, **changes: Any) -> Operation | None:
    if not (hasattr(getattr(named, "instance_class", None), "mdpkit_detail") and set(changes) <= set(named.fields)):
        return None
    members = dict(zip(named.fields, named, strict=True))
    fitted = {}
    for name, new in changes.items():  # a row that takes a tuple's place keeps its length, so that the types agree
        fits = isinstance(new, Row) and new.flavour == "tuple" and isinstance(members[name], types.UniTuple)
        members[name] = types.UniTuple(new.dtype, len(members[name])) if fits else new
        fitted[name] = _to_tuple(new, members[name], lambda *_: lambda _, item: item) if fits else None
    result = tuple_of(members.values(), kinds.named_class(named.instance_class.mdpkit_detail, named.fields))

    def generate(w: Writer, old: Any, *values: Any) -> Any:
        new = {name: fit(w, x) if fit else x for (name, fit), x in zip(fitted.items(), values, strict=True)}
        return w.tuple(result, (dict(zip(named.fields, w.members(old, named), strict=True)) | new).values())

    return Operation(result, generate)


def conversion(source: Any, target: Any) -> Conversion | None:
    """From any label that a function gives, to the type of its model's labels."""
    source = types.unliteral(source)
    if isinstance(target, Symbol | IntMember):
        return (lambda _, value: value) if source == target else None
    if target == types.int64:
        is_whole = isinstance(source, types.Integer | types.Boolean) and source != types.uint64
        return (lambda w, value: w.cast(value, source, target)) if is_whole else None
    if target == types.float64:
        is_real = source == target or isinstance(source, types.Integer | types.Boolean)
        return (lambda w, value: _real(w, w.cast(value, source, target))) if is_real else None
    items = items_of(source)
    if kinds.dataclass_of(source) != kinds.dataclass_of(target):
        return None
    if not (items.flavour == "tuple" if items else isinstance(source, types.BaseTuple)):
        return None
    if isinstance(target, types.BaseTuple):
        return _to_tuple(source, target, conversion)
    if not (items and (convert := conversion(items.dtype if items.room != 0 else target.dtype, target.dtype))):
        return None

    def to_row(w: Writer, value: Any) -> Any:
        count, dtype = items.length(w, value), items.dtype if items.room != 0 else target.dtype
        members = [item_or_zero(w, source, value, WORD(i), dtype, w.compare(count, ">", i)) for i in range(target.room)]
        return make_row(w, target, count, [convert(w, member) for member in members])

    return to_row


def _real(w: Writer, number: Any) -> Any:
    """Labels that are equal must have the same bits."""
    w.require(w.builder.fcmp_ordered("==", number, number), "a state or an action holds NaN")
    return w.builder.fadd(number, number.type(0.0))


def _to_tuple(source: Any, target: Any, each: Callable[[Any, Any], Conversion | None]) -> Conversion | None:
    is_fixed = isinstance(source, types.BaseTuple)
    members = list(source) if is_fixed else [source.dtype] * len(target)
    conversions = list(filter(None, map(each, members, target)))
    if not len(members) == len(target) == len(conversions):
        return None

    def generate(w: Writer, value: Any) -> Any:
        if is_fixed:
            values = w.members(value, source)
        else:
            items = known(source)
            w.require(w.compare(items.length(w, value), "==", len(target)), "a tuple's length differs from the start's")
            values = [items.at(w, value, WORD(i)) for i in range(len(target))]
        return w.tuple(target, (convert(w, member) for convert, member in zip(conversions, values, strict=True)))

    return generate


def as_label(source: Any, target: Any) -> Conversion:
    found = conversion(source, target)
    return found or refuse(f"a state or an action has the type {source}, unlike the first one, {target}")


@functools.cache
def giving(shape: Shape) -> Any:
    """A function that `localise` puts around each yield. The shape is that of an action, or "outcome" of a state."""

    def given(item: Any) -> Any: ...

    label = type_of(shape.parts[0] if shape.kind == "outcome" else shape)

    @defines(given)
    def _(item: Any) -> Operation | None:
        if shape.kind != "outcome":
            return Operation(label, as_label(item, label))
        if not (isinstance(item, types.BaseTuple) and len(item) == 3):
            refuse("an outcome is not a tuple of three")
        if not all(isinstance(item[i], types.Integer | types.Boolean | types.Float) for i in (0, 2)):
            refuse("a probability or a payoff is not a number")
        result, convert = tuple_of([types.float64, label, types.float64]), as_label(item[1], label)

        def generate(w: Writer, value: Any) -> Any:
            members = w.members(value, item)
            chance, payoff = (w.context.cast(w.builder, members[i], item[i], types.float64) for i in (0, 2))
            return w.tuple(result, [chance, convert(w, members[1]), payoff])

        return Operation(result, generate)

    TYPING.refresh()  # so that a compilation under way knows the function
    return given
