"""Solving on a GPU: the tests on the card, the time of each large model, and that of a new process.

python -m benchmarks.gpu [tests] [table] [cold]
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import mdpkit as mk
from benchmarks.timing import run_parts

gallery = mk.gallery

# Each is what builds a model, and the tolerance.
MODELS = {
    "perishable(6)": (lambda: gallery.perishable(6), 1e-6),
    "perishable(6, 15)": (lambda: gallery.perishable(6, 15), 1e-6),
    "network(56)": (lambda: gallery.network(56), 1e-6),
    "network(99)": (lambda: gallery.network(99), 1e-6),
    "stored: random, 1e9 transitions": (lambda: gallery.random(10_000_000), 1e-3),
    "stored: network(56)": (lambda: mk.tabulate(gallery.network(56)), 1e-6),
    "stored: maze(2000)": (lambda: mk.tabulate(gallery.maze(2000)), 1e-6),
}


def timed_solve(model, tol=1e-6):
    began = time.perf_counter()
    solution = mk.solve(model, tol=tol, device="cuda")
    assert solution.converged
    return time.perf_counter() - began, solution


def tests():
    """The tests' models, which run on a real card where there is one."""
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "4", "-p", "no:benchmark", "tests/gpu"], check=True)


def table():
    """The second solve of each: all of `solve`, and the part from the end of the first backup to that of the last."""
    with ThreadPoolExecutor(len(MODELS)) as pool:
        models = list(pool.map(lambda entry: entry[0](), MODELS.values()))
    print(f"{'model':32} {'states':>12} {'first solve':>12} {'solve':>8} {'iterating':>10} {'backups':>8}")
    for (name, (_, tol)), model in zip(MODELS.items(), models, strict=True):
        first, _ = timed_solve(model, tol)
        seconds, solution = timed_solve(model, tol)
        iterating = solution.history[-1].seconds - solution.history[0].seconds
        print(
            f"{name:32} {solution.mdp.n_states:12,} {first:12.2f} {seconds:8.2f} {iterating:10.2f} "
            f"{solution.iterations:8}",
            flush=True,
        )


def cold():
    """A whole process, from the start of Python: with no compiled code on disk, and with that of the run before."""
    for model in ("perishable(6)", "network(56)"):
        script = f"import mdpkit as mk; mk.solve(mk.gallery.{model}, device='cuda')"
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(["MDPKIT_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR"], folder)
            for run in ("first", "second"):
                began = time.perf_counter()
                subprocess.run([sys.executable, "-c", script], env=os.environ | caches, check=True)
                print(f"{model}, {run} process: {time.perf_counter() - began:.2f} s", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, tests, table, cold)
