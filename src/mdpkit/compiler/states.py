"""List a model's states: its grid, or all that can be reached from its start."""

from typing import Any

import numpy as np

from mdpkit.compiler.diagnose import check_state
from mdpkit.compiler.primitives import admit, conform, state_at
from mdpkit.compiler.runner import Dynamics, PlainRunner, Runner, run
from mdpkit.errors import TooLargeError
from mdpkit.model.arguments import check_count
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Ints
from mdpkit.runtime.threads import LARGEST_BLOCK

MAX_STATES = 10_000_000
MAX_PLAIN_STATES = 1_000_000
_PLAIN_STRIDE = 20_000  # outcomes between looks at whether to compile
MAX_GRID = 2**31 - 1


def states_of(model: Model, max_states: int | None = None) -> Labels:
    check_count("max_states", max_states)
    max_states = max_states and min(max_states, MAX_GRID)
    if model.grid is None:
        return run(model, lambda runner: _reachable(runner, max_states), "states")
    if model.grid_size() > (limit := max_states or MAX_GRID):
        raise TooLargeError(
            f"The grid has {model.grid_size():,} states, more than the limit of {limit:,}. "
            "Make it smaller, or approximate the model with lralp."
        )
    return model.grid_labels()


def _reachable(runner: Runner, max_states: int | None) -> Labels:
    model, plain = runner.model, isinstance(runner, PlainRunner)
    limit = max_states or (MAX_PLAIN_STATES if plain else MAX_STATES)
    settings = signed(1.0, model.sense), _PLAIN_STRIDE if plain else LARGEST_BLOCK
    found, done = runner.column_of("state", model.starts()[0]), 0
    while True:
        count, room = len(found), max(len(found), min(limit, max(4096, 4 * len(found))))
        index = runner.growing_index(found, room)

        def blame(position: int, index: Any = index) -> None:
            check_state(model, runner.label("state", runner.admitted(index, position + 1), position))

        while done < count <= room:
            done, count, work = runner.call(_explore, blame, runner.dynamics, index, done, count, room, *settings)
            runner.spend(work)
        if count <= room:
            return runner.encode("state", runner.admitted(index, count), exact=True)[0]
        if room >= limit:
            raise TooLargeError(
                f"More than {limit:,} states can be reached from the start, so there may be no end to them. "
                "Truncate the model, as by capping a queue's length; approximate it with lralp; or raise max_states=."
            )
        found = runner.admitted(index, room)


def _explore(
    at: Ints, dynamics: Dynamics, index: Any, done: int, count: int, room: int, sign: float, most_work: int
) -> tuple[int, int, int]:
    """Breadth first, until all is found, the work is spent, or the count passes the room."""
    work = 0
    while done < count and work < most_work:
        at[0] = done
        state = state_at(index, done, dynamics.like)
        for action in dynamics.actions(state, *dynamics.action_args):
            for probability, following, payoff in dynamics.transitions(state, action, *dynamics.extra):
                work += 1
                if probability > 0 and sign * payoff != -np.inf:
                    count = admit(index, count, room, conform(following, dynamics.like))
                    if count > room:
                        return done, count, work
        done += 1
    return done, count, work
