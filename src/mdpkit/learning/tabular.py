"""Q-learning with a table, on samples drawn from a stored model's rows."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, pick
from mdpkit.policy.exploration import Exploration, Explorations
from mdpkit.runtime.jit import ONE, Floats, Ints, as_unsigned, inlined, kernel, unsigned
from mdpkit.simulation.episodes import draw_uniform

_CHUNK = 4_000_000  # updates between returns to Python, where Ctrl-C is seen; only speed rests on it
_PAIR, _OUTCOME, _ACTION = range(3)  # the random draws of one update


class Settings(NamedTuple):
    enhanced: bool
    renew: float
    """J and μ are renewed in a state after this many updates for each of its actions."""
    batch: int
    delay: int
    in_turn: bool
    seed: int


class Tables(NamedTuple):
    q: Floats
    updates: Ints
    """By pair."""
    stop: Floats
    """J"""
    greedy: Ints
    """μ, as a pair."""
    until_renewal: Floats
    waiting_pair: Ints
    """Update t waits in entry t modulo the length, until its batch is complete and its delay is over."""
    waiting_target: Floats


class TabularLearner:
    """Q(i, u) ← (1 - γ)·Q(i, u) + γ·(g + α·y), where y is max Q(j, ·) by Watkins' rule and max(J(j), Q(j, v)) by the
    enhanced one, with v drawn from ν.
    """

    def __init__(self, settings: Settings, step_size: Any, exploration: Any) -> None:
        self._settings, self._exploration = settings, exploration
        self._given_step_size = step_size
        self.done = 0
        self.tables: Tables

    def use(self, mdp: MDP, states: Labels, carried: Ints | None) -> None:
        """Go on with this model. `carried` gives each pair's number in the last one, or -1."""
        self.q = np.zeros(mdp.n_pairs)
        self.updates = np.zeros(mdp.n_pairs, np.int64)  # new rows need large steps again
        if carried is not None and (carried >= 0).any():
            self.q[carried >= 0] = self.tables.q[carried[carried >= 0]]
        room = 1 << (self._settings.batch + self._settings.delay - 1).bit_length()
        self.tables = Tables(
            self.q,
            self.updates,
            stop=mdp.terminal_reward.copy(),
            greedy=np.zeros(mdp.n_states, np.uint64),
            until_renewal=np.zeros(mdp.n_states),
            waiting_pair=np.zeros(room, np.uint64),
            waiting_target=np.zeros(room),
        )
        self._step_size = _schedule(self._given_step_size, mdp.discount)
        self._nu = Explorations(mdp, self._exploration)
        first_pair = as_unsigned(mdp.first_pair)
        self._model = first_pair, mdp.state_codes().astype(np.uint32), mdp.rows, mdp.reward, mdp.discount
        _renew_all(first_pair, self._settings.renew, self.tables)
        self._applied = self.done

    def advance(self, updates: int) -> None:
        end, counts = self.done + updates, self.tables.updates
        while self.done < end and len(counts):
            n = min(end - self.done, max(_CHUNK, 4 * len(counts)), self._nu.steady_for(self.done))
            # Step sizes are tabulated for the counts of updates that a pair is likely to reach in this chunk.
            least = int(counts.min())
            most = int(counts.max()) + 4 * (n + len(self.tables.waiting_pair)) // len(counts) + 100
            sizes = self._step_size(np.arange(least + 1, most + 1))
            arguments = self._settings, self._nu.at(self.done), least, sizes, self.tables
            self._applied = _learn(self.done, self.done + n, self._applied, self._model, *arguments)
            self.done += n


def _schedule(step_size: Any, discount: float) -> Callable[[Ints], Floats]:
    """γ for a pair's nth update. The default is Wainwright's (2019) rescaled linear step."""
    if step_size is None:
        return lambda n: 1 / (1 + (1 - discount) * (n - 1))

    def checked(n: Ints) -> Floats:
        sizes: Any = step_size(n) if callable(step_size) else step_size
        is_numeric = isinstance(sizes, numbers.Real | np.ndarray)
        if not (is_numeric and np.all((sizes > 0) & (sizes <= 1))):
            raise ValueError("step_size must be above 0 and at most 1, or a function that gives such for n from 1 up.")
        return np.array(np.broadcast_to(np.asarray(sizes), n.shape), float)

    return checked


@inlined
def _renew(state: int, first_pair: Ints, renew: float, tables: Tables) -> None:
    own, others = first_pair[state], first_pair[state + ONE]
    best, choice = tables.q[own], own
    for pair in range(own + ONE, others):
        if tables.q[pair] > best:
            best, choice = tables.q[pair], pair
    tables.stop[state], tables.greedy[state], tables.until_renewal[state] = best, choice, renew * (others - own)


@kernel
def _renew_all(first_pair: Ints, renew: float, tables: Tables) -> None:
    for state in range(unsigned(len(tables.stop))):
        if first_pair[state] < first_pair[state + ONE]:
            _renew(state, first_pair, renew, tables)


@inlined
def _worth(state: int, first_pair: Ints, settings: Settings, nu: Exploration, t: int, tables: Tables) -> float:
    """Of the next state."""
    own, others, q = first_pair[state], first_pair[state + ONE], tables.q
    worth: float = tables.stop[state]
    if own == others:
        return worth
    if not settings.enhanced:
        worth = q[own]
        for pair in range(own + ONE, others):
            worth = q[pair] if q[pair] > worth else worth
        return float(worth)
    pair = tables.greedy[state]
    if nu.epsilon > 0:
        uniform = draw_uniform(settings.seed, 0, t, _ACTION) / nu.epsilon
        if uniform < 1:
            if len(nu.weights):
                pair = pick(first_pair, nu.weights, state, uniform)
            else:
                pair = own + unsigned(uniform * (others - own))
    return float(q[pair] if q[pair] > worth else worth)


@kernel
def _learn(
    begin: int,
    end: int,
    applied: int,
    model: tuple[Ints, Ints, Rows, Floats, float],
    settings: Settings,
    nu: Exploration,
    least: int,
    sizes: Floats,
    tables: Tables,
) -> int:
    """Updates `begin` up to `end`. Those before `applied` have been written; returns how far that has come."""
    first_pair, state_of, rows, reward, discount = model
    n_pairs = unsigned(len(reward))
    mask = len(tables.waiting_pair) - 1
    pair = (unsigned(begin) + n_pairs - ONE) % n_pairs
    for t in range(begin, end):
        if settings.in_turn:
            pair = pair + ONE if pair + ONE < n_pairs else unsigned(0)
        else:
            pair = unsigned(draw_uniform(settings.seed, 0, t, _PAIR) * n_pairs)
        outcome = pick(rows.first, rows.probability, pair, draw_uniform(settings.seed, 0, t, _OUTCOME))
        worth = _worth(unsigned(rows.successor[outcome]), first_pair, settings, nu, t, tables)
        tables.waiting_pair[unsigned(t & mask)] = pair
        tables.waiting_target[unsigned(t & mask)] = reward[pair] + discount * worth
        if t + 1 - applied < settings.batch + settings.delay:
            continue
        for due in range(applied, applied + settings.batch):
            ready, target = tables.waiting_pair[unsigned(due & mask)], tables.waiting_target[unsigned(due & mask)]
            size = sizes[unsigned(min(tables.updates[ready] - least, len(sizes) - 1))]
            tables.q[ready] += size * (target - tables.q[ready])
            tables.updates[ready] += 1
            if settings.enhanced:
                state = unsigned(state_of[ready])
                tables.until_renewal[state] -= 1
                if tables.until_renewal[state] <= 0:
                    _renew(state, first_pair, settings.renew, tables)
        applied += settings.batch
    return applied
