"""Stored models from NumPy and SciPy arrays."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, as_floats, dense, expected_payoffs, is_sparse, rows_of
from mdpkit.model.terms import Sense, check_order, either_payoff, payoff_name, signed
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.threads import Blocks

Layout = Literal["sas", "ass"]


def from_pairs(
    state: Any,
    action: Any,
    P: Any,
    *,
    rewards: Any = None,
    costs: Any = None,
    discount: float,
    terminal: Any = None,
    start: Any = None,
    normalize: bool = False,
    states: Iterable[Any] | None = None,
) -> MDP:
    """A model from one row per feasible (state, action) pair, in any order.

    `state` holds each pair's column in `P`, and `action` its action, a number or any other label. `P` is sparse or
    dense, with a row per pair. `states` names the columns. A float64 CSR matrix whose pairs are in order is shared,
    not copied: leave it unchanged while the model is in use.
    """
    payoff, sense = either_payoff(rewards, costs)
    name = f"{payoff_name(sense)}s"
    rows, n_states = rows_of(P, "P")
    if not isinstance(action, Iterable):
        raise ModelError(f"action must hold the action of each of the {rows.count:,} rows of P; got {action!r}.")
    state, action, payoff = np.asarray(state), label_array(action), as_floats(payoff, name)
    for argument, values in (("state", state), ("action", action), (name, payoff)):
        if values.shape != (rows.count,):
            raise ModelError(
                f"{argument} has shape {values.shape}, but P has {rows.count:,} rows. Give one entry per row of P."
            )
    if _largest_index(state) >= n_states:
        state = _whole_states(state, n_states)
    actions, action = _action_codes(action)
    draft = Draft(Labels.given("state", states, n_states), actions, state, action, rows, payoff, sense)
    return assemble(draft, discount=discount, terminal=terminal, start=start, normalize=normalize)


def from_arrays(
    P: Any,
    *,
    rewards: Any = None,
    costs: Any = None,
    discount: float,
    layout: Layout | None = None,
    terminal: Any = None,
    start: Any = None,
    normalize: bool = False,
    states: Iterable[Any] | None = None,
    actions: Iterable[Any] | None = None,
) -> MDP:
    """A model from an array of transition probabilities, or from a list of sparse matrices, one per action.

    `layout` is "sas" for P[state, action, next] and "ass" for P[action, state, next]; it is needed only where the
    shape cannot tell. Payoffs have shape (S,), (S, A) or that of `P`. A reward of -inf, or a cost of +inf, forbids
    the action. `states` and `actions` give names.
    """
    payoff, sense = either_payoff(rewards, costs)
    name = f"{payoff_name(sense)}s"
    if layout not in (None, "sas", "ass"):
        raise ModelError(f'layout must be "sas" or "ass"; got {layout!r}.')
    P, shape = _stacked(P, "P")
    if is_sparse(P) and layout == "sas":
        raise ModelError('A list of sparse matrices has one per action. Leave out layout="sas", or use from_pairs.')
    layout = "ass" if is_sparse(P) else _layout(shape, layout)
    n_states, n_actions = shape[:2] if layout == "sas" else shape[1::-1]
    state, action = np.repeat(np.arange(n_states), n_actions), np.tile(np.arange(n_actions), n_states)
    source_row = np.arange(len(state)) if layout == "sas" else action * n_states + state
    rows = rows_of(P, "P")[0].take(source_row) if is_sparse(P) else Rows.from_dense(P, source_row)

    labels = Labels.given("state", states, n_states), Labels.given("action", actions, n_actions)
    check_order(payoff, labels[0], name)
    payoff, payoff_shape = _stacked(payoff, name)
    cancelled = 0.0
    if payoff_shape == (n_states,):
        payoff = payoff[state]
    elif payoff_shape == (n_states, n_actions):
        payoff = dense(payoff).ravel()
    elif payoff_shape == shape:
        payoff, cancelled = _average(payoff, rows, source_row, sense)
    else:
        raise ModelError(
            f"{name} has shape {payoff_shape}. With {n_states:,} states and {n_actions:,} actions, give "
            f"({n_states},), ({n_states}, {n_actions}) or the shape of P, {shape}."
        )
    draft = Draft(*labels, state, action, rows, payoff, sense, cancelled)
    return assemble(draft, discount=discount, terminal=terminal, start=start, normalize=normalize)


def _largest_index(values: Array) -> float:
    """The largest value, in one pass; huge if any is negative or not an integer."""
    if values.dtype.kind not in "iu":
        return np.inf
    bits = values.astype(np.int64, copy=False).view(np.uint64)
    return float(max(Blocks(len(bits), len(bits) // 4).run(lambda begin, end: bits[begin:end].max(initial=0))))


def _whole_states(state: Array, n_states: int) -> Ints:
    positions = Labels("state", n_states).positions(state)
    for row in np.flatnonzero(positions < 0):
        raise ModelError(
            f"state[{row}] is {state[row : row + 1].tolist()[0]!r}, but the columns of P run from 0 to {n_states - 1}. "
            "Give each pair's state as its column, and any names in states=."
        )
    return positions


def _action_codes(action: Array) -> tuple[Labels, Ints]:
    if (largest := _largest_index(action)) < 2**31:  # small numbers are their own codes, with no sort
        return Labels("action", int(largest) + 1), action
    if action.dtype.kind == "f" and np.isnan(action).any():
        raise ModelError(f"action[{np.isnan(action).argmax()}] is nan. Give each pair an action.")
    return Labels.encode("action", action)


def _stacked(values: Any, name: str) -> tuple[Any, tuple[int, ...]]:
    """An array and its shape, with the first two of three axes merged. Sparse matrices stay sparse."""
    if is_sparse(values):
        if values.ndim != 2 or name == "P":
            raise ModelError(
                f"{name} is one sparse array. Give a list of sparse matrices, one per action, or use from_pairs."
            )
        return values, values.shape
    listed = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object)
    if listed and any(map(is_sparse, values)):
        from scipy import sparse

        matrices = [rows_of(matrix, f"{name}[{a}]") for a, matrix in enumerate(values)]
        n_states = matrices[0][0].count
        for a, (rows, columns) in enumerate(matrices):
            if (rows.count, columns) != (n_states, n_states):
                raise ModelError(f"{name}[{a}] has shape {(rows.count, columns)}. Each must be {(n_states, n_states)}.")
        stack = sparse.vstack([rows.to_scipy(n_states) for rows, _ in matrices], format="csr")
        return stack, (len(matrices), n_states, n_states)
    array = as_floats(values, name)
    require_room(0 if array.flags.c_contiguous else array.nbytes, f"A contiguous copy of {name}")
    return (array.reshape(array.shape[0] * array.shape[1], array.shape[2]) if array.ndim == 3 else array), array.shape


def _layout(shape: tuple[int, ...], layout: Layout | None) -> Layout:
    fits: list[Layout] = []
    if len(shape) == 3:
        fits += ["sas"] * (shape[0] == shape[2])
        fits += ["ass"] * (shape[1] == shape[2])
    if not fits or (layout and layout not in fits):
        wanted = {"sas": "(S, A, S)", "ass": "(A, S, S)", None: "(S, A, S) or (A, S, S)"}[layout]
        raise ModelError(f"P has shape {shape}. For S states and A actions it must be {wanted}.")
    if layout is None and len(fits) == 2 and shape[0] > 1:
        raise ModelError(
            f"P has shape {shape}, which does not tell states from actions. "
            'Pass layout="sas" for P[state, action, next], or layout="ass" for P[action, state, next].'
        )
    return layout or fits[0]


def _average(payoff: Any, rows: Rows, source_row: Ints, sense: Sense) -> tuple[Floats, float]:
    """Each pair's expected payoff, from a matrix of payoffs per transition."""
    pair = np.repeat(np.arange(rows.count), rows.lengths())
    column = np.minimum(rows.successor, payoff.shape[1] - 1)  # one out of range is refused later
    each = np.asarray(payoff[source_row[pair], column] if len(pair) else [], float).ravel()
    each[rows.probability == 0] = 0
    mean, cancelled = expected_payoffs(rows, each)
    infinite = np.isinf(each)
    mean[pair[infinite]] = 0
    with np.errstate(invalid="ignore"):
        np.add.at(mean, pair[~np.isfinite(each)], each[~np.isfinite(each)])
    forbidden = signed(-np.inf, sense)
    for empty in np.flatnonzero(np.bincount(pair, rows.probability, rows.count) == 0):
        mean[empty] = forbidden if (payoff[[source_row[empty]]] == forbidden).sum() else 0
    return mean, cancelled
