"""Move a loop's arguments to a GPU, and run the loop there on many threads."""

import dataclasses
import enum
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock

from mdpkit.compiler import cache
from mdpkit.compiler.backend.arguments import Like, Own, flatten
from mdpkit.compiler.backend.entries import portable
from mdpkit.compiler.capture import Captured
from mdpkit.compiler.gpu import kernel
from mdpkit.compiler.shapes import digest_of
from mdpkit.errors import DeviceError
from mdpkit.runtime.jit import Array, Ints
from mdpkit.runtime.memory import empty
from mdpkit.runtime.sources import digest_of_sources

_NO_FAILURE = 2**62
_MOST_THREADS = 2**31 - 1024  # a thread's number has 32 bits, and the last block may be partly idle
_OPAQUE_POINTERS = 17  # the first version of LLVM that reads `kernel`'s text


class PerThread(enum.Enum):
    """Stands among a loop's arguments for what differs from thread to thread."""

    AT = enum.auto()
    """Where the loop notes its place, so that a failure can be traced."""
    BEGIN = enum.auto()
    END = enum.auto()
    STEP = enum.auto()


AT, BEGIN, END, STEP = PerThread
SHARE = BEGIN, END, STEP
"""The range of items that a thread goes through."""


class Failure(Exception):
    """A loop has raised. `position` is the least place at which it did."""

    def __init__(self, position: int) -> None:
        self.position = position


class _Kernel(NamedTuple):
    launch: Callable[[Sequence[Any]], None]
    results: list[str]
    """The dtype of each word that the loop returns."""


class Device:
    """The ints and bools within a tuple of arguments are compiled in, as a grid's shape should be. Others are not."""

    def __init__(self, card: Any) -> None:
        self.card = card
        self._kernels: dict[Any, _Kernel] = {}

    def put(self, thing: Any) -> Any:
        """A copy with all of its arrays on the card."""
        copies: dict[int, tuple[Array, Any]] = {}  # several functions may read one array

        def place(array: Array) -> tuple[Any, int]:
            if id(array) not in copies:
                copies[id(array)] = array, self.card.empty(array.shape, array.dtype)
                if array.size:
                    self.card.write(copies[id(array)][1], np.require(array, requirements="C"))
            copy = copies[id(array)][1]
            return copy, self.card.address(copy)

        def moved(part: Any) -> Any:
            if isinstance(part, Captured):
                part = part.moved(place)
                return dataclasses.replace(part, words=moved(part.words))
            return place(part)[0] if isinstance(part, np.ndarray) else _mapped(moved, part)

        return moved(thing)

    def get(self, array: Any) -> Array:
        out = empty(array.size, array.dtype).reshape(array.shape)
        if array.size:
            self.card.read(array, out)
        return out

    def each(self, loop: Callable[..., Any], n: int, *arguments: Any) -> None:
        """Begin the loop with a thread for each of n items. It must be known to raise nothing."""
        self._run(loop, n, n, arguments, None, keeps_results=False)

    def checked(self, loop: Callable[..., Any], n: int, *arguments: Any) -> None:
        """The same for a loop that may raise. Waits for it, and raises `Failure`."""
        flag = self.put(np.array([_NO_FAILURE]))
        self._run(loop, n, n, arguments, flag, keeps_results=False)
        self._raise_if_set(flag)

    def results(self, loop: Callable[..., Any], n: int, *arguments: Any) -> list[Array]:
        """Share n items among fewer threads. Returns each number that the loop returns, by thread, or raises."""
        flag = self.put(np.array([_NO_FAILURE]))
        rows, dtypes = self._run(loop, min(n, self.card.threads), n, arguments, flag, keeps_results=True)
        self._raise_if_set(flag)
        names = [str(k) for k in range(len(dtypes))]
        record = np.dtype({"names": names, "formats": dtypes, "itemsize": rows.strides[0]}, align=True)
        return [*map(self.get(rows).view(record)[:, 0].__getitem__, names)]

    def partial(self, loop: Callable[..., Any], threads: int, n: int, *arguments: Any) -> Any:
        """The same for a loop that returns floats and raises nothing. Its results stay on the card, in rows."""
        return self._run(loop, threads, n, arguments, None, keeps_results=True)[0]

    def _raise_if_set(self, flag: Ints) -> None:
        if (position := int(self.get(flag)[0])) != _NO_FAILURE:
            raise Failure(position)

    def _run(
        self, loop: Callable[..., Any], threads: int, n: int, arguments: Any, flag: Any, *, keeps_results: bool
    ) -> tuple[Any, list[str]]:
        if threads > _MOST_THREADS:
            raise DeviceError.no_room()
        call = _Call(self.card, n if keeps_results else None)
        for argument in arguments:
            call.add(argument, constant=False)
        key = loop, keeps_results, flag is None, *call.kinds, *call.words
        if key not in self._kernels:
            plan = kernel.Plan(tuple(call.words), keeps_results, checked=flag is not None)
            self._kernels[key] = self._compiled(loop, arguments, plan)
        launch, dtypes = self._kernels[key]
        rows = self.card.empty((threads, len(dtypes))) if keeps_results else None
        if threads:
            launch([threads, *(0 if x is None else self.card.address(x) for x in (flag, rows)), *call.parameters])
        return rows, dtypes

    def _compiled(self, loop: Callable[..., Any], arguments: tuple[Any, ...], plan: kernel.Plan) -> _Kernel:
        leaves: list[Any] = []
        layout = flatten(self._example(arguments), leaves)
        with global_compiler_lock:
            code = portable(loop, layout, leaves)
            name = digest_of((code.symbol, plan, self.card.target, digest_of_sources(__name__)))
            if (machine_code := cache.read(name)) is None:
                work = kernel.threaded(code.bitcode, code.symbol, len(code.results), plan, self.card.machine)
                machine_code = self.card.code_of(work)
                if code.lasting:
                    cache.write(name, machine_code)
            return _Kernel(self.card.load(machine_code, name), code.results)

    def _example(self, argument: Any) -> Any:
        """An argument of the same types, on the host."""
        if isinstance(argument, PerThread):
            return np.empty(1, np.int64) if argument is AT else 0
        if isinstance(argument, self.card.array_type):
            return np.empty((0,) * argument.ndim, argument.dtype)
        if isinstance(argument, Captured):
            return dataclasses.replace(argument, words=self._example(argument.words))
        return _mapped(self._example, argument)


def _mapped(function: Callable[[Any], Any], thing: Any) -> Any:
    """A tuple of its own type with the function applied to each member. Anything else stays as it is."""
    return getattr(thing, "_make", tuple)(map(function, thing)) if isinstance(thing, tuple) else thing


class _Call:
    """Arguments as the machine words that Numba passes. With `shared` items, the threads take them in turn."""

    def __init__(self, card: Any, shared: int | None) -> None:
        self._card, self._shared = card, shared
        self.kinds: list[Any] = []
        self.words: list[int | str | None] = []
        """As in `Plan`."""
        self.parameters: list[int | float] = []

    def add(self, argument: Any, *, constant: bool) -> None:
        kind = type(argument)
        if kind is self._card.array_type:
            self._add_array(argument)
        elif isinstance(argument, float):
            self._add_parameter(float(argument))
        elif kind is int or kind is bool:
            self.words.append(int(argument)) if constant else self._add_parameter(int(argument))
        elif kind is PerThread:
            self._add_own(argument)
        elif isinstance(argument, tuple):
            self.kinds.append(len(argument))
            for member in argument:
                self.add(member, constant=True)
        elif kind is Captured:
            self.kinds.append(argument.shape)
            self._add_array(argument.words)
        elif kind is Like or kind is Own or argument is None:
            self.kinds.append(argument)
        else:
            raise TypeError(f"A kernel cannot take a {kind.__name__}.")
        self.kinds.append(kind)

    def _add_parameter(self, value: float) -> None:
        self.words.append(None)
        self.parameters.append(value)

    def _add_array(self, array: Any) -> None:
        """Its owner, parent, size, item size, address, shape and strides. Only its first axis may vary in length."""
        self.kinds.append(array.dtype)
        length, *others = array.shape
        if array.size:
            self.words += 0, 0, None, array.itemsize, None, None, *others, *array.strides
            self.parameters += array.size, self._card.address(array), length
        else:
            self.words += 0, 0, 0, array.itemsize, 0, length, *others, *[0] * array.ndim

    def _add_own(self, argument: PerThread) -> None:
        if argument is AT:
            self.words += 0, 0, 1, 8, kernel.AT, 1, 8
        elif argument is BEGIN:
            self.words.append(kernel.THREAD)
        elif argument is STEP:
            self.words.append(1 if self._shared is None else kernel.THREADS)
        elif self._shared is None:
            self.words.append(kernel.NEXT_THREAD)
        else:
            self._add_parameter(self._shared)


def device() -> Device:
    """The GPU, or its simulator where Numba's variable asks for one. Raises `DeviceError` if there is none."""
    if binding.llvm_version_info[0] < _OPAQUE_POINTERS:
        raise DeviceError("A GPU needs Numba 0.62 or later. Upgrade it, or leave out device=.")
    return _device(simulated=os.environ.get("NUMBA_ENABLE_CUDASIM") == "1")


@functools.cache
def _device(*, simulated: bool) -> Device:
    if simulated:
        from mdpkit.compiler.gpu.simulator import SimulatedCard

        return Device(SimulatedCard())
    try:
        from mdpkit.compiler.gpu.card import Card
    except ImportError as error:
        raise DeviceError(
            "A GPU needs CuPy. Install mdpkit with its extra [cuda], or leave out device= to solve on the CPU."
        ) from error
    try:
        return Device(Card())
    except RuntimeError as error:
        raise DeviceError(
            f"No usable GPU was found ({error}). It takes an NVIDIA card and a driver for CUDA 13. "
            "Leave out device= to solve on the CPU."
        ) from error
