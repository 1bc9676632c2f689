"""Consumption and saving."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mdpkit.model.functions import Model
from mdpkit.runtime.jit import Floats

LEAST_CONSUMPTION = 0.05


class Savings(NamedTuple):
    wealth: Floats
    income: Floats
    income_chain: Floats
    interest: float


def savings(wealths: int = 400, incomes: int = 9, interest: float = 0.01, discount: float = 0.98) -> Model:
    """A household with a persistent income chooses its next wealth, for a utility of -1/consumption.

    The state is a position on the grid of wealth and one on that of income, and the action the next position of wealth.

    Args:
        wealths: The number of points on the grid of wealth.
        incomes: The number of levels of income.
        interest: The rate that wealth earns in a step.
        discount: For each step.

    Example:
        >>> mk.tabulate(mk.gallery.savings(wealths=10, incomes=2)).n_states
        20
    """

    def actions(state: tuple[int, int], p: Savings) -> range:
        return range(np.searchsorted(p.wealth, _cash(state, p) - LEAST_CONSUMPTION))

    def transitions(state: tuple[int, int], kept: int, p: Savings) -> Iterator[tuple[float, tuple[int, int], float]]:
        yield 1.0, (kept, state[1]), -1 / (_cash(state, p) - p.wealth[kept])

    def earn(state: tuple[int, int], p: Savings) -> Iterator[tuple[float, tuple[int, int], float]]:
        for income in range(len(p.income)):
            yield p.income_chain[state[1], income], (state[0], income), 0.0

    log_income = np.linspace(-0.6, 0.6, incomes) if incomes > 1 else np.zeros(1)
    shock = (log_income - 0.9 * log_income[:, None]) / 0.15
    chain = np.exp(-(shock**2) / 2) / (0.15 * np.sqrt(2 * np.pi)) + 1e-6
    params = Savings(np.linspace(0.01, 12, wealths), np.exp(log_income), chain / chain.sum(1, keepdims=True), interest)
    grid, fields = (wealths, incomes), ["wealth", "income"]
    return Model(
        actions, transitions, then=[earn], start=(0, 0), grid=grid, fields=fields, params=params, discount=discount
    )


def _cash(state: tuple[int, int], p: Savings) -> float:
    return float((1 + p.interest) * p.wealth[state[0]] + p.income[state[1]])


class Household(NamedTuple):
    interest: float
    wage: float
    assets: Floats
    labour: Floats
    """For each level of income, with a long-run mean of 1."""
    income_chain: Floats


def household(
    points: int = 200,
    incomes: int = 7,
    interest: float = 0.025,
    wage: float = 1.25,
    most_assets: float = 60.0,
    discount: float = 0.96,
) -> Model:
    """The household of Aiyagari (1994). It cannot borrow, and its utility is -1/consumption.

    The state is its assets, a real number, and its level of income. The action is the assets that it keeps. Then its
    income moves: the logarithm has an autocorrelation of 0.9 and a standard deviation of 0.4.

    Args:
        points: The number of points on the grid of assets.
        incomes: The number of levels of income.
        interest: The rate that assets earn in a period.
        wage: The mean income from work.
        most_assets: The end of the grid.
        discount: For each period.

    Example:
        >>> solution = mk.solve(mk.gallery.household(points=13, incomes=3))
        >>> solution.action((20.0, 1))
        20.0
    """
    State = tuple[float, int]

    def cash(state: State, p: Household) -> float:
        return float((1 + p.interest) * state[0] + p.wage * p.labour[state[1]])

    def actions(state: State, p: Household) -> Floats:
        return p.assets[: np.searchsorted(p.assets, cash(state, p))]

    def transitions(state: State, kept: float, p: Household) -> Iterator[tuple[float, State, float]]:
        yield 1.0, (kept, state[1]), -1 / (cash(state, p) - kept)

    def earn(state: State, p: Household) -> Iterator[tuple[float, State, float]]:
        for income in range(len(p.labour)):
            yield p.income_chain[state[1], income], (state[0], income), 0.0

    params = Household(interest, wage, np.linspace(0, most_assets, points), *_tauchen(incomes, 0.9, 0.4))
    grid, fields = (params.assets, incomes), ["assets", "income"]
    start = 0.0, incomes // 2
    return Model(
        actions, transitions, then=[earn], start=start, grid=grid, fields=fields, params=params, discount=discount
    )


def _tauchen(levels: int, persistence: float, deviation: float) -> tuple[Floats, Floats]:
    """Levels with a mean of 1, and their chain, by the method of Tauchen (1986) over three standard deviations."""
    logarithm = np.linspace(-3 * deviation, 3 * deviation, levels)
    borders = np.r_[-np.inf, (logarithm[:-1] + logarithm[1:]) / 2, np.inf]
    shocks = (borders - persistence * logarithm[:, None]) / (deviation * math.sqrt(1 - persistence**2))
    chain = np.diff([[math.erfc(-shock / math.sqrt(2)) / 2 for shock in row] for row in shocks])
    long_run = np.linalg.solve(np.eye(levels) - chain.T + 1, np.ones(levels))
    return np.exp(logarithm) / (long_run @ np.exp(logarithm)), chain
