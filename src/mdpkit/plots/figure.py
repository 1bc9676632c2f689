"""`plot`, which chooses the picture by the kind of result."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdpkit.approximation.fit import Fit, StoredFit
from mdpkit.approximation.saved import SavedFit
from mdpkit.errors import ModelError
from mdpkit.estimation.result import Estimation
from mdpkit.exact.constrained import ConstrainedSolution
from mdpkit.exact.sweep import FIGURES
from mdpkit.learning.fitted.result import FeatureLearning
from mdpkit.learning.result import Learning
from mdpkit.native.archive import check_writable, replacing
from mdpkit.planning.plan import Plan
from mdpkit.results.result import Result
from mdpkit.results.solution import Evaluation, Solution
from mdpkit.simulation.simulation import Simulation

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_OPTIONS: dict[str, set[str]] = {
    "policy": {"x", "y", "by", "at"},
    "value": {"x", "y", "by", "at"},
    "sweep": {"x", "y", "by"},
    "paths": {"y"},
    "runs": set(),
    "approximation": {"x", "y", "at", "exact"},
    "convergence": {"x"},
    "rounds": {"x"},
    "search": {"x"},
    "choices": {"x", "at"},
    "actions": {"x", "y"},
    "learning": {"x", "exact"},
}


def plot(
    result: "Result | Simulation | pl.DataFrame | Sequence[Result] | Mapping[Any, Result]",
    path: str | os.PathLike[str] | None = None,
    *,
    kind: str | None = None,
    x: str | None = None,
    y: str | None = None,
    by: str | None = None,
    at: Mapping[str, Any] | None = None,
    exact: Evaluation | None = None,
) -> "Figure":
    """A Matplotlib figure of a result. Matplotlib's backend and settings are left alone.

    Args:
        result: A solution, an evaluation, a plan, a fit, a learning run, an estimation, a simulation or a sweep; or
            several in a list or a dict, to compare curves.
        path: A .png, .svg, .pdf or .jpg file to write as well.
        kind: "policy", "value", "convergence", "search", "approximation", "rounds", "learning", "actions",
            "choices", "paths", "runs" or "sweep". The default suits the result.
        x: The field of the state on the horizontal axis. For a curve, "time" puts seconds there.
        y: The field of the state on the vertical axis.
        by: In place of `y`, a field with a line for each of its values.
        at: {field: value} for the fields that are not shown.
        exact: A discounted solution, to compare a fit or a learning run with.

    Example:
        >>> figure = mk.plot(mk.solve(mk.gallery.queue(size=20)), "queue.png")
        >>> figure.get_suptitle()
        'Policy and value, discount 0.999'
    """
    _require_matplotlib()
    if path is not None:
        check_destination(Path(path))
    several = isinstance(result, Mapping | list | tuple)
    named: dict[str, Any] = _named(result) if several else {"": result}
    first = next(iter(named.values()))
    kinds = [own for own in _kinds(first) if not several or own in ("convergence", "learning")]
    kinds = [own for own in kinds if all(own in _kinds(other) for other in named.values())]
    if not kinds:
        raise ModelError("Only curves are compared in one plot. Give solutions or learning runs, and not a mixture.")
    given = {name for name, value in {"x": x, "y": y, "by": by, "at": at, "exact": exact}.items() if value is not None}
    kind = kind or next((own for own in kinds if given <= _OPTIONS[own]), kinds[0])
    if kind not in kinds:
        raise ModelError(f"There is no {kind!r} plot of this result. Give kind= one of: {', '.join(kinds)}.")
    if unused := given - _OPTIONS[kind]:
        raise ModelError(f"{min(unused)}= does not apply to the {kind} plot. Leave it out.")
    if y is not None and by is not None:
        raise ModelError("y= draws a map, and by= draws lines. Give one of them.")
    if exact is not None and not isinstance(exact, Evaluation):
        raise ModelError(f"exact= takes a result of solve or evaluate, not a {type(exact).__name__}.")
    if exact is not None and exact.criterion != "discounted":
        raise ModelError(f"exact= is a result of the {exact.criterion} criterion. Give a discounted one.")

    from mdpkit.plots import (  # only now, since they import Matplotlib
        approximation,
        choices,
        curves,
        policy,
        runs,
        sweeps,
    )
    from mdpkit.plots.canvas import Canvas

    figure = Canvas(layout="constrained", dpi=110)
    if kind == "convergence":
        curves.convergence(figure, named, x)
    elif kind == "learning":
        curves.learning(figure, named, x, exact)
    elif kind == "actions":
        curves.actions(figure, first, x, y)
    elif kind == "rounds":
        curves.rounds(figure, first.rounds, x)
    elif kind == "search":
        curves.search(figure, first, x)
    elif kind == "sweep":
        sweeps.draw(figure, first, x, y, by)
    elif kind == "paths":
        runs.paths(figure, first, y)
    elif kind == "runs":
        runs.spread(figure, first)
    elif kind == "choices":
        choices.draw(figure, first, x, at or {})
    elif kind == "approximation":
        approximation.draw(figure, first, exact, x, y, at or {})
    else:
        listed: Any = first.listing if isinstance(first, SavedFit) else first
        listed = listed.solution if isinstance(listed, Estimation) else listed
        listed = listed.as_solution() if isinstance(listed, ConstrainedSolution) else listed
        if by is None:
            policy.draw(figure, listed, x, y, at or {}, actions=kind == "policy")
        else:
            policy.lines(figure, listed, x, by, at or {}, actions=kind == "policy")
    if path is not None:
        with replacing(Path(path)) as draft:
            figure.savefig(draft, format=Path(path).suffix[1:].lower())
    return figure


def check_destination(path: Path) -> None:
    """Refuse a path that `plot` could not write, so that no long solve is wasted on it."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ModelError(f"{path}: cannot write this kind of picture. Use one of {', '.join(_SUFFIXES)}.")
    check_writable(path)
    _require_matplotlib()


def _require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ModelError("Plots need Matplotlib. Install it: pip install matplotlib.")


def _named(results: Any) -> dict[str, Any]:
    if not results:
        raise ModelError("There is nothing to plot. Give at least one result.")
    if isinstance(results, Mapping):
        return {str(name): result for name, result in results.items()}
    names = [getattr(result, "method", "") for result in results]
    names = [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names, 1)]
    return dict(zip(names, results, strict=True))


def _kinds(result: Any) -> list[str]:
    """The default comes first."""
    if isinstance(result, Evaluation):
        return ["policy", "value", "convergence"] if isinstance(result, Solution) else ["value"]
    if isinstance(result, Fit | SavedFit):
        stored = isinstance(result, StoredFit) or (isinstance(result, SavedFit) and result.listing is not None)
        kinds = ["approximation", "policy"] if stored else ["approximation"]
        return ["rounds", *kinds] if result.rounds else kinds
    if isinstance(result, ConstrainedSolution):
        return ["policy", "value"]
    if isinstance(result, Simulation):
        return ["runs"] if result.trajectories is None else ["paths", "runs"]
    if hasattr(result, "schema") and set(FIGURES) < set(result.columns):
        return ["sweep"]
    if isinstance(result, Plan):
        return ["search"]
    if isinstance(result, FeatureLearning):
        return ["learning", "actions"]
    if isinstance(result, Learning):
        return ["learning"]
    if isinstance(result, Estimation):
        return ["choices", "policy", "value"]
    raise ModelError(
        "plot takes a result of solve, evaluate, simulate, sweep, approximate, lralp, learn or estimate, "
        f"not a {type(result).__name__}."
    )
