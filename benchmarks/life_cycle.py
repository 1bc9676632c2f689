"""A household's life cycle, as a list of models, against backward induction written by hand in NumPy.

python -m benchmarks.life_cycle [POINTS]

Each contender runs in a process of its own, which reports its best time and its peak memory. mdpkit's time includes
building the 60 models. Its first run compiles, so it runs twice, and the second process loads that code from the disk.
"""

import json
import math
import resource
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.timing import best_time

AGES, RETIREMENT, LEVELS, INTEREST, PATIENCE = 60, 42, 7, 0.03, 0.96


def income_process(persistence: float = 0.9, deviation: float = 0.4) -> tuple[np.ndarray, np.ndarray]:
    """Levels with a mean of 1 and their chain, by Tauchen's method."""
    logarithm = deviation * np.linspace(-3, 3, LEVELS)
    borders = [-math.inf, *(logarithm[:-1] + np.diff(logarithm) / 2), math.inf]
    scale = deviation * math.sqrt(2 * (1 - persistence**2))
    chain = np.diff([[math.erf((border - persistence * now) / scale) / 2 for border in borders] for now in logarithm])
    long_run = np.linalg.solve(np.eye(LEVELS) - chain.T + 1, np.ones(LEVELS))
    return np.exp(logarithm) / (long_run @ np.exp(logarithm)), chain


def earnings(age: int, levels: np.ndarray) -> np.ndarray:
    return levels * math.exp(age * (0.05 - 0.0009 * age)) if age < RETIREMENT else np.full(LEVELS, 0.8)


def discount(age: int) -> float:
    """Impatience, and the risk of death."""
    return PATIENCE * (1 - 0.0005 * math.exp(0.09 * age))


def by_hand(points: int) -> np.ndarray:
    (levels, chain), assets = income_process(), np.linspace(0, 30, points)
    values = [np.zeros((points, LEVELS))]
    for age in reversed(range(AGES)):
        cash = np.add.outer((1 + INTEREST) * assets, earnings(age, levels))
        consumption = np.subtract.outer(cash, assets)
        utility = np.where(consumption > 0, -1 / np.maximum(consumption, 1e-300), -np.inf)
        values.append((utility + discount(age) * (chain @ values[-1].T)).max(axis=2))
    return np.array(values[:0:-1]).reshape(AGES, -1)


class Age(NamedTuple):
    assets: np.ndarray
    chain: np.ndarray
    earnings: np.ndarray


def cash_of(state: tuple[float, int], p: Age) -> float:
    return (1 + INTEREST) * state[0] + p.earnings[state[1]]


def actions(state: tuple[float, int], p: Age) -> np.ndarray:
    return p.assets[: np.searchsorted(p.assets, cash_of(state, p))]


def save(state: tuple[float, int], kept: float, p: Age) -> Iterator[tuple]:
    yield 1.0, (kept, state[1]), -1 / (cash_of(state, p) - kept)


def earn(state: tuple[float, int], p: Age) -> Iterator[tuple]:
    for level in range(LEVELS):
        yield p.chain[state[1], level], (state[0], level), 0.0


def with_mdpkit(points: int) -> np.ndarray:
    import mdpkit as mk

    (levels, chain), assets = income_process(), np.linspace(0, 30, points)
    model = mk.Model(actions, save, then=[earn], grid=(assets, LEVELS), params=Age(assets, chain, levels), discount=1)
    solution = mk.solve([model.replace(earnings=earnings(age, levels), discount=discount(age)) for age in range(AGES)])
    return np.array([solution.value_at(age) for age in range(AGES)])


CONTENDERS = {"NumPy": by_hand, "mdpkit": with_mdpkit}


def measured(name: str, points: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.life_cycle", str(points), name]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def main(points: str = "200", name: str = "") -> None:
    if name:
        seconds = best_time(lambda: CONTENDERS[name](int(points)))
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        difference = np.abs(CONTENDERS[name](int(points)) - by_hand(int(points))).max()
        print(json.dumps({"seconds": seconds, "megabytes": megabytes, "difference": difference}))
        return
    theirs, first, ours = (measured(name, int(points)) for name in ("NumPy", "mdpkit", "mdpkit"))
    print(f"NumPy   {theirs['seconds']:.3f} s, {theirs['megabytes']:.0f} MB")
    print(f"mdpkit  {ours['seconds']:.3f} s, {ours['megabytes']:.0f} MB ({first['megabytes']:.0f} MB when compiling)")
    print(f"{theirs['seconds'] / ours['seconds']:.1f}x as fast; the values differ by at most {ours['difference']:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
