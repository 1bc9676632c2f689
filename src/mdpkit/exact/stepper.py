"""Asynchronous policy iteration on Q-factors, one step at a time, for study."""

from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.errors import ModelError
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.matching import ByState
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import as_floats
from mdpkit.model.terms import rewards_by_state, signed
from mdpkit.policy.base import Policy
from mdpkit.policy.exploration import Exploration, ExplorationLike
from mdpkit.policy.reading import PolicyLike, policy_rows, stored_with
from mdpkit.policy.table import pairs_of
from mdpkit.runtime.jit import Floats, Ints

Pairs = Iterable[tuple[Hashable, Hashable]]


class Stepper(Policy):
    """Asynchronous policy iteration on Q-factors, with each update in your hands. docs/learning.md has the equations.

    Args:
        model: A discounted model that fits in memory.
        q: The Q-factor of each pair to start from; 0 by default.
        value: J, the value of each state to start from; by default the best of its Q-factors.
        policy: μ, the policy to start from; by default the best for `q`.
        rule: "enhanced", which converges from any start if each pair is evaluated and each state is improved again and
            again; or "classical", which can cycle.

    Example:
        >>> stepper = mk.Stepper(mk.load("examples/machine.csv", discount=0.95))
        >>> stepper.evaluate().improve(["Worn"]).value.tolist()
        [0.0, 15.0, 0.0, 0.0]
    """

    _public: ClassVar[tuple[str, ...]] = ("evaluate", "improve", "mdp", "q", "rule", "step", "value")

    def __init__(
        self,
        model: Model | MDP,
        q: ArrayLike | None = None,
        value: ByState | None = None,
        policy: PolicyLike | None = None,
        rule: Literal["enhanced", "classical"] = "enhanced",
    ) -> None:
        if rule not in ("enhanced", "classical"):
            raise ValueError(f'rule must be "enhanced" or "classical"; got {rule!r}.')
        mdp, acting = stored_with(check_model(model), "uniform" if policy is None else policy)
        self.mdp, self.rule = mdp, rule
        self._P, self._state = mdp.P, mdp.state_codes()
        factors = as_floats(0 if q is None else q, "q")
        if factors.shape not in ((), (mdp.n_pairs,)) or not np.isfinite(factors).all():
            raise ModelError(f"q has shape {factors.shape}. Give {mdp.n_pairs:,} finite numbers.")
        self._Q = np.array(signed(np.broadcast_to(factors, mdp.n_pairs), mdp.sense))
        self._J = mdp.terminal_reward.copy()
        self._greedy = mdp.first_pair[:-1].copy()
        self.improve()
        if value is not None:
            self._J = np.where(mdp.terminal, self._J, rewards_by_state(value, mdp.state_labels, mdp.sense, "value"))
        if policy is not None:
            pairs = policy_rows(mdp, acting).successor
            if len(pairs) != (~mdp.terminal).sum():
                raise ModelError("The starting policy must not randomise. Give one action for each state.")
            self._greedy[~mdp.terminal] = pairs

    @property
    def q(self) -> Floats:
        """Q, by pair."""
        q: Floats = signed(self._Q, self.mdp.sense).copy()
        return q

    @property
    def value(self) -> Floats:
        """J, by state."""
        value: Floats = signed(self._J, self.mdp.sense).copy()
        return value

    def action(self, state: Any) -> Any:
        """μ(state), or None in a terminal state."""
        mdp, position = self.mdp, self.mdp.state_labels.position(state)
        return None if mdp.terminal[position] else mdp.action_labels[mdp.action_code[self._greedy[position]]]

    def evaluate(self, pairs: Pairs | None = None, exploration: ExplorationLike = "greedy") -> Self:
        """Update the Q-factors of these (state, action) `pairs` together, by default all, with `exploration` as ν."""
        return self.step(pairs, (), exploration)

    def improve(self, states: Iterable[Hashable] | None = None) -> Self:
        """Set J and μ from Q in these `states`; by default, in all."""
        return self.step((), states)

    def step(
        self, pairs: Pairs | None, states: Iterable[Hashable] | None, exploration: ExplorationLike = "greedy"
    ) -> Self:
        """Evaluate `pairs` under `exploration` and improve `states`, both from the old Q and J. None means all."""
        mdp, acting = self.mdp, ~self.mdp.terminal
        evaluated, improved = self._pairs(pairs), self._states(states)
        nu = Exploration.of(mdp, exploration).by_pair(mdp, self._greedy[acting])
        going_on = np.maximum(self._Q, self._J[self._state]) if self.rule == "enhanced" else self._Q
        W = np.bincount(self._state, nu * going_on, mdp.n_states) + mdp.terminal_reward
        new = mdp.reward[evaluated] + mdp.discount * (self._P[evaluated] @ W)
        improved = improved[acting[improved]]
        self._greedy[improved] = np.lexsort((-self._Q, self._state))[mdp.first_pair[improved]]
        self._J[improved] = self._Q[self._greedy[improved]]
        self._Q[evaluated] = new
        return self

    def _states(self, states: Iterable[Hashable] | None) -> Ints:
        labels = self.mdp.state_labels
        return np.arange(len(labels)) if states is None else np.array(list(map(labels.position, states)), np.int64)

    def _pairs(self, pairs: Pairs | None) -> Ints:
        if pairs is None:
            return np.arange(self.mdp.n_pairs)
        listed = list(pairs)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in listed):
            raise ModelError(f"pairs must be a list of (state, action); got {listed[:3]!r}.")
        actions, codes = Labels.encode("action", label_array(action for _, action in listed))
        return pairs_of(self.mdp, self._states(state for state, _ in listed), actions, codes)
