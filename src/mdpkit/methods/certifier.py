"""What the driver asks of a criterion: proven bounds from a method's backups."""

import abc
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Backup, LazyPolicy, Notes, Operator, Range, Vector
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Backups
from mdpkit.runtime.jit import Array, Floats, Ints


class Enclosure(NamedTuple):
    """In the solvers' sign: the value lies from `low + offset.low` to `high + offset.high`."""

    low: Floats
    middle: Floats
    high: Floats
    offset: Range
    error_bound: float
    future: Floats | None = None
    """What Q-factors look ahead to, and a warm start begins from, where that is not the value itself."""

    def bounds(self, terminal: Array) -> tuple[Floats, Floats]:
        """With the offsets added, except to the `terminal` states, whose worth is exact."""
        low, high = self.low + self.offset.low, self.high + self.offset.high
        return np.where(terminal, self.low, low), np.where(terminal, self.high, high)


class Certifier(abc.ABC):
    operator: Operator
    """The one that methods are given."""
    gap: float
    """The residual that each unit of error allows."""
    stall_cause = "rounding"
    finished = True
    """False for as long as it has more to do, however small the largest error is."""

    @property
    def work(self) -> int:
        """The transitions that one backup may go through."""
        return self.operator.work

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

    def finer(self, certificate: Certificate, goal: Goal) -> "Certifier | None":
        """One that goes on from a converged solve, if some state needs a smaller error than all share."""
        return None

    def choices(self, certificate: Certificate) -> Ints:
        """Under the maximum, the position of each state's action among its own."""
        return self.operator.to_numpy(certificate.backup.policy)

    def policy(self, certificate: Certificate) -> LazyPolicy:
        """One whose value lies within the same bounds."""
        return self.operator.to_policy(certificate.backup.policy)
