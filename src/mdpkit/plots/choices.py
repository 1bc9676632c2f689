"""Fitted against observed choices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mdpkit.errors import ModelError
from mdpkit.estimation.result import Estimation
from mdpkit.model.labels import Labels
from mdpkit.plots import panels
from mdpkit.plots.section import Field, section, text
from mdpkit.runtime.jit import Array, Floats, Ints

# Only the looks rest on these.
_MOST_PANELS = 4  # for the actions that are chosen most
_MOST_POINTS = 30  # over a numeric field; more values than that are put in bins
_HEADROOM = 1.5  # times the largest share, beyond which intervals are cut off
_MARGIN = 1.96  # standard errors, for 95%


def draw(figure: Figure, fit: Estimation, x: str | None, at: Mapping[str, Any]) -> None:
    """A panel for each action, over one field. The other fields are pooled as in the data, unless `at` fixes them."""
    mdp, state = fit.mdp, fit.mdp.state_codes()
    totals = np.bincount(state, fit.counts, mdp.n_states)
    observed, field, fixed = _view(mdp.state_labels, totals, x, at)
    group, places = _groups(field)
    decisions = np.bincount(group, totals[observed])

    in_view = np.isin(state, observed)
    by_action = np.bincount(mdp.action_code[in_view], fit.counts[in_view])
    used = np.unique(mdp.action_code[in_view])
    ranked = used[np.argsort(-by_action[used], kind="stable")]
    shown = ranked[1:] if len(used) == 2 else np.sort(ranked[:_MOST_PANELS])  # of two, one tells it all
    figure.set_size_inches(7, 1.6 + (3 if len(shown) == 1 else 1.9 * len(shown)))
    grid = figure.subplots(len(shown), 1, sharex=True, squeeze=False).ravel()
    for axes, action in zip(grid, shown, strict=True):
        own = mdp.action_code == action
        chosen, expected = (
            np.bincount(group, np.bincount(state[own], by_pair[own], mdp.n_states)[observed]) / decisions
            for by_pair in (fit.counts, fit.probabilities * totals[state])
        )
        _panel(axes, places, chosen, expected, decisions)
        axes.set_ylabel(f"share of action {text(mdp.action_labels[action])}")
        axes.label_outer()
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Fitted and observed choices{fixed}")


def _view(labels: Labels, totals: Floats, x: str | None, at: Mapping[str, Any]) -> tuple[Ints, Field, str]:
    """The observed states that `at` leaves, their field to plot over, and words for the title."""
    section(labels, x, None, at)  # checks the fields and their values
    columns = labels.columns(np.arange(len(labels)))
    seen = totals > 0
    for name, value in at.items():
        seen &= np.array([cell == value or str(cell) == value for cell in columns[name].tolist()])
    if not seen.any():
        raise ModelError("The data have no decision in the states that at= leaves. Change it.")
    fields = {name: Field.of(name, column[seen]) for name, column in columns.items() if name not in at}
    field = fields[x] if x else max(fields.values(), key=lambda own: len(own.levels))
    fixed = ", ".join(f"{text(name)} = {text(value)}" for name, value in at.items())
    return np.flatnonzero(seen), field, f"\nat {fixed}" if at else ""


def _groups(field: Field) -> tuple[Ints, Field]:
    """Each state's point in the picture, and the points as a field."""
    if not field.numeric or len(field.levels) <= _MOST_POINTS:
        return field.codes, field._replace(codes=np.arange(len(field.levels)))
    group = field.codes // -(-len(field.levels) // _MOST_POINTS)
    centres: Array = np.bincount(group, field.places) / np.bincount(group)
    return group, Field.of(field.name, centres)


def _panel(axes: Axes, x: Field, observed: Floats, fitted: Floats, decisions: Floats) -> None:
    # Wilson's interval, which unlike the usual one has a width where an action was never chosen.
    pull = _MARGIN**2 / decisions
    centre = (observed + pull / 2) / (1 + pull)
    radius = np.sqrt((pull * observed * (1 - observed)).clip(0) + pull**2 / 4) / (1 + pull)
    axes.vlines(x.places, centre - radius, centre + radius, color="C0", alpha=0.3, label="95% interval")
    panels.curve(axes, x, observed, linestyle="", marker="o", markersize=5, color="C0", label="observed")
    panels.curve(axes, x, fitted, marker="" if x.numeric else "x", color="C1", label="fitted")
    top = _HEADROOM * max(observed.max(), fitted.max())
    if 0 < top < axes.get_ylim()[1]:  # the long intervals of seldom seen states would flatten the rest
        axes.set_ylim(-top / 20, top)
