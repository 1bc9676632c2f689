"""Vector arithmetic over all ranks. Ghosts are carried along, but never counted."""

from mdpkit.bellman.operator import Range
from mdpkit.bellman.storage.distributed.halo import Halo
from mdpkit.bellman.vectors import HostSpace
from mdpkit.runtime.jit import Floats


class DistributedSpace:
    def __init__(self, local: HostSpace, halo: Halo) -> None:
        self._team, self._own, self.combine = halo.team, halo.own, local.combine
        self._counted = local.without_first(halo.own.start)

    def dots(self, x: Floats, y: Floats) -> tuple[float, float]:
        across, square = self._team.figures(*self._counted.dots(x[self._own], y[self._own])).sum(axis=0).tolist()
        return across, square

    def range_of_difference(self, x: Floats, y: Floats) -> Range:
        low, high = self._team.figures(*self.own_range(x, y)).T
        return Range(float(low.min()), float(high.max()))

    def own_range(self, x: Floats, y: Floats) -> Range:
        return self._counted.range_of_difference(x[self._own], y[self._own])
