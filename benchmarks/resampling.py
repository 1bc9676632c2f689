"""The smoothed ALP's speed and memory, and what slack and resampling do for the four-queue network."""

import resource
import time

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

import mdpkit as mk
from benchmarks.timing import run_parts
from mdpkit.gallery import tetris, tetris_features

TETRIS_SLACK = 0.0005
NETWORK_SLACKS = (0, 0.01, 0.1, 1)


def speed() -> None:
    game = tetris()
    player = mk.resample(game, tetris_features, None, 12, 10_000, 0, slack=TETRIS_SLACK, criterion="total", runs=10)
    fits = []
    for n in (3000, 30_000, 300_000):
        states, began = mk.visited_states(game, player, n, seed=1, spacing=20), time.perf_counter()
        fits.append(fit := mk.lralp(game, tetris_features, states, slack=TETRIS_SLACK))
        seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"{n:,} states, {len(fit.duals):,} rows: {seconds:.1f} s; the process has peaked at {peak / 1e9:.1f} GB")
    for fit in fits[:2]:
        written_out(fit)


def written_out(fit: mk.Fit) -> None:
    rows, c, k = fit.architecture.rows(fit.relevant), fit.relevance, len(fit.coefficients)
    owners = sparse.eye_array(len(c), format="csr")[rows.state]
    matrix = sparse.block_array([[sparse.csr_array(-rows.A), -owners], [None, c[None]]])
    objective = np.r_[c @ fit.architecture.features(fit.relevant)[0], np.zeros(len(c))]
    bounds, began = [(None, None)] * k + [(0, None)] * len(c), time.perf_counter()
    peer = linprog(objective, matrix, np.r_[-rows.b, fit.slack], bounds=bounds, options={"time_limit": 120})
    print(f"linprog on {len(rows.b):,} rows: {time.perf_counter() - began:.1f} s; {peer.fun} against {fit.objective}")


def network() -> None:
    model, cubic = mk.gallery.network(buffer=None).replace(discount=0.999), mk.features.polynomial(3)
    samples = {
        "geometric": mk.geometric_states(model, 0.95, 20_000, seed=0),
        "longest queue first": mk.visited_states(model, mk.gallery.longest_queue_first, 20_000, 0, spacing=1000),
    }
    tools = {"neither": (1, 0), "slack": (1, NETWORK_SLACKS), "resampling": (8, 0), "both": (8, NETWORK_SLACKS)}
    trial = {"criterion": "average", "spacing": 1000, "steps": 2 * 10**6, "runs": 10, "warmup": 10**5}
    for start, states in samples.items():
        plain = None
        for name, (rounds, slack) in tools.items():
            fit = mk.resample(model, cubic, states, rounds, 20_000, seed=0, slack=slack, **trial)
            result = fit.simulate(10**7, 40, seed=2027, warmup=10**5)
            gap, kept = result.minus(plain := plain or result), next(entry for entry in fit.rounds if entry.kept)
            print(
                f"{start}, {name}: {result.average:.2f} ± {result.average_interval.high - result.average:.2f} jobs, "
                f"{gap.average:+.2f} ± {gap.average_interval.high - gap.average:.2f}; round {kept.number}, "
                f"slack {kept.slack:g}; worst trial {max(entry.score for entry in fit.rounds):.1f}"
            )


if __name__ == "__main__":
    run_parts(__doc__, speed, network)
