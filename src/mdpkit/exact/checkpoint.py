"""A file from which a long solve can resume."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.enumerated import Enumerated
from mdpkit.native.archive import Archive, check_writable
from mdpkit.native.results import read_result, write_result
from mdpkit.results.solution import Solution
from mdpkit.runtime.team import Team

# How often the file is renewed. Only speed, and the work lost to a crash, rest on these.
_CHECKPOINT_SECONDS = 1.0  # the shortest wait between two writes
_CHECKPOINT_SHARE = 0.05  # the largest share of the time that writing may take


class Checkpoint:
    """A solution file that always holds a recent iterate. A failure to write it warns, and the solve goes on."""

    def __init__(self, path: str | os.PathLike[str], team: Team) -> None:
        self._team = team
        self._path = Path(path)
        self._due = time.perf_counter() + _CHECKPOINT_SECONDS
        self._failing = False
        if self._path.suffix.lower() != ".npz":
            raise ModelError(f"{path}: a checkpoint is an .npz file. Give it that suffix.")
        team.once(lambda: check_writable(self._path))

    def earlier(self, mdp: Enumerated, criterion: str) -> Solution | None:
        """What the file holds, if it exists. Anything but a solution of a model like this one is left alone."""
        if not self._team.broadcast(self._path.exists()):
            return None
        return self._team.together(lambda: self._read(mdp, criterion))

    def keep(self, solution: Callable[[], Solution], *, now: bool = False) -> None:
        """Renew the file if that is due. Only then is `solution` called."""
        if now or self._team.broadcast(time.perf_counter() >= self._due):
            began = time.perf_counter()
            whole = solution()
            self._team.once(lambda: self._write(whole))
            ended = time.perf_counter()
            self._due = ended + max(_CHECKPOINT_SECONDS, (ended - began) / _CHECKPOINT_SHARE)

    def _read(self, mdp: Enumerated, criterion: str) -> Solution:
        with Archive(self._path) as archive:
            found = read_result(archive) if archive.kind == "solution" else None
        if not (isinstance(found, Solution) and found.criterion == criterion and _alike(found.mdp, mdp)):
            raise ModelError(f"{self._path} is not a checkpoint of this model. Name another file, or delete it.")
        return found

    def _write(self, solution: Solution) -> None:
        try:
            write_result(solution, self._path)
        except (OSError, ModelError, MemoryError) as error:
            if not self._failing:  # one warning for a run of failures
                message = f"The checkpoint {self._path} was not renewed, but the solve goes on. {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._failing = True
        else:
            self._failing = False


def _alike(saved: Enumerated, mdp: Enumerated) -> bool:
    """Whether they have the same sense and size, and the same states in any order."""
    if (saved.sense, saved.n_states, saved.n_pairs) != (mdp.sense, mdp.n_states, mdp.n_pairs):
        return False
    return np.array_equal(saved.states, mdp.states) or bool((saved.state_labels.positions(mdp.states) >= 0).all())
