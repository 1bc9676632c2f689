"""The plain backup of a stored model, and what the cleverer ones have in common with it."""

import math
from typing import NamedTuple

from mdpkit.bellman.operator import Backup
from mdpkit.bellman.storage.stored.expectation import SumMode, expect
from mdpkit.bellman.vectors import NOTHING_YET, Tally, tallied
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows
from mdpkit.runtime.hardware import AHEAD, short_loop
from mdpkit.runtime.jit import ONE, Floats, Ints, as_unsigned, kernel, unsigned
from mdpkit.runtime.threads import Blocks

Tallies = list[tuple[Tally, Tally]]
"""Of Tv - v and of Tv, for each block."""


class Pairs(NamedTuple):
    """What a backup reads of a model, besides its rows."""

    first_pair: Ints
    reward: Floats
    terminal_reward: Floats
    discount: float


class PlainBackups:
    """Read every row."""

    def __init__(self, mdp: MDP, threads: int | None) -> None:
        self.blocks = Blocks(mdp.n_states, mdp.n_transitions, threads, mdp.state_at)
        self._pairs = Pairs(as_unsigned(mdp.first_pair), mdp.reward, mdp.terminal_reward, mdp.discount)
        self._rows = mdp.rows

    def run(self, sum_mode: SumMode | None, times: int, v: Floats, out: Floats, policy: Ints) -> Tallies:
        return self.blocks.run(_backup, *self._pairs, *self._rows, sum_mode, times, v, out, policy)

    def repeats(self, wanted: int) -> int:
        """How many backups, up to `wanted`, one `run` may make."""
        return self.blocks.repeats(wanted) if type(self) is PlainBackups else 1

    def record(self, backup: Backup) -> None:
        """Take note of what `run` gave."""


@kernel
def q_factors(
    begin: int, end: int, reward: Floats, discount: float, rows: Rows, sum_mode: SumMode | None, v: Floats, q: Floats
) -> None:
    first, successor, probability = rows
    for pair in range(unsigned(begin), unsigned(end)):
        k = unsigned(first[pair])
        future = expect(k, unsigned(first[pair + ONE]), k + AHEAD, successor, probability, v, sum_mode)
        q[pair] = reward[pair] + discount * future


@kernel
def _backup(
    begin: int,
    end: int,
    first_pair: Ints,
    reward: Floats,
    terminal_reward: Floats,
    discount: float,
    first: Ints,
    successor: Ints,
    probability: Floats,
    sum_mode: SumMode | None,
    times: int,
    v: Floats,
    out: Floats,
    policy: Ints,
) -> tuple[Tally, Tally]:
    """out ← Tv. With all states in one block, `times` may be any odd number: v and out then swap roles each time."""
    change = extent = NOTHING_YET
    for _ in range(times):
        change = extent = NOTHING_YET
        for state in range(unsigned(begin), unsigned(end)):
            own, others = first_pair[state], first_pair[state + ONE]
            best, choice = (-math.inf, own) if own < others else (terminal_reward[state], own - ONE)
            stop = unsigned(first[own])
            for pair in range(own, others):
                short_loop()
                k, stop = stop, unsigned(first[pair + ONE])
                q = reward[pair] + discount * expect(k, stop, k + AHEAD, successor, probability, v, sum_mode)
                if q > best:
                    best, choice = q, pair
            out[state], policy[state] = best, choice - own
            change, extent = tallied(change, best - v[state]), tallied(extent, best)
        v, out = out, v
    return change, extent
