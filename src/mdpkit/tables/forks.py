"""Table work in a forked process, such as a worker of `multiprocessing.Pool`.

A fork copies Polars' thread pool but not its threads, so a query in the child waits for ever, and Polars has no way to
restart the pool. Such a child hands its table work to a fresh interpreter, in `spare.py`. Others call directly.

`import mdpkit` imports this module, so that it sees every later fork. It must import nothing heavy.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def _is_forked_worker() -> bool:
    workers = sys.modules.get("multiprocessing")
    return bool(workers and workers.parent_process() and workers.get_start_method(allow_none=True) != "spawn")


# A worker may import mdpkit only after the fork, and then no hook has seen it.
_pool_is_lost = "polars" in sys.modules and _is_forked_worker()


def _note_fork() -> None:
    global _pool_is_lost
    _pool_is_lost = "polars" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def fork_safe(function: Callable[P, T]) -> Callable[P, T]:
    """For a module's function that runs Polars' queries. Its arguments and its result must be fit to pickle."""

    @functools.wraps(function)
    def guarded(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not _pool_is_lost:
            return function(*arguments, **keywords)
        from mdpkit.tables import spare

        result: T = spare.call(functools.partial(guarded, *arguments, **keywords))
        return result

    return guarded
