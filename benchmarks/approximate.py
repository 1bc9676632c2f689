"""The linearly relaxed approximate LP: its speed against SciPy's `linprog`, and its policies."""

import time
from pathlib import Path

import numpy as np
from scipy.optimize import linprog

import mdpkit as mk
from benchmarks.timing import best_time, run_parts
from examples.network_features import features as tailored

CUBIC = mk.features.polynomial(3)
NETWORK = mk.gallery.network(buffer=None)


def speed() -> None:
    for n in (40_000, 120_000, 400_000):
        states = mk.geometric_states(NETWORK, 0.95, n, seed=0)
        seconds, fit = best_time(lambda s=states: mk.lralp(NETWORK, CUBIC, s)), mk.lralp(NETWORK, CUBIC, states)
        rows = len(fit.duals)
        print(f"{rows:,} rows: built and solved in {seconds:.3f} s, {seconds / rows * 1e6:.2f} µs a row")
        if n == 40_000:
            written = fit.architecture.rows(fit.relevant)
            objective = fit.relevance @ fit.architecture.features(fit.relevant)[0]
            began = time.perf_counter()
            peer = linprog(objective, -written.A, -written.b, bounds=(None, None))
            taken = time.perf_counter() - began
            print(
                f"  linprog: {taken:.1f} s, {taken / seconds:.0f}x; objectives {-peer.fun:.9g} and {fit.objective:.9g}"
            )


def network() -> None:
    # The tailored program is sensitive to its sample, so take the best of a few, in trials of their own.
    samples = (mk.geometric_states(NETWORK, 0.9, 100_000, seed) for seed in range(6))
    fits = [mk.lralp(NETWORK.replace(discount=0.9999), tailored, states) for states in samples]
    trials = [fit.simulate(2 * 10**6, 10, seed=1, warmup=10**5).average for fit in fits]
    print("tailored, in trials:", *(f"{jobs:.1f}" for jobs in trials))
    policies = {
        "cubic": mk.lralp(NETWORK, CUBIC, mk.geometric_states(NETWORK, 0.95, 40_000, seed=0)),
        "tailored": fits[np.argmin(trials)],
        "longest queue first": mk.gallery.longest_queue_first,
        "last buffer first": mk.gallery.last_buffer_first,
    }
    runs = {name: mk.simulate(NETWORK, p, 10**7, 40, seed=2027, warmup=10**5) for name, p in policies.items()}
    for name, result in runs.items():
        gap = result.minus(runs["cubic"])
        margins = result.average_interval.high - result.average, gap.average_interval.high - gap.average
        print(f"{name}: {result.average:.2f} ± {margins[0]:.2f} jobs; {gap.average:+.2f} ± {margins[1]:.2f} on cubic")


def queue() -> None:
    """Draws docs/queue.png."""
    import matplotlib.pyplot as plt

    mdp = mk.tabulate(mk.gallery.queue())
    optimal = mk.solve(mdp)

    def loss(policy: object) -> np.ndarray:
        return optimal.value - mk.evaluate(mdp, policy).value

    losses = {
        "lookahead, 5 core states": loss(mk.lookahead(mdp, CUBIC, [0, 200, 400, 600, 999])),
        "full ALP, 1,000 states": loss(mk.lralp(mdp, CUBIC)),
    }
    samples = [loss(mk.lralp(mdp, CUBIC, constraints=mk.constraints.sampled(6), seed=seed)) for seed in range(20)]
    losses["6 sampled states, mean of 20 draws"] = np.mean(samples, axis=0)
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for name, values in losses.items():
        print(label := f"{name}: mean loss {values.mean():.3f}")
        axes.plot(mdp.states, values, label=label)
    axes.fill_between(mdp.states, np.min(samples, axis=0), np.max(samples, axis=0), color="C2", alpha=0.15, lw=0)
    axes.set_yscale("symlog", linthresh=0.01)
    axes.set(xlabel="jobs in the queue", ylabel="optimal value minus the policy's", ylim=(0, None), xlim=(0, 999))
    figure.legend(loc="outside upper left", frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "queue.png", dpi=110)


if __name__ == "__main__":
    run_parts(__doc__, speed, network, queue)
