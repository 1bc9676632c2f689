"""The smoothed ALP (Desai, Farias and Moallemi, 2012): min g'r subject to Ar + slack ≥ b and mean slack ≤ budget.

A state's slack is the greatest of its *options*: 0, and each of its rows' violations. Near the solution, most states'
greatest is plain to see. Keeping only that option makes their slack linear in r, so they merge into the budget's row,
and the program is left with the close calls. Leaving out options only loosens it; so a solution at which no missing
option is the greatest solves the whole. A sample of the states, solved in the same way, shows which calls are close.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mdpkit.approximation.generation import TOLERANCE, IllConditionedError, Optimum, excess, spread
from mdpkit.approximation.interior import Budgeted, solve_budgeted
from mdpkit.features.basis import Matrix
from mdpkit.runtime.jit import Array, Floats, Ints

_SAMPLED_SHARE = 0.25  # of the states; only speed rests on it
_CLOSE_CALLS = 8  # times √(states · weights), the rate at which a sample's mistakes grow; only speed rests on it
_PULL = 1e-8  # towards the last solution, to keep Newton's equations regular; it is undone by moving on
_MOST_MOVES = 30  # of that centre, before the program counts as ill-conditioned


class Smoothed(NamedTuple):
    A: Matrix
    b: Floats
    state: Ints
    """Of each row, in order. Each state has a row."""
    shares: Floats
    """Of each state in the mean. A state with none gets no slack."""
    budget: float
    bounding: Array
    """A mask of states whose rows are enough to bound the program."""

    def sample(self) -> "Smoothed":
        """States with large shares are all kept. Those drawn from the rest stand for the others."""
        large = self.shares > self.shares.mean() / _SAMPLED_SHARE
        chosen = large | self.bounding
        chosen[spread(len(chosen), int(_SAMPLED_SHARE * len(chosen)))] = True
        rows = np.flatnonzero(chosen[self.state])
        shares = np.where(large, self.shares, self.shares / _SAMPLED_SHARE)
        state = (chosen.cumsum() - 1)[self.state[rows]]
        return Smoothed(self.A[rows], self.b[rows], state, shares[chosen], self.budget, self.bounding[chosen])


def solve_smoothed(
    lp: Smoothed, g: Floats, start: Floats, rotation: Matrix, unit: float, rough: bool = False
) -> Optimum:
    """From the solution without slack. Slack opens no new way to go on for ever, so the program is bounded."""
    reach = int(_CLOSE_CALLS * math.sqrt(len(lp.shares) * len(g))) + 1000
    if len(lp.b) > 2 * reach and len(lp.shares) > 50 * len(g):
        start = solve_smoothed(lp.sample(), g, start, rotation, unit, rough=True).weights
    options = _Options(lp, rotation, max(unit, lp.budget) if lp.b.any() else lp.budget)
    order, kept = options.by_closeness(start)
    kept[order[:reach]] = True
    pull, moves = _PULL, 0
    while moves < _MOST_MOVES:
        found, distance = options.solve(kept, g, start, pull)
        missed = options.missed(kept, found.weights)
        if len(missed) > reach:  # the solution is far off, and says little
            reach *= 2
            kept[order[:reach]] = True
        elif rough and len(missed) < reach // 100:
            return found
        elif len(missed):
            kept[missed] = True
            start = found.weights
        elif pull * distance < TOLERANCE:
            return found
        else:
            start, pull, moves = found.weights, pull / (10 if moves else 1), moves + 1
    raise IllConditionedError


class _Options:
    """Numbered as the rows, and then each state's 0."""

    def __init__(self, lp: Smoothed, rotation: Matrix, unit: float) -> None:
        self._lp, self._rotation, self._unit = lp, rotation, unit
        n = len(lp.shares)
        self._first = np.searchsorted(lp.state, np.arange(n))
        self._state = np.r_[lp.state, np.arange(n)]
        self._soft = lp.shares > 0

    def by_closeness(self, weights: Floats) -> tuple[Ints, Array]:
        """The options that are not the greatest, closest first; and a mask of those that are."""
        lp, values = self._lp, self._values(weights)
        greatest = self._greatest(values)
        kept = np.zeros(len(values), bool)
        kept[np.where(self._soft, greatest, len(lp.b) + np.arange(len(greatest)))] = True
        rows = lp.A[self._first] @ self._rotation
        sizes = np.sqrt((rows * rows).sum(axis=1)) + TOLERANCE
        gaps = ((values[greatest] * self._soft)[self._state] - values) / sizes[self._state]
        gaps[(gaps == 0) & self._soft[self._state]] = np.inf  # the greatest, and copies of it
        return gaps.astype(np.float32).argsort(), kept

    def missed(self, kept: Array, weights: Floats) -> Ints:
        """The options that are the greatest of their states, by some margin over the ones kept."""
        values = self._values(weights)
        greatest, among_kept = self._greatest(values), np.full(len(self._first), -np.inf)
        np.maximum.at(among_kept, self._state[kept], values[kept])
        missed: Ints = greatest[values[greatest] > among_kept + TOLERANCE * self._unit]
        return missed

    def solve(self, kept: Array, g: Floats, centre: Floats, pull: float) -> tuple[Optimum, float]:
        """The program with these options alone, and how far from `centre` its solution lies, in scaled weights."""
        lp, rotation, unit = self._lp, self._rotation, self._unit
        m = len(lp.b)
        options = np.flatnonzero(kept & np.r_[np.ones(m, bool), self._soft])
        state = self._state[options]
        contested = self._soft & (np.bincount(state, minlength=len(self._soft)) > 1)
        count = np.count_nonzero(self._soft)
        factors = np.where(self._soft, lp.shares * count, 1.0)[state]
        real = options < m
        pick = sparse.csr_array((factors[real], (np.flatnonzero(real), options[real])), (len(options), m))
        own = (contested | ~self._soft)[state]
        rows, merged = pick[own], (~own) @ pick
        A, saving = rows @ lp.A, merged @ lp.A
        b = (rows @ lp.b - A @ centre) / unit
        budget = (lp.budget * count - merged @ lp.b + saving @ centre) / unit
        E = sparse.eye_array(len(contested), format="csr")[state[own]][:, contested]
        target = g @ rotation
        scale = float(np.abs(target).max()) / count
        reduced = Budgeted(target / scale, pull * count, A @ rotation, E, b, float(budget), saving @ rotation)
        x, duals = solve_budgeted(reduced)
        found = Optimum(centre + rotation @ x * unit, (duals[:-1] @ rows + duals[-1] * merged) * scale)
        return found, float(np.abs(x).max())

    def _values(self, weights: Floats) -> Floats:
        return np.concatenate([excess(self._lp.b, self._lp.A, weights, 0.0), np.zeros(len(self._first))])

    def _greatest(self, values: Floats) -> Ints:
        m = len(self._lp.b)
        tops = np.maximum.reduceat(values[:m], self._first)
        rows = np.flatnonzero(values[:m] == tops[self._lp.state])
        return np.where(tops > 0, rows[np.searchsorted(rows, self._first)], m + np.arange(len(tops)))
