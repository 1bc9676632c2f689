"""What the operator asks of a model's transitions on the card, whether they are stored or recomputed."""

from collections.abc import Iterable
from typing import Protocol

from mdpkit.bellman.linear.polynomial import Step
from mdpkit.bellman.operator import Rounding, Vector
from mdpkit.model.labels import Labels
from mdpkit.runtime.jit import Ints


class Transitions(Protocol):
    row_length: float
    """The outcomes that a policy's step goes through, for each state."""

    def rounding(self) -> Rounding: ...

    def sharpen(self) -> None: ...

    def maximise(self, v: Vector, worth: Vector, out: Vector) -> Vector:
        """out ← the greatest Q-factor, or the `worth` of a terminal state. Returns the greedy policy."""

    def part_way(self, v: Vector) -> Iterable[Vector]:
        """In a backup of v, what the states before each chance step are worth, from the last step to the first."""

    def compact(self, policy: Vector) -> Vector:
        """The same policy, in the form to keep."""

    def step_of(self, policy: Vector) -> Step:
        """For a policy from `maximise`: out ← weight·y + factor·Px."""

    # For other rules than the maximum.

    @property
    def first_pair(self) -> Ints:
        """On the host."""

    def q_factors(self, v: Vector, q: Vector) -> None: ...

    def futures(self, x: Vector, q: Vector) -> None:
        """q ← each pair's expectation of x."""

    def pair_actions(self) -> tuple[Labels, Ints]:
        """The labels of the actions, and each pair's position among them."""
