"""A policy's chain in a model with chance steps, as the product of stored stages."""

import dataclasses
from collections.abc import Callable

import numpy as np

from mdpkit.compiler.stages import Stage
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Array, Ints


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Factored(Enumerated):
    """Each state that is not terminal has one action."""

    stages: tuple[Stage, ...]
    """The policy's decisions, and then the chance steps."""
    idle: Array
    extra_roundings: int
    """Of a path's probability, where a stage is itself made of several steps or actions."""
    multiplied_out: Callable[[], MDP]

    @property
    def n_pairs(self) -> int:
        return int(np.count_nonzero(~self.idle))

    @property
    def n_transitions(self) -> int:
        return sum(len(stage.rows.successor) for stage in self.stages)

    @property
    def terminal(self) -> Array:
        return self.idle

    def chosen_in(self, states: Ints | slice, choices: Array) -> tuple[Labels, Ints]:
        return Labels("action", 1), choices

    def stored(self) -> MDP:
        return self.multiplied_out().replace(discount=self.discount)
