"""`evaluate`: a policy's value, as that of the model in which it is the only choice."""

import warnings
from collections.abc import Iterator
from typing import Any

from mdpkit.bellman.operator import Operator
from mdpkit.bellman.storage.choice import operator_of
from mdpkit.compiler.tabulate import stored_with
from mdpkit.criteria.problem import criterion_of, posed
from mdpkit.errors import ConvergenceWarning
from mdpkit.exact.horizon import induce
from mdpkit.methods.driver import run
from mdpkit.methods.goal import Goal
from mdpkit.methods.policy import policy_iteration
from mdpkit.model.arguments import check_count
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.policy.reading import under_policy
from mdpkit.policy.schedule import Stage
from mdpkit.results.horizon import HorizonSolution
from mdpkit.results.solution import Evaluation
from mdpkit.results.values import values_by_state


def evaluate(
    model: Model | MDP,
    policy: Any,
    *,
    criterion: str | None = None,
    horizon: int | None = None,
    terminal_values: Any = None,
    threads: int | None = None,
) -> Evaluation:
    """A policy's value, as exactly as float64 allows, with proven bounds.

    The policy is a result with `.action`, a function of the state, a dict, or an array of actions by state. To
    randomise, give {action: probability} in place of an action, or an (S, A) array of probabilities. `criterion`,
    `horizon` and `terminal_values` are as for `solve`; by default, those of a solution given as the policy.
    """
    check_count("threads", threads)
    mdp, policy = stored_with(model, policy, threads, undiscounted=True)
    if isinstance(policy, HorizonSolution):
        if horizon not in (None, policy.horizon):
            raise ValueError(f"The policy is for a horizon of {policy.horizon:,}, not {horizon!r}. Leave out horizon=.")
        horizon = policy.horizon
        terminal_values = policy.terminal_values if terminal_values is None else terminal_values
    elif criterion is None and not horizon and getattr(policy, "criterion", None) == "average":
        criterion = "average"
    name, goal = criterion_of(mdp, criterion, horizon, terminal_values), Goal(0.0, None, None)
    if horizon:
        final = values_by_state(mdp, terminal_values, "terminal_values")
        result = Evaluation(mdp, induce(_stages(mdp, policy, horizon, threads), final, goal, _ignore)[0], name)
        result.horizon = horizon
        return result
    problem = posed(name, under_policy(mdp, policy), threads, None)
    state = run(policy_iteration, problem, problem.start(None), goal)
    if state.ending == "interrupted":
        raise KeyboardInterrupt
    result = Evaluation(mdp, problem.answer(state.certificate), name)
    if state.ending != "converged" and result.error_bound > goal.wanted_for(1) + 1e-6 * max(state.certificate.size, 1):
        warnings.warn(f"Rounding leaves an error of up to {result.error_bound:.3g}.", ConvergenceWarning, stacklevel=2)
    return result


def _stages(mdp: MDP, policy: Any, horizon: int, threads: int | None) -> Iterator[tuple[int, Operator]]:
    """Backwards in time."""
    if not isinstance(policy, HorizonSolution):
        yield horizon, operator_of(under_policy(mdp, policy), threads)
        return
    schedule, begins = policy.schedule, policy.schedule.steps_left.tolist()
    for begin, end in zip(begins, [*begins[1:], horizon + 1], strict=True):
        stage = Stage(policy.mdp, (schedule.labels, schedule.policy(begin).astype(int)))
        yield end - begin, operator_of(under_policy(mdp, stage), threads)


def _ignore(*_: Any) -> None:
    pass
