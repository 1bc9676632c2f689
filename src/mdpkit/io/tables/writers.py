"""A frame as a file. Labels stay text in every format."""

import contextlib
import io
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

from mdpkit.errors import ModelError

# Excel's limits
_SHEET_ROWS = 1_048_575  # below a header
_CELL_LENGTH = 32_767
_CELL_DIGITS = 15

_COLUMN_WIDTH = 14  # characters


def write_delimited(frame: pl.DataFrame, path: Path, separator: str) -> None:
    """A label or a name that a spreadsheet would run as a formula gets a leading apostrophe."""
    frame = _with_text(frame)
    frame = frame.with_columns(_defused(column) for column in frame if column.dtype == pl.String)
    frame.columns = _defused(pl.Series(frame.columns)).to_list()
    # Spreadsheets read accented text as UTF-8 only after a byte order mark.
    accented = any(column.str.contains(r"[^\x00-\x7f]").any() for column in frame if column.dtype == pl.String)
    frame.write_csv(path, separator=separator, include_bom=accented or not "".join(frame.columns).isascii())


def write_workbook(
    frame: pl.DataFrame, path: Path, pivots: Callable[[pl.DataFrame], dict[str, pl.DataFrame]] = lambda _: {}
) -> None:
    """`pivots` makes further sheets of the frame."""
    frame = _with_text(frame)
    check_sheet_rows(len(frame))
    too_long = any((column.str.len_chars() > _CELL_LENGTH).any() for column in frame if column.dtype == pl.String)
    if too_long:
        raise ModelError(f"A sheet's cell holds {_CELL_LENGTH:,} characters. Save it as .parquet or .csv.")
    frame = frame.with_columns(
        column.cast(pl.String)
        for column in frame
        if column.dtype.is_integer() and (column.cast(pl.Float64).abs() >= 10**_CELL_DIGITS).any()
    )
    path.write_bytes(_workbook({"Sheet1": frame} | pivots(frame)))


def _workbook(frames: dict[str, pl.DataFrame]) -> bytes:
    """Zipped in memory, since xlsxwriter leaves its own zip file open when a disk fills."""
    import xlsxwriter

    zipped = io.BytesIO()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        book = xlsxwriter.Workbook(zipped, {"constant_memory": True, "tmpdir": scratch})
        try:
            for name, frame in frames.items():
                _fill(book.add_worksheet(name), frame, book.add_format({"bold": True}))
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None  # the OSError that it wraps
        finally:
            for sheet in book.worksheets():
                with contextlib.suppress(OSError):
                    sheet.row_data_fh.close()  # its scratch file, which a failure leaves open
    return zipped.getvalue()


def _fill(sheet: Any, frame: pl.DataFrame, bold: Any) -> None:
    sheet.add_write_handler(str, lambda _, *cell: sheet.write_string(*cell))  # never as a formula or a link
    sheet.add_write_handler(float, _write_infinity)
    sheet.freeze_panes(1, 0)
    sheet.set_column(0, frame.width - 1, _COLUMN_WIDTH)
    sheet.write_row(0, 0, frame.columns, bold)
    for number, row in enumerate(frame.iter_rows(), 1):
        sheet.write_row(number, 0, row)


def check_sheet_rows(count: int) -> None:
    if count > _SHEET_ROWS:
        raise ModelError(f"A sheet holds {_SHEET_ROWS:,} rows, not {count:,}. Save it as .parquet or .csv.")


def write_parquet(frame: pl.DataFrame, path: Path) -> None:
    _with_text(frame).write_parquet(path)


def write_arrow(frame: pl.DataFrame, path: Path) -> None:
    _with_text(frame).write_ipc(path)


def _with_text(frame: pl.DataFrame) -> pl.DataFrame:
    """Labels of mixed or other types, as their text."""
    return frame.with_columns(
        pl.Series(column.name, [None if cell is None else str(cell) for cell in column.to_list()], pl.String)
        for column in frame
        if column.dtype == pl.Object
    )


def _defused(text: pl.Series) -> pl.Series:
    runs = text.str.contains(r"^'*\s*[=+\-@]|^[\t\r]") & ~text.str.contains(r"^-[0-9]*\.?[0-9]+$")
    return ("'" + text).zip_with(runs.fill_null(False), text).alias(text.name)


def _write_infinity(sheet: Any, row: int, column: int, number: float, *style: Any) -> Any:
    """As text, since a sheet has no such number. None leaves a finite one to the usual writer."""
    return None if math.isfinite(number) else sheet.write_string(row, column, str(number), *style)
