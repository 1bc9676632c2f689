"""What a solution method may ask of a model, wherever and however the model is stored.

Operators always maximise. A vector has an entry per state and lives with its operator: methods pass it along and may
use it in elementwise expressions, but leave every reduction over states to the operator.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

from mdpkit.runtime.jit import Array, Floats, Ints

Vector = Any
Term = tuple[float, Vector]


class Range(NamedTuple):
    """The extremes of a vector."""

    low: float
    high: float

    @property
    def radius(self) -> float:
        return (self.high - self.low) / 2

    @property
    def largest(self) -> float:
        """The largest absolute value."""
        return max(-self.low, self.high)

    @property
    def nearest_zero(self) -> float:
        return min(max(self.low, 0.0), self.high)


class Rounding(NamedTuple):
    """What an operator's backups can be wrong by."""

    depth: float
    """The most roundings that one term of a row's expectation passes through."""
    mass: float
    """The most that a row's exact sum differs from 1."""
    largest_reward: float
    cancelled_reward: float
    reward_depth: float = 8
    """The most roundings in a pair's expected gain."""


class Backup(NamedTuple):
    """One simultaneous backup."""

    source: Vector
    """v"""
    value: Vector
    """Tv"""
    policy: Vector
    """Greedy for v: each state's first best action, in the form that the model's `chosen` reads."""
    change: Range
    """Of Tv - v."""
    extent: Range
    """Of Tv."""
    rounding: Rounding
    steps: int = 1
    """The backups that it took to get here from the vector given."""


@dataclasses.dataclass
class Notes:
    """What a solve finds out about a model's transitions. A warm start with the same transitions goes on from there."""

    mixes_slowly: bool = False
    policy: Vector | None = None
    """The last one evaluated."""
    orders_tried: int = 0
    by_distance: Ints | None = None
    """The states in breadth-first order."""


class Space(Protocol):
    """Vector arithmetic."""

    def combine(self, *terms: Term, plus: float = 0.0, out: Vector | None = None) -> Vector:
        """The sum of one to three weighted vectors and a constant. `out` may be one of them."""

    def dots(self, x: Vector, y: Vector) -> tuple[float, float]:
        """x·y and y·y"""

    def range_of_difference(self, x: Vector, y: Vector) -> Range: ...


class System(Protocol):
    """(I - αP)x = r in preconditioned form, Ây = r̂, which a Krylov method solves in few steps."""

    @property
    def patience(self) -> int:
        """The steps to allow it for a tenfold gain, before looking for a better one."""

    @property
    def exact(self) -> bool:
        """Whether Â is the identity."""

    def transform(self, residual: Vector) -> Vector:
        """r̂"""

    def apply(self, y: Vector, out: Vector) -> None:
        """Ây"""

    def recover(self, y: Vector) -> Vector:
        """x"""


class Chain(Protocol):
    """The transition matrix P of one policy at a time. A terminal state's row is empty."""

    @property
    def space(self) -> Space: ...

    @property
    def cost(self) -> float:
        """Of a sweep, as a share of the cost of a backup."""

    @property
    def discount(self) -> float:
        """α, which at first is the operator's."""

    @property
    def scattered(self) -> bool:
        """Whether its transitions go far and wide among the states, which makes preconditioning dear."""

    def set_discount(self, discount: float) -> None: ...

    def follow(self, policy: Vector) -> float:
        """Take up a policy. Returns the share of states whose action changed."""

    def sweep(self, rhs: Vector, x: Vector, times: int) -> tuple[Vector, Range, int]:
        """Repeat x ← rhs + αPx, up to `times` times but never for long. May overwrite `x`.

        Returns the last x, the range of its last change, and the number of sweeps made.
        """

    def solve_directly(self, rhs: Vector) -> Vector | None:
        """The x with (I - αP)x = rhs, if the chain is so small that elimination is the quickest way to it."""

    def precondition(self, v: Vector) -> System:
        """`v` shows which states are best, which may help to put them in order."""

    def reorder(self) -> None:
        """News travels badly: from now on, precondition and relax in another order of the states, if there is any."""


class Operator(Protocol):
    """T, where (Tv)(s) = max over the actions of s of gain + α·E[v(next)], or a terminal state's own worth."""

    notes: Notes

    @property
    def discount(self) -> float: ...

    @property
    def work(self) -> int:
        """The transitions that a plain backup goes through."""

    @property
    def few_actions(self) -> bool:
        """Whether `relax` is cheap enough to be worth the rounds that it saves."""

    @property
    def has_terminals(self) -> bool: ...

    @property
    def space(self) -> Space: ...

    def vector(self, values: Floats | None) -> Vector:
        """The operator's copy of an array, or zeros, with each terminal state set to its worth."""

    def to_numpy(self, vector: Vector) -> Array: ...

    def backup(self, v: Vector, times: int = 1) -> Backup:
        """Apply T up to `times` times, but never for long, and describe the last. Leaves `v` as it is."""

    def shifted(self, v: Vector, shift: float) -> Vector:
        """A new vector, v + shift, with terminal states left at their worth."""

    def gauss_seidel(self, v: Vector, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Vector:
        """v + shift, improved by whatever spreads news fastest on this storage, such as Gauss-Seidel sweeps.

        A `bonus` on every gain is for stored models only. With `news`, it may keep near to the states whose action the
        chain last changed, and go on from them only while values move by more than that.
        """

    def chain(self) -> Chain:
        """Perhaps the same one each time; a backup may then make it follow the policy of the backup before."""

    def sharpen(self) -> None:
        """From now on, make slower backups that round as little as they can."""
