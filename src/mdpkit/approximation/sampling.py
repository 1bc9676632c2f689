"""Samples of states, to serve as the relevance."""

import numbers
from collections import Counter
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.arguments import check_count, check_model, check_required, checked_seed
from mdpkit.model.functions import Model
from mdpkit.model.lattice import Form
from mdpkit.model.mdp import MDP
from mdpkit.simulation.state_sampling import discounted_visits, drawn_starts, spaced_visits


def geometric_states(model: Model | MDP, ratio: float, n: int, seed: int | None = None) -> Any:
    """n states with P(x) in proportion to ratio to the sum of x's parts, from 0 up: the usual choice for queues.

    For a stored model, as with `visited_states`, the result is {state: share of the sample}.
    """
    model, rng = _checked(model, n, seed)
    if not (isinstance(ratio, numbers.Real) and 0 < ratio < 1):
        raise ValueError(f"The ratio must lie between 0 and 1, such as 0.95; got {ratio!r}.")
    example = model.state_labels[0] if isinstance(model, MDP) else model.some_state()
    if Form.of(example) is None:
        raise ModelError(f"A geometric sample needs states made of ints, not like {example!r}. Use a policy's visits.")
    if isinstance(model, MDP):
        sums = np.array(model.states.tolist()).reshape(model.n_states, -1).sum(axis=1)
        weights = float(ratio) ** (sums - sums.min())
        return _shares(model.state_labels.listed(rng.choice(model.n_states, n, p=weights / weights.sum())))
    uniform = rng.random((n, *np.shape(example)))
    if model.grid is None:
        return (np.log1p(-uniform) // np.log(ratio)).astype(np.int64)
    low, step, count = np.array([(min(axis), abs(axis.step), len(axis)) for axis in model.axes()]).T
    steps = np.log1p(-uniform * (1 - ratio ** (step * count))) // (step * np.log(ratio))
    return low + step * np.minimum(steps.astype(np.int64), count - 1)


def visited_states(
    model: Model | MDP,
    policy: Any,
    n: int,
    seed: int | None = None,
    *,
    spacing: int | None = None,
    threads: int | None = None,
) -> Any:
    """n independent states from a policy's discounted visits, beginning at the model's start.

    With `spacing`, they are not discounted: √n runs, and at least 50, give states that many steps apart on average.
    """
    model, rng = _checked(model, n, seed)
    for name, count in (("spacing", spacing), ("threads", threads)):
        check_count(name, count)
    if spacing is None:
        return as_relevance(model, discounted_visits(model, policy, drawn_starts(model, n, rng), rng, threads))
    return as_relevance(model, spaced_visits(model, policy, n, spacing, rng, threads))


def as_relevance(model: Model | MDP, sample: list[Any]) -> Any:
    return _shares(sample) if isinstance(model, MDP) else sample


def _checked(model: Model | MDP, n: int, seed: int | None) -> tuple[Model | MDP, np.random.Generator]:
    check_required("n", n)
    return check_model(model), np.random.default_rng(checked_seed(seed))


def _shares(states: list[Any]) -> dict[Any, float]:
    return {state: count / len(states) for state, count in Counter(states).items()}
