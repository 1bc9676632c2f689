"""Builders of W, the choice of constraints that `lralp` keeps."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from mdpkit.approximation.architecture import Architecture, PairRows, distinct_states
from mdpkit.approximation.cover import conic_cover_of
from mdpkit.approximation.stored import StoredArchitecture
from mdpkit.errors import ModelError, blaming
from mdpkit.features.basis import Matrix
from mdpkit.features.builders import Groups, group_codes, indicator_matrix
from mdpkit.model.arguments import check_count
from mdpkit.model.display import Public
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import as_floats, is_sparse
from mdpkit.policy.reading import PolicyLike
from mdpkit.runtime.jit import Floats
from mdpkit.simulation.state_sampling import discounted_visits


class Chosen(NamedTuple):
    """The states whose constraints are kept."""

    states: Labels
    shares: Floats
    """In proportion to each one's weight in the mean slack."""

    @classmethod
    def among(cls, model: Model | MDP, sample: Any, name: str) -> "Chosen":
        states, positions = distinct_states(model, sample, name)
        return cls(states, np.bincount(positions) / len(positions))


class Context(NamedTuple):
    """What a builder may look at, to choose its states."""

    architecture: Architecture
    relevant: Labels
    c: Floats
    """The relevance of each of those states."""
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
class Constraints(Public):
    """What the builders in `mk.constraints` return: a choice of constraints, for `lralp` to apply to a model."""

    choose: Callable[[Context], Chosen] = Context.every_candidate
    weights: Callable[[PairRows], Matrix] | None = None
    """W, with a row for each pair of those states. None keeps every pair's constraint as it is."""
    as_given: bool = True
    """Whether to solve exactly this program, and not to add states where it is unbounded."""
    needs_stored_model: bool = False


def all_pairs() -> Constraints:
    """Every constraint: the ALP. A `Model` is tabulated.

    Example:
        >>> queue = mk.gallery.queue(size=10)  # 4 actions
        >>> kept = mk.constraints.all_pairs()
        >>> len(mk.lralp(queue, mk.features.polynomial(0), constraints=kept).duals)
        40
    """
    return Constraints(needs_stored_model=True)


def at_sample(sample: list[Any] | None) -> Constraints:
    """Those of a sample, or else of the relevant states, and any more that it takes to bound the program."""
    if sample is None:
        return Constraints(lambda context: Chosen(context.relevant, context.c), as_given=False)
    return Constraints(lambda context: Chosen.among(context.architecture.model, sample, "sample"), as_given=False)


def at_states(states: Iterable[Any]) -> Constraints:
    """The constraints of these states, one for each action.

    Args:
        states: A list or an array of states. If they leave the program unbounded, `lralp` raises `UnboundedError`.

    Example:
        >>> queue = mk.gallery.queue(size=10)  # 4 actions
        >>> kept = mk.constraints.at_states([0, 9])
        >>> len(mk.lralp(queue, mk.features.polynomial(0), constraints=kept).duals)
        8
    """
    chosen = states if isinstance(states, np.ndarray) or not isinstance(states, Iterable) else list(states)
    return Constraints(lambda context: Chosen.among(context.architecture.model, chosen, "at_states"))


def sampled(n: int, policy: PolicyLike | None = None) -> Constraints:
    """The constraints of states drawn at random, and any more that it takes to bound the program.

    Args:
        n: How many states to draw.
        policy: If given, the states come from its discounted visits that start from the relevance. By default they come
            from the relevance itself.

    Example:
        >>> queue = mk.gallery.queue(size=10)  # 4 actions
        >>> kept = mk.constraints.sampled(1)
        >>> len(mk.lralp(queue, mk.features.polynomial(0), constraints=kept).duals)
        4
    """
    check_count("n", n)

    def draw(context: Context) -> Chosen:
        model = context.architecture.model
        drawn = context.relevant.listed(context.rng.choice(len(context.c), n, p=context.c / context.c.sum()))
        if policy is not None:
            drawn = discounted_visits(model, policy, drawn, context.rng)
        return Chosen.among(model, drawn, "sample")

    return Constraints(draw, as_given=False)


def sample_size(n_features: int, n_actions: int, discount: float, epsilon: float, delta: float, theta: float) -> int:
    """The constraints to sample so that, with probability 1 - delta, the error is at most ε·‖V*‖ more than the ALP's.

    This is de Farias and Van Roy's bound (2004). It assumes sampling from an optimal policy's visits, and weights kept
    in a bounded set, with theta = (1 + α)/(2·c'V*) times the worst error in that set. Far fewer usually do.

    Args:
        n_features: The number of features.
        n_actions: The most actions in a state.
        discount: α, below 1.
        epsilon: ε, the relative error allowed.
        delta: The chance of failure allowed.
        theta: As above.

    Example:
        >>> mk.constraints.sample_size(4, 2, discount=0.9, epsilon=0.1, delta=0.05, theta=1) > 100_000
        True
    """
    if not (min(n_features, n_actions, theta, epsilon) > 0 and 0 < delta < 1 and 0 <= discount < 1):
        raise ValueError("sample_size needs positive numbers, with delta and the discount below 1.")
    ratio = n_actions * theta / ((1 - discount) * epsilon)
    return math.ceil(16 * ratio * (n_features * math.log(48 * ratio) + math.log(2 / delta)))


def aggregated(groups: Groups) -> Constraints:
    """For each group of states and each action, the mean of their constraints.

    Args:
        groups: The group of each state: an array in the model's order, a pandas Series, a dict, or a function of the
            state. With any but a function, a `Model` is tabulated.

    Example:
        >>> queue = mk.gallery.queue(size=10)  # 4 actions
        >>> kept = mk.constraints.aggregated(lambda jobs: jobs // 5)
        >>> len(mk.lralp(queue, mk.features.polynomial(0), constraints=kept).duals)
        8
    """

    def weights(rows: PairRows) -> Matrix:
        group = group_codes(groups, rows.states)[rows.state]
        _, column, sizes = np.unique(group * len(rows.actions) + rows.action, return_inverse=True, return_counts=True)
        return indicator_matrix(column) @ sparse.diags_array(1 / sizes)

    return Constraints(weights=weights, needs_stored_model=not callable(groups))


def combined(
    weights: "ArrayLike | sparse.sparray | Callable[[Any, Any], ArrayLike]", states: Iterable[Any] | None = None
) -> Constraints:
    """Non-negative combinations of the constraints.

    Args:
        weights: W itself, of shape (n_pairs, m), or a function from (state, action) to that pair's row of W.
        states: Where a function is asked: by default in all states of a stored model, or a `Model`'s relevant ones.

    Example:
        >>> queue = mk.gallery.queue(size=10)  # 4 actions
        >>> kept = mk.constraints.combined(lambda jobs, action: [1, jobs])
        >>> len(mk.lralp(queue, mk.features.polynomial(0), constraints=kept).duals)
        2
    """
    if callable(weights):

        def ask(rows: PairRows) -> Matrix:
            with blaming("In the constraints' weights"):
                W = list(map(weights, rows.states.listed(rows.state), rows.actions.listed(rows.action)))
            return _checked(as_floats(W, "The constraints' weights").reshape(len(W), -1))

        return Constraints(weights=ask) if states is None else dataclasses.replace(at_states(states), weights=ask)

    W = _checked(weights)

    def used(context: Context) -> Chosen:
        """The states of the pairs that W uses."""
        mdp = context.architecture.model
        assert isinstance(mdp, MDP)
        if W.shape[0] != mdp.n_pairs:
            raise ModelError(f"constraints has shape {W.shape}. Give a row for each of the {mdp.n_pairs:,} pairs.")
        owners = np.unique(mdp.first_pair.searchsorted(W.nonzero()[0], side="right") - 1)
        states = Labels("state", label_array(context.candidates.take(owners)))
        return Chosen(states, np.ones(len(states)))

    return Constraints(used, lambda rows: W[rows.pairs], needs_stored_model=True)


def conic_cover(max_states: int = 1000) -> Constraints:
    """The constraints of a few states whose features span all others' with non-negative weights.

    The cover is verified on all states of a stored model, and on the relevant ones of a `Model`.

    Args:
        max_states: The largest cover to accept. Polynomials have no small one.

    Example:
        >>> queue = mk.gallery.queue(size=10)  # 4 actions
        >>> kept = mk.constraints.conic_cover()
        >>> len(mk.lralp(queue, mk.features.polynomial(0), constraints=kept).duals)
        4
    """
    check_count("max_states", max_states)

    def find(context: Context) -> Chosen:
        features, acting, _ = context.architecture.features(context.candidates)
        cover = np.flatnonzero(acting)[conic_cover_of(features[acting > 0], max_states)]
        return Chosen.among(context.architecture.model, context.candidates.listed(cover), "The cover")

    return Constraints(find, as_given=False)


def _checked(given: Matrix) -> Matrix:
    W: Matrix = sparse.csr_array(given, dtype=float) if is_sparse(given) else as_floats(given, "constraints")
    if W.ndim != 2:
        raise ModelError(
            f"constraints has shape {W.shape}. Give a matrix with a row per pair, "
            "or a builder such as mk.constraints.at_states([...])."
        )
    entries = W.data if is_sparse(W) else W
    if not ((entries >= 0) & np.isfinite(entries)).all():
        raise ModelError("The constraints' weights include one that is negative or not finite. Give numbers from 0 up.")
    return W
