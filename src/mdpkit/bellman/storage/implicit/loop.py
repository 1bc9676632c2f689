"""The one pass over a model's functions that backups and sweeps share."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mdpkit.bellman.operator import Range
from mdpkit.bellman.vectors import NOTHING_YET, Tally, range_of, tallied
from mdpkit.compiler.implicit import Implicit
from mdpkit.compiler.primitives import conform, locate, read, state_at, write
from mdpkit.compiler.runner import Dynamics
from mdpkit.runtime.jit import Array, Floats, Ints, unsigned
from mdpkit.runtime.rounding import add_product
from mdpkit.runtime.threads import Blocks


def maximise(
    process: Implicit, dynamics: Dynamics, blocks: Blocks, *arguments: Any, in_turn: int = 0
) -> tuple[Range, Range]:
    """Run `_maximise` over all blocks: side by side, or one after another in the direction `in_turn`."""
    runner = process.runner

    def block(begin: int, end: int) -> tuple[Tally, Tally]:
        states = (end - 1, begin - 1, -1) if in_turn < 0 else (begin, end, 1)
        return runner.call(
            _maximise, runner.blame_state(process.state_labels), dynamics, process.index, *states, *arguments
        )

    tallies = [block(*cut) for cut in blocks.ranges[::in_turn]] if in_turn else blocks.run(block)
    change, extent = zip(*tallies, strict=True)
    return range_of(change), range_of(extent)


def following(process: Implicit, policy: Array) -> Dynamics:
    """The rules of the model in which each state has only the policy's action."""
    dynamics = process.runner.dynamics
    arguments = process.index, process.idle, policy, dynamics.like_action
    return dynamics._replace(actions=process.runner.own(_only_action), action_args=arguments)


def _only_action(state: Any, index: Any, idle: Array, policy: Array, like: Any) -> Iterator[Any]:
    i = locate(index, state)
    if not idle[i]:
        yield read(policy, i, like)


def _maximise(
    at: Ints,
    dynamics: Dynamics,
    index: Any,
    begin: int,
    end: int,
    step: int,
    careful: bool,
    sign: float,
    discount: float,
    otherwise: Floats,
    v: Floats,
    out: Floats,
    policy: Array,
) -> tuple[Tally, Tally]:
    """out ← the maximum of E[sign·payoff + discount·v], or `otherwise` in a state without actions."""
    change = extent = NOTHING_YET
    for i in range(begin, end, step):
        at[0] = i
        state, best, choice = state_at(index, i, dynamics.like), -np.inf, dynamics.like_action
        for action in dynamics.actions(state, *dynamics.action_args):
            reward = future = future_lost = mass = mass_lost = 0.0
            for chance, successor, payoff in dynamics.transitions(state, action, *dynamics.extra):
                probability = float(chance)
                if probability > 0:
                    reward += probability * payoff
                    j = max(locate(index, conform(successor, dynamics.like)), 0)  # only a forbidden outcome can miss
                    if careful:
                        future, future_lost = add_product(future, future_lost, probability, v[unsigned(j)])
                        mass, mass_lost = add_product(mass, mass_lost, probability, 1.0)
                    else:
                        future, mass = future + probability * v[unsigned(j)], mass + probability
            q = (sign * reward + discount * (future + future_lost)) / (mass + mass_lost)
            if q > best:
                best, choice = q, conform(action, dynamics.like_action)
        best = best if best > -np.inf else otherwise[i]
        change, extent = tallied(change, best - v[i]), tallied(extent, best)
        out[i] = best
        write(policy, i, choice)
    return change, extent
