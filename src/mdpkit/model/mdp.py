"""The stored model."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.errors import ModelError, blaming
from mdpkit.model.clock import NO_DISCOUNT, checked_interest, timing_of
from mdpkit.model.display import ROWS_SHOWN, Framed, Tabular
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels, frame_of, label_array
from mdpkit.model.matching import ByState, by_state, in_order, is_pandas
from mdpkit.model.rows import Rows, RowSurvey, as_floats
from mdpkit.model.terms import (
    LARGEST_PAYOFF,
    Start,
    aim,
    check_terminal_payoffs,
    checked_discount,
    either_payoff,
    payoff_name,
    signed,
    start_distribution,
)
from mdpkit.runtime.jit import Array, Floats, Ints, frozen

if TYPE_CHECKING:
    import polars as pl
    from scipy.sparse import csr_array


Payoffs: TypeAlias = ArrayLike | Mapping[Any, float] | Callable[[Any, Any], float]
"""An array by pair, by state, or by state and action; a dict by state; or a function of (state, action)."""


class Loan(NamedTuple):
    """Rows that are views of the user's own matrix, with their checksum when the model was built."""

    rows: Rows
    checksum: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MDP(Enumerated, Tabular, Framed):
    """A finite Markov decision process, with one sparse row per feasible (state, action) pair.

    Immutable. Build one with `from_pairs`, `from_arrays`, `from_table` or `load`, which check it.
    Pairs are numbered by state, then by action. A terminal state has no pairs.
    """

    _public: ClassVar[tuple[str, ...]] = ("P", "pair_actions", "pair_states", "payoffs", "q", "replace", "to_frame")

    action_labels: Labels
    first_pair: Ints
    """State s has the pairs from `first_pair[s]` up to `first_pair[s + 1]`."""
    action_code: Ints
    """Each pair's position in `action_labels`."""
    rows: Rows
    row_survey: RowSurvey
    reward: Floats
    """What the solvers maximise: each pair's expected reward, or minus its cost."""
    largest_reward: float
    cancelled_reward: float
    """The most that cancelled out when a pair's reward was averaged over its successors; its rounding stays behind."""
    extra_roundings: int = 0
    """Of each probability, where they were computed from another model's."""
    loan: Loan | None = None
    own_payoffs: Floats | None = None
    """Of each transition, in the user's sign, if they were given so, differ within a pair, and are not too many."""
    must_end: bool = False
    """Whether a policy that may never reach a terminal state has a total of +inf, in the payoffs' own sign."""
    horizon: int | None = None
    """The number of decisions, if the model was loaded for a property with a bound on the steps."""

    @property
    def n_pairs(self) -> int:
        return len(self.reward)

    @property
    def n_transitions(self) -> int:
        return len(self.rows.successor)

    @cached_property
    def terminal(self) -> Array:
        return frozen(self.first_pair[1:] == self.first_pair[:-1])

    @property
    def pair_states(self) -> Array:
        """The state of each pair."""
        return self.state_labels.take(self.state_codes())

    @property
    def pair_actions(self) -> Array:
        """The action of each pair."""
        return self.action_labels.take(self.action_code)

    @property
    def payoffs(self) -> Floats:
        """The expected reward, or cost, of each pair."""
        return frozen(signed(self.reward, self.sense))

    @property
    def P(self) -> "csr_array[np.float64]":
        """The transition probabilities: a read-only row per pair."""
        return self.stored().rows.to_scipy(self.n_states)

    def chosen_in(self, states: Ints | slice, choices: Array) -> tuple[Labels, Ints]:
        return self.action_labels, self.action_code[self.first_pair[:-1][states] + choices]

    def stored(self) -> Self:
        """Every use of the rows begins here, since the owner of borrowed ones could have changed them."""
        if self.loan and self.loan.rows.checksum() != self.loan.checksum:
            raise ModelError(
                "The matrix given to from_pairs has changed since this model was built, and the model shares its "
                "memory. Build the model anew; or, to keep both, build it from P.copy()."
            )
        return self

    def to_frame(self) -> "pl.DataFrame":
        """A Polars frame with a row per transition, as `from_table` takes. A row's payoff is that of its pair."""
        return frame_of(self.stored()._columns(self.n_transitions))

    def head(self) -> tuple[dict[str, Array], int]:
        return self._columns(min(ROWS_SHOWN, self.n_transitions)), self.n_transitions

    def _columns(self, count: int) -> dict[str, Array]:
        pair = self.rows.row_at(np.arange(count))
        probability, payoff = self.rows.probability[:count], signed(self.reward[pair], self.sense)
        figures = {"probability": probability, payoff_name(self.sense): payoff}
        if clock := self.clock:
            figures = {"rate": probability * clock.rate, f"{payoff_name(self.sense)}_rate": payoff / clock.weight}
        return {
            "state": self.state_labels.flat(self.first_pair.searchsorted(pair, side="right") - 1),
            "action": self.action_labels.flat(self.action_code[pair]),
            "next_state": self.state_labels.flat(self.rows.successor[:count].astype(np.int64)),
        } | figures

    def q(self, value: ByState) -> Floats:
        """Each pair's payoff plus the discounted `value` of what follows it, in the order of `pair_states`."""
        P, future = self.P, by_state(value, self.state_labels, "value")
        if np.isinf(future).any():  # an entry of probability 0 would make a NaN of it
            P = P.copy()
            P.eliminate_zeros()
        q: Floats = self.payoffs + self.discount * (P @ future)
        return q

    def best_pairs(self, rewards: Floats) -> Ints:
        """For each state that is not terminal, its first pair with the highest of these."""
        first = self.first_pair[:-1][~self.terminal]
        if not len(first):
            return first
        best = np.flatnonzero(
            rewards == np.repeat(np.maximum.reduceat(rewards, first), np.diff(first, append=len(rewards)))
        )
        return best[best.searchsorted(first)]

    def state_at(self, transitions: Ints) -> Ints:
        """The states at which these many transitions have gone by."""
        return self.first_pair.searchsorted(self.rows.row_at(transitions))

    def state_codes(self) -> Ints:
        """Each pair's position in `states`."""
        return np.repeat(np.arange(self.n_states), np.diff(self.first_pair))

    def action_columns(self, shape: tuple[int, ...]) -> Ints | None:
        """The action code of each column of an (S, A) array, which may leave out numbers that are no state's action."""
        if shape == (self.n_states, len(self.action_labels)):
            return np.arange(shape[1])
        return used if shape == (self.n_states, len(used := np.unique(self.action_code))) else None

    def describe_pair(self, pair: int) -> str:
        state = int(self.first_pair.searchsorted(pair, side="right")) - 1
        return f"state {self.state_labels[state]!r}, action {self.action_labels[self.action_code[pair]]!r}"

    def replace(
        self,
        *,
        rewards: Payoffs | None = None,
        costs: Payoffs | None = None,
        by: Literal["state", "pair"] | None = None,
        discount: float | None = None,
        start: Start | None = None,
        interest: float | None = None,
    ) -> Self:
        """A model that shares these transitions, and has other payoffs, discount or start.

        Args:
            rewards: New payoffs, to maximise: one per pair, in the order of `pair_states` and `pair_actions`; one per
                state; an (S, A) array; a dict by state that leaves out the zeros; or a function of (state, action).
            costs: The same, to minimise.
            by: Whether a flat array of payoffs is by "state" or by "pair". It is needed only where both would fit.
            discount: From 0 to 1.
            start: A state, {state: probability}, or a probability for each state.
            interest: In place of the discount, for a model given by rates.

        Example:
            >>> mdp = mk.load("examples/machine.csv", discount=0.95)
            >>> mdp.replace(costs={"Broken": 1}).payoffs.tolist()
            [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]
        """
        if interest is not None:
            retimed = self._retimed(checked_interest(interest), averaged=not (interest or self.terminal.any()))
            return retimed.replace(rewards=rewards, costs=costs, by=by, discount=discount, start=start)
        if self.clock and discount not in (None, self.discount):
            raise ModelError(NO_DISCOUNT)
        if self.clock and not (rewards is None and costs is None):
            raise ModelError("New payoffs could be lump sums or per unit of time. Build the model anew with them.")
        changes: dict[str, Any] = {}
        if discount is not None:
            changes["discount"] = checked_discount(discount, undiscounted=True)
        if (weights := start_distribution(start, self.state_labels, normalize=False)) is not None:
            changes["start"] = frozen(weights)
        if rewards is not None or costs is not None:
            given, sense = either_payoff(rewards, costs)
            if sense != self.sense and self.terminal_reward.any():
                raise ModelError("The terminal states' worth has the sign of the old payoffs. Build the model anew.")
            payoffs = self._per_pair(given, by, f"{payoff_name(sense)}s=")
            if (bad := np.flatnonzero(~(np.abs(payoffs) <= LARGEST_PAYOFF))).size:
                raise ModelError(
                    f"The {payoff_name(sense)} of {self.describe_pair(bad[0])} is {payoffs[bad[0]]}. Give a number "
                    f"within ±{LARGEST_PAYOFF:g}; to forbid an action, build the model anew."
                )
            changes.update(reward=frozen(signed(payoffs, sense)), sense=sense, cancelled_reward=0.0)
            changes.update(largest_reward=float(np.abs(payoffs).max(initial=0)), own_payoffs=None)
        return dataclasses.replace(self, **changes)

    def stepwise(self) -> Self:
        """The same without a clock."""
        return dataclasses.replace(self, clock=None) if self.clock else self

    def without_interest(self, *, averaged: bool) -> Self:
        """Of one with a clock. `averaged` is the new clock's."""
        return self._retimed(0.0, averaged=averaged)

    def _retimed(self, interest: float, *, averaged: bool) -> Self:
        if (old := self.clock) is None:
            raise ModelError("interest= is for a model in continuous time. Give discount= in its place.")
        if old.durations and interest != old.interest:
            raise ModelError(
                f"This stored model stands for its durations only at interest {old.interest:g}. "
                f"Build it anew with interest={interest:g}."
            )
        clock = dataclasses.replace(old, interest=interest, averaged=averaged)
        factor = clock.weight / old.weight
        return dataclasses.replace(
            self,
            clock=clock,
            discount=clock.discount,
            reward=frozen(factor * self.reward),
            largest_reward=factor * self.largest_reward,
            cancelled_reward=factor * (self.cancelled_reward + self.largest_reward),  # for the product's rounding
            own_payoffs=None if self.own_payoffs is None else factor * self.own_payoffs,
        )

    def _per_pair(self, given: Any, by: str | None, name: str) -> Floats:
        states = self.state_labels
        if by not in (None, "state", "pair"):
            raise ModelError(f'by= must be "state" or "pair"; got {by!r}.')
        if callable(given):
            with blaming(f"In {name}, a function of (state, action)"):
                given = list(map(given, states.listed(self.state_codes()), self.action_labels.listed(self.action_code)))
            by = "pair"
        elif isinstance(given, Mapping):
            given, by = by_state(given, states, name), "state"
        elif is_pandas(given) and by != "pair" and len(given) == self.n_states:
            by = by or (None if given.index.tolist() == list(range(len(given))) else "state")
            columns = self.action_labels if given.shape[1:] == (len(self.action_labels),) else None
            given = in_order(given, states, name, columns)
        elif is_pandas(given) and given.index.nlevels == 2 and given.ndim == 1:
            pairs = zip(states.listed(self.state_codes()), self.action_labels.listed(self.action_code), strict=True)
            given, by = in_order(given, Labels("pair", label_array(pairs)), name), "pair"
        payoffs = as_floats(given, name)

        fits_pairs = payoffs.shape == (self.n_pairs,) and by != "state"
        fits_states = payoffs.shape == (self.n_states,) and by != "pair"
        if fits_pairs and fits_states and not np.array_equal(payoffs, payoffs[self.state_codes()]):
            raise ModelError(
                f"{name} is ambiguous, since the model has {self.n_pairs:,} states and as many pairs. "
                'Say which it is with by="state" or by="pair", or give a function of (state, action).'
            )
        if fits_pairs:
            return payoffs.copy()
        codes = self.action_columns(payoffs.shape)
        if not fits_states and codes is None:
            raise ModelError(
                f"The new payoffs have shape {payoffs.shape}. Give one per pair ({self.n_pairs},), one per state "
                f"({self.n_states},), or one per state and action {self.n_states, len(np.unique(self.action_code))}."
            )
        if len(ends := np.flatnonzero(self.terminal)):
            check_terminal_payoffs(payoffs, ends, signed(self.terminal_reward[ends], self.sense), states, name)
        if codes is None:
            return payoffs[self.state_codes()]
        return payoffs[self.state_codes(), codes.searchsorted(self.action_code)]

    def __repr__(self) -> str:
        return (
            f"<MDP: {self.n_states:,} states, {self.n_pairs:,} pairs, {self.n_transitions:,} transitions; "
            f"{aim(self.sense)} {timing_of(self.discount, self.clock)}>"
        )
