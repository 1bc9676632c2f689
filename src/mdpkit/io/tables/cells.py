"""Labels and numbers from the text of a table's cells."""

import functools
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl

from mdpkit.io.tables.headers import NUMERIC, Cells
from mdpkit.model.faults import Faults
from mdpkit.model.labels import Labels, label_array
from mdpkit.tables.encoding import factorized
from mdpkit.tables.table import rows_where

_WHOLE = r"^(0|-?[1-9][0-9]{0,17})(?:[.,]0{1,2})?$"  # 7 and 7.0, but not 007, which is a name
_TUPLE = re.compile(r"\((-?[0-9]{1,18}(?:, -?[0-9]{1,18})+|-?[0-9]{1,18}(?=,)),?\)")
_DEFUSED = r"^'('*\s*[=+\-@])"  # as `save` writes what a spreadsheet would run
_DATE = re.compile(r"[0-9]+[-/. ]+[A-Za-z]{3}|[A-Za-z]{3}[-/. ]+[0-9]+|[0-9]+([-/.])[0-9]+\1[0-9]+.*")
# A cell such as EUR, [0, 1], 0-1 or 1/h; but not an infinity, an error value, a truth value or n/a.
_UNIT = re.compile(
    r"(?i)(?![-+]?(inf|nan)|#|\ue000|true|false|n/?a$)(\D*|\[.*\]|\(?0\s*(-|–|\.\.+|to)\s*1\)?|\(?1/[a-z]+\)?)"
)
_MARKS = {",": "comma", ".": "point"}


def as_typed(text: str) -> int | str:
    """The label that a cell with this text stands for, where all labels are whole numbers."""
    return int(whole[1]) if (whole := re.match(_WHOLE, text)) else text


def as_tuple(label: object) -> tuple[int, ...] | None:
    """The whole numbers that `save` writes as this text."""
    parts = _TUPLE.fullmatch(label) if isinstance(label, str) else None
    if not parts:
        return None
    numbers = tuple(map(int, parts[1].split(",")))
    return numbers if str(numbers) == label else None


def with_tuples(labels: Labels) -> Labels:
    """As tuples, if each is the text of one."""
    if as_tuple(labels[0]) is None:
        return labels
    tuples = list(map(as_tuple, labels.array))
    return labels if None in tuples else Labels(labels.kind, label_array(tuples))


def read_labels(*columns: pl.Series, defused: bool) -> list[pl.Series]:
    """Columns that share their labels: as integers if all are whole numbers, else as an Enum of unpadded text."""
    if (numbers := _plain_numbers(columns)) is not None:
        return numbers
    cells, codes = factorized(pl.concat(columns))
    labels = unpadded(cells).str.replace(_DEFUSED, "$1") if defused else unpadded(cells)
    if labels.drop_nulls().str.contains(_WHOLE).all():
        labels = labels.str.extract(_WHOLE).cast(pl.Int64)
    else:
        if (labels.str.len_bytes() != labels.str.len_chars()).any():  # é may be one character or two
            labels = labels.to_frame("x").select(pl.first("x").over(pl.col("x").str.normalize("NFC"))).to_series()
        labels = labels.cast(pl.Enum(labels.drop_nulls().unique(maintain_order=True)))
    parts = pl.DataFrame({str(i): part for i, part in enumerate(np.split(codes.view(np.uint32), len(columns)))})
    return parts.select(pl.lit(labels).gather(pl.col(name)).alias(name) for name in parts.columns).get_columns()


def _plain_numbers(columns: tuple[pl.Series, ...]) -> list[pl.Series] | None:
    """The usual case, read without hashing: every cell is a small whole number with no sign, padding or leading 0."""
    if any(column.head(1).cast(pl.Int32, strict=False).has_nulls() for column in columns):
        return None
    frame = pl.DataFrame({str(i): column for i, column in enumerate(columns)})
    plain = pl.when((pl.all() >= "1") | (pl.all() == "0")).then(pl.all().cast(pl.Int32, strict=False))
    numbers = frame.lazy().select(plain).collect(engine="streaming").get_columns()
    return None if any(column.has_nulls() for column in numbers) else numbers


def without_units(cells: Cells, faults: Faults) -> Cells:
    """Report a row of units under the header. It is not skipped in silence, since % or k€ would scale the numbers."""
    first = [cells.columns[role][0] for role in NUMERIC if role in cells.columns]
    given = [cell for cell in first if cell is not None]
    if not given or len(cells.columns[next(iter(cells.columns))]) == 1:
        return cells
    if not all(isinstance(cell, str) and _UNIT.fullmatch(cell.strip()) for cell in given):
        return cells
    problem = f"this looks like a row of units, with {' and '.join(map(repr, given))} in place of numbers"
    faults.add("rows of units", [0], lambda row: f"{cells.locate(row)}: {problem}. Remove it, or give the numbers.")
    return cells.without_first_row()


def read_numbers(
    columns: dict[str, pl.Series], separator: str, locate: Callable[[int], str], faults: Faults
) -> dict[str, pl.Series]:
    """The columns of text, which share a decimal mark, as floats. Cells may also hold 1/3, 25% or 1,234.5."""
    columns = {role: column for role, column in columns.items() if column.dtype == pl.String}
    plain = {role: column.cast(pl.Float64, strict=False) for role, column in columns.items()}
    if separator != ";" and all(plain[role].null_count() == column.null_count() for role, column in columns.items()):
        return plain
    texts = {role: unpadded(column).str.replace_all("−", "-") for role, column in columns.items()}
    mark, refused = _decimal_mark(texts, separator, locate, faults)
    return {role: _parsed(text.set(refused[role], None), role, mark, locate, faults) for role, text in texts.items()}


def unpadded(cells: pl.Series) -> pl.Series:
    """Null where nothing is left. A reader leaves the quotes on a cell that begins with a space."""
    return cells.str.strip_chars().str.replace(r'^"(.*)"$', "$1").replace("", None)


def _decimal_mark(
    texts: dict[str, pl.Series], separator: str, locate: Callable[[int], str], faults: Faults
) -> tuple[str, dict[str, pl.Series]]:
    """The mark that the cells prove to be decimal, and masks of those that are reported as being at odds with it.

    1,234 and 1.234 prove nothing: they could be thousands.
    """
    proofs, doubts = {}, {}
    for role, text in texts.items():
        for mark in _MARKS:
            grouped = rf"^[^0-9.,]*[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+[^0-9.,]*$"
            doubts[role, mark] = text.str.contains(grouped).fill_null(False)
            last = text.str.contains(rf"\{mark}[^.,]*$") & ~text.str.contains(r"[A-DF-Za-df-z]|\..*\.[0-9]{4}$")
            proofs[role, mark] = last.fill_null(False) & ~doubts[role, mark]
    firsts = sorted((row, mark, role) for (role, mark), rows in proofs.items() for row in rows.arg_true().head(1))
    usual = "" if separator == ";" else "."  # beside semicolons, neither mark is the usual one
    decimal = firsts[0][1] if firsts else usual
    refused = {role: pl.repeat(False, len(text), eager=True) for role, text in texts.items()}

    def mixed(role: str, mark: str, row: int) -> str:
        proving_row, _, proving_role = firsts[0]
        example = texts[proving_role][proving_row]
        return f"{locate(row)}: {texts[role][row]} has another decimal mark than {example}. Use one."

    def ambiguous(role: str, mark: str, row: int) -> str:
        return (
            f"{locate(row)}: the {_MARKS[mark]} in {texts[role][row]} could mark decimals or thousands. "
            "Write thousands with no mark, and decimals with more or fewer than three digits."
        )

    commas_group = separator == "," and firsts and decimal == "."
    for word, masks in ((mixed, proofs), (ambiguous, {} if commas_group else doubts)):
        for (role, mark), rows in masks.items():
            if mark != decimal:
                faults.add("unreadable cells", rows_where(rows), functools.partial(word, role, mark), (locate, role))
                refused[role] |= rows
    return decimal or ".", refused


def _parsed(text: pl.Series, role: str, mark: str, locate: Callable[[int], str], faults: Faults) -> pl.Series:
    def word(row: int) -> str:
        cause = ", a date, as a spreadsheet makes of 1/3" if _DATE.fullmatch(text[row]) else ""
        return f"{locate(row)}: the {role} is {text[row]!r}{cause}. Give a number, such as 0.25, 1/4 or 25%."

    grouping = "." if mark == "," else ","
    bare = text.str.replace_all(rf"[\{grouping}\s'’]([0-9]{{3}})\b", "$1")
    bare = bare.zip_with(~text.str.contains(rf"[0-9]{{4}}[\{grouping}\s'’][0-9]|/"), text)
    bare = bare.str.replace(mark, ".", literal=True)
    numbers = bare.cast(pl.Float64, strict=False)
    others = bare.filter(numbers.is_null()).drop_nulls().unique()
    values = pl.Series([_worded(cell) for cell in others], dtype=pl.Float64)
    numbers = numbers.fill_null(bare.replace_strict(others, values, default=None, return_dtype=pl.Float64))
    faults.add("unreadable cells", rows_where(numbers.is_null() & text.is_not_null()), word, (locate, role))
    return numbers


def _worded(cell: str) -> float | None:
    """A fraction, a percentage or a sum of money, rounded once."""
    number = r"[0-9]{0,30}\.?[0-9]{1,30}"
    if money := re.fullmatch(rf"(\(|[-+]?)[$€£¥]?\s*(-?{number})\s*[$€£¥]?(\)?)", cell):
        opens, digits, closes = money.groups()
        if (opens == "(") != bool(closes) or (opens and digits.startswith("-")):
            return None
        return float(digits) * (-1 if opens in ("(", "-") else 1)
    if ratio := re.fullmatch(rf"([-+]?{number})\s*(?:%|/\s*({number}))", cell):
        divisor = Fraction(ratio[2] or 100)
        return float(Fraction(ratio[1]) / divisor) if divisor else None
    return None


def as_in_file(states: Any, labels: Labels) -> Any:
    """States named by their text, such as "7", as the labels that the same text became in the file."""
    if isinstance(states, Mapping):
        return {as_in_file(state, labels): value for state, value in states.items()}
    if isinstance(states, list):
        return [as_in_file(state, labels) for state in states]
    if isinstance(states, str) and states not in labels:
        parts = tuple(as_typed(part.strip()) for part in states.strip().removeprefix("(").removesuffix(")").split(","))
        return parts if parts in labels else as_typed(states)
    return states
