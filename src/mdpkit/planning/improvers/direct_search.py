"""Search the weights for the best simulated score, by CMA-ES. It needs no values that fit, only features that rank."""

import numpy as np

from mdpkit.approximation.architecture import PairRows
from mdpkit.features.edges import find_edges
from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.trials import RUNS, Candidate, Sample
from mdpkit.runtime.jit import Floats

# Only the quality of the candidates, and the keeping of time, rest on these.
_SHARE, _LONGEST_SHARE = 0.02, 0.15  # of the time, for each generation
_SHORTEST_RUN, _GROWTH = 8, 4  # steps in a trial, and the most that they grow by from one try to the next
_POPULATION = 24  # more than is usual, since the scores are noisy
_FEWEST, _MOST = 2, 10  # generations in an attempt
_FIRST_STAGE, _LONGEST_STAGE = 4, 64  # generations, after which the directions are found anew
_MOST_DIRECTIONS = 40
_STATES, _STATES_SHARE = 2000, 0.005  # from which the directions are found, and the time for their rows
_FIRST_STEP, _LATER_STEP = 0.5, 0.3  # of the typical lead of a state's best action over the others that come near it
_EDGE_SHARE, _MOST_EDGES = 0.1, 16  # of the user's features: the least share of the visits on one, and their number


class DirectSearch(Improver):
    """It goes on from attempt to attempt, for as long as no other improver has found better weights.

    The better the policy, the less the directions found for its forebears suit it. So the search comes in stages, each
    twice as long as the last. Its attempts, too, grow longer while they gain.
    """

    name = "direct search"

    def __init__(self) -> None:
        super().__init__()
        self._lineage: list[Greedy] = []
        self._stage: _Stage | None = None
        self._generations = _FEWEST
        self._steps = 0
        """Of each run, in the next generation."""

    def deserves_patience(self, situation: Situation) -> bool:
        """Where runs hardly ever end, no fit sees what ends them. Yet its first generations fall far behind."""
        return self._stage is not None and situation.brink.is_needed(situation.record)

    def propose(self, situation: Situation) -> Greedy | None:
        if self._stage is None and not _affordable(situation):
            return None
        if self._stage is None or situation.compact not in self._lineage:
            self._lineage, self._steps = [situation.compact], 0
            self._stage = _Stage.around(situation.compact, situation, _FIRST_STAGE, _FIRST_STEP)
        elif self._stage.over:
            length = min(2 * self._stage.length, _LONGEST_STAGE)
            self._stage = _Stage.around(self._lineage[-1], situation, length, _LATER_STEP)
        stage, budget = self._stage, situation.budget
        if stage is None:
            return None
        for _ in range(self._generations):
            stage.tell(self._merits(situation, stage.centre(), stage.ask()))
            if stage.over or budget.left_until(SEARCH_SHARE) < _SHARE * budget.scale:
                break
        self._lineage.append(stage.outcome())
        return self._lineage[-1]

    def report(self, lead: float, rng: np.random.Generator) -> None:
        self._generations = int(np.clip(self._generations + (3 if lead > 0 else -1), _FEWEST, _MOST))

    def _merits(self, situation: Situation, centre: Greedy, policies: list[Greedy]) -> Floats:
        simulator, seconds = situation.simulator, _SHARE * situation.budget.scale
        middle, *rivals = (Candidate("", policy, centre) for policy in (centre, *policies))
        if situation.brink.is_needed(situation.record):
            merits: Floats = situation.brink.merits(middle, rivals, situation.record.score, seconds).mean(axis=1)
            return merits
        budget, seed = situation.budget, situation.seed()
        if budget.repeatable or not self._steps:
            nominal = simulator.steps_for(rivals[:1], seconds / len(rivals))
            self._steps = nominal if budget.repeatable else max(nominal // _GROWTH**2, _SHORTEST_RUN)
        while True:  # a rival that strays can be far slower than the rest, so the runs grow only as they prove quick
            began = budget.spent
            merits = np.array([simulator.trial(rival, seed, self._steps).merit for rival in rivals])
            if budget.repeatable:
                return merits
            room = seconds / (budget.spent - began)
            self._steps = max(int(self._steps * min(room, _GROWTH)), _SHORTEST_RUN)
            if room < _GROWTH / 2:
                return merits


class _Stage:
    """One run of CMA-ES, in the coordinates of some directions from the weights of its origin."""

    def __init__(self, origin: Greedy, directions: Floats, length: int, step: float, seed: int) -> None:
        from cmaes import CMA

        self._origin, self._directions, self.length = origin, directions, length
        self._strategy = CMA(np.zeros(directions.shape[1]), step, seed=seed % 2**32, population_size=_POPULATION)
        self._points: list[Floats] = []
        self._means: list[Floats] = []

    @classmethod
    def around(cls, policy: Greedy, situation: Situation, length: int, step: float) -> "_Stage | None":
        """None if the weights have no say in the ranking of actions."""
        sample = situation.sample(situation.affordable_states(len(policy.weights), _STATES_SHARE, _STATES))
        origin = _with_own_edges(policy, situation, sample)
        if not situation.simulator.averaged:  # values that only rank actions may make an end look better than it is
            origin = origin.with_table(None, situation.record.score - situation.simulator.start_value(origin))
        directions = _directions(origin, origin.architecture.rows(sample.states))
        return cls(origin, directions, length, step, situation.seed()) if directions.shape[1] > 1 else None

    @property
    def over(self) -> bool:
        return len(self._means) >= self.length

    def ask(self) -> list[Greedy]:
        self._points = [self._strategy.ask() for _ in range(_POPULATION)]
        return [self._policy(point) for point in self._points]

    def tell(self, merits: Floats) -> None:
        self._strategy.tell(list(zip(self._points, -merits, strict=True)))
        self._means.append(self._strategy.mean.copy())

    def centre(self) -> Greedy:
        return self._policy(self._strategy.mean)

    def outcome(self) -> Greedy:
        """The centre wanders with the noise, so the last third of its path is averaged."""
        return self._policy(np.mean(self._means[2 * len(self._means) // 3 :], axis=0))

    def _policy(self, point: Floats) -> Greedy:
        origin = self._origin
        return Greedy(origin.architecture, origin.recipe, origin.weights + self._directions @ point, origin.offset)


def _affordable(situation: Situation) -> bool:
    """Where decisions are slow, even a generation of the shortest trials may take more than its time."""
    budget, compact = situation.budget, situation.compact
    seconds = _POPULATION * RUNS * _SHORTEST_RUN / situation.simulator.speed(Candidate("", compact, compact))
    return seconds < min(budget.seconds(_LONGEST_SHARE), budget.left_until(SEARCH_SHARE))


def _with_own_edges(policy: Greedy, situation: Situation, sample: Sample) -> Greedy:
    """With features for the edges that the user's own have in this sample. New ones begin with no weight."""
    old = policy.architecture
    if not old.basis.own_columns or policy.recipe.embedded:
        return policy
    features, acting, _ = old.features(sample.states)
    if not acting.any():
        return policy
    own = features[acting > 0][:, old.basis.own_columns]
    edges = find_edges(own, sample.weights[acting > 0], least_share=_EDGE_SHARE, most=_MOST_EDGES)
    edges[:, 0] = np.take(old.basis.own_columns, edges[:, 0].astype(int))
    recipe = policy.recipe._replace(own_edges=edges)
    new = old.with_features(recipe.features(situation.request.features), old.model)
    return Greedy(new, recipe, _carried_over(policy.weights, old.basis.names, new.basis.names), policy.offset)


def _carried_over(weights: Floats, old_names: list[str], new_names: list[str]) -> Floats:
    """Features of one name, as the constants of two builders are, keep their order."""
    by_name: dict[str, list[float]] = {}
    for name, weight in zip(old_names, weights, strict=True):
        by_name.setdefault(name, []).append(weight)
    return np.array([by_name[name].pop(0) if name in by_name else 0.0 for name in new_names])


def _directions(origin: Greedy, rows: PairRows) -> Floats:
    """As columns, those in which the weights most change the ranking of actions, each scaled to change it alike."""
    if not len(rows.b):
        return np.empty((len(origin.weights), 0))
    advantages = rows.advantages(origin.weights, origin.offset)
    best = rows.best(advantages)[np.unique(rows.state, return_inverse=True)[1]]
    leads = advantages[best] - advantages
    near = (leads <= np.median(leads[leads > 0])) if leads.any() else np.ones(len(leads), bool)
    differences = (rows.A - rows.A[best])[near]
    scale = np.sqrt((differences**2).mean(axis=0))
    scale = np.where(scale > 1e-9 * np.abs(rows.A).max(axis=0), scale, np.inf)
    _, sizes, axes = np.linalg.svd(differences / scale / np.sqrt(len(differences)), full_matrices=False)
    count = min(int((sizes > 1e-6).sum()), _MOST_DIRECTIONS)
    typical = float(np.sqrt(np.mean(leads[near] ** 2))) or float(np.std(rows.b)) or 1.0
    directions: Floats = (axes[:count] / scale).T / sizes[:count] * typical / np.sqrt(max(count, 1))
    return directions
