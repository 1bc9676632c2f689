"""The default method: inexact policy iteration that adapts to how fast the chain mixes."""

import itertools
import math
from collections.abc import Iterator

from mdpkit.bellman.linear.correction import Correction
from mdpkit.bellman.operator import Backup, Chain, Operator, Vector
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method
from mdpkit.methods.nearby import with_near_search
from mdpkit.methods.safeguard import safeguarded

# Only speed rests on these.
_SLOW_MIXING = 0.9  # the share of the residual that a sweep must leave for the chain to count as slow
_SLOW_FINISH = 0.96  # likewise, once sweeps alone have settled the policy
_NEARLY_ONE = 0.99995  # a discount from which rough evaluations are risky
_ROUGH_ROUNDS = 7  # whose policies are too poor to be worth evaluating well even then
_FREE_SHARE = 0.25  # of a backup's cost, which is spent on sweeps in any case
_PLAIN_ROUNDS = 5  # that a tiny model gets before any Gauss-Seidel sweeps; it seldom needs more
_CHEAP_SWEEP = 0.21  # of a backup's cost, as with five actions or more
_OPENING_SWEEPS = 20  # in each of the opening rounds
_MOST_STATES, _FEW_STATES, _SETTLING_RATE = 0.5, 0.03, 0.75  # see `_Opening`
_LEAST_REDUCTION = 0.1  # every evaluation cuts the residual at least to this share
_SETTLING_POWER = 0.75  # and to this power of the share of states whose action changed
_USUAL_ROUNDS, _LATE_POWER = 12, 4  # and to (usual rounds / rounds so far) to this power
_KRYLOV_MARGIN = 3  # by which BiCGStab aims beyond its target, since it measures another norm
_NOTABLE_MOVE = 10  # residuals by which a value must move for Gauss-Seidel sweeps to go on from its state


@safeguarded
def adaptive(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """Evaluate each greedy policy roughly, in one of three ways.

    - Tiny models: by elimination.
    - Fast mixing: by plain sweeps, for as long as they work, helped past a few slow modes by a plain Krylov method.
    - Slow mixing: by a preconditioned one, with Gauss-Seidel sweeps between rounds to carry changes far.
    """
    chain, notes = operator.chain(), operator.notes
    if notes.policy is not None:
        chain.follow(notes.policy)
    order_on_trial = False
    least_residual = math.inf
    opening = _Opening(operator, chain, goal)
    for round_ in itertools.count(1):
        backup = operator.backup(v)
        yield backup
        changed = chain.follow(backup.policy)
        notes.policy = backup.policy

        # With little discount, an error as large as a payoff can make a cycle look good, and throw the values far off.
        least_residual = min(least_residual, backup.change.radius)
        cautious = operator.discount > _NEARLY_ONE and round_ > _ROUGH_ROUNDS
        residual = least_residual if cautious else backup.change.radius
        target = max(residual * _reduction(changed, round_), goal.residual)

        correction = Correction(operator, chain, backup, goal.expired)
        wants_gauss_seidel = operator.gauss_seidel_pays and changed > 0
        if correction.solve_directly():
            wants_gauss_seidel &= round_ > _PLAIN_ROUNDS
        elif not notes.mixes_slowly and _swept(correction, chain, target, goal, opening, changed):
            wants_gauss_seidel = False
        elif not notes.mixes_slowly and wants_gauss_seidel and not (goal.warm or opening.has_spread_news):
            # Gauss-Seidel sweeps work best from the lower bound. If the solve after them finds a better order of the
            # states, more of them in that order do more than the solve would.
            v = operator.gauss_seidel(backup.value, chain.discount / (1 - chain.discount) * backup.change.low)
            notes.mixes_slowly = order_on_trial = True
            continue
        else:
            aim = max(target / _KRYLOV_MARGIN, goal.residual)
            correction.krylov(aim, good_enough=target, on_trial=order_on_trial and wants_gauss_seidel)
            notes.mixes_slowly, order_on_trial = True, False
            wants_gauss_seidel &= round_ > 1 or changed < 1  # a warm start's first policy only seems all new
        v = correction.result()
        if wants_gauss_seidel:
            v = operator.gauss_seidel(v, 0.0, threshold=_NOTABLE_MOVE * max(correction.radius, target))


class _Opening:
    """With many actions, a round of a few sweeps costs a third of a preconditioned one. So such rounds open a solve.

    They go on if the first changes most states' actions, and then for as long as ever fewer change. If it changes few,
    news has yet to spread from some goal, which Gauss-Seidel sweeps do better.
    """

    def __init__(self, operator: Operator, chain: Chain, goal: Goal) -> None:
        cheap = operator.gauss_seidel_pays and chain.cost < _CHEAP_SWEEP
        self._open = cheap and operator.discount <= _NEARLY_ONE and not goal.warm
        self._rounds = 0

    def goes_on(self, changed: float, *, slow: bool) -> bool:
        """Asked once a round, with the share of states whose action changed, and how its first sweeps went."""
        if self._rounds == 0:
            self._open &= slow
        elif self._rounds == 1:
            self._open &= changed > _MOST_STATES
        else:
            self._open &= _FEW_STATES < changed <= _SETTLING_RATE ** (self._rounds - 1)
        self._rounds += self._open
        return self._open

    @property
    def has_spread_news(self) -> bool:
        return self._rounds > 1


def _swept(correction: Correction, chain: Chain, target: float, goal: Goal, opening: _Opening, changed: float) -> bool:
    """Whether plain sweeps, or a Krylov method on nothing more, do enough before they stall."""
    before = correction.radius
    correction.sweep(goal.residual, most=_FREE_SHARE / chain.cost)
    if opening.goes_on(changed, slow=correction.radius > _SLOW_MIXING * before):
        correction.sweep(target, most=_OPENING_SWEEPS)
        return True
    correction.sweep(target, slowest=_SLOW_FINISH if opening.has_spread_news else _SLOW_MIXING)
    if correction.wants(target) and chain.scattered:
        correction.accelerate(target)
    return not correction.wants(target)


def _reduction(changed: float, round_: int) -> float:
    """How far to cut the residual: further as the policy settles, and in the end to 0, which is policy iteration."""
    return float(min(_LEAST_REDUCTION, changed**_SETTLING_POWER, (_USUAL_ROUNDS / round_) ** _LATE_POWER))


METHOD = Method(with_near_search(adaptive), decomposes=True)
