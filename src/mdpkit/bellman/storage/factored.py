"""The operator of one policy whose period is a product of stored stages."""

import numpy as np

from mdpkit.bellman.operator import Backup, Chain, Range
from mdpkit.bellman.storage.host import HostOperator
from mdpkit.bellman.storage.implicit.chain import RecomputedChain
from mdpkit.bellman.storage.implicit.chance import Chance
from mdpkit.bellman.storage.implicit.rounding import StepRounding, of_period
from mdpkit.compiler.factored import Factored
from mdpkit.runtime.jit import Array, Floats

_NO_DECISION = StepRounding(0, 0.0, 0.0, 0.0, 0.0)


class FactoredOperator(HostOperator):
    def __init__(self, chain: Factored, threads: int | None) -> None:
        super().__init__(chain, threads, None)
        self._chance = Chance(chain.stages, threads)
        self._extra = chain.extra_roundings
        self._policy = np.zeros(chain.n_states, np.int32)
        self._compensated = False

    def backup(self, v: Floats, times: int = 1) -> Backup:
        out = self.vector(self._chance.ahead(v, self.discount, rewards=True, compensated=self._compensated))
        ranges = self.space.range_of_difference(out, v), Range(float(out.min()), float(out.max()))
        rounding = of_period(_NO_DECISION, self._chance.roundings(compensated=self._compensated), self._extra)
        return Backup(v, out, self._policy, *ranges, rounding)

    def chain(self) -> Chain:
        return RecomputedChain(self._expect, self.space, self.discount, cost=1.0)

    def sharpen(self) -> None:
        self._compensated = True

    def _expect(self, policy: Array, discount: float, x: Floats, out: Floats) -> None:
        out[:] = self._chance.ahead(x, discount, rewards=False)
