"""The cells of delimited text, the way people and spreadsheets write it."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from mdpkit.errors import ModelError
from mdpkit.io.tables import headers
from mdpkit.io.tables.headers import HEADER_ROWS, NUMERIC, Cells, Header
from mdpkit.model.faults import Faults
from mdpkit.tables.columns import Wanted
from mdpkit.tables.table import rows_where

_SEPARATORS = ",;\t| "
_LONGEST_HEADER = 100_000  # characters, so that a file with no line ends is not read whole


def read_names(path: Path, wanted: Wanted) -> list[str]:
    with _as_utf8(path):
        return _find_header(path, wanted)[0].names


def read_cells(path: Path, wanted: Wanted, faults: Faults) -> Cells:
    with _as_utf8(path):
        header, line_end = _find_header(path, wanted)
        roles = headers.positions(header, wanted, f"{path}, line {header.row}")
        frame = _read(path, header, line_end, [roles[role] for role in NUMERIC if role in roles])
    whole = frame
    kept = headers.data_rows(whole, roles)
    frame = whole if kept is None else whole.filter(kept)

    def locate(row: int) -> str:
        return f"{path}, line {_line_of(path, header, whole, row if kept is None else kept.arg_true()[row])}"

    if frame.is_empty():
        raise ModelError(f"{path} has a header but no rows. Add them.")
    faults.add(
        "rows with too many cells",
        rows_where(headers.is_filled(frame["beyond"])),
        lambda row: (
            f"{locate(row)}: more cells than the header's {len(header.names)}. "
            f"Put quotes around any cell that contains {header.separator!r}."
        ),
    )
    whole_row = rf"\n(.*{re.escape(header.separator)}){{{len(roles) - 1}}}"
    for position in sorted(set(range(frame.width)) - set(roles.values())):  # such as notes with ditto marks
        column = frame.to_series(position)
        if column.null_count() < len(frame):
            faults.add(
                "stray quotation marks",
                rows_where(column.str.contains(whole_row)),
                lambda row: f"{locate(row)}: a quotation mark opens a cell that takes in further rows. Remove it.",
            )
    columns, extras = headers.split(frame, header, wanted, roles)
    return Cells(columns, extras, locate, header.separator)


@contextlib.contextmanager
def _as_utf8(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise ModelError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None


def _find_header(path: Path, wanted: Wanted) -> tuple[Header, str]:
    """With the character that ends a line."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = [file.readline(_LONGEST_HEADER) for _ in range(HEADER_ROWS)]
    rows = (
        Header(number, [name.strip() for name in next(csv.reader([line], delimiter=separator), [])], separator)
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
    )
    header = headers.find_header(rows, wanted)
    if header is None:
        raise headers.no_header(path, wanted)
    return header, "\r" if lines[header.row - 1].endswith("\r") else "\n"


def _read(path: Path, header: Header, line_end: str, numeric: list[int]) -> pl.DataFrame:
    """The records as text, with any cell `beyond` the last named one; `numeric` columns as floats, if all are plain."""

    def read(floats: list[int]) -> pl.DataFrame:
        width = max(position for position, name in enumerate(header.names) if name) + 1
        return pl.read_csv(
            path,
            has_header=False,
            skip_lines=header.row - 1,
            skip_rows_after_header=int(not header.implied),
            separator=header.separator,
            eol_char=line_end,
            schema={str(i): pl.Float64 if i in floats else pl.String for i in range(width)} | {"beyond": pl.String},
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
            glob=False,
        )

    if numeric and header.separator != ";":  # beside semicolons, the point in 1.200 may mark thousands
        with contextlib.suppress(pl.exceptions.PolarsError):
            return read(numeric)
    try:
        return read([])
    except pl.exceptions.PolarsError:
        raise ModelError(
            f"{path}, line {_broken_line(path, header)}: a quotation mark is out of place. "
            'Put quotes around the whole cell, and double any inside it: "5"" pipe".'
        ) from None


def _line_of(path: Path, header: Header, frame: pl.DataFrame, record: int) -> int:
    """Where a record begins; quoted cells may span lines."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(itertools.islice(file, header.row - 1, None), delimiter=header.separator)
        with contextlib.suppress(csv.Error):  # a cell past the module's size limit
            next(reader)
    breaks = frame.head(record).select(pl.col(pl.String).str.count_matches("\n", literal=True).sum()).row(0)
    return header.row + (0 if header.implied else reader.line_num) + record + int(sum(breaks))


def _broken_line(path: Path, header: Header) -> int:
    """The first line with a lone quotation mark. Text that is not UTF-8 raises here, as it does in the header."""
    with path.open(encoding="utf-8-sig") as file:
        odd = [number for number, line in enumerate(file, 1) if number >= header.row and line.count('"') % 2]
    return odd[0] if odd else header.row
