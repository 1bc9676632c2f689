"""One policy's rows of a stored model."""

import numpy as np

from mdpkit.bellman.operator import Range
from mdpkit.bellman.stored import kernels
from mdpkit.bellman.stored.ilu import IncompleteLU
from mdpkit.bellman.stored.ordering import ReorderedLU
from mdpkit.bellman.vectors import HostSpace, range_of
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Floats, Ints, as_unsigned, frozen
from mdpkit.runtime.threads import Blocks

_MOST_DIRECT = 120  # states up to which dense elimination is quicker than iterating
_LONG_ROW = 100  # rows this long stream from memory well enough where they are


class StoredChain:
    """Short rows are copied side by side, a fixed stride apart, so that a new policy rewrites only what changed."""

    def __init__(self, mdp: MDP, space: HostSpace, threads: int | None) -> None:
        n, rows, longest = mdp.n_states, mdp.rows, mdp.row_survey.longest
        mean = mdp.n_transitions / max(mdp.n_pairs, 1)
        compact = mean < _LONG_ROW and longest <= 2 * mean + 2 and n * longest < mdp.n_transitions
        self.space, self._mdp = space, mdp
        self._stride = longest if compact else 0
        self._copies = np.empty(n * self._stride, rows.successor.dtype), np.empty(n * self._stride)
        self._bounds = np.zeros(n, rows.first.dtype), np.zeros(n, rows.first.dtype)
        successor, probability = map(frozen, self._copies) if compact else rows[1:]
        self._rows = (*self._bounds, successor, probability)
        self._held = np.full(n, -1, np.int32)
        self._blocks = Blocks(n, int(n * (mean + 1)), threads)
        self._spare = np.empty(n)
        self._factors: IncompleteLU | ReorderedLU | None = None
        self._stale = True
        self.cost = (self._blocks.work + 5000) / (mdp.n_transitions + mdp.n_pairs + 5000)

    def follow(self, policy: Ints) -> float:
        model = as_unsigned(self._mdp.first_pair), *self._mdp.rows
        own = self._held, *self._bounds, self._stride, *self._copies
        changed = sum(self._blocks.run(kernels.follow, *model, policy, *own))
        self._stale |= changed > 0
        return changed / len(policy)

    def sweep(self, rhs: Floats, x: Floats, times: int) -> tuple[Floats, Range, int]:
        times = self._blocks.repeats(times)
        out, self._spare = self._spare, x
        change = self._blocks.run(kernels.sweep, *self._rows, self._mdp.discount, times, rhs, x, out)
        return out, range_of(change), times

    def solve_directly(self, rhs: Floats) -> Floats | None:
        if len(rhs) > _MOST_DIRECT:
            return None
        matrix = np.eye(len(rhs))
        kernels.densify(*self._rows, self._mdp.discount, matrix)
        x = np.linalg.solve(matrix, rhs).astype(np.float64, copy=False)
        x[self._held < 0] = 0  # pivoting may leave dust on terminal states
        return x

    def precondition(self, *, another: bool = False) -> IncompleteLU | ReorderedLU:
        if another or self._factors is None:
            kind = ReorderedLU if isinstance(self._factors, IncompleteLU) else IncompleteLU
            self._factors, self._stale = kind(len(self._held), self._mdp.rows), True
        if self._stale:
            self._factors.factor(*self._rows, self._mdp.discount)
            self._stale = False
        return self._factors
