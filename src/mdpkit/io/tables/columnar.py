"""The cells of a file whose columns have types: Parquet, Arrow, or an array in NumPy's .npy."""

from pathlib import Path

import numpy as np
import polars as pl

from mdpkit.errors import ModelError
from mdpkit.io.tables import headers
from mdpkit.io.tables.headers import Cells, Header
from mdpkit.tables.columns import Wanted
from mdpkit.tables.encoding import as_series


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
    with path.open("rb") as file:
        try:
            if suffix != ".npy":
                return (
                    pl.read_parquet(file, n_rows=n_rows) if suffix == ".parquet" else pl.read_ipc(file, n_rows=n_rows)
                )
            array = np.lib.format.read_array(file, allow_pickle=False)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ModelError(
                f"{path} is cut off, damaged or not a {suffix} file ({cause}). Copy it or save it again."
            ) from None
    if not wanted.order:
        raise ModelError(
            f"{path} has no names for its columns. If it holds MDPSolver's transitions, name the second file in "
            "rewards= or costs=. Save other arrays together in an .npz file."
        )
    if array.dtype.kind not in "iuf" or array.shape[1:] != (len(wanted.order),):
        raise ModelError(
            f"{path} holds {array.dtype} in the shape {array.shape}. Give rows of numbers: {', '.join(wanted.order)}."
        )
    return pl.DataFrame(array.astype(array.dtype.newbyteorder("="), copy=False), list(wanted.order), orient="row")
