"""Transitions that end the process, in a model where only states can."""

import dataclasses

import numpy as np

from mdpkit.model.labels import Labels, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import start_distribution
from mdpkit.runtime.jit import Array
from mdpkit.tables.table import Table, tabulated


def with_endings(
    table: Table, terminated: Array, worth: dict[int, float], *, discount: float, start: object, normalize: bool
) -> MDP:
    """`worth` gives the terminal states by position. Terminated rows that lead to any other go to a new last state."""
    n = len(table.states)
    weights = start_distribution(start, table.states, normalize)
    ends = np.zeros(n, bool)
    ends[list(worth)] = True
    astray = terminated & ~ends[table.next_state] & ~ends[table.state]
    if astray.any():
        following = np.where(astray, n, table.next_state)
        table = dataclasses.replace(table, states=_one_more(table.states), next_state=following)
        worth = worth | {n: 0.0}
        weights = None if weights is None else np.r_[weights, 0]
    terminal = {table.states[position]: value for position, value in worth.items()}
    return tabulated(table, discount=discount, terminal=terminal, start=weights, normalize=normalize)


def _one_more(states: Labels) -> Labels:
    if states.numbered:
        return Labels("state", len(states) + 1)
    if states.array.dtype.kind in "iu":
        return Labels("state", label_array([*states.array.tolist(), int(states.array.max()) + 1]))
    name = "end"
    while name in states:
        name += "_"
    return Labels("state", label_array([*states.listed(np.arange(len(states))), name]))
