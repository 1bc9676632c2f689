"""What every model with a finite list of states has, whether or not its transitions are stored."""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from mdpkit.model.clock import Clock
from mdpkit.model.display import Public
from mdpkit.model.labels import Labels
from mdpkit.model.terms import Sense
from mdpkit.runtime.jit import Array, Floats, Ints

if TYPE_CHECKING:
    from mdpkit.model.mdp import MDP


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Enumerated(Public, abc.ABC):
    _public: ClassVar[tuple[str, ...]] = (
        "clock",
        "discount",
        "n_pairs",
        "n_states",
        "n_transitions",
        "sense",
        "start",
        "states",
        "terminal",
    )

    state_labels: Labels
    terminal_reward: Floats
    """By state, and 0 where the state is not terminal."""
    start: Floats | None
    discount: float
    sense: Sense
    clock: Clock | None = dataclasses.field(default=None, kw_only=True)
    """How its steps stand for continuous time, if they do."""

    @property
    def n_states(self) -> int:
        return len(self.state_labels)

    @property
    def states(self) -> Array:
        """The states' labels, in the order of every array by state. A `Model`'s tuples of d ints come as (S, d)."""
        return self.state_labels.array

    @property
    @abc.abstractmethod
    def n_pairs(self) -> int: ...

    @property
    @abc.abstractmethod
    def n_transitions(self) -> int: ...

    @property
    @abc.abstractmethod
    def terminal(self) -> Array:
        """Whether the process ends, by state."""

    def undiscounted(self) -> Self:
        return dataclasses.replace(self, discount=1.0)

    def chosen(self, policy: Array) -> tuple[Labels, Ints]:
        """The actions of a backup's policy: labels, and a position among them for each state that is not terminal."""
        states: Any = np.flatnonzero(~self.terminal) if self.terminal.any() else slice(None)
        return self.chosen_in(states, policy[states])

    @abc.abstractmethod
    def chosen_in(self, states: Ints | slice, choices: Array) -> tuple[Labels, Ints]:
        """The same for some states that are not terminal, given their entries of the policy."""

    @abc.abstractmethod
    def stored(self) -> "MDP": ...

    def q(self, value: Any) -> Floats:
        """Each pair's payoff plus the discounted `value` of what follows it."""
        return self.stored().q(value)
