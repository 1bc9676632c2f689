"""`evaluate`: a policy's value, as that of the model in which it is the only choice."""

import warnings
from collections.abc import Iterator
from functools import partial

from mdpkit.bellman.operator import Operator
from mdpkit.bellman.storage.choice import Storage
from mdpkit.criteria.criterion import Endless
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import CriterionName, criterion_of
from mdpkit.errors import ConvergenceWarning
from mdpkit.exact.induction import induce, settled
from mdpkit.methods.driver import run
from mdpkit.methods.goal import DEFAULT_TOL, Goal
from mdpkit.methods.policy import METHOD as POLICY_ITERATION
from mdpkit.model.arguments import check_count, check_model
from mdpkit.model.functions import Model
from mdpkit.model.matching import ByState
from mdpkit.model.mdp import MDP
from mdpkit.model.transforms.mixture import under_policy
from mdpkit.policy.base import Policy
from mdpkit.policy.reading import PolicyLike, policy_rows, stored_with
from mdpkit.policy.schedule import PolicyByTime
from mdpkit.policy.table import TablePolicy
from mdpkit.results.result import inherited_criterion
from mdpkit.results.sampling import Sampled, is_logged, sampling_figures
from mdpkit.results.solution import Evaluation


def evaluate(
    model: Model | MDP,
    policy: PolicyLike,
    *,
    criterion: CriterionName | None = None,
    horizon: int | None = None,
    terminal_values: ByState | None = None,
    threads: int | None = None,
) -> Evaluation:
    """A policy's value in every state, as exactly as float64 allows, between proven bounds.

    Args:
        model: A stored model, or a `Model` that fits in memory.
        policy: A result, or any object with an `action` method; a function of the state; a dict; an action for each
            state; a frame with the columns state and action; or "uniform". To randomise, give {action: probability} in
            place of an action, or an (S, A) array of probabilities.
        criterion: As for `solve`. This and the next two are by default those of a result given as the policy.
        horizon: As for `solve`.
        terminal_values: As for `solve`.
        threads: How many to use; by default, all cores.

    Example:
        >>> mdp = mk.load("examples/machine.csv", discount=0.95)
        >>> round(mk.evaluate(mdp, lambda state: "replace" if state == "Broken" else "run").value_of("New"), 2)
        558.51
    """
    model = check_model(model, undiscounted=True)
    chosen = criterion_of(model.discount, criterion, horizon, terminal_values, inherited_criterion(policy))
    check_count("threads", threads)
    mdp, acting = stored_with(model, policy, threads)
    if isinstance(chosen, Horizon):
        result = _over_horizon(mdp, acting, chosen, Storage(threads))
    else:
        assert isinstance(chosen, Endless)
        result = _endless(mdp, acting, chosen, threads)
    if is_logged(mdp):
        choose = policy.chosen_by if isinstance(policy, Sampled) else None
        result.find_sampling = partial(sampling_figures, mdp, evaluate, result, choose)
    return result


def _endless(mdp: MDP, acting: Policy, chosen: Endless, threads: int | None) -> Evaluation:
    rows = policy_rows(mdp, acting)
    certifier = chosen.certifier(under_policy(mdp, rows), None, POLICY_ITERATION, Storage(threads), None)
    state = run(POLICY_ITERATION.backups, certifier, certifier.start(None), Goal(0.0, None, None))
    if state.ending == "interrupted":
        raise KeyboardInterrupt
    result = Evaluation(mdp, chosen, certifier.enclosure(state.certificate), partial(TablePolicy.of_rows, mdp, rows))
    if state.ending != "converged" and result.error_bound > DEFAULT_TOL * max(state.certificate.size, 1):
        warnings.warn(f"Rounding leaves an error of up to {result.error_bound:.3g}.", ConvergenceWarning, stacklevel=3)
    return result


def _over_horizon(mdp: MDP, policy: Policy, criterion: Horizon, storage: Storage) -> Evaluation:
    criterion, final = settled(criterion, mdp)
    if not isinstance(policy, PolicyByTime):
        policy = TablePolicy.of_rows(mdp, policy_rows(mdp, policy))

    def backwards() -> Iterator[tuple[int, Operator]]:
        for begin, end in reversed(list(policy.stretches(criterion.horizon))):
            chain = under_policy(mdp, policy_rows(mdp, policy.at_time(begin)))
            yield end - begin, storage.operator(criterion.applied(chain))

    return Evaluation(mdp, criterion, induce(backwards(), final)[0], lambda: policy)
