"""When to start afresh."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mdpkit.model.functions import Model
from mdpkit.runtime.jit import Floats

# Howard, Dynamic Programming and Markov Processes (1960), by age in quarters from 0 to 40.
# fmt: off
PRICE = [
    2000, 1840, 1680, 1560, 1300, 1220, 1150, 1080, 900, 840, 780, 730, 600, 560, 520, 480, 440, 420, 400, 380, 360,
    345, 330, 315, 300, 290, 280, 265, 250, 240, 230, 220, 210, 200, 190, 180, 170, 160, 150, 140, 130,
]
TRADE_IN = [
    1600, 1460, 1340, 1230, 1050, 980, 910, 840, 710, 650, 600, 550, 480, 430, 390, 360, 330, 310, 290, 270, 255,
    240, 225, 210, 200, 190, 180, 170, 160, 150, 145, 140, 135, 130, 120, 115, 110, 105, 95, 87, 80,
]
RUNNING = [
    50, 53, 56, 59, 62, 65, 68, 71, 75, 78, 81, 84, 87, 90, 93, 96, 100, 103, 106, 109, 112,
    115, 118, 121, 125, 129, 133, 137, 141, 145, 150, 155, 160, 167, 175, 182, 190, 205, 220, 235, 250,
]
SURVIVAL = [
    1, .999, .998, .997, .996, .994, .991, .988, .985, .983, .98, .975, .97, .965, .96, .955, .95, .945, .94, .935, .93,
    .925, .919, .91, .9, .89, .88, .865, .85, .82, .79, .76, .73, .66, .59, .51, .43, .3, .2, .1, 0,
]
# fmt: on
KEEP, WRECK = -1, 40


def automobile(discount: float = 0.97) -> Model:
    """Keep a car, or trade it for one of another age (Howard, 1960).

    The state is the car's age in quarters. Action -1 keeps it, and any other is the age of the car to buy.

    Args:
        discount: For each quarter.

    Example:
        >>> mk.tabulate(mk.gallery.automobile()).n_states
        40
    """

    def actions(age: int) -> range:
        return range(KEEP, WRECK)

    def transitions(age: int, bought: int) -> Iterator[tuple[float, int, int]]:
        driven = age if bought == KEEP else bought
        cost = RUNNING[driven] + (0 if bought == KEEP else PRICE[bought] - TRADE_IN[age])
        yield SURVIVAL[driven], min(driven + 1, WRECK), cost
        yield 1 - SURVIVAL[driven], WRECK, cost

    return Model(
        actions, transitions, start=1, grid=range(1, WRECK + 1), fields=["age"], discount=discount, sense="min"
    )


class Forest(NamedTuple):
    ages: int
    fire: float


WAIT, CUT = 0, 1


def forest(ages: int = 1000, fire: float = 0.01, discount: float = 0.99) -> Model:
    """Let a stand of trees grow (action 0), at the risk of a fire, or cut it (action 1).

    Args:
        ages: The number of ages, of which the last is mature.
        fire: The chance of a fire in a step.
        discount: For each step.

    Example:
        >>> mk.tabulate(mk.gallery.forest(ages=3)).n_states
        3
    """

    def actions(age: int, p: Forest) -> tuple[int, int]:
        return WAIT, CUT

    def transitions(age: int, action: int, p: Forest) -> Iterator[tuple[float, int, float]]:
        mature = age == p.ages - 1
        if action == CUT:
            yield 1.0, 0, 2.0 if mature else float(age > 0)
        else:
            yield p.fire, 0, 4.0 * mature
            yield 1 - p.fire, min(age + 1, p.ages - 1), 4.0 * mature

    return Model(actions, transitions, start=0, grid=ages, fields=["age"], params=Forest(ages, fire), discount=discount)


class Bus(NamedTuple):
    bins: int
    moves: tuple[float, ...]
    replacement: float
    maintenance: float


REPLACE = 1
BUS_MOVES = (1682 / 4292, 2555 / 4292, 55 / 4292)  # the shares among the months of Rust's group 4


def bus(
    replacement: float = 0.0,
    maintenance: float = 0.0,
    bins: int = 90,
    moves: Sequence[float] = BUS_MOVES,
    discount: float = 0.9999,
) -> Model:
    """Keep a bus's engine for another month (action 0), or replace it (action 1), as in Rust (1987).

    The state is the mileage since the last replacement, in bins of 5,000 miles. The costs are 0 by default, so that
    `estimate` finds the whole of them from `bus_features`.

    Args:
        replacement: The cost of a new engine. Rust's estimate for group 4 is 10.075.
        maintenance: Keeping an engine costs a thousandth of this for each bin. His estimate is 2.293.
        bins: Their number. The mileage stops at the last.
        moves: The chances that a month adds 0, 1, 2, ... bins.
        discount: For each month.

    Example:
        >>> solution = mk.solve(mk.gallery.bus(replacement=10.075, maintenance=2.293), temperature=1)
        >>> round(solution.action(60)[1], 4)
        0.0345
    """

    def actions(mileage: int, p: Bus) -> range:
        return range(2)

    def transitions(mileage: int, action: int, p: Bus) -> Iterator[tuple[float, int, float]]:
        cost = p.replacement if action == REPLACE else p.maintenance * mileage / 1000
        driven = 0 if action == REPLACE else mileage
        for move in range(len(p.moves)):
            yield p.moves[move], min(driven + move, p.bins - 1), cost

    params = Bus(bins, tuple(map(float, moves)), float(replacement), float(maintenance))
    return Model(
        actions, transitions, start=0, grid=bins, fields=["mileage"], params=params, discount=discount, sense="min"
    )


def bus_features(mileage: int, action: int) -> dict[str, float]:
    """The two costs of `bus`, for `estimate`.

    Args:
        mileage: The state.
        action: 0 to keep the engine, and 1 to replace it.

    Example:
        >>> mk.gallery.bus_features(60, 0)
        {'replacement': 0.0, 'maintenance': 0.06}
    """
    replaces = action == REPLACE
    return {"replacement": float(replaces), "maintenance": 0.0 if replaces else mileage / 1000}


class Parts(NamedTuple):
    wear: Floats
    """The chance that each part wears by one level in a period."""
    running_cost: Floats
    """Of a part, by its level of wear."""
    repair_cost: float


def parts(count: int = 6, levels: int = 4, repair_cost: float = 3.0, discount: float = 0.95) -> Model:
    """Parts that wear independently, and one crew that can renew one of them in each period.

    The state is the wear of each part, and the action is the part to renew, or -1 for none. Each part has a chance step
    of its own, so that a backup goes through 2·count outcomes a state, and not 2^count a pair.

    Args:
        count: The number of parts.
        levels: The number of levels of wear. A part at the last one has failed.
        repair_cost: Of renewing a part.
        discount: For each period.

    Example:
        >>> mk.solve(mk.gallery.parts(count=3)).action((0, 3, 1))
        1
    """
    State = tuple[int, ...]

    def actions(state: State, p: Parts) -> range:
        return range(-1, len(state))

    def transitions(state: State, part: int, p: Parts) -> Iterator[tuple[float, State, float]]:
        if part < 0:
            yield 1.0, state, 0.0
        else:
            yield 1.0, _with_wear(state, part, 0), p.repair_cost

    def run(state: State, p: Parts, part: int) -> Iterator[tuple[float, State, float]]:
        cost = p.running_cost[state[part]]
        yield 1 - p.wear[part], state, cost
        yield p.wear[part], _with_wear(state, part, min(state[part] + 1, len(p.running_cost) - 1)), cost

    params = Parts(np.linspace(0.1, 0.3, count), 8 * np.linspace(0, 1, levels) ** 3, repair_cost)
    return Model(
        actions,
        transitions,
        then=[functools.partial(run, part=part) for part in range(count)],
        start=(0,) * count,
        grid=(levels,) * count,
        fields=[f"wear_{part}" for part in range(count)],
        params=params,
        discount=discount,
        sense="min",
    )


def _with_wear(state: tuple[int, ...], part: int, level: int) -> tuple[int, ...]:
    wear = list(state)
    wear[part] = level
    return tuple(wear)
