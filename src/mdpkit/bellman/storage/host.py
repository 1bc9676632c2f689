"""What the operators that keep their vectors in this process's memory share."""

import dataclasses

import numpy as np

from mdpkit.bellman.operator import LazyPolicy, Notes, Operator
from mdpkit.bellman.vectors import HostSpace
from mdpkit.model.enumerated import Enumerated
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Array, Floats
from mdpkit.runtime.memory import empty, require_room

_BYTES_PER_STATE = 80  # of the vectors that every method needs; only the check for memory rests on it
_FEW_ACTIONS = 30  # with more a state, a pass through them all in some order costs more than it saves (speed)


def has_few_actions(model: Enumerated) -> bool:
    return model.n_pairs <= _FEW_ACTIONS * model.n_states


def greedy_policy(model: Enumerated, choices: Array) -> LazyPolicy:
    """From each state's best action, in the form that the model's `chosen` reads."""
    return lambda: TablePolicy.of_codes(model, *model.chosen(choices))


class HostOperator(Operator):
    space: HostSpace

    def __init__(self, model: Enumerated, threads: int | None, notes: Notes | None, leading: int = 0) -> None:
        """The `leading` states have no actions, but are not terminal: their values are set from outside."""
        require_room(_BYTES_PER_STATE * model.n_states, f"Solving for {model.n_states:,} states", "Try mk.lralp.")
        self._model = model
        self._terminals = leading + np.flatnonzero(model.terminal[leading:])
        self.discount = model.discount
        self.has_terminals = len(self._terminals) > 0
        self.space = HostSpace(model.n_states, threads)
        self.notes = dataclasses.replace(notes) if notes else Notes()
        self.work = model.n_transitions

    def vector(self, values: Floats | None) -> Floats:
        return self._pinned(self.unpinned(0.0 if values is None else values))

    def unpinned(self, values: Floats | float) -> Floats:
        v = empty(self._model.n_states)
        v[:] = values
        return v

    def to_numpy(self, vector: Array) -> Array:
        return vector

    def to_policy(self, policy: Array) -> LazyPolicy:
        return greedy_policy(self._model, policy)

    def shifted(self, v: Floats, shift: float) -> Floats:
        return self._pinned(self.space.combine((1, v), plus=shift))

    def _pinned(self, v: Floats) -> Floats:
        v[self._terminals] = self._model.terminal_reward[self._terminals]
        return v
