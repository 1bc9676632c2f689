"""What the driver asks of a criterion: proven bounds from a method's backups."""

import abc
from collections.abc import Iterator
from typing import NamedTuple

from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Backup, LazyPolicy, Notes, Operator, Range, Vector
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Backups
from mdpkit.runtime.jit import Floats


class Enclosure(NamedTuple):
    """In the solvers' sign: the value lies from `low + offset.low` to `high + offset.high`."""

    low: Floats
    middle: Floats
    high: Floats
    offset: Range
    error_bound: float
    future: Floats | None = None
    """What Q-factors look ahead to, and a warm start begins from, where that is not the value itself."""


class Certifier(abc.ABC):
    operator: Operator
    """The one that methods are given."""
    gap: float
    """The residual that each unit of error allows."""
    stall_cause = "rounding"

    @property
    def notes(self) -> Notes | None:
        """What the solve found out about the model as it was given."""
        return self.operator.notes

    def start(self, values: Floats | None) -> Vector:
        return self.operator.vector(values)

    def backups(self, method: Backups, v: Vector, goal: Goal) -> Iterator[Backup]:
        """They end only if nothing more can be done."""
        return method(self.operator, v, goal)

    def good_enough(self, certificate: Certificate) -> bool:
        """Whether, if they end or stall, this is a bound that float64 excuses."""
        return False

    @abc.abstractmethod
    def certify(self, backup: Backup, goal: Goal) -> Certificate: ...

    @abc.abstractmethod
    def near_rounding(self, certificate: Certificate, goal: Goal) -> bool:
        """Whether a lack of progress could be rounding's doing."""

    @abc.abstractmethod
    def enclosure(self, certificate: Certificate) -> Enclosure: ...

    def policy(self, certificate: Certificate) -> LazyPolicy:
        """One whose value lies within the same bounds."""
        return self.operator.to_policy(certificate.backup.policy)
