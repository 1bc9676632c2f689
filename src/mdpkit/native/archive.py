"""The native file: an .npz of plain arrays, with a header in JSON. It holds no pickle, and is replaced whole."""

import contextlib
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.runtime.jit import Array
from mdpkit.runtime.memory import require_room

T = TypeVar("T")

VERSION = 4
_ZIP_LENGTHS = 26  # where an entry's header has the lengths of the two fields that follow it
_HEADER = "mdpkit"
_WRITE_BITS = 0o222
_READ_BYTES = 1 << 24  # at a time, to test a checksum; only speed rests on it
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, TypeError, ValueError, RuntimeError)


def check_writable(path: Path) -> None:
    folder = path.resolve().parent
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ModelError(f"{path}: cannot write there. Name a file in a folder that exists and is writable.")
    # A rename ignores the file's own permissions, and os.access lets root write anything.
    if path.exists() and not (path.stat().st_mode & _WRITE_BITS and os.access(path, os.W_OK)):
        raise ModelError(f"{path} is read-only. Name another file, or make this one writable.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of the file only once it is whole and on the disk."""
    check_writable(path)
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        if target.exists() and not target.is_file():  # a pipe or a device is written to, and never replaced
            yield target
            return
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        cause = error.strerror or str(error).partition("\n")[0]
        failure = OSError(f"{path} could not be written ({cause}). Make room, or name a file elsewhere.")
        failure.errno = error.errno
        raise failure from None
    finally:
        with contextlib.suppress(OSError):  # there may be no draft, or no folder
            draft.unlink()


def write_archive(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    """Arrays go in by their names, and all else into the header."""
    arrays: dict[str, Any] = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    others = {name: value for name, value in fields.items() if name not in arrays}
    header = {"version": VERSION, "kind": kind, "arrays": list(arrays)} | others
    arrays[_HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    assert not any(array.dtype.hasobject for array in arrays.values())
    # In NumPy 2.0, `np.savez` leaves its archive open if a write fails.
    with replacing(path) as draft, draft.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


class Archive:
    """An open .npz file. Whatever shows it to be damaged, while it is open, becomes one clear error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.push(self._explain)
            try:
                file = stack.enter_context(self.path.open("rb"))
            except OSError as error:
                raise ModelError(f"{self.path}: {error.strerror or error}. Check the path.") from None
            self.arrays: Any = stack.enter_context(np.lib.npyio.NpzFile(file, allow_pickle=False))
            self._header: dict[str, Any] = (
                json.loads(self.arrays[_HEADER].tobytes()) if _HEADER in self.arrays else {"kind": None}
            )
            if self._header["kind"] and not set(self._header["arrays"]) <= set(self.arrays):
                raise ValueError("an array is missing")
            self.kind: str | None = self._header["kind"]
            """None for arrays that mdpkit did not write."""
            if self.kind and self._header["version"] > VERSION:
                raise ModelError(
                    f"{self.path} has format version {self._header['version']}, and this mdpkit reads up to "
                    f"{VERSION}. Upgrade mdpkit."
                )
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._closing.__exit__(*exception)

    def __contains__(self, name: str) -> bool:
        return name in self._header or name in self.arrays

    def __getitem__(self, name: str) -> Any:
        return self._header[name] if name in self._header else self.arrays[name]

    def fields(self) -> dict[str, Any]:
        """All that `write_archive` was given."""
        names = [*self._header["arrays"], *self._header.keys() - {"version", "kind", "arrays"}]
        return {name: self[name] for name in names}

    def array(self, name: str, kinds: str, *shape: int) -> Array:
        """Checked to be of one of NumPy's kinds, and of this shape, where -1 stands for any length."""
        self.require_room_for(name)
        return self._checked(name, self.arrays[name], kinds, shape)

    def require_room_for(self, name: str) -> None:
        require_room(self.arrays.zip.getinfo(f"{name}.npy").file_size, f"Loading {self.path}")

    def mapped(self, name: str, kinds: str, length: int) -> Array:
        """The same, but left on the disk until it is used, and not checked against its checksum."""
        entry = self.arrays.zip.getinfo(f"{name}.npy")
        if entry.compress_type != zipfile.ZIP_STORED or not length:
            return self.array(name, kinds, length)
        with self.path.open("rb") as file:
            file.seek(entry.header_offset + _ZIP_LENGTHS)
            file.seek(sum(struct.unpack("<2H", file.read(4))), os.SEEK_CUR)
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            return self._checked(name, np.memmap(self.path, dtype, "r", file.tell(), shape), kinds, (length,))

    def verify(self, turn: int, turns: int) -> None:
        """Read every so many of the arrays through, largest first, which tests their checksums."""
        for entry in sorted(self.arrays.zip.infolist(), key=lambda entry: -entry.file_size)[turn::turns]:
            with self.arrays.zip.open(entry) as file:
                while file.read(_READ_BYTES):
                    pass

    def explaining(self, job: Callable[[], T]) -> T:
        """With any damage worded now, rather than when the file is closed."""
        with contextlib.ExitStack() as stack:
            stack.push(self._explain)
            return job()

    @staticmethod
    def _checked(name: str, array: Array, kinds: str, shape: tuple[int, ...]) -> Array:
        fits = array.ndim == len(shape) and all(want in (-1, got) for want, got in zip(shape, array.shape, strict=True))
        if array.dtype.kind not in kinds or not fits:
            raise ValueError(f"{name} has type {array.dtype} and shape {array.shape}")
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def _explain(self, _: Any, error: BaseException | None, __: Any) -> None:
        if isinstance(error, _DAMAGE) and not isinstance(error, ModelError):
            raise ModelError(
                f"{self.path} is cut off, damaged or not an .npz file ({error}). Copy it or save it again."
            ) from None
