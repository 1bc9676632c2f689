"""A fresh interpreter that makes calls for a forked process. It starts on first use, and ends with that process."""

import contextlib
import io
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import polars as pl

from mdpkit.errors import ModelError

_START = "import sys; sys.path[:] = sys.argv[1:]; from mdpkit.tables.spare import serve; serve()"
_REMEDY = 'Do it before the fork, or start the workers with multiprocessing.get_context("spawn").'

# By process and thread, so that no two callers ever share a pipe.
_interpreters: dict[tuple[int, int], "subprocess.Popen[bytes]"] = {}


def call(job: Callable[[], Any]) -> Any:
    """The job's result. Its warnings and its error are raised here."""
    try:
        request = _pickled((os.getcwd(), job))
    except (pickle.PicklingError, TypeError) as error:
        raise ModelError(f"A forked process can only work on tables that pickle ({error}). {_REMEDY}") from None
    caller = os.getpid(), threading.get_ident()
    process = _interpreters.pop(caller, None) or subprocess.Popen(
        [sys.executable, "-c", _START, *map(str, sys.path)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        result, failure, caught = pickle.load(process.stdout)
    except BaseException as error:
        process.kill()  # a late reply must not pass for that of the next call
        process.communicate()
        if isinstance(error, EOFError | BrokenPipeError):
            raise OSError(f"The interpreter that works on a forked process's tables has ended. {_REMEDY}") from None
        raise
    _interpreters[caller] = process
    for warning in caught:
        warnings.warn(warning, stacklevel=3)
    if failure is not None:
        raise failure
    return result


def serve() -> None:
    """Answer the calls on standard input until it closes."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a job prints stays out of the replies
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt), replies:
        while True:
            replies.write(_reply(pickle.load(sys.stdin.buffer)))
            replies.flush()


def _reply(request: bytes) -> bytes:
    result = failure = None
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            folder, job = pickle.loads(request)
            os.chdir(folder)
            result = job()
        except Exception as error:
            failure = error
    return _pickled((result, failure, [warning.message for warning in caught]))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle carries labels whose class is defined in the user's script, such as named tuples."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, pl.DataFrame):  # by column, since aligning a whole frame's chunks needs the lost threads
            return pl.DataFrame, (thing.get_columns(),)
        if isinstance(thing, pl.Series) and thing.dtype == pl.Object:  # which Polars itself cannot pickle
            return pl.Series, (thing.name, thing.to_list(), pl.Object)
        return super().reducer_override(thing)


def _pickled(thing: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(thing)
    return buffer.getvalue()
