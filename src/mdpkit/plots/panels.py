"""Numbers or actions, drawn over the one or two fields of a section. The work is bounded by the pixels."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from mdpkit.model.labels import Labels
from mdpkit.plots.section import Field, text
from mdpkit.runtime.jit import Array, Floats, Ints

MOST_COLOURS = 10  # in a legend; like the other constants here, it affects only the looks
FINEST = 1200  # cells or bins along an axis
_MOST_TICKS, MOST_MARKED = 24, 60  # along an axis, and points that get a marker each
_TERMINAL = "0.15"  # a dark grey


def curve(axes: Axes, x: Field, values: Floats, **style: Any) -> None:
    """A line over numbers, and dots over names, whose order means nothing."""
    keep, few = _extremes(x, values), len(values) <= MOST_MARKED
    marks = {"marker": "o" if few or not x.numeric else "", "markersize": (4 if x.numeric else 7) if few else 2}
    style = {"linestyle": "-" if x.numeric else ""} | marks | style
    axes.plot(x.places[keep], _finite(values[keep]), **style)
    mark_axis(axes.xaxis, x)
    axes.grid(alpha=0.3)


def groups(axes: Axes, by: Field | None, count: int, *, keyed: bool = True) -> Iterator[tuple[Ints, dict[str, Any]]]:
    """The rows and the style of a line for each value of a field, or for some of many; and then the key."""
    if by is None:
        yield np.arange(count), {}
        return
    shown = np.unique(np.linspace(0, len(by.levels) - 1, MOST_COLOURS).round().astype(int))
    ordered = by.numeric and len(shown) > 4
    colours = (
        colormaps["viridis"](np.linspace(0, 0.9, len(shown))) if ordered else colormaps["tab10"](range(len(shown)))
    )
    for code, colour in zip(shown, colours, strict=True):
        yield np.flatnonzero(by.codes == code), {"color": colour}
    if keyed:
        title = text(by.name) + (f"\n({len(shown)} of {len(by.levels):,})" if len(shown) < len(by.levels) else "")
        keys, names = [Patch(color=colour) for colour in colours], [text(by.levels[code]) for code in shown]
        legend(axes, keys, names, title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def as_names(levels: Labels) -> Labels:
    """So that they are spaced evenly."""
    return Labels(levels.kind, levels.array.astype(object))


def band(axes: Axes, x: Field, lower: Floats, upper: Floats) -> None:
    keep = np.union1d(_extremes(x, lower), _extremes(x, upper))
    keep = keep[np.argsort(x.codes[keep])]
    draw: Any = axes.fill_between if x.numeric else axes.vlines
    width = 0 if x.numeric else 6
    draw(x.places[keep], _finite(lower[keep]), _finite(upper[keep]), alpha=0.25, linewidth=width, label="bounds")


def choices(axes: Axes, x: Field, action: Field, acting: Array) -> None:
    """A mark at the action of each state that acts, and a cross at the foot for each other one."""
    places, few = x.places, len(acting) <= MOST_MARKED
    _, keep = np.unique(_bins(places)[acting] * FINEST + _bins(action.places), return_index=True)
    axes.plot(places[acting][keep], action.places[keep], "o", color="C1", markersize=7 if few else 2.5)
    if not acting.all():
        ends = places[~acting][np.unique(_bins(places)[~acting], return_index=True)[1]]
        foot = {"transform": axes.get_xaxis_transform(), "clip_on": False, "markersize": 7 if few else 4}
        axes.plot(ends, np.zeros(len(ends)), "x", color=_TERMINAL, label="terminal", **foot)  # type: ignore[arg-type]
        axes.legend(fontsize="small")
    axes.margins(y=0.15)
    axes.grid(alpha=0.3)
    mark_axis(axes.xaxis, x)
    mark_axis(axes.yaxis, action)


def heat(axes: Axes, x: Field, y: Field, values: Floats, label: str = "", extend: str = "neither", **style: Any) -> Any:
    image = _image(axes, x, y, values, **style)
    return axes.figure.colorbar(image, ax=axes, label=label, extend=extend)


def regions(axes: Axes, x: Field, y: Field, action: Field, acting: Array) -> None:
    """A colour for each action: from a scale if they are many, and else with a legend."""
    count, values, keys = len(action.levels), np.full(len(acting), np.nan), []
    if count > MOST_COLOURS:
        values[acting] = action.places
        mark_axis(heat(axes, x, y, values, cmap="plasma" if action.numeric else "turbo").ax.yaxis, action)
    elif count:
        ordered = action.numeric and count > 4
        colours = colormaps["plasma"](np.linspace(0.1, 0.95, count)) if ordered else colormaps["tab10"](range(count))
        values[acting] = action.codes
        _image(axes, x, y, values, cmap=ListedColormap(colours), vmin=-0.5, vmax=count - 0.5)
        keys = [(colour, text(action.levels[i])) for i, colour in enumerate(colours)]
    if not acting.all():
        _image(axes, x, y, np.where(acting, np.nan, 0), cmap=ListedColormap([_TERMINAL]))
        keys.append((_TERMINAL, "terminal"))
    if keys:
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "title": text(action.name)}
        place: Any = beside if count <= MOST_COLOURS else {"loc": "upper right"}
        patches = [Patch(color=colour) for colour, _ in keys]
        legend(axes, patches, [label for _, label in keys], frameon=count > MOST_COLOURS, **place)


def legend(axes: Axes, handles: list[Any], labels: list[str], **style: Any) -> None:
    """The labels are set afterwards, since Matplotlib would drop one that starts with an underscore."""
    entries = axes.legend(handles, ["entry"] * len(labels), **style).get_texts()
    for entry, label in zip(entries, labels, strict=True):
        entry.set_text(label)


def _image(axes: Axes, x: Field, y: Field, values: Floats, **style: Any) -> Any:
    """A cell where there is no state stays blank."""
    (column, width, across), (row, height, up) = _cells(x), _cells(y)
    grid, known = np.full((height, width), np.nan), np.isfinite(values)
    grid[row[known], column[known]] = values[known]
    image = axes.imshow(grid, origin="lower", extent=(*across, *up), aspect="auto", interpolation="nearest", **style)
    for axis, field in ((axes.xaxis, x), (axes.yaxis, y)):
        mark_axis(axis, field, by_rank=_step(field) is None)
    return image


def _step(field: Field) -> float | None:
    """The spacing of a lattice that the levels lie on and mostly fill, if there is one."""
    if not field.numeric:
        return None
    gaps = np.diff(field.levels.array.astype(float))
    if not len(gaps):
        return 1.0
    steps = gaps / gaps.min()
    return float(gaps.min()) if steps.mean() <= 4 and np.allclose(steps, steps.round(), atol=1e-6) else None


def _cells(field: Field) -> tuple[Ints, int, tuple[float, float]]:
    """Each state's cell along an axis, the number of cells, and their extent."""
    spacing = _step(field)
    places, step = (field.codes, 1.0) if spacing is None else (field.places, spacing)
    cells = np.rint((places - places.min()) / step).astype(np.int64)
    span = int(cells.max()) + 1
    count = min(span, FINEST)
    return cells * count // span, count, (places.min() - step / 2, places.max() + step / 2)


def mark_axis(axis: Any, field: Field, *, by_rank: bool = False) -> None:
    axis.set_label_text(text(field.name))
    count = len(field.levels)
    if field.numeric and not by_rank:
        levels = field.levels.array.astype(float)
        if count <= MOST_COLOURS and (np.diff(levels) >= 0.08 * (levels[-1:] - levels[:1])).all():
            axis.set_ticks(levels)
        elif field.levels.array.dtype.kind != "f":
            axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        return
    ticks = range(0, count, 1 if count <= _MOST_TICKS else math.ceil(2 * count / _MOST_TICKS))
    names = [text(field.levels[i]) for i in ticks]
    crowded = axis.axis_name == "x" and len(names) * max(map(len, names), default=0) > 40
    axis.set_ticks(ticks, names, **{"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {})


def _finite(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values, np.nan)


def _bins(places: Array) -> Ints:
    if not len(places):
        return np.empty(0, np.int64)
    bins: Ints = ((places - places.min()) / (np.ptp(places) or 1) * (FINEST - 1)).astype(np.int64)
    return bins


def _extremes(x: Field, values: Floats) -> Ints:
    """From left to right, the lowest and the highest point in each bin: they look the same as all the points."""
    bins = _bins(x.places)
    order = np.lexsort((values, bins))
    edges = np.diff(bins[order], prepend=-1, append=-1) != 0
    keep: Ints = order[edges[:-1] | edges[1:]]
    return keep[np.argsort(x.codes[keep])]
