"""The long-run average reward per step.

For any h, every state's best average, and that of the policy greedy for h, lie between the least and the greatest entry
of Th - h (Odoni, 1969). They meet unless the best average depends on the start.
"""

import math
from functools import cached_property

import numpy as np

from mdpkit.bellman.certificate import Certificate, backup_error
from mdpkit.bellman.operator import Backup, Operator, Range
from mdpkit.bellman.undiscounted import Undiscounted
from mdpkit.errors import ModelError, TooLargeError
from mdpkit.methods.certifier import Answer, Discounted
from mdpkit.methods.goal import Goal
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.graph import closed_classes
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import payoff_name, signed
from mdpkit.policy.reading import pairs_of
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.runtime.rounding import UNIT

_LOOSEST = 1e-4  # relative to the payoffs: a default solve that rounding stops above this has not converged
_FIRST_LOOK = 8  # backups before a search for states whose averages differ; later ones come at each doubling
_MOST_BLIND = 2000  # backups, where the model is too large for that search


class Average(Discounted):
    name = "average"
    operator: Undiscounted

    def __init__(self, mdp: Enumerated, operator: Operator, *, lazy: bool = False) -> None:
        self.operator = Undiscounted(operator, lazy=lazy)
        self.operator.few_actions &= isinstance(mdp, MDP) and not operator.has_terminals
        self._mdp, self.gap = mdp, self.operator.share
        self.notes, self._largest_worth = (
            operator.notes,
            float(np.abs(mdp.terminal_reward[mdp.terminal]).max(initial=0)),
        )
        self._before = math.inf
        self._count, self._next_look, self._last_gap = 0, _FIRST_LOOK, self.operator.gap

    def certify(self, backup: Backup, goal: Goal) -> Certificate:
        change, size = Range(*(x / self.gap for x in backup.change)), backup.extent.largest
        error = backup_error(backup.rounding, 1.0, size + change.largest, size) + 8 * UNIT * (size + change.largest)
        offset = Range(change.low - error, change.high + error)
        self._count += 1
        if self._count >= self._next_look or self.operator.gap < self._last_gap / 1e3:
            self._next_look, self._last_gap = 2 * self._count, self.operator.gap
            if offset.radius > max(goal.error, 8 * error) and offset.radius > self._before / 4:
                self._refuse_if_uneven(backup, error)
        self._before, self._error = offset.radius, error
        floor = min(4 * error, _LOOSEST * max(backup.rounding.largest_reward, self._largest_worth)) + 1e-300
        return Certificate(backup, offset, abs(offset.nearest_zero), floor)

    def near_rounding(self, certificate: Certificate, goal: Goal) -> bool:
        blind = self._count > _MOST_BLIND and self._stored is None
        return blind or certificate.error_bound < 2000 * self._error

    def answer(self, certificate: Certificate) -> Answer:
        mdp, bias = self._mdp, self.operator.to_numpy(certificate.backup.source)
        if not self.operator.has_terminals:
            bias = bias - bias[0 if mdp.start is None else mdp.start.argmax()]
        zeros, choice = np.zeros(mdp.n_states), self.operator.to_numpy(certificate.backup.policy)
        return Answer(zeros, zeros, zeros, certificate.offset, certificate.error_bound, choice, bias)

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
        labels, codes = self._mdp.chosen(self.operator.to_numpy(backup.policy))
        greedy = np.zeros(mdp.n_pairs, bool)
        greedy[pairs_of(mdp, np.flatnonzero(~mdp.terminal), labels.take(codes))] = True
        poor, most = _least_maximum(change, self._traps)
        rich, least = _least_maximum(-change, closed_classes(mdp, greedy))
        if most + error < -least - error:
            words = ("at most", "at least")[:: 1 if mdp.sense == "max" else -1]
            poorer, richer = (
                f"{word} {signed(x, mdp.sense):.6g}" for word, x in zip(words, (most, -least), strict=True)
            )
            raise ModelError(
                f"The long-run average {payoff_name(mdp.sense)} depends on the start: it is {poorer} from state "
                f"{mdp.state_labels[poor]!r}, and {richer} from state {mdp.state_labels[rich]!r}. Solve the closed "
                "parts of the model apart, or use a discount near 1."
            )


def _least_maximum(values: Floats, label: Ints) -> tuple[int, float]:
    """A state of the class whose greatest value is least, and that value."""
    greatest = np.full(label.max() + 1, -math.inf)
    np.maximum.at(greatest, label[label >= 0], values[label >= 0])
    state = int(np.where(label >= 0, greatest[label], math.inf).argmin())
    return state, float(greatest[label[state]])
