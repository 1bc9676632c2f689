"""Models as people first write them, and one of them tuned by hand."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

import mdpkit as mk

MOST_DEMAND, MOST_ORDERED, HIGHEST_POSITION = 15, 10, 35


def _demand() -> dict[int, float]:
    chances = {d: math.exp(-5) * 5**d / math.factorial(d) for d in range(MOST_DEMAND)}
    return chances | {MOST_DEMAND: 1 - sum(chances.values())}


@dataclasses.dataclass
class Shop:
    demand: dict[int, float]
    holding: float = 1
    penalty: float = 4


def lost_sales(lead: int = 4) -> mk.Model:
    def actions(state, shop):
        return [order for order in range(MOST_ORDERED + 1) if sum(state) + order <= HIGHEST_POSITION]

    def transitions(state, order, shop):
        for demand, chance in shop.demand.items():
            left = max(state[0] - demand, 0)
            pipeline = list(state[1:]) + [order]  # noqa: RUF005
            pipeline[0] += left
            yield chance, tuple(pipeline), shop.holding * left + shop.penalty * max(demand - state[0], 0)

    return mk.Model(actions, transitions, start=(0,) * lead, params=Shop(_demand()), discount=0.99, sense="min")


class Tuned(NamedTuple):
    demand: np.ndarray
    holding: float = 1
    penalty: float = 4


def tuned_lost_sales() -> mk.Model:
    """The same outcomes, with lead 4."""

    def actions(state, p):
        return range(min(MOST_ORDERED, HIGHEST_POSITION - sum(state)) + 1)

    def transitions(state, order, p):
        stock, first, second, third = state
        for demand in range(len(p.demand)):
            left = max(stock - demand, 0)
            yield (
                p.demand[demand],
                (left + first, second, third, order),
                p.holding * left + p.penalty * max(demand - stock, 0),
            )

    params = Tuned(np.array(list(_demand().values())))
    return mk.Model(actions, transitions, start=(0, 0, 0, 0), params=params, discount=0.99, sense="min")


def maintenance(parts: int = 4) -> mk.Model:
    """Parts with six levels of wear and a shared set-up cost. Level 5 is a failure, and stops the system."""
    wear = [0.1 + 0.05 * part for part in range(parts)]

    def actions(state):
        return itertools.product((0, 1), repeat=parts)

    def transitions(state, replaced):
        cost = 20 * any(replaced) + 30 * (5 in state)
        cost += sum(20 if level == 5 else 5 for level, new in zip(state, replaced) if new)  # noqa: B905
        levels = tuple(0 if new else level for level, new in zip(state, replaced))  # noqa: B905
        for worn in itertools.product((0, 1), repeat=parts):
            chance = math.prod(p if step else 1 - p for p, step in zip(wear, worn))  # noqa: B905
            yield chance, tuple(min(level + step, 5) for level, step in zip(levels, worn)), cost  # noqa: B905

    return mk.Model(actions, transitions, grid=(6,) * parts, start=(0,) * parts, discount=0.99, sense="min")


def uncompilable(model: mk.Model) -> mk.Model:
    """The same model, with `actions` that only plain Python can run."""
    actions = model.actions

    def guarded(*arguments):
        try:
            return actions(*arguments)
        finally:
            pass

    return model.replace(actions=guarded)
