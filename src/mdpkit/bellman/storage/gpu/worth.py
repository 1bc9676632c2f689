"""Whether a GPU should be quicker than the CPU, which is judged without starting it."""

from mdpkit.bellman.storage.gpu.probe import pairs_at
from mdpkit.compiler.diagnose import evenly_spread
from mdpkit.compiler.tabulate import Size
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import MAX_GRID
from mdpkit.model.mdp import MDP

# Only speed rests on these.
_LEAST_STATES = 100_000  # a thread takes a state, and fewer leave most of the card idle
_LEAST_OUTCOMES = 30_000_000  # of functions; with fewer, the CPU is done before the card has started
_LEAST_TRANSITIONS = 300_000_000  # of a stored model, which must be copied to the card
_NEIGHBOURS, _MOST_STEPS = 1000, 15  # a lattice of two dimensions needs 22 steps to reach so many, and one of three 9
_STARTS = 3


def suits_a_gpu(model: Model | MDP) -> bool:
    if isinstance(model, MDP):
        states, is_large = model.state_labels, model.n_transitions >= _LEAST_TRANSITIONS
    elif model.grid is not None and _LEAST_STATES <= model.grid_size() <= MAX_GRID:
        states = model.listed_grid()
        is_large = Size.of(model, states).outcomes >= _LEAST_OUTCOMES
    else:
        return False
    starts = (evenly_spread(_STARTS) * len(states)).astype(int).tolist()
    return is_large and len(states) >= _LEAST_STATES and any(_spreads(model, states, start) for start in starts)


def _spreads(model: Model | MDP, states: Labels, start: int) -> bool:
    """Whether a few steps reach many states.

    If not, as in a long queue or a maze, values must travel far. The CPU carries them there in one sweep, taking the
    states in order, where a GPU moves them one step at a time.
    """
    reached, latest = {start}, [start]
    for _ in range(_MOST_STEPS):
        sources, latest = latest, []
        for position in sources:
            new = {x for pair in pairs_at(model, states, position) for x in pair.successors.tolist()} - reached
            reached |= new
            latest += new
            if len(reached) >= _NEIGHBOURS:
                return True
    return False
