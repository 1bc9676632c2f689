"""The exploration policy ν of enhanced policy iteration."""

import dataclasses
import math
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mdpkit.model.display import Public
from mdpkit.model.mdp import MDP
from mdpkit.policy.reading import PolicyLike, policy_rows
from mdpkit.runtime.jit import Floats

_STEPS_PER_LOOK, _LOOKS_PER_DOUBLING = 100, 100  # how closely a table follows a schedule that is a function
_NAMED = {"greedy": 0.0, "uniform": 1.0}


@dataclasses.dataclass(frozen=True)
class ByStep(Public):
    """A schedule for `exploration` or `behaviour`. A step is a sample of `learn`, or an iteration of `solve`.

    Args:
        schedule: {step: setting}, where each setting holds from its step on; or a function from the step to a setting.
            A setting is "greedy", "uniform", an ε that mixes the two, or a policy. Steps count from 0.

    Example:
        >>> mdp = mk.load("examples/machine.csv", discount=0.9)
        >>> mk.learn(mdp, exploration=mk.ByStep({0: "uniform", 10_000: 0.1}), seed=0).action("Broken")
        'replace'
    """

    _public = ("schedule",)

    schedule: Mapping[int, Any] | Callable[[int], Any]

    def __post_init__(self) -> None:
        given = self.schedule
        by_steps = isinstance(given, Mapping) and 0 in given and all(isinstance(s, numbers.Real) for s in given)
        if not (by_steps or callable(given)):
            raise ValueError(
                f"ByStep takes {{step: setting}} from step 0 on, or a function of the step; got {given!r}."
            )


ExplorationLike: TypeAlias = Literal["greedy"] | float | PolicyLike | ByStep
"""The names "greedy", "uniform", an ε that mixes the two, a policy, or a schedule of those."""


def at_step(given: Any, step: int) -> Any:
    if not isinstance(given, ByStep):
        return given
    schedule = given.schedule
    return schedule(step) if callable(schedule) else schedule[max(first for first in schedule if first <= step)]


def epsilon_of(given: Any, name: str) -> float:
    epsilon = _NAMED.get(given, given)
    if isinstance(epsilon, str) or not 0 <= epsilon <= 1:
        raise ValueError(f'{name} must be "greedy", "uniform", a number from 0 to 1 or a policy; got {given!r}.')
    return float(epsilon)


class Exploration(NamedTuple):
    """With probability `epsilon` a state's action is drawn by `weights`, and otherwise it is the greedy one."""

    epsilon: float
    weights: Floats
    """By pair; empty where they are uniform."""

    @classmethod
    def of(cls, mdp: MDP | None, exploration: Any) -> "Exploration":
        """From "greedy", "uniform", an ε that mixes the two or, given the whole model, a policy."""
        if isinstance(exploration, ByStep):
            raise ValueError("A single step takes no schedule. Give the exploration for this step.")
        if isinstance(exploration, str | numbers.Real):
            return cls(epsilon_of(exploration, "exploration"), np.empty(0))
        if mdp is None:
            raise ValueError("A policy as the exploration needs the whole model in one process. Run it without MPI.")
        choices = policy_rows(mdp, exploration)
        return cls(1.0, np.bincount(choices.successor.astype(np.int64), choices.probability, mdp.n_pairs))

    def by_pair(self, mdp: MDP, greedy_pairs: Any) -> Floats:
        """ν itself, given the greedy pair of each state that is not terminal."""
        weights = self.weights if len(self.weights) else 1 / np.diff(mdp.first_pair)[mdp.state_codes()]
        mixed: Floats = self.epsilon * weights
        mixed[greedy_pairs] += 1 - self.epsilon
        return mixed


class Explorations:
    """ν at each step of a run on one model."""

    def __init__(self, mdp: MDP, given: Any) -> None:
        self._mdp, self._given = mdp, given
        self._setting = at_step(given, 0)
        self._nu = Exploration.of(mdp, self._setting)

    def at(self, step: int) -> Exploration:
        if (setting := at_step(self._given, step)) is not self._setting:
            self._setting, self._nu = setting, Exploration.of(self._mdp, setting)
        return self._nu

    def steady_for(self, step: int) -> int:
        """For how many steps from this one it may be taken as fixed."""
        schedule = self._given.schedule if isinstance(self._given, ByStep) else {}
        if callable(schedule):
            return max(_STEPS_PER_LOOK - step % _STEPS_PER_LOOK, step // _LOOKS_PER_DOUBLING)
        return min((math.ceil(first - step) for first in schedule if first > step), default=sys.maxsize)
