"""`save`, which chooses the format by the file's suffix."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import polars as pl

from mdpkit.errors import ModelError
from mdpkit.io import native
from mdpkit.io.tables.pivots import pivots_of
from mdpkit.io.tables.writers import write_arrow, write_delimited, write_parquet, write_workbook
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.native.archive import check_writable, replacing
from mdpkit.results.horizon import HorizonSolution
from mdpkit.simulation.shares import visits
from mdpkit.simulation.simulation import Simulation
from mdpkit.tables.forks import fork_safe

_WRITERS: dict[str, Callable[[pl.DataFrame, Path], None]] = {
    ".csv": partial(write_delimited, separator=","),
    ".tsv": partial(write_delimited, separator="\t"),
    ".xlsx": write_workbook,
    ".parquet": write_parquet,
    ".arrow": write_arrow,
}


class Savable(Protocol):
    """A stored model, or any result."""

    def to_frame(self) -> pl.DataFrame: ...


def save(
    obj: Savable | pl.DataFrame,
    path: str | os.PathLike[str],
    *,
    visited: bool = False,
    pivot: Sequence[str] | None = None,
) -> None:
    """Write a stored model or a result. A file is replaced whole or not at all, and a read-only file never is.

    A write that fails, as on a full disk, raises an `OSError` that names the file.

    Args:
        obj: A stored model, a result, or a Polars frame such as `sweep` and `visits` return.
        path: An .npz file holds a model, a solution, an evaluation, a fit, a plan or a learning run, and
            `load` gives it back. A .csv, .tsv, .xlsx, .parquet or .arrow file holds the `to_frame()` of a model or of
            any result.
        visited: Whether a table keeps to the states that the policy visits, with their shares, as `visits` does.
        pivot: Two fields of the state. A workbook gets further sheets of the actions and the values, with the first
            down and the second across. It gets them anyway if the state has just two fields.

    Example:
        >>> mk.save(mk.solve(mk.load("examples/machine.csv", discount=0.95)), "best.npz")
        >>> mk.load("best.npz").action("Broken")
        'replace'
    """
    if isinstance(obj, Model):
        raise TypeError("A Model is code, which a file does not hold. Save mk.tabulate(model).")
    is_frame = isinstance(obj, pl.DataFrame)
    if not is_frame and not (hasattr(obj, "to_frame") and type(obj).__module__.startswith("mdpkit.")):
        raise TypeError(f"save takes a stored model or a result, such as that of solve, not a {type(obj).__name__}.")
    path = Path(path)
    check_destination(path, table_only=visited or is_frame)
    if pivot is not None and path.suffix.lower() != ".xlsx":
        raise ModelError("pivot is for a workbook. Name an .xlsx file, or leave it out.")
    if path.suffix.lower() == ".npz":
        native.write(obj, path)
        return
    frame = visits(obj) if visited else obj if isinstance(obj, pl.DataFrame) else obj.to_frame()  # type: ignore[arg-type]
    has_gaps = isinstance(obj, HorizonSolution) and not visited  # its rows are only the changes
    _write_table(frame, path, pivot, pivoted=pivot is not None or not (has_gaps or isinstance(obj, MDP | Simulation)))


@fork_safe
def _write_table(frame: pl.DataFrame, path: Path, pivot: Sequence[str] | None, *, pivoted: bool) -> None:
    write = _WRITERS[path.suffix.lower()]
    if write is write_workbook and pivoted:
        write = partial(write_workbook, pivots=partial(pivots_of, pivot=pivot))
    with replacing(path) as draft:
        try:
            write(frame, draft)
        except pl.exceptions.ComputeError as error:  # as Polars reports a full disk in some formats
            raise OSError(str(error).rpartition("IO error: ")[2]) from None


def check_destination(path: Path, *, table_only: bool = False) -> None:
    """Refuse a path that `save` could not write, so that no long solve is wasted on it."""
    suffixes = [*_WRITERS] if table_only else [*_WRITERS, ".npz"]
    if path.suffix.lower() not in suffixes:
        raise ModelError(f"{path}: cannot write this kind of file. Use one of {', '.join(suffixes)}.")
    check_writable(path)
