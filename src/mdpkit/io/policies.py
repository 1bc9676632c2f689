"""A policy from a table, such as the one that `save` writes."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from mdpkit.io.cells import as_typed, read_numbers, unpadded
from mdpkit.io.delimited import read_columns
from mdpkit.model.columns import role_of
from mdpkit.model.errors import ModelError
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP


def read_policy(path: Path, mdp: MDP) -> dict[Any, dict[Any, float]]:
    """From the columns of the state, those of the action, and to randomise a probability with a row per action."""
    nothing = np.empty(0, np.int64)
    state, action = (list(labels.columns(nothing)) for labels in (mdp.state_labels, mdp.action_labels))
    wanted = {name.lower(): name for name in (*state, *action)}

    def role(name: object) -> str | None:
        known = role_of(name)
        return wanted.get(str(name).lower(), known if known in (*wanted, "probability") else None)

    def positions(names: list[str], where: str) -> dict[str, int]:
        roles = [role(name) for name in names]
        for name in (name for name in wanted.values() if roles.count(name) != 1):
            raise ModelError(f"{where} needs one column named {name}. Name the columns {', '.join(wanted.values())}.")
        return {name: i for i, name in enumerate(roles) if name}

    cells, separator, locate = read_columns(path, role, positions, ", ".join(wanted.values()))
    chances = [1.0] * len(cells[state[0]])
    if "probability" in cells:
        chances = read_numbers({"probability": cells["probability"]}, separator, locate)["probability"].to_list()
    policy: dict[Any, dict[Any, float]] = {}
    rows = zip(_typed(cells, state, mdp.state_labels), _typed(cells, action, mdp.action_labels), chances, strict=True)
    for row, (here, chosen, chance) in enumerate(rows):
        try:
            if mdp.terminal[mdp.state_labels.position(here)]:
                continue
            mdp.action_labels.position(chosen)
        except ModelError as error:
            raise ModelError(f"{locate(row)}: {error}") from None
        if chance is None or chosen in policy.setdefault(here, {}) or (policy[here] and "probability" not in cells):
            raise ModelError(f"{locate(row)}: give state {here!r} one row, or a row and a probability for each action.")
        policy[here][chosen] = chance
    return policy


def _typed(cells: dict[str, pl.Series], names: list[str], labels: Labels) -> list[Any]:
    rows = list(zip(*(unpadded(cells[name]).fill_null("").to_list() for name in names), strict=True))
    if len(labels) and isinstance(labels[0], tuple) and names != [labels.kind]:
        return [tuple(map(as_typed, row)) for row in rows]
    if labels.array.dtype.kind in "iu":
        return [as_typed(text) for (text,) in rows]
    written = {str(label): label for label in labels.listed(np.arange(len(labels)))}
    return [written.get(text, written.get(text.removeprefix("'"), text)) for (text,) in rows]
