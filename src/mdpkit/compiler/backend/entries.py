"""The machine code of a loop: from this process, from the disk, or newly compiled.

Loading needs little of Numba, whose compiler takes half a second to import.
"""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from numba.core.compiler_lock import global_compiler_lock

from mdpkit.compiler import cache
from mdpkit.compiler.backend.arguments import described
from mdpkit.compiler.shapes import digest_of
from mdpkit.runtime.sources import digest_of_sources, sources_unchanged


class Entry(NamedTuple):
    call: Callable[..., Any]
    """Takes the leaves."""
    places: dict[str, tuple[str, int]]
    """By the digest of each user's function, the file and the first line that it had when it was compiled."""


_ENTRIES: dict[Any, Entry] = {}
_FAILURES: dict[Any, Exception] = {}


def entry_for(loop: Callable[..., Any], layout: Any, leaves: list[Any]) -> Entry:
    key = loop, layout
    if (entry := _ENTRIES.get(key)) is None:
        with global_compiler_lock:
            if key in _FAILURES:
                raise _FAILURES[key].with_traceback(None)
            if key not in _ENTRIES:
                try:
                    _ENTRIES[key] = _loaded_or_compiled(loop, layout, leaves)
                except Exception as error:
                    _FAILURES[key] = error
                    raise
            entry = _ENTRIES[key]
    return entry


def _loaded_or_compiled(loop: Callable[..., Any], layout: Any, leaves: list[Any]) -> Entry:
    modules = {__name__}
    description = described((loop, layout), modules)
    ours = all(module.partition(".")[0] in ("mdpkit", "builtins") for module in modules)
    name = digest_of((description, digest_of_sources(*sorted(modules - {"builtins"})), ours or id(loop)))
    if ours and (data := cache.read(name)):
        with contextlib.suppress(Exception):
            return _loaded(data)
    from mdpkit.compiler.backend import build, calls

    result = build.build(loop, layout, leaves, f"entry_{name}")
    places = {digest: (code.co_filename, code.co_firstlineno) for digest, code in calls.CODES.items()}
    if ours and sources_unchanged() and not result.library.has_dynamic_globals:  # addresses of this process
        with contextlib.suppress(Exception):
            # The last part names Python's modules for the functions linked in, which only object mode needs.
            cache.write(name, pickle.dumps(((*result._reduce()[:-1], ()), places)))
    return Entry(result.entry_point, places)


def _loaded(data: bytes) -> Entry:
    from numba.core.compiler import CompileResult
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    parts, places = pickle.loads(data)
    rtsys.initialize(cpu_target.target_context)
    return Entry(CompileResult._rebuild(cpu_target.target_context, *parts).entry_point, places)
