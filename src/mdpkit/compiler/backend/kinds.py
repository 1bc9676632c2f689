"""The Numba types that mdpkit adds, and the type of each `Shape`. None of them takes memory from the heap."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import from_dtype
from numba.core import cgutils, types
from numba.core.imputils import lower_constant
from numba.core.registry import cpu_target
from numba.core.typeconv import Conversion
from numba.extending import models, register_model, typeof_impl

from mdpkit.compiler.shapes import Shape, digest_of, word_of

TYPING = cpu_target.typing_context
ADDRESS = types.CPointer(types.int64)
TEXT = Shape("text")

_named_tuple: Callable[..., Any] = collections.namedtuple


class FixedList:
    """Marks a tuple that stands for a list of unlike items."""


class Symbol(types.Type):  # type: ignore[misc]
    """A string, or a member of an enum."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        super().__init__("str" if shape.kind == "text" else f"{shape.detail[1]}_{shape.digest[:12]}")


class IntMember(types.Integer):  # type: ignore[misc]
    """A member of an enum of ints."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        super().__init__("int64")

    @property
    def key(self) -> Shape:
        return self.shape

    def can_convert_to(self, context: Any, other: Any) -> Any:
        conversion = None if isinstance(other, IntMember) else context.can_convert(types.int64, other)
        return conversion and max(conversion, Conversion.promote)


class Unusable(types.Dummy):  # type: ignore[misc]
    def __init__(self, why: str) -> None:
        self.why = why
        super().__init__(f"unusable({why})")


class Invocable(types.Callable):  # type: ignore[misc]
    """Its calls are operations. `operations` says how they are typed."""

    resolve: Callable[..., Any]

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        return self.resolve(args, kws)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return Invocable


class Record(Invocable):
    """An object with attributes, or all that a function reads."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        super().__init__(f"object_{shape.digest}")


class Function(Invocable):
    """A user's function, held as the address of what it reads; or a method, held as that of its `owner`."""

    def __init__(self, shape: Shape, owner: Shape | None = None, name: str = "") -> None:
        self.shape, self.owner, self.attribute = shape, owner, name
        super().__init__(f"function_{digest_of((shape.digest, owner and owner.digest, name))}")


class Method(Invocable):
    """Such as `table.get`."""

    def __init__(self, this: Any, name: str) -> None:
        self.this, self.attribute = this, name
        super().__init__(f"{this}.{name}")

    @property
    def key(self) -> tuple[Any, str]:
        return self.this, self.attribute


class Sequence(types.IterableType):  # type: ignore[misc]
    """Its items have the type `dtype`, and `sequences.items_of` says how to reach them."""

    dtype: Any

    @property
    def iterator_type(self) -> "Cursor":
        return Cursor(self)


class Cursor(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self, source: Sequence) -> None:
        self.source = source
        super().__init__(f"iter({source})", source.dtype)

    @property
    def key(self) -> Sequence:
        return self.source


class Collection(Sequence):
    """A dict, a set, an enum or a list from outside the function; or a dict's "keys", "values" or "items"."""

    def __init__(self, shape: Shape, view: str = "") -> None:
        self.shape, self.view = shape, view
        self.flavour = view or shape.detail
        self.item = {"values": shape.parts[1], "items": Shape("tuple", shape.parts[:2])}.get(view, shape.parts[0])
        self.dtype = type_of(self.item)
        super().__init__(f"{self.flavour}_{shape.digest}")


class Row(Sequence):
    """A tuple or a list of up to `room` items, held by value. A list is "changed" by making another."""

    def __init__(self, dtype: Any, room: int, flavour: str = "tuple") -> None:
        self.dtype, self.room, self.flavour = dtype, room, flavour
        super().__init__(f"{flavour}(up to {room} of {dtype})")

    @property
    def key(self) -> tuple[Any, int, str]:
        return self.dtype, self.room, self.flavour

    @property
    def word_types(self) -> list[Any]:
        """For `primitives`, where it is a label."""
        return [types.int64, types.UniTuple(self.dtype, self.room)]

    def unify(self, context: Any, other: Any) -> "Row | None":
        if isinstance(other, Row) and other.flavour == self.flavour:
            members, room = [other.dtype] if other.room else [], other.room
        elif isinstance(other, types.BaseAnonymousTuple) and self.flavour == "tuple":
            members, room = list(other), len(other)
        else:
            return None
        dtype = common([*members, self.dtype] if self.room else members)
        return None if dtype is None else Row(dtype, max(room, self.room), self.flavour)


class Lazy(Sequence):
    """An iterator, such as `itertools.product`, that works out each item from its position and from `source`."""

    def __init__(self, flavour: str, source: Any, dtype: Any) -> None:
        self.flavour, self.source, self.dtype = flavour, source, dtype
        super().__init__(f"{flavour}({source})")

    @property
    def key(self) -> tuple[Any, ...]:
        return self.flavour, self.source, self.dtype


@dataclasses.dataclass(frozen=True)
class Word:
    """A string in a function's code."""

    text: str


def common(kinds: Any) -> Any:
    """The type that holds them all, or None."""
    kinds = list(dict.fromkeys(map(types.unliteral, kinds)))
    found = TYPING.unify_types(*kinds) if kinds else types.int64
    return None if isinstance(found, types.Optional) else found


def was_list(kind: Any) -> bool:
    """A list of numbers from outside the function is held as an array of this type, so that NumPy's functions work.

    No other array is marked as unaligned.
    """
    return isinstance(kind, types.Array) and kind.layout == "A" and not (kind.mutable or kind.aligned)


@functools.cache
def named_class(detail: Any, fields: tuple[str, ...], traits: frozenset[Any] | None = None) -> Any:
    """Stands for all classes of named tuples that are alike. Those of params know the `traits` of their values."""
    if detail == "list":
        return type("FixedList", (_named_tuple("Items", fields), FixedList), {})
    name, defaults, _ = detail
    unique = f"{name}_{digest_of((detail, fields, traits and sorted(traits)))[:12]}"
    kind = _named_tuple(unique, fields, rename=True, defaults=[value for _, value in defaults])
    kind.mdpkit_detail, kind.mdpkit_traits = detail, traits
    return kind


def dataclass_of(kind: Any) -> Any:
    """What tells a dataclass from others, if the type stands for one."""
    detail = getattr(getattr(kind, "instance_class", None), "mdpkit_detail", None)
    return detail if detail and not detail[2] else None


def tuple_of(members: Any, kind: Any = None) -> Any:
    return types.BaseTuple.from_types(list(members), kind)


@functools.cache
def type_of(shape: Shape) -> Any:
    match shape.kind:
        case "int" | "float" | "bool" | "none":
            return {"int": types.int64, "float": types.float64, "bool": types.boolean, "none": types.none}[shape.kind]
        case "text" | "enum":
            return IntMember(shape) if shape.kind == "enum" and shape.detail[2] == "int" else Symbol(shape)
        case "range":
            return types.range_state64_type
        case "array":
            return types.Array(from_dtype(np.dtype(shape.detail[0])), shape.detail[1], "C", readonly=True)
        case "tuple":
            names = shape.names or tuple(f"item{i}" for i in range(len(shape.parts)))
            return tuple_of(map(type_of, shape.parts), shape.detail and named_class(shape.detail, names))
        case "row":
            return Row(type_of(shape.parts[0]), shape.detail)
        case "record":
            return Record(shape)
        case "function" | "giver":
            return Function(shape)
        case "collection":
            item = shape.parts[0]
            numbers = item.kind in ("int", "float", "bool") and set(item.detail) <= {"int64", "numpy"}
            is_array = numbers and shape.detail == "list"
            return types.Array(type_of(item), 1, "A", readonly=True, aligned=False) if is_array else Collection(shape)
        case "constant":
            try:
                return TYPING.resolve_value_type(constant_of(shape))
            except ValueError:
                return Unusable(f"compiled code has no {shape.detail[-1]}")
    return Unusable(str(shape.detail))


def constant_of(shape: Shape) -> Any:
    return named_class(shape.detail, shape.names) if shape.names else shape.thing


def load(context: Any, builder: Any, shape: Shape, address: Any) -> Any:
    """The value whose words begin at an address."""
    kind = type_of(shape)

    def word(i: int, target: Any = types.int64) -> Any:
        value = builder.load(cgutils.gep(builder, address, i))
        # The words never change, so LLVM may move the load out of loops.
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        convert = builder.inttoptr if isinstance(target, types.CPointer) else builder.bitcast
        return convert(value, context.get_value_type(target))

    if shape.kind == "tuple":
        return context.make_tuple(
            builder, kind, [load_part(context, builder, shape, address, i) for i in range(len(kind))]
        )
    if not shape.width:
        return context.get_constant_null(kind)
    if isinstance(kind, types.Array):
        array, size = context.make_array(kind)(context, builder), np.dtype(str(kind.dtype)).itemsize
        lengths = [word(1 + axis) for axis in range(kind.ndim)]
        strides: list[Any] = []
        stride = cgutils.intp_t(8 if was_list(kind) else size)
        for length in reversed(lengths):
            strides.insert(0, stride)
            stride = builder.mul(stride, length)
        data = word(0, types.CPointer(kind.dtype))
        context.populate_array(array, data=data, shape=lengths, strides=strides, itemsize=size, meminfo=None)
        return array._getvalue()
    if shape.kind in ("range", "collection"):
        members = [word(0), word(1), word(2)] if shape.kind == "range" else [word(0, ADDRESS), word(1)]
        return cgutils.make_anonymous_struct(builder, members, context.get_value_type(kind))
    if shape.kind == "bool":
        return cgutils.is_not_null(builder, word(0))
    return word(0, ADDRESS if isinstance(kind, Record | Function) else kind)


def load_part(context: Any, builder: Any, shape: Shape, address: Any, i: int) -> Any:
    offset = sum(part.width for part in shape.parts[:i])
    return load(context, builder, shape.parts[i], cgutils.gep(builder, address, offset))


def _model(kind: type, like: Callable[[Any], Any]) -> None:
    """Values of this type are held as those of another are."""
    register_model(kind)(lambda manager, own: _Alias(manager, own, like(own)))


class _Alias(models.ProxyModel):  # type: ignore[misc]
    def __init__(self, manager: Any, own: Any, like: Any) -> None:
        super().__init__(manager, own)
        self._proxied_model = manager.lookup(like)

    def traverse(self, builder: Any) -> Any:
        return [(self._proxied_model.fe_type, lambda value: value)]

    def inner_models(self) -> list[Any]:
        return [self._proxied_model]


def _struct(kind: type, members: Callable[[Any], dict[str, Any]]) -> None:
    register_model(kind)(lambda manager, own: models.StructModel(manager, own, list(members(own).items())))


register_model(IntMember)(models.IntegerModel)
register_model(Unusable)(models.OpaqueModel)
_model(Symbol, lambda _: types.int64)
_model(Record, lambda _: ADDRESS)
_model(Function, lambda _: ADDRESS)
_model(Method, lambda own: own.this)
_model(Lazy, lambda own: own.source)
_struct(Collection, lambda _: {"entries": ADDRESS, "count": types.int64})
_struct(Row, lambda own: {"count": types.int64, "items": types.UniTuple(own.dtype, own.room)})
_struct(Cursor, lambda own: {"source": own.source, "count": types.int64, "at": types.EphemeralPointer(types.int64)})
typeof_impl.register(Word)(lambda *_: Symbol(TEXT))
lower_constant(Symbol)(lambda context, _builder, _kind, word: context.get_constant(types.int64, word_of(word.text)))
