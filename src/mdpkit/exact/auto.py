"""The default method: inexact policy iteration that adapts to how fast the chain mixes."""

import itertools
import math
from collections.abc import Iterator

from mdpkit.bellman.linear import Correction
from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.exact.goal import Goal

_SLOW_MIXING = 0.9  # the share of the residual that a sweep must leave for the chain to count as slow
_FREE_SHARE = 0.25
_FEW_ACTIONS = 1 / 30  # with more than about 30 a state, Gauss-Seidel sweeps cost more than the rounds they save


def adaptive(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """Evaluate each greedy policy roughly: by elimination if the model is tiny, and otherwise by plain sweeps.

    Once sweeps stall, restart from the lower bound, and from then on evaluate by a Krylov method and improve by
    Gauss-Seidel sweeps, which carry news across many states at once.
    """
    chain, slow, alpha = operator.chain(), False, operator.discount
    few_actions = chain.cost > _FEW_ACTIONS
    for round_ in itertools.count(1):
        yield (backup := operator.backup(v))
        changed = chain.follow(backup.policy)
        target = max(backup.change.radius * _reduction(changed, round_), goal.residual)
        correction = Correction(operator, chain, backup, goal.expired)
        if correction.solve_directly():
            v = correction.result()
        elif slow:
            v = correction.krylov(target).result()
            v = operator.relax(v, 0.0) if changed and few_actions else v
        else:
            # Where actions are many, sweeps are nearly free: spend a part of a backup's cost on them in any case.
            correction.sweep(goal.residual, most=_FREE_SHARE / chain.cost).sweep(target, slowest=_SLOW_MIXING)
            slow = correction.wants(target)
            lower = alpha / (1 - alpha) * backup.change.low
            v = operator.relax(backup.value, lower) if slow and few_actions else correction.result()


def _reduction(changed: float, round_: int) -> float:
    """How far to cut the residual: further as the policy settles, and in the end to 0, where convergence is certain."""
    return min(0.1, math.sqrt(changed), (12 / round_) ** 4)
