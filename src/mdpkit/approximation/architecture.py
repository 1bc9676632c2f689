"""What the approximate methods ask of a model with features, whether it is stored or written as functions.

Values are rewards, to be maximised. A terminal state keeps its known worth, so its features count as 0.
"""

import abc
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mdpkit.compiler.diagnose import some_labels
from mdpkit.errors import ModelError
from mdpkit.features.basis import Basis, Matrix
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.lattice import Form, encode_objects, encode_points, with_common_labels
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.runtime.team import Team


class PairRows(NamedTuple):
    """The ALP's constraints Ar + c·offset ≥ b at some states, a row per pair: A = φ(s) - α·E[φ(next)]."""

    A: Matrix
    constant: Floats
    """c: the column of a feature that is 1 in every state that is not terminal."""
    b: Floats
    states: Labels
    state: Ints
    actions: Labels
    action: Ints
    pairs: Ints | None = None
    """Their numbers, in a stored model."""

    def advantages(self, weights: Floats, offset: float) -> Floats:
        """Q - V of each pair: positive where its constraint is violated."""
        advantages: Floats = self.b - self.A @ weights - self.constant * offset
        return advantages

    def best(self, advantages: Floats) -> Ints:
        return first_best(self.state, advantages)


def first_best(state: Ints, advantages: Floats) -> Ints:
    """The first pair with the greatest advantage, for each state that has any. The pairs are in order of `state`."""
    first = np.flatnonzero(np.diff(state, prepend=-1))
    tops = np.repeat(np.maximum.reduceat(advantages, first), np.diff(first, append=len(advantages)))
    best = np.flatnonzero(advantages == tops)
    return best[best.searchsorted(first)]


class Branch(NamedTuple):
    """One action of a state, and where it can lead."""

    action: Any
    reward: float
    probabilities: list[float]
    successors: list[Any]


class Architecture(abc.ABC):
    """A model together with its features."""

    model: Model | MDP
    basis: Basis

    @abc.abstractmethod
    def rows(self, states: Labels) -> PairRows: ...

    @abc.abstractmethod
    def features(self, states: Labels) -> tuple[Matrix, Floats, Floats]:
        """Φ, whether each state is not terminal, and the terminal states' worth."""

    @abc.abstractmethod
    def branches(self, state: Any) -> list[Branch]: ...

    def values(self, states: Labels, weights: Floats, offset: float) -> Floats:
        features, acting, worth = self.features(states)
        values: Floats = features @ weights + acting * offset + worth
        return values


def example_state(model: Model | MDP) -> Any:
    return model.state_labels[0] if isinstance(model, MDP) else model.some_state()


def distinct_states(model: Model | MDP, states: Iterable[Any], name: str) -> tuple[Labels, Ints]:
    """The distinct ones among some states, and each one's position among those."""
    if not isinstance(states, Iterable) or isinstance(states, str):
        raise ModelError(f"{name} must be a list or an array of states; got {states!r}.")
    example = example_state(model)
    if isinstance(model, MDP):
        form = getattr(model.state_labels, "form", Form.of(example))
    else:
        form = Form.of(example, model.fields)
    array = states if isinstance(states, np.ndarray) else label_array(states)
    if not len(array):
        raise ModelError(f"{name} has no states. Give at least one.")
    if array.dtype == bool and len(array) > 2:
        raise ModelError(f"{name} is a mask. Give the states themselves, as in mdp.states[mask].")
    if isinstance(model, Model) and array.dtype.kind == "f" and not all(map(Form.of, some_labels(model)[0])):
        form = None  # only the start is whole
    if form and array.dtype.kind in "iuf":
        if array.size != len(array) * form.width or (array.dtype.kind == "f" and (array % 1 != 0).any()):
            raise ModelError(
                f"{name} has shape {array.shape} and type {array.dtype}. "
                f"Give whole numbers, with a row for each state, like {example!r}."
            )
        return encode_points("state", form, array.reshape(len(array), -1).astype(np.int64, copy=False), exact=True)
    items = label_array(array).tolist()
    if isinstance(model, Model) and model.real_axes:  # in the grid's own types, which a row of an array has lost
        grid = model.axis_grid
        items = [grid[grid.position(item)] if item in grid else item for item in items]
    if form and all(map(form.fits, items)):
        return encode_points("state", form, np.array(items, np.int64).reshape(len(items), -1), exact=True)
    return encode_objects("state", items, exact=True)


def start_states(model: Model) -> tuple[Labels, Floats]:
    """And the probability of each."""
    states, probabilities = model.starts()
    labels, positions = distinct_states(model, states, "start")
    return labels, np.bincount(positions, probabilities)


def reached_states(model: Model | MDP, states: list[Any]) -> tuple[Labels, Ints]:
    """As `distinct_states`, for some that the model itself gave, which need not all be like its start."""
    return distinct_states(model, np.fromiter(states, object, len(states)), "states")


def shared_rows(architecture: Architecture, states: Labels, team: Team) -> PairRows:
    """`architecture.rows`, with a share built by each rank."""
    if team.size == 1:
        return architecture.rows(states)
    if any(team.allgather(not np.array_equal(states.array, team.broadcast(states.array)))):
        raise ModelError("The ranks were given different states. Draw them with the same seed on every rank.")
    own = np.arange(*team.share(len(states)))

    def share() -> tuple[Any, ...]:
        labels, positions = distinct_states(architecture.model, states.take(own), "states")
        rows = architecture.rows(labels)
        state = own[np.argsort(positions)][rows.state]
        order = np.argsort(state, kind="stable")
        used = np.unique(rows.action).astype(np.int64)
        by_pair = rows.A, rows.constant, rows.b, state, rows.action, rows.pairs
        return rows.actions.flat(used), used, *(None if part is None else part[order] for part in by_pair)

    shares = filter(None, team.allgather(team.together(lambda: share() if len(own) else None)))
    actions, used, A, constant, b, state, action, pairs = zip(*shares, strict=True)
    labels, tables = with_common_labels(actions, used)
    codes = np.concatenate([table[code] for table, code in zip(tables, action, strict=True)])
    numbers = None if pairs[0] is None else np.concatenate(pairs)
    matrix, owners = stacked(*A, axis=0), np.concatenate(state)
    return PairRows(matrix, np.concatenate(constant), np.concatenate(b), states, owners, labels, codes, numbers)


def stacked(*matrices: Matrix, axis: int) -> Matrix:
    if not any(map(sparse.issparse, matrices)):
        return np.concatenate(matrices, axis=axis)
    return (sparse.hstack if axis else sparse.vstack)(list(map(sparse.csr_array, matrices)), format="csr")
