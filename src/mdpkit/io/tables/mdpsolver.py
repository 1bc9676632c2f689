"""MDPSolver's two files: rows of (state, action, next state, probability), and rows of (state, action, payoff)."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from mdpkit.errors import ModelError
from mdpkit.io.tables.cells import as_typed
from mdpkit.io.tables.formats import TABLES, read_cells
from mdpkit.io.tables.headers import Cells
from mdpkit.io.tables.transitions import encoded, labelled
from mdpkit.model.assemble import Draft
from mdpkit.model.faults import Faults
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.terms import either_payoff, payoff_name, signed
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.tables.columns import wanted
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
    table = encoded(_numbered(read_cells(path, first, sheet, faults)), faults)

    other = "cost" if name == "reward" else "reward"
    barred = dict.fromkeys(_TRANSITIONS[2:], f"Give one row of state, action, {name} for each pair.")
    barred[other] = f"If they are {other}s, name the file in {other}s=."
    order = ("state", "action", name)
    cells = _numbered(read_cells(Path(second), wanted(order, barred, columns)._replace(order=order), None, faults))
    cells = cells._replace(columns=labelled(cells, faults))
    table.sense, table.pair_payoffs = sense, functools.partial(_payoffs, cells, Path(second), faults)
    return table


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
    """Of each pair, which must have one row in the second file."""
    name, columns = payoff_name(draft.sense), cells.columns

    def word(row: int, problem: str) -> str:
        return f"{cells.locate(row)}: state {columns['state'][row]!r}, action {columns['action'][row]!r}: {problem}"

    given, forbids = checked_payoffs(columns[name].cast(pl.Float64).fill_null(0).to_numpy(), draft.sense, word, faults)
    given = given.copy()
    given[forbids] = signed(-np.inf, draft.sense)
    state, action = _positions(columns["state"], draft.states), _positions(columns["action"], draft.actions)
    keys, key = (s * len(draft.actions) + a for s, a in ((draft.state, draft.action), (state, action)))
    pair = keys.searchsorted(key).clip(max=len(keys) - 1)
    known = (state >= 0) & (action >= 0) & (keys[pair] == key)
    stray = ~known & (columns["state"].is_not_null() & columns["action"].is_not_null()).to_numpy()
    stray[forbids] = False
    problem = "this pair has no transitions. Add them, or remove the row."
    faults.add("payoffs without transitions", np.flatnonzero(stray), lambda row: word(row, problem))

    rows, source = np.flatnonzero(known), np.full(len(keys), len(key))
    np.minimum.at(source, pair[rows], rows)
    twice, lacking = rows[source[pair[rows]] != rows], np.flatnonzero(source == len(key))
    faults.add("payoffs given twice", twice, lambda row: word(row, f"this pair has a second {name}. Keep one."))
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
