"""The processes that work on one job: the ranks of an MPI communicator, or this process alone."""

import contextlib
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from mdpkit.runtime.jit import Floats
from mdpkit.runtime.threads import at_most, available_threads

T = TypeVar("T")

_INTERRUPTED = 130  # the shells' status for Ctrl-C
_GRACE_SECONDS = 5  # for the other ranks to meet the same error


class Team:
    """Every method is collective: all ranks must call it, in the same order."""

    def __init__(self, comm: Any = None) -> None:
        self.comm, self.closing = comm, contextlib.ExitStack()
        self.gathers_to_all = True
        """Or else results are gathered on the first rank only."""
        self.rank: int = comm.Get_rank() if comm else 0
        self.size: int = comm.Get_size() if comm else 1

    def allgather(self, item: T) -> list[T]:
        return self.comm.allgather(item) if self.comm else [item]

    def figures(self, *own: float) -> Floats:
        """A row for each rank. Reduced in one fixed order, they give every rank the same bits, and so the same path."""
        self.comm.Allgather(np.array(own, np.float64), figures := np.empty((self.size, len(own))))
        return figures

    def broadcast(self, item: T) -> T:
        """The first rank's."""
        return self.comm.bcast(item) if self.comm else item

    def share(self, count: int) -> tuple[int, int]:
        """This rank's part of a range. Not collective."""
        return count * self.rank // self.size, count * (self.rank + 1) // self.size

    def together(self, job: Callable[[], T]) -> T:
        """Each rank's own result of a job that does not communicate. If any rank fails, all raise the first error."""
        if not self.comm:
            return job()
        try:
            result = job()
        except Exception as error:
            first = next(filter(None, self.allgather(_portable(error))))
            raise first from error
        others: list[Exception | None] = self.allgather(None)
        for first in filter(None, others):
            raise first
        return result

    def once(self, job: Callable[[], None]) -> None:
        """The same for a job that only the first rank does."""
        self.together(job if self.rank == 0 else lambda: None)


@contextlib.contextmanager
def team_of(comm: Any) -> Iterator[Team]:
    """Within it, threads share a node's cores, and an error that only some ranks meet ends the whole job."""
    if isinstance(comm, Team):  # already within one
        yield comm
        return
    if comm is not None and not hasattr(comm, "Ibarrier"):
        raise TypeError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD; got {comm!r}.")
    if comm is None or comm.Get_size() == 1:
        yield Team()
        return
    team, alarm = Team(comm.Dup()), comm.Dup()  # apart from the user's own messages
    try:
        with at_most(_fair_threads(team.comm)):
            yield team
    except BaseException as error:
        meeting, deadline = alarm.Ibarrier(), time.monotonic() + _GRACE_SECONDS
        while not meeting.Test():
            if time.monotonic() > deadline:  # the others are waiting for this rank, and would wait for ever
                if isinstance(error, KeyboardInterrupt):
                    comm.Abort(_INTERRUPTED)
                print(f"Error on rank {team.rank}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
                comm.Abort(1)
            time.sleep(0.01)
        raise
    finally:
        team.closing.close()
        team.comm.Free()
        alarm.Free()


def _fair_threads(comm: Any) -> int:
    """This rank's cores, each counted as a share among the ranks that may run on it."""
    from mpi4py import MPI

    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(available_threads()))
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    allgather = node.allgather(own)
    node.Free()
    return max(1, int(sum(1 / sum(core in cores for cores in allgather) for core in own) + 1e-9))


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
