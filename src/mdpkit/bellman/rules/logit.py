"""Logit choice: each action's payoff gets an independent Gumbel shock, which the decision maker sees first."""

import math
import numbers
from typing import Any, NamedTuple

from mdpkit.model.terms import LARGEST_PAYOFF
from mdpkit.runtime.jit import Floats

_ROUNDINGS_PER_ACTION = 8  # of the sum, from an action's difference, quotient, exponential and addition (soundness)


class Logit(NamedTuple):
    """V = τ·log Σ exp(Q/τ), and each action is taken with probability exp((Q - V)/τ)."""

    temperature: float

    @classmethod
    def of(cls, temperature: Any) -> "Logit":
        if not (isinstance(temperature, numbers.Real) and 0 < float(temperature) <= LARGEST_PAYOFF):
            raise ValueError(f"temperature must be a number above 0, in the payoffs' units; got {temperature!r}.")
        return cls(float(temperature))

    def combine(self, q: Floats) -> float:
        best = -math.inf
        for k in range(len(q)):
            best = max(best, q[k])
        total = 0.0
        for k in range(len(q)):
            q[k] = math.exp((q[k] - best) / self.temperature)  # at most 1, so nothing overflows
            total += q[k]
        for k in range(len(q)):
            q[k] /= total
        return best + self.temperature * math.log(total)

    def rounding_scale(self, n_actions: int) -> float:
        return self.temperature * _ROUNDINGS_PER_ACTION * n_actions
