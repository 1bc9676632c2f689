"""The nine benchmark models as plain arrays, and a check of any answer that does not use mdpkit."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats
from scipy.sparse import csgraph

import mdpkit as mk


class Arrays(NamedTuple):
    """A row per feasible pair, in order of state; rewards are maximised."""

    state: np.ndarray
    action: np.ndarray
    P: sparse.csr_matrix
    reward: np.ndarray
    discount: float


def stored(model: Arrays, **options: object) -> mk.MDP:
    return mk.from_pairs(model.state, model.action, model.P, rewards=model.reward, discount=model.discount, **options)


def residual_bound(model: Arrays, value: np.ndarray) -> float:
    """max |value - V*| is at most max |T value - value| / (1 - discount)."""
    q = model.reward + model.discount * (model.P @ value)
    heads = np.searchsorted(model.state, np.arange(len(value)))
    return float(np.abs(np.maximum.reduceat(q, heads) - value).max() / (1 - model.discount))


def renumbered(model: Arrays, seed: int = 0) -> Arrays:
    """The same model with its states shuffled."""
    new = np.random.default_rng(seed).permutation(model.P.shape[1]).astype(np.int32)
    order = np.argsort(new[model.state], kind="stable")
    P = model.P[order]
    P = sparse.csr_matrix((P.data, new[P.indices], P.indptr), shape=P.shape).sorted_indices()
    return Arrays(new[model.state[order]].astype(int), model.action[order], P, model.reward[order], model.discount)


def _csr(successor: np.ndarray, probability: np.ndarray, n_states: int) -> sparse.csr_matrix:
    width = successor.shape[-1]
    entries = np.broadcast_to(probability, successor.shape).astype(float, order="C").ravel()
    first = np.arange(0, successor.size + 1, width)
    return sparse.csr_matrix((entries, successor.astype(np.int32).ravel(), first), shape=(len(first) - 1, n_states))


def _rectangular(successor: np.ndarray, probability: np.ndarray, reward: np.ndarray, discount: float) -> Arrays:
    """From arrays that broadcast to (state, action, outcome), and rewards to (state, action)."""
    n_states, n_actions, _ = successor.shape
    P = _csr(successor, probability, n_states)
    P.sum_duplicates()
    P.eliminate_zeros()
    state, action = np.divmod(np.arange(n_states * n_actions), n_actions)
    return Arrays(state, action, P, np.broadcast_to(reward, (n_states, n_actions)).astype(float).ravel(), discount)


def random(states: int = 100_000, actions: int = 5, successors: int = 20, discount: float = 0.99) -> Arrays:
    """Successors drawn uniformly: mixes at once, and every look-up misses the nearest cache."""
    rng, shape = np.random.default_rng(0), (states, actions, successors)
    weight = rng.exponential(size=shape)
    weight /= weight.sum(axis=2, keepdims=True)
    return _rectangular(rng.integers(states, size=shape, dtype=np.int32), weight, rng.normal(size=shape[:2]), discount)


def dense(states: int = 700, actions: int = 30, discount: float = 0.99) -> Arrays:
    """Every state can follow every other."""
    rng, shape = np.random.default_rng(0), (states, actions, states)
    weight = rng.exponential(size=shape) ** 3
    weight /= weight.sum(axis=2, keepdims=True)
    return _rectangular(np.broadcast_to(np.arange(states), shape), weight, rng.normal(size=shape[:2]), discount)


def queue(size: int = 50_000, discount: float = 0.999) -> Arrays:
    """One queue with four service rates."""
    jobs, rate, arrival = np.arange(size), np.array([0.2, 0.4, 0.6, 0.8]), 0.2
    moved = np.clip(jobs[:, None] + [-1, 0, 1], 0, size - 1)
    probability = np.column_stack([rate, np.maximum(1 - rate - arrival, 0), np.full(4, arrival)])
    return _rectangular(moved[:, None].repeat(4, axis=1), probability, -(jobs[:, None] + 60 * rate**3) / 1000, discount)


def maze(side: int = 300, discount: float = 0.999) -> Arrays:
    """A grid, one fifth walls; a step slips to either side with probability 0.1."""
    wall = np.random.default_rng(0).random(side * side) < 0.2
    goal = side // 3 * side + 2 * side // 3
    wall[goal] = False
    cell = np.arange(side * side)
    row = np.clip(cell[:, None] // side + [-1, 0, 1, 0], 0, side - 1)
    neighbour = row * side + np.clip(cell[:, None] % side + [0, 1, 0, -1], 0, side - 1)
    landing = np.where(wall[neighbour], cell[:, None], neighbour)
    landing[goal] = goal
    heading = (np.arange(4)[:, None] + [0, -1, 1]) % 4
    return _rectangular(
        landing[:, heading], np.array([0.8, 0.1, 0.1]), np.where(cell == goal, 0, -1)[:, None], discount
    )


ARRIVAL, SERVICE = 0.08, (0.12, 0.12, 0.28, 0.28)
SERVED = list(itertools.product((0, 3), (1, 2)))


def network(buffer: int = 17, discount: float = 0.995) -> Arrays:
    """De Farias and Van Roy's four queues: jobs go 0 to 1 or 2 to 3, and each of two servers picks one queue."""
    jobs = np.indices((buffer + 1,) * 4, dtype=np.int16).reshape(4, -1)
    stride = (buffer + 1) ** np.arange(3, -1, -1, dtype=np.int32)
    here = np.arange(jobs.shape[1], dtype=np.int32)
    joins = (jobs < buffer) * stride[:, None]
    leaves = [(jobs[q] > 0) * ((joins[q + 1] if q % 2 == 0 else 0) - stride[q]) for q in range(4)]
    successor = np.empty((len(here), 4, 5), np.int32)
    probability = np.empty((4, 5))
    for action, (a, b) in enumerate(SERVED):
        for outcome, step in enumerate((joins[0], joins[2], leaves[a], leaves[b], 0)):
            successor[:, action, outcome] = here + step
        events = [ARRIVAL, ARRIVAL, SERVICE[a], SERVICE[b]]
        probability[action] = [*events, 1 - sum(events)]
    return _rectangular(successor, probability, -jobs.sum(axis=0)[:, None], discount)


def savings(wealths: int = 400, incomes: int = 9, discount: float = 0.98) -> Arrays:
    """A household with persistent income chooses its next wealth."""
    wealth, log_income = np.linspace(0.01, 12, wealths), np.linspace(-0.6, 0.6, incomes)
    chain = stats.norm.pdf(log_income - 0.9 * log_income[:, None], scale=0.15) + 1e-6
    chain /= chain.sum(axis=1, keepdims=True)
    consumption = (1.01 * wealth[:, None] + np.exp(log_income)).reshape(-1, 1) - wealth
    state, action = np.nonzero(consumption > 0.05)
    P = _csr(action[:, None] * incomes + np.arange(incomes), chain[state % incomes], wealths * incomes)
    return Arrays(state, action, P, -1 / consumption[state, action], discount)


def perishable(life: int = 4, most_ordered: int = 10, discount: float = 0.99, oldest_first: bool = True) -> Arrays:
    """De Moor et al. (2022): stock by age, newest first, with a lead time of one day and gamma demand."""
    demand = np.diff(stats.gamma.cdf(np.arange(-0.5, 101).clip(0), 4))
    demand[-1] += 1 - demand.sum()
    stock = np.indices((most_ordered + 1,) * life, dtype=np.int16).reshape(life, -1)
    stride = (most_ordered + 1) ** np.arange(life - 1, -1, -1, dtype=np.int32)
    issued_by = stock[::-1].cumsum(axis=0, dtype=np.int16)[::-1] if oldest_first else stock.cumsum(0, dtype=np.int16)
    cost, aged = np.zeros(stock.shape[1]), np.empty((stock.shape[1], len(demand)), np.int32)
    for units, chance in enumerate(demand):
        left = np.clip(issued_by - units, 0, stock)
        cost += chance * (5 * np.maximum(units - stock.sum(axis=0), 0) + 7 * left[-1] + left[:-1].sum(axis=0))
        aged[:, units] = stride[1:] @ left[:-1]
    order = np.arange(most_ordered + 1, dtype=np.int32)
    return _rectangular(aged[:, None] + order[:, None] * stride[0], demand, -(cost[:, None] + 3 * order), discount)


def forest(ages: int = 500_000, discount: float = 0.99) -> Arrays:
    """Let a stand grow, at a 1% risk of fire, or cut it."""
    successor = np.zeros((ages, 2, 2), np.int32)
    successor[:, 0, 1] = np.minimum(np.arange(ages) + 1, ages - 1)
    reward = np.zeros((ages, 2))
    reward[1:, 1], reward[-1] = 1, (4, 2)
    return _rectangular(successor, np.array([[0.01, 0.99], [0.5, 0.5]]), reward, discount)


def pendulum(side: int = 151, torques: int = 9, discount: float = 0.999) -> Arrays:
    """Swing a pendulum upright with a weak motor. Angle and speed lie on a grid, with bilinear interpolation."""
    gravity, seconds, top_speed = 15.0, 0.05, 8.0
    angles, speeds = np.linspace(-np.pi, np.pi, side, endpoint=False), np.linspace(-top_speed, top_speed, side)
    angle, speed, torque = np.meshgrid(angles, speeds, np.linspace(-2, 2, torques), indexing="ij")
    new_speed = np.clip(speed + seconds * (gravity * np.sin(angle) + 3 * torque), -top_speed, top_speed)
    row, down = np.divmod((angle + seconds * new_speed + np.pi) * side / (2 * np.pi), 1)
    column, across = np.divmod((new_speed + top_speed) * (side - 1) / (2 * top_speed), 1)
    corners = list(itertools.product((0, 1), repeat=2))
    successor = np.stack([(row + i) % side * side + np.minimum(column + j, side - 1) for i, j in corners], axis=-1)
    weight = np.stack([(down if i else 1 - down) * (across if j else 1 - across) for i, j in corners], axis=-1)
    cost = angle**2 + 0.1 * speed**2 + 0.001 * torque**2
    shape = side * side, torques, len(corners)
    return _rectangular(successor.reshape(shape), weight.reshape(shape), -cost.reshape(shape[:2]), discount)


def frozen_lake() -> mk.MDP:
    """Gymnasium's FrozenLake 8x8, at discount 0.99."""
    import gymnasium

    table = gymnasium.make("FrozenLake8x8-v1").unwrapped.P
    rows = [(s, a, to, p, float(r), ends) for s in table for a in table[s] for p, to, r, ends in table[s][a]]
    columns = dict(zip(["s", "a", "to", "p", "r"], zip(*rows, strict=True), strict=False))
    return mk.from_table(columns, discount=0.99, start=0, terminal={row[2] for row in rows if row[5]})


SUITE = {
    build.__name__: build for build in (random, dense, queue, maze, network, savings, perishable, forest, pendulum)
}


def episodic(model: Arrays, goal: int) -> Arrays:
    """Undiscounted, with the goal, and every state that cannot reach it, turned into a loop that pays nothing."""
    n = model.P.shape[1]
    heads = np.searchsorted(model.state, np.arange(n + 1))
    graph = sparse.csr_matrix((model.P.data, model.P.indices, model.P.indptr[heads]), shape=(n, n))
    ends = np.ones(n, bool)
    ends[csgraph.breadth_first_order(graph.T.tocsr(), goal, return_predecessors=False)[1:]] = False
    idle = ends[model.state]
    loops = sparse.csr_matrix((idle * 1.0, (np.arange(len(idle)), model.state)), shape=model.P.shape)
    P = sparse.csr_matrix(sparse.diags(~idle * 1.0) @ model.P + loops)
    P.eliminate_zeros()
    return Arrays(model.state, model.action, P.sorted_indices(), model.reward * ~idle, 1.0)
