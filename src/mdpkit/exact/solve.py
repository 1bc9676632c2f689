"""`solve`: check the settings, choose the operator, run the method."""

import math
import numbers
import warnings
from typing import Any

import numpy as np

from mdpkit.bellman.stored.operator import StoredOperator
from mdpkit.exact.auto import adaptive
from mdpkit.exact.driver import Method, run
from mdpkit.exact.goal import Goal
from mdpkit.exact.modified import modified_policy_iteration
from mdpkit.exact.policy import policy_iteration
from mdpkit.exact.solution import Evaluation, Solution
from mdpkit.exact.value import value_iteration
from mdpkit.model.errors import ConvergenceWarning, ModelError, ToleranceError
from mdpkit.model.mdp import MDP
from mdpkit.model.policies import under_policy
from mdpkit.model.rows import as_floats
from mdpkit.model.terms import LARGEST_PAYOFF, signed
from mdpkit.runtime.jit import Floats

METHODS: dict[str, Method] = {
    "auto": adaptive,
    "value": value_iteration,
    "policy": policy_iteration,
    "modified": modified_policy_iteration,
}


def solve(
    mdp: MDP,
    method: str = "auto",
    tol: float | None = None,
    initial: Any = None,
    max_iter: int | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
) -> Solution:
    """The optimal value, with proven bounds, and an optimal policy.

    `tol` is the largest error allowed in any state's value. By default it is 1e-6; tighter if all values are below 1;
    and looser only if float64 cannot certify that. A `tol` given and out of reach raises `ToleranceError`.
    `initial` is a value per state, or an earlier result, to start from. If `max_iter` or `time_limit` (in seconds) ends
    the solve, it warns and returns bounds that still hold, with `converged=False`.
    """
    _check_model(mdp)
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    _check_setting("tol", tol, numbers.Real, math.ulp(0), "a number above 0")
    _check_setting("time_limit", time_limit, numbers.Real, 0, "a number of seconds")
    _check_setting("max_iter", max_iter, numbers.Integral, 1, "a whole number from 1 up")
    _check_setting("threads", threads, numbers.Integral, 1, "a whole number from 1 up")
    goal = Goal(mdp.discount, tol, max_iter, time_limit)
    operator = StoredOperator(mdp, threads)
    outcome = run(METHODS[method], operator, operator.vector(_initial(mdp, initial)), goal)
    solution = Solution(mdp, operator, outcome, method)
    if tol is not None and solution.error_bound > tol and outcome.ending in ("converged", "rounding"):
        raise ToleranceError(tol, _rounded_up(max(goal.floor, solution.error_bound)))
    if not solution.converged:
        warnings.warn(
            f"Stopped by {outcome.ending} after {solution.iterations:,} iterations, with an error of at most "
            f"{solution.error_bound:.3g} against a target of {goal.error:.3g}. The bounds still hold.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return solution


def evaluate(mdp: MDP, policy: Any, *, threads: int | None = None) -> Evaluation:
    """A policy's value, as exactly as float64 allows, with proven bounds.

    The policy is a result with `.action`, a function of the state, a dict, or an array of actions by state. To
    randomise, give {action: probability} in place of an action, or an (S, A) array of probabilities.
    """
    _check_model(mdp)
    _check_setting("threads", threads, numbers.Integral, 1, "a whole number from 1 up")
    operator = StoredOperator(under_policy(mdp, policy), threads)
    goal = Goal(mdp.discount, tol=0.0, max_iter=None, time_limit=None)
    return Evaluation(mdp, operator, run(policy_iteration, operator, operator.vector(_initial(mdp, None)), goal))


def _check_model(mdp: object) -> None:
    if not isinstance(mdp, MDP):
        raise TypeError(
            f"Expected a model, not a {type(mdp).__name__}. Build one with from_pairs, from_arrays, from_table or load."
        )


def _check_setting(name: str, value: Any, kind: type, least: float, wanted: str) -> None:
    if value is not None and not (isinstance(value, kind) and value >= least):  # type: ignore[operator]
        raise ValueError(f"{name} must be {wanted}; got {value!r}.")


def _initial(mdp: MDP, initial: Any) -> Floats:
    if initial is None:
        return np.zeros(mdp.n_states)
    values = as_floats(initial.value if isinstance(initial, Evaluation) else initial, "initial")
    if values.shape not in ((), (mdp.n_states,)):
        raise ModelError(f"initial has shape {values.shape}. Give a value for each of the {mdp.n_states:,} states.")
    values = np.broadcast_to(values, mdp.n_states)
    for state in np.flatnonzero(~(np.abs(values) <= LARGEST_PAYOFF / (1 - mdp.discount))):
        raise ModelError(f"initial is {values[state]} in state {mdp.state_labels[state]!r}. Give a finite number.")
    start: Floats = signed(values, mdp.sense)
    return start


def _rounded_up(x: float) -> float:
    """To two digits, with a little room."""
    digit = 10.0 ** (math.floor(math.log10(x)) - 1)
    return float(f"{math.ceil(1.01 * x / digit) * digit:.2g}")
