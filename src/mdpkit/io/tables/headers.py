"""The header among the opening rows of a file or a sheet, and the cells below it."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from mdpkit.errors import ModelError
from mdpkit.tables.columns import TIMED, Wanted

HEADER_ROWS = 100
"""How far down the header may stand."""

NUMERIC = ("probability", "reward", "cost", *TIMED)
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?")
_TOTAL = r"(?i)^\s*((grand|sub)[ -]?)?(totals?|sums?|summe|gesamt|totale|totaal|average|mean|Σ)\s*:?\s*$"
_MODEL_COLUMNS = 5  # a row that names this many is the header, and the search can stop


class Header(NamedTuple):
    row: int
    """Counted from 1."""
    names: list[str]
    separator: str = ""
    implied: bool = False
    """Whether `row` is already the first of the data, and the names come from the order of the columns."""


class Cells(NamedTuple):
    columns: dict[str, pl.Series]
    """By role."""
    extras: dict[str, pl.Series]
    """The named columns without a role."""
    locate: Callable[[int], str]
    """Where a row stands in the file."""
    separator: str = ""
    """Of a text file."""
    typed: bool = False
    """Whether the format tells a label that is text from one that is a number."""

    def without_first_row(self) -> "Cells":
        columns = {role: column[1:] for role, column in self.columns.items()}
        extras = {name: column[1:] for name, column in self.extras.items()}
        return self._replace(columns=columns, extras=extras, locate=lambda row: self.locate(row + 1))


def find_header(rows: Iterable[Header], wanted: Wanted) -> Header | None:
    """The first row that names the most columns; or the first of numbers, if their order can stand for names."""
    best = numbers = None
    most = 0 if len(wanted.order) == 1 else 1  # one known name proves nothing, unless only one is wanted
    for header in rows:
        roles = [wanted.role(name) for name in header.names]
        known = len(set(roles) - {None})
        if known > most and (header.separator != " " or None not in roles):  # a title has spaces too
            best, most = header, known
        filled = [name for name in header.names if name]
        is_split = not re.search("[;\t]", "".join(filled))  # or else the comma of 0;0,5 would pass for the separator
        if not numbers and is_split and len(filled) == len(wanted.order) and any(map(_NUMBER.fullmatch, filled)):
            order = iter(wanted.order)
            numbers = header._replace(names=[name and next(order) for name in header.names], implied=True)
        if most >= _MODEL_COLUMNS:
            break
    if numbers and (best is None or (most < len(wanted.order) and fits_order(best.names, wanted))):
        return numbers
    return best


def fits_order(names: Sequence[str], wanted: Wanted) -> bool:
    """Whether there is a column for each place in the order, and no name says otherwise."""
    roles = [wanted.role(name) for name in names if name]
    return len(roles) == len(wanted.order) and all(map(lambda role, due: role in (None, due), roles, wanted.order))


def positions(header: Header, wanted: Wanted, place: str) -> dict[str, int]:
    if header.implied:
        return {name: position for position, name in enumerate(header.names) if name}
    return wanted.positions(header.names, f"{place}: the header")


def no_header(place: object, wanted: Wanted) -> ModelError:
    return ModelError(f"{place}: found no header in the first {HEADER_ROWS} lines. {wanted.advice}")


def split(
    frame: pl.DataFrame, header: Header, wanted: Wanted, roles: dict[str, int]
) -> tuple[dict[str, pl.Series], dict[str, pl.Series]]:
    """The columns by role, and the extra ones by name."""
    named = [] if header.implied else zip(header.names, frame, strict=False)
    extras = {name: column for name, column in named if name and wanted.role(name) is None}
    return {role: frame.to_series(position) for role, position in roles.items()}, extras


def data_rows(frame: pl.DataFrame, roles: Mapping[str, int]) -> pl.Series | None:
    """A mask of the rows that are neither blank nor totals, or None if all are so.

    A total has a word such as "Total" in some cell, a blank label and no real one, so it is never a valid row.
    """
    kept = _filled_rows(frame)
    labels = [frame.to_series(position) for role, position in roles.items() if role not in NUMERIC]
    if not any(column.has_nulls() for column in labels):
        return kept
    suspects = functools.reduce(operator.or_, (column.is_null() for column in labels)).arg_true()
    says_total = {
        column.name: column.cast(pl.String).str.contains(_TOTAL).fill_null(False) for column in frame[suspects]
    }
    is_total = functools.reduce(operator.or_, says_total.values())
    for column in labels:
        is_total &= says_total[column.name] | ~is_filled(column[suspects])
    kept = pl.repeat(True, len(frame), eager=True) if kept is None else kept
    return kept.scatter(suspects.filter(is_total), False)


def _filled_rows(frame: pl.DataFrame) -> pl.Series | None:
    """A mask of the rows that are not blank, or None if none is."""
    numbers = [column for column in frame if column.dtype != pl.String]
    if any(not column.has_nulls() for column in numbers):
        return None
    filled = numbers[0].is_not_null() if numbers else is_filled(frame.to_series())
    doubtful = (~filled).arg_true()
    rows = frame[doubtful]
    return filled.scatter(doubtful, rows.select(pl.any_horizontal(map(is_filled, rows))).to_series())


def is_filled(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String or cells.null_count() == len(cells):
        return cells.is_not_null()
    return (cells.str.strip_chars() != "").fill_null(False)
