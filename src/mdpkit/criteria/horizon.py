"""The expected sum of payoffs over a fixed number of decisions, and then a terminal value."""

import dataclasses

import numpy as np

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.criteria.criterion import Criterion
from mdpkit.model.labels import Labels
from mdpkit.model.matching import ByState, LabelledValues, Sense
from mdpkit.model.terms import rewards_by_state, signed
from mdpkit.runtime.jit import Array, Floats


@dataclasses.dataclass(frozen=True, eq=False)
class Horizon(Criterion):
    name = "horizon"
    limits = Limits("a finite horizon", frozenset({Capability.ENDLESS, Capability.CONTRACTION}))

    horizon: int = 0
    terminal_values: ByState | None = None
    discounts: bool = True

    def run_length(self, discount: float) -> int:
        return self.horizon

    def final_rewards(self, states: Labels, sense: Sense) -> Floats:
        """What these states are worth at the horizon, in the solvers' sign."""
        given = 0.0 if self.terminal_values is None else self.terminal_values
        return rewards_by_state(given, states, sense, "terminal_values")

    def settled(self, states: Labels, sense: Sense, terminal: Array, worth: Floats) -> tuple["Horizon", Floats]:
        """With the terminal values tied to these labels; and those values in the solvers' sign."""
        final = np.where(terminal, worth, self.final_rewards(states, sense))
        return dataclasses.replace(self, terminal_values=LabelledValues(states, signed(final, sense), sense)), final
