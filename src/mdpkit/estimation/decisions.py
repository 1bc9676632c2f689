"""Observed decisions, as pairs of a stored model."""

import contextlib
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mdpkit.errors import ModelError
from mdpkit.estimation.columns import check_aligned, layouts_of, read
from mdpkit.io.tables.cells import read_labels, read_numbers
from mdpkit.model.faults import FIRST
from mdpkit.model.labels import Labels, listing
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.tables.encoding import as_series, encode
from mdpkit.tables.forks import fork_safe

_UNKNOWN, _MISSING = -1, -2
_GAPS = ("", "na", "n/a", "#n/a", "nan", "null", ".")  # as R, Stata and others write a missing cell


class Decisions(NamedTuple):
    pair: Ints
    weight: Floats
    cluster: Ints | None
    dropped: int
    """The rows that were left out for a missing cell."""

    def counts(self, n_pairs: int) -> Floats:
        return np.bincount(self.pair, self.weight, n_pairs)


@fork_safe
def read_decisions(
    data: Any, mdp: MDP, columns: Any, sheet: str | None, weights: Any, cluster: Any, drop_missing: bool
) -> Decisions:
    """`weights` and `cluster` each name a column, or are one."""
    fields = {own.kind: list(own.columns(np.empty(0, np.int64))) for own in (mdp.state_labels, mdp.action_labels)}
    optional = {role: given for role, given in (("weight", weights), ("cluster", cluster)) if given is not None}
    named = {role: [[given]] for role, given in optional.items() if isinstance(given, str)}
    check_aligned(data, optional)
    cells = read(data, layouts_of(fields, columns) | named, sheet)
    table = cells.columns | {role: as_series(given, role) for role, given in optional.items() if role not in named}
    if len(lengths := set(map(len, table.values()))) > 1:
        each = ", ".join(f"{role} {len(column):,}" for role, column in table.items())
        raise ModelError(f"The data's columns have different lengths: {each}. Give one column for each, of all rows.")
    if lengths == {0}:
        raise ModelError("The data have no rows. Give one for each decision.")
    if not cells.typed:
        table |= {
            role: read_labels(table[role], defused=bool(cells.separator))[0]
            for role in cells.columns
            if role != "weight"
        }

    states, actions = ([table[key] for key in table if key.split()[0] == role] for role in fields)
    state = _positions(states, mdp.state_labels, np.arange(mdp.n_states))
    action = _positions(actions, mdp.action_labels, np.unique(mdp.action_code))
    weight = _weights(table["weight"], cells.separator, cells.locate) if "weight" in table else np.ones(len(state))
    groups = _clusters(table["cluster"]) if "cluster" in table else np.zeros(len(state), np.int64)

    ended = (state >= 0) & mdp.terminal[state.clip(0)] & (action == _MISSING)
    kept = ~ended & (weight != 0)
    gaps = {"state": state == _MISSING, "action": action == _MISSING, "weight": np.isnan(weight), "cluster": groups < 0}
    incomplete = kept & np.logical_or.reduce(list(gaps.values()))
    if incomplete.any() and not drop_missing:
        row = int(incomplete.argmax())
        role = next(role for role, gap in gaps.items() if gap[row])
        raise ModelError(
            f"{cells.locate(row)}: the {role} is missing{_others(incomplete)}. Fill it in, or leave out such rows with "
            "drop_missing=True."
        )
    kept &= ~incomplete
    if not kept.any():
        raise ModelError("No row of the data holds a decision with a weight above 0. Add some.")

    width = len(mdp.action_labels)
    pair = _search(mdp.state_codes() * width + mdp.action_code, state * width + action)
    if (wrong := kept & ((state < 0) | (action < 0) | (pair < 0))).any():
        row = int(wrong.argmax())
        problem = _problem(mdp, int(state[row]), _cell(states, row), _cell(actions, row))
        raise ModelError(f"{cells.locate(row)}{_others(wrong)}: {problem}")
    clusters = np.unique(groups[kept], return_inverse=True)[1] if "cluster" in table else None
    return Decisions(pair[kept], weight[kept], clusters, int(incomplete.sum()))


def _others(rows: Array) -> str:
    count = int(rows.sum())
    return f" (the first of {count:,} such rows)" if count > 1 else ""


def _cell(columns: list[pl.Series], row: int) -> Any:
    return tuple(column[row] for column in columns) if len(columns) > 1 else columns[0][row]


def _problem(mdp: MDP, state: int, state_cell: Any, action_cell: Any) -> str:
    if state < 0:
        return f"{mdp.state_labels.describe_unknown(state_cell)} Correct the row, or add the state to the model."
    feasible = mdp.action_labels.listed(mdp.action_code[mdp.first_pair[state] : mdp.first_pair[state + 1]])
    allowed = f"where the model allows only {listing(feasible)}" if feasible else "which is terminal"
    return (
        f"the action {action_cell!r} is not feasible in state {mdp.state_labels[state]!r}, {allowed}. Correct the row "
        "or the model."
    )


def _weights(column: pl.Series, separator: str, locate: Callable[[int], str]) -> Floats:
    """NaN where one is missing."""
    if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
        texts = [None if _spelling(cell) in _GAPS else str(cell) for cell in column.to_list()]
        column = read_numbers({"weight": pl.Series(texts, dtype=pl.String)}, separator, locate, FIRST)["weight"]
    weights = column.cast(pl.Float64).to_numpy()
    if (bad := np.flatnonzero((weights < 0) | np.isinf(weights))).size:
        raise ModelError(f"{locate(int(bad[0]))}: the weight is {weights[bad[0]]}. Give a finite number from 0 up.")
    return weights


def _clusters(column: pl.Series) -> Ints:
    """Negative where one is missing."""
    cells, codes = _distinct(column)
    missing = np.array([_spelling(cell) in _GAPS for cell in cells])
    return np.where(missing[codes], _MISSING, codes)


def _distinct(column: pl.Series) -> tuple[list[Any], Ints]:
    """The different cells, and each row's position among them. The last of them is None."""
    gaps = column.is_null().to_numpy()
    codes = np.full(len(column), -1)
    if gaps.all():
        return [None], codes
    labels, (codes[~gaps],) = encode("cell", column.drop_nulls())
    return [*labels.array.tolist(), None], codes


def _positions(columns: list[pl.Series], labels: Labels, used: Ints) -> Ints:
    """Where the label of each row stands, or else whether it is unknown or missing. Only `used` labels are sought."""
    example = labels.take(used[:1])
    whole = all(column.dtype.is_signed_integer() and not column.has_nulls() for column in columns)
    if whole and example.dtype.kind in "iu" and example.size == len(columns):
        points = np.column_stack([column.to_numpy() for column in columns])
        return labels.positions(points if example.ndim == 2 else points[:, 0])

    parts = list(labels.columns(used).values()) if len(columns) > 1 else [labels.flat(used)]
    own, rows = np.zeros(len(used), np.int64), np.zeros(len(columns[0]), np.int64)
    missing = np.zeros(len(rows), bool)
    for column, part in zip(columns, parts, strict=True):
        levels, codes = Labels.encode(labels.kind, part)
        cells, cell_codes = _distinct(column)
        found = _matches(cells, levels.array.tolist())[cell_codes]
        missing |= found == _MISSING
        # Number the combinations of the fields so far, so that the keys stay small.
        keys, own = np.unique(own * len(levels) + codes, return_inverse=True)
        rows = np.where((rows < 0) | (found < 0), _UNKNOWN, _search(keys, rows * len(levels) + found))
    return np.where(missing, _MISSING, np.where(rows < 0, _UNKNOWN, used[_search(own, rows)]))


def _search(keys: Ints, sought: Ints) -> Ints:
    """The position of each among distinct keys."""
    order = np.argsort(keys, kind="stable")
    positions = order[keys[order].searchsorted(sought).clip(max=len(keys) - 1)]
    return np.where(keys[positions] == sought, positions, _UNKNOWN)


def _matches(cells: list[Any], levels: list[Any]) -> Ints:
    """For each cell, the level that it equals, or else the only one that it spells."""
    exact = {level: position for position, level in enumerate(levels)}
    spelt: dict[Any, int] = {}
    for position, spelling in enumerate(map(_spelling, levels)):
        spelt[spelling] = _UNKNOWN if spelling in spelt else position
    spelt = dict.fromkeys(_GAPS, _MISSING) | spelt
    return np.array([exact[cell] if cell in exact else spelt.get(_spelling(cell), _UNKNOWN) for cell in cells])


def _spelling(label: Any) -> Any:
    """What a label has in common with any cell that a file or a spreadsheet may have made of it."""
    text = unicodedata.normalize("NFC", "" if label is None else str(label)).strip().casefold()
    if isinstance(label, tuple) or text.startswith("("):
        return text.replace(" ", "")
    with contextlib.suppress(ValueError):
        return text if text in _GAPS else float({"true": "1", "false": "0"}.get(text, text))
    return text
