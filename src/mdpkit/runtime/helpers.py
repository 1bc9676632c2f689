"""Threads that take on a call within microseconds.

Numba's own thread layers either kill forked children or abort on concurrent calls, and a `ThreadPoolExecutor` spends
60 µs on waking each thread, which is as long as a sweep of a middling model. So a helper spins briefly before it
sleeps, and while it spins it takes blocks of packed kernels, for which it needs no GIL. Other calls come by a queue.
A call that its helper has not begun is made by the caller, so only speed rests on how soon a helper wakes.
"""

import contextlib
import contextvars
import ctypes
import itertools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mdpkit.runtime.hardware import call_at, compare_and_swap, reread
from mdpkit.runtime.jit import Array, Ints, inlined, kernel, signed_int
from mdpkit.runtime.packing import FRAME_WORDS, Packer

T = TypeVar("T")

MOST_THREADS = 1024

# The words of a helper's mailbox: a cache line for a block of a packed kernel, and one for the tickets of other calls.
_STATE, _ENTRY, _FRAME, _BEGIN, _END, _RESULT, _FAILED = range(7)
_POSTED, _ANSWERED, _UNUSED, _MAILBOX = 8, 9, 16, 32
_FREE, _OFFERED, _TAKEN, _DONE = range(4)  # the states of its block

# Only speed rests on these.
_SPINS = 4000  # between two offers of the core to other threads: one or two microseconds
_YIELDS = 1000  # such offers before a thread sleeps
_HEAD_START = 15_000  # spins in which a thread enters its kernel from Python, and so lets go of the GIL
_WAKE_SECONDS = 0.1  # on Windows, only a wait that ends lets Ctrl-C in

_yield = ctypes.windll.kernel32.SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield  # type: ignore[attr-defined]
_YIELD = ctypes.cast(_yield, ctypes.c_void_p).value or 0


class _Helper:
    """One thread. Each call posted to it has a ticket, a rising number that its mailbox quotes."""

    def __init__(self, mailbox: Ints, asleep: set["_Helper"], turn: int = 1) -> None:
        """Helpers ask for the GIL each in its `turn`, since one that finds it taken must sleep."""
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._mailbox, self._asleep, self.turn = mailbox, asleep, turn
        self._ticket = 0
        self._spin_until_answered()  # compiles the kernel now, so that the new thread never does
        threading.Thread(target=self._serve, name="mdpkit", daemon=True).start()

    def wake(self) -> None:
        self._asleep.discard(self)
        self._inbox.put(None)

    def post(self, function: Callable[..., Any], call: tuple[Any, ...]) -> None:
        with contextlib.suppress(queue.Empty):
            while not self._inbox.empty():  # left by `wake`, or by a caller that met an exception
                self._inbox.get_nowait()
        self._ticket += 1
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._inbox.put((function, call, self._outbox, self._ticket))
        self._mailbox[_POSTED] = self._ticket

    def result(self) -> Any:
        try:
            function, call, *_ = self._inbox.get_nowait()
        except queue.Empty:
            self._spin_until_answered()
            return self.wait()
        self._mailbox[_POSTED] = 0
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

    def _spin_until_answered(self) -> None:
        _signal_and_spin(self._mailbox, _UNUSED, 0, _ANSWERED, self._ticket, 0, _YIELD)

    def _serve(self) -> None:
        ticket = 0
        while True:
            _signal_and_spin(self._mailbox, _ANSWERED, ticket, _POSTED, ticket + 1, self.turn * _HEAD_START, _YIELD)
            self._asleep.add(self)
            if self._mailbox[_STATE] != _OFFERED or not self._inbox.empty():
                ticket = self._perform(self._inbox.get()) or ticket
            self._asleep.discard(self)

    @staticmethod
    def _perform(message: Any) -> int | None:
        """A method of its own, so that an idle helper keeps none of its last call's arrays alive."""
        if message is None:
            return None
        function, call, outbox, ticket = message
        try:
            outbox.put((function(*call), None))
        except BaseException as error:
            outbox.put((None, error))
        return int(ticket)


class _Crew:
    """The helpers of one caller at a time. Each gets the same block every time, which its cache may still hold."""

    def __init__(self) -> None:
        self.mailboxes = np.zeros((MOST_THREADS, _MAILBOX), np.int64)  # the first is the caller's
        self.frames = np.zeros((2, FRAME_WORDS), np.int64)
        self.helpers: list[_Helper] = []
        self.asleep: set[_Helper] = set()

    @classmethod
    def hire(cls, threads: int) -> "_Crew":
        try:
            crew = _idle.pop()
        except IndexError:
            crew = cls()
        for turn in range(len(crew.helpers) + 1, threads):
            crew.helpers.append(_Helper(crew.mailboxes[turn], crew.asleep, turn))
        return crew


_idle: list[_Crew] = []
_deputies: list[_Helper] = []  # idle ones, of those that stand in for a caller

if hasattr(os, "register_at_fork"):  # a child inherits the helpers but not their threads
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_deputies.clear)


def side_by_side(function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
    """`function(*call)` for each call, the first on this thread. No call may wait for another."""
    crew = _Crew.hire(len(calls))
    helpers = crew.helpers[: len(calls) - 1]
    try:
        for helper, call in zip(helpers, calls[1:], strict=True):
            helper.post(function, call)
        return [function(*calls[0]), *[helper.result() for helper in helpers]]
    finally:
        _idle.append(crew)


def packed_side_by_side(
    function: Callable[..., T], packer: Packer, cuts: Ints, turns: Sequence[tuple[Any, ...]], passes: int
) -> list[T]:
    """The kernel's `function(begin, end, *arguments)` between each two cuts, which are 64-bit.

    The passes take their arguments from one or two `turns` in rotation, which must have the same types.
    """
    threads = len(cuts) - 1
    results = np.empty(threads, packer.result or np.int64)
    crew = _Crew.hire(threads)
    try:
        for turn, arguments in enumerate(turns):
            entry = packer.pack(crew.frames[turn], packer.address, arguments)
        for helper in [*crew.asleep]:
            if helper.turn < threads:
                helper.wake()
        failed = _repeat(crew.mailboxes, entry, crew.frames[: len(turns)], passes, cuts, results.view(np.uint8), _YIELD)
    finally:
        _idle.append(crew)
    if failed:  # only a call from Python can raise the kernel's exception
        for block in itertools.pairwise(cuts.tolist()):
            function(*block, *turns[0])
        raise RuntimeError(f"The kernel {function.__name__} failed, and then did not. Please report this.")
    returned: list[Any] = [None] * threads if packer.result is None else results.tolist()
    return returned


def interruptibly(function: Callable[[], T]) -> T:
    """The call, made by a helper so that this thread can see Ctrl-C, which leaves it to finish unheeded."""
    try:
        deputy = _deputies.pop()
    except IndexError:
        deputy = _Helper(np.zeros(_MAILBOX, np.int64), set())
    try:
        deputy.post(contextvars.copy_context().run, (function,))
        result: T = deputy.wait()
        return result
    finally:
        _deputies.insert(0, deputy)


@kernel
def _repeat(
    mailboxes: Ints, entry: int, frames: Ints, passes: int, cuts: Ints, results: Array, yield_core: int
) -> bool:
    failed = False
    for i in range(passes):
        failed |= _share_out(mailboxes, entry, frames[i % len(frames)], cuts, results, yield_core)
    return failed


@inlined
def _share_out(mailboxes: Ints, entry: int, frame: Ints, cuts: Ints, results: Array, yield_core: int) -> bool:
    """Returns when every block is done, with whether any has failed."""
    threads, failed = len(cuts) - 1, False
    for i in range(threads):
        box = mailboxes[i]
        box[_ENTRY], box[_FRAME], box[_BEGIN], box[_END] = entry, signed_int(frame.ctypes.data), cuts[i], cuts[i + 1]
        box[_RESULT] = signed_int(results.ctypes.data) + i * (len(results) // threads)
        compare_and_swap(box, _STATE, _FREE, _OFFERED)
    for i in range(threads):
        if compare_and_swap(mailboxes[i], _STATE, _OFFERED, _FREE) < _TAKEN:
            _run_block(mailboxes[i])
    for i in range(threads):
        box, spins = mailboxes[i], 0
        while reread(box, _STATE) == _TAKEN:
            spins += 1
            if spins % _SPINS == 0:
                call_at(yield_core, 0, 0, 0, 0)
        box[_STATE] = _FREE
        failed |= box[_FAILED] != 0
    return failed


@inlined
def _run_block(box: Ints) -> None:
    box[_FAILED] = call_at(box[_ENTRY], box[_FRAME], box[_BEGIN], box[_END], box[_RESULT])


@kernel
def _signal_and_spin(
    box: Ints, signal: int, value: int, watched: int, wanted: int, linger: int, yield_core: int
) -> None:
    """Set one word, wait a short while for another to reach `wanted`, and then spin `linger` times more.

    A block that is offered meanwhile is run, and the wait begins anew.
    """
    box[signal], spins = value, 0
    while spins < _SPINS * _YIELDS and reread(box, watched) < wanted:
        spins += 1
        if reread(box, _STATE) == _OFFERED and compare_and_swap(box, _STATE, _OFFERED, _TAKEN) == _OFFERED:
            _run_block(box)
            compare_and_swap(box, _STATE, _TAKEN, _DONE)
            spins = 0
        elif spins % _SPINS == 0:
            call_at(yield_core, 0, 0, 0, 0)
    for _ in range(linger):
        reread(box, watched)
