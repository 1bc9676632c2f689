"""A call centre that may turn callers away. Time is in units of the mean length of a call."""

from typing import NamedTuple

import mdpkit as mk


class Centre(NamedTuple):
    agents: int = 10
    room: int = 60
    gold: float = 6.0  # calls per unit of time, which earn 10 each
    other: float = 8.0  # and those which earn 3


def actions(calls, centre):
    return ("all", "gold", "none") if calls < centre.room else ("none",)


def events(calls, admit, centre):
    if admit != "none":
        yield centre.gold, calls + 1, 10
    if admit == "all":
        yield centre.other, calls + 1, 3
    yield min(calls, centre.agents), calls - 1, 0  # a call ends
    yield 0.5 * max(calls - centre.agents, 0), calls - 1, -5  # a waiting caller hangs up


def running(calls, admit, centre):
    return -max(calls - centre.agents, 0)


model = mk.continuous(actions, events, running, start=0, params=Centre(), fields=["calls"])
