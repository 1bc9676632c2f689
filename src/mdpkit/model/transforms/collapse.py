"""Models made from parts of a stored one, for the analysis of its cycles."""

import dataclasses
import math
from typing import Any

import numpy as np

from mdpkit.model.graph import Components, end_components, ways_to
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.runtime.jit import Array, Floats, Ints, frozen
from mdpkit.runtime.rounding import UNIT

_OTHER_ROUNDINGS, _SAFETY = 20, 4  # besides those of a row's sum, and a factor on them all; soundness rests on both


def regrouped(mdp: MDP, pairs: Ints, counts: Ints, new_state: Ints, worth: Floats) -> MDP:
    """A model whose states have these many of the pairs each, in order. Old states go by their `new_state`."""
    first, successor, probability = mdp.rows.take(pairs)
    return dataclasses.replace(
        mdp,
        state_labels=Labels("state", len(counts)),
        first_pair=frozen(offsets(counts).astype(np.int64)),
        action_code=mdp.action_code[pairs],
        rows=Rows.of(first, new_state.astype(np.int32)[successor], probability),
        row_survey=mdp.row_survey._replace(ascending=False),
        reward=frozen(mdp.reward[pairs]),
        terminal_reward=frozen(worth),
        start=None,
        loan=None,
    )


def ended_at(mdp: MDP, states: Array, worth: float) -> MDP:
    """With these states made terminal."""
    counts, worths = np.where(states, 0, np.diff(mdp.first_pair)), np.where(states, worth, mdp.terminal_reward)
    return regrouped(mdp, np.flatnonzero(~states[mdp.state_codes()]), counts, np.arange(mdp.n_states), worths)


def value_range(mdp: MDP) -> tuple[float, float]:
    """Bounds on the total of any policy that ends, which may be infinite.

    If payoffs of one sign come only with a chance of ending, as for reaching a goal, they are a kind of terminal worth.
    """
    if mdp.n_pairs == 0 or (mdp.reward < 0).all() or (mdp.reward > 0).all():  # spares most models the passes below
        worth = mdp.terminal_reward[mdp.terminal]
        return -math.inf if (mdp.reward < 0).any() else worth.min(), math.inf if (mdp.reward > 0).any() else worth.max()
    P, idle = mdp.P, mdp.terminal & (mdp.terminal_reward == 0)
    stops = (mdp.reward == 0) & (P @ ~idle == 0)
    ends = np.bincount(mdp.state_codes(), ~stops, mdp.n_states) == 0  # terminal, or able only to stop for nothing
    chance, payoff = P @ ends.astype(float), mdp.reward + P @ mdp.terminal_reward
    size = np.abs(mdp.reward) + P @ np.abs(mdp.terminal_reward) + mdp.cancelled_reward * (chance > 0)
    doubt = size * (mdp.row_survey.longest + _OTHER_ROUNDINGS) * _SAFETY * UNIT
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return float(np.nanmin((payoff - doubt) / chance)), float(np.nanmax((payoff + doubt) / chance))


class Collapsed:
    """The model with each of some sets of states made into one, which has the actions that are not within the set.

    If it `may_stop`, it has one more: to end, for nothing.
    """

    def __init__(self, mdp: MDP, sets: Components | None, *, may_stop: bool) -> None:
        self._original, self.mdp, self._sets = mdp, mdp, sets if sets and sets.count else None
        self._merged: Ints | slice = slice(None)
        if sets is None or not sets.count:
            return
        first_members = np.unique(sets.label, return_index=True)[1][-sets.count :]
        leader = np.where(sets.label < 0, np.arange(mdp.n_states), first_members[sets.label])
        leaders, self._merged = np.unique(leader, return_inverse=True)

        # A pair within each set is turned into its stop, by sending it to a new terminal state.
        owner, kept, inner = mdp.state_codes(), ~sets.inner, np.flatnonzero(sets.inner)
        kept[inner[np.unique(sets.label[owner[inner]], return_index=True)[1]]] = may_stop
        self.pairs = np.flatnonzero(kept)[np.argsort(self._merged[owner[kept]], kind="stable")]
        counts = np.bincount(self._merged[owner[kept]], minlength=len(leaders) + 1)
        smaller = regrouped(mdp, self.pairs, counts, self._merged, np.r_[mdp.terminal_reward[leaders], 0.0])
        successor = smaller.rows.successor.copy()
        successor[np.repeat(sets.inner[self.pairs], smaller.rows.lengths())] = len(leaders)
        self.mdp = dataclasses.replace(smaller, rows=smaller.rows._replace(successor=frozen(successor)))

    def contracted(self, values: Floats) -> Floats:
        merged = np.zeros(self.mdp.n_states)
        merged[self._merged] = values
        return merged

    def expanded(self, values: Floats) -> Floats:
        return values[self._merged]

    def label_of(self, state: int) -> Any:
        """That of a state which became this one."""
        return self._original.state_labels[np.argmax(self.expanded(np.arange(self.mdp.n_states)) == state)]

    def policy(self, choice: Ints) -> Ints:
        """In the original model: the states of a set make their way to the one whose action was chosen."""
        if self._sets is None:
            return choice
        mdp, acting = self._original, ~self.mdp.terminal
        chosen = self.pairs[(self.mdp.first_pair[:-1] + choice)[acting]]
        owners, goals = mdp.first_pair.searchsorted(chosen, side="right") - 1, mdp.terminal.copy()
        goals[owners] = True
        pair = ways_to(mdp, self._sets.inner, goals)
        pair[owners] = chosen
        return np.where(mdp.terminal, -1, pair - mdp.first_pair[:-1]).astype(np.int32)


def without_plateaus(mdp: MDP, values: Floats, height: float) -> Collapsed:
    """The sets are joined by pairs that cost next to nothing and keep the value within `height`. No value falls."""
    from scipy.sparse import coo_array, csgraph

    level = np.where(mdp.terminal, np.nan, values)
    pair, owner = np.repeat(np.arange(mdp.n_pairs), mdp.rows.lengths()), mdp.state_codes()
    possible = mdp.rows.probability > 0
    pair, target = pair[possible], mdp.rows.successor[possible].astype(np.int64)

    def joined_by(inner: Array) -> Collapsed:
        ends = owner[pair[inner[pair]]], target[inner[pair]]
        graph = coo_array((np.ones(len(ends[0])), ends), (mdp.n_states,) * 2)
        label = csgraph.connected_components(graph, directed=False)[1]
        used, merged = np.unique(label[owner[inner]]), np.full(mdp.n_states, -1)
        merged[used] = np.arange(len(used))
        return Collapsed(mdp, Components(merged[label], inner), may_stop=False)

    free = (-height <= mdp.reward) & (mdp.reward <= 0)
    inner = free.copy()
    inner[pair[~(np.abs(level[owner[pair]] - level[target]) <= height)]] = False
    if not inner.any():
        return Collapsed(mdp, None, may_stop=False)
    first = joined_by(inner)  # which may close new cycles; they join too
    inner[first.pairs[end_components(first.mdp, free[first.pairs]).inner]] = True
    return joined_by(inner)
