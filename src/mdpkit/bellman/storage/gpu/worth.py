"""Whether a GPU should be quicker than the CPU, which is judged without starting it."""

from typing import Any

import numpy as np

from mdpkit.compiler.diagnose import actions_at, evenly_spread, outcomes_of, reached_by
from mdpkit.compiler.tabulate import Size
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import MAX_GRID, LatticeLabels
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Ints

# Only speed rests on these.
_LEAST_STATES = 100_000  # a thread takes a state, and fewer leave most of the card idle
_LEAST_OUTCOMES = 30_000_000  # of functions; with fewer, the CPU is done before the card has started
_LEAST_TRANSITIONS = 300_000_000  # of a stored model, which must be copied to the card
_NEIGHBOURS, _MOST_STEPS = 1000, 15  # a lattice of two dimensions needs 22 steps to reach so many, and one of three 9
_STARTS = 3
_FOLLOWED = 64  # states after each step of a period


def suits_a_gpu(model: Model | MDP) -> bool:
    if isinstance(model, MDP):
        states, is_large = model.state_labels, model.n_transitions >= _LEAST_TRANSITIONS
    elif model.grid is not None and _LEAST_STATES <= model.grid_size() <= MAX_GRID:
        states = model.listed_grid()
        is_large = Size.of(model, states).outcomes >= _LEAST_OUTCOMES
    else:
        return False
    starts = (evenly_spread(_STARTS) * len(states)).astype(int).tolist()
    try:
        return is_large and len(states) >= _LEAST_STATES and any(_spreads(model, states, start) for start in starts)
    except Exception:  # these outcomes are unchecked; the solve will say what is wrong with them
        return False


def _spreads(model: Model | MDP, states: Labels, start: int) -> bool:
    """Whether a few steps reach many states.

    If not, as in a long queue or a maze, values must travel far. The CPU carries them there in one sweep, taking the
    states in order, where a GPU moves them one step at a time.
    """
    reached, latest = {start}, [start]
    for _ in range(_MOST_STEPS):
        sources, latest = latest, []
        for position in sources:
            new = set(_successors(model, states, position).tolist()) - reached
            reached |= new
            latest += new
            if len(reached) >= _NEIGHBOURS:
                return True
    return False


def _successors(model: Model | MDP, states: Labels, position: int) -> Ints:
    if isinstance(model, MDP):
        begin, end = model.rows.first[model.first_pair[position : position + 2]]
        return model.rows.successor[begin:end]
    state = states[position]
    rows = (outcomes_of(model, state, action, _FOLLOWED) for action in actions_at(model, state))
    return positions_in(states, [following for row in rows for following in reached_by(row)])


def positions_in(states: Labels, labels: list[Any]) -> Ints:
    """A grid finds an array of ints far more quickly than one of objects."""
    if isinstance(states, LatticeLabels) and labels:
        return states.positions(np.array(labels, np.int64))
    return states.positions(np.fromiter(labels, object, len(labels)))
