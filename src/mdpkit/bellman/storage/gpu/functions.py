"""A `Model`'s functions on the card, where every pass recomputes the transitions."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mdpkit.bellman.linear.polynomial import Step
from mdpkit.bellman.operator import Rounding, Vector
from mdpkit.bellman.storage.gpu.vectors import DeviceSpace
from mdpkit.bellman.storage.implicit import loop
from mdpkit.bellman.storage.implicit.loop import Weights, q_factor
from mdpkit.bellman.storage.implicit.rounding import of_period, recomputed
from mdpkit.compiler.gpu.device import AT, BEGIN, SHARE, Failure
from mdpkit.compiler.gpu.survey import Surveyed
from mdpkit.compiler.outcomes import Dynamics, walk
from mdpkit.compiler.primitives import locate, read, shared, state_at
from mdpkit.compiler.tabulate import step_roundings
from mdpkit.errors import ModelError
from mdpkit.model.labels import Labels
from mdpkit.model.rows import offsets
from mdpkit.runtime.jit import Array, Floats, Ints

_FUTURE_ALONE = Weights(0.0, 1.0)


class DeviceFunctions:
    def __init__(self, model: Surveyed, space: DeviceSpace) -> None:
        self._model, self._space, self._device = model, space, space.device
        passes = self._device.put(tuple((each.dynamics, each.index, each.source.length) for each in model.passes))
        self._decision, self._chance = passes[0][:2], passes[1:]
        self._idle = self._device.put(model.terminal if model.terminal.any() else model.terminal[:0])
        self._weights = Weights(1.0, float(model.discount))
        decision, *chance = (each.survey for each in model.passes)
        self.row_length = decision.outcomes / max(decision.pairs, 1) + sum(x.outcomes for x in chance) / space.n

    def rounding(self) -> Rounding:
        decision, *chance = (recomputed(x.survey, compensated=self._weights.compensated) for x in self._model.passes)
        return of_period(decision, chance, step_roundings(self._model.source))

    def sharpen(self) -> None:
        self._weights = self._weights._replace(compensated=True)

    def maximise(self, v: Vector, worth: Vector, out: Vector) -> Vector:
        policy = self._empty_actions(len(v))
        weights, ahead = self._ahead(self._checked, self._weights, v)
        self._decide(loop.maximise, weights, worth, v, ahead, out, policy)
        return policy

    def part_way(self, v: Vector) -> Iterator[Vector]:
        return self._over_chance(self._checked, self._weights, v)

    def compact(self, policy: Vector) -> Vector:
        return self._space.narrowed(policy)

    def step_of(self, policy: Vector) -> Step:
        # These very calls cannot fail: the backup has just made them with every guard, on this copy of the data, and
        # the survey found all of their next states in the index.
        unchecked = self._device.each

        def step(weight: float, y: Vector, factor: float, x: Vector, out: Vector) -> None:
            ahead = self._ahead(unchecked, _FUTURE_ALONE, x)[1]
            unchecked(_step, len(out), BEGIN, *self._decision, self._idle, policy, weight, y, factor, ahead, out)

        return step

    @cached_property
    def first_pair(self) -> Ints:
        counts = self._device.card.empty(self._space.n, np.int64)
        self._decide(loop.count_actions, counts)
        return offsets(self._device.get(counts)).astype(np.int64)

    def q_factors(self, v: Vector, q: Vector) -> None:
        self._for_pairs(self._weights, v, q)

    def futures(self, x: Vector, q: Vector) -> None:
        self._for_pairs(_FUTURE_ALONE, x, q)

    def pair_actions(self) -> tuple[Labels, Ints]:
        return self._model.runner.encode("action", self._device.get(self._pairs[1]), exact=False)

    def _for_pairs(self, weights: Weights, v: Vector, q: Vector) -> None:
        first_pair, actions = self._pairs
        weights, ahead = self._ahead(self._checked, weights, v)
        self._decide(loop.q_factors, weights, first_pair, ahead, q, actions)

    @cached_property
    def _pairs(self) -> tuple[Vector, Vector]:
        """Each state's first pair, and each pair's action."""
        return self._device.put(self.first_pair), self._empty_actions(int(self.first_pair[-1]))

    def _empty_actions(self, n: int) -> Vector:
        return self._device.card.empty((n, self._model.runner.empty("action", 0).shape[1]), np.int64)

    def _ahead(self, launch: Callable[..., None], weights: Weights, v: Vector) -> tuple[Weights, Vector]:
        """What the states after the decision are worth, and the weights for a pass that reads that."""
        for out in self._over_chance(launch, weights, v):
            v = out
        return (weights._replace(future=1.0) if self._chance else weights), v

    def _over_chance(self, launch: Callable[..., None], weights: Weights, v: Vector) -> Iterator[Vector]:
        for dynamics, index, length in reversed(self._chance):
            out = self._device.card.empty(length)
            launch(_expect, length, AT, dynamics, index, BEGIN, weights, v, out)
            weights, v = weights._replace(future=1.0), out
            yield out

    def _decide(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._checked(function, self._space.n, AT, *self._decision, *SHARE, *arguments)

    def _checked(self, *arguments: Any) -> None:
        try:
            self._device.checked(*arguments)
        except Failure:  # the survey met none
            raise ModelError("The model's data changed while it was being solved. Solve it again.") from None


def _expect(at: Ints, dynamics: Dynamics, index: Any, i: int, weights: Weights, ahead: Floats, out: Floats) -> None:
    """Over a chance step, which has one action in each state that can be reached."""
    at[0], out[i] = i, 0.0
    state = state_at(index, i, dynamics.like)
    for action in dynamics.actions(state, *dynamics.action_args):
        out[i] = q_factor(dynamics, index, state, action, weights, ahead)


@shared
def _add_future(future: float, mass: float, probability: float, state: Any, reward: float, given: Any) -> Any:
    index, x = given
    position = locate(index, state)
    if position < 0:  # so that a kernel which is known to raise nothing leaves out the tests of `locate`
        raise ValueError("an unknown state")
    return future + probability * x[min(np.uint32(position), np.uint32(len(x) - 1))]


def _step(
    i: int,
    dynamics: Dynamics,
    index: Any,
    idle: Array,
    policy: Array,
    weight: float,
    y: Floats,
    factor: float,
    x: Floats,
    out: Floats,
) -> None:
    future = 0.0
    if not (len(idle) and idle[i]):
        state, action = state_at(index, i, dynamics.like), read(policy, i, dynamics.like_action)
        found = walk(dynamics, state, action, _add_future, 0.0, (index, x), 0.0, True)
        future = found.total / found.mass
    out[i] = factor * future + (weight * y[i] if weight else 0.0)
