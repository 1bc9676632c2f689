"""The greedy policy of Q-factors that are linear in features of the state."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.features.basis import Basis
from mdpkit.learning.worlds import ArrayForm, actions_of, state_of
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, label_array, plain
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import dense
from mdpkit.planning.features import Recipe, points_of
from mdpkit.policy.base import Policy
from mdpkit.runtime.jit import Floats


class GivenFeatures:
    """The user's. Builders take their ranges from the `extremes`."""

    def __init__(self, features: Any, extremes: Labels, model: Model | None) -> None:
        self.extremes = extremes
        self.basis = Basis(features, extremes, model)

    def at(self, states: list[Any]) -> Floats:
        rows: Floats = dense(self.basis.at(Labels("state", label_array(states)), np.arange(len(states))))
        return rows


def feature_rows(features: Recipe | GivenFeatures, states: list[Any], points: Floats | None = None) -> Floats:
    """`points` are the states as numbers, if those are at hand."""
    if isinstance(features, GivenFeatures):
        return features.at(states)
    if points is None:
        width = len(features.hinges) - 1
        points, embedded = points_of(states, width)
        if embedded and not features.embedded:
            raise ModelError(f"The state {states[0]!r} is not like those learnt from, which have {width} numbers.")
    return features.at(points)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearPolicy(Policy):
    """Q(s, a) = φ(s)'weights[a], in the solvers' sign."""

    features: Recipe | GivenFeatures
    actions: tuple[Any, ...]
    """Those that were tried."""
    weights: Floats
    feasible: Callable[[Any], Iterable[Any]] | None = None
    """A state's actions, unless they are always the same."""
    form: ArrayForm | None = None

    def action(self, state: Any) -> Any:
        state = state_of(state)
        actions = self.actions_in(state)
        if not actions:
            return None
        action = self.best(state, actions)
        return self.form.of(action) if self.form else action

    def actions_in(self, state: Any) -> tuple[Any, ...]:
        return tuple(map(plain, self.feasible(state))) if self.feasible else self.actions

    def q(self, state: Any, actions: tuple[Any, ...]) -> Floats:
        """-∞ for an action that was never tried."""
        q: Floats = self.weights @ feature_rows(self.features, [state])[0]
        if not np.isfinite(q[0]):
            raise ModelError(f"The state {state!r} has no finite value. Give finite numbers.")
        return q if actions == self.actions else np.append(q, -np.inf)[[self._codes.get(a, -1) for a in actions]]

    def best(self, state: Any, actions: tuple[Any, ...]) -> Any:
        return actions[self.q(state, actions).argmax()]

    def value_of(self, state: Any) -> float:
        state = state_of(state)
        actions = self.actions_in(state)
        return float(self.q(state, actions).max()) if actions else 0.0

    def for_model(self, model: Model | MDP) -> Policy:
        return dataclasses.replace(self, feasible=actions_of(model))

    @cached_property
    def _codes(self) -> dict[Any, int]:
        return {action: code for code, action in enumerate(self.actions)}
