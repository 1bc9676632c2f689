"""The cells of a file whose columns have types: Parquet, Arrow, or an array in NumPy's .npy."""

from pathlib import Path

import numpy as np
import polars as pl

from mdpkit.errors import ModelError
from mdpkit.io.tables import headers
from mdpkit.io.tables.headers import Cells, Header
from mdpkit.tables.columns import Wanted
from mdpkit.tables.encoding import as_series

_STREAM_START = b"\xff\xff\xff\xff"  # of Arrow's stream format; its file format begins with ARROW1


def read_names(path: Path, wanted: Wanted) -> list[str]:
    return _read(path, wanted, 0).columns


def read_cells(path: Path, wanted: Wanted) -> Cells:
    frame = _read(path, wanted)
    by_order = path.suffix.lower() == ".npy" or headers.fits_order(frame.columns, wanted)
    header = Header(0, list(wanted.order) if by_order else frame.columns, implied=by_order)
    columns, extras = headers.split(frame, header, wanted, headers.positions(header, wanted, str(path)))
    if frame.is_empty():
        raise ModelError(f"{path} has no rows. Add them.")
    columns = {role: as_series(column, role) for role, column in columns.items()}
    return Cells(columns, extras, lambda row: f"{path}, row {row}", typed=True)


def _read(path: Path, wanted: Wanted, n_rows: int | None = None) -> pl.DataFrame:
    suffix = path.suffix.lower()
    with path.open("rb", buffering=0) as file:  # Polars reads from the descriptor, which a buffer would move
        try:
            if suffix == ".parquet":
                return pl.read_parquet(file, n_rows=n_rows)
            if suffix != ".npy":
                is_stream = file.read(len(_STREAM_START)) == _STREAM_START
                file.seek(0)
                return pl.read_ipc_stream(file, n_rows=n_rows) if is_stream else pl.read_ipc(file, n_rows=n_rows)
            array = np.lib.format.read_array(file, allow_pickle=False)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            if "allow_pickle" in cause:
                raise ModelError(f"{path} holds objects, which are never read. Save np.stack(matrices).") from None
            raise ModelError(
                f"{path} is cut off, damaged or not a {suffix} file ({cause}). Copy it or save it again."
            ) from None
    if not wanted.order:
        raise ModelError(
            f"{path} has no names for its columns. If it holds transitions, name the file of payoffs in "
            "rewards= or costs=."
        )
    array = array[:, None] if array.ndim == 1 else array
    if array.dtype.kind not in "iuf" or array.shape[1:] != (len(wanted.order),):
        raise ModelError(
            f"{path} holds {array.dtype} in the shape {array.shape}. Give rows of numbers: {', '.join(wanted.order)}."
        )
    return pl.DataFrame(array.astype(array.dtype.newbyteorder("="), copy=False), list(wanted.order), orient="row")
