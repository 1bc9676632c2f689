"""Which column of a transition table is which."""

import re
from collections.abc import Sequence

from mdpkit.model.errors import ModelError

_SPELLINGS = {
    "state": ("state", "idstatefrom", "s", "from", "fromstate"),
    "action": ("action", "idaction", "a"),
    "next_state": ("nextstate", "idstateto", "snext", "to", "tostate"),
    "probability": ("probability", "prob", "p"),
    "reward": ("reward", "rewards", "r"),
    "cost": ("cost", "costs"),
    "terminated": ("terminated", "done"),
    "outcome": ("idoutcome",),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_NEEDED = ("state", "action", "next_state", "probability")

EXPECTED_LOG = "state, action, next_state, reward or cost, and perhaps terminated"
EXPECTED = "state, action, next_state, probability, and reward or cost"


def role_of(name: object) -> str | None:
    """What a column of this name holds, whatever its letter case, spaces and underscores."""
    return _ROLES.get(re.sub(r'[\s_."-]', "", str(name).lower()))


def find_columns(names: Sequence[object], where: str, *, log: bool = False) -> dict[str, int]:
    """The position of the column for each role. A `log` of transitions has no probabilities, and may mark endings."""
    found: dict[str, int] = {}
    for position, name in enumerate(names):
        if (role := role_of(name)) is None:
            continue
        if role in found:
            raise ModelError(f"{where} has two columns for the {role}: {names[found[role]]!r} and {name!r}. Keep one.")
        found[role] = position
    if "reward" in found and "cost" in found:
        raise ModelError(f"{where} has both a reward and a cost column. Keep one; a reward is a negative cost.")
    if (alien := "probability" if log else "terminated") in found:
        remedy = (
            "Load it as a model." if log else "Leave it out, and name the states where the process ends in terminal=."
        )
        raise ModelError(f"{where} has a column {names[found[alien]]!r}, which does not belong here. {remedy}")
    missing = [role for role in _NEEDED if role not in found and role != alien]
    if "reward" not in found and "cost" not in found:
        missing.append("reward or cost")
    if missing:
        raise ModelError(
            f"{where} has no column for the {', '.join(missing)}; it has {', '.join(map(repr, names[:12]))}. "
            f"Name the columns {EXPECTED_LOG if log else EXPECTED}."
        )
    return found
