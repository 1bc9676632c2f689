"""First drafts, as in `drafts`, with a hundred places or more. Places and the network were tuned on them."""

import numpy as np

import mdpkit as mk
from benchmarks.drafts import Draft, changed, optimum


def roads() -> Draft:
    """A lorry crosses a network of 200 towns, each with six roads out. Storms come and go in 13 regions."""
    towns, regions, flip = 200, 13, 0.03
    rng = np.random.default_rng(3)
    places = rng.uniform(0, 1, (towns, 2))
    distance = np.linalg.norm(places[:, None] - places, axis=2)
    nearest = np.argsort(distance, axis=1)[:, 1:7]
    minutes = distance * rng.uniform(20, 50, (towns, towns))
    region = np.linalg.norm(places[:, None] - rng.uniform(0, 1, (regions, 2)), axis=2).argmin(axis=1)
    home, goal = int(places.sum(axis=1).argmin()), int(places.sum(axis=1).argmax())

    def actions(state):
        return [road for road in range(6) if state[0] != goal]

    def transitions(state, road):
        town = nearest[state[0], road]
        cost = minutes[state[0], town] * (1 + 2.5 * state[1 + region[town]])
        moved = changed(state, 0, town)
        for i in range(1, regions + 1):
            yield flip, changed(moved, i, 1 - state[i]), cost
        yield 1 - flip * regions, moved, cost

    start = home, *rng.integers(2, size=regions).tolist()
    model = mk.Model(actions, transitions, start=start, discount=1, sense="min")
    return model, "total", optimum(model, "total", 1e-3)


def store() -> Draft:
    """A robot moves between the shelves of a floor of 12 by 10 cells, and answers the calls of 14 stations."""
    rng = np.random.default_rng(5)
    shelf = np.zeros((12, 10), bool)
    shelf[2, 1:8] = shelf[5, 2:] = shelf[8, :7] = True
    free = np.argwhere(~shelf)
    station = np.full((12, 10), -1)
    station[tuple(free[rng.choice(len(free), 14, replace=False)].T)] = np.arange(14)
    calling, urgency = rng.uniform(0.003, 0.015, 14), rng.uniform(1, 4, 14)
    quiet = 1 - calling.sum()

    def transitions(state, move):
        x = min(max(state[0] + (move == 1) - (move == 2), 0), 11)
        y = min(max(state[1] + (move == 3) - (move == 4), 0), 9)
        if shelf[x, y]:
            x, y = state[0], state[1]
        cost = sum(urgency[i] * state[2 + i] for i in range(14))
        state = changed(changed(state, 0, x), 1, y)
        if station[x, y] >= 0:
            state = changed(state, 2 + station[x, y], 0)
        for i in range(14):
            yield calling[i], changed(state, 2 + i, 1), cost
        yield quiet, state, cost

    model = mk.Model(lambda _: range(5), transitions, start=(0,) * 16, discount=1, sense="min")
    return model, "average", optimum(model, "average", 0.01)


def dams() -> Draft:
    """Three dams on one river sell power in 120 periods of a year, at prices that are known and jump about."""
    season = np.arange(120) * 2 * np.pi / 120
    price = np.exp(np.random.default_rng(2).normal(0, 0.5, 120)) * (1.5 + np.cos(season))
    rain = 0.3 + 0.25 * np.sin(season)

    def actions(state):
        _, upper, middle, lower = state
        return [(a, b, c) for a in (0, 2) for b in (0, 3) for c in (0, 4) if a <= upper and b <= middle and c <= lower]

    def transitions(state, releases):
        period, upper, middle, lower = state
        a, b, c = releases
        income = price[period] * (a * (1 + upper / 40) + b * (1 + middle / 30) + c * (1 + lower / 20))
        for wet in range(2):
            for side in range(2):
                chance = (rain[period] if wet else 1 - rain[period]) * (0.3 if side else 0.7)
                levels = min(upper - a + 2 * wet, 40), min(middle - b + a + side, 30), min(lower - c + b + side, 20)
                yield chance, ((period + 1) % 120, levels[0], levels[1], levels[2]), income

    model = mk.Model(actions, transitions, start=(0, 20, 15, 10), discount=1, sense="max")
    return model, "average", optimum(model, "average", 1e-3)


MAPS = [roads, store, dams]
