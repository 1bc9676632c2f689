"""Compile a user's function from its `Shape`, and call it."""

import functools
import inspect
import types
from typing import Any

from numba.core import types as numba_types

from mdpkit.compiler.backend import kinds, traits
from mdpkit.compiler.backend.analysis import SUMMARY
from mdpkit.compiler.backend.checked import compile_inlined
from mdpkit.compiler.backend.kinds import Function, Record, type_of
from mdpkit.compiler.backend.localise import SCOPE, Slot
from mdpkit.compiler.backend.operations import CALL, Operation, Writer, defines, refuse
from mdpkit.compiler.backend.sequences import Room
from mdpkit.compiler.backend.syntax import HELPERS, rewritten
from mdpkit.compiler.shapes import Shape, digest_of, signature_of

Parameter = inspect.Parameter

CODES: dict[str, types.CodeType] = {}
"""By the digest of each function compiled, the code whose lines its errors name."""

_ACTION = 2  # its position among the arguments of compiled `transitions`, after the scope and the state


@functools.cache
def _compiled(shape: Shape, gives: Shape | None, *, always_yields: bool = False) -> Any:
    """It takes its scope, and then each of its parameters by position. `gives` is the shape of what it yields."""
    _, _, fixed = shape.detail
    code = CODES.setdefault(shape.detail[0], shape.thing)
    scope: dict[str, Any] = {}
    for name, part in zip(shape.names, shape.parts, strict=True):
        is_constant = part.kind in ("constant", "none")
        scope[name] = kinds.constant_of(part) if is_constant else fixed.get(name, Slot(name))
    names = [SCOPE, *signature_of(code).parameters]
    code = rewritten(shape.thing, scope, code, yielding=gives is not None, always=always_yields)
    cells = tuple(types.CellType(scope[name]) if name in scope else types.CellType() for name in code.co_freevars)
    copy: Any = types.FunctionType(code, scope | HELPERS | {"__name__": kinds.__name__}, None, None, cells)
    # Machine code is linked by name, also to that which another process compiled.
    copy.__qualname__ = f"{code.co_name.strip('<>')}_{digest_of((shape.digest, gives and gives.digest, always_yields))}"
    copy.__signature__ = inspect.Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    copy.gives = gives
    return compile_inlined(copy, checked=True)


@defines(CALL)
def _(callee: Any, /, *args: Any, **keywords: Any) -> Operation | None:
    if not isinstance(callee, Function | Record):
        return None
    giver = callee.shape if callee.shape.kind == "giver" else None
    shape = giver.parts[0] if giver else callee.shape
    if shape.kind == "record":
        method = dict(zip(shape.names, shape.parts, strict=True)).get("__call__")
        if method is None or method.kind != "method":
            refuse("an object is called, and has no __call__ that compiles")
        callee, shape = Function(method.parts[0], shape, "__call__"), method.parts[0]
    # Each source of an argument is a part of the scope, by name, or an operand, by position.
    given: list[Any] = [0] if callee.owner else []
    given += [name for name in shape.names if name[0] == "*"]
    bound = len(given)
    named: dict[str, Any] = {name[1:]: name for name in shape.names if name[0] == "="}
    named |= {name: 1 + len(args) + i for i, name in enumerate(keywords)}
    signature = signature_of(shape.thing)
    try:
        sources = signature.bind_partial(*given, *range(1, 1 + len(args)), **named).arguments
    except TypeError as error:
        refuse(f"{shape.thing.co_name}() is called wrongly: {error}")
    operands = [callee.owner and Record(callee.owner), *args, *keywords.values()]
    ordered = []
    for name, parameter in signature.parameters.items():
        ordered.append(sources.get(name, () if parameter.kind == Parameter.VAR_POSITIONAL else f"?{name}"))
        if parameter.kind == Parameter.VAR_KEYWORD or (ordered[-1] == f"?{name}" and ordered[-1] not in shape.names):
            refuse(f"{shape.thing.co_name}() takes ** keywords, or is not given {name}")

    def type_from(source: Any) -> Any:
        if isinstance(source, tuple):
            return kinds.tuple_of(map(type_from, source))
        return operands[source] if isinstance(source, int) else type_of(shape.parts[shape.names.index(source)])

    wanted = (Record(shape), *map(type_from, ordered))
    result = _overload(_compiled(shape, giver and giver.parts[1]), wanted, shape.detail[1])
    if giver and isinstance(result.signature.return_type, numba_types.Tuple | numba_types.NamedTuple):
        # Our loops cannot go through unlike items, such as (1, 1.5), unless each is yielded.
        result = _overload(_compiled(shape, giver.parts[1], always_yields=True), wanted, shape.detail[1])
    summary = result.metadata[SUMMARY]
    own = frozenset().union(
        *(traits.of_shape(x) for name, x in zip(shape.names, shape.parts, strict=True) if name[0] in "*=?")
    )
    if giver:
        _check_actions(giver, summary, bound)

    def generate(w: Writer, *values: Any) -> Any:
        scope = values[0]
        if callee.owner:
            position = callee.owner.names.index(callee.attribute)
            holder = Shape("tuple", (*callee.owner.parts[:position], shape))
            scope = kinds.load_part(w.context, w.builder, holder, scope, position)

        def value_from(source: Any) -> Any:
            if isinstance(source, tuple):
                return w.tuple(type_from(source), map(value_from, source))
            if isinstance(source, int):
                return values[source]
            return kinds.load_part(w.context, w.builder, shape, scope, shape.names.index(source))

        w.context.add_linking_libs([result.library])
        return w.context.call_internal(w.builder, result.fndesc, result.signature, [scope, *map(value_from, ordered)])

    if traits.concealed(own, numba_types.float64) or (traits.NUMPY in own and summary.python_only):
        refuse(f"a default or a bound argument of {shape.thing.co_name}() is a NumPy number; convert it with float()")
    straight = not any(each.kind == Parameter.VAR_POSITIONAL for each in signature.parameters.values())
    return Operation(
        result.signature.return_type, generate, own, is_new=True, callee=summary, bound=1 + bound if straight else 0
    )


def _overload(function: Any, wanted: tuple[Any, ...], room: int) -> Any:
    if wanted not in function.overloads:
        Room.items = room  # the same for all functions of one loop
        function.compile(wanted)
    return function.overloads[wanted]


def _check_actions(giver: Shape, summary: traits.Summary, bound: int) -> None:
    """Compiled code holds actions as Python's numbers, whereas plain Python hands them on as they are."""
    if giver.parts[1].kind != "outcome" and (narrow := summary.returned & traits.NARROW.keys()):
        refuse(f"an action is {min(map(str, narrow))}; convert it with int()")
    if giver.detail and _ACTION + bound in summary.python_only:
        refuse("it computes with booleans, and an action is a NumPy number; convert it with int() or float()")
