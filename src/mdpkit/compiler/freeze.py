"""Take a snapshot of a function with all that it reads: its helpers, globals, closure and defaults.

Numba treats those as constants. So compiled code is looked up by a fingerprint of the snapshot, and is never stale.
"""

import contextlib
import dataclasses
import hashlib
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher

from mdpkit.compiler import primitives
from mdpkit.compiler.checked import compile_inlined
from mdpkit.compiler.extensions import as_constant
from mdpkit.compiler.yielding import as_generator
from mdpkit.runtime.jit import frozen

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Same:
    """Equal only for one and the same object, which it keeps alive so that its id is not reused."""

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing


def fingerprint(thing: Any, names: frozenset[str] = frozenset(), seen: dict[Any, int] | None = None) -> Any:
    """Equal for two things only if they compile alike. `names` are the attributes that may be read of it."""
    seen = {} if seen is None else seen
    thing = getattr(thing, "py_func", thing) if isinstance(thing, Dispatcher) else thing
    if _is_users_function(thing) or _is_namespace(thing):
        key = (id(thing), None if _is_users_function(thing) else names)
        if key in seen:
            return seen[key]
        seen[key] = len(seen)
        code = thing.__code__ if _is_users_function(thing) else None
        names = frozenset(_names(code)) if code else names
        return code, *((name, fingerprint(part, names, seen)) for name, part in _parts(thing, names).items())
    if type(thing) is np.ndarray and not thing.dtype.hasobject:
        return thing.dtype, thing.shape, hashlib.blake2b(thing.tobytes()).digest()
    if isinstance(thing, tuple | list):
        return type(thing), *(fingerprint(item, names, seen) for item in thing)
    if isinstance(thing, int | float | complex | str | bytes | range | np.generic):
        return type(thing), repr(thing)
    return _Same(thing)


def snapshot_of(function: Any, *, yielding: bool) -> Any:
    """A private, jitted copy of a plain function; None for any other callable. `yielding` if it gives a sequence."""
    function = getattr(function, "py_func", function)
    return _snapshot_function(function, {}, yielding) if _is_users_function(function) else None


def _snapshot(thing: Any, names: frozenset[str], made: dict[Any, Any]) -> Any:
    thing = getattr(thing, "py_func", thing) if isinstance(thing, Dispatcher) else thing
    if _is_users_function(thing):
        if made.get(thing, True) is None:
            raise RecursionError(thing)  # compiled code has no limit on its depth, and would crash
        return made.get(thing) or _snapshot_function(thing, made)
    if _is_namespace(thing):
        if (key := (id(thing), names)) not in made:
            made[key] = module = types.ModuleType("snapshot")  # Numba reads a module's attributes as constants
            vars(module).update({name: _snapshot(part, names, made) for name, part in _parts(thing, names).items()})
        return made[key]
    if type(thing) is np.ndarray:
        return frozen(thing.copy())
    if isinstance(thing, list):
        return as_constant([item if isinstance(item, list) else _snapshot(item, names, made) for item in thing])
    if isinstance(thing, tuple):
        return getattr(thing, "_make", tuple)([_snapshot(item, names, made) for item in thing])
    return thing


def draws_random_numbers(function: Callable[..., Any]) -> bool:
    """Compiled, it would draw from Numba's generators, which the user's seed does not reach."""

    def mentions(mark: Any) -> bool:
        if isinstance(mark, types.CodeType):
            return "random" in _names(mark)
        if isinstance(mark, _Same):
            owner = getattr(mark.thing, "__self__", mark.thing)
            return "random" in (getattr(owner, "__name__", None) or type(owner).__module__).split(".")
        return isinstance(mark, tuple) and any(map(mentions, mark))

    return mentions(fingerprint(function))


def _snapshot_function(function: types.FunctionType, made: dict[Any, Any], yielding: bool = False) -> Any:
    code, names, made[function] = function.__code__, frozenset(_names(function.__code__)), None
    parts = {name: _snapshot(part, names, made) for name, part in _parts(function, names).items()}
    cells = tuple(types.CellType(parts.pop(name)) if name in parts else types.CellType() for name in code.co_freevars)
    scope = parts | {"__builtins__": function.__globals__.get("__builtins__"), "__name__": __name__}
    copy = types.FunctionType(as_generator(code) if yielding else code, scope, None, parts["<defaults>"], cells)
    made[function] = compile_inlined(copy, checked=True)
    return made[function]


def _parts(thing: Any, names: frozenset[str]) -> dict[str, Any]:
    if not _is_users_function(thing):
        return {name: getattr(thing, name) for name in sorted(names) if hasattr(thing, name)}
    parts = {name: thing.__globals__[name] for name in sorted(names) if name in thing.__globals__}
    for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            parts[name] = cell.cell_contents
    return parts | {"<defaults>": thing.__defaults__}


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_users_function(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType) and not _is_library(sys.modules.get(thing.__module__))


def _is_namespace(thing: Any) -> bool:
    if isinstance(thing, types.ModuleType):
        return not _is_library(thing)
    if type(thing) is type:  # a class of constants
        return (
            thing.__bases__ == (object,)
            and "__init__" not in vars(thing)
            and not _is_library(sys.modules.get(thing.__module__))
        )
    return isinstance(thing, types.SimpleNamespace) or (dataclasses.is_dataclass(thing) and not isinstance(thing, type))


def _is_library(module: types.ModuleType | None) -> bool:
    """Whether Numba should see the module as it is."""
    if module is None:
        return False
    top, file = module.__name__.partition(".")[0], getattr(module, "__file__", None) or _STANDARD_LIBRARY
    if module is primitives:
        return True
    return top in ("numpy", "numba", "scipy") or (top in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY))
