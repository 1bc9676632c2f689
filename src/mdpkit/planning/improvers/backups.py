"""Runs that are greedy for some values, and note the Bellman residual of each state on their way."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.coordinates import spread
from mdpkit.compiler.outcomes import Dynamics, rescaled_walk
from mdpkit.compiler.primitives import count_of, has_any, read, write
from mdpkit.compiler.runner import Runner
from mdpkit.planning.greedy import Values
from mdpkit.planning.walking import Scratch, add_outcome, drawn_start, recalled
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.threads import LARGEST_BLOCK, Blocks
from mdpkit.simulation.episodes import ACTION, OUTCOME, START, draw_uniform

GREEDY, DIVERTED, ENDED = range(3)
"""How a run goes on from a state: by the best action; by another, or from a new start; or not at all."""


class Backups(NamedTuple):
    """A row for each run, and a column for each step."""

    points: Floats
    residuals: Floats
    sequels: Ints


class _Course(NamedTuple):
    seed: int
    survival: float
    starts: Array
    cumulative: Floats
    """The starts' probabilities."""
    exploration: Floats
    """Each run's chance of a random action."""


class Runs:
    """They go on from call to call, and begin anew when they end or else with a chance of 1 - `survival`."""

    def __init__(
        self, runner: Runner, states: list[Any], survival: float, exploration: Floats, blame: Callable[[Any], None]
    ) -> None:
        """`blame` explains a fault in or next to a state."""
        runner.spend(math.inf)
        starts, probabilities = runner.model.starts()
        self._runner, self._states, self._blame = runner, runner.column_of("state", states), blame
        self._course = _Course(0, survival, runner.column_of("state", starts), probabilities.cumsum(), exploration)

    def states(self) -> list[Any]:
        labels, positions = self._runner.encode("state", self._states, exact=True)
        return labels.listed(positions)

    def advance(self, values: Values, steps: int, seed: int) -> Backups:
        runner, shape = self._runner, (len(self._states), steps)
        out = Backups(np.empty((*shape, values.setting.features.width)), np.empty(shape), np.empty(shape, np.int64))
        arguments = self._course._replace(seed=seed), self._states, values, out

        def blame(run: int) -> None:
            self._blame(runner.label("state", self._states, run))

        Blocks(len(self._states), LARGEST_BLOCK // 2, runner.threads).run(
            lambda *block: runner.call(_advance, blame, runner.dynamics, *block, Scratch.of(values), *arguments)
        )
        return out


def _advance(
    at: Ints,
    dynamics: Dynamics,
    begin: int,
    end: int,
    scratch: Scratch,
    course: _Course,
    states: Array,
    values: Values,
    out: Backups,
) -> None:
    given = values, dynamics, scratch, True
    for run in range(begin, end):
        at[0] = run
        for step in range(out.residuals.shape[1]):
            state = read(states, run, dynamics.like)
            uniform, wanted = draw_uniform(course.seed, run, step, ACTION), -1
            if uniform < course.exploration[run]:
                count = count_of(dynamics.actions(state, *dynamics.action_args))
                wanted = int(uniform / course.exploration[run] * count)
            uniform = draw_uniform(course.seed, run, step, OUTCOME)
            best, taken, after, number = -np.inf, -np.inf, state, 0
            diverted = False
            for action in dynamics.actions(state, *dynamics.action_args):
                found = rescaled_walk(dynamics, state, action, add_outcome, (0.0, 0.0), given, uniform)
                if not found.forbidden:
                    q = (found.total[0] + values.setting.discount * found.total[1]) / found.mass
                    if not np.isfinite(q):
                        raise ValueError("a feature is not finite")
                    if number == wanted or (q > best and not diverted):
                        taken, after, diverted = q, found.drawn, number == wanted
                    best = max(best, q)
                number += 1  # noqa: SIM113 (enumerate costs compile time)

            spread(state, values.setting.features.shape, out.points[run, step])
            out.residuals[run, step] = best - recalled(state, values, dynamics, scratch) if best > -np.inf else 0.0
            out.sequels[run, step] = GREEDY if taken == best else DIVERTED
            uniform = draw_uniform(course.seed, run, step, START)
            ended = best == -np.inf or not has_any(dynamics.actions(after, *dynamics.action_args))
            if ended or uniform >= course.survival:
                out.sequels[run, step] = ENDED if ended else DIVERTED
                uniform = uniform if ended else (uniform - course.survival) / (1 - course.survival)
                after = drawn_start(course.starts, course.cumulative, uniform, dynamics)
            write(states, run, after)
