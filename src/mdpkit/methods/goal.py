"""When a solve has done enough."""

import copy
import math
import time

from mdpkit.bellman.certificate import Certificate
from mdpkit.runtime.team import Team

DEFAULT_TOL = 1e-6


class Goal:
    """The error to reach, and the time and iterations left to reach it in. A `tol` of 0 means float64's best."""

    def __init__(
        self, tol: float | None, max_iter: int | None, time_limit: float | None, team: Team | None = None
    ) -> None:
        self.tol = tol
        self._team = team if time_limit is not None else None
        self.iterations_left: float = math.inf if max_iter is None else max_iter
        self.started = time.perf_counter()
        self._deadline = [self.started + (math.inf if time_limit is None else time_limit)]  # shared with its parts
        self._share = 1.0
        self.least = 0.0
        """An error that is small enough, however small the values are."""
        self.wanted = self.floor = self._gap = 0.0
        self.warm = False
        """Whether the solve begins from values that the user gave."""
        self.sign_only = False
        """Whether bounds that leave out 0 are enough."""

    def wanted_for(self, size: float) -> float:
        """For values of this size."""
        return max(self._share * (DEFAULT_TOL * min(1, size) if self.tol is None else self.tol), self.least)

    def part(self, share: float = 1.0, *, tol: float | None = None) -> "Goal":
        """For a piece of the solve, which may use this share of the error, or has a tolerance of its own."""
        part = copy.copy(self)
        part.tol, part._share = self.tol if tol is None else tol, share
        return part

    def update(self, certificate: Certificate, least_size: float, gap: float) -> None:
        """Take in what a certificate tells of the size of the values."""
        self.floor, self._gap = certificate.floor, gap
        self.wanted = self.wanted_for(max(certificate.size, least_size))
        if self.sign_only:
            self.wanted = math.inf if certificate.size else 0.0

    @property
    def error(self) -> float:
        return max(self.wanted, self.floor)

    @property
    def residual(self) -> float:
        """A radius of Tv - v that certifies `error` with room to spare."""
        return self._gap * (self.error - self.floor / 2) / 2

    def cancel(self) -> None:
        self._deadline[0] = -math.inf

    def expired(self) -> bool:
        """By the first rank's clock, so that all ranks take the same path."""
        return self._team.broadcast(self.past_deadline()) if self._team else self.past_deadline()

    def past_deadline(self) -> bool:
        return time.perf_counter() >= self._deadline[0]
