"""For a search in plain Python, whose runs keep coming back to the same states: ask the model only once."""

import copy
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

from mdpkit.model.functions import Model

_MOST_OUTCOMES = 1_000_000  # of one function, after which all are forgotten; it bounds the memory


class Remembered:
    """A function that gives outcomes. No job that calls it is compiled."""

    def __init__(self, function: Callable[..., Iterable[Any]], n_labels: int) -> None:
        """Its first `n_labels` arguments are a state and perhaps an action. The rest must never change."""
        functools.update_wrapper(self, function, updated=())  # its signature shows whether it takes the params
        self._function, self._n_labels = function, n_labels
        self._known: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._size = 0
        self._seconds = 0.0
        """That the function took, for the outcomes that are known."""

    @property
    def seconds_per_outcome(self) -> float:
        return self._seconds / max(self._size, 1)

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        labels = arguments[: self._n_labels]
        outcomes = self._known.get(labels)
        if outcomes is None:
            if self._size > _MOST_OUTCOMES:
                self._known, self._size, self._seconds = {}, 0, 0.0
            began = time.perf_counter()
            given = self._function(*arguments)  # it may fill one list anew for each outcome
            outcomes = self._known[labels] = tuple(own if type(own) is tuple else copy.copy(own) for own in given)
            self._size += len(outcomes)
            self._seconds += time.perf_counter() - began
        return outcomes

    def __reduce__(self) -> tuple[Any, ...]:
        return Remembered, (self._function, self._n_labels)


def remembering(model: Model) -> Model:
    if isinstance(model.transitions, Remembered):
        return model
    return model.replace(transitions=Remembered(model.transitions, 2), then=[Remembered(own, 1) for own in model.then])


def seconds_per_outcome(model: Model) -> float:
    """That its slowest `Remembered` function has taken."""
    return max((own.seconds_per_outcome for own in model.functions if isinstance(own, Remembered)), default=0.0)
