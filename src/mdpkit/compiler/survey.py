"""The pass that checks all of a model's decisions, and notes what the bounds need, without storing them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.outcomes import Dynamics, walk
from mdpkit.compiler.primitives import checksum, checksum_with, conform, hashed, locate, shared, state_at
from mdpkit.compiler.runner import Runner
from mdpkit.runtime.jit import Array, Ints, unsigned
from mdpkit.runtime.threads import Blocks


class Survey(NamedTuple):
    pairs: int
    outcomes: int
    checksum: int
    most_actions: int
    """Of a state, forbidden ones included."""
    longest: int
    mass_error: float
    largest_gain: float
    largest_loss: float
    """These two are the most of a pair's mean reward, and of its opposite, and at least 0."""
    cancelled_reward: float


def surveyed(
    runner: Runner, dynamics: Dynamics, index: Any, blocks: Blocks, blame: Callable[[int], None], reached: Array
) -> tuple[Survey, Array]:
    """The findings, and whether each state is without actions. Marks the successors in `reached`."""
    idle = np.empty(blocks.ranges[-1][1], bool)
    found = blocks.run(lambda begin, end: runner.call(_survey, blame, dynamics, index, begin, end, idle, reached))
    pairs, outcomes, checksums, *extremes = zip(*found, strict=True)
    return Survey(sum(pairs), sum(outcomes), functools.reduce(operator.xor, checksums), *map(max, extremes)), idle


@shared
def _note(noted: tuple[Any, ...], mass: float, probability: float, state: Any, reward: float, given: Any) -> Any:
    """Keeps a pair's checksum, its number of outcomes, and the means of its rewards and of their sizes."""
    before, length, total, size = noted
    index, reached = given
    successor = locate(index, state)
    if successor < 0:
        raise ValueError("an unknown state")
    if not reached[unsigned(successor)]:  # threads that only read do not slow each other
        reached[unsigned(successor)] = True
    after = checksum(before, probability, reward, successor)
    return after, length + 1, total + probability * reward, size + probability * abs(reward)


def _survey(at: Ints, dynamics: Dynamics, index: Any, begin: int, end: int, idle: Array, reached: Array) -> Any:
    """Check some states, and return the fields of their `Survey`."""
    pairs = outcomes = checksums = most_actions = longest = 0
    mass_error = gain = loss = cancelled = 0.0
    for i in range(begin, end):
        at[0] = i
        state = state_at(index, i, dynamics.like)
        pairs_before = pairs
        own_checksum = i
        count = 0
        for action in dynamics.actions(state, *dynamics.action_args):
            count += 1
            own_checksum = checksum_with(own_checksum, conform(action, dynamics.like_action))
            # Adding to -0.0 changes no number, so that a compiler can leave the addition out.
            found = walk(dynamics, state, action, _note, (own_checksum, 0, -0.0, -0.0), (index, reached))
            own_checksum, length, total, size = found.total
            mass, lost = found.mass, found.lost
            if found.forbidden:
                own_checksum = checksum(own_checksum, 0.0, -np.inf, 0)
            else:
                pairs += 1
                outcomes += length
                longest = max(longest, length)
                mass_error = max(mass_error, abs(mass - 1 + lost))
                gain = max(gain, total / mass)
                loss = max(loss, -(total / mass))
                if length > 1:
                    cancelled = max(cancelled, (size - abs(total)) / mass)
        idle[i] = count == 0
        most_actions = max(most_actions, count)
        if pairs == pairs_before and count:
            raise ValueError("no feasible action")
        checksums ^= hashed(own_checksum)  # so that it does not matter how the states are cut into blocks
    return pairs, outcomes, checksums, most_actions, longest, mass_error, gain, loss, cancelled
