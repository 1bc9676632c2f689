"""Asynchronous policy iteration on Q-factors, one step at a time, for study."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mdpkit.compiler.tabulate import stored_with
from mdpkit.errors import ModelError
from mdpkit.model.functions import Model
from mdpkit.model.labels import label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import as_floats
from mdpkit.model.terms import signed
from mdpkit.policy.exploration import Exploration
from mdpkit.policy.reading import pairs_of, policy_rows
from mdpkit.runtime.jit import Array, Floats, Ints


class Stepper:
    """Equations 3.3 to 3.6 of Bertsekas and Yu or, with rule="classical", 3.1 and 3.2.

    The enhanced rule converges from any start if each pair is evaluated, and each state improved, again and again. The
    classical one can cycle. `q` is by pair and `value` (J) by state; by default Q is 0, and J and `policy` best for Q.
    """

    def __init__(
        self, model: Model | MDP, q: Any = None, value: Any = None, policy: Any = None, rule: str = "enhanced"
    ) -> None:
        if rule not in ("enhanced", "classical"):
            raise ValueError(f'rule must be "enhanced" or "classical"; got {rule!r}.')
        self.mdp, policy = stored_with(model, policy)
        mdp, self.rule = self.mdp, rule
        self._P, self._state = mdp.P, mdp.state_codes()
        self._Q = np.zeros(mdp.n_pairs) if q is None else self._given("q", q, mdp.n_pairs)
        self._J, self._greedy = mdp.terminal_reward.copy(), mdp.first_pair[:-1].copy()
        self.improve()
        if value is not None:
            self._J = np.where(mdp.terminal, self._J, self._given("value", value, mdp.n_states))
        if policy is not None:
            if len(pairs := policy_rows(mdp, policy).successor) != (~mdp.terminal).sum():
                raise ModelError("The starting policy must not randomise. Give one action for each state.")
            self._greedy[~mdp.terminal] = pairs

    @property
    def q(self) -> Floats:
        q: Floats = signed(self._Q, self.mdp.sense).copy()
        return q

    @property
    def value(self) -> Floats:
        value: Floats = signed(self._J, self.mdp.sense).copy()
        return value

    def action(self, state: Any) -> Any:
        """μ(state), or None in a terminal state."""
        mdp, position = self.mdp, self.mdp.state_labels.position(state)
        return None if mdp.terminal[position] else mdp.action_labels[mdp.action_code[self._greedy[position]]]

    def evaluate(self, pairs: Iterable[tuple[Any, Any]] | None = None, exploration: Any = "greedy") -> "Stepper":
        """Update the Q-factors of these (state, action) pairs together; by default, of all."""
        return self.step(pairs, (), exploration)

    def improve(self, states: Iterable[Any] | None = None) -> "Stepper":
        """Set J and μ from Q in these states; by default, in all."""
        return self.step((), states)

    def step(
        self, pairs: Iterable[tuple[Any, Any]] | None, states: Iterable[Any] | None, exploration: Any = "greedy"
    ) -> "Stepper":
        """Both at once, each from the Q and J before the step. None means all."""
        mdp, acting = self.mdp, ~self.mdp.terminal
        evaluated, improved = self._pairs(pairs), self._states(states)
        nu = Exploration.of(mdp, exploration).by_pair(mdp, self._greedy[acting])
        going_on = np.maximum(self._Q, self._J[self._state]) if self.rule == "enhanced" else self._Q
        W = np.bincount(self._state, nu * going_on, mdp.n_states) + mdp.terminal_reward
        new = mdp.reward[evaluated] + mdp.discount * (self._P[evaluated] @ W)
        improved = improved[acting[improved]]
        self._greedy[improved] = np.lexsort((-self._Q, self._state))[mdp.first_pair[improved]]
        self._J[improved], self._Q[evaluated] = self._Q[self._greedy[improved]], new
        return self

    def _states(self, states: Iterable[Any] | None) -> Ints:
        labels = self.mdp.state_labels
        return np.arange(len(labels)) if states is None else np.array(list(map(labels.position, states)), np.int64)

    def _pairs(self, pairs: Iterable[tuple[Any, Any]] | None) -> Ints:
        if pairs is None:
            return np.arange(self.mdp.n_pairs)
        listed = list(pairs)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in listed):
            raise ModelError(f"pairs must be a list of (state, action); got {listed[:3]!r}.")
        return pairs_of(self.mdp, self._states(state for state, _ in listed), label_array(a for _, a in listed))

    def _given(self, name: str, values: Any, n: int) -> Array:
        values = as_floats(values, name)
        if values.shape not in ((), (n,)) or not np.isfinite(values).all():
            raise ModelError(f"{name} has shape {values.shape}. Give {n:,} finite numbers.")
        return np.array(signed(np.broadcast_to(values, n), self.mdp.sense))
