"""A user's function of one state, applied to many at once.

It is called with arrays in place of numbers. Where it asks whether a comparison is true, as `max` and `if` do, and the
states disagree, it is run once for each answer. Some states of each branch are then checked by calling it plainly. If
anything fails, it is called for each state.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.errors import ModelError, blaming
from mdpkit.runtime.jit import Array, Floats, frozen

# Only speed rests on these.
_FEWEST = 200  # states
_MOST_QUESTIONS = 500  # in all the runs

_LOGICAL = np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert
_CHECKED = 4  # states of each branch, at each call; that a function which misreads arrays is noticed rests on it


def state_at(points: Floats, i: Any) -> Any:
    return points[i].item() if points.ndim == 1 else tuple(points[i].tolist())


class Vectorised:
    def __init__(self, function: Callable[[Any], Any], name: str) -> None:
        self._function, self._name = function, name
        self._takes_arrays = True

    def __call__(self, points: Floats) -> Floats:
        """A number, or a row of them, for each state."""
        values = None
        if self._takes_arrays and len(points) >= _FEWEST:
            with contextlib.suppress(Exception), np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("error")
                values = self._at_once(points)
            self._takes_arrays = values is not None
        if values is None or not np.isfinite(values.sum()):
            values = self._one_by_one(points)
        return values

    def _one_by_one(self, points: Floats) -> Floats:
        states = points.tolist() if points.ndim == 1 else list(map(tuple, points.tolist()))
        with blaming(f"In {self._name}"):
            values = np.array(list(map(self._function, states)), float)
        if not np.isfinite(values).all():
            raise ModelError(f"{self._name} is not finite at {states[np.argwhere(~np.isfinite(values))[0, 0]]!r}.")
        return values

    def _at_once(self, points: Floats) -> Floats | None:
        pending: list[list[bool]] = [[]]
        asked = position = 0
        within = np.ones(len(points), bool)

        class Column(np.ndarray[Any, Any]):
            def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
                """Only what treats each state apart, and as Python would: NumPy's truths do not add up as numbers."""
                arrays = [np.asarray(x) if isinstance(x, Column) else x for x in inputs]
                if method != "__call__" or options or ufunc.signature:
                    raise TypeError("this mixes the states")
                if ufunc not in _LOGICAL:
                    arrays = [x.astype(float) if isinstance(x, np.ndarray) and x.dtype == bool else x for x in arrays]
                return ufunc(*arrays).view(Column)

            def __bool__(self) -> bool:
                nonlocal asked, position, within
                asked += 1
                if asked > _MOST_QUESTIONS or self.shape != (len(points),):
                    raise TypeError("this cannot be followed")
                truth = np.asarray(self, bool)
                if position == len(answers):
                    yes, no = (within & truth).any(), (within & ~truth).any()
                    if yes and no:
                        pending.append([*answers, False])
                    answers.append(bool(yes))
                within = within & (truth if answers[position] else ~truth)
                position += 1
                return answers[position - 1]

        columns = frozen(points).T.view(Column)
        values = None
        while pending:
            answers = pending.pop()
            position, within = 0, np.ones(len(points), bool)
            found = _as_rows(self._function(columns if points.ndim == 1 else tuple(columns)), len(points))
            places = np.flatnonzero(within)
            places = places[:: len(places) // _CHECKED + 1]
            if not np.allclose(found[places], self._one_by_one(points[places]), rtol=1e-9, atol=0):
                return None
            values = (
                found if values is None else np.where(within if found.ndim == 1 else within[:, None], found, values)
            )
        return values


def _as_rows(found: Any, count: int) -> Array:
    if isinstance(found, list | tuple) or np.ndim(found) == 2:
        return np.stack([_as_rows(part, count) for part in found], axis=1)
    return np.broadcast_to(np.asarray(found, float), count)
