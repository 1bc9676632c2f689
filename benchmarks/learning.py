"""Q-learning by both rules, control tasks, a put, and asynchronous policy iteration."""

import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import mdpkit as mk
from benchmarks.models import SUITE, frozen_lake, stored
from benchmarks.timing import best_time, run_parts

RULES = ("enhanced", "watkins")
TASKS = {
    "CartPole-v1": 50_000,
    "MountainCar-v0": 200_000,
    "Pendulum-v1": 50_000,
    "Acrobot-v1": 100_000,
}
PUT_DISCOUNT = np.exp(-0.06 / 50)


def models() -> dict[str, mk.MDP]:
    return {
        "location": mk.tabulate(mk.gallery.location()),
        "automobile": mk.tabulate(mk.gallery.automobile()),
        "FrozenLake 8x8": frozen_lake(),
        "200 actions": mk.gallery.random(states=100, actions=200, successors=3, discount=0.9),
    }


def errors(mdp: mk.MDP, rule: str) -> np.ndarray:
    """Rows of samples, seconds, and the largest error of a Q-factor relative to the largest Q-factor."""
    optimal, run, rows = mk.solve(mdp).q(), mk.learn(mdp, rule, steps=10**4, seed=0), []
    for total in np.geomspace(2e4, 2e8, 41).astype(int):
        run.resume(total - run.steps, points=1)
        rows.append([run.steps, run.curve[-1].seconds, np.abs(run.q() - optimal).max() / np.abs(optimal).max()])
    return np.array(rows).T


def rates() -> None:
    print(
        "| Model | Enhanced, million a second | Watkins | Enhanced, s to 3% error | Watkins | Worst loss of 5 seeds |"
    )
    for name, mdp in models().items():
        speeds = [100 / best_time(lambda r=rule, m=mdp: mk.learn(m, r, 10**8, seed=0), 1) for rule in RULES]
        times = [seconds[np.argmax(error < 0.03)] for _, seconds, error in (errors(mdp, rule) for rule in RULES)]
        optimal, judged = mk.solve(mdp).value, slice(1 if "Lake" in name else None)
        values = np.array([mk.evaluate(mdp, mk.learn(mdp, seed=seed)).value for seed in range(5)])
        loss = np.abs(values[:, judged] / optimal[judged] - 1).max()
        print(f"| {name} | {speeds[0]:.0f} | {speeds[1]:.0f} | {times[0]:.3f} | {times[1]:.3f} | {loss:.2%} |")


def curves() -> None:
    """Draws docs/learning.png."""
    import matplotlib.pyplot as plt

    figure, grid = plt.subplots(2, 4, figsize=(11, 5), layout="constrained", sharey=True)
    for (name, mdp), (by_samples, by_time) in zip(models().items(), grid.T, strict=True):
        for rule, style in zip(RULES, ("-", "--"), strict=True):
            samples, seconds, error = errors(mdp, rule)
            by_samples.loglog(samples, error, style, label=rule)
            by_time.loglog(seconds, error, style)
        by_samples.set(title=name, xlabel="samples")
        by_time.set(xlabel="seconds")
    figure.supylabel("largest error of Q, relative", fontsize="medium")
    grid[0, 0].legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "learning.png", dpi=90)


def features() -> None:
    mdp = mk.tabulate(mk.gallery.queue())
    optimal = mk.solve(mdp).value.mean()
    for fit in ("least-squares", "td"):
        runs = (mk.learn(mdp, features=mk.features.polynomial(3), fit=fit, seed=seed) for seed in range(5))
        print(fit, *(f"{mk.evaluate(mdp, run).value.mean() / optimal - 1:.2%}" for run in runs))


def mean_return(name: str, policy: mk.Policy, episodes: int = 100) -> float:
    import gymnasium

    env, total = gymnasium.make(name), 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=episode)
        over = False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.action(observation))
            total += float(reward)
            over = terminated or truncated
    return total / episodes


def control() -> None:
    import gymnasium

    print("| Task | Steps | Mean of 100 fresh episodes, for five seeds | Longest run (s) |")
    for name, steps in TASKS.items():
        scores, times = [], []
        for seed in range(5):
            began = time.perf_counter()
            run = mk.learn(gymnasium.make(name), discount=0.99, steps=steps, seed=seed)
            times.append(time.perf_counter() - began)
            scores.append(f"{mean_return(name, run):.0f}")
        print(f"| {name} | {steps:,} | {', '.join(scores)} | {max(times):.0f} |", flush=True)


def put_paths(count: int, seed: int) -> np.ndarray:
    """Of a price that starts at 36, with interest 0.06 and volatility 0.2, at 50 dates in a year."""
    moves = (0.06 - 0.2**2 / 2) / 50 + 0.2 * np.random.default_rng(seed).normal(size=(count, 50)) / 50**0.5
    return 36 * np.exp(np.c_[np.zeros(count), moves.cumsum(axis=1)])


def longstaff_schwartz(paths: np.ndarray) -> float:
    """The usual few lines of NumPy."""
    cash = np.maximum(40 - paths[:, -1], 0)
    for date in range(49, 0, -1):
        cash *= PUT_DISCOUNT
        tempting = np.flatnonzero(paths[:, date] < 40)
        prices = paths[tempting, date]
        going_on = np.polyval(np.polyfit(prices, cash[tempting], 3), prices)
        cash[tempting] = np.where(40 - prices > going_on, 40 - prices, cash[tempting])
    return float(PUT_DISCOUNT * cash.mean())


def put_rule(paths: np.ndarray) -> Any:
    cubic = mk.features.polynomial(3)
    return mk.optimal_stopping(paths, lambda price: max(40 - price, 0), cubic, PUT_DISCOUNT, finite=True)


def put() -> None:
    print("| Paths | Worth on a million fresh paths | mdpkit (s) | NumPy (s) |")
    for count in (10_000, 100_000):
        paths = put_paths(count, 0)
        rule = put_rule(paths)
        worth = np.mean([rule.payoffs(put_paths(100_000, seed)).mean() for seed in range(1, 11)])
        ours, theirs = (best_time(lambda f=f, p=paths: f(p), 5) for f in (put_rule, longstaff_schwartz))
        print(f"| {count:,} | {worth:.3f} | {ours:.3f} | {theirs:.3f} |")


def asynchronous() -> None:
    print("| Model | async, 1 thread (s) | async, 2 threads | modified, 2 threads |")
    for name in ("maze", "network", "random"):
        mdp, settings = stored(SUITE[name]()), (("async", 1), ("async", 2), ("modified", 2))
        times = (best_time(lambda m=mdp, how=how, n=n: mk.solve(m, how, threads=n), 1) for how, n in settings)
        print(f"| {name} | {' | '.join(f'{t:.2f}' for t in times)} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore", mk.ConvergenceWarning)  # the curves pass through unconverged runs
    run_parts(__doc__, rates, curves, features, control, put, asynchronous)
