"""A learnt table, which may lack the states that the samples did not reach."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse.csgraph import dijkstra

from mdpkit.errors import UnseenWarning
from mdpkit.learning.worlds import state_of
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.transforms.mixture import under_policy
from mdpkit.planning.features import points_of
from mdpkit.policy.base import Policy
from mdpkit.policy.functions import FunctionPolicy
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Array, Floats


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PartialTable(TablePolicy):
    feasible: Callable[[Any], Iterable[Any]] | None = None
    """A state's actions, if more states are likely to turn up. Those then act like the nearest known one."""

    def action(self, state: Any) -> Any:
        state = state_of(state)
        if self.feasible is None or self._knows(state):
            return super().action(state)
        offered = list(self.feasible(state))
        points, scale = self._points
        distances = np.abs((points - points_of([state], points.shape[1])[0]) / scale).sum(axis=1)
        ranked = (self.actions[code] for code in self.code[distances.argsort(kind="stable")])
        return next((action for action in ranked if action in offered), offered[0]) if offered else None

    def for_model(self, model: Model | MDP) -> Policy:
        return FunctionPolicy(self.action) if self.feasible and isinstance(model, Model) else self

    def table_over(self, mdp: MDP) -> Any:
        """Where it has no action it takes the model's first, and warns if the process can get there."""
        own = self.states.positions(mdp.states)
        lacking = ((own < 0) | ~self.acting[own]) & ~mdp.terminal
        if not lacking.any() or lacking[~mdp.terminal].all():
            return self
        if self.feasible:
            return TablePolicy.of_answers(mdp, self.asked)
        choices = self.actions.listed(self.likeliest[own].clip(0))
        for state in np.flatnonzero(lacking):
            choices[state] = mdp.action_labels[mdp.action_code[mdp.first_pair[state]]]
        table = TablePolicy.of_choices(mdp.state_labels, mdp.terminal, choices)
        reached = np.flatnonzero(lacking & _reachable(mdp, table, ~lacking if mdp.start is None else mdp.start > 0))
        if len(reached):
            warnings.warn(
                f"The policy can reach {len(reached):,} states in which it has learnt no action, such as "
                f"{mdp.state_labels[reached[0]]!r}. It takes the model's first action there.",
                UnseenWarning,
                stacklevel=2,
            )
        return table

    def _knows(self, state: Any) -> bool:
        return state in self.states and bool(self.acting[self.states.position(state)])

    @cached_property
    def _points(self) -> tuple[Floats, Floats]:
        points = points_of(self.states.listed(np.flatnonzero(self.acting)))[0]
        return points, np.where(np.ptp(points, axis=0) > 0, points.std(axis=0), 1)


def _reachable(mdp: MDP, table: TablePolicy, starts: Array) -> Array:
    from scipy.sparse import csr_array

    moves = under_policy(mdp, table.rows_in(mdp)).P.tocoo()
    ends = np.flatnonzero(~mdp.terminal)[moves.row].astype(np.int32), moves.col.astype(np.int32)
    graph = csr_array((moves.data, ends), (mdp.n_states, mdp.n_states))
    graph.eliminate_zeros()
    return np.isfinite(dijkstra(graph, indices=np.flatnonzero(starts), unweighted=True, min_only=True))
