"""Where a table's samples come from when no model is known: a function, episodes, or a log."""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np

from mdpkit.learning.behaviour import GREEDY, behave
from mdpkit.learning.curve import Episode
from mdpkit.learning.experience import END, Experience, Implied
from mdpkit.learning.worlds import Environment, SampledWorld, World, sampled, state_of
from mdpkit.model.lattice import subset
from mdpkit.model.terms import Start, Terminal, signed
from mdpkit.runtime.jit import Floats

# Only the speed of learning rests on these.
_EPSILON = 0.1  # of a greedy episode's steps take a random action
_CURIOUS = 0.5  # of the episodes seek out rarely tried pairs
_CURIOUS_STEPS = 200  # for which they do, at least
_PATIENCE = 0.95  # the discount of the search for those
_UNTRIED = 1 / (1 - _PATIENCE)  # the most novelty that a pair can have
_NOVELTY_SWEEPS = 60


class Source(abc.ABC):
    episodes: list[Episode]

    @abc.abstractmethod
    def implied(self) -> Implied:
        """The model that the samples imply."""

    @abc.abstractmethod
    def unseen(self) -> list[tuple[Any, Any]]: ...

    @abc.abstractmethod
    def dead_ends(self) -> list[Any]:
        """States that were reached and have actions, none of them tried."""


class LiveSource(Source):
    def __init__(self, world: World, rng: np.random.Generator) -> None:
        self.world, self._rng = world, rng
        self.experience = Experience(world.discount, world.sense)
        self.episodes = []
        self.steps = 0

    @abc.abstractmethod
    def gather(self, steps: int, greedy: dict[int, int]) -> None:
        """Add to the experience. `greedy` has the best pair so far in each state, by their numbers."""

    def implied(self) -> Implied:
        return self.experience.implied()

    def unseen(self) -> list[tuple[Any, Any]]:
        return self.experience.unseen()

    def dead_ends(self) -> list[Any]:
        return self.experience.dead_ends()

    def _number(self, state: Any) -> int:
        number = self.experience.numbers.get(state)
        return self.experience.add_state(state, self.world.actions(state)) if number is None else number


class FunctionSource(LiveSource):
    """Takes the known pairs in turn."""

    def __init__(self, world: SampledWorld, rng: np.random.Generator) -> None:
        super().__init__(world, rng)
        self._sampler, self._next = world.sampler, 0
        start = state_of(world.sampler.start)
        self._number(start)
        self.experience.starts[start] = 1

    def gather(self, steps: int, greedy: dict[int, int]) -> None:
        seen = self.experience
        for _ in range(steps if seen.pairs else 0):
            pair = self._next if self._next < len(seen.pairs) else 0
            state, action = seen.pairs[pair]
            following, payoff = sampled(self._sampler, seen.states[state], action, self._rng)
            seen.record(pair, self._number(state_of(following)), payoff)
            self._next = pair + 1
        self.steps += steps


class EpisodeSource(LiveSource):
    """A truncated episode is reset, but its last transition goes on to its next state like any other."""

    _state: int
    _length: int
    _total: float

    def __init__(self, world: World, behaviour: Any, rng: np.random.Generator) -> None:
        super().__init__(world, rng)
        self._behaviour = behaviour
        self._novelty: list[float] = []
        """By pair: the discounted sum of 1/(1 + times tried) that it leads to."""
        self._longest = np.inf if isinstance(world, Environment) else world.longest_episode
        space = world.env.observation_space if isinstance(world, Environment) else None
        if space is not None and type(space).__name__ == "Discrete":  # so that states keep their numbers
            for state in range(int(space.start), int(space.start + space.n)):
                self._number(state)
        self._live: set[int] = set()
        self._begin(int(rng.integers(2**31)))

    def gather(self, steps: int, greedy: dict[int, int]) -> None:
        seen, world = self.experience, self.world
        novelty = self._novelty
        for uniform in self._rng.random(steps).tolist():
            if not seen.pairs_of[self._state]:
                self._begin()
                continue
            novelty += [_UNTRIED] * (len(seen.pairs) - len(novelty))
            pair = self._choose(uniform, greedy.get(self._state))
            state, payoff, terminated, truncated = world.step(seen.pairs[pair][1])
            self._state = self._number(state)
            seen.record(pair, END if terminated else self._state, payoff)
            (seen.ended if terminated else self._live).add(self._state)
            pairs = seen.pairs_of[self._state]
            ahead = 0.0 if terminated or not pairs else max(novelty[pairs.start : pairs.stop], default=_UNTRIED)
            novelty[pair] = 1 / (1 + seen.counts[pair]) + _PATIENCE * ahead
            self.steps += 1
            self._length += 1
            self._total += payoff
            if terminated or truncated or not pairs or self._length >= self._longest:
                self.episodes.append(Episode(self.steps, self._length, self._total, greedy=False))
                self._begin()
        seen.ended -= self._live

    def implied(self) -> Implied:
        implied = super().implied()
        self._novelty[:] = self._planned_novelty(implied).tolist()
        return implied

    def _choose(self, uniform: float, best: int | None) -> int:
        seen = self.experience
        pairs = seen.pairs_of[self._state]
        rarest = min(pairs, key=seen.counts.__getitem__)
        if self._behaviour is not None:
            actions = tuple(seen.pairs[pair][1] for pair in pairs)
            action = behave(self._behaviour, self.steps, self.world, actions, self._rng)
            return pairs[actions.index(action)] if action is not GREEDY else rarest if best is None else best
        if not seen.counts[rarest]:
            return rarest
        # The end of an episode is never novel, so curiosity must lapse where there is no time limit.
        if best is None or (self._curious and self._length < max(_CURIOUS_STEPS, len(seen.states))):
            return max(pairs, key=self._novelty.__getitem__)
        return pairs[int(uniform / _EPSILON * len(pairs))] if uniform < _EPSILON else best

    def _begin(self, seed: int | None = None) -> None:
        state = self.world.reset(seed)
        self._state = self._number(state)
        self._live.add(self._state)
        self.experience.starts[state] += 1
        self._length, self._total = 0, 0.0
        self._curious = self._rng.random() < _CURIOUS

    def _planned_novelty(self, implied: Implied) -> Floats:
        seen, model = self.experience, implied.model
        novelty = np.full(len(seen.pairs), _UNTRIED)
        bonus = 1 / (1 + np.array(seen.counts)[implied.pairs])
        ahead = np.zeros(model.n_states)
        acting = [state for state, pairs in enumerate(seen.pairs_of) if pairs]
        first, places = [seen.pairs_of[state].start for state in acting], implied.positions[acting]
        P, first_pairs = model.P, np.array(first)
        for _ in range(_NOVELTY_SWEEPS):
            novelty[implied.pairs] = bonus + _PATIENCE * (P @ ahead)
            ahead[places] = np.maximum.reduceat(novelty, first_pairs)
        return novelty


class LogSource(Source):
    """Any action that the log has anywhere counts as feasible in every state."""

    def __init__(self, log: Mapping[str, list[Any]], discount: float, terminal: Terminal | None, start: Start | None):
        from mdpkit.tables.estimate import from_log

        sense: Any = "max" if "reward" in log else "min"
        least = signed(np.array(log["reward" if sense == "max" else "cost"]), sense).min(initial=0)
        worst = signed(float(least) / (1 - discount), sense)
        self.model = from_log(log, discount=discount, terminal=terminal, start=start, unknown=worst)
        self.rows = len(log["state"])
        self.episodes = []
        self._states = self.model.state_labels
        if len(self._states) > len(logged := {*log["state"], *log["next_state"]}):  # one was added for the end
            self._states = subset(self._states, np.arange(len(logged)))

    def implied(self) -> Implied:
        return Implied(self.model, self._states, np.arange(self.model.n_pairs), np.arange(len(self._states)))

    def unseen(self) -> list[tuple[Any, Any]]:
        model = self.model
        seen = np.zeros((model.n_states, len(model.action_labels)), bool)
        seen[model.terminal] = True
        seen[[model.state_labels.position(state) for state in model.unknown_states]] = False
        seen[model.state_codes(), model.action_code] = True
        states, actions = np.nonzero(~seen)
        return list(zip(model.state_labels.listed(states), model.action_labels.listed(actions), strict=True))

    def dead_ends(self) -> list[Any]:
        return self.model.unknown_states
