"""What a solution method may ask of a model, wherever and however the model is stored.

Operators always maximise. A vector has an entry per state and lives with its operator: methods pass it along and may
use it in elementwise expressions, but leave every reduction over states to the operator.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from mdpkit.model.mdp import MDP
from mdpkit.policy.exploration import Exploration
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Array, Floats, Ints

Vector = Any
Term = tuple[float, Vector]

LazyPolicy = Callable[[], TablePolicy]
"""Labelling a policy's actions takes time that many users of a solution never need to spend."""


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
    """The most that cancelled out when a pair's reward was averaged over its successors."""
    reward_depth: float = 8
    """The most roundings in a pair's expected reward."""
    rule_scale: float = 0.0
    """See `Rule.rounding_scale`. The maximum does not round."""
    earlier: float = 0.0
    """The error of other backups that this one is made of."""


class Backup(NamedTuple):
    """One simultaneous backup."""

    source: Vector
    """v"""
    value: Vector
    """Tv"""
    policy: Vector
    """Greedy for v, in the storage's own form: each state's first best action or, under a rule, each pair's weight."""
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
    occupancy: Floats | None = dataclasses.field(default=None, init=False)
    """The dual of the linear program, if the method solved it. A warm start does not inherit it."""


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
        """The steps to allow it to cut the residual to a tenth, before looking for a better one."""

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

    def solve_directly(self, rhs: Vector, *, last_resort: bool = False) -> Vector | None:
        """The x with (I - αP)x = rhs, if elimination is the quickest way to it or, as a last resort, affordable."""

    def precondition(self, v: Vector) -> System:
        """`v` shows which states are best, which may help to put them in order."""

    def reorder(self) -> None:
        """The order of the states works badly: from now on precondition, and sweep in place, in another."""


class Stopping(Protocol):
    """The sweeps of enhanced policy iteration, which evaluate a policy with the option to stop for a given value."""

    @property
    def actions_per_state(self) -> float: ...

    def exploration(self, given: Any) -> Exploration:
        """ν, from any of the forms in which users give it."""

    def sweep(self, stop: Vector, policy: Vector, nu: Exploration, W: Vector, times: int) -> tuple[Vector, Range, int]:
        """W ← Σ ν·max(stop, r + αPW), up to `times` times. Returns W, its last change, and the sweeps made."""

    def iterate_freely(self, W: Vector, policy: Vector, sweeps: int, target: float, late: Callable[[], bool]) -> None:
        """Let each thread improve its own states of W in place, with `sweeps` evaluations after each improvement.

        They go on until every thread's last improvement was below the `target`, or it is `late`.
        """


class Operator(abc.ABC):
    """T, where (Tv)(s) = max over the actions of s of reward + α·E[v(next)], or a terminal state's own worth.

    A backup rule may stand in place of the maximum.
    """

    discount: float
    has_terminals: bool
    space: Space
    notes: Notes
    work: int
    """The transitions that a plain backup goes through."""

    @abc.abstractmethod
    def vector(self, values: Floats | None) -> Vector:
        """The operator's copy of an array, or zeros, with each terminal state set to its worth."""

    @abc.abstractmethod
    def to_numpy(self, vector: Vector) -> Array: ...

    @abc.abstractmethod
    def to_policy(self, policy: Vector) -> LazyPolicy:
        """From a backup's."""

    @abc.abstractmethod
    def shifted(self, v: Vector, shift: float) -> Vector:
        """A new vector, v + shift, with terminal states left at their worth."""

    @abc.abstractmethod
    def backup(self, v: Vector, times: int = 1) -> Backup:
        """Apply T up to `times` times, but never for long, and describe the last. Leaves `v` as it is."""

    @abc.abstractmethod
    def chain(self) -> Chain:
        """Perhaps the same one each time; a backup may then make it follow the policy of the backup before."""

    @abc.abstractmethod
    def sharpen(self) -> None:
        """From now on, make slower backups that round as little as they can."""

    # The rest is optional.

    gauss_seidel_pays = False
    """Whether `gauss_seidel` is offered, and cheap enough to be worth the rounds that it saves."""

    def gauss_seidel(self, v: Vector, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Vector:
        """v + shift, improved by optimising sweeps in place.

        A `bonus` on every reward is for stored models only. With a `threshold`, the sweeps may keep near the states
        whose action the chain last changed, and go on from them only while values move by more than that.
        """
        raise NotImplementedError

    def unpinned(self, values: Floats) -> Vector:
        """As `vector`, but with the terminal states' entries kept. For a list of models that has such states."""
        raise NotImplementedError

    near_search_pays = False
    """Whether `search_nearby` is offered, and the states have actions enough to gain by it."""

    def search_nearby(self, wanted: bool) -> None:
        """While it is wanted, a backup tries only actions near the last best ones, and so must never be certified."""
        raise NotImplementedError

    def audit(self) -> None:  # noqa: B027
        """Before an answer is returned: check the last backup by other means, and raise if it is wrong."""

    def stopping(self) -> Stopping:
        """For a method that needs `Capability.STORED_ROWS`."""
        raise NotImplementedError

    def whole_model(self) -> MDP:
        """For a method that needs `Capability.WHOLE_MODEL` too."""
        raise NotImplementedError
