"""The Bellman operator of an `MDP` in this process's memory."""

from functools import cache, partial

import numpy as np

from mdpkit.bellman.operator import Backup, Notes, Rounding
from mdpkit.bellman.storage.stored import pruning
from mdpkit.bellman.storage.stored.backups import PlainBackups
from mdpkit.bellman.storage.stored.chain import StoredChain
from mdpkit.bellman.storage.stored.expectation import SumMode, depth, sum_mode_of
from mdpkit.bellman.storage.stored.gauss_seidel import gauss_seidel
from mdpkit.bellman.storage.stored.ordering import Orderings
from mdpkit.bellman.storage.stored.sharing import shared_backups
from mdpkit.bellman.storage.stored.stopping import StoppingSweeps
from mdpkit.bellman.vectors import HostOperator, range_of
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.memory import empty
from mdpkit.runtime.rounding import UNIT


def rounding_of(mdp: MDP, sum_mode: SumMode) -> Rounding:
    """Compensated sums are worth a pass that finds the rows' exact sums."""
    longest = mdp.row_survey.longest
    mass = mdp.rows.mass_error() if sum_mode and sum_mode[0] else mdp.row_survey.mass_error + max(longest - 1, 0) * UNIT
    second_order = longest**2 * UNIT  # what compensated sums leave, in roundings
    mass += (second_order + 2 * mdp.extra_roundings) * UNIT
    return Rounding(depth(longest, sum_mode) + second_order, mass, mdp.largest_reward, mdp.cancelled_reward)


class StoredOperator(HostOperator):
    def __init__(self, mdp: MDP, threads: int | None, notes: Notes | None = None, leading: int = 0) -> None:
        super().__init__(mdp, threads, notes, leading)
        self._mdp, self._threads, self._sum_mode = mdp, threads, sum_mode_of(mdp)
        self._rounding, self._orderings = rounding_of(mdp, self._sum_mode), Orderings(mdp, threads, self.notes, leading)
        shared = shared_backups(mdp, threads)
        work = shared.work if shared else mdp.n_transitions + mdp.n_pairs
        self._chain = cache(partial(StoredChain, mdp, self.space, threads, self._orderings, work))
        self._backups: PlainBackups = shared or (
            pruning.PrunedBackups(mdp, threads, self._chain, self._rounding)
            if pruning.pays(mdp)
            else PlainBackups(mdp, threads)
        )

    def backup(self, v: Floats, times: int = 1) -> Backup:
        times = self._backups.repeats(times)
        v = v if times == 1 else v.copy()
        out, policy = empty(len(v)), empty(len(v), np.int32)
        change, extent = zip(*self._backups.run(self._sum_mode, times, v, out, policy), strict=True)
        backup = Backup(v, out, policy, range_of(change), range_of(extent), self._rounding, times)
        self._backups.record(backup)
        return backup

    def gauss_seidel(self, v: Floats, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Floats:
        seeds = np.ones(len(v), bool) if threshold is None else self._chain().changed
        terms = float(bonus), self.discount - self._chain().discount, threshold or 0.0
        return gauss_seidel(self._mdp, self._orderings.current(v), self.shifted(v, shift), seeds, *terms)

    def chain(self) -> StoredChain:
        return self._chain()

    def stopping(self) -> StoppingSweeps:
        return StoppingSweeps(self._mdp, self._threads)

    def sharpen(self) -> None:
        self._sum_mode = sum_mode_of(self._mdp, compensated=True)
        self._rounding = rounding_of(self._mdp, self._sum_mode)
