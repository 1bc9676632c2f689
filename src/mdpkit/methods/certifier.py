"""What is being optimised, and how a backup bounds it. This is the discounted criterion; the others build on it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from mdpkit.bellman.certificate import Certificate, certify
from mdpkit.bellman.operator import Backup, Notes, Operator, Range, Vector
from mdpkit.methods.goal import Goal
from mdpkit.runtime.jit import Array, Floats

Method = Callable[[Operator, Vector, Goal], Iterator[Backup]]


class Answer(NamedTuple):
    """For the maximising model: the optimal value lies from `low + offset.low` to `high + offset.high`."""

    low: Floats
    middle: Floats
    high: Floats
    offset: Range
    error_bound: float
    choice: Array
    """The policy, in the form that the model's `chosen` reads."""
    future: Floats | None = None
    """What Q-factors look ahead to, and a warm start begins from, where that is not the value itself."""


class Discounted:
    name = "discounted"

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.notes: Notes | None = operator.notes
        self.gap = 1 - operator.discount
        """The residual that each unit of error allows."""

    def start(self, values: Floats | None) -> Vector:
        return self.operator.vector(values)

    def backups(self, method: Method, v: Vector, goal: Goal) -> Iterator[Backup]:
        """They end only if nothing more can be done."""
        return method(self.operator, v, goal)

    def good_enough(self, certificate: Certificate) -> bool:
        """Whether, if they do end, this is a bound that float64 excuses."""
        return False

    def certify(self, backup: Backup, goal: Goal) -> Certificate:
        return certify(backup, self.operator.discount, self.operator.has_terminals)

    def near_rounding(self, certificate: Certificate, goal: Goal) -> bool:
        """Whether a lack of progress could be rounding's doing."""
        return certificate.error_bound * self.gap < 4 * goal.floor

    def answer(self, certificate: Certificate) -> Answer:
        value, choice = map(self.operator.to_numpy, (certificate.backup.value, certificate.backup.policy))
        return Answer(value, value, value, certificate.offset, certificate.error_bound, choice)
