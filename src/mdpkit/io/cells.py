"""Labels and numbers from the text of a table's cells."""

import re
from collections.abc import Callable
from fractions import Fraction

import polars as pl

from mdpkit.model.errors import ModelError

_WHOLE = r"^(0|-?[1-9][0-9]{0,17})(?:[.,]0{1,2})?$"  # 7 and 7.0, but not 007, which is a name
_MARKS = {",": "comma", ".": "point"}


def as_typed(text: str) -> int | str:
    """The label that a cell with this text stands for, where all labels are whole numbers."""
    return int(whole[1]) if (whole := re.match(_WHOLE, text)) else text


def read_labels(*columns: pl.Series) -> list[pl.Series]:
    """Columns that share their labels: as integers if all are whole numbers, else as text without padding."""
    distinct = pl.concat(columns).drop_nulls().unique()
    labels = unpadded(distinct)
    if labels.drop_nulls().str.contains(_WHOLE).all():
        labels = labels.str.extract(_WHOLE).cast(pl.Int64)
    elif labels.equals(distinct):
        return list(columns)
    return [column.replace_strict(distinct, labels, default=None, return_dtype=labels.dtype) for column in columns]


def read_numbers(columns: dict[str, pl.Series], separator: str, locate: Callable[[int], str]) -> dict[str, pl.Series]:
    """Columns that share a decimal mark, as floats. Besides decimals, cells may hold 1/3, 25% or 1,234.5."""
    plain = {role: column.cast(pl.Float64, strict=False) for role, column in columns.items()}
    if separator != ";" and all(plain[role].null_count() == column.null_count() for role, column in columns.items()):
        return plain
    texts = {role: unpadded(column).str.replace_all("−", "-") for role, column in columns.items()}
    mark = _decimal_mark(texts, separator, locate)
    return {role: _parsed(text, role, mark, locate) for role, text in texts.items()}


def unpadded(cells: pl.Series) -> pl.Series:
    """Null where nothing is left. A reader leaves the quotes on a cell that begins with a space."""
    return cells.str.strip_chars().str.replace(r'^"(.*)"$', "$1").replace("", None)


def _decimal_mark(texts: dict[str, pl.Series], separator: str, locate: Callable[[int], str]) -> str:
    """The mark that the cells prove to be decimal. 1,234 and 1.234 prove nothing: they could be thousands."""
    proven: dict[str, tuple[int, str]] = {}
    doubtful: dict[str, tuple[int, str]] = {}
    for text in texts.values():
        for mark in _MARKS:
            last = text.str.contains(rf"\{mark}[^.,]*$")
            grouped = text.str.contains(rf"^[^0-9.,]*[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+[^0-9.,]*$")
            for found, rows in ((proven, last & ~grouped), (doubtful, grouped)):
                for row in rows.arg_true().head(1):
                    found.setdefault(mark, (row, text[row]))
    if len(proven) == 2:
        row, cell = max(proven.values())
        raise ModelError(f"{locate(row)}: {cell} has another decimal mark than {min(proven.values())[1]}. Use one.")
    mark = next(iter(proven), "." if separator != ";" else "")
    for other, (row, cell) in doubtful.items():
        if other != mark and not (separator == "," and proven.keys() == {"."}):
            raise ModelError(
                f"{locate(row)}: the {_MARKS[other]} in {cell} could mark decimals or thousands. "
                "Write thousands with no mark, and decimals with more or fewer than three digits."
            )
    return mark or "."


def _parsed(text: pl.Series, role: str, mark: str, locate: Callable[[int], str]) -> pl.Series:
    grouping = "." if mark == "," else ","
    bare = text.str.replace_all(rf"[\{grouping}\s'’]([0-9]{{3}})\b", "$1")
    bare = bare.zip_with(~text.str.contains(rf"[0-9]{{4}}[\{grouping}\s'’][0-9]|/"), text)
    bare = bare.str.replace(mark, ".", literal=True)
    numbers = bare.cast(pl.Float64, strict=False)
    others = bare.filter(numbers.is_null()).drop_nulls().unique(maintain_order=True)
    values = []
    for cell in others:
        if (value := _worded(cell)) is None:
            row = (bare == cell).arg_true()[0]
            raise ModelError(f"{locate(row)}: the {role} is {text[row]!r}. Give a number, such as 0.25, 1/4 or 25%.")
        values.append(value)
    return numbers.fill_null(bare.replace_strict(others, values, default=None, return_dtype=pl.Float64))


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
