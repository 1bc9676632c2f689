"""A policy from a table, such as the one that `save` writes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from mdpkit.errors import ModelError
from mdpkit.io.tables.cells import as_typed, unpadded
from mdpkit.io.tables.formats import read_cells
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Ints
from mdpkit.tables.columns import Wanted, role_of


def read_policy(path: Path, mdp: MDP, sheet: str | None = None) -> dict[Any, dict[Any, float]]:
    """From the columns of the state, those of the action, and to randomise a probability with a row per action."""
    nothing = np.empty(0, np.int64)
    state, action = (list(labels.columns(nothing)) for labels in (mdp.state_labels, mdp.action_labels))
    wanted = {name.lower(): name for name in (*state, *action)}
    advice = f"Name the columns {', '.join(wanted.values())}."

    def role(name: object) -> str | None:
        known = role_of(name)
        return wanted.get(str(name).lower(), known if known in (*wanted, "probability") else None)

    def positions(names: Sequence[object], where: str) -> dict[str, int]:
        roles = [role(name) for name in names]
        if "probability" in wanted:
            raise ModelError(f"{where} cannot tell the field probability from a policy's. Use an .npz file.")
        if "time" in names and ("time" not in wanted or "time_" in names) and "value" in names:
            raise ModelError(f"{where} is that of a policy that changes with time. Save it as an .npz file.")
        for name in wanted.values():
            if roles.count(name) != 1:
                raise ModelError(f"{where} needs one column named {name}. {advice}")
        return {name: i for i, name in enumerate(roles) if name}

    read = read_cells(path, Wanted(role, positions, advice), sheet)
    cells, locate = read.columns, read.locate
    chances = cells["probability"].to_list() if "probability" in cells else [1.0] * len(cells[state[0]])
    policy: dict[Any, dict[Any, float]] = {}
    texts = {name: _text(cells[name], read.typed) for name in wanted.values()}
    states = _typed(texts, state, mdp.state_labels, np.arange(mdp.n_states), path, exact=read.typed)
    actions = _typed(texts, action, mdp.action_labels, np.unique(mdp.action_code), path, exact=read.typed)
    rows = zip(states, actions, chances, strict=True)
    for row, (here, chosen, chance) in enumerate(rows):
        try:
            if mdp.terminal[mdp.state_labels.position(here)]:
                continue
            mdp.action_labels.position(chosen)
        except ModelError as error:
            raise ModelError(f"{locate(row)}: {error}") from None
        earlier = policy.setdefault(here, {})
        if chance is None or chosen in earlier or (earlier and "probability" not in cells):
            raise ModelError(f"{locate(row)}: give state {here!r} one row, or a row and a probability for each action.")
        earlier[chosen] = chance
    return policy


def _text(column: pl.Series, typed: bool) -> list[str]:
    return ["" if cell is None else str(cell) for cell in (column if typed else unpadded(column)).to_list()]


def _typed(
    texts: dict[str, list[str]], names: list[str], labels: Labels, used: Ints, path: Path, *, exact: bool
) -> list[Any]:
    """The label that each row spells, found by spelling the model's own; or the text itself, if there is none."""
    rows = list(zip(*(texts[name] for name in names), strict=True))
    if labels.array.dtype.kind in "iu":
        return [tuple(map(as_typed, row)) if labels.array.ndim == 2 else as_typed(row[0]) for row in rows]
    parts = zip(*(column.tolist() for column in labels.columns(used).values()), strict=True)
    spelt: dict[tuple[str, ...], Any] = {}
    for label, own in zip(labels.listed(used), parts, strict=True):
        other = spelt.setdefault(tuple(_spelling(part, exact) for part in own), label)
        if other is not label:
            raise ModelError(f"{path} cannot tell {other!r} from {label!r}. Save the policy as an .npz file.")
    return [spelt.get(tuple(_spelling(text, exact) for text in row), row if len(row) > 1 else row[0]) for row in rows]


def _spelling(part: Any, exact: bool) -> str:
    """What is the same in a label and in any cell that it may have become."""
    text = "" if part is None else str(part)
    text = text if exact else re.sub(r"^'+(?=\s*[=+\-@])", "", text.strip()).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return repr(float(text)).removesuffix(".0") if re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?e[-+]?\d+)", text) else text
