"""Consumption and saving."""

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
        utility = -1 / (_cash(state, p) - p.wealth[kept])
        for income in range(len(p.income)):
            yield p.income_chain[state[1], income], (kept, income), utility

    log_income = np.linspace(-0.6, 0.6, incomes) if incomes > 1 else np.zeros(1)
    shock = (log_income - 0.9 * log_income[:, None]) / 0.15
    chain = np.exp(-(shock**2) / 2) / (0.15 * np.sqrt(2 * np.pi)) + 1e-6
    params = Savings(np.linspace(0.01, 12, wealths), np.exp(log_income), chain / chain.sum(1, keepdims=True), interest)
    grid, fields = (wealths, incomes), ["wealth", "income"]
    return Model(actions, transitions, start=(0, 0), grid=grid, fields=fields, params=params, discount=discount)


def _cash(state: tuple[int, int], p: Savings) -> float:
    return float((1 + p.interest) * p.wealth[state[0]] + p.income[state[1]])
