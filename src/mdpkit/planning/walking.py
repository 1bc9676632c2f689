"""The loop that simulates a candidate, under any criterion.

Each run is one long chain that begins anew whenever it ends, and also with probability 1 - α at each step. A discounted
or total value is then the reward per cycle, and a long-run average the reward per step.

Beside the reward it adds up a correction, E[V(next)] - V(state), for some approximate values V. The correction has
mean 0 in the long run whatever V is. The nearer V is to the policy's own values, the more of the reward's noise, and
of the runs' memory of their start, it cancels (Henderson and Glynn, 2002).
"""

from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.outcomes import walk as walk_outcomes
from mdpkit.compiler.primitives import (
    conform,
    has_any,
    hashed,
    locate,
    offers,
    read,
    same,
    shared,
    shared_with_users,
    write,
)
from mdpkit.compiler.steps import sample
from mdpkit.planning.greedy import Values, room_for, value_at
from mdpkit.policy.functions import any_action
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.simulation.episodes import ACTION, OUTCOME, START, draw_uniform

N_SUMS = 9
REWARD, CORRECTION, SQUARES, STEPS, CYCLES, RESTARTS, AGE, LATE, LAST_VALUE = range(N_SUMS)
"""The columns of a run's sums.

CYCLES adds up the chance of each restart, which is steadier than counting the RESTARTS. AGE is the steps of a cycle
that was cut off, LATE the reward in the last third of the steps allowed, and LAST_VALUE is V where the run stopped.
"""

_REMEMBERED = 2**15  # values; only speed rests on it


class Course(NamedTuple):
    seed: int
    steps: int
    most_steps: int
    """A run goes on beyond `steps`, up to this many, to finish its cycle."""
    survival: float
    """α, or 1 without a discount."""
    restarts: bool
    """Whether a run that ends begins anew. Otherwise it earns 0 from then on."""
    corrected: bool
    starts: Array
    cumulative: Floats
    """The starts' probabilities."""
    start_value: float
    """Of V."""
    spacing: int
    """One state of every so many is noted, if any are."""


class Scratch(NamedTuple):
    """One thread's own. Arrays made inside the loop would have their references counted at every step."""

    room: Floats
    keys: Ints
    known: Floats

    @classmethod
    def of(cls, values: Values) -> "Scratch":
        size = 0 if isinstance(values.memo, dict) else _REMEMBERED  # Python's own hashes collide
        return cls(room_for(values), np.zeros(size, np.int64), np.empty(size))


def walk(
    at: Ints,
    dynamics: Dynamics,
    begin: int,
    end: int,
    scratch: Scratch,
    course: Course,
    states: Array,
    exploration: Floats,
    sums: Floats,
    seen: Array,
    values: Values,
    policy: Any,
    policy_args: tuple[Any, ...],
    bounded: bool,
    grid: Any,
) -> None:
    """`states` has where each run stands, and `exploration` its chance of a random action at each step."""
    setting = values.setting
    noted = len(seen) // len(states)
    for run in range(begin, end):
        at[0] = run
        state, own = read(states, run, dynamics.like), sums[run]
        value = recalled(state, values, dynamics, scratch) if course.corrected else 0.0
        for step in range(course.most_steps):
            note = step // course.spacing
            if note < noted and (step - note - run) % course.spacing == 0:  # staggered, lest it keep time with a cycle
                write(seen, run * noted + note, state)
            after, after_value = state, 0.0
            reward = ahead = survival = 0.0
            if has_any(dynamics.actions(state, *dynamics.action_args)):
                survival = course.survival
                uniform = draw_uniform(course.seed, run, step, ACTION)
                if uniform < exploration[run]:
                    action = any_action(state, uniform / exploration[run], dynamics)
                else:
                    uniform = (uniform - exploration[run]) / (1 - exploration[run])
                    action = conform(policy(state, uniform, *policy_args), dynamics.like_action)
                    if not offers(dynamics.actions(state, *dynamics.action_args), action):
                        raise ValueError("an infeasible action")
                uniform = draw_uniform(course.seed, run, step, OUTCOME)
                given = values, dynamics, scratch, course.corrected
                found = sample(dynamics, state, action, add_outcome, (0.0, 0.0), given, uniform)
                after = found.drawn
                reward, ahead = found.total[0] / found.mass, found.total[1] / found.mass
                after_value = recalled(after, values, dynamics, scratch) if course.corrected else 0.0
                if bounded and locate(grid, after) < 0:
                    raise ValueError("off the grid")
                if (
                    course.restarts
                    and survival == 1
                    and reward == 0
                    and same(after, state)
                    and _absorbs(state, dynamics)
                ):
                    survival = 0.0  # as good as terminal
            elif course.restarts:
                reward = setting.worth[locate(setting.ends, state)]
            else:
                own[STEPS] = course.steps
                break

            own[REWARD] += reward
            own[SQUARES] += reward * reward
            own[CORRECTION] += survival * ahead + (1 - survival) * course.start_value - value
            own[CYCLES] += 1 - survival
            own[STEPS] += 1
            own[AGE] += 1
            if 3 * step >= 2 * course.most_steps:
                own[LATE] += reward
            state, value = after, after_value
            restarting = False
            if survival < 1:
                uniform = draw_uniform(course.seed, run, step, START)
                restarting = uniform >= survival
            if restarting:
                state = drawn_start(course.starts, course.cumulative, (uniform - survival) / (1 - survival), dynamics)
                value = recalled(state, values, dynamics, scratch) if course.corrected else 0.0
                own[RESTARTS] += 1
                own[AGE] = 0
            write(states, run, state)
            if restarting and step + 1 >= course.steps:
                break
        own[LAST_VALUE] = value


@shared_with_users
def drawn_start(starts: Array, cumulative: Floats, uniform: float, dynamics: Dynamics) -> Any:
    drawn = int(np.searchsorted(cumulative, uniform, side="right"))
    return read(starts, min(drawn, len(starts) - 1), dynamics.like)


@shared_with_users
def add_outcome(
    sums: tuple[float, float], mass: float, probability: float, state: Any, reward: float, given: Any
) -> Any:
    """Keeps the means of the reward and of V."""
    values, dynamics, scratch, corrected = given
    value = recalled(state, values, dynamics, scratch) if corrected else 0.0
    return sums[0] + probability * reward, sums[1] + probability * value


@shared
def _stays(so_far: bool, mass: float, probability: float, following: Any, reward: float, state: Any) -> Any:
    return so_far and reward == 0 and same(following, state)


@shared_with_users
def _absorbs(state: Any, dynamics: Dynamics) -> bool:
    """Whether every action stays there, and pays nothing."""
    stays = True
    for action in dynamics.actions(state, *dynamics.action_args):
        found = walk_outcomes(dynamics, state, action, _stays, stays, state)
        stays = found.total and not found.forbidden
    return stays


@shared_with_users
def recalled(state: Any, values: Values, dynamics: Dynamics, scratch: Scratch) -> float:
    """`value_at`, through a cache by the state's hash, since runs keep coming back to where they were."""
    room, keys, known = scratch
    if not len(keys):
        return value_at(state, values, dynamics, room)  # type: ignore[no-any-return]
    key = hashed(state) | 1  # never 0, as an empty slot is
    slot = (key >> 16) & (len(keys) - 1)
    if keys[slot] != key:
        keys[slot], known[slot] = key, value_at(state, values, dynamics, room)
    return known[slot]  # type: ignore[no-any-return]
