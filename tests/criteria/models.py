"""Random models above the size that is solved by elimination, of the kinds on which iterations go astray."""

import numpy as np
from scipy import sparse

import mdpkit as mk

FAMILIES = ["sparse", "local", "sticky", "blocks", "deterministic"]


def rough_model(seed, discount=1.0, ends=False):
    """Few successors a pair, so that most policies have several closed classes; many ties; some tiny probabilities."""
    rng = np.random.default_rng(seed)
    family, n, width = FAMILIES[seed % len(FAMILIES)], int(rng.integers(100, 501)), int(rng.integers(1, 4))
    state = np.repeat(np.arange(n), width)
    most = 1 if family == "deterministic" else int(rng.integers(2, 4))
    pair = np.repeat(np.arange(len(state)), rng.integers(1, most + 1, len(state)))
    successor, weight = rng.integers(n, size=len(pair)), rng.integers(1, 6, len(pair)).astype(float)
    if family == "local":
        successor = (state[pair] + rng.integers(-3, 4, len(pair))) % n
    elif family == "sticky":
        stays = rng.random(len(pair)) < 0.3
        successor[stays], weight[stays] = state[pair][stays], 10.0 ** rng.integers(5, size=stays.sum())
    elif family == "blocks":
        inside = rng.random(len(pair)) < 0.97
        successor[inside] = np.minimum(state[pair] // 25 * 25 + successor % 25, n - 1)[inside]
        weight[~inside] *= 10.0 ** -rng.integers(4)
    P = sparse.coo_array((weight, (pair, successor)), (len(state), n)).tocsr()
    rewards = rng.integers(-3, 4, len(state)) if rng.random() < 0.6 else rng.normal(size=len(state))
    terminal = None
    if ends:
        terminal = {int(s): float(rng.integers(-9, 10)) for s in rng.choice(n, rng.integers(1, 12))}
        rewards = -np.abs(rewards) * (rng.random() < 0.85)
    action = np.tile(np.arange(width), n)
    return mk.from_pairs(state, action, P, rewards=rewards, discount=discount, terminal=terminal, normalize=True)
