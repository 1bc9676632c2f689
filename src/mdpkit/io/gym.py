"""A model as a Gymnasium environment. `environments.to_gymnasium` imports this on first use."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from mdpkit.compiler.diagnose import actions_at, check_state, step_outcomes
from mdpkit.compiler.primitives import conform
from mdpkit.errors import ModelError
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, plain
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.policy.following import is_forbidden
from mdpkit.runtime.jit import Array

_LARGEST = 1e300  # of a part of an observation; Gymnasium's checker warns of infinite bounds
_MOST_CHECKED = 100_000  # states whose check is remembered; only speed and memory rest on it


class Environment(gymnasium.Env[Any, Any]):
    """Action i is `actions[i]`. Observation i is `states[i]`; if `states` is None, it holds the state's own parts."""

    def __init__(self, model: Model | MDP, states: Labels | None, actions: Labels) -> None:
        self._model, self._states, self._actions = model, states, actions
        self.states = None if states is None else states.array
        self.actions = actions.listed(np.arange(len(actions)))
        self._numbers = {action: number for number, action in enumerate(self.actions)}
        self._checked: set[Any] = set()
        self._ends = model.ends() if isinstance(model, Model) else {}
        self._amount = model.clock.amount if model.clock and model.clock.averaged else 1.0
        self.action_space = gymnasium.spaces.Discrete(len(actions))
        if states is None:
            example = model.some_state() if isinstance(model, Model) else model.state_labels[0]
            self.observation_space = gymnasium.spaces.Box(-_LARGEST, _LARGEST, _parts(example).shape, np.float64)
        else:
            self.observation_space = gymnasium.spaces.Discrete(len(states))
        self._feasible: dict[int, Any] = {}
        self._state: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`options` may give the {"state": ...} to begin in."""
        super().reset(seed=seed)
        model = self._model
        if options and "state" in options:
            model = model.replace(start={plain(options["state"]): 1.0})
        if isinstance(model, Model):
            states, weights = model.starts()
            return self._enter(states[self._drawn(weights)])
        assert model.start is not None
        return self._enter(self._drawn(model.start))

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """In place of an action that is not feasible, the first that is gets taken, and the info says so."""
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if not self.action_space.contains(int(action)):
            raise ModelError(f"There is no action {action}. They are numbered from 0 to {len(self.actions) - 1}.")
        if not self._feasible:
            observation, info = self._enter(self._state)
            return observation, 0.0, True, False, info | {"action": int(action)}
        taken = int(action) if int(action) in self._feasible else next(iter(self._feasible))
        model = self._model
        move = self._stored_move if isinstance(model, MDP) else self._functions_move
        following, payoff = move(model, self._feasible[taken])  # type: ignore[arg-type]
        observation, info = self._enter(following)
        if isinstance(model, MDP):
            worth = signed(model.terminal_reward[following], model.sense)
        else:
            worth = self._ends.get(following, 0.0)
        reward = signed(self._amount * (payoff + model.discount * worth), model.sense)
        return observation, float(reward), not self._feasible, False, info | {"action": taken}

    def action_masks(self) -> Array:
        """Whether each action is feasible now."""
        mask = np.zeros(len(self.actions), bool)
        mask[list(self._feasible)] = True
        return mask

    def _drawn(self, weights: Sequence[float] | Array) -> int:
        cumulative = np.cumsum(np.maximum(weights, 0))
        return int(cumulative.searchsorted(self.np_random.random() * cumulative[-1], side="right"))

    def _stored_move(self, mdp: MDP, pair: int) -> tuple[int, float]:
        begin, end = map(int, mdp.rows.first[pair : pair + 2])
        entry = begin + self._drawn(mdp.rows.probability[begin:end])
        payoff = signed(mdp.reward[pair], mdp.sense) if mdp.own_payoffs is None else mdp.own_payoffs[entry]
        return int(mdp.rows.successor[entry]), float(payoff)

    def _functions_move(self, model: Model, action: Any) -> tuple[Any, float]:
        state, total = self._state, 0.0
        for step in range(len(model.then) + 1):
            outcomes = step_outcomes(model, step, state, action)
            _, following, payoff = outcomes[self._drawn([float(own[0]) for own in outcomes])]
            state = conform(following, None)
            total += payoff
        if model.moves_onto_grid:
            shares, positions = zip(*model.axis_grid.shares(state, model.clip), strict=True)
            state = model.axis_grid[positions[self._drawn(shares)]]
        return state, total

    def _enter(self, state: Any) -> tuple[Any, dict[str, Any]]:
        """`state` is a position in a stored model, and otherwise a label."""
        model, self._state = self._model, state
        if isinstance(model, MDP):
            pairs = range(*model.first_pair[state : state + 2])
            offered = zip(model.action_labels.listed(model.action_code[pairs.start : pairs.stop]), pairs, strict=True)
            label = model.state_labels[state]
        else:
            if state not in self._checked:
                check_state(model, state, None if model.grid is None else model.grid_labels())
                if len(self._checked) < _MOST_CHECKED:
                    self._checked.add(state)
            feasible = [own for own in actions_at(model, state) if not is_forbidden(model, state, own)]
            offered, label = zip(feasible, feasible, strict=True), state
        self._feasible = {self._number(action, label): key for action, key in offered}
        if self._states is None:
            observation: Any = _parts(label)
        else:
            observation = state if isinstance(model, MDP) else self._states.position(label)
        return observation, {"state": label, "action_mask": self.action_masks().astype(np.int8)}

    def _number(self, action: Any, state: Any) -> int:
        if action not in self._numbers:
            raise ModelError(f"State {state!r} has the action {action!r}, which actions= leaves out. Add it.")
        return self._numbers[action]


def _parts(state: Any) -> Array:
    try:
        if any(isinstance(part, str) for part in (state if isinstance(state, tuple) else [state])):
            raise ValueError
        return np.array(state, np.float64).ravel()
    except (TypeError, ValueError):
        raise ModelError(f'The state {state!r} is not made of numbers. Give observe="position".') from None
