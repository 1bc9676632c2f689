"""Models without structure."""

import numpy as np

from mdpkit.model.arguments import check_count
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.runtime.memory import require_room


def random(states: int = 10_000, actions: int = 5, successors: int = 20, seed: int = 0, discount: float = 0.99) -> MDP:
    """A stored model with uniformly drawn successors, random probabilities and normal rewards."""
    for name, count in (("states", states), ("actions", actions), ("successors", successors)):
        check_count(name, count)
    rng, pairs = np.random.default_rng(seed), states * actions
    require_room(pairs * (12 * successors + 48), "This model", "Make it smaller.")
    weight = rng.standard_exponential((pairs, successors))
    weight /= weight.sum(axis=1, keepdims=True)
    successor = rng.integers(states, size=weight.size, dtype=np.int32)
    rows = Rows.of(offsets(np.full(pairs, successors)), successor, weight.ravel())
    state, action = np.divmod(np.arange(pairs), actions)
    draft = Draft(
        Labels("state", states), Labels("action", actions), state, action, rows, rng.normal(size=pairs), "max"
    )
    return assemble(draft, discount=discount, start=0)
