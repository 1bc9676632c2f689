"""Stored models from a table with one row per transition."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import polars as pl

from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.columns import find_columns
from mdpkit.model.errors import ModelError
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, expected_payoffs, offsets
from mdpkit.model.terms import LARGEST_PAYOFF, Sense, payoff_name, signed, terminal_states
from mdpkit.runtime.jit import Floats, Ints

_TRUTHS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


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


def from_table(table: Any, *, discount: float, terminal: Any = None, start: Any = None, normalize: bool = False) -> MDP:
    """A model from a pandas or Polars frame, or a dict of columns, with one row per transition.

    The columns are state, action, next_state, probability, and reward or cost. Rows with the same state, action and
    next state add up. Numeric labels are sorted; others keep the order of their first appearance.
    """
    encoded = encode_table(_columns(table, log=False), lambda row: f"Row {row}")
    return tabulated(encoded, discount=discount, terminal=terminal, start=start, normalize=normalize)


def log_columns(table: Any) -> dict[str, list[Any]]:
    """The columns of a table of logged transitions, by role."""
    return checked_log(_columns(table, log=True), lambda row: f"Row {row}")


def checked_log(columns: dict[str, pl.Series], locate: Callable[[int], str]) -> dict[str, list[Any]]:
    _check_filled(columns, locate)
    lists = {role: column.to_list() for role, column in columns.items() if role != "outcome"}
    lists |= {role: _numbers(columns[role], role, locate).tolist() for role in ("reward", "cost") if role in columns}
    if "terminated" in lists:
        meaning = {cell: _TRUTHS.get(str(cell).strip().lower()) for cell in set(lists["terminated"])}
        for row, cell in enumerate(lists["terminated"] if None in meaning.values() else ()):
            if meaning[cell] is None:
                raise ModelError(f"{locate(row)}: terminated is {cell!r}. Give true or false.")
        lists["terminated"] = list(map(meaning.get, lists["terminated"]))
    return lists


def _columns(table: Any, *, log: bool) -> dict[str, pl.Series]:
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    if not (isinstance(table, Mapping) or hasattr(table, "columns")):
        raise ModelError(
            f"from_table takes a data frame or a dict of columns, not a {type(table).__name__}. For a file, use load."
        )
    names = list(table if isinstance(table, Mapping) else table.columns)
    columns = {role: _series(table[names[i]], role) for role, i in find_columns(names, "The table", log=log).items()}
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise ModelError(f"The table's columns have different lengths, {sorted(lengths)}. Give one entry per row.")
    return columns


def _check_filled(columns: dict[str, pl.Series], locate: Callable[[int], str]) -> None:
    if columns["state"].is_empty():
        raise ModelError("The table has no rows. Give one per transition.")
    for role, column in columns.items():
        if column.has_nulls():
            raise ModelError(f"{locate(column.is_null().arg_true()[0])}: the {role} is missing. Fill it in.")


def encode_table(columns: dict[str, pl.Series], locate: Callable[[int], str]) -> Table:
    """Encode the columns, which come by their roles."""
    _check_filled(columns, locate)
    if "outcome" in columns and (others := (columns["outcome"] != columns["outcome"][0]).arg_true()).len():
        raise ModelError(
            f"{locate(others[0])}: a second outcome begins, so the table holds several versions of the transitions. "
            "Keep the rows of one outcome."
        )
    states, (state, next_state) = _encode("state", columns["state"], columns["next_state"])
    actions, (action,) = _encode("action", columns["action"])
    sense: Sense = "max" if "reward" in columns else "min"
    probability, payoff = (_numbers(columns[role], role, locate) for role in ("probability", payoff_name(sense)))
    return Table(states, actions, state, action, next_state, probability, payoff, sense, locate)


def tabulated(table: Table, *, discount: float, terminal: Any, start: Any, normalize: bool) -> MDP:
    """Group a table's rows into pairs, and build the model."""
    _check_next_states(table, terminal)
    forbids = signed(table.payoff, table.sense) == -np.inf
    for row in np.flatnonzero(~(np.abs(table.payoff) <= LARGEST_PAYOFF) & ~forbids).tolist():
        _refuse(table, row, f"the {payoff_name(table.sense)} is {table.payoff[row]}. Give a finite number.")

    key = table.state.astype(np.int64) * len(table.actions) + table.action
    order: Any = slice(None) if (key[1:] >= key[:-1]).all() else np.argsort(key, kind="stable")
    key = key[order]
    heads = np.flatnonzero(np.r_[True, key[1:] != key[:-1]])
    first = offsets(np.diff(heads, append=len(key)))
    rows = Rows.of(first, table.next_state[order].astype(np.int32), table.probability[order])
    payoff, cancelled = expected_payoffs(rows, np.where(forbids, 0, table.payoff)[order])
    forbidding = np.flatnonzero((forbids & (table.probability != 0))[order])
    payoff[rows.row_at(forbidding)] = signed(-np.inf, table.sense)

    def locate(pair: int, entry: int) -> str:
        return table.locate(int(np.arange(len(key))[order][first[pair] + entry]))

    state, action = np.divmod(key[heads], len(table.actions))
    draft = Draft(table.states, table.actions, state, action, rows, payoff, table.sense, cancelled, locate=locate)
    return assemble(draft, discount=discount, terminal=terminal, start=start, normalize=normalize)


def _refuse(table: Table, row: int, problem: str) -> NoReturn:
    state, action = table.states[table.state[row]], table.actions[table.action[row]]
    raise ModelError(f"{table.locate(row)}: state {state!r}, action {action!r}: {problem}")


def _check_next_states(table: Table, terminal: Any) -> None:
    known = np.zeros(len(table.states), bool)
    known[table.state] = known[terminal_states(terminal, table.states)[0]] = True
    if not known.all():
        row = int(np.argmin(known[table.next_state]))
        label = table.states[table.next_state[row]]
        close = table.states.closest(label, among=np.flatnonzero(known).tolist())
        hint = "Add them" if close is None else f"Did you mean {close!r}? Correct it"
        problem = f"the next state {label!r} has no rows of its own. {hint} or, if the process ends there, name it in"
        _refuse(table, row, f"{problem} terminal=.")


def _series(column: Any, role: str) -> pl.Series:
    """A column of numbers, text or other objects, with nulls where it has gaps."""
    if isinstance(column, pl.Series) and not column.dtype.is_nested():
        text = column.dtype in (pl.Categorical, pl.Enum)
        return column.cast(pl.String) if text else column.fill_nan(None) if column.dtype.is_float() else column
    if isinstance(column, pl.Series):
        column = [cell and tuple(cell.values() if isinstance(cell, dict) else cell) for cell in column.to_list()]
    elif hasattr(column, "isna") and column.isna().any():  # pandas has several spellings of a gap
        column = [None if gap else value for value, gap in zip(column, column.isna(), strict=True)]
    if not hasattr(column, "__len__") or isinstance(column, str):
        raise ModelError(f"The table's {role} column is {column!r}. Give one entry per row.")
    array = label_array(column)
    if array.dtype != object:
        return pl.Series(array, nan_to_null=True)
    is_text = set(map(type, array)) <= {str, type(None)}
    return pl.Series(array.tolist(), dtype=pl.String if is_text else pl.Object)


def _encode(kind: str, *columns: pl.Series) -> tuple[Labels, list[Ints]]:
    """One set of labels for several columns, and each column's positions in it."""
    if all(column.dtype == pl.String for column in columns):
        joined = pl.concat(columns)
        distinct = joined.unique(maintain_order=True)
        labels, codes = Labels(kind, distinct.to_numpy()), joined.cast(pl.Enum(distinct)).to_physical().to_numpy()
    elif all(column.dtype.is_integer() and column.dtype != pl.UInt64 for column in columns):
        joined = pl.concat([column.cast(pl.Int64) for column in columns])
        distinct = joined.unique().sort()
        if distinct[0] == 0 and distinct[-1] == len(distinct) - 1:
            labels, codes = Labels(kind, len(distinct)), joined.to_numpy()
        else:
            labels, codes = Labels(kind, distinct.to_numpy()), distinct.search_sorted(joined).to_numpy()
    else:
        items = [label for column in columns for label in column.to_list()]
        numeric = all(column.dtype.is_numeric() for column in columns)
        labels, codes = Labels.encode(kind, np.array(items) if numeric else label_array(items))
    return labels, np.split(codes, len(columns))


def _numbers(column: pl.Series, role: str, locate: Callable[[int], str]) -> Floats:
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).to_numpy().copy()
    numbers = np.empty(len(column))
    for row, cell in enumerate(column.to_list()):
        try:
            numbers[row] = cell
        except (TypeError, ValueError):
            raise ModelError(f"{locate(row)}: the {role} is {cell!r}. Give a number.") from None
    return numbers
