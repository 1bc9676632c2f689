"""Threads that take on a call within microseconds.

Numba's own thread layers either kill forked children or abort on concurrent calls, and a `ThreadPoolExecutor` spends
60 µs on waking its threads, which is as long as a sweep of a middling model. So a helper spins briefly before it
sleeps. The queues carry the work; the signals that end the spinning are only hints.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mdpkit.runtime.hardware import reread
from mdpkit.runtime.jit import Ints, kernel

T = TypeVar("T")

_POSTED, _DONE, _UNUSED = 0, 8, 16  # places of the signals, a cache line apart

# Only speed rests on these.
_SPINS = 2_000_000  # before a thread sleeps: about half a millisecond
_HEAD_START = 15_000  # spins in which the caller enters its own kernel, and so lets go of the GIL
_WAKE_SECONDS = 0.1  # on Windows, only a wait that ends lets Ctrl-C in


class _Helper:
    """One thread. Each call posted to it has a ticket, a rising number that the signals quote."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._signals = np.zeros(_UNUSED + 1, np.int64)
        self._ticket = 0
        self._spin_until_done()  # compiles the kernel now, so that the new thread never does
        threading.Thread(target=self._serve, name="mdpkit", daemon=True).start()

    def post(self, function: Callable[..., Any], call: tuple[Any, ...]) -> None:
        if not self._inbox.empty():  # left by a caller that met an exception
            with contextlib.suppress(queue.Empty):
                self._inbox.get_nowait()
        self._ticket += 1
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._inbox.put((function, call, self._outbox, self._ticket))
        self._signals[_POSTED] = self._ticket

    def result(self) -> Any:
        try:
            function, call, *_ = self._inbox.get_nowait()
        except queue.Empty:
            self._spin_until_done()
            return self.wait()
        return function(*call)  # the helper has not begun: the cores are busy, and waiting would not pay

    def wait(self) -> Any:
        outcome = None
        while outcome is None:
            with contextlib.suppress(queue.Empty):
                outcome = self._outbox.get(timeout=_WAKE_SECONDS)
        result, error = outcome
        if error is not None:
            raise error from error.__cause__
        return result

    def _spin_until_done(self) -> None:
        _signal_and_spin(self._signals, _UNUSED, 0, _DONE, self._ticket, 0)

    def _serve(self) -> None:
        while True:
            ticket = self._perform(*self._inbox.get())
            _signal_and_spin(self._signals, _DONE, ticket, _POSTED, ticket + 1, _HEAD_START)

    @staticmethod
    def _perform(function: Callable[..., Any], call: tuple[Any, ...], outbox: Any, ticket: int) -> int:
        """A method of its own, so that an idle helper keeps none of its last call's arrays alive."""
        try:
            outbox.put((function(*call), None))
        except BaseException as error:
            outbox.put((None, error))
        return ticket


_idle: list[_Helper] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # a child inherits the helpers but not their threads


def side_by_side(function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
    """`function(*call)` for each call, the first on this thread. No call may wait for another."""
    helpers = [_hire() for _ in calls[1:]]
    try:
        for helper, call in zip(helpers, calls[1:], strict=True):
            helper.post(function, call)
        return [function(*calls[0]), *[helper.result() for helper in helpers]]
    finally:
        _idle.extend(reversed(helpers))  # each gets the same block next time, which its cache still holds


def interruptibly(function: Callable[[], T]) -> T:
    """The call, made by a helper so that this thread can see Ctrl-C, which leaves it to finish unheeded."""
    helper = _hire()
    try:
        helper.post(function, ())
        result: T = helper.wait()
        return result
    finally:
        _idle.insert(0, helper)


def _hire() -> _Helper:
    try:
        return _idle.pop()
    except IndexError:
        return _Helper()


@kernel
def _signal_and_spin(signals: Ints, signal: int, value: int, watched: int, wanted: int, linger: int) -> None:
    """Set one signal, wait a short while for another to reach `wanted`, and then spin `linger` times more."""
    signals[signal] = value
    for _ in range(_SPINS):
        if reread(signals, watched) >= wanted:
            break
    for _ in range(linger):
        reread(signals, watched)
