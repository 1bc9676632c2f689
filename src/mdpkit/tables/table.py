"""Stored models from a table with one row per transition."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sized
from typing import Any, Protocol

import numpy as np
import polars as pl

from mdpkit.compiler.twins import refuse_twins
from mdpkit.errors import ModelError
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.clock import Clock
from mdpkit.model.faults import FIRST, Faults
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, expected_payoffs, if_varying, survey
from mdpkit.model.terms import (
    LARGEST_PAYOFF,
    SUM_TOLERANCE,
    Sense,
    Start,
    Terminal,
    checked_discount,
    payoff_name,
    signed,
    terminal_states,
    without_rounding_below_zero,
)
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.threads import Blocks
from mdpkit.tables.columns import TIMED, check_extra, logged_columns, model_columns
from mdpkit.tables.encoding import as_series, encode
from mdpkit.tables.forks import fork_safe
from mdpkit.tables.rates import in_steps

_TRUTHS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


class ArrowStream(Protocol):
    """A frame of pandas or Polars, or anything else that Arrow can read."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Frame = ArrowStream | pl.LazyFrame | Mapping[str, Any]


@dataclasses.dataclass
class Table:
    """Transitions with their labels encoded. `locate` says where a row stands in the user's file or frame."""

    states: Labels
    actions: Labels
    state: Ints
    action: Ints
    next_state: Ints
    probability: Floats
    payoff: Floats
    sense: Sense
    locate: Callable[[int], str]
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The columns without a role, by name."""
    unread: Ints | None = None
    """Rows whose probability was reported as a fault, and stands as 0."""
    pair_payoffs: Callable[[Draft], Floats] | None = None
    """In place of `payoff`, where they come by pair."""
    timing: Mapping[str, Floats] = dataclasses.field(default_factory=dict)
    """The columns of a model in continuous time, by role, until `in_steps` has turned them into a `clock`."""
    clock: Clock | None = None

    def word(self, row: int, problem: str) -> str:
        state, action = self.states[self.state[row]], self.actions[self.action[row]]
        return f"{self.locate(row)}: state {state!r}, action {action!r}: {problem}"


@fork_safe
def from_table(
    table: Frame,
    *,
    discount: float | None = None,
    interest: float | None = None,
    terminal: Terminal | None = None,
    start: Start | None = None,
    normalize: bool = False,
    columns: Mapping[str, Any] | None = None,
) -> MDP:
    """A checked model from a table with one row per transition.

    Rows with the same state, action and next state add up. Numeric labels are sorted; others keep the order of their
    first appearance. A row that is not valid raises a `ModelError` that names it.

    Args:
        table: A pandas or Polars frame, an Arrow stream, or a dict of columns. The columns are state, action,
            next_state, probability, and reward (to maximise) or cost (to minimise). A model in continuous time has
            rate in place of probability, or duration beside it, and may have reward_rate or cost_rate.
        discount: From 0 to 1. It is required, except in continuous time.
        interest: In continuous time, a payoff at time t is worth exp(-interest·t) now. By default it is 0.
        terminal: The states where the process ends: one, several, a mask, or {state: worth}.
        start: Where the process starts: a state, {state: probability}, or a probability for each state.
        normalize: Whether to rescale each pair's probabilities so that they sum to 1.
        columns: Other names for the columns, as {role: name}. The role "ignore" lists columns to pass over.

    Example:
        >>> rows = {"state": ["on"], "action": ["run"], "next_state": ["on"], "probability": [1], "reward": [3]}
        >>> round(mk.solve(mk.from_table(rows, discount=0.5)).value_of("on"), 4)
        6.0
    """
    terms = {"terminal": terminal, "start": start, "interest": interest}
    return tabulated(table_of(table, columns), discount=discount, normalize=normalize, **terms)


def table_of(frame: Any, columns: Any, faults: Faults = FIRST) -> Table:
    frame = _in_memory(frame)
    by_role = columns_by_role(frame, log=False, columns=columns)
    role = model_columns(columns).role
    others = {str(name): frame[name] for name in _names(frame) if role(name) is None}
    n_rows = len(by_role["state"])
    extras = {name: cells for name, cells in others.items() if isinstance(cells, Sized) and len(cells) == n_rows}
    return encode_table(by_role, "Row {}".format, extras, faults)


@fork_safe
def log_columns(table: Any, columns: Any = None) -> dict[str, list[Any]]:
    """The columns of a table of logged transitions, by role."""
    return checked_log(columns_by_role(table, log=True, columns=columns), "Row {}".format)


def checked_log(columns: dict[str, pl.Series], locate: Callable[[int], str]) -> dict[str, list[Any]]:
    check_filled(columns, locate, FIRST)
    lists = {role: column.to_list() for role, column in columns.items() if role != "outcome"}
    for role in columns.keys() & {"reward", "cost"}:
        payoffs = _numbers(columns[role], role, locate, FIRST)
        check_logged_payoffs(payoffs.to_numpy(), role, locate)
        lists[role] = payoffs.to_list()
    if "terminated" in lists:
        lists["terminated"] = truths(lists["terminated"], locate)
    return lists


def check_logged_payoffs(payoffs: Floats, name: str, locate: Callable[[int], str]) -> None:
    """What happened has a finite payoff: in a log, no infinity forbids an action."""
    bad = np.flatnonzero(~(np.abs(payoffs) <= LARGEST_PAYOFF))
    if len(bad):
        raise ModelError(f"{locate(int(bad[0]))}: the {name} is {payoffs[bad[0]]}. Give a finite number.")


def truths(cells: list[Any], locate: Callable[[int], str]) -> list[bool | None]:
    """Of the column that says which rows are terminated."""
    meaning = {cell: _TRUTHS.get(str(cell).strip().lower()) for cell in set(cells)}
    flags = list(map(meaning.get, cells))
    if None in meaning.values():
        row = flags.index(None)
        raise ModelError(f"{locate(row)}: terminated is {cells[row]!r}. Give true or false.")
    return flags


def columns_by_role(table: Any, *, log: bool, columns: Any = None) -> dict[str, pl.Series]:
    """The columns that have a role."""
    table = _in_memory(table)
    names = _names(table)
    wanted = logged_columns(columns) if log else model_columns(columns)
    by_role = {role: as_series(table[names[i]], role) for role, i in wanted.positions(names, "The table").items()}
    lengths = {len(column) for column in by_role.values()}
    if len(lengths) > 1:
        raise ModelError(f"The table's columns have different lengths, {sorted(lengths)}. Give one entry per row.")
    return by_role


def _in_memory(table: Any) -> Any:
    """The table as something that gives a column for its name."""
    if isinstance(table, pl.LazyFrame):
        return table.collect()
    if isinstance(table, Mapping) or hasattr(table, "columns"):
        return table
    if hasattr(table, "__arrow_c_stream__"):
        return pl.DataFrame(table)
    raise ModelError(
        f"from_table takes a data frame or a dict of columns, not a {type(table).__name__}. For a file, use load."
    )


def _names(table: Any) -> list[Any]:
    return list(table if isinstance(table, Mapping) else getattr(table, "column_names", table.columns))


def check_filled(columns: dict[str, pl.Series], locate: Callable[[int], str], faults: Faults) -> None:
    def word(role: str, row: int) -> str:
        return f"{locate(row)}: the {role} is missing. Fill it in, or remove the row if it holds a total or units."

    if columns["state"].is_empty():
        raise ModelError("The table has no rows. Give one per transition.")
    for role, column in columns.items():
        if column.has_nulls():
            faults.add("missing cells", rows_where(column.is_null()), functools.partial(word, role), (locate, role))


def rows_where(mask: pl.Series) -> Ints:
    return mask.arg_true().to_numpy()


def encode_table(
    columns: dict[str, pl.Series],
    locate: Callable[[int], str],
    extras: Mapping[str, Any] | None = None,
    faults: Faults = FIRST,
) -> Table:
    """Encode the columns, which come by their roles. Past a cell that is reported, the rest stays fit to be checked."""
    check_filled(columns, locate, faults)
    if "outcome" in columns:
        problem = "a second outcome begins, so the table holds several versions of the transitions"
        second = rows_where(columns["outcome"] != columns["outcome"].backward_fill().head(1))[:1]
        faults.add("extra columns", second, lambda row: f"{locate(row)}: {problem}. Keep the rows of one outcome.")
    sense: Sense = "min" if columns.keys() & {"cost", "cost_rate"} else "max"
    numeric = [role for role in ("probability", payoff_name(sense), *TIMED) if role in columns]
    columns = columns | {role: _numbers(columns[role], role, locate, faults) for role in numeric}
    extras = extras or {}
    if any(columns[role].has_nulls() for role in ("state", "action", "next_state")):
        columns, extras, locate = _with_labels(columns, extras, locate)
    states, (state, next_state) = encode("state", columns["state"], columns["next_state"])
    if columns["next_state"].dtype == pl.Float32:
        refuse_twins(list(states.array.astype(np.float32)))
    elif columns["next_state"].dtype == pl.Object or (not states.numbered and states.array.dtype.kind == "f"):
        refuse_twins(states.array.tolist())
    actions, (action,) = encode("action", columns["action"])
    figures = {role: columns[role].fill_null(0.0).to_numpy(writable=True) for role in numeric}
    chance = "rate" if "rate" in columns else "probability"
    probability = figures[chance]
    if probability.min() < 0:
        probability = without_rounding_below_zero(probability)
    unread = rows_where(columns[chance].is_null()) if columns[chance].has_nulls() else None
    payoffs = figures[payoff_name(sense)] if payoff_name(sense) in figures else np.zeros(len(state))
    table = Table(states, actions, state, action, next_state, probability, payoffs, sense, locate, extras, unread)
    table.timing = {role: figures[role] for role in TIMED if role in figures}
    return table


def _with_labels(
    columns: dict[str, pl.Series], extras: Mapping[str, Any], locate: Callable[[int], str]
) -> tuple[dict[str, pl.Series], dict[str, pl.Series], Callable[[int], str]]:
    """The rows that belong to a pair. One without a next state stays where it is, and so counts in its pair's sum."""
    keep = columns["state"].is_not_null() & columns["action"].is_not_null()
    if not keep.any():
        raise ModelError("The table has no row with both a state and an action. Fill them in.")
    state, following = columns["state"], columns["next_state"]
    if state.dtype == following.dtype != pl.Object:
        following = following.fill_null(state)
    else:
        following = as_series([s if to is None else to for s, to in zip(state, following, strict=True)], "next_state")
    rows = rows_where(keep)
    kept = {role: column.filter(keep) for role, column in (columns | {"next_state": following}).items()}
    return kept, {name: _text(cells).filter(keep) for name, cells in extras.items()}, lambda row: locate(int(rows[row]))


def tabulated(
    table: Table, *, discount: float | None, terminal: Any, start: Any, normalize: bool, interest: Any = None
) -> MDP:
    """Group a table's rows into pairs, and build the model."""
    ends = terminal_states(terminal, table.states)[0]
    table = in_steps(table, discount, interest, ends=len(ends) > 0, normalize=normalize, faults=FIRST)
    discount = checked_discount(table.clock.discount if table.clock else discount, undiscounted=True)
    draft = drafted(table, discount, ends, FIRST)
    return assemble(draft, discount=discount, terminal=terminal, start=start, normalize=normalize)


def drafted(table: Table, discount: float | None, ends: Ints, faults: Faults) -> Draft:
    """The rows grouped into pairs, with all that can be said of single rows reported."""
    n_actions = len(table.actions)
    n_keys = len(table.states) * n_actions
    key: Ints = np.multiply(table.state, n_actions, dtype=_index_type(n_keys), casting="unsafe")
    np.add(key, table.action, out=key, casting="unsafe")
    key, order = _sorted(key, n_keys)
    first: Ints = np.flatnonzero(np.r_[True, key[1:] != key[:-1], True]).astype(_index_type(len(key)))
    state, action = np.divmod(key[first[:-1]].astype(np.int64), n_actions)
    successor = _taken(table.next_state.astype(np.int32, copy=False), order)
    rows = Rows.of(first, successor, _taken(table.probability, order))

    def locate(pair: int, entry: int) -> str:
        return table.locate(int(first[pair] + entry if order is None else order[first[pair] + entry]))

    _check_next_states(table, state, ends, faults)
    draft = Draft(table.states, table.actions, state, action, rows, np.empty(0), table.sense, locate=locate)
    draft.clock = table.clock
    if table.pair_payoffs:
        draft.payoff = table.pair_payoffs(draft)
    else:
        payoff, forbids = checked_payoffs(table.payoff, table.sense, table.word, faults)
        payoff = _taken(payoff, order)
        draft.payoff, draft.cancelled = expected_payoffs(rows, payoff)
        draft.own_payoffs = if_varying(rows, payoff)
        draft.payoff[_pairs_of(table, draft, forbids[table.probability[forbids] > 0])] = signed(-np.inf, table.sense)
    if table.unread is not None:
        draft.incomplete = _pairs_of(table, draft, table.unread)
    if table.extras:
        _check_extras(table, discount, survey(rows, len(table.states), SUM_TOLERANCE).bad_row >= 0, faults)
    return draft


def checked_payoffs(
    payoff: Floats, sense: Sense, word: Callable[[int, str], str], faults: Faults
) -> tuple[Floats, Ints]:
    """The payoffs, with 0 for those that are out of range; and the rows among these that forbid their action."""
    if payoff.min() >= -LARGEST_PAYOFF and payoff.max() <= LARGEST_PAYOFF:
        return payoff, np.empty(0, np.int64)
    ordinary = np.abs(payoff) <= LARGEST_PAYOFF
    forbids = signed(payoff, sense) == -np.inf
    faults.add(
        "bad payoffs",
        np.flatnonzero(~ordinary & ~forbids),
        lambda row: word(row, f"the {payoff_name(sense)} is {payoff[row]}. Give a finite number."),
    )
    return np.where(ordinary, payoff, 0), np.flatnonzero(forbids)


def _index_type(count: int) -> type:
    return np.int32 if count < 2**31 else np.int64


def _sorted(key: Ints, n_keys: int) -> tuple[Ints, Ints | None]:
    """The keys, and their stable order unless they had it."""
    if (key[1:] >= key[:-1]).all():
        return key, None
    bits = len(key).bit_length()
    if n_keys << bits >= 2**63:
        order = np.argsort(key, kind="stable")
        return key[order], order
    packed = np.left_shift(key, bits, dtype=np.int64)  # with its row in the low bits, a key sorts far faster
    packed |= np.arange(len(key), dtype=np.uint32 if bits <= 32 else np.int64)
    packed.sort()
    np.right_shift(packed, bits, out=key, casting="unsafe")
    packed &= (1 << bits) - 1
    return key, packed


def _taken(values: Array, order: Ints | None) -> Array:
    if order is None:
        return values
    out = np.empty_like(values)
    Blocks(len(order), len(order)).run(lambda i, j: values.take(order[i:j], out=out[i:j], mode="clip"))
    return out


def _pairs_of(table: Table, draft: Draft, rows: Ints) -> Ints:
    if not len(rows):
        return rows
    n = len(table.actions)
    return np.searchsorted(draft.state * n + draft.action, table.state[rows].astype(np.int64) * n + table.action[rows])


def _check_next_states(table: Table, with_rows: Ints, ends: Ints, faults: Faults) -> None:
    def word(row: int) -> str:
        label = table.states[table.next_state[row]]
        close = table.states.closest(label, among=np.flatnonzero(known).tolist())
        hint = "Add them" if close is None else f"Did you mean {close!r}? Correct it"
        problem = f"the next state {label!r} has no rows of its own. {hint} or, if the process ends there, name it in"
        return table.word(row, f"{problem} terminal=.")

    known = np.zeros(len(table.states), bool)
    known[with_rows] = known[ends] = True
    if not known.all():
        rows = np.flatnonzero(~known[table.next_state])
        first_mentions = np.sort(np.unique(table.next_state[rows], return_index=True)[1])
        faults.add("next states without rows", rows[first_mentions], word)


def _check_extras(table: Table, discount: float | None, sums_are_off: bool, faults: Faults) -> None:
    def rows() -> pl.DataFrame:
        return pl.DataFrame({name: getattr(table, name) for name in ("state", "action", "next_state", "probability")})

    for name, cells in table.extras.items():
        text = functools.partial(_text, cells)
        check_extra(name, text, rows, table.locate, discount=discount, sums_are_off=sums_are_off, faults=faults)


def _text(column: Any) -> pl.Series:
    cells = as_series(list(column) if isinstance(column, str) else column, "extra")
    if cells.dtype == pl.String or cells.dtype.is_numeric():
        return cells.cast(pl.String)
    return pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)


def _numbers(column: pl.Series, role: str, locate: Callable[[int], str], faults: Faults) -> pl.Series:
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    cells = column.to_list()
    numbers = np.empty(len(column))
    unread = []
    for row, cell in enumerate(cells):
        try:
            numbers[row] = cell
        except (TypeError, ValueError):
            unread.append(row)
    faults.add("unreadable cells", unread, lambda row: f"{locate(row)}: the {role} is {cells[row]!r}. Give a number.")
    return pl.Series(numbers).scatter([*unread, *rows_where(column.is_null()).tolist()], None)
