"""The bounds on a model with chance steps, from those on its unfolded form."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Backup, LazyPolicy, Notes, Vector
from mdpkit.methods.certifier import Certifier, Enclosure
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Backups
from mdpkit.model.labels import Labels
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Floats


class Folded(Certifier):
    """It leaves out the states part-way through a period, which come last among the `count`."""

    def __init__(self, inner: Certifier, states: Labels, count: int) -> None:
        self._inner, self._states, self._count = inner, states, count
        self.stall_cause = inner.stall_cause

    def __getattr__(self, name: str) -> Any:
        """`operator` and `gap`, which change during the solve."""
        return getattr(self._inner, name)

    @property
    def notes(self) -> Notes | None:
        return None

    def start(self, values: Floats | None) -> Vector:
        return self._inner.start(None if values is None else np.pad(values, (0, self._count - len(values)), "mean"))

    def backups(self, method: Backups, v: Vector, goal: Goal) -> Iterator[Backup]:
        return self._inner.backups(method, v, goal)

    def good_enough(self, certificate: Certificate) -> bool:
        return self._inner.good_enough(certificate)

    def certify(self, backup: Backup, goal: Goal) -> Certificate:
        return self._inner.certify(backup, goal)

    def near_rounding(self, certificate: Certificate, goal: Goal) -> bool:
        return self._inner.near_rounding(certificate, goal)

    def enclosure(self, certificate: Certificate) -> Enclosure:
        found, n = self._inner.enclosure(certificate), len(self._states)
        future = None if found.future is None else found.future[:n]
        return found._replace(low=found.low[:n], middle=found.middle[:n], high=found.high[:n], future=future)

    def policy(self, certificate: Certificate) -> LazyPolicy:
        whole = self._inner.policy(certificate)

        def own() -> TablePolicy:
            table = whole()
            first = table.first[: len(self._states) + 1]
            return dataclasses.replace(table, states=self._states, first=first, code=table.code[: first[-1]])

        return own
