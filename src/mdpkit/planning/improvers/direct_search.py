"""Search the weights for the best simulated score, by CMA-ES. It needs no values that fit, only features that rank."""

from typing import TYPE_CHECKING

import numpy as np

from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.improver import Improver, Situation, best_rows
from mdpkit.planning.trials import Candidate
from mdpkit.runtime.jit import Floats

if TYPE_CHECKING:
    from cmaes import CMA

# Only the quality of the candidates rests on these.
_SHARE = 0.05  # of the time, for each attempt
_GENERATIONS = 3  # in an attempt
_MOST_DIRECTIONS = 24
_STATES = 2000  # from which the directions are found
_FIRST_STEP = 0.5  # of the typical lead of a state's best action over the others that come near it


class DirectSearch(Improver):
    """It goes on from attempt to attempt, for as long as no other improver has found better weights."""

    name = "direct search"

    def __init__(self) -> None:
        super().__init__()
        self._lineage: list[Greedy] = []
        self._directions: Floats
        self._strategy: CMA

    def propose(self, situation: Situation) -> Greedy | None:
        if situation.compact not in self._lineage and not self._begin(situation):
            return None
        origin, simulator = self._lineage[0], situation.simulator
        size = self._strategy.population_size
        budget, began = situation.budget, situation.budget.spent
        for generation in range(_GENERATIONS):
            if not budget.repeatable and generation and budget.spent - began > _SHARE * budget.scale:
                break
            seed, points = situation.seed(), [self._strategy.ask() for _ in range(size)]
            candidates = [Candidate("", self._policy(point), origin) for point in points]
            steps = simulator.steps_for(candidates[:1], _SHARE * budget.scale / (_GENERATIONS * size))
            trials = [simulator.trial(candidate, seed, steps) for candidate in candidates]
            self._strategy.tell([(point, -trial.merit) for point, trial in zip(points, trials, strict=True)])
        self._lineage.append(self._policy(self._strategy.mean))
        return self._lineage[-1]

    def _policy(self, point: Floats) -> Greedy:
        origin = self._lineage[0]
        return Greedy(origin.architecture, origin.recipe, origin.weights + self._directions @ point, origin.offset)

    def _begin(self, situation: Situation) -> bool:
        """Choose directions in which the weights most change the ranking of actions. Returns whether there are any."""
        from cmaes import CMA

        origin = situation.compact
        rows = origin.architecture.rows(
            situation.sample(situation.affordable_states(len(origin.weights), 0.005, _STATES)).states
        )
        if not len(rows.b):
            return False
        advantages = rows.advantages(origin.weights, origin.offset)
        best = best_rows(rows, advantages)[np.unique(rows.state, return_inverse=True)[1]]
        leads = advantages[best] - advantages
        near = (leads <= np.median(leads[leads > 0])) if leads.any() else np.ones(len(leads), bool)
        differences = (rows.A - rows.A[best])[near]
        scale = np.sqrt((differences**2).mean(axis=0))
        scale = np.where(scale > 1e-9 * np.abs(rows.A).max(axis=0), scale, np.inf)
        _, sizes, directions = np.linalg.svd(differences / scale / np.sqrt(len(differences)), full_matrices=False)
        count = min(int((sizes > 1e-6).sum()), _MOST_DIRECTIONS)
        if count < 2:
            return False
        typical = float(np.sqrt(np.mean(leads[near] ** 2))) or float(np.std(rows.b)) or 1.0
        self._directions = (directions[:count] / scale).T / sizes[:count] * typical / np.sqrt(count)
        self._strategy = CMA(np.zeros(count), _FIRST_STEP, seed=situation.seed() % 2**32)
        self._lineage = [origin]
        return True
