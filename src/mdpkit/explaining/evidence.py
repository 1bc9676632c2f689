"""What a tree is fitted to: some states, their feasible actions, and the regret of each."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mdpkit.explaining.tree import Choice, Tree, values_of
from mdpkit.model.labels import Labels
from mdpkit.runtime.jit import Array, Floats, Ints, kernel

_SAME_NUMBER = 1e-8  # a relative difference between real actions that counts as none; only wording rests on it


class Ranking:
    """Which action is taken where a rule's own is not feasible: the nearest number, or else the first of a list."""

    def __init__(self, actions: Sequence[Any]) -> None:
        self.actions = list(actions)
        self.numeric = all(isinstance(own, numbers.Real) and not isinstance(own, bool) for own in actions)
        self._ranks = {action: float(rank) for rank, action in enumerate(actions)}

    def number(self, action: Any) -> float:
        return float(action) if self.numeric else self._ranks.get(action, float(len(self._ranks)))


@kernel
def distance(number: float, wanted: float, numeric: bool) -> float:
    """Of a feasible action from a rule's own, by their numbers in a `Ranking`."""
    if numeric:
        return abs(number - wanted)
    return -1.0 if number == wanted else number


@kernel
def _nearest(first: Ints, code: Ints, number: Floats, numeric: bool, rows: Ints, wanted: Floats, out: Ints) -> None:
    for i in range(len(rows)):
        least, lowest = math.inf, math.inf
        out[i] = first[rows[i]]
        for pair in range(first[rows[i]], first[rows[i] + 1]):
            own = number[code[pair]]
            gap = distance(own, wanted[i], numeric)
            if gap < least or (gap == least and own < lowest):
                least, lowest = gap, own
                out[i] = pair


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """Row i is a state, whose pairs are those from `first[i]` up to `first[i + 1]`."""

    states: Labels
    first: Ints
    actions: Labels
    code: Ints
    ranking: Ranking

    @cached_property
    def named_columns(self) -> dict[str, Array]:
        columns = self.states.columns(np.arange(len(self.states)))
        return {name: np.ascontiguousarray(column) for name, column in columns.items()}

    @cached_property
    def columns(self) -> list[Array]:
        return list(self.named_columns.values())

    @cached_property
    def acting(self) -> Ints:
        return np.flatnonzero(np.diff(self.first))

    @cached_property
    def number(self) -> Floats:
        """Of each action, in the ranking."""
        if self.ranking.numeric:
            return self.actions.array.astype(float)
        return np.array(list(map(self.ranking.number, self.actions.listed(np.arange(len(self.actions))))))

    def wanted(self, choice: Choice, rows: Ints) -> Floats:
        own = np.full(len(rows), self.ranking.number(choice.action))
        return own if choice.term is None else own + choice.sign * values_of(choice.term, self.columns, rows)

    def nearest(self, wanted: Floats, rows: Ints) -> Ints:
        """The pair that is taken in each of these rows."""
        pairs = np.empty(len(rows), np.int64)
        _nearest(self.first, self.code, self.number, self.ranking.numeric, rows, wanted, pairs)
        return pairs

    def replaced(self, wanted: Floats, rows: Ints) -> Array:
        """Whether another action is taken in each of these rows."""
        taken = self.number[self.code[self.nearest(wanted, rows)]]
        other: Array = np.abs(taken - wanted) > _SAME_NUMBER * np.abs(self.number).max()
        return other

    def wanted_by(self, tree: Tree) -> Floats:
        """In each state that acts."""
        wanted = np.empty(len(self.states))
        for choice, rows in tree.sorted_out(self.columns, self.acting):
            wanted[rows] = self.wanted(choice, rows)
        return wanted[self.acting]

    def taken_by(self, tree: Tree) -> Ints:
        return self.nearest(self.wanted_by(tree), self.acting)


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence(Options):
    chosen: Ints
    """The policy's pair in each row, and anything in a terminal one."""
    q: Floats
    tie: float
    """Q-factors that differ by no more than this count as equal."""
    payoff: float
    """The typical size of a step's payoff, or of what is at stake in it."""
    tie_regret: float = 0.0
    """Of another action with an equal Q-factor."""

    def regret(self, pairs: Ints, rows: Ints) -> Floats:
        """How far the Q-factor lies from that of the policy's action. Rules are to describe it, not better it."""
        gap = np.abs(self.q[pairs] - self.q[self.chosen[rows]])
        return np.where(gap > self.tie, gap, np.where(pairs == self.chosen[rows], 0.0, self.tie_regret))


def ranking_of(actions: Labels, taken: Ints, offered: Ints) -> Ranking:
    """The codes that are taken most come first."""
    used = np.flatnonzero(np.bincount(offered, minlength=len(actions)))
    counts = np.bincount(taken, minlength=len(actions))[used]
    return Ranking(actions.listed(used[np.argsort(-counts, kind="stable")]))
