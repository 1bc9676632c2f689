"""Slips of the keyboard that would turn one state or action of a typed table into two."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.faults import Faults
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.terms import SUM_TOLERANCE
from mdpkit.runtime.jit import Array
from mdpkit.tables.table import Table


def check_spelling(table: Table, faults: Faults) -> None:
    """Report labels that differ only in letter case, where the table shows that one has taken rows of the other."""
    groups = _twins(table.states)
    reached = np.bincount(table.next_state, minlength=len(table.states)) > 0 if groups else np.empty(0)
    for twins in groups:
        strays = [state for state in reversed(twins) if not reached[state]]
        for stray in strays[: len(twins) - 1]:
            _report(table, table.states, twins, stray, table.state == stray, "nothing leads to it", faults)
    by_rates = "rate" in table.timing  # which have no sum to show a slip, so that a stray full stop is looked for too
    sign = "the same state has both" if by_rates else "its probabilities sum to less than 1"
    for twins in _twins(table.actions, ending="." if by_rates else ""):
        for stray in reversed(twins):
            own = table.action == stray
            mass = np.bincount(table.state[own], table.probability[own], len(table.states))
            has_twin = np.isin(table.state, table.state[np.isin(table.action, twins) & ~own])
            split = own & has_twin & (by_rates | (mass < 1 - SUM_TOLERANCE)[table.state])
            if split.any():
                _report(table, table.actions, twins, stray, split, sign, faults)
                break


def check_log_spelling(log: dict[str, list[Any]], locate: Callable[[int], str]) -> None:
    """A log has no sums to tell a slip from a second label, so any two that differ only in letter case are refused."""
    for kind, column in (("state", log["state"] + log["next_state"]), ("action", log["action"])):
        labels = Labels(kind, label_array(dict.fromkeys(column)))
        if groups := _twins(labels):
            first, second = groups[0][:2]
            raise ModelError(
                f"{locate(column.index(labels[second]) % len(log['state']))}: {kind} {labels[second]!r} looks like "
                f"{labels[first]!r}. Spell them alike or, if they are different, rename one."
            )


def _twins(labels: Labels, ending: str = "") -> list[list[int]]:
    """The positions of each group of labels that differ only in letter case, or by this ending."""
    if not isinstance(labels[0], str):
        return []
    folded = [unicodedata.normalize("NFKC", label).casefold().removesuffix(ending) for label in labels.array.tolist()]
    if len(set(folded)) == len(folded):
        return []
    groups = defaultdict(list)
    for position, label in enumerate(folded):
        groups[label].append(position)
    return [group for group in groups.values() if len(group) > 1]


def _report(table: Table, labels: Labels, twins: list[int], stray: int, rows: Array, sign: str, faults: Faults) -> None:
    other = next(labels[twin] for twin in twins if twin != stray)
    problem = f"{labels.kind} {labels[stray]!r} looks like {other!r}, and {sign}"
    remedy = "Spell them alike or, if they are different, rename one."
    faults.add("misspellings", np.flatnonzero(rows)[:1], lambda row: f"{table.locate(row)}: {problem}. {remedy}")
