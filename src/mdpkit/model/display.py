"""Models and results as a line of summary over the first rows of a table, in a terminal or a notebook."""

import html
import math
from typing import TYPE_CHECKING, Any, ClassVar

from mdpkit.model.labels import to_pandas
from mdpkit.runtime.jit import Array

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

ROWS_SHOWN = 10


def printable(label: object) -> str:
    """Control characters in a label must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(label))


def counted(n: int, thing: str) -> str:
    return f"1 {thing}" if n == 1 else f"{n:,} {thing}s"


class Public:
    """Tab completion offers only the names that a class and its bases list in `_public`."""

    _public: ClassVar[tuple[str, ...]] = ()

    def __dir__(self) -> list[str]:
        names = {name for base in type(self).__mro__ for name in vars(base).get("_public", ())}
        if type(self).__module__.partition(".")[0] != "mdpkit":  # a user's subclass has names of its own
            names |= {*vars(self), *vars(type(self))}
        return sorted(names)


class Framed(Public):
    """One that has `to_frame`."""

    _public: ClassVar[tuple[str, ...]] = ("to_pandas",)

    def to_frame(self) -> "pl.DataFrame":
        raise NotImplementedError

    def to_pandas(self) -> "pd.DataFrame":
        """`to_frame()` as a pandas frame. It does not need pyarrow."""
        return to_pandas(self.to_frame())


class Tabular(Public):
    def head(self) -> tuple[dict[str, Array], int]:
        """The columns of the first rows, and how many rows there are."""
        raise NotImplementedError

    def __str__(self) -> str:
        cells, numeric, more = self._cells()
        widths = [max(map(len, column)) for column in cells]
        padded = [
            [cell.rjust(width) if right else cell.ljust(width) for cell in column]
            for column, width, right in zip(cells, widths, numeric, strict=True)
        ]
        lines = ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
        return "\n".join([repr(self), *lines, *filter(None, [more])])

    def _repr_html_(self) -> str:
        cells, _, more = self._cells()
        header, *rows = ([html.escape(cell) for cell in row] for row in zip(*cells, strict=True))
        body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
        table = f"<table><thead><tr><th>{'</th><th>'.join(header)}</th></tr></thead><tbody>{body}</tbody></table>"
        return f"<div><p>{html.escape(repr(self)[1:-1])}</p>{table}<p>{more}</p></div>"

    def _cells(self) -> tuple[list[list[str]], list[bool], str]:
        """The text of each column, whether each is numeric, and a note of the rows left out."""
        columns, count = self.head()
        cells = [[printable(name), *map(_cell, column.tolist())] for name, column in columns.items()]
        hidden = count - (len(cells[0]) - 1)
        numeric = [column.dtype.kind in "iuf" for column in columns.values()]
        return cells, numeric, f"... and {hidden:,} more" if hidden > 0 else ""


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.8g}" if isinstance(value, float) else printable(value)


def with_margin(centre: float, margin: float) -> str:
    """With as many digits as the margin warrants."""
    if not max(1e-9, 1e-7 * abs(centre)) < margin < 1e9:
        return f"{centre:.6g} ± {margin:.2g}"
    decimals = max(0, 1 - math.floor(math.log10(margin)))
    return f"{centre:.{decimals}f} ± {margin:.{decimals}f}"
