"""Choose the operator for a model and a device."""

import contextlib
from collections.abc import Iterator

from mdpkit.bellman.implicit.operator import ImplicitOperator
from mdpkit.bellman.operator import Operator
from mdpkit.bellman.stored.operator import StoredOperator
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.errors import DeviceError
from mdpkit.model.functions.implicit import Implicit
from mdpkit.model.mdp import MDP


@contextlib.contextmanager
def operator_on(device: str, mdp: Enumerated, threads: int | None) -> Iterator[Operator]:
    if not isinstance(mdp, MDP):
        assert isinstance(mdp, Implicit)
        yield ImplicitOperator(mdp, threads)
    elif device == "cpu":
        yield StoredOperator(mdp, threads)
    else:
        from cupy.cuda.memory import OutOfMemoryError

        from mdpkit.bellman.cuda.operator import CudaOperator

        try:
            yield CudaOperator(mdp)
        except OutOfMemoryError as error:
            raise DeviceError(f"The GPU ran out of memory. Free some, or solve on the CPU. ({error})") from None


def check_device(device: str) -> None:
    if device == "cpu":
        return
    if device != "cuda":
        raise ValueError(f'There is no device {device!r}. Choose "cpu" or "cuda".')
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            f"Solving on a GPU needs CuPy ({error}). Install mdpkit with its cuda12 or cuda13 extra, "
            "whichever nvidia-smi reports, or solve on the CPU."
        ) from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(f"Found no usable NVIDIA GPU ({error}). Check nvidia-smi, or solve on the CPU.") from None
