"""How a solve gains from threads: an estimate for any number of them, and real times for the cores at hand.

The estimate runs the blocks of each parallel step one after another, and adds up the critical path: all serial time,
the longest block of each step, and the cost of handing the blocks over. It cannot see threads compete for memory.
It is left out where there are cores enough to measure instead, unless it is asked for.
"""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator
from unittest import mock

import mdpkit as mk
from benchmarks.models import SUITE, Arrays, renumbered, residual_bound, stored
from mdpkit.methods import driver
from mdpkit.runtime import threads

HANDOVER = 10e-6  # seconds that the estimate adds for each parallel step
MOST_RUNS, ESTIMATES = 7, 2
ENOUGH_SECONDS, ENOUGH_IF_LONG = 0.3, 1.5  # of runs by the clock; the second where one run takes the first
MODELS = ["network:31", "maze:1000", *SUITE]


@dataclasses.dataclass
class CriticalPath:
    """In seconds of CPU time."""

    serial: float = 0.0
    longest: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    """The longest blocks of each kernel's steps, summed."""
    steps: int = 0

    @property
    def seconds(self) -> float:
        return self.serial + self.longest.total() + HANDOVER * self.steps


@contextlib.contextmanager
def critical_path() -> Iterator[CriticalPath]:
    """Within it, all blocks run on this thread."""
    path = CriticalPath()

    def in_turn(function, calls):
        results, clock = [], [time.thread_time()]
        for call in calls:
            results.append(function(*call))
            clock.append(time.thread_time())
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        path.longest[name] += max(end - begin for begin, end in itertools.pairwise(clock))
        path.steps += 1
        return results

    def packed_in_turn(function, _, cuts, turns, passes):
        for arguments in itertools.islice(itertools.cycle(turns), passes):
            results = in_turn(function, [(*block, *arguments) for block in itertools.pairwise(cuts.tolist())])
        return results

    def not_serial(step):
        def timed(*arguments):
            began = time.thread_time()
            results = step(*arguments)
            path.serial -= time.thread_time() - began
            return results

        return timed

    with (
        mock.patch.multiple(threads, side_by_side=not_serial(in_turn), packed_side_by_side=not_serial(packed_in_turn)),
        mock.patch.object(driver, "interruptibly", lambda function: function()),
    ):
        began = time.thread_time()
        yield path
        path.serial += time.thread_time() - began


def solved(mdp: mk.MDP, count: int, tol: float | None = None) -> mk.Solution:
    with threads.at_most(count):
        return mk.solve(mdp, tol=tol)


def estimate(mdp: mk.MDP, count: int, tol: float | None) -> tuple[CriticalPath, mk.Solution]:
    """The shortest of a few runs."""
    paths = []
    for _ in range(ESTIMATES):
        with critical_path() as path:
            solution = solved(mdp, count, tol)
        paths.append(path)
    return min(paths, key=lambda path: path.seconds), solution


def measure(mdp: mk.MDP, count: int, tol: float | None) -> tuple[float, mk.Solution]:
    """The shortest of a few runs, by the clock."""
    times, enough = [], ENOUGH_SECONDS
    while len(times) < MOST_RUNS and sum(times) < enough:
        began = time.perf_counter()
        solution = solved(mdp, count, tol)
        times.append(time.perf_counter() - began)
        enough = ENOUGH_IF_LONG if times[0] > ENOUGH_SECONDS else ENOUGH_SECONDS
    return min(times), solution


def report(label: str, seconds: float, alone: float, solution: mk.Solution, model: Arrays) -> None:
    if residual_bound(model, solution.value) > 1e-6:
        raise SystemExit("The answer could not be verified.")
    print(f"  {label:24}{seconds:8.4f} s {alone / seconds:5.1f}x {solution.iterations:4} iterations", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"any of {', '.join(SUITE)}; or as in maze:1000")
    parser.add_argument("--threads", type=int, default=16, help="the number to estimate for")
    parser.add_argument("--tol", type=float, help="at most 1e-6, in place of the default tolerance")
    parser.add_argument("--renumber", action="store_true", help="shuffle the states")
    parser.add_argument("--only", choices=["estimate", "clock"])
    parser.add_argument("--phases", action="store_true", help="show what the critical path is made of")
    arguments = parser.parse_args()
    if unknown := {name.split(":")[0] for name in arguments.models} - set(SUITE):
        parser.error(f"no model {unknown.pop()}; choose from {', '.join(SUITE)}")
    cores, tol = threads.available_threads(), arguments.tol
    counts = [] if arguments.only == "estimate" else [*(2**i for i in range((cores - 1).bit_length())), cores]
    estimates = arguments.only == "estimate" or (arguments.only is None and cores < arguments.threads)

    for name in arguments.models:
        family, *size = name.split(":")
        prepare = renumbered if arguments.renumber else lambda model: model
        model = prepare(SUITE[family](*map(int, size)))
        mdp = stored(model)
        print(f"{name}: {mdp.n_states:,} states, {mdp.n_transitions:,} transitions", flush=True)
        small = stored(prepare(SUITE[family]())) if size else mdp
        for count in {1, 2, arguments.threads if estimates else cores}:  # compiles
            solved(small, count, tol)

        times = []
        for count in counts:
            seconds, solution = measure(mdp, count, tol)
            times.append(seconds)
            report(f"measured, threads={count}", seconds, times[0], solution, model)
        if estimates:  # against CPU time, since a busy machine's clock would flatter it
            alone, solution = estimate(mdp, 1, tol)
            report("CPU time, threads=1", alone.seconds, alone.seconds, solution, model)
            path, solution = estimate(mdp, arguments.threads, tol)
            report(f"ESTIMATED, threads={arguments.threads}", path.seconds, alone.seconds, solution, model)
            if arguments.phases:
                phases = [("serial", path.serial), ("handovers", HANDOVER * path.steps), *path.longest.most_common(12)]
                print("   ", ", ".join(f"{phase} {1000 * seconds:.1f} ms" for phase, seconds in phases))


if __name__ == "__main__":
    main()
