"""The cells of a sheet in an Excel or OpenDocument workbook."""

import contextlib
import functools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl

from mdpkit.errors import ModelError
from mdpkit.io.tables import formulas, headers
from mdpkit.io.tables.cells import read_numbers, without_units
from mdpkit.io.tables.headers import HEADER_ROWS, NUMERIC, Cells, Header
from mdpkit.model.faults import Faults
from mdpkit.tables.columns import Wanted
from mdpkit.tables.table import rows_where

_DATE = r"^\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d"  # as fastexcel spells one


def read_names(path: Path, wanted: Wanted, sheet: str | None) -> list[str]:
    with _opened(path) as book:
        return _find_sheet(book, path, wanted, sheet)[1].names


def read_cells(path: Path, wanted: Wanted, sheet: str | None, faults: Faults) -> Cells:
    with _opened(path) as book:
        name, header = _find_sheet(book, path, wanted, sheet)
        place = f"{path}, sheet {name!r}"
        above = header.row - 1 if header.implied else header.row
        roles = headers.positions(header, wanted, f"{place}, row {header.row}")
        text = _load(book, name, "string").slice(above)
        kept = headers.data_rows(text, roles)
        assert kept is not None
        rows = kept.arg_true() + above  # of the sheet, counted from 0
        if rows.is_empty():
            raise ModelError(f"{place} has a header but no rows. Add them.")
        if path.suffix.lower() == ".xls" and not kept.all():
            faults.note(
                f"{place}, row {above + (~kept).arg_true()[0] + 1} is skipped. In an .xls file, a row of error values "
                "such as #REF! looks blank. If it is one, correct it."
            )
        columns, extras = headers.split(text.filter(kept), header, wanted, roles)
        found = without_units(Cells(columns, extras, lambda row: f"{place}, row {rows[row] + 1}"), faults)
        columns, extras, locate = found.columns, found.extras, found.locate
        remaining = rows.tail(len(next(iter(columns.values()))))

        @functools.cache
        def loaded(kind: str) -> pl.DataFrame:
            return _load(book, name, kind)[remaining]

        numbers = {}
        for role, position in roles.items():
            cells = formulas.without_marks(columns[role], role, locate, faults)
            if cells.str.contains(_DATE).any():
                dates = loaded("datetime").to_series(position).is_not_null() & cells.str.contains(_DATE)
                faults.add("dates", rows_where(dates), functools.partial(_date, locate, role, cells), (locate, role))
                cells = cells.set(dates, None)
            # As text, a number is cut to nine decimals. Only numbers and truth values can be read as truth values.
            is_number = loaded("boolean").to_series(position).is_not_null() & ~cells.is_in(["true", "false"])
            exact = loaded("float").to_series(position).set(~is_number.fill_null(False), None)
            if role in NUMERIC:
                numbers[role] = exact
                columns[role] = cells.set(exact.is_not_null(), None)
            else:
                columns[role] = exact.cast(pl.String).zip_with((exact % 1 != 0).fill_null(False), cells)
    typed = read_numbers({role: columns[role] for role in numbers}, "", locate, faults)
    columns |= {role: numbers[role].fill_null(typed[role]) for role in numbers}
    return Cells(columns, {name: formulas.blanked(column) for name, column in extras.items()}, locate)


def _date(locate: Callable[[int], str], role: str, cells: pl.Series, row: int) -> str:
    return (
        f"{locate(row)}: the {role} is a date or a time, {cells[row].removesuffix(' 00:00:00')}, as a spreadsheet "
        "makes of entries such as 1/3 or 1-2. Format the cell as text, and type it again."
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[fastexcel.ExcelReader]:
    try:
        yield fastexcel.read_excel(formulas.with_marks(path.read_bytes()))
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).splitlines()[0]
        raise ModelError(
            f"{path} is damaged, has a password or is not a workbook ({cause}). Save it again as .xlsx."
        ) from None


def _load(book: fastexcel.ExcelReader, sheet: str, kind: Any, n_rows: int | None = None) -> pl.DataFrame:
    """From the sheet's first row, with null for a cell that is not of this kind."""
    return book.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=n_rows, dtypes=kind).to_polars()


def _find_sheet(book: fastexcel.ExcelReader, path: Path, wanted: Wanted, sheet: str | None) -> tuple[str, Header]:
    """The one sheet with all the wanted columns or, if there is none, the first that has some."""
    if sheet is not None and sheet not in book.sheet_names:
        raise ModelError(f"{path} has no sheet {sheet!r}. Choose from {', '.join(map(repr, book.sheet_names))}.")
    found = {}
    whole = []
    for name in book.sheet_names if sheet is None else [sheet]:
        top = enumerate(_load(book, name, "string", HEADER_ROWS).iter_rows(), 1)
        header = headers.find_header((Header(i, [(cell or "").strip() for cell in row]) for i, row in top), wanted)
        if header:
            found[name] = header
            with contextlib.suppress(ModelError):
                headers.positions(header, wanted, name)
                whole.append(name)
    if len(whole) > 1:
        raise ModelError(f"{path} has a table on the sheets {', '.join(map(repr, whole))}. Choose one with sheet=.")
    if not found:
        raise headers.no_header(path if sheet is None else f"{path}, sheet {sheet!r}", wanted)
    name = (whole or list(found))[0]
    return name, found[name]
