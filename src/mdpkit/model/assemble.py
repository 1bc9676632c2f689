"""How every stored model is made: order the pairs, check everything once, build the `MDP`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.clock import Clock
from mdpkit.model.faults import FIRST, Faults
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP, Loan
from mdpkit.model.rows import Rows, RowSurvey, entries_of, survey
from mdpkit.model.terms import (
    LARGEST_PAYOFF,
    NEGATIVE_TOLERANCE,
    SUM_TOLERANCE,
    Sense,
    checked_discount,
    payoff_name,
    signed,
    start_distribution,
    sum_advice,
    terminal_states,
    without_rounding_below_zero,
)
from mdpkit.runtime.jit import Array, Floats, Ints, frozen, kernel, unsigned
from mdpkit.runtime.memory import empty, require_room
from mdpkit.runtime.threads import Blocks

# Besides the rows. Only the check for memory rests on these.
_BYTES_PER_STATE = 20
_BYTES_PER_PAIR = 12


@dataclasses.dataclass
class Draft:
    """A model as the user gave it, unchecked: pairs in any order, forbidden and terminal ones included."""

    states: Labels
    actions: Labels
    state: Ints
    action: Ints
    rows: Rows
    payoff: Floats
    sense: Sense
    cancelled: float = 0.0
    surveyed: RowSurvey | None = None
    """Where the rows were checked as they were made."""
    ends_if_idle: bool = False
    """Whether a state without pairs is terminal without being named so."""
    extra_roundings: int = 0
    locate: Callable[[int, int], str] | None = None
    """Where a pair's nth transition stands in the user's file."""
    incomplete: Ints | None = None
    """Pairs with a probability that could not be read, and so with no sum."""
    borrowed: bool = False
    """Whether the rows are views of the user's own arrays."""
    own_payoffs: Floats | None = None
    """Of each entry of the rows."""
    clock: Clock | None = None

    def refuse(self, pair: int, problem: str, entry: int = 0) -> NoReturn:
        raise ModelError(self.word(pair, problem, entry))

    def word(self, pair: int, problem: str, entry: int = 0) -> str:
        place = f"{self.locate(pair, entry)}: state" if self.locate else "State"
        state, action = self.states[self.state[pair]], self.actions[self.action[pair]]
        return f"{place} {state!r}, action {action!r}: {problem}"

    @property
    def how_to_forbid(self) -> str:
        return "a reward of -inf" if self.sense == "max" else "a cost of +inf"


def assemble(draft: Draft, *, discount: Any, terminal: Any = None, start: Any = None, normalize: bool = False) -> MDP:
    discount = checked_discount(discount, undiscounted=True)
    n_states = len(draft.states)
    if n_states == 0:
        raise ModelError("The model has no states. Give at least one.")
    require_room(_BYTES_PER_STATE * n_states + _BYTES_PER_PAIR * len(draft.state), f"A model of {n_states:,} states")
    ends, end_values = terminal_states(terminal, draft.states)
    weights = start_distribution(start, draft.states, normalize)

    kept, rows = None, draft.rows
    pairs = _index_pairs(draft, slice(None))
    if pairs is None or (len(ends) and (pairs.first[ends + 1] > pairs.first[ends]).any()):
        kept = _feasible_in_order(draft, ends)
        pairs, rows = _index_pairs(draft, kept), rows.take(kept)
    assert pairs is not None

    stuck = pairs.first[1:] == pairs.first[:-1]
    stuck[ends] = False
    if draft.ends_if_idle and stuck.any():
        stuck &= np.bincount(draft.state, minlength=n_states) > 0
    _check_stuck(draft, stuck, FIRST)
    rows, found = _checked_rows(draft, rows, kept, normalize)
    terminal_reward = np.zeros(n_states)
    terminal_reward[ends] = signed(end_values, draft.sense)
    own_payoffs = draft.own_payoffs
    if own_payoffs is not None and kept is not None:
        own_payoffs = own_payoffs[entries_of(draft.rows.first, kept)[0]]
    return MDP(
        clock=draft.clock,
        own_payoffs=own_payoffs,
        state_labels=draft.states,
        action_labels=draft.actions,
        first_pair=frozen(pairs.first),
        action_code=frozen(pairs.action),
        rows=rows,
        row_survey=found,
        reward=frozen(pairs.reward),
        largest_reward=pairs.largest_reward,
        cancelled_reward=draft.cancelled,
        terminal_reward=frozen(terminal_reward),
        start=None if weights is None else frozen(weights),
        discount=discount,
        sense=draft.sense,
        extra_roundings=draft.extra_roundings,
        loan=Loan(rows, found.checksum) if draft.borrowed and rows.successor is draft.rows.successor else None,
    )


def audit(draft: Draft, ends: Ints, normalize: bool, faults: Faults) -> Ints:
    """Report every state and row that `assemble` would refuse. Returns the pairs that it would keep."""
    kept = np.flatnonzero(_is_feasible(draft, ends))
    stuck = np.zeros(len(draft.states), bool)
    stuck[draft.state] = True
    stuck[ends] = stuck[draft.state[kept]] = False
    _check_stuck(draft, stuck, faults)
    _check_rows(draft, kept, math.inf if normalize else SUM_TOLERANCE, faults)
    return kept


@dataclasses.dataclass
class _Pairs:
    first: Ints
    action: Ints
    reward: Floats
    largest_reward: float


def _index_pairs(draft: Draft, kept: Ints | slice) -> _Pairs | None:
    """The model's own copy of the kept pairs, or None unless they are in order and have ordinary payoffs."""
    state, action = (frozen(np.ascontiguousarray(codes[kept], np.int64)) for codes in (draft.state, draft.action))
    payoff, n = frozen(np.ascontiguousarray(draft.payoff[kept])), len(state)
    first = empty(len(draft.states) + 1, np.int64)
    first[state[-1] + 1 if n else 0 :] = n
    code, reward = empty(n, np.int32 if len(draft.actions) <= 2**31 else np.int64), empty(n)
    sign = signed(1.0, draft.sense)
    largest = max(Blocks(n, n).run(_index, (state, action, payoff), sign, first, code, reward))
    return _Pairs(first, code, reward, largest) if largest <= LARGEST_PAYOFF else None


@kernel
def _index(
    begin: int, end: int, given: tuple[Ints, Ints, Floats], sign: float, first: Ints, code: Ints, reward: Floats
) -> float:
    """Fill in the last three arrays. Returns the largest payoff, or inf if one is NaN or a pair is out of order."""
    state, action, payoff = given
    largest = 0.0
    last_state, last_action = (state[begin - 1], action[begin - 1]) if begin else (-1, -1)
    for pair in range(unsigned(begin), unsigned(end)):
        in_order = state[pair] > last_state or (state[pair] == last_state and action[pair] > last_action)
        if not in_order or math.isnan(payoff[pair]):
            return math.inf
        while last_state < state[pair]:
            last_state += 1
            first[unsigned(last_state)] = pair
        code[pair] = last_action = action[pair]
        reward[pair] = sign * payoff[pair]
        largest = max(largest, abs(payoff[pair]))
    return largest


def _feasible_in_order(draft: Draft, ends: Ints) -> Ints:
    """The pairs to keep, by state and then by action."""
    order = np.lexsort((draft.action, draft.state))
    same = (np.diff(draft.state[order]) == 0) & (np.diff(draft.action[order]) == 0)
    if same.any():
        first, second = order[same.argmax() :][:2]
        rows = "" if draft.ends_if_idle else f", in rows {first} and {second}"
        draft.refuse(first, f"this pair is given twice{rows}. Keep one.")
    feasible = _is_feasible(draft, ends)
    bad = feasible & ~(np.abs(draft.payoff) <= LARGEST_PAYOFF)
    if bad.any():
        pair = int(bad.argmax())
        _check_rows(draft, np.array([pair]), math.inf, FIRST)  # a bad probability spoils a payoff averaged with it
        draft.refuse(
            pair,
            f"the {payoff_name(draft.sense)} is {draft.payoff[pair]}. Give a number within ±{LARGEST_PAYOFF:g}, "
            f"or {draft.how_to_forbid} to forbid the action.",
        )
    return order.compress(feasible[order])


def _is_feasible(draft: Draft, ends: Ints) -> Array:
    is_end = np.zeros(len(draft.states), bool)
    is_end[ends] = True
    feasible: Array = ~is_end[draft.state] & (signed(draft.payoff, draft.sense) != -np.inf)
    return feasible


def _check_stuck(draft: Draft, stuck: Array, faults: Faults) -> None:
    remedy = "Give it one or, if the process ends there, name it in terminal=."
    faults.add(
        "states without actions",
        np.flatnonzero(stuck),
        lambda state: f"State {draft.states[state]!r} has no feasible action. {remedy}",
    )


def _checked_rows(draft: Draft, rows: Rows, kept: Ints | None, normalize: bool) -> tuple[Rows, RowSurvey]:
    tolerance = math.inf if normalize else SUM_TOLERANCE
    found = draft.surveyed or survey(rows, len(draft.states), tolerance)
    if found.bad_row >= 0 and rows.probability.min(initial=0) < 0:
        rows = rows._replace(probability=frozen(without_rounding_below_zero(rows.probability)))
        found = survey(rows, len(draft.states), tolerance)
    if found.bad_row >= 0:
        _check_rows(draft, np.array([found.bad_row if kept is None else kept[found.bad_row]]), 0, FIRST)
    if found.needs_rescaling:
        rows = rows.normalized()
        found = survey(rows, len(draft.states), tolerance)
    return rows, found


def _check_rows(draft: Draft, pairs: Ints, tolerance: float, faults: Faults) -> None:
    """Report the bad entries in these pairs' rows, and the other rows whose sum is off by `tolerance`."""
    first, successor, probability = rows = draft.rows.take(pairs)
    owner, n_states = np.repeat(np.arange(len(pairs)), rows.lengths()), len(draft.states)

    def at(entry: int, problem: str) -> str:
        return draft.word(pairs[owner[entry]], problem, entry - int(first[owner[entry]]))

    def out_of_range(entry: int) -> str:
        index = successor.view(f"i{successor.itemsize}")[entry]
        return at(entry, f"the next state {index} is out of range. States run from 0 to {n_states - 1}.")

    def improper(entry: int) -> str:
        to = draft.states[successor[entry]]
        return at(entry, f"the probability of going to {to!r} is {probability[entry]}. Give a number from 0 to 1.")

    def bad_sum(row: int) -> str:
        return draft.word(
            pairs[row],
            f"the probabilities sum to {total[row]:.10g}, not 1. {sum_advice(total[row])}"
            if total[row]
            else f"all its probabilities are 0. To forbid the action, leave it out or give it {draft.how_to_forbid}; "
            "if the process ends in this state, name it in terminal=.",
        )

    faults.add("next states out of range", np.flatnonzero(successor >= n_states), out_of_range)
    bad = np.flatnonzero(~((probability >= -NEGATIVE_TOLERANCE) & (probability <= LARGEST_PAYOFF)))
    faults.add("bad probabilities", bad, improper)
    total = np.bincount(owner, probability, len(pairs))
    off = (total == 0) | (np.abs(total - 1) >= tolerance)
    off[owner[bad]] = False
    if draft.incomplete is not None:
        off &= ~np.isin(pairs, draft.incomplete)
    faults.add("bad sums", np.flatnonzero(off), bad_sum)
