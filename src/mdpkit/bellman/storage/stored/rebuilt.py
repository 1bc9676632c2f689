"""Chains whose rows are built anew for each policy, as a model with one action."""

import abc

import numpy as np

from mdpkit.bellman.operator import Notes, Range
from mdpkit.bellman.storage.stored.chain import StoredChain
from mdpkit.bellman.storage.stored.ilu import IncompleteLU
from mdpkit.bellman.storage.stored.ordering import Orderings
from mdpkit.bellman.vectors import HostSpace
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.model.transforms.mixture import under_policy
from mdpkit.runtime.jit import Array, Floats

_NOTABLE_CHANCE = 0.1  # a change in an action's probability that counts as a change of action (speed)


def share_changed(policy: Array, before: Array | None, n_states: int) -> float:
    """The share of states whose action changed. A change of probabilities counts by the probability that moved."""
    if before is None:
        return 1.0
    if policy.dtype.kind == "f":
        return float(np.abs(policy - before).sum()) / (2 * n_states)
    return int((policy != before).reshape(n_states, -1).any(axis=1).sum()) / n_states


class RebuiltChain(abc.ABC):
    cost: float

    def __init__(self, space: HostSpace, discount: float, threads: int | None, notes: Notes, leading: int = 0) -> None:
        self.space, self.discount = space, discount
        self._threads, self._notes, self._leading = threads, notes, leading
        self._policy: Array | None = None
        self._rows: StoredChain

    @abc.abstractmethod
    def model_of(self, policy: Array) -> MDP: ...

    def follow(self, policy: Array) -> float:
        changed = share_changed(policy, self._policy, self.space.n)
        self._policy = policy
        if changed:
            vars(self).pop("_rows", None)  # before the next are built, so that memory holds one policy's
            mdp = self.model_of(policy)
            orderings = Orderings(mdp, self._threads, self._notes, self._leading)
            self._rows = StoredChain(mdp, self.space, self._threads, orderings, mdp.n_transitions)
            self._rows.set_discount(self.discount)
            self._rows.follow(-mdp.terminal.astype(np.int32))  # the one action, or -1 for none
        return changed

    @property
    def scattered(self) -> bool:
        return self._rows.scattered

    def set_discount(self, discount: float) -> None:
        self.discount = discount
        if self._policy is not None:
            self._rows.set_discount(discount)

    def sweep(self, rhs: Floats, x: Floats, times: int) -> tuple[Floats, Range, int]:
        return self._rows.sweep(rhs, x, times)

    def solve_directly(self, rhs: Floats, *, last_resort: bool = False) -> Floats | None:
        return self._rows.solve_directly(rhs, last_resort=last_resort)

    def precondition(self, v: Floats) -> IncompleteLU:
        return self._rows.precondition(v)

    def reorder(self) -> None:
        self._rows.reorder()


class MixedChain(RebuiltChain):
    """Of a stored model's randomised policies, which come as a probability for each pair."""

    cost = 0.5  # a sweep reads as many entries as a backup, but has no rule to apply; only speed rests on it

    def __init__(self, mdp: MDP, space: HostSpace, threads: int | None, notes: Notes, leading: int) -> None:
        super().__init__(space, mdp.discount, threads, notes, leading)
        self._mdp = mdp
        self._before: Floats | None = None

    def follow(self, policy: Floats) -> float:
        self._before = self._policy
        return super().follow(policy)

    @property
    def changed(self) -> Array:
        """Whether the last policy chooses notably otherwise than the one before, by state."""
        if self._before is None or self._policy is None:
            return np.ones(self.space.n, bool)
        moved = np.abs(self._policy - self._before) > _NOTABLE_CHANCE
        return np.bincount(self._mdp.state_codes()[moved], minlength=self.space.n) > 0

    def model_of(self, policy: Floats) -> MDP:
        vars(self).pop("_followed", None)  # so that memory holds one policy's rows
        pairs = np.flatnonzero(policy)
        first = offsets(np.diff(pairs.searchsorted(self._mdp.first_pair)))
        self._followed = under_policy(self._mdp, Rows.of(first, pairs, policy[pairs]))
        return self._followed

    def rows(self) -> Rows:
        """One for each state."""
        rows = self._followed.rows
        return Rows.of(rows.first[self._followed.first_pair], *rows[1:])
