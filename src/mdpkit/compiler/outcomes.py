"""The one walk over a pair's outcomes. Every loop folds its own `visit` over them, and none asks `transitions` itself.

So this is the only place that says what a valid outcome is. `steps` makes one `Dynamics` of a period in several steps.
"""

from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.primitives import conform, shared, shared_with_users
from mdpkit.model.terms import LARGEST_PAYOFF, NEGATIVE_TOLERANCE
from mdpkit.runtime.rounding import add_product

_EXACT_SUM = 1e-12  # probabilities that sum to within this of 1 need no rescaling before a draw


class Dynamics(NamedTuple):
    """A model as a loop sees it: `actions(state, *action_args)` and `transitions(state, action, *extra)`."""

    like: Any  # a next state; it comes first, since Numba warns of any tuple that begins with a function
    like_action: Any
    actions: Any
    action_args: tuple[Any, ...]
    transitions: Any
    extra: tuple[Any, ...]
    sign: float
    """Turns a payoff into a reward."""
    tolerance: float
    """How far from 1 the probabilities of an action may sum."""


class Walk(NamedTuple):
    total: Any
    """What the last visit gave."""
    mass: float
    """The sum of the probabilities, by which any expectation must be divided."""
    lost: float
    """What rounding took from it."""
    forbidden: bool
    """Whether a reward was -inf. Then nothing else here means anything."""
    drawn: Any
    """The next state that the uniform number picks."""
    drawn_reward: float


@shared_with_users
def walk(
    dynamics: Dynamics,
    state: Any,
    action: Any,
    visit: Any,
    total: Any,
    context: Any,
    uniform: float = 0.0,
    surveyed: bool = False,
) -> Walk:
    """total ← visit(total, the mass so far, probability, next state, reward, context), for each outcome that can occur.

    Raises at any fault, which `diagnose` then words. A pair that was `surveyed` has passed these checks already, and
    even its rewards of -inf are visited.
    """
    mass = lost = drawn_reward = 0.0
    forbidden = False
    drawn = dynamics.like
    for chance, following, payoff in dynamics.transitions(state, action, *dynamics.extra):
        probability = float(chance)
        if probability > 0:
            reward = dynamics.sign * float(payoff)
            successor = conform(following, dynamics.like)
            if mass <= uniform:
                drawn, drawn_reward = successor, reward
            if surveyed or abs(reward) <= LARGEST_PAYOFF:
                total = visit(total, mass + lost, probability, successor, reward, context)
            elif reward == -np.inf:
                forbidden = True
            else:
                raise ValueError("a bad payoff")
            mass, lost = add_product(mass, lost, probability, 1.0)
        elif not (surveyed or probability >= -NEGATIVE_TOLERANCE):
            raise ValueError("a bad probability")
    if not (surveyed or forbidden or (mass > 0 and abs(mass - 1) < dynamics.tolerance)):
        raise ValueError("probabilities that do not sum to 1")
    return Walk(total, mass, lost, forbidden, drawn, drawn_reward)


@shared_with_users
def rescaled_walk(
    dynamics: Dynamics, state: Any, action: Any, visit: Any, total: Any, context: Any, uniform: float
) -> Walk:
    """The walk of a step that is taken. It is made once more if the uniform number must be rescaled."""
    rescaled = False
    while True:
        found: Walk = walk(dynamics, state, action, visit, total, context, uniform)
        if rescaled or found.forbidden or abs(found.mass - 1) < _EXACT_SUM:
            return found
        uniform *= found.mass
        rescaled = True


@shared
def ignore(total: Any, mass: float, probability: float, state: Any, reward: float, context: Any) -> Any:
    """The visit that does nothing."""
    return total
