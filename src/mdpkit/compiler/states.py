"""List a model's states: its grid, or all that can be reached from its start."""

from typing import Any

from mdpkit.compiler.diagnose import check_state
from mdpkit.compiler.outcomes import Dynamics, walk
from mdpkit.compiler.primitives import admit, shared, state_at
from mdpkit.compiler.runner import PlainRunner, Runner, run
from mdpkit.compiler.twins import refuse_twins
from mdpkit.errors import TooLargeError
from mdpkit.model.arguments import check_count
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import MAX_GRID, LatticeLabels
from mdpkit.runtime.jit import Ints
from mdpkit.runtime.threads import LARGEST_BLOCK

# Where the search gives up by default. They bound its time and memory on an endless model.
MAX_STATES = 10_000_000
MAX_PLAIN_STATES = 1_000_000

# Only speed rests on these.
_PLAIN_STRIDE = 20_000  # outcomes between looks at whether to compile
_FIRST_ROOM = 4096  # states
_GROWTH = 4

_BYTES_PER_STATE = 64  # the least that any solve needs, for a few vectors of values and a policy


def check_grid_fits(model: Model, memory: float) -> None:
    """Refuse a grid whose states are too many for one process, before anything is allocated for them."""
    size = 0 if model.grid is None else model.grid_size()
    if _BYTES_PER_STATE * size > memory:
        raise _too_large(size, f"too many for the {memory / 1e9:.3g} GB of memory that is available")


def states_of(model: Model, max_states: int | None = None) -> Labels:
    check_max_states(model, max_states)
    return (
        run(model, lambda runner: reachable(runner, max_states), "states")
        if model.grid is None
        else model.listed_grid()
    )


def check_max_states(model: Model, max_states: int | None) -> None:
    check_count("max_states", max_states)
    limit = min(max_states or MAX_GRID, MAX_GRID)
    if model.grid is not None and model.grid_size() > limit:
        raise _too_large(model.grid_size(), f"more than the limit of {limit:,}")


def search_limit(max_states: int | None, *, plain: bool) -> int:
    return min(max_states or (MAX_PLAIN_STATES if plain else MAX_STATES), MAX_GRID)


def endless(limit: int) -> TooLargeError:
    return TooLargeError(
        f"More than {limit:,} states can be reached from the start, so there may be no end to them. "
        "Truncate the model, as by capping a queue's length; approximate it with lralp; or raise max_states=."
    )


def _too_large(size: int, why: str) -> TooLargeError:
    return TooLargeError(f"The grid has {size:,} states, {why}. Make it smaller, or approximate the model with lralp.")


def reachable(runner: Runner, max_states: int | None) -> Labels:
    model = runner.model
    plain = isinstance(runner, PlainRunner)
    limit = search_limit(max_states, plain=plain)
    stride = _PLAIN_STRIDE if plain else LARGEST_BLOCK
    found = runner.column_of("state", model.starts()[0])
    done = 0
    while True:
        count = len(found)
        room = max(count, min(limit, max(_FIRST_ROOM, _GROWTH * count)))
        index = runner.growing_index(found, room)

        def blame(position: int, index: Any = index) -> None:
            check_state(model, runner.label("state", runner.admitted(index, position + 1), position))

        while done < count <= room:
            done, count, work = runner.call(explore, blame, runner.dynamics, index, done, count, room, stride)
            runner.spend(work)
        found = runner.admitted(index, min(count, room))
        if count <= room or runner.may_hold_floats:
            states = runner.encode("state", found, exact=True)[0]
            if not isinstance(states, LatticeLabels):
                refuse_twins(states.array.tolist())
        if count <= room:
            return states
        if room >= limit:
            raise endless(limit)


@shared
def _admit(counts: tuple[int, int], mass: float, probability: float, state: Any, reward: float, place: Any) -> Any:
    index, room = place
    return admit(index, counts[0], room, state), counts[1] + 1


def explore(
    at: Ints, dynamics: Dynamics, index: Any, done: int, count: int, room: int, most_work: int
) -> tuple[int, int, int]:
    """Breadth first, until all is found, the work is spent, or the count passes the room."""
    work = 0
    while done < count and work < most_work:
        at[0] = done
        state = state_at(index, done, dynamics.like)
        for action in dynamics.actions(state, *dynamics.action_args):
            count, work = walk(dynamics, state, action, _admit, (count, work), (index, room)).total
            if count > room:
                return done, count, work
        done += 1
    return done, count, work
