"""The values that cross between ranks: each sends its neighbours only those that their rows lead to."""

from typing import Any

import numpy as np
from mpi4py import MPI

from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.runtime.team import Team


class Halo:
    """A rank's vectors have first an entry for each ghost, and then its `own`."""

    def __init__(self, part: Part, team: Team) -> None:
        self.team = team
        begin, end = part.cuts[team.rank : team.rank + 2]
        self.own = slice(part.local.n_states - int(end - begin), None)
        edges = part.ghosts.searchsorted(part.cuts)
        asked = team.comm.alltoall(np.split(part.ghosts, edges[1:-1]))
        self.sources = {rank: slice(*edges[rank : rank + 2]) for rank in np.flatnonzero(np.diff(edges)).tolist()}
        self.targets = {
            rank: (states - begin + self.own.start).astype(np.int64) for rank, states in enumerate(asked) if len(states)
        }
        self.sent: Ints = np.concatenate([np.empty(0, np.int64), *self.targets.values()])
        self._send_counts = list(map(len, self.targets.values()))
        self._receive_counts = [own.stop - own.start for own in self.sources.values()]
        self._graph = team.comm.Create_dist_graph_adjacent(list(self.sources), list(self.targets))
        team.closing.callback(self._graph.Free)

    def exchange(self, v: Floats, sent: Ints | None = None) -> Floats:
        """Bring v's ghosts up to date, in place. If v is in another order, `sent` says where to find the values."""
        outgoing = v.take(self.sent if sent is None else sent)
        incoming = v[: sum(self._receive_counts)]
        self._graph.Neighbor_alltoallv([outgoing, self._send_counts], [incoming, self._receive_counts])
        return v


class Gossip:
    """Exchanges without waiting: a rank sends when its last message has been taken, and takes whatever has come."""

    def __init__(self, halo: Halo, v: Floats) -> None:
        self._halo, self._comm, self._v = halo, halo.team.comm, v
        self._sending = dict.fromkeys(halo.targets, MPI.REQUEST_NULL)
        self._poll: Any = None
        self._vote, self._verdict = np.zeros(2), np.zeros(2)  # (change, late): this rank's, and the greatest

    def goes_on(self, change: float, target: float, late: bool) -> bool:
        """Until a poll, which also runs in the background, finds every rank's change below the target or one `late`."""
        self._receive()
        for rank, states in self._halo.targets.items():
            if self._sending[rank].Test():
                self._sending[rank] = self._comm.Issend(self._v.take(states), rank)
        if self._poll is not None and self._poll.Test():
            self._poll = None
            if self._verdict[0] <= target or self._verdict[1]:
                self._finish()
                return False
        if self._poll is None:
            self._vote[:] = change, late
            self._poll = self._comm.Iallreduce(self._vote, self._verdict, MPI.MAX)
        return True

    def _receive(self) -> None:
        status = MPI.Status()
        while message := self._comm.Improbe(status=status):
            message.Recv(self._v[self._halo.sources[status.Get_source()]])

    def _finish(self) -> None:
        """Leave no message on its way."""
        while not MPI.Request.Testall(list(self._sending.values())):
            self._receive()
        everyone = self._comm.Ibarrier()
        while not everyone.Test():
            self._receive()
