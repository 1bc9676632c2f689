"""A few states' transitions, worked out on the CPU without any compiled code."""

import math
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import actions_at, outcomes_of
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import LatticeLabels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Floats, Ints


class Pair(NamedTuple):
    reward: float
    successors: Ints
    probabilities: Floats


def pairs_at(model: Model | MDP, states: Labels, position: int) -> list[Pair]:
    """Those of a state that are not forbidden."""
    if isinstance(model, MDP):
        first, successor, probability = model.rows
        pairs = range(*model.first_pair[position : position + 2])
        spans = [slice(first[pair], first[pair + 1]) for pair in pairs]
        return [
            Pair(model.reward[pair], successor[row], probability[row]) for pair, row in zip(pairs, spans, strict=True)
        ]
    state, rewards, rows = states[position], [], []
    following: list[Any] = []
    for action in actions_at(model, state):
        chances, reached, payoffs = zip(*(x for x in outcomes_of(model, state, action) if x[0] > 0), strict=True)
        probabilities = np.array(chances, float) / math.fsum(chances)
        reward = signed(math.fsum(probabilities * np.array(payoffs, float)), model.sense)
        if reward > -math.inf:
            rewards.append(reward)
            rows.append(probabilities)
            following += reached
    successors = np.split(_positions(states, following), np.cumsum(list(map(len, rows)), dtype=int))
    return list(map(Pair, rewards, successors, rows))


def _positions(states: Labels, labels: list[Any]) -> Ints:
    """A grid finds an array of ints far more quickly than one of objects."""
    if isinstance(states, LatticeLabels) and labels:
        return states.positions(np.array(labels, np.int64))
    return states.positions(np.fromiter(labels, object, len(labels)))
