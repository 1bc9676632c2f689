"""How solves, searches, learning runs and rounds of resampling went."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mdpkit.approximation.fit import Round
from mdpkit.errors import ModelError
from mdpkit.learning.fitted.result import FeatureLearning
from mdpkit.learning.result import Learning
from mdpkit.model.labels import Labels
from mdpkit.model.terms import payoff_name, signed
from mdpkit.planning.plan import Plan
from mdpkit.plots import panels
from mdpkit.plots.section import text
from mdpkit.results.solution import Evaluation, Solution
from mdpkit.runtime.jit import Floats

_WIDE = 100  # a ratio of lengths beyond which curves are compared on a logarithmic axis
_SPREADS = 4  # the axis of scores reaches this many times as far from the best as the median candidate does
_LONGEST_NAME = 60  # characters, in a legend


def convergence(figure: Figure, solutions: Mapping[str, Solution], x: str | None) -> None:
    column, axis = _clock(x, "iterations")
    figure.set_size_inches(7, 4.2)
    axes = figure.subplots()
    histories = {name or own.method: np.array(own.history, float) for name, own in solutions.items()}
    _bounds(axes, {name: history[:, [column, 2]] for name, history in histories.items()})
    ends = [history[-1, column] for history in histories.values()]
    if max(ends) > _WIDE * min(ends) > 0:
        axes.set_xscale("log")
    else:
        axes.locator_params(axis="x", integer=not column)
    axes.set_xlabel(axis)
    _legend(axes, list(histories))
    figure.suptitle("Convergence")


def learning(
    figure: Figure, runs: Mapping[str, Learning | FeatureLearning], x: str | None, exact: Evaluation | None
) -> None:
    """What the policy earns; and below that the episodes' returns and the bound on the error, where there are any."""
    column, axis = _clock(x, "steps")
    curves = {name or run.method: np.array(run.curve, float).reshape(-1, 5) for name, run in runs.items()}
    bounded = any(run.error_bound is not None for run in runs.values())
    played = any(len(run.episodes) for run in runs.values())
    count = 1 + played + bounded
    figure.set_size_inches(7, 2.4 + 1.8 * count)
    grid = figure.subplots(count, sharex=True, squeeze=False).ravel()
    known = [curve[np.isfinite(curve[:, 4])] for curve in curves.values()]
    for curve in known:
        grid[0].plot(curve[:, column], curve[:, 4], marker=".")
    marks = [] if exact is None else [_earned_exactly(exact, run) for run in runs.values()]
    for mark in marks:
        grid[0].axhline(mark, color="0.3", linestyle="--", linewidth=1)
    _legend(grid[0], list(curves) if exact is None else [*curves, "exact"])
    for number, (run, curve) in enumerate(zip(runs.values(), curves.values(), strict=True)):
        if run.estimate is not None and run.interval is not None and np.isfinite(run.interval).all():
            grid[0].plot([curve[-1, column]] * 2, run.interval, color=f"C{number}", marker="_")
        if len(episodes := run.episodes):
            clock = np.interp(episodes["steps"], np.r_[0, curve[:, 0]], np.r_[0, curve[:, column]])
            greedy = episodes["greedy"].to_numpy()
            strength = np.where(greedy | ~greedy.any(), 0.8, 0.2)
            grid[1].scatter(clock, episodes["total"], s=6, color=f"C{number}", alpha=strength, linewidths=0)
            grid[1].set_ylabel("episode's total" if strength.min() > 0.5 else "episode's total\n(pale: exploring)")
            grid[1].grid(alpha=0.3)
    started = all(isinstance(run, FeatureLearning) or run.mdp.start is not None for run in runs.values())
    grid[0].set(ylabel=f"the policy's value\n{'from the start' if started else 'on average over the states'}")
    grid[0].set(xscale="linear" if played else "log")
    grid[0].grid(alpha=0.3)
    if bounded:
        _bounds(grid[-1], {name: curve[:, [column, 3]] for name, curve in curves.items()})
    grid[-1].set_xlabel(axis)
    figure.suptitle("Learning curve")


def _earned_exactly(exact: Evaluation, run: Learning | FeatureLearning) -> float:
    if exact.mdp.start is not None and (isinstance(run, FeatureLearning) or run.mdp.start is not None):
        return exact.start_value
    if isinstance(run, FeatureLearning):
        return float(exact.value.mean())
    return float(np.average(exact.values_for(run.mdp.state_labels, "exact="), weights=run.mdp.start))


def actions(figure: Figure, run: FeatureLearning, x: str | None, y: str | None) -> None:
    """The states visited, over two of their parts or over one and the value, in the colour of their actions."""
    columns = run.visited.columns(np.arange(len(run.visited))) | {"value": run.value}
    x = x or next(name for name in columns if name != y)
    y = y or next(name for name in columns if name != x)
    if unknown := {x, y} - set(columns):
        raise ModelError(f"There is no field {min(unknown)!r}. Choose from {', '.join(columns)}.")
    labels, codes = Labels.encode("action", run.policy)
    figure.set_size_inches(7, 5)
    axes = figure.subplots()
    marks = [axes.scatter(columns[x][codes == code], columns[y][codes == code], s=9) for code in range(len(labels))]
    names = [text(labels[code], _LONGEST_NAME) for code in range(len(labels))]
    panels.legend(axes, marks, names, title="action", loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(xlabel=text(x, _LONGEST_NAME), ylabel=text(y, _LONGEST_NAME))
    figure.suptitle("The policy in the states visited")


def rounds(figure: Figure, entries: list[Round], x: str | None) -> None:
    column, axis = _clock(x, "rounds")
    table = np.array([(e.number, e.seconds, e.slack, e.score, e.margin, e.kept) for e in entries])
    clock, (slack, score, margin, kept) = table[:, column], table.T[2:]
    figure.set_size_inches(7, 4.2)
    axes = figure.subplots()
    for budget in np.unique(slack):
        own = slack == budget
        axes.errorbar(clock[own], score[own], margin[own], marker=".", elinewidth=0.7, label=f"slack {budget:g}")
    axes.plot(clock[kept > 0], score[kept > 0], "ko", fillstyle="none", markersize=11, label="kept")
    if score.max() > _WIDE * score.min() > 0:
        axes.set_yscale("log")
    axes.locator_params(axis="x", integer=not column)
    axes.set(xlabel=axis, ylabel="score in the trial, with its 95% interval")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.suptitle("Resampling")


def search(figure: Figure, plan: Plan, x: str | None) -> None:
    """Candidates far behind the rest sit on the edge, so that the others can be told apart."""
    column, axis = _clock(x, "rounds")
    tried = plan.verdict.tried
    table = np.array([(own.round, own.seconds, own.score, own.margin, own.kept) for own in tried])
    clock, (score, margin, kept) = table[:, column], table.T[2:]
    behind = signed(plan.score - score, plan.sense)
    reach = _SPREADS * float(np.median(np.abs(behind) + margin)) if len(tried) > _SPREADS else np.inf
    off = behind > reach
    shown = np.where(off, plan.score - signed(reach, plan.sense), score)

    figure.set_size_inches(8, 4.4)
    axes = figure.subplots()
    names = list(dict.fromkeys(own.candidate for own in tried))
    marks = []
    for number, name in enumerate(names):
        own = np.array([entry.candidate == name for entry in tried])
        near, color = own & ~off, f"C{number}"
        marks += axes.plot(clock[near], shown[near], "o", color=color, markersize=4)
        axes.errorbar(clock[near], shown[near], margin[near].clip(max=reach), fmt="none", color=color, elinewidth=0.7)
        axes.plot(clock[own & off], shown[own & off], "v" if plan.sense == "max" else "^", color=color)
    marks += axes.plot(clock[kept > 0], shown[kept > 0], "ko", fillstyle="none", markersize=11)
    marks.append(axes.axhline(plan.score, color="0.3", linewidth=1))
    names += ["kept", "on fresh runs"]
    if plan.bound is not None and abs(plan.bound - plan.score) <= reach:
        marks.append(axes.axhline(plan.bound, color="0.3", linestyle="--", linewidth=1))
        names.append("proven bound")
    axes.locator_params(axis="x", integer=not column)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(xlabel=axis, ylabel=f"{plan.criterion} {payoff_name(plan.sense)}, with its 95% interval")
    axes.grid(alpha=0.3)
    panels.legend(axes, marks, [text(name, _LONGEST_NAME) for name in names])
    figure.suptitle("Search for a policy" + " (triangles lie beyond the axis)" * bool(off.any()))


def _clock(x: str | None, count: str) -> tuple[int, str]:
    """A column of the history, and its name."""
    if x not in (None, count, "time"):
        raise ModelError(f'For this plot, x= is "{count}" or "time"; got {x!r}.')
    return (1, "seconds") if x == "time" else (0, count)


def _bounds(axes: Axes, curves: Mapping[str, Floats]) -> None:
    """A logarithmic axis has no place for a bound of 0 or infinity."""
    drawn = [curve[(curve[:, 1] > 0) & (curve[:, 1] < np.inf)] for curve in curves.values()]
    for curve in drawn:
        axes.plot(*curve.T, marker="." if len(curve) < panels.MOST_MARKED else "")
    if any(map(len, drawn)):
        axes.set_yscale("log")
    else:
        axes.text(0.5, 0.5, "every bound is 0 or infinite", ha="center", transform=axes.transAxes)
    axes.set_ylabel("bound on the error")
    axes.grid(alpha=0.3)


def _legend(axes: Axes, names: list[str]) -> None:
    panels.legend(axes, list(axes.lines)[: len(names)], [text(name, _LONGEST_NAME) for name in names])
