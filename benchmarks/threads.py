"""How a solve gains from threads: an estimate for any number of them, and real times for the cores at hand.

The estimate runs the blocks of each parallel step one after another, and adds up the critical path: all serial time,
the longest block of each step, and the cost of handing the blocks over. It cannot see threads compete for memory.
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
from benchmarks.models import SUITE, renumbered, residual_bound, stored
from mdpkit.methods import driver
from mdpkit.runtime import threads

HANDOVER = 10e-6  # seconds that the estimate adds for each parallel step
MOST_RUNS, ENOUGH_SECONDS = 7, 1.0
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


def solved(mdp: mk.MDP, count: int) -> mk.Solution:
    with threads.at_most(count):
        return mk.solve(mdp)


def estimate(mdp: mk.MDP, count: int) -> tuple[CriticalPath, mk.Solution]:
    """The shortest of a few runs."""
    paths, began = [], time.perf_counter()
    while not paths or (len(paths) < MOST_RUNS and time.perf_counter() - began < ENOUGH_SECONDS):
        with critical_path() as path:
            solution = solved(mdp, count)
        paths.append(path)
    return min(paths, key=lambda path: path.seconds), solution


def measure(mdp: mk.MDP, count: int) -> tuple[float, mk.Solution]:
    """The shortest of a few runs, by the clock."""
    times = []
    while len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS * min(count, 2):
        began = time.perf_counter()
        solution = solved(mdp, count)
        times.append(time.perf_counter() - began)
    return min(times), solution


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"any of {', '.join(SUITE)}; or as in maze:1000")
    parser.add_argument("--threads", type=int, default=16, help="the number to estimate for")
    parser.add_argument("--renumber", action="store_true", help="shuffle the states")
    parser.add_argument("--only", choices=["estimate", "clock"])
    parser.add_argument("--phases", action="store_true", help="show what the critical path is made of")
    arguments = parser.parse_args()
    if unknown := {name.split(":")[0] for name in arguments.models} - set(SUITE):
        parser.error(f"no model {unknown.pop()}; choose from {', '.join(SUITE)}")
    cores = threads.available_threads()
    counts = [] if arguments.only == "estimate" else [*(2**i for i in range((cores - 1).bit_length())), cores]

    for name in arguments.models:
        family, *size = name.split(":")
        model = SUITE[family](*map(int, size))
        model = renumbered(model) if arguments.renumber else model
        mdp = stored(model)
        print(f"{name}: {mdp.n_states:,} states, {mdp.n_transitions:,} transitions", flush=True)
        with mock.patch.object(threads, "SMALLEST_BLOCK", threads.SMALLEST_BLOCK // 10):
            small = stored(SUITE[family]()) if size else mdp
            for count in {1, 2, cores, arguments.threads}:  # compiles
                solved(small, count)

        def report(label: str, seconds: float, alone: float, solution: mk.Solution, model=model) -> None:
            if residual_bound(model, solution.value) > 1e-6:
                raise SystemExit("The answer could not be verified.")
            print(
                f"  {label:24}{seconds:8.4f} s {alone / seconds:5.1f}x {solution.iterations:4} iterations", flush=True
            )

        alone = None
        for count in counts:
            seconds, solution = measure(mdp, count)
            alone = alone or seconds
            report(f"measured, threads={count}", seconds, alone, solution)
        if arguments.only != "clock":
            if alone is None or cores < arguments.threads:  # a busy machine's clock would flatter the estimate
                path, solution = estimate(mdp, 1)
                report("CPU time, threads=1", path.seconds, alone := path.seconds, solution)
            path, solution = estimate(mdp, arguments.threads)
            report(f"ESTIMATED, threads={arguments.threads}", path.seconds, alone, solution)
            if arguments.phases:
                phases = [("serial", path.serial), ("handovers", HANDOVER * path.steps), *path.longest.most_common(12)]
                print("   ", ", ".join(f"{phase} {1000 * seconds:.1f} ms" for phase, seconds in phases))


if __name__ == "__main__":
    main()
