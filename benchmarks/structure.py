"""Models in steps, against the loops that their users would write by hand.

Each figure comes from a process of its own. An earlier process has left mdpkit's compiled code on the disk.
"""

import ast
import subprocess
import sys
import time

from benchmarks.functions import in_new_process
from benchmarks.timing import run_parts

POINTS = 500, 1000, 2000, 4000


def _by_hand(points: int, search: str) -> tuple[float, tuple[float, float, float]]:
    """The seconds of the whole script, which does not import mdpkit, and what it printed."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.aiyagari", str(points), search]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - began, ast.literal_eval(printed)


def equilibrium() -> None:
    print("| Points | Step by hand (s) | Step (s) | Ratio | Monotone script (s) | Script (s) | MB | Difference in r |")
    code = "from benchmarks import aiyagari\nprint(aiyagari.with_mdpkit({}))"
    in_new_process(code.format(POINTS[0]))
    for points in POINTS:
        (their_rate, _, theirs), monotone = _by_hand(points, "full")[1], _by_hand(points, "monotone")[0]
        seconds, memory, printed = in_new_process(code.format(points))
        rate, _, ours = ast.literal_eval(printed)
        steps = f"{theirs:.4f} | {ours:.4f} | {theirs / ours:.2f}"
        print(f"| {points} | {steps} | {monotone:.2f} | {seconds:.2f} | {memory * 1e3:.0f} | {rate - their_rate:.0e} |")


def _solved(model: str, small: str) -> None:
    in_new_process(f"mk.solve(mk.gallery.{small})")
    timed = f"solution = mk.solve(mk.gallery.{model})"
    _, memory, printed = in_new_process(
        f"began = time.perf_counter()\n{timed}\nprint(f'{{time.perf_counter() - began:.2f}} s,', repr(solution))"
    )
    print(f"{model}: {printed}, {memory * 1e3:.0f} MB")


def savings() -> None:
    _solved("savings(10000, 4)", "savings(1000, 4)")


def parts() -> None:
    _solved("parts(10)", "parts(10, 2)")


if __name__ == "__main__":
    run_parts(__doc__, equilibrium, savings, parts)
