"""Modified policy iteration (Puterman and Shin, 1978)."""

from collections.abc import Iterator

from mdpkit.bellman.capabilities import Capability
from mdpkit.bellman.linear.correction import Correction
from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method


def modified_policy_iteration(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """v ← T_μ^m v, with μ greedy for v. Converges for any m; here m is what cuts the residual to a tenth."""
    chain = operator.chain()
    while True:
        backup = operator.backup(v)
        yield backup
        chain.follow(backup.policy)
        target = max(backup.change.radius / 10, goal.residual)
        v = Correction(operator, chain, backup, goal.expired).sweep(target).result()


METHOD = Method(modified_policy_iteration, frozenset({Capability.CONTRACTION}))
