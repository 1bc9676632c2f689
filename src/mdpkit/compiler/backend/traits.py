"""What a value of compiled code may be when the same code runs as Python.

One Numba type stands for several of Python's. A float64 may be a float, or an int that met a float in `max` or in an
`if`. An int64 may be an int, a bool, or a NumPy uint8 that wraps at 256. A value's traits name all that it may be. They
are written as words, since refusals quote them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from mdpkit.compiler.backend import kinds
from mdpkit.compiler.backend.kinds import FixedList, was_list
from mdpkit.compiler.shapes import Shape

Traits = frozenset[str | int]
"""An int among them says that the value comes from the function's argument at that position."""

# Traits that the type shows.
BOOL, INT, FLOAT = "a bool", "an int", "a float"
TUPLE, LIST, ARRAY, SET = "a tuple", "a list", "an array", "a set"
FIXED_LIST = "a list from outside the function"
RANGE, SLICE, ITERATOR, TEXT, NONE = "a range", "a slice", "an iterator", "text", "None"
FLOAT_TYPE, WHOLE_TYPE, NARROW_TYPE = "a float dtype", "an int or bool dtype", "a narrow dtype"
FUNCTION, MODULE, ERROR = "a function", "a module", "an exception"
ROW, TABLE = "a tuple or a list of varying length", "a dict, a set or a list from outside the function"
SYMBOL, OBJECT = "a string or an enum", "an object"

# Traits that the type hides, and that a value passes on to those made from it.
NUMPY = "a NumPy number"
MIXED = "a number that may be an int or a float"
MAYBE_BOOL = "a number that may be a bool"
NARROW = {f"{sign}int{bits}": np.iinfo(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32)}
HIDDEN = frozenset({NUMPY, MIXED, MAYBE_BOOL, *NARROW})

_BY_CLASS = {
    types.Boolean: BOOL,
    types.BaseTuple: TUPLE,
    types.List: LIST,
    types.Array: ARRAY,
    types.Set: SET,
    types.RangeType: RANGE,
    types.SliceType: SLICE,
    types.IteratorType | types.Pair | kinds.Lazy: ITERATOR,
    kinds.Row: ROW,
    kinds.Collection: TABLE,
    kinds.Symbol: SYMBOL,
    kinds.Record: OBJECT,
    types.UnicodeType: TEXT,
    types.NoneType: NONE,
    types.Module: MODULE,
    types.ExceptionClass | types.ExceptionInstance: ERROR,
    types.Callable: FUNCTION,
}
KNOWN = HIDDEN | {*_BY_CLASS.values(), INT, FLOAT, FIXED_LIST, FLOAT_TYPE, WHOLE_TYPE, NARROW_TYPE}
_DTYPES = {"float": FLOAT_TYPE, "float64": FLOAT_TYPE, "int": WHOLE_TYPE, "int64": WHOLE_TYPE, "bool": WHOLE_TYPE}


class Value(NamedTuple):
    """A variable of a function under compilation."""

    variable: Any
    kind: Any
    """Its Numba type."""
    outer: str
    """Its own trait, apart from those of what it holds."""
    traits: Traits
    inherited: Traits
    """The hidden traits that it passes on."""
    definition: Any
    """The expression that it is assigned, if there is only one."""

    @property
    def surely_float(self) -> bool:
        return FLOAT_TYPE in self.traits or (FLOAT in self.traits and MIXED not in self.traits)

    @property
    def maybe_bool(self) -> bool:
        return BOOL in self.traits or MAYBE_BOOL in self.traits


class Summary(NamedTuple):
    """What the callers of a compiled function must know of it."""

    returned: set[str | int]
    """The hidden traits of its result."""
    python_only: set[int]
    """The arguments in which it is right only for Python's numbers, and not for NumPy's."""


class Step(NamedTuple):
    """One operation of a function under compilation."""

    key: Any
    """Its entry in the tables of `allowed`."""
    operands: list[Value]
    result: Any
    """The Numba type of its result."""
    callee: Summary | None = None
    operation: Any = None
    """If it is one of mdpkit's own `operations`."""
    positional: int = 0
    """How many operands go straight to the callee's first arguments."""

    @property
    def traits(self) -> Traits:
        return frozenset().union(*(operand.traits for operand in self.operands))

    @property
    def inherited(self) -> Traits:
        return frozenset().union(*(operand.inherited for operand in self.operands))

    @property
    def surely_float(self) -> bool:
        """Whether Python, too, does this arithmetic in floats."""
        return any(operand.surely_float for operand in self.operands)

    def passed_as(self, argument: int) -> Traits:
        """The hidden traits of what the callee may get for one of its arguments."""
        sources = [self.operands[argument]] if argument < self.positional else self.operands[self.positional :]
        return frozenset().union(*(source.inherited for source in sources))


def bare(kind: Any) -> Any:
    """Compiled code raises where it uses a None as a number, so an optional value counts as the value."""
    kind = types.unliteral(kind.type if isinstance(kind, types.Optional) else kind)
    return types.int64 if isinstance(kind, kinds.IntMember) else kind


def outer_trait(kind: Any) -> str:
    kind = bare(kind)
    if kind == types.float64:
        return FLOAT
    if kind == types.int64 or str(kind) in NARROW:
        return INT
    if was_list(kind) or issubclass(getattr(kind, "instance_class", object), FixedList):
        return FIXED_LIST
    if isinstance(kind, types.DTypeSpec):
        return NARROW_TYPE if str(kind.dtype) in NARROW else _DTYPES.get(str(kind.dtype), str(kind.dtype))
    if isinstance(kind, types.Function) and kind.typing_key in (float, int, bool):
        return _DTYPES[kind.typing_key.__name__]
    unknown = "a dict" if isinstance(kind, types.DictType | types.LiteralStrKeyDict) else str(kind)
    return next((trait for group, trait in _BY_CLASS.items() if isinstance(kind, group)), unknown)


def parts(kind: Any) -> Iterator[Any]:
    """The type and all those within it."""
    kind = bare(kind)
    yield kind
    members = []
    if isinstance(kind, types.BaseTuple):
        members = list(dict.fromkeys(kind))
    elif isinstance(kind, types.Array | types.List | types.Set | kinds.Sequence):
        members = [kind.dtype]
    elif isinstance(kind, types.IteratorType):
        members = [kind.yield_type]
    elif isinstance(kind, types.Pair):
        members = [kind.first_type]
    elif isinstance(kind, types.BoundFunction | kinds.Method):
        members = [kind.this]
    for member in members:
        yield from parts(member)


def shown(kind: Any) -> Traits:
    """The traits that follow from a type."""
    traits = set[str | int]()
    for part in parts(kind):
        traits.add(outer_trait(part))
        if isinstance(part, types.Array):
            traits |= {NUMPY, *narrow_in(part)}
        # A list may be filled anywhere, so the worst is assumed of it.
        if isinstance(part, types.List) or was_list(part):
            traits |= possible({NUMPY, MIXED}, part)
        if isinstance(part, kinds.Collection):
            traits |= of_shape(part.item)
    return frozenset(traits)


def narrow_in(kind: Any) -> set[str]:
    return {str(part) for part in parts(kind)} & NARROW.keys()


def possible(hidden: Traits | set[str | int], kind: Any) -> Traits:
    """Those of the hidden traits that a value of this type can have."""
    held = set(map(outer_trait, parts(kind)))
    if FLOAT in held:
        return frozenset(hidden)
    return frozenset(hidden) - ({MIXED} if INT in held else HIDDEN - {NUMPY})


def concealed(hidden: Traits | set[str | int], kind: Any) -> Traits:
    """The hidden traits that a function would not assume of an argument of this type."""
    unexpected = {MAYBE_BOOL, *NARROW} - narrow_in(kind) - of_argument(kind) - shown(kind)
    if any(isinstance(part, types.Array) for part in parts(kind)):
        unexpected |= {MIXED} - shown(kind)
    return possible(hidden, kind) & unexpected


def of_argument(kind: Any) -> Traits:
    """The hidden traits that a function assumes of an argument. Those of params are known."""
    kind = bare(kind)
    if (known := getattr(getattr(kind, "instance_class", None), "mdpkit_traits", None)) is not None:
        return frozenset(known)
    if isinstance(kind, types.BaseTuple | kinds.Row):
        return frozenset().union(*map(of_argument, [kind.dtype] if isinstance(kind, kinds.Row) else kind))
    return frozenset({MIXED} if kind == types.float64 else narrow_in(kind) if outer_trait(kind) == INT else ())


def of_shape(shape: Shape) -> Traits:
    """The hidden traits of data, apart from those that its type shows."""
    if shape.kind in ("int", "float", "bool"):
        names = set(shape.detail or ())
        ints_among_floats = {MIXED} if shape.kind == "float" and names - {"numpy"} else set()
        return HIDDEN & {*ints_among_floats, *({"numpy": NUMPY, "bool": MAYBE_BOOL}.get(x, x) for x in names)}
    return frozenset().union(*map(of_shape, shape.parts)) if shape.kind == "tuple" else frozenset()


def of_constant(constant: Any) -> Traits:
    """The hidden traits of a Python object."""
    if isinstance(constant, tuple | list):
        return frozenset().union(*map(of_constant, constant))
    return HIDDEN & {NUMPY, constant.dtype.name} if isinstance(constant, np.generic) else frozenset()


def casts(source: Any, target: Any) -> Iterator[tuple[str, str]]:
    """For each item of a value, with tuples flattened, its trait before and after the value is cast to `target`."""
    source, target = bare(source), bare(target)
    if isinstance(target, kinds.Row):
        for member in source if isinstance(source, types.BaseTuple) else [source.dtype] if source.room else []:
            yield from casts(member, target.dtype)
        return
    if not isinstance(source, types.BaseTuple):
        yield outer_trait(source), outer_trait(target)
        return
    alike = isinstance(target, types.BaseTuple) and len(target) == len(source)
    for i, member in enumerate(source):
        yield from casts(member, target[i] if alike else target)


def widened(source: Any, target: Any) -> Traits:
    """The traits that a cast hides."""
    hides = {(INT, FLOAT): {MIXED}, (BOOL, INT): {MAYBE_BOOL}, (BOOL, FLOAT): {MIXED, MAYBE_BOOL}}
    return frozenset(trait for cast in casts(source, target) for trait in hides.get(cast, ()))


def narrows(source: Any, target: Any) -> bool:
    """Whether a cast may lose a part of a number."""
    lossy = any(cast in ((FLOAT, INT), (FLOAT, BOOL), (INT, BOOL)) for cast in casts(source, target))
    return lossy or (bare(source) != bare(target) and bool(narrow_in(target)))
