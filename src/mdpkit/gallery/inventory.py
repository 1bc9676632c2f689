"""Stock that spoils, and stock that is slow to arrive."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.functions import Model
from mdpkit.runtime.jit import Floats

Stock = tuple[int, ...]

MOST_DEMAND = 100
ORDERING, SHORTAGE, WASTE, HOLDING = 3, 5, 7, 1  # the cost of a unit
_MEAN_DEMAND, _MOST_SOLD = 5, 25  # with lost sales; more is wanted once in 10¹⁰ periods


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
        life: The days that the product keeps, from 2 up.
        most_ordered: The largest order.
        fifo: Whether demand takes the oldest stock first.
        discount: For each step.

    Example:
        >>> mk.tabulate(mk.gallery.perishable(life=2, most_ordered=3)).n_states
        16
    """
    if life < 2:
        raise ModelError(f"life must be at least 2; got {life}.")

    def actions(stock: Stock, p: Perishable) -> range:
        return range(p.most_ordered + 1)

    def transitions(stock: Stock, order: int, p: Perishable) -> Iterator[tuple[float, Stock, float]]:
        total = sum(stock)
        last = min(total, MOST_DEMAND)  # any higher demand leaves the same stock, so it joins this outcome
        for sold in range(last + 1):
            left = _issue(stock, sold, p.fifo)
            cost = ORDERING * order + WASTE * left[-1] + HOLDING * (total - sold - left[-1])
            if sold < last:
                yield p.demand[sold], (order, *left[:-1]), cost
            else:
                yield p.tail[sold], (order, *left[:-1]), cost + SHORTAGE * p.unmet[sold]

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
    """What is left of each age."""
    left = list(stock)
    for turn in range(len(left)):
        age = len(left) - 1 - turn if fifo else turn
        taken = min(left[age], sold)
        left[age] -= taken
        sold -= taken
    return tuple(left)


class LostSales(NamedTuple):
    penalty: float
    most_ordered: int
    highest_position: int
    demand: Floats
    """P(demand = k)"""
    tail: Floats
    """P(demand ≥ k)"""
    unmet: Floats
    """E[max(demand - k, 0)]"""


def lost_sales(lead: int = 10, penalty: float = 4, discount: float = 0.99) -> Model:
    """Order a product that takes `lead` periods to arrive, where unmet demand is lost (Zipkin, 2008).

    The state is the stock on hand, and then the orders on their way, oldest first. Demand is Poisson with mean 5, and a
    unit left over costs 1. Orders keep within Morton's bounds, which an optimal policy never exceeds.

    Args:
        lead: From 2 up. Each further period multiplies the states by about 7.
        penalty: The cost of each unit of demand that is lost.
        discount: For each period.

    Example:
        >>> round(mk.solve(mk.gallery.lost_sales(lead=2), criterion="average").gain, 2)
        4.4
    """
    from scipy.stats import poisson

    if lead < 2 or not penalty > 0:
        raise ModelError(f"lead must be at least 2, and penalty above 0; got {lead} and {penalty}.")

    def actions(pipeline: Stock, p: LostSales) -> range:
        return range(max(min(p.most_ordered, p.highest_position - sum(pipeline)), 0) + 1)

    def transitions(pipeline: Stock, order: int, p: LostSales) -> Iterator[tuple[float, Stock, float]]:
        on_hand = pipeline[0]
        last = min(on_hand, _MOST_SOLD)
        for sold in range(last + 1):
            following = (on_hand - sold + pipeline[1], *pipeline[2:], order)
            yield p.demand[sold] if sold < last else p.tail[sold], following, on_hand - sold + p.penalty * p.unmet[last]

    units, service = np.arange(_MOST_SOLD + 1), penalty / (penalty + 1)
    tail = poisson.sf(units - 1, _MEAN_DEMAND)
    unmet = _MEAN_DEMAND * tail - units * poisson.sf(units, _MEAN_DEMAND)
    most, highest = (int(poisson.ppf(service, _MEAN_DEMAND * periods)) for periods in (1, lead + 1))
    params = LostSales(float(penalty), most, highest, poisson.pmf(units, _MEAN_DEMAND), tail, unmet)
    return Model(actions, transitions, params=params, start=(0,) * lead, discount=discount, sense="min")
