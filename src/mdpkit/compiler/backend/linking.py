"""Spare Numba the machine code of functions that are only ever inlined. Only the time of compiling rests on this.

Numba optimises each function with all that it calls, and turns it into machine code. A user's function lies some six
calls deep, and would go through that six times.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from numba.core import codegen

_TAKES_USERS_FUNCTION = re.compile(r"(function|portable)_[0-9a-f]{32}")  # or is compiled further for a GPU
_IS_USERS_FUNCTION = re.compile(r"object_[0-9a-f]{32}")


@contextlib.contextmanager
def only_linking() -> Iterator[None]:
    """For as long as the compiler's lock is held, so that nothing else is compiled meanwhile."""
    try:
        library, generator = codegen.JITCodeLibrary, codegen.JITCPUCodegen
        optimise, finish, set_env = library._optimize_final_module, library._finalize_final_module, generator.set_env
    except AttributeError:  # another version of Numba
        yield
        return

    def optimise_if_needed(self: Any) -> None:
        if not _is_named(self, _TAKES_USERS_FUNCTION):
            optimise(self)

    def finish_if_needed(self: Any) -> None:
        if _is_named(self, _TAKES_USERS_FUNCTION) or _is_named(self, _IS_USERS_FUNCTION):
            self._finalize_dynamic_globals()
            self._finalized = True
        else:
            finish(self)

    def set_env_if_there(self: Any, name: str, env: Any) -> None:
        if self._engine.is_symbol_defined(name):
            set_env(self, name, env)

    library._optimize_final_module, library._finalize_final_module = optimise_if_needed, finish_if_needed
    generator.set_env = set_env_if_there
    try:
        yield
    finally:
        library._optimize_final_module, library._finalize_final_module = optimise, finish
        generator.set_env = set_env


def _is_named(library: Any, pattern: re.Pattern[str]) -> bool:
    """Whether the types of its own function's arguments match. Python calls no such function."""
    names = [each.name for each in library._final_module.functions if not each.is_declaration]
    return bool(names and pattern.search(names[0])) and not library.name.startswith("entry_")
