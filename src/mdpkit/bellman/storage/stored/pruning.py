"""Skip the actions that cannot be best (after Hastings, 1976).

Since a pair's Q-factor was last computed, it can have risen by at most α times the largest rise of any value. If that
leaves it below the state's incumbent action, its row need not be read. The backup is the same as a full one.
"""

import math
from collections.abc import Callable

import numpy as np

from mdpkit.bellman.operator import Backup, Rounding
from mdpkit.bellman.storage.stored.backups import Pairs, PlainBackups, Tallies
from mdpkit.bellman.storage.stored.chain import StoredChain
from mdpkit.bellman.storage.stored.expectation import SumMode, expect, rows_ahead
from mdpkit.bellman.vectors import NOTHING_YET, Tally, tallied
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows
from mdpkit.runtime.hardware import AHEAD, prefetch, short_loop
from mdpkit.runtime.jit import ONE, Floats, Ints, kernel, unsigned
from mdpkit.runtime.memory import empty, fits
from mdpkit.runtime.rounding import UNIT

# Soundness rests on these: together they make the margin several times any backup's rounding.
_SAFETY = 8
_OTHER_ROUNDINGS = 16  # of a Q-factor and its ceiling, besides those of the row's sum

# Only speed rests on these.
_SHORTEST_ROW = 8  # shorter rows are read as quickly as they are ruled out
_LEAST_WORK = 200_000  # transitions
_BATCH = 2000  # rivals to gather before their rows are read


def pays(mdp: MDP) -> bool:
    long_enough = mdp.n_transitions >= max(_SHORTEST_ROW * mdp.n_pairs, _LEAST_WORK)
    return long_enough and mdp.n_pairs >= 2 * mdp.n_states and fits(4 * mdp.reward.nbytes)


class PrunedBackups(PlainBackups):
    """The incumbents' rows are read from the chain, where they lie side by side."""

    def __init__(self, mdp: MDP, threads: int | None, chain: Callable[[], StoredChain], rounding: Rounding) -> None:
        super().__init__(mdp, threads)
        self._chain, self._cancelled = chain, rounding.cancelled_reward
        self._margin = _SAFETY * ((rounding.depth + _OTHER_ROUNDINGS) * UNIT + rounding.mass)
        self._ceiling, self._rise = empty(mdp.n_pairs), 0.0  # their sum is at least each pair's exact Q-factor
        self._rivals, self._ahead = empty((mdp.n_pairs, 2), np.uint64), rows_ahead(mdp)
        self._last: Backup | None = None

    def run(self, sum_mode: SumMode | None, times: int, v: Floats, out: Floats, policy: Ints) -> Tallies:
        last = self._last
        if last is None:
            tallies = self.blocks.run(_start, self._pairs, self._margin, self._ceiling, out, policy)
            if not v.any():
                return tallies
            source, incumbents, size = np.zeros(len(v)), policy.copy(), 0.0
        else:
            source, incumbents, size = last.source, last.policy, last.extent.largest + last.change.largest
        chain = self._chain()
        moved = chain.space.range_of_difference(v, source)
        size += moved.largest + abs(self._rise) + self._cancelled
        self._rise += self._pairs.discount * moved.high + self._margin * size
        chain.follow(incumbents)
        chain.expect(sum_mode, v, out)
        ceilings = self._ceiling, self._rise, self._margin, incumbents, self._rivals, self._ahead
        return self.blocks.run(_backup, self._pairs, self._rows, sum_mode, *ceilings, v, out, policy)

    def record(self, backup: Backup) -> None:
        self._last = backup


@kernel
def _start(
    begin: int, end: int, pairs: Pairs, margin: float, ceiling: Floats, out: Floats, policy: Ints
) -> tuple[Tally, Tally]:
    """The backup of v = 0, which needs no rows."""
    first_pair, reward, terminal_reward, _ = pairs
    extent = NOTHING_YET
    for state in range(unsigned(begin), unsigned(end)):
        own, others = first_pair[state], first_pair[state + ONE]
        best, choice = (-math.inf, own) if own < others else (terminal_reward[state], own - ONE)
        for pair in range(own, others):
            short_loop()
            ceiling[pair] = reward[pair] + margin * abs(reward[pair])
            if reward[pair] > best:
                best, choice = reward[pair], pair
        out[state], policy[state] = best, choice - own
        extent = tallied(extent, best)
    return extent, extent


@kernel
def _backup(
    begin: int,
    end: int,
    pairs: Pairs,
    rows: Rows,
    sum_mode: SumMode | None,
    ceiling: Floats,
    rise: float,
    margin: float,
    incumbents: Ints,
    rivals: Ints,
    ahead: int,
    v: Floats,
    out: Floats,
    policy: Ints,
) -> tuple[Tally, Tally]:
    """`out` comes with the incumbents' expectations. Their rivals are listed first, so rows can be fetched early."""
    first_pair, reward, terminal_reward, discount = pairs
    first, successor, probability = rows
    change = extent = NOTHING_YET
    state, stop, lead = unsigned(begin), unsigned(end), unsigned(ahead)
    bottom = first_pair[begin]  # this block's own stretch of `rivals` begins here
    while state < stop:
        batch, top = state, bottom
        while state < stop and top - bottom < _BATCH:
            own, others = first_pair[state], first_pair[state + ONE]
            best, policy[state] = terminal_reward[state], incumbents[state]
            if own < others:
                prefetch(reward, own + AHEAD)
                prefetch(ceiling, own + AHEAD)
                held = own + unsigned(incumbents[state])
                best = reward[held] + discount * out[state]
                ceiling[held] = -math.inf  # so that it is not its own rival
                for pair in range(own, others):
                    short_loop()
                    rivals[top, 0], rivals[top, 1] = pair, state
                    top += unsigned(ceiling[pair] + rise >= best)
                ceiling[held] = best + margin * abs(best) - rise
            out[state] = best
            state += ONE
        for i in range(bottom, top):
            pair, owner = rivals[i, 0], rivals[i, 1]
            low, high = unsigned(first[pair]), unsigned(first[pair + ONE])
            prefetch(first, rivals[min(i + lead + lead, top - ONE), 0])
            later = unsigned(first[rivals[min(i + lead, top - ONE), 0]])
            q = reward[pair] + discount * expect(low, high, later, successor, probability, v, sum_mode)
            choice = unsigned(pair - first_pair[owner])
            ceiling[pair] = q + margin * abs(q) - rise
            if q > out[owner] or (q == out[owner] and choice < unsigned(policy[owner])):
                out[owner], policy[owner] = q, choice
        for done in range(batch, state):
            change, extent = tallied(change, out[done] - v[done]), tallied(extent, out[done])
    return change, extent
