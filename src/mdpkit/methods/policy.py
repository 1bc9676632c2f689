"""Policy iteration."""

from collections.abc import Iterator

from mdpkit.bellman.linear.correction import Correction
from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.methods.goal import Goal


def policy_iteration(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """v ← the value of the policy greedy for v, to within the tolerance. Each policy is at least as good as the last.

    It ends on the certificate, not on a repeated policy, so ties cannot make it cycle.
    """
    chain = operator.chain()
    while True:
        yield (backup := operator.backup(v))
        chain.follow(backup.policy)
        correction = Correction(operator, chain, backup, goal.expired)
        if not correction.solve_directly():
            correction.sweep(goal.residual, slowest=0.8).krylov(goal.residual)
        v = correction.result()
