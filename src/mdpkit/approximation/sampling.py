"""Samples of states, to serve as the relevance."""

import numbers
from collections import Counter
from typing import Any

import numpy as np

from mdpkit.approximation.architecture import example_state
from mdpkit.approximation.lralp import Relevance
from mdpkit.errors import ModelError
from mdpkit.model.arguments import check_count, check_model, check_required, checked_seed
from mdpkit.model.axes import axis_length
from mdpkit.model.functions import Model
from mdpkit.model.lattice import Form
from mdpkit.model.mdp import MDP
from mdpkit.policy.reading import PolicyLike
from mdpkit.simulation.state_sampling import discounted_visits, drawn_starts, spaced_visits


def geometric_states(model: Model | MDP, ratio: float, n: int, seed: int | None = None) -> Relevance:
    """A sample of states in which P(x) is in proportion to ratio^(the sum of x's parts): the usual choice for queues.

    A `Model` gives an array with a row for each draw, and a stored model {state: share of the sample}.

    Args:
        model: One whose states are ints or tuples of ints. Without a grid, each part is drawn from 0 up.
        ratio: Between 0 and 1. The nearer to 1, the wider the sample.
        n: How many states to draw.
        seed: Settles the sample.

    Example:
        >>> mk.geometric_states(mk.gallery.network(buffer=None), ratio=0.9, n=100, seed=0).shape
        (100, 4)
    """
    model = check_model(model)
    check_required("n", n)
    rng = np.random.default_rng(checked_seed(seed))
    if not (isinstance(ratio, numbers.Real) and 0 < ratio < 1):
        raise ValueError(f"The ratio must lie between 0 and 1, such as 0.95; got {ratio!r}.")
    example = example_state(model)
    if Form.of(example) is None:
        raise ModelError(f"A geometric sample needs states made of ints, not like {example!r}. Use a policy's visits.")
    if isinstance(model, MDP):
        sums = np.array(model.states.tolist()).reshape(model.n_states, -1).sum(axis=1)
        weights = float(ratio) ** (sums - sums.min())
        return as_relevance(model, model.state_labels.listed(rng.choice(model.n_states, n, p=weights / weights.sum())))
    uniform = rng.random((n, *np.shape(example)))
    if model.grid is None:
        return (np.log1p(-uniform) // np.log(ratio)).astype(np.int64)
    axes = [axis for axis in model.axes() if isinstance(axis, range)]  # all, since the states are made of ints
    low, step, count = np.array([(axis.start, axis.step, min(axis_length(axis), 2**62)) for axis in axes]).T
    steps = np.log1p(-uniform * (1 - ratio ** (1.0 * step * count))) // (step * np.log(ratio))
    return np.asarray(low + step * np.minimum(steps.astype(np.int64), count - 1))


def visited_states(
    model: Model | MDP,
    policy: PolicyLike,
    n: int,
    seed: int | None = None,
    *,
    spacing: int | None = None,
    threads: int | None = None,
) -> Relevance:
    """A sample of the states that a policy visits from the model's start.

    A `Model` gives a list, and a stored model {state: share of the sample}.

    Args:
        model: A stored model or a `Model`, with a start.
        policy: Any policy that `simulate` takes.
        n: How many states to draw.
        seed: Settles the sample.
        spacing: By default the states are independent draws from the discounted visits. With a spacing they are not
            discounted: √n runs, and at least 50, give states that many steps apart on average.
        threads: How many to use; by default, all cores.

    Example:
        >>> machine = mk.load("examples/machine.csv", discount=0.9).replace(start="Worn")
        >>> round(sum(mk.visited_states(machine, "uniform", n=100, seed=0).values()), 6)
        1.0
    """
    model = check_model(model)
    check_required("n", n)
    rng = np.random.default_rng(checked_seed(seed))
    check_count("spacing", spacing)
    check_count("threads", threads)
    if spacing is None:
        return as_relevance(model, discounted_visits(model, policy, drawn_starts(model, n, rng), rng, threads))
    return as_relevance(model, spaced_visits(model, policy, n, spacing, rng, threads))


def as_relevance(model: Model | MDP, sample: list[Any]) -> Relevance:
    """The sample itself for a `Model`, and {state: share of the sample} for a stored model."""
    return {state: n / len(sample) for state, n in Counter(sample).items()} if isinstance(model, MDP) else sample
