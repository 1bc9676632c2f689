"""The value against one or two settings, and where the policy changes."""

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from mdpkit.errors import ModelError
from mdpkit.model.labels import label_array
from mdpkit.plots import panels
from mdpkit.plots.section import Field

_MOST_LINES = 6  # values of the second setting, beyond which the picture is a map; only the looks rest on it
_CHANGE = "the policy changes"


def draw(figure: Figure, frame: pl.DataFrame, x: str | None, y: str | None, by: str | None) -> None:
    names = frame.columns[: frame.columns.index("value")]
    given = [name for name in (x, y, by) if name is not None]
    if not set(given) <= set(names) or len(set(given)) < len(given) or (y and by) or (len(names) == 1 and (y or by)):
        raise ModelError(f"x=, and y= or by=, must name different settings of the sweep: {', '.join(names)}.")
    fields = {name: Field.of(name, label_array(frame[name].to_list())) for name in names}
    free = sorted((name for name in names if name not in given), key=lambda name: -len(fields[name].levels))
    across = fields.pop(x or free[0])
    other = next(iter(fields.values()), None)
    value, policy = frame["value"].to_numpy(), frame["policy"].to_numpy()
    figure.set_size_inches(7.5, 4.6)
    axes = figure.subplots()

    if other is not None and not by and (y or len(other.levels) > _MOST_LINES):
        across, other = (field._replace(levels=panels.as_names(field.levels)) for field in (across, other))
        panels.heat(axes, across, other, value, "value")
        grid = np.zeros((len(across.levels), len(other.levels)))
        grid[across.codes, other.codes] = policy
        i, j = np.nonzero(np.diff(grid, axis=0))
        axes.vlines(i + 0.5, j - 0.5, j + 0.5, color="white", linewidth=2)
        i, j = np.nonzero(np.diff(grid, axis=1))
        axes.hlines(j + 0.5, i - 0.5, i + 0.5, color="white", linewidth=2)
        figure.suptitle(f"Best value; {_CHANGE} at the white lines")
        return

    changes = []
    for rows, style in panels.groups(axes, other, len(frame)):
        rows = rows[np.argsort(across.codes[rows])]
        panels.curve(axes, across._replace(codes=across.codes[rows]), value[rows], **style)
        after = np.flatnonzero(np.diff(policy[rows]))
        changes.append([(own[rows][after] + own[rows][after + 1]) / 2 for own in (across.places, value)])
    places, heights = np.concatenate(changes, axis=1)
    marks = axes.plot(places, heights, "|", color="black", markersize=14, markeredgewidth=1.5)
    axes.set_ylabel("value")
    if len(places):
        figure.legend(marks, [f"{_CHANGE} between these two settings"], loc="outside lower center", frameon=False)
    figure.suptitle("Best value" if len(places) else "Best value; the policy stays the same")
