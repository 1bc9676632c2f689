"""The Numba settings of the package's kernels.

Numba's internals serve only to save time here. Where one is missing or has changed, kernels do without it.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from mdpkit.runtime.forks import wait_for_compilation
from mdpkit.runtime.sources import digest_of_sources, sources_unchanged

try:
    from numba.core.caching import FunctionCache
except ImportError:
    FunctionCache = object
try:
    from numba.core.cpu import CPUTargetOptions
except ImportError:
    CPUTargetOptions = object

wait_for_compilation()

F = TypeVar("F", bound=Callable[..., Any])

Floats = NDArray[Any]  # float64; NumPy's stubs lose the precision in most arithmetic
Ints = NDArray[Any]  # of any width and sign
Array = NDArray[Any]

# An unsigned index spares Numba its test for negative ones. Mixed with a signed int it turns into a float, hence ONE.
# NumPy's types compile as Numba's do, and are thirty times as quick in plain Python.
unsigned = cast(Callable[[Any], int], np.uint64)
signed_int = cast(Callable[[Any], int], np.int64)
ONE = cast(int, np.uint64(1))


def _supported(**options: bool) -> dict[str, bool]:
    """Those of these undocumented options that this Numba has."""
    return {name: value for name, value in options.items() if hasattr(CPUTargetOptions, name)}


# Kernels allocate nothing, so reference counting is off: left on, it can cost ten times the arithmetic.
_NO_COUNTING = _supported(_nrt=False)
_INLINE = _supported(forceinline=True)
_INLINE_ONLY = _supported(forceinline=True, no_cpython_wrapper=True)


class _LightCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, made quick to load. A kernel that cannot be read or written is compiled afresh."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # Numba watches only a kernel's own file, and would miss a change in what the kernel takes from another.
        super().__init__(function)
        index = self._cache_file
        index._source_stamp = index._source_stamp, digest_of_sources(function.__module__), bool(_NO_COUNTING)
        plain_key = self._index_key
        # An argument's class, such as a rule, may bring code from a module that the kernel's own does not import.
        self._index_key: Any = lambda given, *rest: (plain_key(given, *rest), digest_of_sources(*_modules_of(given)))

    def load_overload(self, *arguments: Any) -> Any:
        # Numba's method first imports all of its compiler, which takes 0.4 s. Only reference counting needs that.
        if _NO_COUNTING:
            with contextlib.suppress(Exception):
                return self._load_overload(*arguments)
        with contextlib.suppress(Exception):
            return super().load_overload(*arguments)
        return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            if sources_unchanged():
                super().save_overload(*arguments)


def _modules_of(kinds: Any) -> list[str]:
    """Of the named tuples among some of Numba's types."""
    tuples = [kind for kind in getattr(kinds, "args", kinds) if isinstance(kind, numba.types.BaseTuple)]
    own = [kind.instance_class.__module__ for kind in tuples if hasattr(kind, "instance_class")]
    return own + [module for kind in tuples for module in _modules_of(kind)]


def _decorator(**options: Any) -> Callable[[F], F]:
    options |= {"nogil": True, "error_model": "numpy", **_NO_COUNTING, **_supported(no_cfunc_wrapper=True)}

    def decorate(function: F) -> F:
        compiled = numba.njit(**options)(function)
        with contextlib.suppress(RuntimeError):  # no folder is writable: compile in every process
            if not _use_light_cache(compiled, function):
                compiled = numba.njit(cache=True, **options)(function)
        return cast(F, compiled)

    return decorate


def _use_light_cache(compiled: Any, function: Callable[..., Any]) -> bool:
    """Whether this Numba lets a kernel's cache be replaced."""
    with contextlib.suppress(AttributeError, TypeError):
        if hasattr(compiled, "_cache"):
            compiled._cache = _LightCache(function)
            return True
    return False


kernel = _decorator(fastmath={"contract"})
"""Called from Python. Sums in the order written, which the certificate's rounding allowance relies on."""

reordering_kernel = _decorator(fastmath={"contract", "reassoc"})
"""Called from Python. May sum in any order, and so vectorises."""

inlinable_kernel = _decorator(fastmath={"contract"}, **_INLINE)
"""Called from Python, and from loops that cannot afford a call."""

inlined = _decorator(fastmath={"contract"}, **_INLINE_ONLY)
"""Called from kernels."""

inlined_reordering = _decorator(fastmath={"contract", "reassoc"}, **_INLINE_ONLY)
"""Called from kernels. May sum in any order."""

exact_anywhere: Callable[[F], F] = register_jitable(fastmath=False, **_INLINE, **_NO_COUNTING)
"""Called from kernels or from Python. Rounds after every operation, as compensated sums require."""


def frozen(array: Array) -> Array:
    """A read-only view. Numba compiles apart for writable arrays, so a model's arrays always arrive this way."""
    view = array.view()
    view.flags.writeable = False
    return view


def as_unsigned(array: Ints) -> Ints:
    """A read-only unsigned view, in which a negative index shows as one that is too large."""
    return frozen(array.view(f"u{array.itemsize}"))


def as_signed(array: Ints) -> Ints:
    """The reverse, for SciPy, files, and NumPy 2.0's `take`, which refuse unsigned 64-bit indices."""
    return array.view(f"i{array.itemsize}")
