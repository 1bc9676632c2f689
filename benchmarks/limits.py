"""Exact solving at the extremes: a billion transitions, a hundred states, warm starts, start-up and bandwidth."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import mdpkit as mk
from benchmarks.models import SUITE, stored
from benchmarks.peers import TOL, ours, quantecon
from benchmarks.timing import best_time, run_parts
from mdpkit.bellman.storage.stored.backups import PlainBackups
from mdpkit.bellman.storage.stored.expectation import sum_mode_of
from mdpkit.runtime.helpers import side_by_side
from mdpkit.runtime.threads import available_threads

EXAMPLE = Path(__file__).parents[1] / "examples" / "machine.csv"
QUANTECON_SCRIPT = """
import csv, sys
import numpy as np
from quantecon.markov import DiscreteDP
rows = list(csv.reader(open(sys.argv[1])))[1:]
states, actions = (sorted({row[i] for row in rows}) for i in (0, 1))
R, Q = np.zeros((len(states), len(actions))), np.zeros((len(states), len(actions), len(states)))
for state, action, after, probability, cost in rows:
    pair = states.index(state), actions.index(action)
    Q[pair][states.index(after)] += float(probability)
    R[pair] -= float(probability) * float(cost)
R[Q.sum(axis=2) == 0] = -np.inf
print(DiscreteDP(R, Q, 0.95).solve().v)
"""


def billion() -> None:
    """The model that MDPSolver's authors report on. Run it first, since the peak is that of the process."""
    mk.solve(mk.gallery.random(20_000))
    mdp = mk.gallery.random(10_000_000, 5, 20, discount=0.9)
    arrays = (*mdp.rows, mdp.reward, mdp.first_pair, mdp.action_code, mdp.terminal_reward, mdp.start)
    began = time.perf_counter()
    solution = mk.solve(mdp, tol=1e-3)
    seconds, peak = time.perf_counter() - began, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    size = sum(array.nbytes for array in arrays)
    print(f"1e9 transitions: {seconds:.1f} s to an error of {solution.error_bound:.1e}")
    print(f"Bytes a transition: model {size / mdp.n_transitions:.2f}, peak {peak / mdp.n_transitions:.2f}")


def wide() -> None:
    """A check, not a timing, of positions past 2^31. All but one entry of each row are zeros that take no memory."""
    n, length = 2200, 1_000_000
    first, successor, probability = np.arange(n + 1) * length, np.zeros(n * length, np.int32), np.zeros(n * length)
    successor[first[1:] - 1], probability[first[1:] - 1] = np.minimum(np.arange(n) + 1, n - 1), 1
    P = SimpleNamespace(
        tocsr=None, format="csr", ndim=2, shape=(n, n), indptr=first, indices=successor, data=probability
    )
    solution = mk.solve(mk.from_pairs(range(n), [0] * n, P, rewards=np.arange(n) == n - 1, discount=0.5))
    error = np.abs(solution.value - 2 * 0.5 ** np.arange(n)[::-1]).max()
    print(f"{solution.mdp.n_transitions:,} entries: error {error:.1e}, bound {solution.error_bound:.1e}")


def small() -> None:
    models = {
        "random": SUITE["random"](100),
        "dense": SUITE["dense"](100, 5),
        "queue": SUITE["queue"](100),
        "maze": SUITE["maze"](10),
        "forest": SUITE["forest"](100),
    }
    for name, model in models.items():
        forms = {"sparse": model, "dense": model._replace(P=model.P.toarray())}
        # Its policy iteration can swap tied actions for ever, so that one keeps QuantEcon's default limit.
        methods = {"method": "pi", "max_iter": 250}, {"method": "mpi"}
        peers = [
            f"{min(best_time(quantecon(form, TOL, **method), 50) for method in methods) * 1e3:.2f} ms {kind}"
            for kind, form in forms.items()
        ]
        print(f"{name}: mdpkit {best_time(ours(model), 50) * 1e3:.2f} ms; QuantEcon", ", ".join(peers))


def warm() -> None:
    """Every reward is changed by 1%: all together, and each by its own random amount up to that."""
    for name in ("queue", "maze", "network", "forest"):
        mdp = stored(SUITE[name]())
        before, shares = mk.solve(mdp), []
        for factor in (1.01, np.random.default_rng(0).uniform(0.99, 1.01, mdp.n_pairs)):
            solve = partial(mk.solve, mdp.replace(rewards=mdp.payoffs * factor))
            shares.append(best_time(partial(solve, initial=before)) / best_time(solve))
        print(f"{name}: a warm start takes {shares[0]:.0%} (together) and {shares[1]:.0%} (at random) of the cold time")


def startup() -> None:
    def run(*arguments: object, **environment: str) -> None:
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=os.environ | environment)

    solve = "-m", "mdpkit", "solve", EXAMPLE, "--discount", "0.95"
    print(f"mdpkit --help: {best_time(partial(run, '-m', 'mdpkit', '--help')):.2f} s")
    print(f"mdpkit solve: {best_time(partial(run, *solve)):.2f} s")
    print(f"QuantEcon script: {best_time(partial(run, '-c', QUANTECON_SCRIPT, EXAMPLE)):.2f} s")
    scripts = {
        name: f"import mdpkit as mk; from benchmarks.models import *; mk.solve(stored({model}))"
        for name, model in (("a large maze", "renumbered(SUITE['maze']())"), ("savings", "SUITE['savings']()"))
    }
    for name, arguments in {"the example": solve, **{name: ("-c", code) for name, code in scripts.items()}}.items():
        with tempfile.TemporaryDirectory() as cache:
            times = [time.perf_counter()]
            for _ in range(2):
                run(*arguments, NUMBA_CACHE_DIR=cache)
                times.append(time.perf_counter())
        print(f"Compiling for {name}: {(times[1] - times[0]) - (times[2] - times[1]):.1f} s")


def bandwidth() -> None:
    """Of backups that read every row, beside NumPy reading 1.6 GB on all cores."""
    parts = np.array_split(np.ones(200_000_000, np.int64), available_threads())
    peak = sum(part.nbytes for part in parts) / best_time(lambda: side_by_side(np.max, [(part,) for part in parts]))
    print(f"Reading memory: {peak / 1e9:.0f} GB/s")
    for name, size in {"random": (), "dense": (1500,), "network": (31,), "savings": (1265,)}.items():
        mdp = stored(SUITE[name](*size))
        n, sum_mode = mdp.n_states, sum_mode_of(mdp)
        vectors = np.ones(n), np.empty(n), np.empty(n, np.int32)
        read = (*mdp.rows[::2], mdp.reward, mdp.first_pair, *vectors, *([] if sum_mode else [mdp.rows.successor]))
        seconds = best_time(partial(PlainBackups(mdp, None).run, sum_mode, 1, *vectors))
        rate = sum(array.nbytes for array in read) / seconds
        print(
            f"{name}: {mdp.n_transitions:,} transitions, {mdp.n_transitions / seconds / 1e9:.1f} billion a second, "
            f"{rate / 1e9:.0f} GB/s, {rate / peak:.0%}"
        )


if __name__ == "__main__":
    run_parts(__doc__, billion, wide, small, warm, startup, bandwidth)
