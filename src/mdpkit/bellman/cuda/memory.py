"""The GPU's copies of models' arrays, each kept for as long as the array itself."""

import weakref
from collections.abc import Sequence

import cupy as cp

from mdpkit.bellman.cuda.launch import DeviceArray
from mdpkit.model.errors import DeviceError
from mdpkit.runtime.jit import Array

_copies: dict[tuple[int, int], DeviceArray] = {}


def upload(arrays: Sequence[Array], workspace: int) -> list[DeviceArray]:
    """Each array on the GPU, with indices signed. Refuses at once unless they fit with `workspace` bytes to spare."""
    keys = [(cp.cuda.get_device_id(), id(array)) for array in arrays]
    needed = workspace + sum(array.nbytes for key, array in zip(keys, arrays, strict=True) if key not in _copies)
    if needed > _free_bytes():
        for other in set(_copies) - set(keys):
            _copies.pop(other, None)
        if needed > (free := _free_bytes()):
            raise DeviceError(
                f"The model needs {needed / 1e9:.3g} GB of GPU memory, and {free / 1e9:.3g} GB is free. "
                "Free some, or solve on the CPU."
            )
    return [_copy(key, array) for key, array in zip(keys, arrays, strict=True)]


def _copy(key: tuple[int, int], array: Array) -> DeviceArray:
    if (copy := _copies.get(key)) is None:
        source = array.view(f"i{array.itemsize}") if array.dtype.kind == "u" else array
        copy = cp.empty(source.shape, source.dtype)
        copy.set(source)  # cp.asarray would first pin a second copy in host memory
        _copies[key] = copy
        weakref.finalize(array, _copies.pop, key, None)
    return copy


def _free_bytes() -> int:
    pool = cp.get_default_memory_pool()
    free = int(cp.cuda.runtime.memGetInfo()[0] + pool.free_bytes())
    return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free
