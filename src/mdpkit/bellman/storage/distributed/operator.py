"""The Bellman operator of a `Part`: each rank's stored operator, with an exchange before it and a reduction after."""

from functools import partial
from typing import Any

import numpy as np

from mdpkit.bellman.operator import Backup, LazyPolicy, Operator, Range, Rounding
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.distributed.chain import DistributedChain
from mdpkit.bellman.storage.distributed.halo import Gossip, Halo
from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.bellman.storage.distributed.space import DistributedSpace
from mdpkit.bellman.storage.host import greedy_policy, has_few_actions
from mdpkit.bellman.storage.stored.enhanced import GoesOn, StoppingSweeps
from mdpkit.bellman.storage.stored.operator import StoredOperator, StoredRuleOperator
from mdpkit.model.rows import offsets
from mdpkit.policy.exploration import Exploration
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.team import Team


class DistributedOperator(Operator):
    work = 0  # no helper thread may take over a step, since it would have to call MPI
    space: DistributedSpace

    def __init__(self, part: Part, rule: Rule | None, team: Team, threads: int | None) -> None:
        self._part, self._rule, self._team, self._threads = part, rule, team, threads
        self._halo = Halo(part, team)
        self._local = team.together(self._local_operator)
        self._zeros = np.zeros(part.local.n_states)
        self.discount, self.notes = part.discount, self._local.notes
        self.has_terminals = any(team.allgather(self._local.has_terminals))
        self.space = DistributedSpace(self._local.space, self._halo)
        self.gauss_seidel_pays = has_few_actions(part)

    def _local_operator(self) -> StoredOperator | StoredRuleOperator:
        ghosts = self._halo.own.start
        if self._rule is None:
            return StoredOperator(self._part.local, self._threads, leading=ghosts)
        return StoredRuleOperator(self._part.local, self._rule, self._threads, leading=ghosts)

    def vector(self, values: Floats | None) -> Floats:
        v = self._local.vector(None)
        if values is not None:
            begin, end = self._part.cuts[self._team.rank : self._team.rank + 2]
            v[self._halo.own] = values[begin:end]
        return self._local.shifted(v, 0.0)

    def to_numpy(self, vector: Array) -> Array:
        """The whole vector, on the ranks that get results. A policy comes as the codes of its actions."""
        if vector.dtype.kind == "i":
            vector = self._local.to_policy(vector)().likeliest.astype(np.int32)
        own, counts, n = vector[self._halo.own], np.diff(self._part.cuts), self._part.n_states
        if not self._team.gathers_to_all and self._team.rank > 0:
            self._team.comm.Gatherv(own, None)
            return np.broadcast_to(np.zeros(1, vector.dtype), n)  # takes no memory
        gather = self._team.comm.Allgatherv if self._team.gathers_to_all else self._team.comm.Gatherv
        whole = np.empty(n, vector.dtype)
        gather(own, [whole, counts])
        return whole

    def to_policy(self, policy: Array) -> LazyPolicy:
        part = self._part
        if self._rule is None:
            return greedy_policy(part, self.to_numpy(policy))
        own = np.diff(part.local.first_pair)[self._halo.own], part.local.action_code, policy
        counts, codes, weights = map(np.concatenate, zip(*self._team.allgather(own), strict=True))
        return partial(TablePolicy, part.state_labels, offsets(counts), part.action_labels, codes, weights)

    def backup(self, v: Floats, times: int = 1) -> Backup:
        backup = self._local.backup(self._halo.exchange(v))
        change, extent = self.space.own_range(backup.value, v), self.space.own_range(backup.value, self._zeros)
        figures = self._team.figures(-change.low, change.high, -extent.low, extent.high, *backup.rounding)
        fall, rise, depth, height, *rounding = figures.max(axis=0).tolist()
        return backup._replace(change=Range(-fall, rise), extent=Range(-depth, height), rounding=Rounding(*rounding))

    def shifted(self, v: Floats, shift: float) -> Floats:
        return self._local.shifted(v, shift)

    def gauss_seidel(self, v: Floats, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Floats:
        v = self._halo.exchange(self.shifted(v, shift))  # only a ghost's owner knows whether it is terminal
        return self._local.gauss_seidel(v, 0.0, bonus, threshold)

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

    def exploration(self, given: Any) -> Exploration:
        return Exploration.of(None, given)

    def _referee(self, W: Floats) -> GoesOn:
        return Gossip(self._halo, self._halo.exchange(W)).goes_on
