"""Models without structure."""

import numpy as np

from mdpkit.model.arguments import check_count
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.runtime.memory import require_room


def random(states: int = 10_000, actions: int = 5, successors: int = 20, seed: int = 0, discount: float = 0.99) -> MDP:
    """A stored model with uniformly drawn successors, random probabilities and normal rewards.

    Args:
        states: The number of states.
        actions: The number of actions in each.
        successors: The number of next states drawn for each pair.
        seed: Settles the model.
        discount: For each step.

    Example:
        >>> mk.gallery.random(states=10, actions=2, successors=3).n_pairs
        20
    """
    for name, count in (("states", states), ("actions", actions), ("successors", successors)):
        check_count(name, count)
    rng = np.random.default_rng(seed)
    pairs = states * actions
    require_room(pairs * (12 * successors + 48), "This model", "Make it smaller.")
    weight = rng.standard_exponential((pairs, successors))
    weight /= weight.sum(axis=1, keepdims=True)
    successor = rng.integers(states, size=weight.size, dtype=np.int32)
    rows = Rows.of(offsets(np.full(pairs, successors)), successor, weight.ravel())
    state, action = np.divmod(np.arange(pairs), actions)
    reward = rng.normal(size=pairs)
    draft = Draft(Labels("state", states), Labels("action", actions), state, action, rows, reward, "max")
    return assemble(draft, discount=discount, start=0)
