"""Keep a fork from copying a lock that another thread holds: in the child, nothing would ever release it."""

import contextlib
import os
from typing import Any


def hold_during_forks(lock: Any) -> None:
    """Make each fork wait for a lock. Locks are taken in the reverse of the order in which they are given here."""
    if hasattr(os, "register_at_fork"):

        def release() -> None:
            lock.__exit__(None, None, None)

        os.register_at_fork(before=lock.__enter__, after_in_parent=release, after_in_child=release)


def wait_for_compilation() -> None:
    """Make each fork wait while Numba compiles or loads a function. Numba takes its own lock first, and then LLVM's."""
    with contextlib.suppress(ImportError, AttributeError):  # neither lock is public
        from llvmlite.binding import ffi

        hold_during_forks(ffi.lib._lock)
    with contextlib.suppress(ImportError, AttributeError):
        from numba.core.compiler_lock import global_compiler_lock

        hold_during_forks(global_compiler_lock)
