"""Operations that Numba lacks, each written straight as machine code, which is far quicker than compiling Python.

A function marked with `defines` takes the types of the operands. It gives an `Operation`, or None to leave them to
Numba. `checked` writes the code, and `analysis` follows the traits.
"""

import collections
import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, NoReturn

from llvmlite.ir import Constant
from numba.core import cgutils, errors, ir, types
from numba.core.imputils import lower_builtin
from numba.core.typing import templates

from mdpkit.compiler.backend import kinds
from mdpkit.compiler.backend.traits import Summary, Traits
from mdpkit.compiler.capture import EXACT
from mdpkit.compiler.obstacles import REFUSAL, Unfaithful
from mdpkit.compiler.shapes import Shape

TRUE, FALSE = cgutils.true_bit, cgutils.false_bit
TOO_WIDE = "an integer goes beyond 64 bits"
INEXACT = "an integer beyond 2**53 meets a float, or is summed"


class Operation(NamedTuple):
    result: Any
    generate: Callable[..., Any]
    """Takes a `Writer` and the operands' machine values."""
    hidden: Traits = frozenset()
    """The traits of the result, besides those of its `sources`."""
    sources: slice = slice(None)
    """The operands whose numbers may end up in the result."""
    is_new: bool = False
    """Whether references to the result have been counted already."""
    computes: bool = False
    """Whether it does arithmetic, which NumPy's narrow ints would do in their own width."""
    as_numpy: Callable[..., Any] | None = None
    """Like `generate`, where NumPy's floats give another result than Python's."""
    callee: Summary | None = None
    bound: int = 0
    """The callee's arguments before those of the call."""


class Writer(NamedTuple):
    context: Any
    builder: Any
    place: Any = None

    def require(self, condition: Any, cause: str) -> None:
        file, line = (self.place.filename, self.place.line) if self.place else ("", 0)
        with cgutils.if_unlikely(self.builder, self.builder.not_(condition)):
            self.context.call_conv.return_user_exc(self.builder, Unfaithful, (cause, file, line))

    def require_exact(self, number: Any) -> None:
        """Of a float that may stand for an int."""
        size = self.builder.call(self.builder.module.declare_intrinsic("llvm.fabs", [number.type]), [number])
        self.require(self.builder.fcmp_unordered("<", size, number.type(EXACT)), INEXACT)

    def cast(self, value: Any, source: Any, target: Any) -> Any:
        """Without changing any number."""
        if source == target:
            return value
        if isinstance(source, types.BaseTuple) and isinstance(target, types.BaseTuple):
            return self.tuple(target, map(self.cast, self.members(value, source), source, target))
        value = self.context.cast(self.builder, value, source, target)
        if isinstance(source, types.Integer) and target == types.float64:
            self.require_exact(value)
        return value

    def tuple(self, kind: Any, members: Any) -> Any:
        return self.context.make_tuple(self.builder, kind, list(members))

    def members(self, value: Any, kind: Any) -> list[Any]:
        return list(cgutils.unpack_tuple(self.builder, value, len(kind)))

    def compare(self, left: Any, relation: str, right: Any) -> Any:
        """Two ints, of which the second may be Python's."""
        return self.builder.icmp_signed(relation, left, Constant(left.type, right) if type(right) is int else right)

    def load(self, shape: Shape, address: Any) -> Any:
        return kinds.load(self.context, self.builder, shape, address)

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    @contextlib.contextmanager
    def counting(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range(self.builder, count) as loop:
            yield loop.index


def refuse(cause: str, place: Any = None) -> NoReturn:
    raise errors.TypingError(f"{REFUSAL}{cause}", loc=place)


Definition = Callable[..., Operation | None]
_DEFINITIONS: dict[Any, list[Definition]] = collections.defaultdict(list)
ATTRIBUTE, CALL = "an attribute", "a call"
"""Keys of definitions that take (owner, name), and (callable, *arguments). A method's key is ".name()"."""


def defines(*keys: Any) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        for key in keys:
            if key not in _DEFINITIONS and (callable(key) or key == "getiter"):
                _tell_numba(key)
            _DEFINITIONS[key].append(definition)
        return definition

    return register


def find(key: Any, args: Any, keywords: Any = ()) -> Operation | None:
    args = [types.unliteral(kind) for kind in args]
    keywords = {name: types.unliteral(kind) for name, kind in dict(keywords).items()}
    for definition in _DEFINITIONS.get(key, ()):
        try:
            inspect.signature(definition).bind(*args, **keywords)
        except TypeError:
            continue
        if operation := definition(*args, **keywords):
            return operation
    return None


def _signature(operation: Operation | None, args: Any, keywords: Any, this: Any = None) -> Any:
    given = map(types.unliteral, (*args, *dict(keywords).values()))
    return operation and templates.signature(operation.result, *given, recvr=this)


def _tell_numba(own_key: Any) -> None:
    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = own_key

        def generic(self, args: Any, keywords: Any) -> Any:
            return _signature(find(own_key, args, keywords), args, keywords)

    class ListTemplate(Template):
        """Numba would take a list for an array. Naming the target puts this first, whichever was imported first."""

        metadata: ClassVar = {"target": "cpu"}

        def generic(self, args: Any, keywords: Any) -> Any:
            return super().generic(args, keywords) if any(map(kinds.was_list, args)) else None

    if callable(own_key):
        Template.key = staticmethod(own_key) if inspect.isfunction(own_key) else own_key
        templates.infer_global(own_key, types.Function((Template, ListTemplate)))
    else:
        templates.infer(Template)


def _call(callee: Any, args: Any, keywords: Any = ()) -> Operation | None:
    if isinstance(callee, kinds.Method):
        return find(f".{callee.attribute}()", [callee.this, *args], keywords)
    return find(CALL, [callee, *args], keywords)


def _resolve(callee: Any, args: Any, keywords: Any) -> Any:
    return _signature(_call(callee, args, keywords), args, keywords, callee)


kinds.Invocable.resolve = _resolve


@lower_builtin(kinds.Invocable, kinds.Invocable, types.VarArg(types.Any))
def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """A call from one of mdpkit's loops."""
    operation = _call(signature.args[0], signature.args[1:])
    assert operation is not None
    return operation.generate(Writer(context, builder), *values)


def _attribute(owner: Any, name: str) -> Operation | None:
    for definition in _DEFINITIONS[ATTRIBUTE]:
        if operation := definition(types.unliteral(owner), name):
            return operation
    has_it = isinstance(owner, types.BaseTuple | kinds.Sequence) or kinds.was_list(owner)
    if has_it and f".{name}()" in _DEFINITIONS and name not in getattr(owner, "fields", ()):
        return Operation(kinds.Method(types.unliteral(owner), name), lambda _, value: value)
    return None


def _tell_numba_of_attributes(owners: type) -> None:
    class Template(templates.AttributeTemplate):  # type: ignore[misc]
        key = owners

        def generic_resolve(self, owner: Any, name: str) -> Any:
            operation = _attribute(owner, name)
            return operation and operation.result

    templates.infer_getattr(Template)


for _owners in (types.BaseTuple, types.Array, kinds.Sequence, kinds.Record, kinds.Symbol, kinds.IntMember):
    _tell_numba_of_attributes(_owners)


def _searching_method(method: Any) -> str | None:
    """Numba has these for its tuples and lists, but would compare their items in its own way."""
    key = method.typing_key
    name = key[1] if isinstance(key, tuple) else str(key).rpartition(".")[2]
    return name if name in ("index", "count") else None


def operation_in(node: Any, typemap: Any) -> tuple[Operation, list[Any]] | None:
    """The operation that an expression stands for, if it is one of these, and the variables that it takes."""

    def types_of(variables: Any) -> list[Any]:
        return [typemap[variable.name] for variable in variables]

    operation = None
    match node.op if isinstance(node, ir.Expr) else None:
        case "getattr":
            variables = [node.value]
            operation = _attribute(typemap[node.value.name], node.attr)
        case "binop" | "inplace_binop":
            variables = [node.lhs, node.rhs]
            operation = find(node.fn, types_of(variables))
        case "unary" | "getiter":
            variables = [node.value]
            operation = find(node.fn if node.op == "unary" else node.op, types_of(variables))
        case "getitem" | "static_getitem":
            variables = [node.value, node.index if node.op == "getitem" else node.index_var]
            is_static = node.op == "static_getitem" and isinstance(typemap[node.value.name], types.BaseTuple)
            operation = None if is_static or variables[1] is None else find(operator.getitem, types_of(variables))
        case "call":
            callee, keywords = typemap[node.func.name], dict(node.kws)
            starred = [node.vararg] if node.vararg else []
            variables = [*node.args, *starred, *keywords.values()]
            args = types_of(node.args) + [member for kind in types_of(starred) for member in kind]
            named = zip(keywords, types_of(keywords.values()), strict=True)
            if isinstance(callee, kinds.Invocable):
                operation = _call(callee, args, named)
                variables.insert(0, node.func)
            elif isinstance(callee, types.BoundFunction) and (name := _searching_method(callee)):
                operation = find(f".{name}()", [callee.this, *args], named)
                variables.insert(0, node.func)
            elif isinstance(callee, types.Function):
                operation = find(callee.typing_key, args, named)
    return operation and (operation, variables)
