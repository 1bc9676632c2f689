"""All that only a real card can run: its memory, and launches. `simulator.py` stands in for it elsewhere."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike

from mdpkit.compiler.gpu import ptx
from mdpkit.compiler.gpu.kernel import Threaded
from mdpkit.errors import DeviceError
from mdpkit.runtime.jit import Array


@contextlib.contextmanager
def _worded() -> Iterator[None]:
    """CUDA's own errors, as when another process holds the card, become `DeviceError`."""
    try:
        yield
    except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        raise DeviceError(f"The GPU cannot be used ({error}). Leave out device= to solve on the CPU.") from error


class Card:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves. All work goes to its default stream, and so is done in order."""

    array_type = cupy.ndarray
    threads = 131_072
    """Enough to keep it busy."""

    def __init__(self) -> None:
        self._device = cupy.cuda.Device(0)
        capability = int(self._device.compute_capability)
        if capability < ptx.ARCHITECTURES[0]:
            raise RuntimeError(f"its compute capability is {capability / 10}, and 7.5 is the least that will do")
        architecture = max(each for each in ptx.ARCHITECTURES if each <= capability)
        self.target, self.machine = f"sm_{architecture}", ptx.target_machine(architecture)

    @_worded()
    def free_bytes(self) -> int:
        with self._device:
            return int(self._device.mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    @_worded()
    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> Any:
        try:
            with self._device, cupy.cuda.Stream.null:
                return cupy.empty(shape, dtype)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise DeviceError.no_room() from error

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    @_worded()
    def write(self, array: Any, values: Array) -> None:
        with self._device, cupy.cuda.Stream.null:
            array.set(values)

    @_worded()
    def read(self, array: Any, out: Array) -> None:
        with self._device, cupy.cuda.Stream.null:
            array.get(out=out)

    def code_of(self, work: Threaded) -> bytes:
        return ptx.ptx_of(work, self.machine).encode()

    @_worded()
    def load(self, code: bytes, name: str) -> Callable[[Sequence[Any]], None]:
        """The launch of a kernel, given its parameters. The first is the number of threads."""
        with tempfile.TemporaryDirectory() as folder, self._device:
            path = Path(folder, f"{name}.ptx")
            path.write_bytes(code)
            kernel = cupy.RawModule(path=str(path)).get_function("kernel")

        @_worded()
        def launch(parameters: Sequence[Any]) -> None:
            with self._device, cupy.cuda.Stream.null:
                kernel((-(-parameters[0] // ptx.BLOCK),), (ptx.BLOCK,), tuple(parameters))

        return launch
