"""`lralp`: min c'Φr subject to W'(EΦr - HΦr) ≥ 0."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from mdpkit.approximation.architecture import Architecture, distinct_states, shared_rows
from mdpkit.approximation.constraints import Chosen, Constraints, Context, combined
from mdpkit.approximation.fit import Fit, FunctionalFit, StoredFit
from mdpkit.approximation.functional import FunctionalArchitecture, check_on_grid
from mdpkit.approximation.relaxation import Inequalities, Slack, solve_relaxed
from mdpkit.approximation.stored import StoredArchitecture
from mdpkit.compiler.states import states_of
from mdpkit.compiler.tabulate import tabulate
from mdpkit.compiler.thinning import has_many_paths
from mdpkit.errors import ModelError, TooLargeError
from mdpkit.features.basis import needs_stored_model
from mdpkit.features.builders import FeaturesLike
from mdpkit.model.arguments import check_count, check_model, checked_seed
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import Form
from mdpkit.model.matching import in_order, is_pandas
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import as_floats
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.team import Communicator, team_of

_MOST_TABULATED = 1_000_000  # states, where no relevance is given; only speed rests on it

Relevance: TypeAlias = ArrayLike | Mapping[Any, float] | Iterable[Any]
"""{state: weight}, a weight for each state of a stored model, or a sample of a `Model`'s states."""


def lralp(
    model: Model | MDP,
    features: FeaturesLike,
    relevance: Relevance | None = None,
    constraints: "Constraints | ArrayLike | sparse.sparray | None" = None,
    seed: int | None = None,
    *,
    slack: float = 0.0,
    threads: int | None = None,
    comm: "Communicator | None" = None,
) -> Fit:
    """Approximate the optimal values by a weighted sum of features, with a linearly relaxed approximate LP.

    The values are a proven bound on the optimal ones only if every constraint is kept, without slack; `fit.is_bound`
    says so. Nothing is promised of the greedy policy: judge it with `evaluate` or `simulate`.

    Args:
        model: A stored model or a `Model`, with a discount below 1.
        features: A builder from `mk.features`, a function of the state, or a matrix with a row per state.
        relevance: Where accuracy matters: {state: weight}; a weight for each state of a stored model; or a sample of a
            `Model`'s states. By default all states count alike, and a `Model` is tabulated.
        constraints: A builder from `mk.constraints`, or a non-negative (n_pairs, m) matrix. By default all those of a
            stored model are kept, or those of a `Model`'s relevant states.
        seed: For sampled constraints, and the default for the fit's simulations.
        slack: How far the states may violate their constraints on average, in the payoffs' units: the smoothed ALP.
        threads: How many to use; by default, all cores.
        comm: An mpi4py communicator. Its ranks share the building of the rows, and each then solves the program.

    Example:
        >>> queue = mk.gallery.queue(size=20)
        >>> fit = mk.lralp(queue, mk.features.polynomial(2))
        >>> fit.is_bound, fit.value_of(5) >= mk.solve(queue).value_of(5)
        (True, True)
    """
    model = check_model(model)
    check_count("threads", threads)
    seed, slack = checked_seed(seed), check_slack(slack)
    if not isinstance(constraints, Constraints):
        constraints = Constraints(as_given=False) if constraints is None else combined(constraints)
    if slack and constraints.weights:
        raise ModelError("A slack belongs to one state, and these constraints combine states. Leave one of them out.")

    def prepared() -> tuple[Architecture, Labels, Floats, Chosen]:
        architecture, relevant, c = _with_relevance(model, features, relevance, constraints.needs_stored_model, threads)
        chosen = constraints.choose(Context(architecture, relevant, c, np.random.default_rng(seed)))
        if isinstance(architecture.model, Model):
            check_on_grid(architecture.model, chosen.states, "constraints")
        return architecture, relevant, c, chosen

    with team_of(comm) as team:
        seed = team.broadcast(seed)
        architecture, relevant, c, chosen = team.together(prepared)
        rows = shared_rows(architecture, chosen.states, team)
    W = None if constraints.weights is None else constraints.weights(rows)
    smoothing = Slack(slack, rows.state, chosen.shares) if slack else None
    relaxed = solve_relaxed(
        architecture, relevant, c, Inequalities.of(rows, W), smoothing, own_constraints=constraints.as_given
    )
    if isinstance(architecture, FunctionalArchitecture):
        return FunctionalFit(architecture, relevant, c, rows.states, W, relaxed, seed)
    fit = StoredFit(architecture, relevant, c, rows.states, W, relaxed, seed)
    if len(rows.b) == fit.mdp.n_pairs and not slack and (W is None or _keeps_each_row(W)):
        fit.make_bound()
    return fit


def check_slack(slack: Any) -> float:
    if not (isinstance(slack, numbers.Real) and 0 <= float(slack) < math.inf):
        raise ValueError(f"slack must be a number from 0 up, in the payoffs' units; got {slack!r}.")
    return float(slack)


def _with_relevance(
    model: Model | MDP, features: FeaturesLike, relevance: Any, stored: bool, threads: int | None
) -> tuple[Architecture, Labels, Floats]:
    """The architecture, the states that matter, and their weights."""
    if isinstance(model, MDP):
        return StoredArchitecture(model, features), *_weighted(model, relevance)
    if relevance is None:
        try:
            if has_many_paths(model) and not stored:
                states = states_of(model, _MOST_TABULATED)
                c = np.full(len(states), 1 / len(states))
                return architecture_of(model, features, states, threads), states, c
            mdp = tabulate(model, max_states=_MOST_TABULATED, threads=threads)
        except TooLargeError:
            raise ModelError(
                "This model is too large to weigh all its states alike. Give relevance=, a sample of the states that "
                "matter, such as those that a reasonable policy visits."
            ) from None
        return StoredArchitecture(mdp, features, model), *_weighted(mdp, None)
    is_array = isinstance(relevance, np.ndarray) or is_pandas(relevance)
    if is_array and relevance.ndim == 1 and relevance.dtype.kind == "f" and Form.of(model.some_state()):
        raise ModelError("relevance holds floats, but a Model takes a sample of its states, or a dict of weights.")
    relevant, c = _counted(model, relevance)
    check_on_grid(model, relevant, "relevance")
    return architecture_of(model, features, relevant, threads, stored=stored), relevant, c


def architecture_of(
    model: Model | MDP, features: FeaturesLike, sample: Labels, threads: int | None = None, *, stored: bool = False
) -> Architecture:
    """A `Model` is tabulated if it must be `stored` or the features need it. Else `sample` sets their ranges."""
    if isinstance(model, MDP):
        return StoredArchitecture(model, features)
    if stored or needs_stored_model(features):
        return StoredArchitecture(tabulate(model, threads=threads), features, model)
    return FunctionalArchitecture(model, features, sample, threads)


def _weighted(mdp: MDP, relevance: Any) -> tuple[Labels, Floats]:
    if relevance is None:
        return mdp.state_labels, np.full(mdp.n_states, 1 / mdp.n_states)
    if isinstance(relevance, Mapping) or (np.ndim(relevance) == 2 and isinstance(mdp.state_labels[0], tuple)):
        return _counted(mdp, relevance)
    c = _weights(in_order(relevance, mdp.state_labels, "relevance"))
    if c.shape != (mdp.n_states,):
        raise ModelError(
            f"relevance has shape {c.shape}. Give a weight for each of the {mdp.n_states:,} states, or a dict."
        )
    return mdp.state_labels, c


def _counted(model: Model | MDP, relevance: Any) -> tuple[Labels, Floats]:
    """From {state: weight}, or from a sample."""
    if not isinstance(relevance, Mapping):
        return Chosen.among(model, relevance, "relevance")
    states, positions = distinct_states(model, list(relevance), "relevance")
    return states, np.bincount(positions, _weights(list(relevance.values())))


def _weights(values: Any) -> Floats:
    c = as_floats(values, "relevance")
    if not ((c >= 0).all() and 0 < c.sum() < np.inf):
        raise ModelError("relevance must give each state a weight from 0 up, and not 0 to all.")
    return c


def _keeps_each_row(W: Any) -> bool:
    """Whether every pair has a column of W to itself."""
    used = W > 0
    return bool((used @ (used.sum(axis=0) == 1) > 0).all())
