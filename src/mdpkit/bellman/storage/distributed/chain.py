"""One policy's rows over all ranks. Each rank preconditions with the incomplete factors of its own block."""

from mdpkit.bellman.operator import Range
from mdpkit.bellman.storage.distributed.halo import Halo
from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.bellman.storage.distributed.space import DistributedSpace
from mdpkit.bellman.storage.stored.chain import StoredChain
from mdpkit.bellman.storage.stored.ilu import IncompleteLU
from mdpkit.bellman.storage.stored.rebuilt import RebuiltChain
from mdpkit.runtime.jit import Floats, Ints


class DistributedChain:
    def __init__(self, local: StoredChain | RebuiltChain, space: DistributedSpace, halo: Halo, part: Part) -> None:
        self._local, self.space, self._halo, self._n = local, space, halo, part.n_states
        self.cost = float(halo.team.figures(local.cost).max())
        self.set_discount, self.reorder = local.set_discount, local.reorder

    @property
    def discount(self) -> float:
        return self._local.discount

    @property
    def scattered(self) -> bool:
        return any(self._halo.team.allgather(self._local.scattered))

    def follow(self, policy: Ints) -> float:
        changed = self._local.follow(policy) * self._local.space.n
        return min(float(self._halo.team.figures(changed).sum()) / self._n, 1.0)  # at first, ghosts may count too

    def sweep(self, rhs: Floats, x: Floats, times: int) -> tuple[Floats, Range, int]:
        out = self._local.sweep(rhs, self._halo.exchange(x), 1)[0]
        return out, self.space.range_of_difference(out, x), 1

    def solve_directly(self, rhs: Floats, *, last_resort: bool = False) -> None:
        return None

    def precondition(self, v: Floats) -> "CoupledLU":
        return CoupledLU(self._local.precondition(self._halo.exchange(v)), self._halo)


class CoupledLU:
    """The incomplete factors of all ranks together. To each rank's parts, ghosts are just another part."""

    exact = False

    def __init__(self, local: IncompleteLU, halo: Halo) -> None:
        self._local, self._halo, self.recover = local, halo, local.recover
        self._sent = local.place[halo.sent]
        self.patience = int(halo.team.figures(local.patience).max())

    def transform(self, residual: Floats) -> Floats:
        residual[: self._halo.own.start] = 0
        return self._local.transform(residual)

    def apply(self, y: Floats, out: Floats) -> None:
        self._local.apply(y, out, lambda t: self._halo.exchange(t, self._sent))
