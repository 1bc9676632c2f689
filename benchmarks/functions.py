"""Models written as functions: tabulating, compiling, solving matrix-free, and simulating."""

import os
import subprocess
import sys
import tempfile
import time
import warnings

import mdpkit as mk
from benchmarks import everyday, models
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


FIRST_CALL = """
from benchmarks import everyday
model, solve = {model}, mk.solve
solve(mk.tabulate(mk.gallery.forest(3)))  # the stored solver's own imports and kernels
began = time.perf_counter()
solution = solve(model)
first = time.perf_counter()
solve(model)
print(first - began, time.perf_counter() - first)
"""


def compiling() -> None:
    """Set PYTHONPATH to another version's source to time that."""
    print("| Model | Empty cache (s) | Second process (s) | Solved again in it (s) |")
    gallery = [f"mk.gallery.{name}" for name in ("network(17)", "perishable(4)", "savings()", "lost_sales(4)")]
    for model in (*gallery, "everyday.lost_sales()", "everyday.tuned_lost_sales()", "everyday.maintenance(5)"):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MDPKIT_CACHE_DIR"] = folder
            times = [in_new_process(FIRST_CALL.format(model=model))[2].split() for _ in range(2)]
        print(f"| {model} | {float(times[0][0]):.2f} | {float(times[1][0]):.2f} | {float(times[1][1]):.2f} |")
    del os.environ["MDPKIT_CACHE_DIR"]


def style() -> None:
    for name, task in (("tabulate", mk.tabulate), ("solve", mk.solve)):
        usual, tuned = (
            best_time(lambda m=m, task=task: task(m)) for m in (everyday.lost_sales(), everyday.tuned_lost_sales())
        )
        print(f"lost sales, lead 4, {name}: everyday {usual:.3f} s, tuned {tuned:.3f} s, ratio {usual / tuned:.2f}")


def bare_search(model: mk.Model) -> int:
    found, waiting = {model.start}, [model.start]
    for state in waiting:
        for action in model.actions(state, *model.extra):
            for probability, following, _ in model.transitions(state, action, *model.extra):
                if probability > 0 and following not in found:
                    found.add(following)
                    waiting.append(following)
    return len(found)


def plain() -> None:
    cases = {
        "lost sales": everyday.lost_sales(3),
        "network": mk.gallery.network(9),
        "forest": mk.gallery.forest(50_000),
    }
    for name, compilable in cases.items():
        model = everyday.uncompilable(compilable.replace(grid=None))
        with warnings.catch_warnings(action="ignore", category=mk.SlowModelWarning):
            ours, bare = best_time(lambda m=model: mk.tabulate(m)), best_time(lambda m=model: bare_search(m))
        print(f"{name} in plain Python: tabulate {ours:.3f} s, bare search {bare:.3f} s, ratio {ours / bare:.2f}")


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
    run_parts(__doc__, tabulating, compiling, style, plain, matrix_free, simulating)
