"""MPI: two single-threaded ranks against one process, and the synchronous against the asynchronous method."""

import os
import subprocess
import sys
import time
from pathlib import Path

import mdpkit as mk
from benchmarks.timing import best_time, run_parts
from mdpkit.bellman.storage.distributed.parts import part_of
from mdpkit.runtime.team import team_of
from mdpkit.runtime.threads import at_most


def on_ranks(count: int, function: str) -> None:
    code = f"from benchmarks.ranks import {function}; {function}()"
    launcher = Path(sys.executable).with_name("mpiexec")
    subprocess.run([launcher, "-n", str(count), sys.executable, "-m", "mpi4py", "-c", code], check=True)


def pinned() -> object:
    from mpi4py import MPI

    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[MPI.COMM_WORLD.rank]})
    return MPI.COMM_WORLD


def size(mdp: mk.MDP) -> int:
    return sum(array.nbytes for array in (*mdp.rows, mdp.reward, mdp.action_code, mdp.first_pair, mdp.terminal_reward))


def build_and_solve() -> None:
    comm = pinned()
    for name, model in {"network": mk.gallery.network(buffer=31), "savings": mk.gallery.savings(1265)}.items():
        with at_most(1), team_of(comm) as team:
            seconds = best_time(lambda model=model: mk.solve(model, comm=comm, store=True), 3)
            part = part_of(model, team, None, 1) if comm.size > 1 else None
            held, ghosts = (size(part.local), len(part.ghosts)) if part else (size(mk.tabulate(model)), 0)
            figures, solution = team.allgather((held, ghosts)), mk.solve(model, comm=comm, store=True)
        if comm.rank == 0:
            shares = ", ".join(f"{held / 1e6:.0f} MB and {ghosts:,} ghosts" for held, ghosts in figures)
            print(f"{name}, {solution.mdp.n_transitions:,} transitions, {comm.size} rank(s): {seconds:.2f} s, ", end="")
            print(f"{solution.iterations} iterations; {shares}", flush=True)


def with_one_slowed() -> None:
    """The second rank shares its core with two busy processes."""
    comm, mdp = pinned(), mk.tabulate(mk.gallery.network(buffer=17, discount=0.98))
    for rivals in (0, 2):
        busy = [
            subprocess.Popen([sys.executable, "-c", "import time\nwhile time.process_time() < 100: pass"])
            for _ in range(rivals * comm.rank)
        ]
        time.sleep(0.5)
        try:
            times = {m: best_time(lambda m=m: mk.solve(mdp, m, comm=comm), 1) for m in ("enhanced", "async", "auto")}
        finally:
            for process in busy:
                process.kill()
        if comm.rank == 0:
            print(f"{rivals} rivals:", ", ".join(f"{method} {seconds:.2f} s" for method, seconds in times.items()))


def scaling() -> None:
    for count in (1, 2):
        on_ranks(count, "build_and_solve")


def straggler() -> None:
    on_ranks(2, "with_one_slowed")


if __name__ == "__main__":
    run_parts(__doc__, scaling, straggler)
