"""A process that users write as a function that draws its next step."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from mdpkit.model.display import Public
from mdpkit.model.terms import Sense, check_sense, checked_discount


@dataclasses.dataclass(frozen=True)
class Sampler(Public):
    """A process that can be sampled from any state reached so far, but whose probabilities are unknown.

    Args:
        actions: From a state to its feasible actions, as for a `Model`.
        sample: `sample(state, action, rng)` returns (next state, payoff), and draws from `rng`, a NumPy generator.
        start: The state from which all others are reached.
        discount: Below 1.
        sense: "max" if the payoffs are rewards, and "min" if they are costs.

    Example:
        >>> def pull(state, arm, rng):
        ...     return state, arm + rng.normal()
        >>> mk.learn(mk.Sampler(lambda state: [0, 1], pull, start=0, discount=0.5), steps=500, seed=0).action(0)
        1
    """

    _public = ("actions", "discount", "sample", "sense", "start")

    actions: Callable[[Any], Iterable[Any]]
    sample: Callable[[Any, Any, np.random.Generator], tuple[Any, float]]
    _: dataclasses.KW_ONLY
    start: Hashable
    discount: float
    sense: Sense = "max"

    def __post_init__(self) -> None:
        checked_discount(self.discount)
        check_sense(self.sense)
