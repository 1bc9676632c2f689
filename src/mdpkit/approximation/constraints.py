"""Builders of W, the choice of constraints that `lralp` keeps."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mdpkit.approximation.architecture import Architecture, PairRows, distinct_states
from mdpkit.approximation.cover import conic_cover_of
from mdpkit.approximation.stored import StoredArchitecture
from mdpkit.errors import ModelError, blaming
from mdpkit.features.basis import Matrix
from mdpkit.model.arguments import check_count
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import as_floats, is_sparse
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.simulation.state_sampling import discounted_visits


class Chosen(NamedTuple):
    """The states whose constraints are kept."""

    states: Labels
    shares: Floats
    """In proportion to each one's weight in the mean slack."""

    @classmethod
    def among(cls, context: "Context", sample: Any, name: str) -> "Chosen":
        states, positions = distinct_states(context.architecture.model, sample, name)
        return cls(states, np.bincount(positions) / len(positions))


class Context(NamedTuple):
    architecture: Architecture
    relevant: Labels
    c: Floats
    rng: np.random.Generator

    @property
    def candidates(self) -> Labels:
        """All states of a stored model, and the relevant ones of a `Model`."""
        model = self.architecture.model
        return model.state_labels if isinstance(model, MDP) else self.relevant

    def every_candidate(self) -> Chosen:
        if isinstance(self.architecture, StoredArchitecture):
            shares = np.bincount(self.architecture.positions(self.relevant), self.c, len(self.candidates))
            return Chosen(self.candidates, shares)
        return Chosen(self.relevant, self.c)


@dataclasses.dataclass(frozen=True)
class Constraints:
    choose: Callable[[Context], Chosen] = Context.every_candidate
    weights: Callable[[PairRows], Matrix] | None = None
    """W, with a row for each pair of those states. None keeps every pair's constraint as it is."""
    own: bool = True
    """Whether to solve exactly this program, and not to add states where it is unbounded."""
    needs_stored_model: bool = False


def all_pairs() -> Constraints:
    """Every constraint: the ALP. A `Model` is tabulated."""
    return Constraints(needs_stored_model=True)


def at_sample(sample: list[Any] | None) -> Constraints:
    """Those of a sample, or else of the relevant states, and any more that it takes to bound the program."""
    if sample is None:
        return Constraints(lambda context: Chosen(context.relevant, context.c), own=False)
    return Constraints(lambda context: Chosen.among(context, sample, "sample"), own=False)


def at_states(states: Iterable[Any]) -> Constraints:
    """The constraints of these states, one for each action."""
    chosen = states if isinstance(states, np.ndarray) or not isinstance(states, Iterable) else list(states)
    return Constraints(lambda context: Chosen.among(context, chosen, "at_states"))


def sampled(n: int, policy: Any = None) -> Constraints:
    """The constraints of n states drawn from the relevance, or from a policy's discounted visits that start there."""
    check_count("n", n)

    def draw(context: Context) -> Chosen:
        model = context.architecture.model
        drawn = context.relevant.listed(context.rng.choice(len(context.c), n, p=context.c / context.c.sum()))
        if policy is not None:
            drawn = discounted_visits(model, policy, drawn, context.rng)
        return Chosen.among(context, drawn, "sample")

    return Constraints(draw, own=False)


def sample_size(n_features: int, n_actions: int, discount: float, epsilon: float, delta: float, theta: float) -> int:
    """The constraints to sample so that, with probability 1 - delta, the error is at most ε·‖V*‖ more than the ALP's.

    This is de Farias and Van Roy's bound (2004). It assumes sampling from an optimal policy's visits, and weights kept
    in a bounded set, with theta = (1 + α)/(2·c'V*) times the worst error in that set. Far fewer usually do.
    """
    if not (min(n_features, n_actions, theta, epsilon) > 0 and 0 < delta < 1 and 0 <= discount < 1):
        raise ValueError("sample_size needs positive numbers, with delta and the discount below 1.")
    ratio = n_actions * theta / ((1 - discount) * epsilon)
    return math.ceil(16 * ratio * (n_features * math.log(48 * ratio) + math.log(2 / delta)))


def aggregated(groups: Any) -> Constraints:
    """For each group of states and each action, the mean of their constraints.

    `groups` is a function of the state, or a label for each state of a stored model.
    """

    def weights(rows: PairRows) -> Matrix:
        labels = groups
        if callable(groups):
            with blaming("In the groups"):
                labels = list(map(groups, rows.states.listed(np.arange(len(rows.states)))))
        if len(labels := label_array(labels)) != len(rows.states):
            raise ModelError(
                f"groups has {len(labels):,} labels. Give one for each of the {len(rows.states):,} states."
            )
        group = Labels.encode("group", labels)[1]
        _, column, sizes = np.unique(group[rows.state] * len(rows.actions) + rows.action, False, True, True)
        return sparse.csr_array((1 / sizes[column], column, np.arange(len(column) + 1)), (len(column), len(sizes)))

    return Constraints(weights=weights, needs_stored_model=not callable(groups))


def combined(weights: Any, states: Iterable[Any] | None = None) -> Constraints:
    """Non-negative combinations of constraints: W itself, of shape (n_pairs, m), or its row for each (state, action).

    A function is asked at `states`: by default all those of a stored model, and the relevant ones of a `Model`.
    """
    if callable(weights):

        def ask(rows: PairRows) -> Matrix:
            with blaming("In the constraints' weights"):
                W = list(map(weights, rows.states.listed(rows.state), rows.actions.listed(rows.action)))
            return _checked(as_floats(W, "The constraints' weights").reshape(len(W), -1))

        return Constraints(weights=ask) if states is None else dataclasses.replace(at_states(states), weights=ask)

    W = _checked(sparse.csr_array(weights, dtype=float) if is_sparse(weights) else as_floats(weights, "constraints"))

    def owners(context: Context) -> Ints:
        """The states of the pairs that W uses."""
        mdp = context.architecture.model
        assert isinstance(mdp, MDP)
        if W.shape[0] != mdp.n_pairs:
            raise ModelError(f"constraints has shape {W.shape}. Give a row for each of the {mdp.n_pairs:,} pairs.")
        return np.unique(mdp.first_pair.searchsorted(W.nonzero()[0], side="right") - 1)

    def used(context: Context) -> Chosen:
        states = Labels("state", label_array(context.candidates.take(owners(context))))
        return Chosen(states, np.ones(len(states)))

    return Constraints(used, lambda rows: W[rows.pairs], needs_stored_model=True)


def conic_cover(max_states: int = 1000) -> Constraints:
    """The constraints of a few states whose features span all others' with non-negative weights.

    The cover is verified on all states of a stored model, and on the relevant ones of a `Model`.
    """
    check_count("max_states", max_states)

    def find(context: Context) -> Chosen:
        features, acting, _ = context.architecture.features(context.candidates)
        cover = np.flatnonzero(acting)[conic_cover_of(features[acting > 0], max_states)]
        return Chosen.among(context, context.candidates.listed(cover), "The cover")

    return Constraints(find, own=False)


def _checked(W: Matrix) -> Matrix:
    if W.ndim != 2:
        raise ModelError(
            f"constraints has shape {W.shape}. Give a matrix with a row per pair, "
            "or a builder such as mk.constraints.at_states([...])."
        )
    entries = W.data if is_sparse(W) else W
    if not ((entries >= 0) & np.isfinite(entries)).all():
        raise ModelError("The constraints' weights include one that is negative or not finite. Give numbers from 0 up.")
    return W
