"""A shop restocks one product. Try: mdpkit solve examples/inventory.py:model --set shortage=20"""

from typing import NamedTuple

import mdpkit as mk


class Shop(NamedTuple):
    shelf: int = 20
    shortage: float = 9.0


def actions(stock, shop):
    return range(shop.shelf + 1 - stock)


def transitions(stock, order, shop):
    for demand in range(4):
        left, unmet = max(stock + order - demand, 0), max(demand - stock - order, 0)
        yield 0.25, left, 2.0 * order + left + shop.shortage * unmet


model = mk.Model(actions, transitions, start=0, params=Shop(), fields=["stock"], discount=0.95, sense="min")


def fill_the_shelf(stock, shop):
    return shop.shelf - stock
