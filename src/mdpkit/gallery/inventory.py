"""Stock that spoils."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.functions import Model
from mdpkit.runtime.jit import Floats

Stock = tuple[int, ...]

MOST_DEMAND = 100
ORDERING, SHORTAGE, WASTE, HOLDING = 3, 5, 7, 1  # the cost of a unit


class Perishable(NamedTuple):
    most_ordered: int
    fifo: bool
    demand: Floats
    """P(demand = k)"""
    tail: Floats
    """P(demand ≥ k)"""
    unmet: Floats
    """E[demand - k | demand ≥ k]"""


def perishable(life: int = 3, most_ordered: int = 10, fifo: bool = True, discount: float = 0.99) -> Model:
    """Order a product that keeps for `life` days and arrives the next (De Moor, Gijsbrechts and Boute, 2022).

    The state is the stock by age, newest first. Demand is gamma with mean 4 and standard deviation 2, rounded. It takes
    the oldest stock first, or with fifo=False the newest.

    Args:
        life: The days that the product keeps, from 2 to 6.
        most_ordered: The largest order.
        fifo: Whether demand takes the oldest stock first.
        discount: For each step.

    Example:
        >>> mk.tabulate(mk.gallery.perishable(life=2, most_ordered=3)).n_states
        16
    """
    if not 2 <= life <= 6:
        raise ModelError(f"life must be from 2 to 6; got {life}.")

    def actions(stock: Stock, p: Perishable) -> range:
        return range(p.most_ordered + 1)

    def transitions(stock: Stock, order: int, p: Perishable) -> Iterator[tuple[float, Stock, float]]:
        total = sum(stock)
        last = min(total, MOST_DEMAND)  # any higher demand leaves the same stock, so it joins this outcome
        for sold in range(last + 1):
            left = _issue(stock, sold, p.fifo)
            cost = ORDERING * order + WASTE * left[life - 1] + HOLDING * (total - sold - left[life - 1])
            if sold < last:
                yield p.demand[sold], ((order,) + left)[:life], cost  # noqa: RUF005
            else:
                yield p.tail[sold], ((order,) + left)[:life], cost + SHORTAGE * p.unmet[sold]  # noqa: RUF005

    from scipy.special import gammainc

    demand = np.diff(gammainc(4, np.arange(-0.5, MOST_DEMAND).clip(0)), append=1)
    tail = demand[::-1].cumsum()[::-1].copy()
    unmet = np.append(tail[:0:-1].cumsum()[::-1], 0) / np.where(tail > 0, tail, 1)
    return Model(
        actions,
        transitions,
        start=(0,) * life,
        grid=(most_ordered + 1,) * life,
        fields=[f"age{age}" for age in range(life)],
        params=Perishable(most_ordered, fifo, demand, tail, unmet),
        discount=discount,
        sense="min",
    )


def _issue(stock: Stock, sold: int, fifo: bool) -> Stock:
    """What is left of each age, padded to six ages: compiled code cannot build a tuple in a loop."""
    a, b, c, d, e, f = (stock + (0, 0, 0, 0))[:6]  # noqa: RUF005
    a, b, c, d, e, f = (f, e, d, c, b, a) if fifo else (a, b, c, d, e, f)
    a, sold = max(a - sold, 0), max(sold - a, 0)
    b, sold = max(b - sold, 0), max(sold - b, 0)
    c, sold = max(c - sold, 0), max(sold - c, 0)
    d, sold = max(d - sold, 0), max(sold - d, 0)
    e, f = max(e - sold, 0), f - max(sold - e, 0)
    return (f, e, d, c, b, a) if fifo else (a, b, c, d, e, f)
