"""What a run keeps of its progress."""

import math
import sys
import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mdpkit.errors import ConvergenceWarning
from mdpkit.native.archive import Archive
from mdpkit.native.packing import Fields

if TYPE_CHECKING:
    import polars as pl


class Point(NamedTuple):
    """One entry of a learning curve.

    Attributes:
        mean_value: Of the learnt values, over the states.
        earned: What the policy of that time earns from the start or, without one, on average over the states.
    """

    steps: int
    seconds: float
    mean_value: float
    error_bound: float | None
    earned: float | None


class Episode(NamedTuple):
    """In the user's sign."""

    steps: int
    """Of the whole run, at its end."""
    length: int
    total: float
    greedy: bool


def pack_progress(curve: list[Point], episodes: list[Episode]) -> Fields:
    return {"curve": np.array(curve, float).reshape(-1, 5), "episodes": np.array(episodes, float).reshape(-1, 4)}


def unpack_progress(archive: Archive) -> tuple[list[Point], list[Episode]]:
    curve, episodes = archive.array("curve", "f", -1, 5).tolist(), archive.array("episodes", "f", -1, 4).tolist()
    points = [
        Point(int(steps), seconds, mean, *(None if math.isnan(figure) else figure for figure in rest))
        for steps, seconds, mean, *rest in curve
    ]
    return points, [Episode(int(steps), int(n), total, bool(greedy)) for steps, n, total, greedy in episodes]


def warn(message: str, kind: type[Warning]) -> None:
    """At the line of the user's that called the library."""
    level = 1
    while sys._getframe(level).f_globals.get("__name__", "").startswith("mdpkit.learning."):
        level += 1
    warnings.warn(message, kind, stacklevel=level + 1)


def warn_unconverged(steps: int, doubt: str) -> None:
    warn(f"Learning has not converged after {steps:,} samples: {doubt}. Give it more.", ConvergenceWarning)


def episode_frame(episodes: list[Episode]) -> "pl.DataFrame":
    import polars as pl

    return pl.DataFrame(episodes, schema=dict(Episode.__annotations__), orient="row")
