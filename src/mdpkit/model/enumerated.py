"""What every model with a finite list of states has, whether or not its transitions are stored."""

import abc
import dataclasses

from mdpkit.model.labels import Labels
from mdpkit.model.terms import Sense
from mdpkit.runtime.jit import Array, Floats, Ints


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Enumerated(abc.ABC):
    state_labels: Labels
    terminal_gain: Floats
    """By state, and 0 where the state is not terminal."""
    start: Floats | None
    discount: float
    sense: Sense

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

    @abc.abstractmethod
    def chosen(self, policy: Array) -> tuple[Labels, Ints]:
        """The actions of a backup's policy: labels, and a position among them for each state that is not terminal."""

    @abc.abstractmethod
    def q(self, value: Floats) -> Floats:
        """Each pair's payoff plus the discounted value that follows it."""
