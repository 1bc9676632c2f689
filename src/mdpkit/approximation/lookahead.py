"""Act by solving one small linear program for each possible next state."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from mdpkit.approximation.architecture import Architecture, distinct_states
from mdpkit.approximation.functional import check_on_grid
from mdpkit.approximation.lralp import architecture_of
from mdpkit.approximation.relaxation import Inequalities, solve_relaxed
from mdpkit.features.builders import FeaturesLike
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, plain
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.policy.base import Policy

_TIE = 1e-9  # a relative difference between Q-factors that counts as none; only the breaking of ties rests on it
_REMEMBERED = 100_000  # states; only speed rests on it


class Lookahead(Policy):
    """A policy whose cost for each decision does not depend on the number of states."""

    _public = ("value_of",)

    def __init__(self, architecture: Architecture, core: Labels) -> None:
        self.model, self._architecture = architecture.model, architecture
        self._core_rows = Inequalities.of(architecture.rows(core))
        self._reward_value = functools.lru_cache(_REMEMBERED)(self._solve_at)
        self._best_action = functools.lru_cache(_REMEMBERED)(self._decide)

    def value_of(self, state: Any) -> float:
        """The optimum of the program that has all its relevance on one state, and constraints there and at the core.

        Args:
            state: Any state of the model.
        """
        return float(signed(self._reward_value(plain(state)), self.model.sense))

    def action(self, state: Any) -> Any:
        """The action that is greedy for the next states' `value_of`, or None in a terminal state.

        Args:
            state: Any state of the model.
        """
        return self._best_action(plain(state))

    def _decide(self, state: Any) -> Any:
        branches = self._architecture.branches(state)
        futures = [np.dot(chances, list(map(self._reward_value, successors))) for _, _, chances, successors in branches]
        q = [branch.reward + self.model.discount * future for branch, future in zip(branches, futures, strict=True)]
        # Constraints that bind together make exact ties; take the first action, not the one that rounding favours.
        best = (branch.action for branch, own in zip(branches, q, strict=True) if own >= max(q) - _TIE * abs(max(q)))
        return next(best, None)

    def _solve_at(self, state: Any) -> float:
        here = distinct_states(self.model, [state], "state")[0]
        own = self._architecture.rows(here)
        if not len(own.b):  # a terminal state has its known worth
            return float(self._architecture.features(here)[2][0])
        rows = self._core_rows.joined(Inequalities.of(own))
        return solve_relaxed(self._architecture, here, np.ones(1), rows, own_constraints=False).objective


def lookahead(model: Model | MDP, features: FeaturesLike, core_states: Iterable[Any]) -> Lookahead:
    """The LRALP paper's policy: value each next state by its own small program, and act greedily on those values.

    Each program has the constraints of the core states and of the state itself, and more only if it is unbounded.

    Args:
        model: A stored model or a `Model`, with a discount below 1.
        features: As for `lralp`.
        core_states: The states whose constraints every program has. Give at least about as many as there are features.

    Example:
        >>> policy = mk.lookahead(mk.gallery.queue(size=20), mk.features.polynomial(2), core_states=[0, 10, 19])
        >>> policy.action(0)
        0
    """
    model = check_model(model)
    core = distinct_states(model, core_states, "core_states")[0]
    if isinstance(model, Model):
        check_on_grid(model, core, "core_states")
    return Lookahead(architecture_of(model, features, core), core)
