"""Value iteration."""

from collections.abc import Iterator

from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.methods.goal import Goal


def value_iteration(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """v ← Tv. The error bound falls by at least the discount each time, and faster where the chain mixes."""
    done = 0
    while True:
        # Long runs are certified every few percent, which keeps Python out of the way of small models.
        backup = operator.backup(v, times=int(min(1 + done // 32, goal.iterations_left)))
        yield backup
        v, done = backup.value, done + backup.steps
