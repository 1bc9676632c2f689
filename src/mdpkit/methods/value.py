"""Value iteration."""

from collections.abc import Iterator

from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method

_CERTIFY_EVERY = 32  # a long run is certified at each such part of its length; only speed rests on it


def value_iteration(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """v ← Tv. The error bound falls by at least the discount each time, and faster where the chain mixes."""
    done = 0
    while True:
        backup = operator.backup(v, times=int(min(1 + done // _CERTIFY_EVERY, goal.iterations_left)))
        yield backup
        v = backup.value
        done += backup.steps


METHOD = Method(value_iteration, needs_damping=True)
