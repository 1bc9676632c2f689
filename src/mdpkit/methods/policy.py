"""Policy iteration."""

from collections.abc import Iterator

from mdpkit.bellman.capabilities import Capability
from mdpkit.bellman.linear.correction import Correction
from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method
from mdpkit.methods.safeguard import safeguarded


@safeguarded
def policy_iteration(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """v ← the value of the policy greedy for v, to within the tolerance. Each policy is at least as good as the last.

    It ends on the certificate, not on a repeated policy, so ties cannot make it cycle.
    """
    chain = operator.chain()
    while True:
        backup = operator.backup(v)
        yield backup
        chain.follow(backup.policy)
        v = Correction(operator, chain, backup, goal.expired).solve(goal.residual).result()


METHOD = Method(policy_iteration, frozenset({Capability.ENDLESS}))
