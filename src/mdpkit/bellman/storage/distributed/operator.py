"""The Bellman operator of a `Part`: each rank's stored operator, with an exchange before it and a reduction after."""

import numpy as np

from mdpkit.bellman.operator import Backup, Range, Rounding
from mdpkit.bellman.storage.distributed.chain import DistributedChain
from mdpkit.bellman.storage.distributed.halo import Gossip, Halo
from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.bellman.storage.distributed.space import DistributedSpace
from mdpkit.bellman.storage.stored.operator import StoredOperator
from mdpkit.bellman.storage.stored.stopping import StoppingSweeps
from mdpkit.bellman.vectors import FEW_ACTIONS
from mdpkit.policy.exploration import Exploration
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.team import Team


class DistributedOperator:
    work = 0  # no helper thread may take over a step, since it would have to call MPI

    def __init__(self, part: Part, team: Team, threads: int | None) -> None:
        self._part, self._team, self._threads, self._halo = part, team, threads, Halo(part, team)
        self._local = team.together(lambda: StoredOperator(part.local, threads, leading=self._halo.own.start))
        self.space, self.notes = DistributedSpace(self._local.space, self._halo), self._local.notes
        self.discount, self.few_actions = part.discount, part.n_pairs <= FEW_ACTIONS * part.n_states
        self.has_terminals = any(team.allgather(self._local.has_terminals))
        self._zeros, self._rounding = np.zeros(part.local.n_states), None

    def vector(self, values: Floats | None) -> Floats:
        v = self._local.vector(None)
        if values is not None:
            v[self._halo.own] = values[slice(*self._part.cuts[self._team.rank :][:2])]
        return self._local.shifted(v, 0.0)

    def to_numpy(self, vector: Array) -> Array:
        """The whole vector, on the ranks that get results. A policy comes as the codes of its actions."""
        if vector.dtype.kind == "i":
            vector = self._part.local.by_state(self._part.local.chosen(vector)[1], -1).astype(np.int32)
        own, counts, n = vector[self._halo.own], np.diff(self._part.cuts), self._part.n_states
        if not self._team.gathers_to_all and self._team.rank > 0:
            self._team.comm.Gatherv(own, None)
            return np.broadcast_to(np.zeros(1, vector.dtype), n)  # takes no memory
        gather = self._team.comm.Allgatherv if self._team.gathers_to_all else self._team.comm.Gatherv
        gather(own, [whole := np.empty(n, vector.dtype), counts])
        return whole

    def backup(self, v: Floats, times: int = 1) -> Backup:
        backup, space = self._local.backup(self._halo.exchange(v)), self.space
        own = *space.own_range(backup.value, v), *space.own_range(backup.value, self._zeros), *backup.rounding
        figures = self._team.figures(*own)
        low, high = figures.min(axis=0).tolist(), figures.max(axis=0).tolist()
        return backup._replace(
            change=Range(low[0], high[1]), extent=Range(low[2], high[3]), rounding=Rounding(*high[4:])
        )

    def shifted(self, v: Floats, shift: float) -> Floats:
        return self._local.shifted(v, shift)

    def gauss_seidel(self, v: Floats, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Floats:
        return self._local.gauss_seidel(self._halo.exchange(v), shift, bonus, threshold)

    def chain(self) -> DistributedChain:
        return DistributedChain(self._local.chain(), self.space, self._halo, self._part)

    def stopping(self) -> "DistributedStopping":
        return DistributedStopping(self._part, self._threads, self.space, self._halo)

    def sharpen(self) -> None:
        self._local.sharpen()


class DistributedStopping(StoppingSweeps):
    def __init__(self, part: Part, threads: int | None, space: DistributedSpace, halo: Halo) -> None:
        super().__init__(part.local, threads)
        self._space, self._halo, self.actions_per_state = space, halo, part.n_pairs / part.n_states

    def sweep(self, stop: Floats, policy: Ints, nu: Exploration, W: Floats, times: int) -> tuple[Floats, Range, int]:
        out = super().sweep(stop, policy, nu, self._halo.exchange(W), 1)[0]
        return out, self._space.range_of_difference(out, W), 1

    def referee(self, W: Floats) -> Gossip:
        return Gossip(self._halo, self._halo.exchange(W))
