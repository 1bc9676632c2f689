"""Models written as functions: tabulating, compiling, solving matrix-free, and simulating."""

import subprocess
import sys
import time

import mdpkit as mk
from benchmarks import models
from benchmarks.timing import best_time, run_parts


def in_new_process(code: str) -> tuple[float, float, str]:
    """Seconds, peak memory in GB, and what the code printed."""
    peak = "print(int(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0]) * 1024 / 1e9)"
    began = time.perf_counter()
    command = [sys.executable, "-W", "error", "-c", f"import pathlib, time, mdpkit as mk\n{code}\n{peak}"]
    *printed, memory = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return time.perf_counter() - began, float(memory), " ".join(printed)


def tabulating() -> None:
    print("| Model | Transitions | NumPy (s) | Grid (s) | Reachable (s) | Grid, ns each | Reachable, ns each |")
    sizes = {"network": [(17,), (31,)], "perishable": [(4, 10), (4, 15)], "savings": [(400,), (1265,)]}
    for name, settings in sizes.items():
        for setting in settings:
            model = mk.gallery.MODELS[name](*setting)
            n = mk.tabulate(model).n_transitions
            by_numpy = best_time(lambda name=name, setting=setting: models.SUITE[name](*setting), 3)
            grid, found = (best_time(lambda m=m: mk.tabulate(m)) for m in (model, model.replace(grid=None)))
            per = f"{grid / n * 1e9:.1f} | {found / n * 1e9:.1f}"
            print(f"| {name}{setting} | {n:,} | {by_numpy:.3f} | {grid:.3f} | {found:.3f} | {per} |")


def compiling() -> None:
    for model in ("network(17)", "perishable(4)", "savings()", "maze(300)"):
        for grid in ("", ".replace(grid=None)"):
            code = (
                f"m = mk.gallery.{model}{grid}; t = time.perf_counter(); mk.tabulate(m); print(time.perf_counter() - t)"
            )
            print(f"first tabulate of {model}{grid} in a process: {float(in_new_process(code)[2]):.1f} s")
    seconds, _, result = in_new_process("print(mk.solve(mk.gallery.perishable(4)))")
    print(f"perishable(4) from a new process: {seconds:.1f} s, {result}")


# Saving more than the cash at hand is penalised, not left out, so that all 1.6e9 pairs are computed.
SAVINGS = """
import numpy as np
WEALTH = np.linspace(0.01, 12, 40_000)

def actions(wealth):
    return range(40_000)

def transitions(wealth, kept):
    consumption = 1.01 * WEALTH[wealth] + 1 - WEALTH[kept]
    yield 1.0, kept, -1 / consumption if consumption > 0.05 else -1e9

solution = mk.solve(mk.Model(actions, transitions, grid=40_000, discount=0.98))
"""

STAY = """
def actions(state):
    return range(50_000)

def transitions(state, action):
    yield 1.0, action, -abs(state - action)

solution = mk.solve(mk.Model(actions, transitions, start=0, discount=0.9))
assert abs(solution.value).max() <= 1e-6 and (solution.policy == solution.mdp.states).all()
"""


def matrix_free() -> None:
    for name, code in (("40,000 by 40,000 savings", SAVINGS), ("50,000 states, each an action", STAY)):
        seconds, memory, result = in_new_process(f"{code}\nprint(f'{{solution.mdp.n_pairs:,}} pairs', solution)")
        print(f"{name}: {seconds:.0f} s, peak {memory:.2f} GB; {result}")


def simulating() -> None:
    model, steps, runs = mk.gallery.network(17), 100_000, 200
    solution = mk.solve(model)
    cases = {
        "Model, stored policy": (model, solution),
        "stored model, stored policy": (solution.mdp, solution),
        "unbounded Model, function": (mk.gallery.network(None), mk.gallery.longest_queue_first),
    }
    for name, case in cases.items():
        seconds = [best_time(lambda c=case, t=t: mk.simulate(*c, steps, runs, seed=0, threads=t), 2) for t in (1, None)]
        one, every = (steps * runs / s / 1e6 for s in seconds)
        print(f"{name}: {one:.0f} million steps a second on one thread, {every:.0f} on all")


if __name__ == "__main__":
    run_parts(__doc__, tabulating, compiling, matrix_free, simulating)
