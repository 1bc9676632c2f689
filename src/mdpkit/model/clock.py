"""How the steps of a model stand for continuous time.

Uniformisation lets events happen only at the ticks of a Poisson clock whose rate Λ no pair's total rate exceeds. An
event of rate q then has the probability q/Λ at each tick, and otherwise the state stays. The discount of a step is
Λ/(Λ + interest).
"""

import dataclasses
import math
import numbers
from typing import Any

from mdpkit.errors import ModelError
from mdpkit.model.terms import LARGEST_DISCOUNT

NO_DISCOUNT = "A model in continuous time has no discount for each step. Give interest= in its place."
NO_TIMES = (
    "A model in continuous time takes no horizon and no list of models, since its decisions come at random times. "
    "Make the time left, or the season, a part of the state that an event advances."
)
NO_LOGIT = "Logit choice does not apply in continuous time, where it would depend on how often the steps come."
INSTANT = "Give one above 0. If the action takes no time, give it the outcomes and the duration of what follows it."


@dataclasses.dataclass(frozen=True)
class Clock:
    """How the steps of a model stand for continuous time.

    Attributes:
        rate: The steps in a unit of time, on average.
        interest: A payoff at time t is worth exp(-interest·t) now.
        averaged: Whether a step's payoff is per unit of time, so that the average per step is that per unit of time.
            Otherwise it is an amount, so that values and totals are.
        durations: Whether the rates stand in for fixed durations. They do so only at this interest.
    """

    rate: float
    interest: float
    averaged: bool
    durations: bool

    def __post_init__(self) -> None:
        if self.interest and not self.discount <= LARGEST_DISCOUNT:
            raise ModelError(
                f"interest is {self.interest:g}, which float64 cannot tell from 0 beside events at a rate of "
                f"{self.rate:g}. Give 0 for the long-run average, or slow down the fastest events."
            )

    @property
    def discount(self) -> float:
        return self.rate / (self.rate + self.interest)

    @property
    def tick(self) -> float:
        """The discounted length of a step."""
        return 1 / (self.rate + self.interest)

    @property
    def weight(self) -> float:
        """The payoff of a step, for a payoff of 1 per unit of time."""
        return 1.0 if self.averaged else self.tick

    @property
    def amount(self) -> float:
        """What is really paid, for a step's payoff of 1."""
        return 1 / (self.rate * self.weight)

    @property
    def keeps_shares(self) -> bool:
        """Whether the long-run share of steps in each state is the share of time."""
        return not (self.durations and self.interest)

    def __str__(self) -> str:
        return f"in continuous time, at interest {self.interest:g}" if self.interest else "in continuous time"


def checked_interest(interest: Any) -> float:
    if not (isinstance(interest, numbers.Real) and 0 <= float(interest) < math.inf):
        raise ModelError(f"interest must be a rate per unit of time from 0 up, such as 0.05; got {interest!r}.")
    return float(interest)


def unit_of(clock: Clock | None) -> str:
    """What an average is per."""
    return "unit of time" if clock else "step"


def timing_of(discount: float, clock: Clock | None) -> str:
    return str(clock or f"at discount {discount}")
