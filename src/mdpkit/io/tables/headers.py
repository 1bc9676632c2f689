"""The header among the opening rows of a file or a sheet, and the cells below it."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import polars as pl

from mdpkit.errors import ModelError
from mdpkit.tables.columns import Wanted

HEADER_ROWS = 100
"""How far down the header may stand."""

NUMERIC = ("probability", "reward", "cost")
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?")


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
    gap: str = "missing"
    """What a cell without a value may be."""


def find_header(rows: Iterable[Header], wanted: Wanted) -> Header | None:
    """The first row that names the most columns; or the first of numbers, if their order can stand for names."""
    best, most, numbers = None, 1, None
    for header in rows:
        roles = [wanted.role(name) for name in header.names]
        known = len(set(roles) - {None})
        if known > most and (header.separator != " " or None not in roles):  # a title has spaces too
            best, most = header, known
        filled = [name for name in header.names if name]
        if not numbers and filled and len(filled) == len(wanted.order) and any(map(_NUMBER.fullmatch, filled)):
            order = iter(wanted.order)
            numbers = header._replace(names=[name and next(order) for name in header.names], implied=True)
        if most >= 5:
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


def filled_rows(frame: pl.DataFrame) -> pl.Series | None:
    """A mask of the rows that are not blank, or None if none is."""
    numbers = [column for column in frame if column.dtype != pl.String]
    if any(not column.has_nulls() for column in numbers):
        return None
    filled = numbers[0].is_not_null() if numbers else is_filled(frame.to_series())
    doubtful = (~filled).arg_true()
    return filled.scatter(
        doubtful, frame[doubtful].select(pl.any_horizontal(map(is_filled, frame[doubtful]))).to_series()
    )


def is_filled(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String or cells.null_count() == len(cells):
        return cells.is_not_null()
    return (cells.str.strip_chars() != "").fill_null(False)
