"""Backup rules: how a state's value follows from the Q-factors of its actions."""

from collections.abc import Callable
from typing import Any

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.rules.logit import Logit
from mdpkit.bellman.rules.rule import Rule

RULES: dict[str, Callable[[Any], Rule]] = {"temperature": Logit.of}
"""By the argument of `solve` that selects each. Without one the rule is the maximum, which every storage builds in."""


def rule_of(settings: dict[str, Any]) -> tuple[Rule | None, Limits]:
    """The rule that some arguments select, or None for the maximum; and what it lacks."""
    if unknown := sorted(settings.keys() - RULES.keys()):
        raise TypeError(f"There is no argument {unknown[0]!r}.")
    given = [name for name, value in settings.items() if value is not None]
    if not given:
        return None, Limits("the maximum")
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} select different backup rules. Give one.")
    (name,) = given
    return RULES[name](settings[name]), Limits(f"{name}=", frozenset({Capability.MAXIMUM}), "Leave it out.")
