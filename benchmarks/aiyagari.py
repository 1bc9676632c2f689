"""The interest rate at which households hold the capital that firms want (Aiyagari, 1994): by hand, and with mdpkit.

python -m benchmarks.aiyagari POINTS full|monotone|mdpkit

It prints the rate, the capital, and the median seconds of a step of the bisection. The loops by hand are those that an
economist writes in Numba: Howard's improvement with the expectation taken once, and the values and the distribution
carried from one step to the next. The monotone search begins at the choice of the next poorer household.
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from numba import njit

from benchmarks.life_cycle import LEVELS, income_process

DISCOUNT, CAPITAL_SHARE, DEPRECIATION, MOST_ASSETS = 0.96, 0.36, 0.08, 60.0
BISECTIONS, HOWARD_SWEEPS = 20, 50


def bisected(supply: Callable[[float, float], float]) -> tuple[float, float, float]:
    """`supply(rate, wage)` is the households' mean assets."""
    bracket, seconds = [0.0, 1 / DISCOUNT - 1], []
    for _ in range(BISECTIONS):
        rate = sum(bracket) / 2
        wanted = ((rate + DEPRECIATION) / CAPITAL_SHARE) ** (1 / (CAPITAL_SHARE - 1))
        began = time.perf_counter()
        held = float(supply(rate, (1 - CAPITAL_SHARE) * wanted**CAPITAL_SHARE))
        seconds.append(time.perf_counter() - began)
        bracket[held > wanted] = rate
    return rate, held, statistics.median(seconds)


@njit
def _look_ahead(value, chain, ahead):
    for income in range(LEVELS):
        for point in range(len(value)):
            mean = 0.0
            for following in range(LEVELS):
                mean += chain[income, following] * value[point, following]
            ahead[income, point] = DISCOUNT * mean


@njit
def _improve(cash, assets, ahead, monotone, choice, utility):
    for income in range(LEVELS):
        first = 0
        for point in range(len(assets)):
            best, own = -np.inf, cash[point, income]
            for kept in range(first, len(assets)):
                if assets[kept] >= own:
                    break
                now = -1 / (own - assets[kept])
                if now + ahead[income, kept] > best:
                    best = now + ahead[income, kept]
                    choice[point, income], utility[point, income] = kept, now
            first = choice[point, income] if monotone else 0


@njit
def _evaluate(value, ahead, choice, utility):
    moved = 0.0
    for income in range(LEVELS):
        for point in range(len(value)):
            new = utility[point, income] + ahead[income, choice[point, income]]
            moved = max(moved, abs(new - value[point, income]))
            value[point, income] = new
    return moved


@njit
def _mean_assets(value, mass, cash, assets, chain, monotone):
    choice, utility = np.zeros(value.shape, np.int64), np.empty(value.shape)
    ahead = np.empty((LEVELS, len(assets)))
    while True:
        _look_ahead(value, chain, ahead)
        _improve(cash, assets, ahead, monotone, choice, utility)
        if _evaluate(value, ahead, choice, utility) < 1e-6 * (1 - DISCOUNT):
            break
        for _ in range(HOWARD_SWEEPS):
            _look_ahead(value, chain, ahead)
            _evaluate(value, ahead, choice, utility)
    moved = 1.0
    while moved >= 1e-11:
        arriving = np.zeros(mass.shape)
        for point in range(len(assets)):
            for income in range(LEVELS):
                for following in range(LEVELS):
                    arriving[choice[point, income], following] += mass[point, income] * chain[income, following]
        moved = mean = 0.0
        for point in range(len(assets)):
            for income in range(LEVELS):
                moved += abs(arriving[point, income] - mass[point, income])
                mass[point, income] = arriving[point, income]
                mean += mass[point, income] * assets[point]
    return mean


def by_hand(points: int, *, monotone: bool) -> tuple[float, float, float]:
    (labour, chain), assets = income_process(), np.linspace(0, MOST_ASSETS, points)
    value, mass = np.zeros((points, LEVELS)), np.full((points, LEVELS), 1 / (points * LEVELS))

    def supply(rate: float, wage: float) -> float:
        return _mean_assets(value, mass, np.add.outer((1 + rate) * assets, wage * labour), assets, chain, monotone)

    return bisected(supply)


def with_mdpkit(points: int) -> tuple[float, float, float]:
    import mdpkit as mk

    household, solution = mk.gallery.household(points, LEVELS, most_assets=MOST_ASSETS, discount=DISCOUNT), None

    def supply(rate: float, wage: float) -> float:
        nonlocal solution
        model = household.replace(interest=rate, wage=wage)
        solution = mk.solve(model, initial=solution)
        return mk.stationary_distribution(model, solution) @ solution.states[:, 0]

    return bisected(supply)


if __name__ == "__main__":
    size, search = int(sys.argv[1]), sys.argv[2]
    print(with_mdpkit(size) if search == "mdpkit" else by_hand(size, monotone=search == "monotone"))
