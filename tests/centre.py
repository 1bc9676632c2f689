"""A call centre in continuous time, whose best profit is 68.095 per unit of time."""

from typing import NamedTuple

import mdpkit as mk


class Centre(NamedTuple):
    agents: int = 10
    room: int = 60
    gold: float = 6.0
    other: float = 8.0


def actions(calls, centre):
    return ("all", "gold", "none") if calls < centre.room else ("none",)


def events(calls, admit, centre):
    if admit != "none":
        yield centre.gold, calls + 1, 10
    if admit == "all":
        yield centre.other, calls + 1, 3
    yield min(calls, centre.agents), calls - 1, 0
    yield 0.5 * max(calls - centre.agents, 0), calls - 1, -5


def running(calls, admit, centre):
    return -max(calls - centre.agents, 0)


def centre(interest=0.0, **settings):
    return mk.continuous(actions, events, running, interest, start=0, params=Centre(**settings), fields=["calls"])
