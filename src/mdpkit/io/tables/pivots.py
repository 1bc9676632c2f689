"""A result's actions and values as tables with one field down and another across."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from mdpkit.errors import ModelError
from mdpkit.model.labels import Labels, label_array

_SHEET_COLUMNS = 16_384  # Excel's limit
_SPARSEST = 20  # cells for each state, beyond which a pivot is mostly blank and is made only if it is asked for
_LONGEST_NAME = 31  # of a sheet


def pivots_of(frame: pl.DataFrame, pivot: Sequence[str] | None) -> dict[str, pl.DataFrame]:
    """By the name of their sheet. Unless `pivot` names two fields, there are some only if the frame has just two.

    The fields are the columns before the action or the value. Any further ones go down the side too.
    """
    actions = [
        name for name in frame.columns if name == "action" or (name.startswith("action_") and name.isidentifier())
    ]
    figures = [name for name in ("bias", "value") if name in frame.columns][:1]
    fields = frame.columns[: min(map(frame.columns.index, [*actions, *figures]), default=0)]
    if pivot is None and len(fields) != 2:
        return {}
    if pivot is not None and (isinstance(pivot, str) or len(set(pivot)) != 2 or not set(pivot) <= set(fields)):
        raise ModelError(f"pivot must name two of the fields {', '.join(fields)}; got {pivot!r}.")
    down, across = pivot or sorted(fields, key=lambda name: -frame[name].n_unique())
    side = [*(name for name in fields if name not in (down, across)), down]
    likeliest = "probability" in frame.columns and "probability" not in fields
    if likeliest:
        frame = frame.filter(pl.col("probability").rank("ordinal", descending=True).over(fields) == 1)

    encoded = {name: Labels.encode(name, label_array(frame[name])) for name in fields}
    places, first, row = np.unique(
        np.column_stack([encoded[name][1] for name in side]), axis=0, return_index=True, return_inverse=True
    )
    levels, column = encoded[across]
    too_wide = len(levels) + len(side) > _SHEET_COLUMNS
    if too_wide and pivot is not None:
        raise ModelError(f"{across} has {len(levels):,} values, too many for a sheet's columns. Turn the pivot round.")
    repeats = len(np.unique(row.ravel() * len(levels) + column)) < len(frame)
    if repeats and pivot is not None:
        raise ModelError("The table has several rows for the same fields, so it has no pivot. Leave pivot= out.")
    if pivot is None and (too_wide or repeats or len(places) * len(levels) > _SPARSEST * len(frame)):
        return {}
    source = np.full((len(levels), len(places)), -1)
    source[column, row.ravel()] = np.arange(len(frame))
    cells = pl.Series(source.ravel()).replace(-1, None)

    def table(name: str) -> pl.DataFrame:
        entries = frame[name].gather(cells)
        columns = [
            entries.slice(i * len(places), len(places)).alias(f"{across} = {levels[i]}") for i in range(len(levels))
        ]
        return frame[side][first].hstack(columns)

    titles = [f"likeliest {name}" if likeliest else name for name in actions] + figures
    return {title[:_LONGEST_NAME]: table(name) for title, name in zip(titles, [*actions, *figures], strict=True)}
