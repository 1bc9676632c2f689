"""The default method: inexact policy iteration that adapts to how fast the chain mixes."""

import itertools
import math
from collections.abc import Iterator

from mdpkit.bellman.linear.correction import Correction
from mdpkit.bellman.operator import Backup, Chain, Operator, Vector
from mdpkit.methods.goal import Goal

_SLOW_MIXING = 0.9  # the share of the residual that a sweep must leave for the chain to count as slow
_NEARLY_ONE, _ROUGH_ROUNDS = 0.99995, 7  # the first policies are too poor to be worth evaluating well
_FREE_SHARE = 0.25
_PLAIN_ROUNDS = 5  # of a tiny model, which seldom needs more


def adaptive(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """Evaluate each greedy policy roughly, in one of three ways.

    - Tiny models: by elimination.
    - Fast mixing: by plain sweeps, for as long as they work, helped past a few slow modes by a plain Krylov method.
    - Slow mixing: by a preconditioned one, with Gauss-Seidel sweeps between rounds to carry news far.
    """
    chain, notes, on_trial, least = operator.chain(), operator.notes, False, math.inf
    if notes.policy is not None:
        chain.follow(notes.policy)
    for round_ in itertools.count(1):
        yield (backup := operator.backup(v))
        changed, notes.policy = chain.follow(backup.policy), backup.policy
        # With little discount, an error as large as a payoff can make a cycle look good, and throw the values far off.
        least = min(least, backup.change.radius)
        scale = least if operator.discount > _NEARLY_ONE and round_ > _ROUGH_ROUNDS else backup.change.radius
        target = max(scale * _reduction(changed, round_), goal.residual)
        correction, relaxing = Correction(operator, chain, backup, goal.expired), operator.few_actions and changed > 0
        if correction.solve_directly():
            relaxing &= round_ > _PLAIN_ROUNDS
        elif not notes.mixes_slowly and _swept(correction, chain, target, goal):
            relaxing = False
        elif not notes.mixes_slowly and relaxing and not goal.warm:
            # Gauss-Seidel sweeps work best from the lower bound. If the solve after them finds a better order of the
            # states, more of them in that order do more than the solve would.
            v = operator.gauss_seidel(backup.value, chain.discount / (1 - chain.discount) * backup.change.low)
            notes.mixes_slowly = on_trial = True
            continue
        else:
            correction.krylov(max(target / 3, goal.residual), good_enough=target, on_trial=on_trial and relaxing)
            notes.mixes_slowly, on_trial = True, False
            relaxing &= round_ > 1 or changed < 1  # a warm start's first policy only seems all new
        v, threshold = correction.result(), 10 * max(correction.radius, target)
        v = operator.gauss_seidel(v, 0.0, threshold=threshold) if relaxing else v


def _swept(correction: Correction, chain: Chain, target: float, goal: Goal) -> bool:
    """Whether plain sweeps, or a Krylov method on nothing more, reach the target before they stall."""
    # Where actions are many, sweeps are nearly free: spend a part of a backup's cost on them in any case.
    correction.sweep(goal.residual, most=_FREE_SHARE / chain.cost).sweep(target, slowest=_SLOW_MIXING)
    if correction.wants(target) and chain.scattered:
        correction.accelerate(target)
    return not correction.wants(target)


def _reduction(changed: float, round_: int) -> float:
    """How far to cut the residual: further as the policy settles, and in the end to 0, where convergence is certain."""
    return min(0.1, changed**0.75, (12 / round_) ** 4)
