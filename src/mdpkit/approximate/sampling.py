"""Samples of states, to serve as the relevance of a `Model`."""

import numbers
from typing import Any

import numpy as np

from mdpkit.analysis.simulate import discounted_visits
from mdpkit.model.errors import ModelError
from mdpkit.model.functions.model import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.settings import check_count, check_model, checked_seed
from mdpkit.runtime.jit import Ints


def geometric_states(model: Model | MDP, ratio: float, n: int, seed: int | None = None) -> Ints:
    """n states with independent parts, and P(x) in proportion to ratio^x from 0 up: the usual choice for queues."""
    model = check_model(model)
    check_count("n", n)
    if not (isinstance(ratio, numbers.Real) and 0 < ratio < 1):
        raise ValueError(f"The ratio must lie between 0 and 1, such as 0.95; got {ratio!r}.")
    shape = np.shape(model.state_labels[0] if isinstance(model, MDP) else model.some_state())
    uniform, beyond = np.random.default_rng(checked_seed(seed)).random((n, *shape)), np.zeros(shape)
    if isinstance(model, MDP) or model.grid is not None:
        labels = model.state_labels if isinstance(model, MDP) else model.grid_labels()
        if not isinstance(np.ravel(last := labels[len(labels) - 1])[0], np.integer):
            raise ModelError(f"A geometric sample needs states made of ints, not like {last!r}. Use a policy's visits.")
        beyond = ratio ** (np.array(last) + 1.0)
    states: Ints = (np.log1p(-uniform * (1 - beyond)) // np.log(ratio)).astype(np.int64)
    return states


def visited_states(model: Model | MDP, policy: Any, n: int, seed: int | None = None) -> list[Any]:
    """n independent states from a policy's discounted visits, beginning at the model's start."""
    model, rng = check_model(model), np.random.default_rng(checked_seed(seed))
    check_count("n", n)
    if model.start is None:
        raise ModelError("The model has no start. Give one with start=.")
    if isinstance(model, MDP):
        starts = model.state_labels.listed(rng.choice(model.n_states, n, p=model.start))
    else:
        possible, weights = model.starts()
        starts = [possible[i] for i in rng.choice(len(possible), n, p=weights)]
    return discounted_visits(model, policy, starts, rng)
