"""Let a method do most of its work with rough backups, which try only a few of each state's many actions.

Only full backups reach the driver, so a rough one that misses the best action costs time and never the answer.
"""

import itertools
import math
from collections.abc import Iterator

from mdpkit.bellman.certificate import certify
from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.bellman.stalling import Stall
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Backups

# Only speed rests on these.
_MOST_ROUNDS = 60  # between two full backups
_PATIENCE = 8  # rough backups in which the residual must halve
_ROOM = 1.5  # times the residual that evaluations aim for, which still certifies the goal
_WORTHWHILE = 4  # the factor by which the rough backups between two full ones must cut the residual
_MOST_FAILURES = 2  # to do so, after which the actions are taken to have no useful order


def with_near_search(method: Backups) -> Backups:
    def backups(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
        failures, residual = 0, math.inf
        while operator.near_search_pays and failures < _MOST_FAILURES:
            if operator.discount < 1 or goal.error:  # otherwise only a certificate can tell what to aim for
                v = _roughly_solved(method, operator, v, goal)
            backup = operator.backup(v)
            yield backup
            failures += backup.change.radius * _WORTHWHILE >= residual
            v, residual = backup.value, backup.change.radius
        yield from method(operator, v, goal)

    return backups


def _roughly_solved(method: Backups, operator: Operator, v: Vector, goal: Goal) -> Vector:
    stall, aimless = Stall(factor=2), not goal.error
    operator.search_nearby(True)
    try:
        for backup in itertools.islice(method(operator, v, goal), _MOST_ROUNDS):
            v, residual = backup.source, backup.change.radius
            if aimless:  # it proves nothing, but shows the size of the values
                goal.update(certify(backup, operator.discount, operator.has_terminals), 0.0, 1 - operator.discount)
            if operator.has_terminals:
                residual = max(residual, backup.change.largest / 2)
            if residual <= _ROOM * goal.residual or stall.update(residual) > _PATIENCE or goal.expired():
                break
    finally:
        operator.search_nearby(False)
    return v
