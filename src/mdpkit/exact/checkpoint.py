"""A file from which a long solve can resume."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.enumerated import Enumerated
from mdpkit.native.archive import Archive, check_writable
from mdpkit.native.results import read_result, write_result
from mdpkit.results.solution import Solution
from mdpkit.runtime.team import Team

_CHECKPOINT_SECONDS = 1.0
_CHECKPOINT_SHARE = 0.05  # of the time


class Checkpoint:
    """A solution file that always holds a recent iterate."""

    def __init__(self, path: Any, team: Team) -> None:
        self._team, self._path, self._due = team, Path(path), time.perf_counter() + _CHECKPOINT_SECONDS
        if self._path.suffix.lower() != ".npz":
            raise ModelError(f"{path}: a checkpoint is an .npz file. Give it that suffix.")
        team.once(lambda: check_writable(self._path))

    def earlier(self, mdp: Enumerated, criterion: str) -> Solution | None:
        """What the file holds, if it exists. Anything but a solution of a model like this one is left alone."""
        return (
            self._team.together(lambda: self._read(mdp, criterion))
            if self._team.broadcast(self._path.exists())
            else None
        )

    def _read(self, mdp: Enumerated, criterion: str) -> Solution:
        with Archive(self._path) as archive:
            found = read_result(archive) if archive.kind == "solution" else None
        alike = isinstance(found, Solution) and (found.criterion, found.mdp.sense) == (criterion, mdp.sense)
        if not (isinstance(found, Solution) and alike and _same_shape(found.mdp, mdp)):
            raise ModelError(f"{self._path} is not a checkpoint of this model. Name another file, or delete it.")
        return found

    def keep(self, solution: Callable[[], Solution], *, now: bool = False) -> None:
        if now or self._team.broadcast(time.perf_counter() >= self._due):
            began, whole = time.perf_counter(), solution()
            self._team.once(lambda: write_result(whole, self._path))
            self._due = time.perf_counter() + max(
                _CHECKPOINT_SECONDS, (time.perf_counter() - began) / _CHECKPOINT_SHARE
            )


def _same_shape(one: Enumerated, other: Enumerated) -> bool:
    return one.n_pairs == other.n_pairs and np.array_equal(one.states, other.states)
