"""`load` and `save`, which choose the format by the file's suffix."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mdpkit.io.cells import as_typed
from mdpkit.io.delimited import read_table, write_table
from mdpkit.model.errors import ModelError
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.table import tabulated
from mdpkit.model.terms import checked_discount

_READ = (".csv", ".tsv", ".txt")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def load(
    path: str | os.PathLike[str],
    *,
    discount: float | None = None,
    terminal: Any = None,
    start: Any = None,
    normalize: bool = False,
) -> MDP:
    """A model from a CSV file with a row per transition: state, action, next_state, probability, reward or cost."""
    path = Path(path)
    if path.suffix.lower() not in _READ:
        raise ModelError(f"{path}: cannot read this kind of file. Save the table as one of {', '.join(_READ)}.")
    if discount is None:
        raise ModelError(f"{path} holds no discount. Give one with discount=, such as 0.95.")
    checked_discount(discount)
    table = read_table(path)
    terminal, start = (_as_in_file(states, table.states) for states in (terminal, start))
    return tabulated(table, discount=discount, terminal=terminal, start=start, normalize=normalize)


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write a result's `to_frame()` as CSV or TSV. A file is replaced whole or not at all."""
    if not (hasattr(obj, "to_frame") and type(obj).__module__.startswith("mdpkit.")):
        raise TypeError(f"save takes a result, such as that of solve or simulate, not a {type(obj).__name__}.")
    check_destination(path := Path(path))
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        write_table(obj.to_frame(), draft, _SEPARATORS[path.suffix.lower()])
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_destination(path: Path) -> None:
    """Refuse a path that `save` could not write, so that no long solve is wasted on it."""
    if path.suffix.lower() not in _SEPARATORS:
        raise ModelError(f"{path}: cannot write this kind of file. Use one of {', '.join(_SEPARATORS)}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ModelError(f"{path}: cannot write there. Name a file in a folder that exists and is writable.")


def _as_in_file(states: Any, labels: Labels) -> Any:
    """States named by their text, such as "7", as the labels that the same text became in the file."""
    if isinstance(states, Mapping):
        return {_as_in_file(state, labels): value for state, value in states.items()}
    if isinstance(states, list):
        return [_as_in_file(state, labels) for state in states]
    return as_typed(states) if isinstance(states, str) and states not in labels else states
