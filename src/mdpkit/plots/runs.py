"""A simulation: the spread of its runs, and their paths."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mdpkit.errors import ModelError
from mdpkit.model.clock import unit_of
from mdpkit.model.display import with_margin
from mdpkit.model.labels import label_array
from mdpkit.plots import panels
from mdpkit.plots.section import Field, text
from mdpkit.simulation.simulation import Simulation

# Only the looks rest on these.
_MOST_PANELS = 5
_MOST_BARS = 40
_BAND = (0.1, 0.9)
_MOST_TIMES = 300  # at which the runs are summed up


def spread(figure: Figure, runs: Simulation) -> None:
    if runs.judged_by.name == "average":
        name, centre, interval = f"average per {unit_of(runs.clock)}", runs.average, runs.average_interval
    else:
        name, centre, interval = "return", runs.mean, runs.mean_interval
    scores = runs.scores()
    figure.set_size_inches(7, 4.2)
    axes = figure.subplots()
    alike = np.ptp(scores) <= 1e-9 * np.abs(scores).max()
    width = max(abs(centre), 1) / 100
    bins = [centre - width, centre + width] if alike else min(_MOST_BARS, 1 + int(2 * np.sqrt(len(scores))))
    axes.hist(scores, bins, color="C0", alpha=0.7)
    axes.axvline(centre, color="black", label=f"mean {with_margin(centre, interval.margin(centre))}")
    axes.set(xlabel=f"a run's {name}", ylabel="runs")
    axes.legend()
    figure.suptitle(f"{len(scores):,} simulated runs")


def paths(figure: Figure, runs: Simulation, y: str | None) -> None:
    """A panel for each field of the state and of the action, with the first run over the spread of all."""
    frame = runs.to_frame()
    if frame.is_empty():
        raise ModelError("The runs made no step, so they have no paths. Start them in a state that is not terminal.")
    names = frame.columns[2 if runs.clock is None else 3 :]
    if y is not None and y not in names:
        raise ModelError(f"The runs have no field {y!r}. Choose from {', '.join(names)}.")
    shown = [y] if y else names[:-1][:_MOST_PANELS]
    figure.set_size_inches(8, 1.6 + 1.7 * max(len(shown), 1.6))
    grid = figure.subplots(len(shown), 1, sharex=True, squeeze=False).ravel()
    step, tick = frame["step"].to_numpy(), 1.0 if runs.clock is None else 1 / runs.clock.rate
    first = (frame["run"] == frame["run"][0]).to_numpy()
    for axes, name in zip(grid, shown, strict=True):
        if frame[name].dtype.is_numeric():
            heights = frame[name].to_numpy()[first]
            if len(runs.returns) > 1:
                _band(axes, frame.select("step", height=pl.col(name)), tick)
            axes.set_ylabel(text(name))
        else:
            field = Field.of(name, label_array(frame[name].filter(first).to_list()))
            heights = field.places
            panels.mark_axis(axes.yaxis, field)
        axes.step(tick * step[first], heights, where="post", color="C1", linewidth=0.8, label="the first run")
        axes.grid(alpha=0.3)
    grid[-1].set_xlabel("step" if runs.clock is None else "time")
    keys = max((axes.get_legend_handles_labels() for axes in grid), key=lambda own: len(own[0]))
    figure.legend(*keys, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{len(runs.returns):,} simulated runs")


def _band(axes: Axes, frame: pl.DataFrame, tick: float) -> None:
    every, height = 1 + int(frame["step"].to_numpy().max()) // _MOST_TIMES, pl.col("height")
    groups = frame.filter(pl.col("step") % every == 0).group_by("step")
    summary = groups.agg(mean=height.mean(), low=height.quantile(_BAND[0]), high=height.quantile(_BAND[1])).sort("step")
    times = tick * summary["step"].to_numpy()
    axes.fill_between(times, summary["low"], summary["high"], alpha=0.2, linewidth=0, label="80% of the runs going on")
    axes.plot(times, summary["mean"], color="C0", label="their mean", zorder=3)
