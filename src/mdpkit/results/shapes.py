"""A result's arrays in other shapes."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.axes import AxisGrid
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import GridLabels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows
from mdpkit.policy.following import followed
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.memory import require_room

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def axes_of(states: Labels) -> dict[str, tuple[Array, Ints]]:
    """For each field, its values, and the position of each state among them."""
    encoded = {name: Labels.encode(name, column) for name, column in states.columns(np.arange(len(states))).items()}
    return {name: (levels.array, codes) for name, (levels, codes) in encoded.items()}


def on_grid(states: Labels, by_state: Any) -> Array:
    values = np.asarray(by_state)
    if values.shape[:1] != (len(states),):
        raise ModelError(f"The array has shape {values.shape}. Give an entry for each of the {len(states):,} states.")
    if isinstance(states, GridLabels | AxisGrid):
        return values.reshape(*states.shape, *values.shape[1:])
    levels, codes = zip(*axes_of(states).values(), strict=True)
    shape = (*map(len, levels), *values.shape[1:])
    require_room(8 * math.prod(shape), "A grid around these states", "Use to_frame().")
    if math.prod(shape) == values.size:
        grid = np.empty(shape, values.dtype)
    else:
        grid = np.full(shape, np.nan if values.dtype.kind in "iuf" else None)
    grid[codes] = values
    return grid


def used_actions(mdp: MDP) -> Ints:
    """The codes of those that some state has."""
    return np.flatnonzero(np.bincount(mdp.action_code))


def by_state_and_action(mdp: MDP, by_pair: Floats) -> Floats:
    used = used_actions(mdp)
    require_room(8 * mdp.n_states * len(used), "An array of states by actions", "Use q(), which goes by pair.")
    if mdp.n_states * len(used) == mdp.n_pairs:
        return by_pair.reshape(mdp.n_states, len(used))
    column = np.zeros(len(mdp.action_labels), np.int64)
    column[used] = np.arange(len(used))
    table = np.full((mdp.n_states, len(used)), np.nan)
    table[mdp.state_codes(), column[mdp.action_code]] = by_pair
    return table


def transition_matrix(model: Any, table: TablePolicy) -> "csr_array[np.float64]":
    """`model` is stored, or has its states listed."""
    from scipy import sparse

    chain = followed(model, table).chain.stored()
    P = Rows.of(chain.rows.first[chain.first_pair], *chain.rows[1:]).to_scipy(chain.n_states).copy()
    P.sum_duplicates()
    return sparse.csr_array(P + sparse.diags_array(chain.terminal.astype(float))) if chain.terminal.any() else P
