"""`plot`, which chooses the picture by the kind of result."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdpkit.approximation.fit import Fit, StoredFit
from mdpkit.approximation.saved import SavedFit
from mdpkit.errors import ModelError
from mdpkit.learning.result import Learning
from mdpkit.native.archive import check_writable, replacing
from mdpkit.plots import approximation, curves, policy
from mdpkit.results.solution import Evaluation, Solution

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_OPTIONS = {
    "policy": {"x", "y", "at"},
    "value": {"x", "y", "at"},
    "approximation": {"x", "y", "at", "exact"},
    "convergence": {"x"},
    "rounds": {"x"},
    "learning": {"x", "exact"},
}


def plot(
    result: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    kind: str | None = None,
    x: str | None = None,
    y: str | None = None,
    at: Mapping[str, Any] | None = None,
    exact: Evaluation | None = None,
) -> "Figure":
    """A Matplotlib figure of a solution, an evaluation, a fit or a learning run, also written to `path` if given.

    `x` and `y` name the state fields to show, and `at` fixes the others. A solution also has the kinds "value" and
    "convergence". Curves take x="time", and several results in a dict or a list. `exact` is a solution to compare with.
    """
    _require_matplotlib() if path is None else check_destination(Path(path))
    several = isinstance(result, Mapping | list | tuple)
    named = _named(result) if several else {"": result}
    kinds = [own for own in _kinds(next(iter(named.values()))) if not several or own in ("convergence", "learning")]
    if not (kinds := [own for own in kinds if all(own in _kinds(other) for other in named.values())]):
        raise ModelError("Only curves are compared in one plot. Give solutions or learning runs, and not a mixture.")
    given = {name for name, value in {"x": x, "y": y, "at": at, "exact": exact}.items() if value is not None}
    if (kind := kind or next((own for own in kinds if given <= _OPTIONS[own]), kinds[0])) not in kinds:
        raise ModelError(f"There is no {kind!r} plot of this result. Give kind= one of: {', '.join(kinds)}.")
    for name in given - _OPTIONS[kind]:
        raise ModelError(f"{name}= does not apply to the {kind} plot. Leave it out.")
    if exact is not None and not isinstance(exact, Evaluation):
        raise ModelError(f"exact= takes a result of solve or evaluate, not a {type(exact).__name__}.")

    from mdpkit.plots.canvas import Canvas

    figure = Canvas(layout="constrained", dpi=110)
    if kind == "convergence":
        curves.convergence(figure, named, x)
    elif kind == "learning":
        curves.learning(figure, named, x, exact)
    elif kind == "rounds":
        curves.rounds(figure, result.rounds, x)
    elif kind == "approximation":
        approximation.draw(figure, result, exact, x, y, at or {})
    else:
        listed: Any = result.listing if isinstance(result, SavedFit) else result
        policy.draw(figure, listed, x, y, at or {}, actions=kind == "policy")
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
        return ["rounds"] * bool(result.rounds) + ["approximation"] + ["policy"] * stored
    if isinstance(result, Learning):
        return ["learning"]
    raise ModelError(f"plot takes a result of solve, evaluate, lralp or learn, not a {type(result).__name__}.")
