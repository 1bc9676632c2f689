"""Where a policy spends its time: discounted, and in the long run."""

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.graph import closed_classes_in
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Start
from mdpkit.policy.reading import PolicyLike, policy_rows, stored_with
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.simulation.balance import equilibrium, visits
from mdpkit.simulation.elimination import Matrix


def occupancy(model: Model | MDP, policy: PolicyLike, *, start: Start | None = None, pairs: bool = False) -> Floats:
    """The expected discounted number of visits to each state under a policy.

    Without terminal states the visits sum to 1/(1 - discount). A terminal state is visited once. They are as accurate
    as the shares of `stationary_distribution`, however near 1 the discount is.

    Args:
        model: A model with a discount below 1. A `Model` is tabulated first.
        policy: A policy that does not change with time, in any form that `evaluate` takes.
        start: A state, or the probability of each. By default, the model's own start.
        pairs: Whether to count the visits to each state-action pair instead.

    Raises:
        ModelError: If iteration cannot be shown accurate and the chain is too large to eliminate.

    Example:
        >>> swap = mk.from_pairs([0, 1], [0, 0], [[0, 1], [1, 0]], rewards=[0, 1], discount=0.5)
        >>> mk.occupancy(swap, "uniform", start=0).round(4).tolist()
        [1.3333, 0.6667]
    """
    mdp, choices, P = _chain(check_model(model), policy, start)
    if mdp.start is None:
        raise ModelError("The model has no start. Give one with start=.")
    is_terminal = np.diff(P.indptr) == 0
    counts = visits(mdp.discount * P, np.where(is_terminal, 1.0, 1 - mdp.discount), mdp.start)
    return counts @ choices if pairs else counts


def stationary_distribution(
    model: Model | MDP, policy: PolicyLike, *, start: Start | None = None, pairs: bool = False
) -> Floats:
    """The long-run share of time in each state under a policy, even if its chain is periodic. Terminal states absorb.

    Up to 1,000 states, every share is right to nearly all of its digits, however rarely parts of the chain reach each
    other. Beyond that, a check holds the sum of the errors to about 1e-8.

    Args:
        model: A model, whose discount plays no part. A `Model` is tabulated first.
        policy: A policy that does not change with time, in any form that `evaluate` takes.
        start: A state, or the probability of each. By default, the model's own start. It matters, and is needed, only
            if the chain has several closed classes (sets of states that it never leaves).
        pairs: Whether to give the share of each state-action pair instead.

    Raises:
        ModelError: If iteration cannot be shown accurate and the chain is too large to eliminate.

    Example:
        >>> weather = mk.from_pairs([0, 1], [0, 0], [[0.9, 0.1], [0.3, 0.7]], rewards=[1, 0], discount=0.9)
        >>> mk.stationary_distribution(weather, "uniform").round(4).tolist()
        [0.75, 0.25]
    """
    mdp, choices, P = _chain(model, policy, start)
    component = closed_classes_in(P)
    recurrent = component >= 0
    _, label = np.unique(component[recurrent], return_inverse=True)
    chance_of_class = _absorption(mdp, P, recurrent, label)
    shares = np.zeros(mdp.n_states)
    shares[recurrent] = equilibrium(P[recurrent][:, recurrent], label, np.ones(len(label))) * chance_of_class[label]
    return shares @ choices if pairs else shares


def _chain(model: Model | MDP, policy: PolicyLike, start: Start | None) -> tuple[MDP, Matrix, Matrix]:
    """The stored model, the policy as a matrix from states to pairs, and its transition matrix."""
    model = model if start is None else model.replace(start=start)
    mdp, policy = stored_with(check_model(model, undiscounted=True), policy)
    choices = policy_rows(mdp, policy).to_scipy(mdp.n_pairs)
    P = choices @ mdp.P
    P.eliminate_zeros()
    return mdp, choices, P


def _absorption(mdp: MDP, P: Matrix, recurrent: Array, label: Ints) -> Floats:
    """The probability of ending up in each closed class. `label` gives the class of each recurrent state."""
    if label.max() == 0:
        return np.ones(1)
    if mdp.start is None:
        one, other = (mdp.state_labels[np.flatnonzero(recurrent)[np.argmax(label == c)]] for c in (0, 1))
        raise ModelError(
            f"Under this policy, states {one!r} and {other!r} never reach each other, so the long run depends on the "
            "start. Give one with start=."
        )
    arrivals = mdp.start[recurrent]
    transient_start = mdp.start[~recurrent]
    if transient_start.any():
        within, exits = P[~recurrent][:, ~recurrent], P[~recurrent][:, recurrent]
        mass = transient_start.sum()
        arrivals = arrivals + mass * (visits(within, exits.sum(axis=1), transient_start / mass) @ exits)
    return np.bincount(label, arrivals / arrivals.sum())
