"""The Bellman operator of a `Model`, in memory proportional to its states."""

import numpy as np

from mdpkit.bellman.operator import Backup, Range, Rounding
from mdpkit.bellman.storage.implicit.chain import ImplicitChain
from mdpkit.bellman.storage.implicit.loop import maximise
from mdpkit.bellman.vectors import HostOperator
from mdpkit.compiler.implicit import Implicit
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Array, Floats
from mdpkit.runtime.rounding import UNIT


class ImplicitOperator(HostOperator):
    def __init__(self, process: Implicit, threads: int | None) -> None:
        super().__init__(process, threads, None)
        self._process, self._careful = process, False
        self._blocks = process.size.blocks(process.n_states, process.runner.threads)

    def backup(self, v: Floats, times: int = 1) -> Backup:
        out, policy = np.empty(len(v)), self._process.runner.empty("action", len(v))
        return Backup(v, out, policy, *self._pass(v, out, policy), self._rounding())

    def gauss_seidel(self, v: Floats, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Floats:
        assert bonus == 0
        v, policy = self.shifted(v, shift), self._process.runner.empty("action", len(v))
        for direction in (1, -1):
            self._pass(v, v, policy, direction)
        return v

    def chain(self) -> ImplicitChain:
        return ImplicitChain(self._process, self.space, self.notes)

    def sharpen(self) -> None:
        self._careful = True

    def _pass(self, v: Floats, out: Floats, policy: Array, in_turn: int = 0) -> tuple[Range, Range]:
        process = self._process
        arguments = self._careful, signed(1.0, process.sense), self.discount, process.terminal_reward, v, out, policy
        return maximise(process, process.runner.dynamics, self._blocks, *arguments, in_turn=in_turn)

    def _rounding(self) -> Rounding:
        """Each Q-factor is divided by its row's sum, which doubles the depth but makes any rescaling exact."""
        process, longest = self._process, self._process.longest
        depth = 5 + longest**2 * UNIT if self._careful else 2 * longest + 1
        mass = min(process.mass_error + longest**2 * UNIT**2, (2 * longest + 2) * UNIT)
        return Rounding(depth, mass, process.largest_reward, process.cancelled_reward, reward_depth=2 * longest + 8)
