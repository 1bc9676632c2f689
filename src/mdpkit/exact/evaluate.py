"""`evaluate`: a policy's value, as that of the model in which it is the only choice."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np

from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Operator
from mdpkit.bellman.storage.choice import Storage
from mdpkit.compiler.deferred import Deferred
from mdpkit.criteria.criterion import Criterion, Endless
from mdpkit.criteria.folded import folded
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import CriterionName
from mdpkit.criteria.season import posed
from mdpkit.errors import ConvergenceWarning
from mdpkit.exact.induction import induce, settled
from mdpkit.exact.times import Induction, moments_of, season_of
from mdpkit.methods.certifier import Certifier
from mdpkit.methods.driver import run
from mdpkit.methods.goal import DEFAULT_TOL, Goal
from mdpkit.methods.policy import METHOD as POLICY_ITERATION
from mdpkit.model.arguments import check_count
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.graph import may_never_end
from mdpkit.model.matching import ByState
from mdpkit.model.mdp import MDP
from mdpkit.model.timeline import Models, Timeline
from mdpkit.policy.base import Policy
from mdpkit.policy.following import as_followed, followed, listed_with
from mdpkit.policy.reading import PolicyLike
from mdpkit.policy.schedule import PolicyByTime
from mdpkit.policy.times import FollowedCourse
from mdpkit.results.sampling import Sampled, is_logged, sampling_figures
from mdpkit.results.solution import Evaluation
from mdpkit.results.times import EvaluationByTime, inherited_from
from mdpkit.runtime.progress import Progress


def evaluate(
    model: Models,
    policy: PolicyLike,
    *,
    criterion: CriterionName | None = None,
    horizon: int | None = None,
    terminal_values: ByState | None = None,
    repeat: bool | None = None,
    threads: int | None = None,
) -> Evaluation:
    """A policy's value in every state, as exactly as float64 allows, between proven bounds.

    Args:
        model: A stored model, a `Model` whose states can be listed, or a list of them with one for each time. Only the
            transitions of the policy's own actions are built.
        policy: A result, or any object with an `action` method; a function of the state; a dict; an action for each
            state; a frame with the columns state and action; or "uniform". To randomise, give {action: probability} in
            place of an action, or an (S, A) array of probabilities. With a list of models, it may be a list of these.
        criterion: As for `solve`. This and the next three are by default those of a result given as the policy.
        horizon: As for `solve`.
        terminal_values: As for `solve`.
        repeat: As for `solve`.
        threads: How many to use; by default, all cores.

    Example:
        >>> mdp = mk.load("examples/machine.csv", discount=0.95)
        >>> round(mk.evaluate(mdp, lambda state: "replace" if state == "Broken" else "run").value_of("New"), 2)
        558.51
    """
    given, chosen = posed(model, repeat, criterion, horizon, terminal_values, *inherited_from(policy))
    check_count("threads", threads)
    if isinstance(given, Timeline):
        return _by_time(FollowedCourse(given, policy, threads), chosen, Storage(threads))
    mdp, acting = listed_with(given, policy, threads)
    if isinstance(chosen, Horizon):
        result = _over_horizon(mdp, acting, chosen, Storage(threads))
    else:
        chain, table = followed(mdp, acting)
        assert isinstance(chosen, Endless)
        solved = chosen.solved_as(chain)
        certifier, certificate = _endless(solved, chosen, Storage(threads))
        enclosure = folded(certifier.enclosure(certificate), lambda: table, mdp.state_labels)[0]
        result = Evaluation(as_followed(mdp, chain, table), chosen, enclosure, lambda: table)
        if chosen.name == "total" and isinstance(mdp, Deferred) and isinstance(solved, MDP) and chain.terminal.any():
            result.may_never_end = may_never_end(solved, np.arange(solved.n_pairs))
    if is_logged(mdp):
        choose = policy.chosen_by if isinstance(policy, Sampled) else None
        result.find_sampling = partial(sampling_figures, mdp, evaluate, result, choose)
    return result


def _endless(chain: Enumerated, criterion: Criterion, storage: Storage) -> tuple[Certifier, Certificate]:
    assert isinstance(criterion, Endless)
    certifier = criterion.certifier(chain, None, POLICY_ITERATION._replace(decomposes=True), storage, None)
    state = run(POLICY_ITERATION.backups, certifier, certifier.start(None), Goal(0.0, None, None))
    if state.ending == "interrupted":
        raise KeyboardInterrupt
    if state.ending != "converged":
        error = state.certifier.enclosure(state.certificate).error_bound
        if error > DEFAULT_TOL * max(state.certificate.size, 1):
            warnings.warn(f"Rounding leaves an error of up to {error:.3g}.", ConvergenceWarning, stacklevel=3)
    return state.certifier, state.certificate


def _over_horizon(mdp: MDP | Deferred, policy: Policy, criterion: Horizon, storage: Storage) -> Evaluation:
    criterion, final = settled(criterion, mdp)
    if not isinstance(policy, PolicyByTime):
        policy = followed(mdp, policy).table
    whole = mdp

    def backwards() -> Iterator[tuple[int, Operator]]:
        nonlocal whole
        for begin, end in reversed(list(policy.stretches(criterion.horizon))):
            chain, table = followed(mdp, policy.at_time(begin))
            whole = as_followed(mdp, chain, table) if begin == 0 else mdp
            yield end - begin, storage.operator(criterion.applied(chain))

    enclosure = induce(backwards(), final)[0]
    return Evaluation(whole, criterion, enclosure, lambda: policy)


def _by_time(course: FollowedCourse, criterion: Criterion, storage: Storage) -> EvaluationByTime:
    if isinstance(criterion, Horizon):
        induction = Induction(course, criterion, storage, None, Progress(wanted=False))
        moments = induction.finish()
        criterion = induction.criterion
    else:
        season = season_of(course, criterion)
        moments = moments_of(season, *_endless(season, criterion, storage))
    return EvaluationByTime([own._replace(table=course.table(time)) for time, own in enumerate(moments)], criterion)
