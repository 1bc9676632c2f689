"""MDPSolver's two files: rows of (state, action, next state, probability), and payoffs by pair or by state."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from mdpkit.errors import ModelError
from mdpkit.io.tables.cells import as_typed
from mdpkit.io.tables.formats import TABLES, read_cells, read_names
from mdpkit.io.tables.headers import Cells, fits_order
from mdpkit.io.tables.transitions import encoded, labelled
from mdpkit.model.assemble import Draft
from mdpkit.model.faults import Faults
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.terms import SUM_TOLERANCE, either_payoff, payoff_name, signed
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.tables.columns import Wanted, wanted
from mdpkit.tables.table import Table, checked_payoffs

_TRANSITIONS = ("state", "action", "next_state", "probability")


def read_pair(path: Path, rewards: Any, costs: Any, columns: Any, sheet: str | None, faults: Faults) -> Table:
    second, sense = either_payoff(rewards, costs)
    name = payoff_name(sense)
    if not isinstance(second, str | os.PathLike) or Path(second).suffix.lower() not in TABLES:
        raise ModelError(f"{name}s= must name a table file, such as {name}s.csv, with rows of state, action, {name}.")
    barred = dict.fromkeys(("reward", "cost"), f"Remove it, or leave out {name}s=.")
    barred["terminated"] = "Name the states where the process ends in terminal=."
    first = wanted(_TRANSITIONS, barred, columns)._replace(order=_TRANSITIONS)
    table = encoded(_numbered(_without_numbered_header(read_cells(path, first, sheet, faults))), faults)

    cells = _numbered(read_cells(Path(second), _payoff_columns(Path(second), name, columns), None, faults))
    table.sense = sense
    table.pair_payoffs = functools.partial(_payoffs, _with_states(cells, table), Path(second), faults)
    return table


def _payoff_columns(path: Path, name: str, columns: Any) -> Wanted:
    """Those of a file with a row for each pair, or for each state, or with nothing but each state's payoff."""
    other = "cost" if name == "reward" else "reward"
    choices = []
    for order in (("state", "action", name), ("state", name), (name,)):
        barred = dict.fromkeys(_TRANSITIONS, f"Give one row of state, action, {name} for each pair.")
        barred = {role: remedy for role, remedy in barred.items() if role not in order}
        barred[other] = f"If they are {other}s, name the file in {other}s=."
        choices.append(wanted(order, barred, columns)._replace(order=order))
    for choice in choices:
        with contextlib.suppress(OSError, ModelError):  # reading the cells words the error
            names = read_names(path, choice)
            # A bare column of payoffs must stand alone: any other column could hold their states.
            is_named = len(choice.order) > 1 and set(choice.order) <= {choice.role(own) or own for own in names}
            if is_named or fits_order(names, choice):
                return choice
    return choices[0]


def _counts_columns(cells: Cells) -> bool:
    """Whether the first row is 0, 1, 2, ..., which is the header that pandas gives to an array."""
    first = [str(column[0]).strip().removesuffix(".0") for column in cells.columns.values()]
    return not cells.typed and first == [str(position) for position in range(len(first))]


def _without_numbered_header(cells: Cells) -> Cells:
    """A row of 0, 1, 2, 3 has no probability, so it is a header. Only among counts could it be a transition."""
    if not _counts_columns(cells) or len(cells.columns["state"]) == 1:
        return cells
    rest = cells.without_first_row()
    if (rest.columns["probability"] > 1 + SUM_TOLERANCE).any():
        raise ModelError(f"{cells.locate(0)} could be a header or a count of 3. Name the columns in a header.")
    return rest


def _with_states(cells: Cells, table: Table) -> Cells:
    """A bare column of payoffs is in the order of the states' numbers."""
    if "state" not in cells.columns:
        n_states = len(table.states)
        n_rows = len(cells.columns[payoff_name(table.sense)])
        if n_rows == n_states + 1 and _counts_columns(cells):
            cells = cells.without_first_row()
            n_rows -= 1
        if n_rows != n_states or not table.states.numbered:
            raise ModelError(
                f"{cells.locate(0)}: these {n_rows:,} payoffs do not name their states, of which there are "
                f"{n_states:,}. Add a column of states, or number the states from 0 and give a payoff for each."
            )
        return cells._replace(columns={"state": pl.Series(np.arange(n_states))} | cells.columns, typed=True)
    return cells


def _numbered(cells: Cells) -> Cells:
    """An array holds its whole numbers as floats, and `np.savetxt` writes them as 1.000000000000000000e+00."""
    columns = dict(cells.columns)
    for role in columns.keys() & _TRANSITIONS[:3]:
        column = columns[role]
        if column.dtype.is_float() or "e+" in str(column[0]):
            numbers = column.cast(pl.Float64, strict=False)
            whole = numbers.cast(pl.Int64, strict=False)
            if whole.null_count() == column.null_count() and (whole == numbers).all():
                columns[role] = whole if cells.typed else whole.cast(pl.String)
    return cells._replace(columns=columns)


def _payoffs(cells: Cells, path: Path, faults: Faults, draft: Draft) -> Floats:
    """Of each pair. The second file must have one row for it or, if the file has no actions, one for its state."""
    name = payoff_name(draft.sense)
    columns = labelled(cells, faults)
    by_pair = "action" in columns
    roles = ("state", "action") if by_pair else ("state",)
    unit = "pair" if by_pair else "state"

    def word(row: int, problem: str) -> str:
        labels = ", ".join(f"{role} {columns[role][int(row)]!r}" for role in roles)
        return f"{cells.locate(row)}: {labels}: {problem}"

    given, forbids = checked_payoffs(columns[name].cast(pl.Float64).fill_null(0).to_numpy(), draft.sense, word, faults)
    given = given.copy()
    given[forbids] = signed(-np.inf, draft.sense)

    # Rows and pairs meet through a key, which numbers the pairs or the states.
    row_key, pair_key = _positions(columns["state"], draft.states), draft.state
    if by_pair:
        action = _positions(columns["action"], draft.actions)
        row_key = np.where((row_key < 0) | (action < 0), -1, row_key * len(draft.actions) + action)
        pair_key = pair_key * len(draft.actions) + draft.action
    pair = pair_key.searchsorted(row_key).clip(max=len(pair_key) - 1)  # the first with that key
    known = pair_key[pair] == row_key
    stray = ~known & np.all([columns[role].is_not_null().to_numpy() for role in roles], axis=0)
    stray[forbids] = False
    if not by_pair:
        stray &= (row_key < 0) | (given != 0)  # a terminal state may be listed, with nothing to pay
    if _counts_columns(cells) and (not known[0] or row_key[0] in row_key[1:]):  # as a row, it would be a fault
        known[0] = stray[0] = False
    problem = f"this {unit} has no transitions. Add them, or remove the row, as for a total."
    faults.add("payoffs without transitions", np.flatnonzero(stray), lambda row: word(row, problem))

    rows = np.flatnonzero(known)
    no_row = len(given)
    source = np.full(len(pair_key), no_row)
    np.minimum.at(source, pair[rows], rows)
    twice = rows[source[pair[rows]] != rows]
    faults.add("payoffs given twice", twice, lambda row: word(row, f"this {unit} has a second {name}. Keep one."))
    if not by_pair:
        source = source[pair_key.searchsorted(pair_key)]
    lacking = np.flatnonzero(source == no_row)
    faults.add("missing payoffs", lacking, lambda pair: draft.word(pair, f"{path} has no {name} for it. Add a row."))
    payoffs: Floats = np.append(given, 0.0)[source]
    return payoffs


def _positions(column: pl.Series, labels: Labels) -> Ints:
    """-1 for an unknown label. One stray label can make text of a file's numbers, so both spellings are tried."""
    if column.dtype.is_integer() and labels.numbered:
        return labels.positions(column.fill_null(-1).to_numpy())
    cells = column.to_list()
    positions = labels.positions(label_array(cells))
    for row in np.flatnonzero(positions < 0).tolist():
        respelt = as_typed(cells[row]) if isinstance(cells[row], str) else str(cells[row])
        positions[row] = labels.position(respelt) if respelt in labels else -1
    return positions
