"""Policies that work out each action when they are asked."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.compiler.outcomes import Dynamics, ignore, walk
from mdpkit.compiler.primitives import conform, shared_with_users
from mdpkit.compiler.runner import Runner
from mdpkit.compiler.thinning import walkable
from mdpkit.model.mdp import MDP
from mdpkit.policy.base import InLoop, Policy, ask
from mdpkit.policy.table import TablePolicy


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionPolicy(Policy):
    """A user's function of the state."""

    function: Callable[..., Any]
    extra: tuple[Any, ...] = ()
    """The model's params, if the function takes them."""

    def action(self, state: Any) -> Any:
        return self.function(state, *self.extra)

    def in_loop(self, runner: Runner) -> InLoop:
        return runner.own(ask), (runner.extra[: len(self.extra)], runner.users(self.function))

    def user_functions(self) -> list[Callable[..., Any]]:
        return [self.function]


class UniformPolicy(Policy):
    """Takes all feasible actions alike, in whatever model it is used with."""

    def action(self, state: Any) -> Any:
        raise NotImplementedError("The uniform policy has no actions apart from a model.")

    def table_over(self, mdp: MDP) -> TablePolicy:
        probability = 1 / np.diff(mdp.first_pair)[mdp.state_codes()]
        return TablePolicy(mdp.state_labels, mdp.first_pair, mdp.action_labels, mdp.action_code, probability)

    def possible_actions(self, state: Any) -> list[Any]:
        return []  # none that could be infeasible

    def in_loop(self, runner: Runner) -> InLoop:
        return runner.own(any_action), (runner.for_model(walkable(runner.model)).dynamics,)

    def user_functions(self) -> list[Callable[..., Any]]:
        return []


@shared_with_users
def any_action(state: Any, uniform: float, dynamics: Dynamics) -> Any:
    count = 0
    for action in dynamics.actions(state, *dynamics.action_args):
        count += _is_feasible(state, action, dynamics)
    if not count:
        raise ValueError("no action")
    choice, left = dynamics.like_action, int(uniform * count)
    for action in dynamics.actions(state, *dynamics.action_args):
        if left >= 0 and _is_feasible(state, action, dynamics):
            choice = conform(action, dynamics.like_action)
            left -= 1
    return choice


@shared_with_users
def _is_feasible(state: Any, action: Any, dynamics: Dynamics) -> bool:
    return not walk(dynamics, state, action, ignore, 0, 0).forbidden
