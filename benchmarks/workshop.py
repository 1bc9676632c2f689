"""Models that had no part in the design of `approximate`, and are small enough to check its answers exactly."""

import numpy as np

import mdpkit as mk


def sourcing() -> mk.Model:
    """A cheap supplier takes three periods, and is often out of order. A dear one delivers at once."""
    demand = np.array([0.1, 0.2, 0.3, 0.2, 0.1, 0.1])

    def actions(state):
        stock, first, second, working = state
        for cheap in range(9 if working else 1):
            for dear in range(5):
                if stock + first + second + cheap + dear <= 45:
                    yield cheap, dear

    def transitions(state, orders):
        stock, first, second, working = state
        cheap, dear = orders
        works_next = 0.9 if working else 0.25
        for wanted in range(6):
            left = max(stock + dear - wanted, 0)
            cost = cheap + 4.0 * dear + 0.3 * left + 12.0 * max(wanted - stock - dear, 0)
            yield demand[wanted] * works_next, (left + first, second, cheap, 1), cost
            yield demand[wanted] * (1 - works_next), (left + first, second, cheap, 0), cost

    return mk.Model(actions, transitions, start=(0, 0, 0, 1), discount=0.99, sense="min")


def polling() -> mk.Model:
    """One server tends three queues, and moving between them takes time."""
    arrival, holding = np.array([0.08, 0.1, 0.14]), np.array([3.0, 2.0, 1.0])

    def transitions(state, target):
        at, x, y, z = state
        cost = holding[0] * x + holding[1] * y + holding[2] * z
        yield arrival[0], (at, min(x + 1, 34), y, z), cost + 500 * (x == 34)
        yield arrival[1], (at, x, min(y + 1, 34), z), cost + 500 * (y == 34)
        yield arrival[2], (at, x, y, min(z + 1, 34)), cost + 500 * (z == 34)
        if target == at:
            yield 0.5, (at, max(x - (at == 0), 0), max(y - (at == 1), 0), max(z - (at == 2), 0)), cost
            yield 0.18, state, cost
        else:
            yield 0.3, (target, x, y, z), cost
            yield 0.38, state, cost

    return mk.Model(
        lambda _: range(3), transitions, grid=(3, 35, 35, 35), start=(0, 0, 0, 0), discount=0.998, sense="min"
    )


def spares() -> mk.Model:
    """Four machines wear out, and share a stock of spare parts that takes a while to refill."""
    wear = np.array([0.05, 0.08, 0.11, 0.14])

    def actions(state):
        for machine in range(5 if state[4] else 1):
            for ordered in range(1 if state[5] else 6 - state[4]):
                yield machine, ordered

    def transitions(state, action):
        machine, ordered = action
        level = np.array(state[:4])
        stock, coming = state[4] - (machine > 0), state[5] + ordered
        cost = 0.3 * stock + 15.0 * (ordered > 0)
        if machine:
            cost += 25.0 if level[machine - 1] == 6 else 6.0
            level[machine - 1] = 0
        for i in range(4):
            cost += 10.0 * (level[i] == 6)
        a, b, c, d = level[0], level[1], level[2], level[3]
        for i in range(4):
            worn = (min(a + (i == 0), 6), min(b + (i == 1), 6), min(c + (i == 2), 6), min(d + (i == 3), 6))
            yield wear[i], (worn[0], worn[1], worn[2], worn[3], stock, coming), cost
        yield 0.12, (a, b, c, d, stock + coming, 0), cost
        yield 0.5, (a, b, c, d, stock, coming), cost

    return mk.Model(actions, transitions, start=(0,) * 6, discount=0.99, sense="min")


def reservoirs() -> mk.Model:
    """Two dams in series sell their releases at a price that wanders."""

    def actions(state):
        for upper in range(min(state[0], 4) + 1):
            for lower in range(min(state[1], 5) + 1):
                yield upper, lower

    def transitions(state, release):
        high, low, price = state
        income = (1.0 + price) ** 1.5 * (release[0] + 2 * np.sqrt(release[1]))
        for rain in range(4):
            for move in range(-1, 2):
                levels = min(high - release[0] + rain, 60), min(low - release[1] + release[0], 40)
                yield 1 / 12, (levels[0], levels[1], min(max(price + move, 0), 9)), income

    return mk.Model(actions, transitions, start=(10, 10, 4), discount=0.995)


def ward() -> mk.Model:
    """Four kinds of patient ask for 30 beds. Those who pay least stay longest."""
    arrival, discharge = np.array([0.12, 0.1, 0.08, 0.06]), np.array([0.002, 0.004, 0.008, 0.016])
    fee = np.array([5.0, 6.0, 8.0, 12.0])

    def transitions(beds, admitted):
        idle = 1.0
        for kind in range(4):
            a, b, c, d = (int(kind == 0), int(kind == 1), int(kind == 2), int(kind == 3))
            if admitted >> kind & 1 and sum(beds) < 30:
                idle -= arrival[kind]
                yield arrival[kind], (beds[0] + a, beds[1] + b, beds[2] + c, beds[3] + d), fee[kind]
            if beds[kind]:
                idle -= beds[kind] * discharge[kind]
                yield beds[kind] * discharge[kind], (beds[0] - a, beds[1] - b, beds[2] - c, beds[3] - d), 0.0
        yield idle, beds, 0.0

    return mk.Model(lambda _: range(16), transitions, start=(0, 0, 0, 0), discount=0.99)


MODELS = {sourcing: "average", polling: "discounted", spares: "average", reservoirs: "discounted", ward: "average"}
