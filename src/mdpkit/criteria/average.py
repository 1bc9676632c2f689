"""The long-run average reward per step.

For any h, every state's best average, and that of the policy greedy for h, lie between the least and the greatest entry
of Th - h (Odoni, 1969). They meet unless the best average depends on the start.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.certificate import Certificate, backup_error
from mdpkit.bellman.operator import Backup, Notes, Operator, Range, Vector
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.stalling import Stall
from mdpkit.bellman.storage.choice import Storage
from mdpkit.bellman.undiscounted import Undiscounted
from mdpkit.criteria.criterion import Endless
from mdpkit.criteria.restart import bias_by_components
from mdpkit.errors import NoValueError, TooLargeError
from mdpkit.methods.certifier import Certifier, Enclosure
from mdpkit.methods.goal import DEFAULT_TOL, Goal
from mdpkit.methods.method import Backups, Method
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.graph import closed_classes
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import payoff_name, signed
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.runtime.rounding import UNIT

_OWN_ROUNDINGS = 8  # in damping a backup and taking Th - h; soundness rests on it

# These decide when to look, or to give up, and never what is claimed.
_LOOSEST = 1e-4  # relative to the payoffs: a default solve that rounding stops above this has not converged
_FIRST_LOOK = 8  # backups before a search for states whose averages differ
_LOOK_SPACING = 1.2  # the least ratio of the backups before one such search to those before the last
_FIRST_RESTART = 5  # backups without progress before the first restart
_LEAST_RESTARTED = 500  # states; news crosses a smaller model soon enough
_MOST_BLIND = 2000  # backups, where the model is too large for that search
_NEAR_ROUNDING = 2000  # rounding errors of a backup, within which a solve may be stuck


class Average(Endless):
    name = "average"
    limits = Limits("the average criterion", frozenset({Capability.CONTRACTION}))
    needs = frozenset({Capability.MAXIMUM})
    discounts = False

    def scores(self, returns: Floats, averages: Floats) -> Floats:
        return averages

    def certifier(
        self, mdp: Enumerated, rule: Rule | None, method: Method, storage: Storage, notes: Notes | None
    ) -> Certifier:
        operator = storage.operator(self.applied(mdp), rule, notes)
        searches = method.decomposes and isinstance(mdp, MDP) and storage.offers(mdp, Capability.GRAPH_SEARCH)
        return (_Restarting if searches else AverageCertifier)(mdp, operator, damped=method.needs_damping)


class AverageCertifier(Certifier):
    operator: Undiscounted
    stall_cause = "rounding, or by an average that depends on the start,"

    def __init__(self, mdp: Enumerated, operator: Operator, *, damped: bool = False) -> None:
        self.operator = Undiscounted(operator, damped=damped)
        self.operator.gauss_seidel_pays &= isinstance(mdp, MDP) and not operator.has_terminals
        self.gap = self.operator.step_size
        self._mdp = mdp
        self._largest_worth = float(np.abs(mdp.terminal_reward[mdp.terminal]).max(initial=0))
        self._count, self._next_look = 0, _FIRST_LOOK
        self._least_radius = math.inf

    def certify(self, backup: Backup, goal: Goal) -> Certificate:
        change = Range(backup.change.low / self.gap, backup.change.high / self.gap)
        reach = backup.extent.largest + change.largest
        error = backup_error(backup.rounding, 1.0, reach, backup.extent.largest) + _OWN_ROUNDINGS * UNIT * reach
        offset = Range(change.low - error, change.high + error)
        self._count += 1
        # Where the averages differ, the better iterates have a Th - h that is near them, and stays there.
        level = self._least_radius / 4 < offset.radius < 2 * self._least_radius
        if level and self._count >= self._next_look and offset.radius > max(goal.error, 8 * error):
            self._next_look = math.ceil(_LOOK_SPACING * self._count)
            self._refuse_if_uneven(backup, error)
        self._least_radius, self._error = min(self._least_radius, offset.radius), error
        self._largest_payoff = max(backup.rounding.largest_reward, self._largest_worth)
        floor = min(4 * error, _LOOSEST * self._largest_payoff) + 1e-300
        # A terminal state's average is 0, so then only the payoffs give a scale for the tolerance.
        size = self._largest_payoff if self.operator.has_terminals else abs(offset.nearest_zero)
        return Certificate(backup, offset, size, floor)

    def near_rounding(self, certificate: Certificate, goal: Goal) -> bool:
        blind = self._count > _MOST_BLIND and self._stored is None
        return blind or certificate.error_bound < min(_NEAR_ROUNDING * self._error, 2 * self._least_radius)

    def good_enough(self, certificate: Certificate) -> bool:
        return certificate.error_bound <= DEFAULT_TOL * min(1, self._largest_payoff)

    def enclosure(self, certificate: Certificate) -> Enclosure:
        self.operator.audit()
        mdp, bias = self._mdp, self.operator.to_numpy(certificate.backup.source)
        if not self.operator.has_terminals:
            bias = bias - bias[0 if mdp.start is None else mdp.start.argmax()]
        zeros = np.zeros(mdp.n_states)
        return Enclosure(zeros, zeros, zeros, certificate.offset, certificate.error_bound, bias)

    @cached_property
    def _stored(self) -> MDP | None:
        try:
            return self._mdp.stored()
        except TooLargeError:
            return None

    @cached_property
    def _traps(self) -> Ints:
        assert self._stored is not None
        return closed_classes(self._stored, np.ones(self._stored.n_pairs, bool))

    def _refuse_if_uneven(self, backup: Backup, error: float) -> None:
        """If no policy can leave a set where Th - h is low, and the greedy one stays in a set where it is high."""
        if (mdp := self._stored) is None:
            return
        change = (self.operator.to_numpy(backup.value) - self.operator.to_numpy(backup.source)) / self.gap
        greedy = np.zeros(mdp.n_pairs, bool)
        greedy[self.operator.to_policy(backup.policy)().rows_in(mdp).successor] = True
        poor, most = _least_maximum(change, self._traps)
        rich, negated = _least_maximum(-change, closed_classes(mdp, greedy))
        least = -negated
        if most + error < least - error:
            worse, better = ("at most", "at least") if mdp.sense == "max" else ("at least", "at most")
            raise NoValueError(
                f"The long-run average {payoff_name(mdp.sense)} depends on the start: it is {worse} "
                f"{signed(most, mdp.sense):.6g} from state {mdp.state_labels[poor]!r}, and {better} "
                f"{signed(least, mdp.sense):.6g} from state {mdp.state_labels[rich]!r}. Solve the closed parts of the "
                "model apart, or use a discount near 1."
            )


class _Restarting(AverageCertifier):
    """Where the bounds stand still, it goes on from a bias that is found in topological order."""

    def backups(self, method: Backups, v: Vector, goal: Goal) -> Iterator[Backup]:
        mdp, operator = self._mdp.stored(), self.operator
        stall, patience = Stall(factor=2), _FIRST_RESTART
        backups = method(operator, v, goal)
        while (backup := next(backups, None)) is not None:
            yield backup
            if stall.update(backup.change.radius) < patience or mdp.n_states < _LEAST_RESTARTED:
                continue
            stall.waited, patience = 0, 2 * patience  # so that the method's own convergence is kept
            bias = operator.to_numpy(backup.source)
            greedy = operator.to_policy(backup.policy)().rows_in(mdp).successor
            if (better := bias_by_components(mdp, bias, operator.to_numpy(backup.value) - bias, greedy)) is not None:
                backups = method(operator, operator.vector(better), goal)


def _least_maximum(values: Floats, label: Ints) -> tuple[int, float]:
    """A state of the class whose greatest value is least, and that value."""
    greatest = np.full(label.max() + 1, -math.inf)
    np.maximum.at(greatest, label[label >= 0], values[label >= 0])
    state = int(np.where(label >= 0, greatest[label], math.inf).argmin())
    return state, float(greatest[label[state]])
