"""Stored models from NumPy and SciPy arrays."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.errors import ModelError
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.matching import Axis, aligned, holds_pandas, is_pandas
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, as_floats, dense, expected_payoffs, if_varying, is_sparse, rows_of
from mdpkit.model.terms import (
    Sense,
    Start,
    Terminal,
    check_terminal_payoffs,
    either_payoff,
    payoff_name,
    signed,
    terminal_states,
    without_rounding_below_zero,
)
from mdpkit.runtime.jit import Array, Floats, Ints, frozen
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.threads import Blocks

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

Matrix: TypeAlias = "ArrayLike | sparray | spmatrix"
Layout = Literal["sas", "ass", "ssa"]

_LAYOUTS: dict[Layout, tuple[str, str]] = {
    "sas": ("(S, A, S)", "P[state, action, next]"),
    "ass": ("(A, S, S)", "P[action, state, next]"),
    "ssa": ("(S, S, A)", "P[state, next, action]"),
}


def from_pairs(
    state: ArrayLike,
    action: Iterable[Hashable],
    P: Matrix,
    *,
    rewards: ArrayLike | None = None,
    costs: ArrayLike | None = None,
    discount: float,
    terminal: Terminal | None = None,
    start: Start | None = None,
    normalize: bool = False,
    states: Iterable[Hashable] | None = None,
) -> MDP:
    """A checked model from one row per feasible (state, action) pair, in any order.

    A float64 CSR matrix whose pairs are in order is shared, not copied. If you change it afterwards, the model refuses
    to be used.

    Args:
        state: Each pair's state, as its column in `P`.
        action: Each pair's action: a number, or any other label.
        P: The transition probabilities, sparse or dense, with a row per pair and a column per state.
        rewards: Each pair's expected payoff, to maximise. -inf forbids the action.
        costs: The same, to minimise. +inf forbids the action.
        discount: From 0 to 1.
        terminal: Where the process ends: a state, a list, a mask, or {state: worth}.
        start: A state, {state: probability}, or a probability for each state.
        normalize: Whether to rescale each row to sum to 1.
        states: Names for the columns of `P`.

    Example:
        >>> mk.from_pairs([0, 0, 1], [0, 1, 0], [[0.5, 0.5], [0, 1], [0, 1]], rewards=[5, 10, -1], discount=0.95)
        <MDP: 2 states, 3 pairs, 4 transitions; maximise rewards at discount 0.95>
    """
    payoff, sense = either_payoff(rewards, costs)
    name = f"{payoff_name(sense)}s"
    rows, n_states = rows_of(P, "P")
    if not isinstance(action, Iterable):
        raise ModelError(f"action must hold the action of each of the {rows.count:,} rows of P; got {action!r}.")
    state_labels = Labels.given("state", states, n_states)
    by_state, by_pair = Axis("state", state_labels), Axis("row")
    if is_pandas(P):
        by_pair.order(P.index, "P")  # type: ignore[union-attr]
        if not isinstance(by_state.order(P.columns, "P"), slice):  # type: ignore[union-attr]
            raise ModelError(
                "The columns of P are in another order than the states, so the numbers in state could mean either "
                "order. Put the columns in the order of the states, as with P[states]."
            )
    pair_state = np.asarray(aligned(state, [by_pair], "state"))
    pair_action = label_array(aligned(action, [by_pair], "action"))
    payoff = as_floats(aligned(payoff, [by_pair], name), name)
    terminal, start = _aligned_ends(terminal, start, by_state, n_states)
    for argument, values in (("state", pair_state), ("action", pair_action), (name, payoff)):
        if values.shape != (rows.count,):
            raise ModelError(
                f"{argument} has shape {values.shape}, but P has {rows.count:,} rows. Give one entry per row of P."
            )
    if _largest_index(pair_state) >= n_states:
        pair_state = _whole_states(pair_state, n_states)
    actions, codes = _action_codes(pair_action)
    draft = Draft(state_labels, actions, pair_state, codes, rows, payoff, sense)
    draft.borrowed = getattr(P, "format", None) == "csr"
    return assemble(draft, discount=discount, terminal=terminal, start=start, normalize=normalize)


def from_arrays(
    P: "ArrayLike | Iterable[Matrix]",
    *,
    rewards: "Matrix | Iterable[Matrix] | None" = None,
    costs: "Matrix | Iterable[Matrix] | None" = None,
    discount: float,
    layout: Layout | None = None,
    terminal: Terminal | None = None,
    start: Start | None = None,
    normalize: bool = False,
    states: Iterable[Hashable] | None = None,
    actions: Iterable[Hashable] | None = None,
) -> MDP:
    """A checked model from an array of transition probabilities, or from a list of matrices, one per action.

    Args:
        P: The transition probabilities: an array with three axes, or a sparse or dense matrix for each action.
        rewards: The payoffs to maximise, of shape (S,), (S, A) or that of `P`. -inf forbids the action.
        costs: The same, to minimise. +inf forbids the action.
        discount: From 0 to 1.
        layout: "sas" for P[state, action, next], "ass" for P[action, state, next], or "ssa" for
            P[state, next, action]. It is needed only where the shape cannot tell.
        terminal: Where the process ends: a state, a list, a mask, or {state: worth}.
        start: A state, {state: probability}, or a probability for each state.
        normalize: Whether to rescale each row to sum to 1.
        states: Names for the states.
        actions: Names for the actions.

    Example:
        >>> mk.from_arrays([[[0.5, 0.5]], [[0, 1]]], rewards=[5, -1], discount=0.95)
        <MDP: 2 states, 2 pairs, 3 transitions; maximise rewards at discount 0.95>
    """
    payoff, sense = either_payoff(rewards, costs)
    name = f"{payoff_name(sense)}s"
    if layout is not None and layout not in _LAYOUTS:
        raise ModelError(f'layout must be "sas", "ass" or "ssa"; got {layout!r}.')
    per_action = _is_per_action(P)
    if per_action and layout not in (None, "ass"):
        raise ModelError(f'A list of matrices has one per action. Leave out layout="{layout}", or use from_pairs.')
    matrix, shape = _stacked(P, "P")
    layout = _layout(shape, "ass" if per_action else layout)
    n_states, n_actions = shape[layout.index("s")], shape[layout.index("a")]
    state_labels, action_labels = Labels.given("state", states, n_states), Labels.given("action", actions, n_actions)
    axis = {"s": Axis("state", state_labels), "a": Axis("action", action_labels)}
    if holds_pandas(P, len(layout)):
        matrix, _ = _stacked(aligned(P, [axis[letter] for letter in layout], "P"), "P")
    if holds_pandas(payoff, len(layout)):
        letters = layout if len(_stacked(payoff, name)[1]) == len(layout) else "sa"
        payoff = aligned(payoff, [axis[letter] for letter in letters], name, strict=True)
    terminal, start = _aligned_ends(terminal, start, axis["s"], n_states)

    state, action = np.repeat(np.arange(n_states), n_actions), np.tile(np.arange(n_actions), n_states)
    source_row = action * n_states + state if layout == "ass" else np.arange(len(state))
    if is_sparse(matrix):
        rows = rows_of(matrix, "P")[0].take(source_row)
    else:
        rows = Rows.from_dense(_by_row(matrix, layout, "P"), source_row)

    payoff, payoff_shape = _stacked(payoff, name)
    cancelled, own_payoffs = 0.0, None
    if payoff_shape in ((n_states,), (n_states, n_actions)):
        payoff = dense(payoff)
        if terminal is not None:
            check_terminal_payoffs(payoff, *terminal_states(terminal, state_labels), state_labels, name)
        payoff = payoff[state] if payoff.ndim == 1 else payoff.ravel()
    elif payoff_shape == shape:
        rows = rows._replace(probability=frozen(without_rounding_below_zero(rows.probability)))
        payoff, cancelled, own_payoffs = _average(_by_row(payoff, layout, name), rows, source_row, sense)
    else:
        raise ModelError(
            f"{name} has shape {payoff_shape}. With {n_states:,} states and {n_actions:,} actions, give "
            f"({n_states},), ({n_states}, {n_actions}) or the shape of P, {shape}."
        )
    draft = Draft(state_labels, action_labels, state, action, rows, payoff, sense, cancelled, own_payoffs=own_payoffs)
    return assemble(draft, discount=discount, terminal=terminal, start=start, normalize=normalize)


def _aligned_ends(terminal: Any, start: Any, states: Axis, n_states: int) -> tuple[Any, Any]:
    """`terminal` and `start`, where they are Series over all the states, in the order of the other pandas objects."""
    if is_pandas(terminal) and terminal.shape == (n_states,) and terminal.dtype == bool:
        terminal = aligned(terminal, [states], "terminal=", strict=True)
    if is_pandas(start) and start.shape == (n_states,):
        start = aligned(start, [states], "start=", strict=True)
    return terminal, start


def _largest_index(values: Array) -> float:
    """The largest value, in one pass; huge if any is negative or not an integer."""
    if values.dtype.kind not in "iu":
        return np.inf
    bits = values.astype(np.int64, copy=False).view(np.uint64)
    return float(max(Blocks(len(bits), len(bits) // 4).run(lambda begin, end: bits[begin:end].max(initial=0))))


def _whole_states(state: Array, n_states: int) -> Ints:
    positions = Labels("state", n_states).positions(state)
    if (positions < 0).any():
        row = int(np.argmax(positions < 0))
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


def _is_per_action(values: Any) -> bool:
    """Whether it plainly holds a matrix for each action: sparse ones, or any in an object array (pymdptoolbox's)."""
    if isinstance(values, np.ndarray):
        return values.dtype == object and values.ndim == 1 and any(np.ndim(item) == 2 for item in values)
    return isinstance(values, list | tuple) and any(map(is_sparse, values))


def _stacked(values: Any, name: str) -> tuple[Any, tuple[int, ...]]:
    """An array and its shape. Matrices, one per action, are stacked into a sparse one."""
    if is_sparse(values):
        if values.ndim != 2 or name == "P":
            raise ModelError(
                f"{name} is one sparse array. Give a list of sparse matrices, one per action, or use from_pairs."
            )
        return values, values.shape
    if not _is_per_action(values):
        array = as_floats(values, name)
        return array, array.shape
    from scipy import sparse

    matrices = [rows_of(matrix, f"{name}[{a}]") for a, matrix in enumerate(values)]
    n_states = matrices[0][0].count
    for a, (rows, columns) in enumerate(matrices):
        if (rows.count, columns) != (n_states, n_states):
            raise ModelError(f"{name}[{a}] has shape {(rows.count, columns)}. Each must be {(n_states, n_states)}.")
    stack = sparse.vstack([rows.to_scipy(n_states) for rows, _ in matrices], format="csr")
    return stack, (len(matrices), n_states, n_states)


def _by_row(values: Any, layout: Layout, name: str) -> Any:
    """An array of three axes as a matrix with a column for each next state."""
    if is_sparse(values):
        return values
    values = values.transpose(0, 2, 1) if layout == "ssa" else values
    require_room(0 if values.flags.c_contiguous else values.nbytes, f"A contiguous copy of {name}")
    return values.reshape(values.shape[0] * values.shape[1], values.shape[2])


def _layout(shape: tuple[int, ...], layout: Layout | None) -> Layout:
    allowed = [layout] if layout else list(_LAYOUTS)
    fitting = [own for own in allowed if len(shape) == 3 and shape[own.index("s")] == shape[own.rindex("s")]]
    if not fitting:
        wanted = " or ".join(_LAYOUTS[own][0] for own in allowed)
        raise ModelError(f"P has shape {shape}. For S states and A actions it must be {wanted}.")
    if len(fitting) > 1 and shape[0] > 1:
        choices = ", or ".join(f'layout="{own}" for {_LAYOUTS[own][1]}' for own in fitting)
        raise ModelError(f"P has shape {shape}, which does not tell states from actions. Pass {choices}.")
    return fitting[0]


def _average(payoff: Any, rows: Rows, source_row: Ints, sense: Sense) -> tuple[Floats, float, Floats | None]:
    """From a matrix of payoffs per transition: a `Draft`'s `payoff`, `cancelled` and `own_payoffs`."""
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
    return mean, cancelled, if_varying(rows, each)
