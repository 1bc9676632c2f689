"""The folder where compiled code is kept between processes.

An entry's name is a digest of all that it depends on, so it is never out of date. It is written whole and then renamed,
and it carries a checksum. Any trouble with the folder costs only the time to compile.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
import tempfile
from pathlib import Path

import llvmlite
import numba
import numpy as np
import platformdirs
from llvmlite import binding

from mdpkit.compiler.shapes import digest_of
from mdpkit.runtime.sources import digest_of_sources

MOST_BYTES = 256 * 2**20
"""Beyond this, the entries that have gone unused for longest are deleted."""

_LEAST_BYTES = 4096  # that a file takes on disk
_CHECKSUM_BYTES = 32
_OURS = re.compile(r"[0-9a-f]{32}\.mdpkit\w*")  # nothing else in the folder is ever deleted


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        path = _path(key)
        data = path.read_bytes()
        if data[:_CHECKSUM_BYTES] == _checksum(path, data[_CHECKSUM_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return data[_CHECKSUM_BYTES:]
    return None


def write(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        path = _path(key)
        _make_room(path.parent, len(data))
        handle, temporary = tempfile.mkstemp(prefix=path.name, dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(path, data) + data)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _path(key: str) -> Path:
    """Raises `OSError` if there is no folder that only this user can write to, since its entries are run as code."""
    chosen = os.environ.get("MDPKIT_CACHE_DIR")
    if chosen == "":
        raise OSError("The cache is turned off.")
    folder = Path(chosen or platformdirs.user_cache_dir("mdpkit", appauthor=False), "compiled")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"Others can write to {folder}.")
    return folder / f"{digest_of((key, _installation()))}.mdpkit"


@functools.cache
def _installation() -> str:
    """All that machine code depends on, apart from what is compiled."""
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    processor = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    chosen = [getattr(numba.config, name, None) for name in ("CPU_NAME", "CPU_FEATURES", "USING_SVML", "BOUNDSCHECK")]
    return digest_of((versions, processor, settings, chosen, digest_of_sources("mdpkit.compiler.runner")))


def _make_room(folder: Path, size: int) -> None:
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another process may be deleting it
            if _OURS.fullmatch(path.name):
                status = path.stat()
                entries.append((status.st_mtime, max(status.st_size, _LEAST_BYTES), path))
    for _, taken, path in sorted(entries, reverse=True):
        size += taken
        if size > MOST_BYTES:
            path.unlink(missing_ok=True)
