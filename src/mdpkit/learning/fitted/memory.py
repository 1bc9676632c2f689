"""The transitions kept so far, and the batches of them that are fitted."""

import array
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.learning.experience import END, bad_payoff
from mdpkit.learning.worlds import MOST_ACTIONS
from mdpkit.planning.features import points_of
from mdpkit.runtime.jit import Array, Floats, Ints

# Only the quality of the fit rests on these.
_STRETCH = 50  # consecutive transitions, which are kept, dropped or held out together
_CELLS = 400  # in the bulk of the states, by whose crowding a transition is weighted
_FEW_EVENTS = 50  # endings, or best rewards, whose stretches are then nearly always kept
_BULK = 4  # standard deviations across


class Batch(NamedTuple):
    """Transitions in the order in which they happened, in the solvers' sign. States are positions in `states`."""

    states: list[Any]
    points: Floats
    feasible: Array
    """By state and action."""
    source: Ints
    action: Ints
    target: Ints
    """The source again, where the transition was terminated."""
    alive: Array
    reward: Floats
    rarity: Floats
    """From 0 to 1: it falls with the number of transitions that begin nearby."""
    weight: Floats
    """In the least squares."""
    stretch: Ints

    def part(self, rows: Array) -> "Batch":
        return self._replace(**{name: getattr(self, name)[rows] for name in self._fields[3:]})


class Memory:
    """States and actions are numbered as they turn up."""

    def __init__(self) -> None:
        self.states: list[Any] = []
        self.actions: dict[Any, int] = {}
        self.menus: dict[tuple[Any, ...], int] = {}
        """The distinct sets of feasible actions."""
        self.starts: list[Any] = []
        self.numbers: dict[Any, int] = {}
        self._menu_of = array.array("q")
        self._rows = array.array("q")  # source, action and target, in turn
        self.rewards = array.array("d")
        self._points = np.empty((0, 0))
        self.embedded = False

    def number(self, state: Any, actions: tuple[Any, ...]) -> int:
        number = self.numbers.setdefault(state, len(self.states))
        if number == len(self.states):
            self.states.append(state)
            self._menu_of.append(self.menus.setdefault(actions, len(self.menus)))
        return number

    def record(self, source: int, action: Any, target: int, reward: float) -> None:
        if not math.isfinite(reward):
            raise bad_payoff(self.states[source], action)
        self._rows.extend((source, self.actions.setdefault(action, len(self.actions)), target))
        self.rewards.append(reward)
        if len(self.actions) > MOST_ACTIONS:
            raise ModelError(f"There are more than {MOST_ACTIONS:,} distinct actions. Round them to a few values.")

    def points(self) -> Floats:
        """A row of numbers for each state."""
        if new := self.states[len(self._points) :]:
            points, embedded = points_of(new, self._points.shape[1] or None)
            if not np.isfinite(points).all():
                raise ModelError(f"The state {new[np.isfinite(points).all(axis=1).argmin()]!r} is not finite.")
            self._points = np.concatenate([self._points.reshape(-1, points.shape[1]), points])
            self.embedded |= embedded
        return self._points

    def start_points(self) -> Floats:
        return self.points()[[self.numbers[state] for state in self.starts if state in self.numbers]]

    def batch(self, most_states: int, rng: np.random.Generator) -> Batch:
        """All of the transitions if their states are few enough, and otherwise stretches of the rarer ones."""
        source, action, target = np.array(self._rows).reshape(-1, 3).T
        points, reward = self.points(), np.array(self.rewards)
        alive = target != END
        target = np.where(alive, target, source)
        stretch = np.arange(len(source)) // _STRETCH
        kept: Any = slice(None)
        if len(points) > most_states:
            urgency = np.bincount(stretch, _rarity(points[source], rng))
            for event in (~alive, reward == reward.max()):
                if event.sum() <= _FEW_EVENTS:  # they may be all that is known of a goal
                    urgency[stretch[event]] = _FEW_EVENTS * urgency.max()
            rank = np.argsort(np.argsort(rng.exponential(size=len(urgency)) / urgency))[stretch]
            needed_from = np.full(len(points), len(urgency))
            np.minimum.at(needed_from, np.r_[source, target], np.r_[rank, rank])
            kept = rank < max(np.partition(needed_from, most_states)[most_states], 1)
        used, ends = np.unique(np.r_[source[kept], target[kept]], return_inverse=True)
        source, target = np.split(ends, 2)
        offered = np.array([_mask(menu, self.actions) for menu in self.menus])[np.array(self._menu_of)[used]]
        rows = source, action[kept], target, alive[kept], reward[kept]
        states = [self.states[i] for i in used.tolist()]
        rarity = _rarity(points[used][source], rng)
        return Batch(states, points[used], offered, *rows, rarity, rarity, stretch[kept])


def _mask(menu: Sequence[Any], actions: dict[Any, int]) -> Array:
    mask = np.zeros(len(actions), bool)
    mask[[actions[action] for action in menu if action in actions]] = True
    return mask


def _rarity(points: Floats, rng: np.random.Generator) -> Floats:
    d, spread = points.shape[1], points.std(axis=0)
    cells = np.floor((points - points[0]) / np.where(spread > 0, spread, 1) * _CELLS ** (1 / d) / _BULK + rng.random(d))
    _, cell, counts = np.unique(cells @ rng.random(d), return_inverse=True, return_counts=True)
    rarity: Floats = counts[cell] ** -0.5
    return rarity
