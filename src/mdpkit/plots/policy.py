"""A policy and its value, over the states."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mdpkit.errors import ModelError
from mdpkit.model.clock import unit_of
from mdpkit.model.labels import Labels
from mdpkit.model.terms import payoff_name
from mdpkit.plots import panels
from mdpkit.plots.section import Field, Section, section
from mdpkit.plots.times import unfolded
from mdpkit.results.horizon import HorizonSolution
from mdpkit.results.result import ListedResult
from mdpkit.results.solution import Evaluation
from mdpkit.results.times import EvaluationByTime
from mdpkit.runtime.jit import Floats, Ints

_VISIBLE = 0.005  # of the values' range: narrower bounds are not shown
_OUTLYING = 3  # times the range of the middle 90%, from its centre
_APART = 0.012  # of the actions' range, between lines
_MOST_PARTS = 3  # of an action, with a panel each


def draw(
    figure: Figure, result: ListedResult, x: str | None, y: str | None, at: Mapping[str, Any], *, actions: bool
) -> None:
    """`result` is an evaluation, a solution, or the fit of a stored model."""
    judged = _criterion(result)
    result = unfolded(result) if isinstance(result, EvaluationByTime) else result
    mdp = result.mdp
    decides = type(result) is not Evaluation and getattr(result, "horizon", None) != 0
    actions = actions and decides
    chosen = result.table.likeliest if decides else None
    view = section(mdp.state_labels, x, y, at, mdp.start, chosen)
    acting = ~mdp.terminal[view.states]
    over, parts = view.fields, []
    heading = "Likeliest action" if actions and result.table.probability is not None else "Policy"
    by_time = actions and len(view.fields) == 1 and isinstance(result, HorizonSolution)
    if by_time:
        assert isinstance(result, HorizonSolution)
        over, acting, codes = _by_time(result, view)
        parts = _parts(result.table.actions, codes)
    elif actions and chosen is not None:
        parts = _parts(result.table.actions, chosen[view.states[acting]])

    count, stacked = len(parts) + 1, len(over) == 1
    figure.set_size_inches((7, 1.8 + 2.2 * count) if stacked else (0.6 + 5.2 * count, 4.6))
    grid = figure.subplots(*((count, 1) if stacked else (1, count)), sharex=stacked, squeeze=False).ravel()
    for axes, part in zip(grid, parts, strict=False):
        if stacked:
            panels.choices(axes, over[0], part, acting)
            axes.set_xlabel("")
        else:
            panels.regions(axes, over[0], over[1], part, acting)
            axes.set_title(f"{heading} by time" if by_time else heading)
    name, caveat = _value(grid[-1], result, view)
    if not stacked:
        grid[-1].set_title(name.capitalize())
    subject = f"{heading} and value" if by_time else f"{heading} and {name}" if actions else name.capitalize()
    figure.suptitle(view.title(f"{subject}, {judged}{caveat}"), wrap=True)


def lines(
    figure: Figure, result: ListedResult, x: str | None, by: str, at: Mapping[str, Any], *, actions: bool
) -> None:
    """The same over one field, with a line for each value of another."""
    judged = _criterion(result)
    result = unfolded(result) if isinstance(result, EvaluationByTime) else result
    mdp = result.mdp
    chosen = result.table.likeliest if type(result) is not Evaluation and getattr(result, "horizon", 1) != 0 else None
    view = section(mdp.state_labels, x, by, at, mdp.start, chosen)
    if len(view.fields) < 2:
        raise ModelError("by= needs another field that varies, for the horizontal axis. Leave it out.")
    across, group = view.fields
    acting = ~mdp.terminal[view.states]
    parts = _parts(result.table.actions, chosen[view.states[acting]]) if actions and chosen is not None else []
    figure.set_size_inches(8, 2.2 + 2.2 * (len(parts) + 1))
    grid = figure.subplots(len(parts) + 1, 1, sharex=True, squeeze=False).ravel()
    for axes, part in zip(grid, parts, strict=False):
        codes = across.codes[acting]
        # Lines that coincide are set a little apart, so that none hides another.
        gap = _APART * (np.ptp(part.places) or 1) if len(part.levels) <= panels.MOST_COLOURS else 0.0
        middle = (min(len(group.levels), panels.MOST_COLOURS) - 1) / 2
        own_group = group._replace(codes=group.codes[acting])
        for number, (rows, style) in enumerate(panels.groups(axes, own_group, 0, keyed=False)):
            heights = part.places[rows] + gap * (number - middle)
            panels.curve(axes, across._replace(codes=codes[rows]), heights, drawstyle="steps-mid", **style)
        panels.mark_axis(axes.yaxis, part)
        axes.set_xlabel("")
    name, values = _values(result)
    for rows, style in panels.groups(grid[-1], group, 0):
        panels.curve(grid[-1], across._replace(codes=across.codes[rows]), values[view.states[rows]], **style)
    grid[-1].set_ylabel(f"{name} ({payoff_name(mdp.sense)})")
    heading = "Likeliest action" if parts and result.table.probability is not None else "Policy"
    caveat = (
        ""
        if getattr(result, "converged", True)
        else f" (stopped early; error up to {getattr(result, 'error_bound', 0):.2g})"
    )
    figure.suptitle(
        view.title(f"{f'{heading} and {name}' if parts else name.capitalize()}, {judged}{caveat}"), wrap=True
    )


def _values(result: Any) -> tuple[str, Floats]:
    """What is drawn as the value, and its name."""
    if getattr(result, "criterion", None) == "average":
        return "bias", result.bias
    name = "value" if isinstance(result, Evaluation) else "approximate value"
    return f"{name} at time 0" if getattr(result, "horizon", None) else name, result.value


def _parts(labels: Labels, codes: Ints) -> list[Field]:
    """The actions as one field or, where there are too many tuples to tell apart, as a field for each part."""
    used, codes = np.unique(codes.astype(np.int64), return_inverse=True)
    columns = labels.columns(used)
    if len(columns) > 1 and (len(used) <= panels.MOST_COLOURS or len(columns) > _MOST_PARTS):
        columns = {"action": labels.flat(used)}
    fields = (Field.of(name, column) for name, column in columns.items())
    return [field._replace(codes=field.codes[codes]) for field in fields]


def _by_time(result: HorizonSolution, view: Section) -> tuple[list[Field], Any, Ints]:
    """Time and the state as fields; which of their cells act; and the actions there."""
    (field,), mdp = view.fields, result.mdp
    times = np.arange(0, result.horizon, math.ceil(result.horizon / panels.FINEST))
    shown = np.argsort(field.codes)[:: math.ceil(len(field.codes) / panels.FINEST)]
    states = view.states[shown]
    acting = ~mdp.terminal[states]
    codes = np.concatenate([result.by_time.at_time(time).likeliest[states[acting]] for time in times.tolist()])
    state = Field.of(field.name, field.levels.take(field.codes[shown]))
    over = [Field.of("time", np.repeat(times, len(states))), state._replace(codes=np.tile(state.codes, len(times)))]
    return over, np.tile(acting, len(times)), codes


def _value(axes: Axes, result: Any, view: Section) -> tuple[str, str]:
    """Draw the value. Gives its name, and what the title must say of its error."""
    averaged, bounded = getattr(result, "criterion", None) == "average", isinstance(result, Evaluation)
    name, values = _values(result)
    values = values[view.states]
    label = f"{name} ({payoff_name(result.mdp.sense)})"
    error = result.error_bound if bounded and not averaged else 0
    finite = values[np.isfinite(values)]
    loose = not len(finite) or error > _VISIBLE * (np.ptp(finite) or max(abs(finite[0]), 1))
    if len(view.fields) == 2:
        panels.heat(axes, view.fields[0], view.fields[1], values, label, **_without_outliers(finite))
    else:
        panels.curve(axes, view.fields[0], values)
        axes.set_ylabel(label)
        if loose and np.isfinite(error):
            panels.band(axes, view.fields[0], result.lower[view.states], result.upper[view.states])
            axes.legend()
    if not loose:
        return name, "" if getattr(result, "converged", True) else " (stopped early)"
    return name, f" (error up to {error:.2g})" if np.isfinite(error) else " (no finite bound on the error)"


def _without_outliers(values: Floats) -> dict[str, Any]:
    """Limits for the colours, so that a few states, such as those with no way out, do not flatten all the rest."""
    low, high = np.quantile(values, [0.05, 0.95]) if len(values) else (0, 0)
    usual = values[np.abs(values - (low + high) / 2) <= _OUTLYING * (high - low)]
    if low == high or len(usual) == len(values):
        return {}
    below, above = values.min() < usual.min(), values.max() > usual.max()
    extend = "both" if below and above else "min" if below else "max"
    return {"vmin": usual.min(), "vmax": usual.max(), "extend": extend}


def _criterion(result: Any) -> str:
    if getattr(result, "criterion", None) == "average":
        low, high = (f"{bound:.4g}" for bound in result.gain_bounds)
        gain = f"{result.gain:.6g}" if low == high or result.error_bound < 1e-5 else f"{low} to {high}"
        return f"average {payoff_name(result.mdp.sense)} {gain} a {unit_of(result.mdp.clock)}"
    if clock := result.mdp.clock:
        return f"interest {clock.interest:.12g}" if clock.interest else "undiscounted"
    if isinstance(result, EvaluationByTime):
        return f"horizon {result.times:,}" if result.horizon else f"a season of {result.times:,}"
    discounts = result.mdp.discount < 1 and (not isinstance(result, Evaluation) or result.judged_by.discounts)
    discount = f"discount {result.mdp.discount:.12g}" if discounts else "undiscounted"
    return discount if getattr(result, "horizon", None) is None else f"horizon {result.horizon:,}, {discount}"
