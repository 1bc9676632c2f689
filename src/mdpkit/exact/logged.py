"""Solving a model that was estimated from a log."""

import contextlib
from collections.abc import Callable
from functools import partial

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.exact.evaluate import evaluate
from mdpkit.model.mdp import MDP
from mdpkit.results.sampling import future_of, is_logged, sampling_figures
from mdpkit.results.solution import Solution


def allow_for_sampling(solution: Solution, solve: Callable[[MDP], Solution], *, may_change: bool) -> Solution:
    """The solution with an interval and, if it `may_change`, a cautious policy. `solve` poses the same problem."""
    mdp = solution.mdp
    if not is_logged(mdp):
        return solution
    if may_change and mdp.cautious:
        with contextlib.suppress(ModelError):  # without a discount, the cautious model may have no solution
            rough = solve(mdp.posterior.cautious(np.zeros(mdp.n_states)))
            careful = solve(mdp.posterior.cautious(future_of(rough)))
            if not np.array_equal(careful.table.code, solution.table.code):
                solution = _with_policy(solution, careful)
    solution.chosen_by = solve
    solution.find_sampling = partial(sampling_figures, mdp, evaluate, solution, solve)
    return solution


def _with_policy(best: Solution, careful: Solution) -> Solution:
    """Its values are those of the careful policy in the counted model."""
    own = evaluate(best.mdp.stored(), careful)
    terms = best.mdp, best.judged_by, own.enclosure, careful.bare, best.method, best.history
    solution = Solution(*terms, converged=True)
    solution.loss_bound = float(np.abs(best.value - own.value).max()) + best.error_bound + own.error_bound
    return solution
