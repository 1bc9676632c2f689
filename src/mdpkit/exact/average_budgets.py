"""Budgets on long-run averages, by column generation (Dantzig and Wolfe).

Priced into the payoffs, the budgets give an ordinary MDP, whose solution joins a list of policies. A small linear
program mixes their long-run occupancies within the budgets, and gives the next prices.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.exact.solve import solve
from mdpkit.methods.mixing_program import MixingProgram
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.policy.reading import policy_rows
from mdpkit.results.solution import Solution
from mdpkit.runtime.jit import Floats, Ints, frozen
from mdpkit.simulation.visits import stationary_distribution

# These decide when to stop. The loss is bounded, and the budgets are checked, afterwards.
_FEASIBLE = 1e-8  # excess, in units of a budget
_GAP = 1e-7  # relative to the gain
_MOST_POLICIES = 500


class Mixture(NamedTuple):
    probabilities: Floats
    """Of each pair's action in its state."""
    prices: Floats
    bound: float
    """On the average reward of any policy within the budgets."""


class _Column(NamedTuple):
    """A policy, by the states that are not terminal."""

    pairs: Ints
    shares: Floats
    figures: Floats
    """Its average reward, and then its use of each budget."""


def best_mixture(mdp: MDP, costs: Floats, limits: Floats, units: Floats) -> Mixture | None:
    """None if no policy keeps within the budgets."""
    program, columns = MixingProgram(limits, units), list[_Column]()
    prices, reward, bound, value = np.zeros(len(limits)), mdp.reward, math.inf, -math.inf
    priced: Solution | None = None
    while len(columns) < _MOST_POLICIES:
        priced = solve(with_rewards(mdp, reward - prices @ costs), criterion="average", initial=priced)
        if reward is mdp.reward:
            bound = min(bound, signed(priced.gain, mdp.sense) + priced.error_bound + prices @ limits)
        column = _column(mdp, priced, costs)
        is_known = any(np.array_equal(column.figures, own.figures) for own in columns)
        if program.feasible and (is_known or bound - value <= priced.loss_bound + _GAP * abs(value)):
            break
        if is_known:
            return None
        columns.append(column)
        program.add(column.figures[0], column.figures[1:])
        weights, excess, prices = _solution(program)
        if not program.feasible and excess.sum() <= _FEASIBLE:
            program.seek_reward(excess)
            weights, _, prices = _solution(program)
        reward = mdp.reward if program.feasible else np.zeros(mdp.n_pairs)
        value = weights @ [own.figures[0] for own in columns]
    return Mixture(_mixed(mdp, columns, weights), prices, bound) if program.feasible else None


def with_rewards(mdp: MDP, reward: Floats) -> MDP:
    largest = float(np.abs(reward).max(initial=0))
    return dataclasses.replace(mdp, reward=frozen(reward), largest_reward=largest, own_payoffs=None)


def long_run_shares(mdp: MDP, policy: Any) -> Floats:
    start = np.full(mdp.n_states, 1 / mdp.n_states) if mdp.start is None else None
    shares: Floats = stationary_distribution(mdp, policy, start=start)
    return shares


def _column(mdp: MDP, priced: Solution, costs: Floats) -> _Column:
    pairs = policy_rows(mdp, priced).successor.astype(np.int64)
    shares = long_run_shares(mdp, priced)[~mdp.terminal]
    return _Column(pairs, shares, np.r_[shares @ mdp.reward[pairs], costs[:, pairs] @ shares])


def _solution(program: MixingProgram) -> tuple[Floats, Floats, Floats]:
    if (found := program.solution()) is None:
        raise ModelError("The budgets and the payoffs are too far apart in size to be weighed. Rescale them.")
    return found


def _mixed(mdp: MDP, columns: list[_Column], weights: Floats) -> Floats:
    """The policy with the mixture's occupancy. Where that is 0, it acts as the weightiest policy does."""
    heaviest = columns[weights.argmax()]
    visits = sum(weight * own.shares for weight, own in zip(weights, columns, strict=True) if weight)
    visited = np.asarray(visits) > np.finfo(float).tiny
    probabilities = np.zeros(mdp.n_pairs)
    probabilities[heaviest.pairs[~visited]] = 1
    for weight, own in zip(weights, columns, strict=True):
        if weight:
            probabilities[own.pairs[visited]] += weight * own.shares[visited] / np.asarray(visits)[visited]
    return probabilities
