"""Copy a function with all that it reads, in forms that Numba can take as constants."""

import dis
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.compiler.backend.checked import compile_inlined
from mdpkit.compiler.backend.extensions import as_constant, overrides
from mdpkit.compiler.backend.yielding import as_generator
from mdpkit.compiler.fingerprint import (
    DEFAULTS,
    codes_in,
    is_array,
    is_namespace,
    is_users_function,
    names_in,
    parts_of,
    unjitted,
)
from mdpkit.compiler.obstacles import Obstacle, place_of
from mdpkit.runtime.jit import frozen


def snapshot_of(function: Any, *, yielding: bool) -> Any:
    """A private, jitted copy of a plain function. `yielding` if it gives a sequence that mdpkit loops over."""
    if not is_users_function(unjitted(function)):
        raise Obstacle(f"{function!r} is not a plain function, written with def or lambda.")
    return _copy_function(unjitted(function), {}, yielding)


def steady_params(params: Any) -> Any:
    """The same values in types that do not change along a sweep, and that compiled code can take."""
    hints = getattr(params, "__annotations__", {})

    def steady(name: str, value: Any) -> Any:
        hint = hints.get(name)
        if isinstance(value, int) and getattr(hint, "__forward_arg__", hint) in (float, "float"):
            return float(value)
        return _as_data(value, lambda part: np.asarray(part, order="C") if is_array(part) else part)

    return params._make(steady(name, value) for name, value in params._asdict().items())


def _as_data(thing: Any, convert: Callable[[Any], Any]) -> Any:
    """With nothing left in it that compiled code could change. `convert` is applied to all but lists and tuples."""
    if isinstance(thing, list | tuple) and overrides(type(thing)):
        return object()  # which Numba refuses
    if isinstance(thing, list):
        return as_constant([item if type(item) is list else _as_data(item, convert) for item in thing])
    if isinstance(thing, tuple):
        return getattr(thing, "_make", tuple)([_as_data(item, convert) for item in thing])
    if isinstance(thing, np.ndarray | set) and not is_array(thing):
        return object()  # Numba would take a matrix for an array, and change only its own copy of a set
    return frozen(convert(thing)) if is_array(thing) else convert(thing)


def _copy(thing: Any, names: frozenset[str], made: dict[Any, Any]) -> Any:
    def convert(part: Any) -> Any:
        part = unjitted(part)
        if is_users_function(part):
            if made.get(part, True) is None:  # compiled code has no limit on its depth, and would crash
                raise Obstacle(f"{place_of(part)}: it calls itself; write it as a loop.")
            return made.get(part) or _copy_function(part, made)
        if not is_namespace(part):
            return np.array(part, order="C") if is_array(part) else part
        key = id(part), names
        if key not in made:
            made[key] = module = types.ModuleType("snapshot")  # Numba reads a module's attributes as constants
            vars(module).update({name: _copy(each, names, made) for name, each in parts_of(part, names).items()})
        return made[key]

    return _as_data(thing, convert)


def _copy_function(function: types.FunctionType, made: dict[Any, Any], yielding: bool = False) -> Any:
    code = function.__code__
    if _assigns_outside(code):
        raise Obstacle(f"{place_of(function)}: it assigns to a variable outside itself.")
    made[function] = None  # under way
    names = names_in(code)
    parts = {name: _copy(part, names, made) for name, part in parts_of(function, names).items()}
    cells = tuple(types.CellType(parts.pop(name)) if name in parts else types.CellType() for name in code.co_freevars)
    scope = parts | {"__builtins__": function.__globals__.get("__builtins__"), "__name__": __name__}
    copy = types.FunctionType(as_generator(code) if yielding else code, scope, None, parts[DEFAULTS], cells)
    vars(copy)["outermost"] = yielding
    made[function] = compile_inlined(copy, checked=True)
    return made[function]


def _assigns_outside(code: types.CodeType) -> bool:
    """Numba would keep such a value to itself."""
    return any(
        step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for inner in codes_in(code)
        for step in dis.get_instructions(inner)
    )
