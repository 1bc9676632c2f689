"""Tell whether a function has changed, with all that it reads: its helpers, globals, closure and defaults.

Numba treats those as constants. So compiled code is looked up by their fingerprint, and is never stale.
"""

import contextlib
import dataclasses
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.extending import is_jitted

from mdpkit.compiler import primitives

DEFAULTS = "<defaults>"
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
    """Equal for two things only if they compile alike. `names` are the attributes that may be read of it.

    It does not look into dicts and other objects, since code that reads them is never compiled.
    """
    seen = {} if seen is None else seen
    thing = unjitted(thing)
    code = thing.__code__ if is_users_function(thing) else None
    if code or is_namespace(thing):
        names = names_in(code) if code else names
        key = id(thing), names
        if key in seen:
            return seen[key]
        seen[key] = len(seen)
        return code, *((name, fingerprint(part, names, seen)) for name, part in parts_of(thing, names).items())
    if is_array(thing) and not thing.dtype.hasobject:
        return thing.dtype, thing.shape, hashlib.blake2b(thing.tobytes()).digest()
    if isinstance(thing, tuple | list):
        return type(thing), *(fingerprint(item, names, seen) for item in thing)
    if isinstance(thing, int | float | complex | str | bytes | range | np.generic):
        return type(thing), repr(thing)
    return _Same(thing)


def parts_of(thing: Any, names: frozenset[str]) -> dict[str, Any]:
    """What a function reads from outside itself, or a namespace's attributes, among `names`."""
    if not is_users_function(thing):
        return {name: getattr(thing, name) for name in sorted(names) if hasattr(thing, name)}
    parts = {name: thing.__globals__[name] for name in sorted(names) if name in thing.__globals__}
    for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            parts[name] = cell.cell_contents
    return parts | {DEFAULTS: thing.__defaults__}


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of each function and comprehension within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for inner in codes_in(code) for name in inner.co_names)


def unjitted(thing: Any) -> Any:
    return thing.py_func if is_jitted(thing) else thing


def is_array(thing: Any) -> bool:
    """Other subclasses of NumPy's array, such as its matrix, have their own arithmetic."""
    return type(thing) in (np.ndarray, np.memmap)


def is_users_function(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType) and not _is_library(sys.modules.get(thing.__module__))


def is_namespace(thing: Any) -> bool:
    """Whether it only holds values under names: a user's module, a class of constants, or a dataclass."""
    if isinstance(thing, types.ModuleType):
        return not _is_library(thing)
    if type(thing) is type:
        only_constants = thing.__bases__ == (object,) and "__init__" not in vars(thing)
        return only_constants and not _is_library(sys.modules.get(thing.__module__))
    return isinstance(thing, types.SimpleNamespace) or (dataclasses.is_dataclass(thing) and not isinstance(thing, type))


def _is_library(module: types.ModuleType | None) -> bool:
    """Whether Numba should see the module as it is."""
    if module is None:
        return False
    package = module.__name__.partition(".")[0]
    if module is primitives or package in ("numpy", "numba", "scipy"):
        return True
    file = getattr(module, "__file__", None) or _STANDARD_LIBRARY
    return package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
