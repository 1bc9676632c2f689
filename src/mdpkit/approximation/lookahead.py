"""Act by solving one small linear program for each possible next state."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from mdpkit.approximation.architecture import Architecture, distinct_states
from mdpkit.approximation.functional import FunctionalArchitecture, check_on_grid
from mdpkit.approximation.relaxation import Inequalities, solve_relaxed
from mdpkit.approximation.stored import StoredArchitecture
from mdpkit.compiler.tabulate import tabulate
from mdpkit.features.basis import needs_stored_model
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, plain
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.policy.base import Policy

_TIE = 1e-9
_REMEMBERED = 100_000  # states


class Lookahead(Policy):
    """A policy whose cost for each decision does not depend on the number of states."""

    _public = ("value_of",)

    def __init__(self, architecture: Architecture, core: Labels) -> None:
        self.model, self._problem = architecture.model, architecture
        self._core_rows = Inequalities.of(architecture.rows(core))
        self._gain_of = functools.lru_cache(_REMEMBERED)(self._solve_at)
        self._best_action = functools.lru_cache(_REMEMBERED)(self._decide)

    def value_of(self, state: Any) -> float:
        """From the program with all relevance on this state, and constraints there and at the core states."""
        return float(signed(self._gain_of(plain(state)), self.model.sense))

    def action(self, state: Any) -> Any:
        """Greedy for the next states' `value_of`; None in a terminal state."""
        return self._best_action(plain(state))

    def _decide(self, state: Any) -> Any:
        branches = self._problem.branches(state)
        futures = [np.dot(branch.probabilities, list(map(self._gain_of, branch.successors))) for branch in branches]
        q = [branch.reward + self.model.discount * future for branch, future in zip(branches, futures, strict=True)]
        # Constraints that bind together make exact ties; take the first action, not the one that rounding favours.
        best = (branch.action for branch, own in zip(branches, q, strict=True) if own >= max(q) - _TIE * abs(max(q)))
        return next(best, None)

    def _solve_at(self, state: Any) -> float:
        here = distinct_states(self.model, [state], "state")[0]
        if not len((own := self._problem.rows(here)).b):
            return float(self._problem.features(here)[2][0])
        rows = self._core_rows.joined(Inequalities.of(own))
        return solve_relaxed(self._problem, here, np.ones(1), rows, own_constraints=False).objective


def lookahead(model: Model | MDP, features: Any, core_states: Iterable[Any]) -> Lookahead:
    """The LRALP paper's policy: value each next state by its own small program, and act greedily on those values.

    Each program has the constraints of the core states and of the state itself, and more only if it is unbounded.
    """
    model = check_model(model)
    core = distinct_states(model, core_states, "core_states")[0]
    if isinstance(model, MDP):
        return Lookahead(StoredArchitecture(model, features), core)
    check_on_grid(model, core, "core_states")
    if needs_stored_model(features):
        return Lookahead(StoredArchitecture(tabulate(model), features, model), core)
    return Lookahead(FunctionalArchitecture(model, features, core), core)
