"""Solve a stored model piece by piece, with bounds for each state.

Strongly connected components are taken in topological order. One that is too hard for `Topological` becomes a model of
its own, for the criterion's iterative certifier. That one's error is the same in all states, so where payoffs have one
sign the states with small values are solved again, at their own scale, until each has its digits.
"""

import abc
import dataclasses
import math
import threading
from collections.abc import Generator, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Backup, LazyPolicy, Notes, Range, Rounding
from mdpkit.bellman.storage.host import greedy_policy
from mdpkit.bellman.storage.stored.topological import Topological
from mdpkit.criteria.qualitative import Settled, settle_zeros, sign_of
from mdpkit.methods.auto import adaptive
from mdpkit.methods.certifier import Certifier, Enclosure
from mdpkit.methods.driver import Run, rounds
from mdpkit.methods.goal import DEFAULT_TOL, Goal
from mdpkit.methods.method import Backups
from mdpkit.model.graph import Backwards
from mdpkit.model.mdp import MDP
from mdpkit.model.strong import Decomposition
from mdpkit.model.transforms.collapse import Collapsed
from mdpkit.model.transforms.restrict import NEGLIGIBLE, Restricted
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.runtime.memory import empty, require_room
from mdpkit.runtime.rounding import UNIT

# These decide what to try and when to give up, and never what is claimed.
_EXCUSED = 1e-8  # a default solve does not try again to get below this share of a value
_LOOSEST = 1e-4  # and has not converged if rounding stops it above this share of the largest
_MOST_SHARES = 100  # into which the tolerance is split among the hard components
_HALFWAY = 20  # the rounds of refinement that use up half the tolerance
_DEPTH = 1e-13  # the least error that one of them asks for, relative to its largest value
_LEAST_UNSCALED = 1e-60  # a smaller error is left to them, since they scale the values and so avoid underflow
_PROGRESS = 0.5  # the share of the loose states' size or number that may be left after it
_BYTES_PER_STATE = 100  # only the check for memory rests on it

_NOTHING = Range(0.0, 0.0)
_TICK = Backup(None, None, None, _NOTHING, _NOTHING, Rounding(0, 0, 0, 0))  # only its `steps` count

Pauses = Iterator[None]
"""Work that yields now and then, so that the driver may stop it."""
Attempt = Generator[None, None, bool]
"""The same, which returns whether it succeeded."""


class _Piece(NamedTuple):
    """An iterative solve of some states, as far as it has got."""

    part: Restricted
    certifier: Certifier
    run: Run


class Piecewise(Certifier):
    """Its "backups" only count the steps of its own work, and the bounds that it keeps are the certificate."""

    gap = 0.0

    def __init__(self, mdp: MDP, notes: Notes | None) -> None:
        require_room(_BYTES_PER_STATE * mdp.n_states, f"Solving for {mdp.n_states:,} states", "Try mk.lralp.")
        self._original, self._notes = mdp, notes
        self.finished = False
        self._working = threading.Lock()  # after Ctrl-C, a helper thread goes on to the next pause
        self._steps = 0
        self._piece: _Piece | None = None
        self._initial: Floats | None = None
        self._reset(Collapsed(mdp, None, may_stop=False))

    @abc.abstractmethod
    def _solve(self, method: Backups, goal: Goal) -> Pauses:
        """Fill in the bounds and the policy, by way of `_in_order`, `_as_a_whole` and `_refine`."""

    @abc.abstractmethod
    def _iterative(self, mdp: MDP, notes: Notes | None) -> Certifier:
        """The certifier for a piece."""

    def _reset(self, collapsed: Collapsed, settled: Settled | None = None) -> None:
        n = collapsed.mdp.n_states
        self._open: Ints | slice | None = slice(None)
        """The states that have no bounds yet."""
        # Ctrl-C can come during a call, so none is made while the arrays and the model differ in size.
        self._bounds, self._choice, self._guess = empty((n, 2)), np.zeros(n, np.int32), np.zeros(n)
        self._collapsed, self._mdp = collapsed, collapsed.mdp
        if settled:
            if self._mdp.must_end:  # what that decides is settled
                self._mdp = dataclasses.replace(self._mdp, must_end=False)
            self._bounds[:], self._choice[:] = settled.value[:, None], settled.choice
            self._open = np.flatnonzero(~settled.known)

    @cached_property
    def _sign(self) -> int:
        return sign_of(self._original)

    @property
    def notes(self) -> Notes | None:
        return self._notes

    @property
    def work(self) -> int:
        return self._original.n_transitions

    def start(self, values: Floats | None) -> None:
        self._initial = values

    def backups(self, method: Backups, v: None, goal: Goal) -> Iterator[Backup]:
        pauses = self._solve(method, goal)
        while not self.finished:
            self._steps = 0
            with self._working:
                ended = next(pauses, True)
                self._error, self._size = self._error_and_size()
                self.finished = bool(ended)
            yield _TICK._replace(steps=max(self._steps, 1))

    def _in_order(self, parts: Decomposition, method: Backups | None, goal: Goal) -> Attempt:
        """With no `method` for the hard components, it fails at the first."""
        solver = Topological(self._mdp, parts, self._bounds, self._choice)
        while solver.finished < len(parts.order):
            going = solver.advance()
            self._open = parts.order[solver.finished :]
            if going and len(self._open):
                yield
            elif not going:
                if method is None:
                    return False
                states, later = solver.skip()
                share = 1 / min(1 + later + len(parts.spans), _MOST_SHARES)
                if not (yield from self._together(np.sort(states), method, goal.part(share))):
                    return False
        self._open = None
        return True

    def _as_a_whole(self, collapsed: Collapsed, settled: Settled, method: Backups, goal: Goal) -> Pauses:
        self._reset(collapsed, settled)
        unknown = np.flatnonzero(~settled.known)
        converged = not len(unknown) or (yield from self._together(unknown, method, goal.part()))
        self._open = None
        if converged and self._sign and not goal.tol:
            yield from self._refine(goal)

    def _together(self, states: Ints, method: Backups, goal: Goal) -> Attempt:
        """Solve some open states as one model. Those that they lead to must have their bounds."""
        whole = len(states) + np.count_nonzero(self._mdp.terminal) == self._mdp.n_states
        part = Restricted(self._mdp, None if whole else states.astype(np.int64), self._bounds, self._sign)
        self._bounds[states] = -math.inf, math.inf
        goal.least = _LEAST_UNSCALED if self._sign and not goal.tol else 0.0
        start = None if self._initial is None else self._collapsed.contracted(self._initial)[part.states]
        return (yield from self._iterate(part, method, start, goal))

    def _iterate(self, part: Restricted, method: Backups, start: Floats | None, goal: Goal) -> Attempt:
        if self._steps:  # those of the last piece may have been the last allowed
            goal.iterations_left -= self._steps
            yield
        whole = part.mdp is self._original
        certifier = self._iterative(part.mdp, self._notes if whole else None)
        if start is not None:
            start = np.pad(start * part.scale, (0, part.mdp.n_states - len(start)))
        goal.warm = start is not None
        done = 0
        for run in rounds(method, certifier, certifier.start(start), goal):
            self._piece = _Piece(part, certifier, run)
            self._steps += run.history[-1].iteration - done
            done = run.history[-1].iteration
            if run.ending in ("converged", "rounding"):
                break
            yield
        self._take_in(self._bounds, self._choice)
        self._piece = None
        self._notes = certifier.notes if whole else self._notes
        self.stall_cause = certifier.stall_cause
        return run.ending == "converged"

    def _take_in(self, bounds: Floats, choice: Ints) -> None:
        """Narrow these by the piece in hand. The action goes with the better lower bound, and so attains it."""
        if self._piece is None:
            return
        part, certifier, run = self._piece
        found, states = certifier.enclosure(run.certificate), part.states
        low, high = part.widened(*found.bounds(part.mdp.terminal))
        better = low >= bounds[states, 0]
        choice[states[better]] = part.choices(certifier.choices(run.certificate))[better]
        bounds[states, 0], bounds[states, 1] = np.maximum(bounds[states, 0], low), np.minimum(bounds[states, 1], high)
        self._guess[states] = found.middle[: len(states)] / part.scale

    def _refine(self, goal: Goal) -> Pauses:
        """Solve the loose states again, with the others fixed, for as long as that helps."""
        last_size = last_count = math.inf
        for round_ in range(1, round(math.log(NEGLIGIBLE, _PROGRESS))):
            if not self.is_loose(goal):
                return
            share = round_ / (round_ + _HALFWAY)  # the errors of all rounds add up
            states = np.flatnonzero(self._errors() > share * self._wanted(goal))
            size = float(np.abs(self._bounds[states]).max())
            if not (size < _PROGRESS * last_size or len(states) < _PROGRESS * last_count) or size == math.inf:
                return
            last_size, last_count = size, len(states)
            if self._sign and round_ == 1:
                states = self._without_zeros(states)
            if len(states):
                step = share - (round_ - 1) / (round_ - 1 + _HALFWAY)
                tol = max(step / 2 * self._wanted(goal)[states].min(), 0 if goal.tol else _DEPTH * size)
                scale = 2.0 ** -math.frexp(size)[1] if self._sign and size < UNIT else 1.0
                part = Restricted(self._mdp, states, self._bounds, self._sign, scale)
                yield from self._iterate(part, adaptive, self._bounds[part.states].mean(1), goal.part(tol=tol * scale))

    def _without_zeros(self, states: Ints) -> Ints:
        """Settle those that are worth exactly 0, which no iteration could prove."""
        if not (self._sign * self._bounds[states, int(self._sign < 0)] <= 0).any():
            return states
        part = Restricted(self._mdp, states, self._bounds, self._sign)
        settled = Settled(part.mdp)
        settle_zeros(settled, Backwards(part.mdp, part.mdp.reward == 0), self._sign)
        zero = (settled.known & ~part.mdp.terminal)[: len(part.states)]
        self._bounds[part.states[zero]] = 0.0, part.unpaid
        self._choice[part.states[zero]] = part.choices(settled.choice)[zero]
        return np.setdiff1d(states, part.states[zero], assume_unique=True)

    def _errors(self) -> Floats:
        """Half of each gap; NaN where a value is infinite."""
        with np.errstate(invalid="ignore"):
            errors: Floats = np.subtract(self._bounds[:, 1], self._bounds[:, 0], out=empty(len(self._bounds)))
        errors *= 0.5
        return errors

    def _sizes(self) -> Floats:
        """A lower bound on the size of each finite value."""
        sizes: Floats = np.maximum(self._bounds[:, 0], -self._bounds[:, 1]).clip(0)
        sizes[sizes == math.inf] = 0
        return sizes

    def _wanted(self, goal: Goal) -> Floats:
        sizes = self._sizes()
        if goal.tol:
            return np.full(len(sizes), goal.tol)
        if not self._sign:
            sizes[:] = max(sizes.max(), self._mdp.cancelled_reward)
        wanted: Floats = np.maximum(DEFAULT_TOL * sizes.clip(max=1), _EXCUSED * sizes) + NEGLIGIBLE
        return wanted

    def is_loose(self, goal: Goal) -> bool:
        errors = self._errors()
        suspect = bool(goal.tol) or (errors > _EXCUSED * np.abs(self._bounds[:, 0])).any()  # is quicker to ask
        return bool(suspect and (errors > self._wanted(goal)).any())

    def _error_and_size(self) -> tuple[float, float]:
        error, size = math.inf, 1.0
        if self._open is None:
            low, high = self._bounds.T
            error, size = float(np.fmax.reduce(self._errors(), initial=0)), max(low.max(), -high.min(), 0)
            size = max(size if size < math.inf else self._sizes().max(), self._mdp.cancelled_reward)
            error += 2 * UNIT * (size + error)  # for the midpoints
        elif self._piece and len(self._piece.part.states) >= len(self._guess[self._open]):
            part, _, run = self._piece
            error, size = run.certificate.error_bound + part.gap, run.certificate.size
        return float(error), float(size)

    def certify(self, backup: Backup, goal: Goal) -> Certificate:
        return Certificate(backup, _NOTHING, self._size, 0.0, self._error)

    def near_rounding(self, certificate: Certificate, goal: Goal) -> bool:
        return False  # each piece watches for that itself

    def good_enough(self, certificate: Certificate) -> bool:
        return certificate.error_bound <= _LOOSEST * certificate.size + NEGLIGIBLE

    def _so_far(self) -> tuple[Floats, Ints]:
        with self._working:
            if self.finished:
                return self._bounds, self._choice
            bounds, choice = self._bounds.copy(), self._choice.copy()
        if self._open is not None:
            bounds[self._open] = -math.inf, math.inf
            bounds[self._mdp.terminal] = self._mdp.terminal_reward[self._mdp.terminal, None]
        self._take_in(bounds, choice)
        choice[self._mdp.terminal] = -1
        return bounds, choice

    def enclosure(self, certificate: Certificate) -> Enclosure:
        low, high = self._so_far()[0].T
        error = self._error
        with np.errstate(invalid="ignore"):
            middle = np.add(low, high, out=empty(len(low)))
            middle *= 0.5
            if not (self.finished and self.good_enough(certificate)):  # as a rule, the upper bound is the loose one
                middle = np.where(high - low > _LOOSEST * self._size, self._guess.clip(low, high), middle)
                error = float(np.fmax.reduce(np.maximum(high - middle, middle - low), initial=0)) * (1 + 4 * UNIT)
        low, middle, high = map(self._collapsed.expanded, (low, middle, high))
        return Enclosure(low, middle, high, _NOTHING, error)

    def policy(self, certificate: Certificate) -> LazyPolicy:
        return greedy_policy(self._original, self._collapsed.policy(self._so_far()[1]))
