"""Where samples come from when no model is known: a function, a Gymnasium environment, or a log."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from mdpkit.errors import ModelError, blaming
from mdpkit.exact.solve import solve
from mdpkit.learning.experience import END, Experience
from mdpkit.model.labels import Labels, label_array, plain
from mdpkit.model.sampler import Sampler
from mdpkit.model.terms import Sense, Terminal, terminal_states
from mdpkit.runtime.jit import frozen

_EPSILON = 0.1  # of an environment's steps take a random action; only the speed of learning rests on these two
_CURIOUS = 0.5  # of its episodes seek out rarely tried pairs


class Source:
    experience: Experience

    def gather(self, steps: int, greedy: dict[int, int]) -> None:
        """Add to the experience, if it can. `greedy` has the best pair so far in each state, by their numbers."""


class FunctionSource(Source):
    """Takes the known pairs in turn."""

    def __init__(self, sampler: Sampler, rng: np.random.Generator) -> None:
        self._sampler, self._rng, self._next = sampler, rng, 0
        self.experience = Experience(float(sampler.discount), sampler.sense)
        self._number(sampler.start)
        self.experience.starts[plain(sampler.start)] = 1

    def gather(self, steps: int, greedy: dict[int, int]) -> None:
        seen, state, action = self.experience, None, None
        try:
            for _ in range(steps if seen.pairs else 0):
                pair = self._next if self._next < len(seen.pairs) else 0
                state, action = seen.states[seen.pairs[pair][0]], seen.pairs[pair][1]
                following, payoff = self._sampler.sample(state, action, self._rng)
                seen.record(pair, self._number(following), payoff)
                self._next = pair + 1
        except Exception:
            with blaming(f"State {state!r}, action {action!r}, in sample(), which must return (next state, payoff)"):
                raise

    def _number(self, state: Any) -> int:
        if (number := self.experience.numbers.get(state)) is not None:
            return number
        with blaming(f"State {state!r}, in actions()"):
            return self.experience.add_state(plain(state), self._sampler.actions(state))


class EnvironmentSource(Source):
    """Runs episodes. A truncated one is reset, but its last transition goes on to its next state like any other."""

    def __init__(self, env: Any, discount: float, rng: np.random.Generator) -> None:
        spaces = [env.action_space, *getattr(env.observation_space, "spaces", [env.observation_space])]
        discrete = all(type(space).__name__ in ("Discrete", "MultiDiscrete") for space in spaces)
        if not discrete or not hasattr(env.action_space, "n"):
            raise ModelError(
                f"learn needs Discrete actions and discrete observations, not {env.action_space} and "
                f"{env.observation_space}. Discretise them with a wrapper."
            )
        self._env, self._rng, self.experience = env, rng, Experience(discount, "max")
        self._actions = range(int(spaces[0].start), int(spaces[0].start + spaces[0].n))
        space = env.observation_space
        if hasattr(space, "n"):  # so that states keep their numbers
            for state in range(int(space.start), int(space.start + space.n)):
                self.experience.add_state(state, self._actions)
        self._state = self._reset(seed=int(rng.integers(2**31)))
        self._live, self._curious = {self._state}, True

    def gather(self, steps: int, greedy: dict[int, int]) -> None:
        seen, curious = self.experience, self._curious_policy()
        counts, state = seen.counts, self._state
        for uniform in self._rng.random(steps).tolist():
            pairs, planned = seen.pairs_of[state], (curious if self._curious else greedy).get(state)
            rarest = min(pairs, key=counts.__getitem__)
            if uniform < _EPSILON:
                pair = pairs[int(uniform / _EPSILON * len(pairs))]
            else:
                pair = rarest if planned is None or not counts[rarest] else planned
            observation, reward, terminated, truncated, _ = self._env.step(seen.pairs[pair][1])
            state = self._arrive(observation)
            seen.record(pair, END if terminated else state, float(reward))
            (seen.ended if terminated else self._live).add(state)
            if terminated or truncated:
                state = self._reset()
                self._curious = self._rng.random() < _CURIOUS
                self._live.add(state)
        self._state, seen.ended = state, seen.ended - self._live

    def _reset(self, **options: int) -> int:
        state = self._arrive(self._env.reset(**options)[0])
        self.experience.starts[self.experience.states[state]] += 1
        return state

    def _arrive(self, observation: Any) -> int:
        state = observation if type(observation) is int else plain(observation)
        number = self.experience.numbers.get(state)
        return self.experience.add_state(state, self._actions) if number is None else number

    def _curious_policy(self) -> dict[int, int]:
        """The best pairs for a reward that falls with the times that a pair was tried."""
        seen = self.experience
        if not any(seen.counts):
            return {}
        mdp, _, pairs = seen.replay()
        bonus = np.array(seen.counts)[pairs] ** -0.5
        no_terminal_worth = dataclasses.replace(mdp, terminal_reward=frozen(mdp.terminal_reward * 0))
        plan = solve(no_terminal_worth.replace(rewards=bonus, by="pair"))
        return {seen.pairs[pair][0]: pair for pair in pairs[mdp.best_pairs(plan.q())].tolist()}


class LogSource(Source):
    """Any action that the log has anywhere counts as feasible in every state."""

    def __init__(self, columns: dict[str, list[Any]], discount: float, terminal: Terminal | None) -> None:
        sense: Sense = "max" if "reward" in columns else "min"
        self.experience = seen = Experience(discount, sense)
        ends = columns.get("terminated", [False] * len(columns["state"]))
        actions = {action: i for i, action in enumerate(dict.fromkeys(columns["action"]))}
        states = Labels("state", label_array(dict.fromkeys([*columns["state"], *columns["next_state"]])))
        positions, worth = terminal_states(terminal, states)
        if worth.any():
            raise ModelError("A log's terminal states have no worth. Add it to the payoffs that lead there.")
        last = set(states.listed(positions))
        for state in states.listed(np.arange(len(states))):
            seen.add_state(state, () if state in last else actions)
        payoffs = columns["reward" if sense == "max" else "cost"]
        rows = zip(columns["state"], columns["action"], columns["next_state"], payoffs, ends, strict=True)
        live = set(columns["state"])
        for (state, action, following, payoff, ended), n in Counter(rows).items():
            if state in last:
                continue
            pair = seen.pairs_of[seen.numbers[state]][actions[action]]
            seen.record(pair, END if ended else seen.numbers[following], payoff * n, n)
            live.add(state if ended else following)
        seen.ended = {number for state, number in seen.numbers.items() if state not in live}
