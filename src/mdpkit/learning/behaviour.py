"""The behaviour policy: the one that acts while samples are gathered."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from mdpkit.compiler.primitives import draw
from mdpkit.errors import blaming
from mdpkit.learning.worlds import World
from mdpkit.policy.exploration import at_step, epsilon_of
from mdpkit.policy.table import infeasible

GREEDY = object()
"""In place of an action, where the learner's best one is to be taken."""


def behave(given: Any, step: int, world: World, actions: tuple[Any, ...], rng: np.random.Generator) -> Any:
    """The action that the user's behaviour takes in the world's present state, or `GREEDY`."""
    given = at_step(given, step)
    if isinstance(given, str | numbers.Real):
        return actions[rng.integers(len(actions))] if rng.random() < epsilon_of(given, "behaviour") else GREEDY
    ask = given.__getitem__ if isinstance(given, Mapping) else getattr(given, "action", given)
    try:
        action = world.label(draw(ask(world.shown), rng.random()))
    except Exception:
        with blaming(f"State {world.shown!r}, in the behaviour"):
            raise
    if action not in actions:
        raise infeasible(world.shown, action, actions)
    return action
