"""`explain`: choose between exact figures and simulated ones."""

import contextlib
from typing import Any

import numpy as np

from mdpkit.compiler.states import states_of
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import CriterionName
from mdpkit.criteria.season import posed
from mdpkit.errors import ModelError, TooLargeError
from mdpkit.exact.constrained import ConstrainedSolution
from mdpkit.exact.evaluate import evaluate
from mdpkit.explaining import horizon, listed, sampled
from mdpkit.explaining.explanation import Explanation
from mdpkit.model.arguments import check_count, check_required, checked_seed
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.timeline import Timeline
from mdpkit.policy.base import Policy
from mdpkit.policy.reading import PolicyLike, stored_with
from mdpkit.policy.table import TablePolicy
from mdpkit.results.result import model_behind
from mdpkit.results.sampling import is_logged
from mdpkit.results.solution import Evaluation
from mdpkit.results.times import EvaluationByTime, inherited_from

_EXACT_RULES, _RULES = 24, 8  # the most by default: what fits on a page, and what can be taken in at a glance
_MOST_LISTED = 100_000  # states of a policy that is not a table; only speed rests on it

NO_LISTS = "Rules are for one model, not for a list. Make the time a field of the state, and solve that model."


def explain(
    policy: PolicyLike,
    model: Model | MDP | None = None,
    *,
    max_rules: int | None = None,
    criterion: CriterionName | None = None,
    runs: int = 200,
    seed: int | None = 0,
) -> Explanation:
    """A policy as a few rules in the state's own field names. They are a policy too, and state what they lose.

    If thresholds, or orders up to a level, give the policy exactly, those are the rules. Otherwise they are a small
    tree, fitted to the Q-factors and weighted by visits. Their loss is evaluated exactly if the model can be stored,
    and otherwise simulated on fresh runs. A policy that randomises is explained by its likeliest actions. Over a
    horizon, `time` is one more field.

    Args:
        policy: A solution, a plan, a fit, or any other form that `evaluate` takes.
        model: It is needed if the policy does not hold its own, as a loaded result or a function does not.
        max_rules: By default, 24 if they are exact, and otherwise 8.
        criterion: As for `solve`. By default it is the policy's own.
        runs: Of each simulation, if the model is too large to store.
        seed: Of any simulation.

    Example:
        >>> rules = mk.explain(mk.solve(mk.load("examples/machine.csv", discount=0.95)))
        >>> rules.exact, rules.loss, rules.action("Worn")
        (True, 0.0, 'service')
    """
    check_count("max_rules", max_rules)
    check_required("runs", runs)
    rng = np.random.default_rng(seed := checked_seed(seed))
    if isinstance(policy, Model | MDP):
        raise TypeError("explain takes a policy first, such as mk.solve(model), and then the model if need be.")
    if isinstance(policy, ConstrainedSolution):
        raise ModelError(
            "Rules do not randomise, so they could break the budgets. To explain the likeliest actions all the same, "
            "give this result's evaluation."
        )
    inherited, season = inherited_from(policy)
    if season or isinstance(model, list | tuple) or isinstance(policy, EvaluationByTime):
        raise ModelError(NO_LISTS)
    source, judged_by = posed(model_behind(policy) if model is None else model, None, criterion, inherited=inherited)
    assert not isinstance(source, Timeline)
    limits = max_rules or _EXACT_RULES, max_rules or _RULES
    if isinstance(judged_by, Horizon):
        mdp, acting = stored_with(source, policy)
        return horizon.explained(acting, mdp, judged_by, *limits, seed)

    with contextlib.suppress(TooLargeError):
        if model is None and _holds_own_values(policy, judged_by.name):
            reference: Any = policy
        else:
            is_table = isinstance(policy, Policy) and isinstance(policy.bare(), TablePolicy)
            if isinstance(source, Model) and not is_table:
                states_of(source, _MOST_LISTED)
            reference = evaluate(source, policy, criterion=judged_by.name)  # type: ignore[arg-type]
        return listed.explained(reference, source, *limits, seed)
    if not isinstance(source, Model):
        raise TooLargeError("There is not enough memory to explain this policy. Free some, or give the Model itself.")
    if source.start is None:
        raise ModelError("The model is too large to store, so its runs need a start. Give it one with start=.")
    return sampled.explained(policy, source, judged_by, max_rules or _RULES, runs, rng)


def _holds_own_values(policy: Any, criterion: str) -> bool:
    """Those of logit choice include its entropy, and those of an unfinished or cautious solve are not its policy's."""
    if not isinstance(policy, Evaluation) or policy.criterion != criterion or is_logged(policy.mdp):
        return False
    return getattr(policy, "converged", True) and policy.table.probability is None
