"""A few states' transitions, worked out on the CPU in plain Python."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mdpkit.bellman.storage.gpu.worth import positions_in
from mdpkit.compiler.diagnose import actions_at, step_outcomes
from mdpkit.compiler.gpu.survey import Pass, Surveyed
from mdpkit.compiler.primitives import PointIndex, conform, locate, read
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Floats, Ints, kernel

Outcomes = list[tuple[float, Any, float]]


class Pair(NamedTuple):
    probabilities: Floats
    successors: Ints
    reward: float
    largest_payoff: float
    """In size, of any one outcome."""


def stored_pairs(mdp: MDP, position: int) -> list[Pair]:
    first, successor, probability = mdp.rows
    pairs = []
    for pair in range(*mdp.first_pair[position : position + 2]):
        row = slice(first[pair], first[pair + 1])
        pairs.append(Pair(probability[row], successor[row], mdp.reward[pair], 0.0))
    return pairs


def recomputed_pairs(model: Surveyed, own: Pass, position: int) -> list[Pair] | None:
    """Through the steps of one pass, without the forbidden ones.

    None if a state part-way through the period is not in the list, since Python and compiled code differ in a last bit.
    """
    state, pairs = own.source.label(position), []
    actions = actions_at(model.source, state) if own.steps.start == 0 else [None]
    rows = [row for action in actions if (row := _paths(model.source, own.steps, state, action))]
    following = [outcome[1] for row in rows for outcome in row]
    if own.target.kind == "state":
        successors = positions_in(model.state_labels, following)
    else:
        successors = np.empty(len(following), np.int64)
        _locate_all(own.target.index, model.runner.column_of(own.target.kind, following), successors)
        if (successors < 0).any():
            return None
    for row in rows:
        probabilities, _, rewards = zip(*row, strict=True)
        reward = math.fsum(np.multiply(probabilities, rewards))
        pairs.append(Pair(np.array(probabilities), successors[: len(row)], reward, max(map(abs, rewards))))
        successors = successors[len(row) :]
    return pairs


def _paths(model: Model, steps: range, state: Any, action: Any) -> Outcomes:
    """The probability, the last state and the reward of each. There are none if a payoff forbids the action."""
    moves: list[Callable[[Any], Outcomes]] = [partial(step_outcomes, model, step, action=action) for step in steps]
    if steps.stop > len(model.then) and model.moves_onto_grid:
        grid = model.axis_grid
        moves.append(lambda state: [(share, grid[point], 0.0) for share, point in grid.shares(state, clip=True)])
    paths: Outcomes = [(1.0, state, 0.0)]
    for move in moves:
        shorter, paths = paths, []
        for chance, middle, earned in shorter:
            outcomes = [(float(p), following, float(payoff)) for p, following, payoff in move(middle) if p > 0]
            mass = math.fsum(outcome[0] for outcome in outcomes)
            for probability, following, payoff in outcomes:
                if math.isinf(payoff):
                    return []
                reward = earned + signed(payoff, model.sense)
                paths.append((chance * probability / mass, conform(following, None), reward))
    return paths


@kernel
def _locate_all(index: PointIndex, labels: Ints, positions: Ints) -> None:
    for i in range(len(labels)):
        positions[i] = locate(index, read(labels, i, index.low))
