"""The columns of a table of decisions, from a frame or a file."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from mdpkit.errors import ModelError
from mdpkit.io.tables.formats import TABLES, read_cells
from mdpkit.io.tables.headers import Cells
from mdpkit.model.labels import listing
from mdpkit.model.matching import is_pandas
from mdpkit.tables.columns import Wanted
from mdpkit.tables.encoding import as_series

Layouts = dict[str, list[list[Any]]]
"""For each role, the lists of columns that could hold it. A state or an action may take a column for each field."""

_ACTION_NAMES = ("action", "choice", "decision")


def layouts_of(fields: dict[str, list[str]], columns: Any) -> Layouts:
    """From the fields of the state and of the action, and the user's {role or field: name}."""
    if not isinstance(columns, Mapping | None):
        raise ModelError(f"columns= is {columns!r}. Give {{role: name}}, such as {{'action': 'replaced'}}.")
    given = dict(columns or {})
    roles = list(dict.fromkeys([*fields, *(field for own in fields.values() for field in own)]))
    if unknown := [role for role in given if role not in roles]:
        raise ModelError(f"columns= has the role {unknown[0]!r}. Choose from {', '.join(roles)}.")
    layouts: Layouts = {}
    for role, own in fields.items():
        renamed = [given.get(field, field) for field in own]
        if role in given and (role not in own or len(own) == 1):
            names = list(given[role]) if isinstance(given[role], list | tuple) else [given[role]]
            if len(names) not in (1, len(own)):
                raise ModelError(
                    f"columns= gives {len(names)} columns for the {role}. Give one for each of {listing(own)}."
                )
            layouts[role] = [names]
        elif renamed != own:
            layouts[role] = [renamed]
        else:
            taken = {_key(name) for name in [*own, *(given.get(field, field) for field in fields["state"])]}
            usual = _ACTION_NAMES if role == "action" else [role]
            layouts[role] = [own, *([name] for name in usual if name not in taken)]
    return layouts


def check_aligned(data: Any, given: Mapping[str, Any]) -> None:
    """Rows are matched by position, but a user of pandas expects the index to match them."""
    parts = dict(data) if isinstance(data, Mapping) else {"data": data}
    indexed = [(name, part.index) for name, part in (parts | dict(given)).items() if is_pandas(part)]
    for (one, index), (other, other_index) in itertools.pairwise(indexed):
        if not index.equals(other_index):
            raise ModelError(
                f"The pandas indexes of {one!r} and {other!r} differ, so their rows may not belong together. Put them "
                "in one frame, and give the column's name."
            )


def read(data: Any, layouts: Layouts, sheet: str | None) -> Cells:
    """Each column comes under its role or, if the role has several, under a key such as "state age"."""
    wanted = _wanted(layouts)
    if isinstance(data, str | os.PathLike):
        if Path(data).suffix.lower() not in TABLES:
            raise ModelError(f"{data}: cannot read this kind of file. Give a frame, or one of {', '.join(TABLES)}.")
        return _read_file(Path(data), wanted, sheet)
    if sheet is not None:
        raise ModelError("The data are not a workbook, so sheet= does not apply. Leave it out.")
    frame = _as_frame(data)
    names = list(frame if isinstance(frame, Mapping) else frame.columns)
    columns = {role: as_series(frame[names[i]], role) for role, i in wanted.positions(names, "The table").items()}
    return Cells(columns, {}, "Row {}".format, typed=True)


def _read_file(path: Path, wanted: Wanted, sheet: str | None) -> Cells:
    try:
        return read_cells(path, wanted, sheet)
    except ModelError as error:
        if "found no header" not in str(error):
            raise
        no_header = error
    # A header needs two known names. A line with one is too doubtful to read from, but shows what is lacking.
    read_cells(path, wanted._replace(role=lambda name: wanted.role(name) or "other"), sheet)
    raise no_header


def _as_frame(data: Any) -> Any:
    if hasattr(data, "reset_index") and hasattr(data, "columns"):  # a panel may keep columns in its index
        levels = [name for name in data.index.names if name is not None and name not in data.columns]
        return data.reset_index(levels) if levels else data
    if isinstance(data, Mapping | pl.DataFrame):
        return data
    if isinstance(data, pl.LazyFrame):
        return data.collect()
    if hasattr(data, "__arrow_c_stream__"):
        return pl.DataFrame(data)
    raise ModelError(f"data is a {type(data).__name__}. Give a data frame, a dict of columns, or the path of a file.")


def _wanted(layouts: Layouts) -> Wanted:
    known = {_key(name) for own in layouts.values() for layout in own for name in layout}
    expected = [name for own in layouts.values() for name in own[0]]
    advice = f"The columns should be {listing(expected)}. Rename them, or say which is which in columns=."

    def positions(names: Sequence[object], where: str) -> dict[str, int]:
        keys = list(map(_key, names))
        found = {}
        for role, own in layouts.items():
            present = [layout for layout in own if all(_key(name) in keys for name in layout)]
            if not present:
                lacking = next(name for name in own[0] if _key(name) not in keys)
                raise ModelError(f"{where} has no column {lacking!r} for the {role}; it has {listing(names)}. {advice}")
            layout = present[0]
            if len(layout) == 1 and len(present) > 1 and layout != ["action"]:
                raise ModelError(
                    f"{where} has both {layout[0]!r} and {present[1][0]!r}. Say which is the {role} in columns=."
                )
            for name in layout:
                exact = [position for position, other in enumerate(names) if other == name]
                matches = exact or [position for position, key in enumerate(keys) if key == _key(name)]
                if len(matches) > 1:
                    raise ModelError(f"{where} has two columns named {name!r}. Keep one.")
                found[role if len(layout) == 1 else f"{role} {name}"] = matches[0]
        return found

    return Wanted(lambda name: _key(name) if _key(name) in known else None, positions, advice)


def _key(name: object) -> str:
    return re.sub(r"[\s_.-]", "", str(name).casefold())
