"""Backups through times that each have their own model, and the operator of a whole season."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mdpkit.bellman.certificate import grown_error
from mdpkit.bellman.operator import Backup, Chain, LazyPolicy, Operator, Range, Rounding, Vector
from mdpkit.bellman.storage.host import HostOperator
from mdpkit.bellman.storage.implicit.chain import RecomputedChain
from mdpkit.bellman.vectors import HostSpace
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.timeline import Epoch
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.rounding import UNIT

_FACTOR_ROUNDINGS = 5  # of one time's discount and probabilities, and of the discounts' product; soundness rests on it


class StepBack(NamedTuple):
    """One time's backup."""

    value: Floats
    """Of the time's own states."""
    policy: Vector
    error: float
    """Of the value: the rounding of this backup, and of those that it builds on."""
    rounding: Rounding


def step_back(epoch: Epoch, operator: Operator, values: Floats, error: float) -> StepBack:
    """From the next time's values, and their error."""
    backup = operator.backup(_uploaded(operator, epoch.ahead(values, epoch.mdp.terminal_reward)))
    value = operator.to_numpy(backup.value)[epoch.own]
    return StepBack(value, backup.policy, grown_error(error, backup, operator.discount), backup.rounding)


def table_of(epoch: Epoch, operator: Operator, step: StepBack) -> TablePolicy:
    return operator.to_policy(step.policy)().within(epoch.states)


def _uploaded(operator: Operator, values: Floats) -> Vector:
    """A state that is terminal at one time need not be so, nor be worth the same, at the next."""
    return operator.unpinned(values) if operator.has_terminals else operator.vector(values)


class SeasonOperator(HostOperator):
    """T₀T₁...T_{K-1} on the states of time 0. It is monotone, and its discount is the product of theirs.

    A backup's policy is a `StepBack` for each time.
    """

    def __init__(
        self, season: Enumerated, epochs: Sequence[Epoch], operators: Sequence[Operator], threads: int | None
    ) -> None:
        super().__init__(season, threads, None)
        self.times = list(zip(epochs, operators, strict=True))
        self.has_terminals = any(epoch.mdp.terminal[epoch.own].any() for epoch in epochs)
        self.work = sum(operator.work for operator in operators)

    def backup(self, v: Floats, times: int = 1) -> Backup:
        steps, value, error = [], v, 0.0
        for epoch, operator in reversed(self.times):
            steps.append(step_back(epoch, operator, value, error))
            value, error = steps[-1].value, steps[-1].error
        mass = math.expm1(sum(step.rounding.mass + _FACTOR_ROUNDINGS * UNIT for step in steps))
        change = _with_ends(self.space.range_of_difference(value, v), self.has_terminals)
        extent = Range(float(value.min()), float(value.max()))
        return Backup(v, value, steps[::-1], change, extent, Rounding(0, mass, 0.0, 0.0, earlier=error))

    def to_policy(self, policy: list[StepBack]) -> LazyPolicy:  # type: ignore[override]
        return lambda: table_of(*self.times[0], policy[0])

    def chain(self) -> Chain:
        return _SeasonChain(self, self.space)

    def sharpen(self) -> None:
        for _, operator in self.times:
            operator.sharpen()


def _with_ends(change: Range, has_terminals: bool) -> Range:
    """The terminal states of other times count as states whose value never changes."""
    return Range(min(change.low, 0.0), max(change.high, 0.0)) if has_terminals else change


class _SeasonChain(RecomputedChain):
    """A sweep goes through each time's own chain."""

    def __init__(self, season: SeasonOperator, space: HostSpace) -> None:
        self._season = season
        self._chains = [operator.chain() for _, operator in season.times]
        self._zeros = [_uploaded(operator, np.zeros(epoch.mdp.n_states)) for epoch, operator in season.times]
        super().__init__(self._through, space, season.discount, float(np.mean([chain.cost for chain in self._chains])))

    def follow(self, policy: list[StepBack]) -> float:  # type: ignore[override]
        self._policy = policy[0].value  # which only shows that there is one
        return float(np.mean([chain.follow(step.policy) for chain, step in zip(self._chains, policy, strict=True)]))

    def sweep(self, rhs: Floats, x: Floats, times: int) -> tuple[Floats, Range, int]:
        x, change, made = super().sweep(rhs, x, times)
        return x, _with_ends(change, self._season.has_terminals), made

    def _through(self, _: Vector, discount: float, x: Floats, out: Floats) -> None:
        assert discount == self._season.discount
        for time in reversed(range(len(self._chains))):
            epoch, operator = self._season.times[time]
            swept = self._chains[time].sweep(self._zeros[time], _uploaded(operator, epoch.ahead(x, 0.0)), 1)[0]
            x = operator.to_numpy(swept)[epoch.own]
        out[:] = x
