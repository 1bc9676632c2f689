"""Transition tables and logs from files."""

import contextlib
from pathlib import Path
from typing import Any

from mdpkit.io.tables.cells import read_labels, with_tuples
from mdpkit.io.tables.formats import read_cells, read_names
from mdpkit.io.tables.headers import Cells
from mdpkit.io.tables.spelling import check_log_spelling, check_spelling
from mdpkit.model.faults import FIRST, Faults
from mdpkit.tables.columns import logged_columns, model_columns
from mdpkit.tables.table import Table, check_filled, checked_log, encode_table


def read_table(path: Path, columns: Any = None, sheet: str | None = None, faults: Faults = FIRST) -> Table:
    wanted = model_columns(columns)
    hint = "If it holds MDPSolver's transitions, name the second file in rewards= or costs=."
    cells = read_cells(path, wanted._replace(advice=f"{wanted.advice} {hint}"), sheet, faults)
    table = encoded(cells, faults)
    if not cells.separator:  # in delimited text, such a label has always been text
        table.states, table.actions = with_tuples(table.states), with_tuples(table.actions)
    return table


def encoded(cells: Cells, faults: Faults) -> Table:
    table = encode_table(labelled(cells, faults), cells.locate, cells.extras, faults)
    if not cells.typed:  # only what people type has slips
        check_spelling(table, faults)
    return table


def labelled(cells: Cells, faults: Faults) -> dict[str, Any]:
    """The columns with their labels read, and every gap reported."""
    columns = dict(cells.columns)
    for roles in (("state", "next_state"), ("action",)):
        present = [role for role in roles if role in columns]
        if present and not cells.typed:
            labels = read_labels(*(columns[role] for role in present), defused=bool(cells.separator))
            columns.update(zip(present, labels, strict=True))
    check_filled(columns, cells.locate, faults)
    return columns


def is_log(path: Path, columns: Any = None, sheet: str | None = None) -> bool:
    """Whether the file lists transitions that happened, without probabilities."""
    with contextlib.suppress(OSError, ValueError):  # the model's reader words the error
        wanted = model_columns(columns)
        return {"probability", "rate"}.isdisjoint(map(wanted.role, read_names(path, wanted, sheet)))
    return False


def is_timed(path: Path, columns: Any = None, sheet: str | None = None) -> bool:
    """Whether its header has a column of rates or durations."""
    with contextlib.suppress(OSError, ValueError):
        wanted = model_columns(columns)
        return not {"rate", "duration"}.isdisjoint(map(wanted.role, read_names(path, wanted, sheet)))
    return False


def read_log(path: Path, columns: Any = None, sheet: str | None = None) -> dict[str, list[Any]]:
    cells = read_cells(path, logged_columns(columns), sheet)
    log = checked_log(labelled(cells, FIRST), cells.locate)
    if not cells.typed:
        check_log_spelling(log, cells.locate)
    return log
