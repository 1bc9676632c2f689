"""The Bellman operator of an `MDP` in this process's memory."""

import numpy as np

from mdpkit.bellman.operator import Backup, Rounding
from mdpkit.bellman.stored import kernels, pruning
from mdpkit.bellman.stored.chain import StoredChain
from mdpkit.bellman.vectors import HostOperator, range_of
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Floats, as_unsigned
from mdpkit.runtime.rounding import UNIT
from mdpkit.runtime.threads import Blocks


def rounding_of(mdp: MDP, depth: int, *, careful: bool = False) -> Rounding:
    """For backups of this depth. Being `careful` spends a pass on finding the rows' exact sums."""
    longest = mdp.row_survey.longest
    if careful:
        mass = max(mdp.rows.blocks().run(kernels.mass_error, mdp.rows.first, mdp.rows.probability))
    else:
        mass = mdp.row_survey.mass_error + max(longest - 1, 0) * UNIT
    second_order = longest**2 * UNIT  # what compensated sums leave, in roundings
    mass += (second_order + 2 * mdp.extra_roundings) * UNIT
    return Rounding(depth + second_order, mass, mdp.largest_gain, mdp.cancelled_gain)


class StoredOperator(HostOperator):
    def __init__(self, mdp: MDP, threads: int | None) -> None:
        super().__init__(mdp, threads)
        self._mdp, self._threads = mdp, threads
        self._model = (as_unsigned(mdp.first_pair), *mdp.rows, mdp.gain)
        self._blocks = Blocks(mdp.n_states, mdp.n_transitions, threads, mdp.state_at)
        self._mode, self._unused = kernels.QUICK, True
        self._rounding = rounding_of(mdp, kernels.depth(mdp.row_survey.longest))
        self._pruner = pruning.Pruner(mdp, self.space, self._rounding) if pruning.pays(mdp) else None

    def backup(self, v: Floats, times: int = 1) -> Backup:
        times = self._blocks.repeats(times)
        v = v if times == 1 else v.copy()
        out, policy = np.empty(len(v)), np.empty(len(v), np.int32)
        mode = kernels.BLANK if self._unused and times == 1 and not v.any() else self._mode
        pruner = self._pruner if times == 1 else None
        settings = self._mdp.terminal_gain, self.discount, mode, times, pruner and pruner.ceilings(v)
        change, extent = zip(*self._blocks.run(kernels.backup, *self._model, *settings, v, out, policy), strict=True)
        backup, self._unused = Backup(v, out, policy, range_of(change), range_of(extent), self._rounding, times), False
        if pruner:
            pruner.last = backup
        return backup

    def relax(self, v: Floats, shift: float) -> Floats:
        v = self.shifted(v, shift)
        for begin, end in self._blocks.ranges:
            kernels.relax(begin, end, 1, *self._model, self.discount, v)
        for begin, end in reversed(self._blocks.ranges):
            kernels.relax(end - 1, begin - 1, -1, *self._model, self.discount, v)
        return v

    def chain(self) -> StoredChain:
        return StoredChain(self._mdp, self.space, self._threads)

    def sharpen(self) -> None:
        self._mode = kernels.CAREFUL
        self._rounding = rounding_of(self._mdp, kernels.CAREFUL_DEPTH, careful=True)
