"""The expectation over the stored chance steps of a period, taken once for all the decisions before them."""

from collections.abc import Iterator

import numpy as np

from mdpkit.bellman.storage.implicit.rounding import StepRounding
from mdpkit.bellman.storage.stored.backups import q_factors
from mdpkit.bellman.storage.stored.expectation import SumMode, depth
from mdpkit.compiler.stages import Stage
from mdpkit.runtime.jit import Floats, frozen
from mdpkit.runtime.rounding import UNIT
from mdpkit.runtime.threads import Blocks


class Chance:
    def __init__(self, stages: tuple[Stage, ...], threads: int | None) -> None:
        self.stages = stages
        self.work = sum(len(stage.rows.successor) + len(stage.reward) for stage in stages)
        self._blocks = [Blocks(x.rows.count, len(x.rows.successor) + x.rows.count, threads) for x in stages]
        longest = max(len(stage.reward) for stage in stages)
        self._zeros, self._spare = frozen(np.zeros(longest)), np.empty((2, longest))

    def ahead(self, v: Floats, discount: float, *, rewards: bool, compensated: bool = False) -> Floats:
        """What each state after the decision is worth. The next call overwrites it."""
        sum_mode = SumMode(compensated=True, runs=False) if compensated else None
        for turn, (stage, blocks) in enumerate(zip(self.stages[::-1], self._blocks[::-1], strict=True)):
            out = self._spare[turn % 2, : len(stage.reward)]
            blocks.run(q_factors, stage.reward if rewards else self._zeros, discount, stage.rows, sum_mode, v, out)
            v, discount = out, 1.0
        return v

    def roundings(self, *, compensated: bool) -> Iterator[StepRounding]:
        sum_mode = SumMode(compensated=True, runs=False) if compensated else None
        for stage in self.stages:
            second_order = stage.longest**2 * UNIT
            own = depth(stage.longest, sum_mode) + second_order, stage.mass_error + second_order * UNIT
            yield StepRounding(*own, stage.largest_gain, stage.largest_loss, stage.cancelled_reward)
