"""The exact linear program, in its dual form: the variables are the occupancies of the pairs."""

import numpy as np
from scipy import sparse

from mdpkit.model.mdp import MDP
from mdpkit.runtime.highs import Program
from mdpkit.runtime.jit import Floats

# These keep HiGHS's numbers in its range. Its answer is checked afterwards, so soundness does not rest on them.
_LARGEST_COST = 1e15  # relative to a typical one
_LARGEST_USE = 1e9  # an action that costs this many times a budget's rate is ruled out


def _typical(values: Floats) -> float:
    """The lower quartile of the sizes that are not 0."""
    return float(np.quantile(np.abs(values[values != 0]), 0.25, method="lower")) if values.any() else 0.0


def cost_unit(costs: Floats, limit: float, discount: float) -> float:
    """The size of a cost that matters to a budget."""
    return max(abs(limit) * (1 - discount), 1e-6 * _typical(costs)) if limit else _typical(costs) or 1.0


class OccupancyProgram:
    """max gain'x subject to x(s, ·) - α·(the flow into s) = weight(s), and to budgets on further costs of x."""

    def __init__(self, mdp: MDP, weights: Floats, costs: Floats | None = None, limits: Floats | None = None) -> None:
        self._mdp, self._acting = mdp, ~mdp.terminal
        n = mdp.n_pairs
        costs, limits = (np.empty((0, n)), np.empty(0)) if costs is None or limits is None else (costs, limits)
        reward = mdp.reward + mdp.discount * (mdp.P @ mdp.terminal_reward)
        # The unit comes from the best pairs, and so not from a penalty that is never paid.
        self._unit = _typical(reward[mdp.best_pairs(reward)]) or _typical(reward) or 1.0
        self._cost_units = np.array([cost_unit(*budget, mdp.discount) for budget in zip(costs, limits, strict=True)])
        self._limits = limits / self._cost_units
        own = sparse.csr_array((np.ones(n), mdp.state_codes(), np.arange(n + 1)), shape=(n, mdp.n_states))
        columns = (
            (own - mdp.discount * mdp.P)[:, self._acting],
            sparse.csr_array((costs.T / self._cost_units).clip(-_LARGEST_USE, _LARGEST_USE)),
        )
        self.program = Program(*self._bounds(weights))
        self.program.add_columns((reward / self._unit).clip(-_LARGEST_COST), sparse.hstack(columns))
        self.program.cap_columns(np.flatnonzero((_LARGEST_USE * self._cost_units <= costs.T).any(axis=1)), 0.0)

    def reweigh(self, weights: Floats) -> None:
        self.program.set_rows(*self._bounds(weights))

    def solution(self) -> tuple[Floats, Floats, Floats]:
        """The occupancies, the states' values, and the budgets' prices."""
        x, duals = self.program.solution()
        values, prices = np.zeros(self._mdp.n_states), duals[self._acting.sum() :]
        values[self._acting] = duals[: self._acting.sum()] * self._unit
        return x / self._mdp.n_states, values, (prices * self._unit / self._cost_units).clip(0)

    def _bounds(self, weights: Floats) -> tuple[Floats, Floats]:
        n = self._mdp.n_states  # times which a weight is near 1
        flows = n * weights[self._acting]
        return np.r_[flows, np.full(len(self._limits), -np.inf)], np.r_[flows, n * self._limits]
