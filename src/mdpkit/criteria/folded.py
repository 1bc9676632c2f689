"""The answer for a model with chance steps, from that for its unfolded form, in which its own states come first."""

import dataclasses

from mdpkit.bellman.operator import LazyPolicy
from mdpkit.methods.certifier import Enclosure
from mdpkit.model.labels import Labels
from mdpkit.policy.table import TablePolicy


def folded(whole: Enclosure, policy: LazyPolicy, states: Labels) -> tuple[Enclosure, LazyPolicy]:
    n = len(states)

    def own_policy() -> TablePolicy:
        table = policy()
        first = table.first[: n + 1]
        return dataclasses.replace(table, states=states, first=first, code=table.code[: first[-1]])

    future = None if whole.future is None else whole.future[:n]
    return whole._replace(low=whole.low[:n], middle=whole.middle[:n], high=whole.high[:n], future=future), own_policy
