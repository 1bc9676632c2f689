"""The sweeps of enhanced policy iteration (Bertsekas and Yu, 2012) on a stored model, with rewards for their costs.

The paper's mapping is F(Q) = r + αPW, where W(j) = Σ ν(v|j)·max(J(j), Q(j, v)) is the worth of reaching j with the
option to stop for J(j). The kernels keep W, an entry per state, and never need a table of Q.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.bellman.operator import Range
from mdpkit.bellman.storage.stored.backups import Pairs
from mdpkit.bellman.storage.stored.expectation import expect
from mdpkit.bellman.vectors import NOTHING_YET, Tally, range_of, tallied
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows
from mdpkit.policy.exploration import Exploration
from mdpkit.runtime.hardware import AHEAD
from mdpkit.runtime.helpers import side_by_side
from mdpkit.runtime.jit import ONE, Floats, Ints, as_unsigned, inlined, kernel, unsigned
from mdpkit.runtime.threads import Blocks

_WORK_PER_CALL = 100_000  # transitions, which keeps Python out of the way of small models; only speed rests on it

GoesOn = Callable[[float, float, bool], bool]
"""Asked after each round with the largest change in it, the target, and whether it is late."""


class StoppingSweeps:
    def __init__(self, mdp: MDP, threads: int | None) -> None:
        self._mdp = mdp
        self._model: Any = Pairs(as_unsigned(mdp.first_pair), mdp.reward, mdp.terminal_reward, mdp.discount), mdp.rows
        self._blocks = Blocks(mdp.n_states, mdp.n_transitions, threads, mdp.state_at)
        self.actions_per_state = mdp.n_pairs / mdp.n_states

    def exploration(self, given: Any) -> Exploration:
        return Exploration.of(self._mdp, given)

    def sweep(self, stop: Floats, policy: Ints, nu: Exploration, W: Floats, times: int) -> tuple[Floats, Range, int]:
        times, out = self._blocks.repeats(times), np.empty_like(W)
        change = self._blocks.run(_sweep, *self._model, stop, policy, *nu, times, W if times == 1 else W.copy(), out)
        return out, range_of(change), times

    def iterate_freely(self, W: Floats, policy: Ints, sweeps: int, target: float, late: Callable[[], bool]) -> None:
        blocks, stop, policy = self._blocks, W.copy(), policy.copy()
        goes_on, finished = self._referee(W), threading.Event()
        changes = [math.inf] * blocks.threads
        most_rounds = max(1, _WORK_PER_CALL // (blocks.work + 10))

        def work(thread: int) -> None:
            own: Any = blocks.ranges[thread :: blocks.threads]
            rounds = 0
            try:
                while not finished.is_set():
                    rounds = min(rounds + 1, most_rounds)
                    arguments = *self._model, rounds, sweeps, stop, policy, W
                    changes[thread] = max(_improve_and_evaluate(*block, *arguments) for block in own)
                    if thread == 0 and not goes_on(max(changes), target, late()):
                        break
            finally:
                finished.set()

        side_by_side(work, [(thread,) for thread in range(blocks.threads)])

    def _referee(self, W: Floats) -> GoesOn:
        """For one stretch of asynchronous work on W."""
        return lambda change, target, late: change > target and not late


@inlined
def _q(pair: int, rows: Rows, reward: Floats, discount: float, W: Floats) -> float:
    low, high = unsigned(rows.first[pair]), unsigned(rows.first[pair + ONE])
    q: float = reward[pair] + discount * expect(low, high, low + AHEAD, rows.successor, rows.probability, W, None)
    return q


@kernel
def _sweep(
    begin: int,
    end: int,
    pairs: Pairs,
    rows: Rows,
    stop: Floats,
    policy: Ints,
    epsilon: float,
    weights: Floats,
    times: int,
    W: Floats,
    out: Floats,
) -> Tally:
    first_pair, reward, discount = pairs.first_pair, pairs.reward, pairs.discount
    change = NOTHING_YET
    for _ in range(times):
        change = NOTHING_YET
        for state in range(unsigned(begin), unsigned(end)):
            own, others, excess = first_pair[state], first_pair[state + ONE], 0.0
            if own < others and epsilon < 1:
                greedy = _q(own + unsigned(policy[state]), rows, reward, discount, W)
                excess = (1 - epsilon) * max(greedy - stop[state], 0.0)
            for pair in range(own, others if epsilon > 0 else own):
                weight = weights[pair] if len(weights) else 1 / (others - own)
                if weight > 0:
                    excess += epsilon * weight * max(_q(pair, rows, reward, discount, W) - stop[state], 0.0)
            out[state] = stop[state] + excess
            change = tallied(change, out[state] - W[state])
        W, out = out, W
    return change


@kernel
def _improve_and_evaluate(
    begin: int, end: int, pairs: Pairs, rows: Rows, rounds: int, sweeps: int, stop: Floats, policy: Ints, W: Floats
) -> float:
    """The reduced-space form on one block, while other threads write theirs. Returns the last improvement's size."""
    first_pair, reward, discount = pairs.first_pair, pairs.reward, pairs.discount
    largest = 0.0
    for _ in range(rounds):
        largest = 0.0
        for state in range(unsigned(begin), unsigned(end)):
            best = -math.inf
            for pair in range(first_pair[state], first_pair[state + ONE]):
                q = _q(pair, rows, reward, discount, W)
                if q > best:
                    best, policy[state] = q, pair - first_pair[state]
            if best > -math.inf:
                largest = max(largest, abs(best - W[state]))
                stop[state] = W[state] = best
        for sweep in range(sweeps):
            for step in range(end - begin):
                state = unsigned(begin + step if sweep % 2 else end - 1 - step)
                if policy[state] >= 0:
                    going_on = _q(first_pair[state] + unsigned(policy[state]), rows, reward, discount, W)
                    W[state] = max(stop[state], going_on)
    return largest
