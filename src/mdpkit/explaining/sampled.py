"""Rules for a model too large to store: fitted in states that runs visit, and simulated."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from mdpkit.compiler.diagnose import actions_at, outcomes_of
from mdpkit.compiler.runner import encode_labels
from mdpkit.compiler.tabulate import Size
from mdpkit.criteria.criterion import Criterion
from mdpkit.explaining.evidence import Evidence, ranking_of
from mdpkit.explaining.explanation import Explanation, Loss
from mdpkit.explaining.fitting import small_tree
from mdpkit.explaining.listed import ROUNDS
from mdpkit.explaining.rules import Rules
from mdpkit.explaining.tree import terms_of
from mdpkit.model.functions import Model
from mdpkit.model.labels import plain
from mdpkit.model.rows import offsets
from mdpkit.model.terms import signed
from mdpkit.policy.base import Policy
from mdpkit.policy.following import is_forbidden
from mdpkit.policy.reading import PolicyLike, read_policy
from mdpkit.policy.table import infeasible
from mdpkit.results.result import Result
from mdpkit.runtime.jit import Floats
from mdpkit.simulation.simulate import simulate
from mdpkit.simulation.simulation import Simulation
from mdpkit.simulation.state_sampling import spaced_visits

# Only quality and speed rest on these.
_STATES, _SPACING = 1500, 20  # drawn in each round, and the steps between them
_MOST_OUTCOMES = 500_000  # of those states, beyond which all other actions count as equally bad
_TIE = 1e-12  # of the largest Q-factor


def explained(
    policy: PolicyLike, model: Model, criterion: Criterion, most: int, runs: int, rng: np.random.Generator
) -> Explanation:
    acting = read_policy(policy, model)
    witness = _Witness(model, acting, policy if isinstance(policy, Result) else None, criterion)
    trial_seed, final_seed = rng.integers(2**32, size=2).tolist()

    def visited(own: Policy) -> list[Any]:
        return spaced_visits(model, own, _STATES, _SPACING, rng, None, model.discount if criterion.discounts else 1.0)

    def simulated(own: Policy, seed: int) -> Simulation:
        return simulate(model, own, runs=runs, seed=seed, criterion=criterion.name)  # type: ignore[arg-type]

    states, tried = visited(acting), []
    for _ in range(ROUNDS):
        evidence, visits = witness.evidence(states)
        fields = terms_of(evidence.named_columns)[: len(evidence.columns)]
        rules = Rules(small_tree(evidence, visits, most), evidence.ranking, fields, model, listable=False)
        own = visited(rules)
        tried.append((signed(simulated(rules, trial_seed).scores().mean(), model.sense), rules, own))
        states = states + own
    _, rules, own = max(tried, key=lambda entry: entry[0])

    theirs, ours = simulated(acting, final_seed), simulated(rules, final_seed)
    gap = theirs.minus(ours)
    if criterion.name == "average":
        score, loss, interval = ours.average, gap.average, gap.average_interval
    else:
        score, loss, interval = ours.mean, gap.mean, gap.mean_interval
    found = Loss(score, signed(loss, model.sense), interval.margin(loss), None, "simulated")
    return Explanation(rules, criterion, *witness.evidence(own, rules), found, exact=False)


class _Witness:
    """Asks the policy about states, and looks one step ahead on its values, if it has any."""

    def __init__(self, model: Model, policy: Policy, values: Result | None, criterion: Criterion) -> None:
        self._model, self._policy, self._values = model, policy, values
        self._discount = model.discount if criterion.discounts else 1.0
        self._known: dict[Any, tuple[int, dict[Any, float]]] = {}

    def evidence(self, visited: list[Any], rules: Rules | None = None) -> tuple[Evidence, Floats]:
        """And the visits to its rows. It has the ranking of the `rules`, if any are given."""
        counts = collections.Counter(visited)
        states, position = encode_labels(self._model, "state", list(counts), exact=True)
        listed = states.listed(np.arange(len(states)))
        if not self._known and Size.of(self._model, states).outcomes > _MOST_OUTCOMES:
            self._values = None
        self._ask([state for state in listed if state not in self._known])
        places, factors = zip(*map(self._known.__getitem__, listed), strict=True)
        actions, code = encode_labels(self._model, "action", [action for own in factors for action in own], exact=True)
        first = offsets(np.array(list(map(len, factors)))).astype(np.int64)
        chosen, q = first[:-1] + places, np.array([figure for own in factors for figure in own.values()])
        ranking = rules.ranking if rules else ranking_of(actions, code[chosen], code)
        typical = float(np.median(np.maximum.reduceat(q, first[:-1]) - np.minimum.reduceat(q, first[:-1])))
        evidence = Evidence(states, first, actions, code, ranking, chosen, q, _TIE * np.abs(q).max(), typical)
        return evidence, np.bincount(position, list(counts.values()))

    def _ask(self, states: list[Any]) -> None:
        model, outcomes = self._model, {}
        for state in states:
            feasible = [own for own in actions_at(model, state) if not is_forbidden(model, state, own)]
            choice = self._policy.asked(state)
            choice = max(choice, key=choice.__getitem__) if isinstance(choice, Mapping) else plain(choice)
            if choice not in feasible:
                raise infeasible(state, choice, feasible)
            self._known[state] = feasible.index(choice), {own: float(own == choice) for own in feasible}
            for action in feasible if self._values else ():
                outcomes[state, action] = [own for own in outcomes_of(model, state, action) if own[0] > 0]
        if not (self._values and outcomes):
            return
        following = list(dict.fromkeys(after for own in outcomes.values() for _, after, _ in own))
        labels, position = encode_labels(model, "state", following, exact=True)
        value = dict(zip(following, self._values.warm_start().values_for(labels, "The policy")[position], strict=True))
        for (state, action), own in outcomes.items():
            total = sum(chance * (payoff + self._discount * value[after]) for chance, after, payoff in own)
            self._known[state][1][action] = total / sum(chance for chance, _, _ in own)
