"""The processes that work on one job: the ranks of an MPI communicator, or this process alone."""

import contextlib
import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from mdpkit.runtime.jit import Floats
from mdpkit.runtime.limits import core_limits
from mdpkit.runtime.threads import allowed_cores, at_most

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

T = TypeVar("T")

Communicator: TypeAlias = "Comm | Team"
"""mpi4py's, such as `MPI.COMM_WORLD`; or a team that is already at work on it."""

_INTERRUPTED = 130  # the shells' status for Ctrl-C
_GRACE_SECONDS = 5  # for the other ranks to meet the same error
_POLL_SECONDS = 0.01


class Team:
    """Every method is collective: all ranks must call it, in the same order."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.closing = contextlib.ExitStack()
        """What to release before the communicator is freed."""
        self.gathers_to_all = True
        """Whether every rank gets the results, and not only the first."""
        self.rank: int = comm.Get_rank() if comm else 0
        self.size: int = comm.Get_size() if comm else 1

    def allgather(self, item: T) -> list[T]:
        return self.comm.allgather(item) if self.comm else [item]

    def figures(self, *own: float) -> Floats:
        """A row for each rank. Reduced in one fixed order, they give every rank the same bits, and so the same path."""
        figures = np.empty((self.size, len(own)))
        self.comm.Allgather(np.array(own, np.float64), figures)
        return figures

    def broadcast(self, item: T) -> T:
        """The first rank's item."""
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
        failure: Exception | None = next(filter(None, self.allgather(None)), None)
        if failure is not None:
            raise failure
        return result

    def once(self, job: Callable[[], None]) -> None:
        """Do a job on the first rank only. If it fails, all ranks raise its error."""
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
    team = Team(comm.Dup())  # apart from the user's own messages
    alarm = comm.Dup()  # on which the ranks that have failed meet
    try:
        with at_most(_fair_threads(team.comm)):
            yield team
    except BaseException as error:
        meeting = alarm.Ibarrier()
        deadline = time.monotonic() + _GRACE_SECONDS
        while not meeting.Test():
            if time.monotonic() > deadline:  # the others are waiting for this rank, and would wait for ever
                if isinstance(error, KeyboardInterrupt):
                    comm.Abort(_INTERRUPTED)
                print(f"Error on rank {team.rank}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
                comm.Abort(1)
            time.sleep(_POLL_SECONDS)
        raise
    finally:
        team.closing.close()
        team.comm.Free()
        alarm.Free()


def _fair_threads(comm: Any) -> int:
    """This rank's share of its node: each core, and each limit on cores, is divided among the ranks that have it."""
    from mpi4py import MPI

    cores, limits = allowed_cores(), core_limits()
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    sharers = Counter(name for names in node.allgather([*cores, *limits]) for name in names)
    node.Free()
    share_of_cores = sum(Fraction(1, sharers[core]) for core in cores)
    return max(1, int(min([float(share_of_cores), *(limit / sharers[name] for name, limit in limits.items())])))


def _portable(error: Exception) -> Exception:
    """The error, in a form that can be sent to another rank."""
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
