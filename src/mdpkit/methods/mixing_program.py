"""The best mixture of some policies' long-run occupancies within budgets: the master program of column generation."""

import numpy as np

from mdpkit.runtime.highs import Program
from mdpkit.runtime.jit import Floats


class MixingProgram:
    """Until `seek_reward` is called it minimises the excess over the budgets, each counted in its own unit."""

    def __init__(self, limits: Floats, units: Floats) -> None:
        count, self._units = len(limits), units
        self._program = Program(np.r_[1.0, np.full(count, -np.inf)], np.r_[1.0, limits / units])
        self._program.add_columns(np.full(count, -1.0), -np.eye(count + 1)[1:])
        self._rewards: list[float] = []
        self._unit = 1.0
        self.feasible = False

    def add(self, reward: float, use: Floats) -> None:
        self._rewards.append(reward)
        worth = reward / self._unit if self.feasible else 0.0
        self._program.add_columns(np.array([worth]), np.r_[1.0, use / self._units][None])

    def seek_reward(self, excess: Floats) -> None:
        """`excess` is what rounding has left."""
        self.feasible = True
        self._unit = float(np.abs(self._rewards).max()) or 1.0
        self._program.cap_columns(np.arange(len(excess)), float(excess.max(initial=0)))
        self._program.set_costs(np.r_[np.zeros(len(excess)), np.array(self._rewards) / self._unit])

    def solution(self) -> tuple[Floats, Floats, Floats] | None:
        """The policies' weights, the excesses, and the budgets' prices; or None if the simplex method fails."""
        if self._program.run() != "optimal":
            return None
        x, duals = self._program.solution()
        count = len(self._units)
        return x[count:], x[:count], (duals[1:] * self._unit / self._units).clip(0)
