"""A fit's values against the exact ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mdpkit.approximation.fit import FunctionalFit, StoredFit
from mdpkit.errors import ModelError
from mdpkit.exact.solve import solve
from mdpkit.model.terms import payoff_name
from mdpkit.plots import panels
from mdpkit.plots.section import Section, section
from mdpkit.results.sampling import at_face_value
from mdpkit.results.solution import Evaluation
from mdpkit.runtime.jit import Floats

_ERROR = "approximate − exact"


def draw(
    figure: Figure, fit: Any, exact: Evaluation | None, x: str | None, y: str | None, at: Mapping[str, Any]
) -> None:
    """Without an exact value, the fit of a `Model` is shown alone, over its relevant states."""
    model: Any
    if isinstance(fit, FunctionalFit):
        model, labels = fit.model, fit.relevant if exact is None else exact.mdp.state_labels
        view = section(labels, x, y, at)
        values = fit.values_at(labels.listed(view.states))
    elif listed := fit if isinstance(fit, StoredFit) else fit.listing:
        model, labels = listed.mdp, listed.mdp.state_labels
        view = section(labels, x, y, at, model.start)
        values = listed.value[view.states]
        exact = solve(at_face_value(fit.mdp)) if exact is None and isinstance(fit, StoredFit) else exact
    else:
        raise ModelError("This fit needs its model and features. Call .restore(model, features) first.")
    if exact is not None and (exact.mdp.discount, exact.mdp.sense) != (model.discount, model.sense):
        raise ModelError("exact= has another discount or sense than the fit. Give a solution of the same model.")
    label = f"value ({payoff_name(model.sense)})"
    truth = None if exact is None else exact.values_for(labels, "exact=")[view.states]
    (_lines if len(view.fields) == 1 else _maps)(figure, view, values, truth, label)
    heading = "Approximate and exact value" if exact else "Approximate value"
    figure.suptitle(view.title(f"{heading}, {len(fit.coefficients):,} features"), wrap=True)


def _lines(figure: Figure, view: Section, values: Floats, exact: Floats | None, label: str) -> None:
    figure.set_size_inches(7, 4 if exact is None else 6)
    grid = figure.subplots(1 if exact is None else 2, sharex=True, squeeze=False).ravel()
    panels.curve(grid[0], view.fields[0], values, color="C1", label="approximate")
    grid[0].set_ylabel(label)
    if exact is not None:
        dashes = {"linestyle": "--"} if view.fields[0].numeric else {"marker": "+"}
        panels.curve(grid[0], view.fields[0], exact, color="C0", label="exact", **dashes)
        grid[0].set_xlabel("")
        grid[0].legend()
        grid[1].axhline(0, color="0.5", linewidth=0.8)
        panels.curve(grid[1], view.fields[0], values - exact, color="C3")
        grid[1].set_ylabel(_ERROR)


def _maps(figure: Figure, view: Section, values: Floats, exact: Floats | None, label: str) -> None:
    maps: dict[str, tuple[Floats, dict[str, Any]]] = {"Approximate": (values, {"label": label})}
    if exact is not None:
        both, reach = np.r_[values, exact[np.isfinite(exact)]], np.abs(values - exact).max()
        scale = {"label": label, "vmin": both.min(), "vmax": both.max()}
        error = {"label": _ERROR, "cmap": "coolwarm", "vmin": -reach, "vmax": reach}
        maps = {"Approximate": (values, scale), "Exact": (exact, scale), "Error": (values - exact, error)}
    figure.set_size_inches(1 + 4.4 * len(maps), 4.2)
    grid = figure.subplots(1, len(maps), squeeze=False).ravel()
    for axes, (title, (shown, style)) in zip(grid, maps.items(), strict=True):
        panels.heat(axes, view.fields[0], view.fields[1], shown, **style)
        axes.set_title(title)
