"""A method that is sure to converge, for when a quicker one stops gaining.

With a discount it is policy iteration with exact evaluations, which never meets a policy twice. Without one, it is the
proximal form of value iteration: from an anchor a, solve the discounted problem w = λTw + (1 - λ)a by such policy
iteration, and make w the next anchor. That converges for any λ below 1, whatever the chains' classes and periods, and
the span of Tw - w never grows from one anchor to the next.
"""

import functools
from collections.abc import Iterator

from mdpkit.bellman.linear.correction import Correction
from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.bellman.stalling import Stall
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Backups

# Only speed rests on these.
_PATIENCE = 20  # backups in which the quick method must halve its least residual
_PATIENCE_WHILE_SPREADING = 1000
_NEGLIGIBLE = 1e-3  # a fall in a value, relative to the greatest rise
_FIRST_GAP, _LEAST_GAP = 1e-3, 1e-12  # 1 - λ
_SHRINK = 30  # the factor by which the gap falls, unless the last anchor has gained as much
_SOLVED = 0.01  # the share of Tw - w within which the discounted problem counts as solved
_EXACT = 1e-9  # the share of its residual that an evaluation leaves

_LEAST_ROUNDS = 500  # after this many rounds without progress, plus one for each state, rounding is in the way


def safeguarded(quick: Backups) -> Backups:
    @functools.wraps(quick)
    def backups(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
        stall, setbacks = Stall(factor=2), 0
        for backup in quick(operator, v, goal):
            yield backup
            # While values spread out from the terminal states, the residual may stay as it is; but none of them falls.
            spreading = operator.has_terminals and backup.change.low > -_NEGLIGIBLE * backup.change.high
            if not stall.update(backup.change.radius):
                v, setbacks = backup.source, 0
            elif spreading:
                v = backup.source
            else:
                setbacks += 1
            if setbacks > _PATIENCE or stall.waited > _PATIENCE_WHILE_SPREADING:
                break
        yield from exact_policy_iteration(operator, v, goal)

    return backups


def exact_policy_iteration(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """It ends only where float64 allows no more progress."""
    chain, space = operator.chain(), operator.space
    ones = space.combine((0, v), plus=1.0)
    n_states = space.dots(ones, ones)[0]  # over all ranks
    stall = Stall(factor=1.01)
    gap = _FIRST_GAP if operator.discount == 1 else 0.0
    anchor = None
    while stall.waited < _LEAST_ROUNDS + n_states:
        backup = operator.backup(v)
        yield backup
        stall.update(backup.change.radius)
        changed = chain.follow(backup.policy)
        if gap:
            pulled = _pulled(operator, backup, anchor or backup, gap)
            if anchor is None or not changed or pulled.change.radius < _SOLVED * backup.change.radius:
                if anchor and backup.change.radius > anchor.change.radius / _SHRINK:
                    gap = max(gap / _SHRINK, _LEAST_GAP)
                anchor = backup
                pulled = _pulled(operator, backup, anchor, gap)
            chain.set_discount(1 - gap)
            backup = pulled
        v = Correction(operator, chain, backup, goal.expired).solve(_EXACT * backup.change.radius).result()
        if not gap and changed and operator.gauss_seidel_pays:  # from a policy's value they can only gain
            v = operator.gauss_seidel(v, 0.0)


def _pulled(operator: Operator, backup: Backup, anchor: Backup, gap: float) -> Backup:
    """With λTw + (1 - λ)a in place of Tw."""
    space = operator.space
    value = space.combine((1, backup.value), (gap, space.combine((1, anchor.source), (-1, backup.value))))
    return backup._replace(value=value, change=space.range_of_difference(value, backup.source))
