"""`check`, which lists all of a model's problems at once."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.io.checking.report import Findings, Report
from mdpkit.io.checking.search import search
from mdpkit.io.loading import applicable, load, table_in
from mdpkit.io.tables.cells import as_in_file
from mdpkit.io.tables.formats import TABLES
from mdpkit.model.assemble import audit
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import checked_discount, start_distribution, terminal_states
from mdpkit.native.archive import Archive
from mdpkit.tables.table import Table, drafted, table_of

_ANY_DISCOUNT = 0.5  # for a reader that needs one: nothing in the report depends on it


def check(
    source: Any,
    *,
    discount: float | None = None,
    terminal: Any = None,
    start: Any = None,
    normalize: bool = False,
    **options: Any,
) -> Report:
    """All the problems of a file, a data frame, an `MDP` or a `Model`, with notes on it and its size.

    Takes the options of `load`, but needs no discount. A bad model raises nothing: see the report's `ok`.
    """
    for name in options.keys() - load.__kwdefaults__.keys():  # type: ignore[union-attr]
        raise TypeError(f"check takes the options of load, which has no {name}=.")
    terms: dict[str, Any] = {"discount": discount, "terminal": terminal, "start": start, "normalize": normalize}
    found, path = Findings(), Path(source) if isinstance(source, str | os.PathLike) else None
    with _noting(found, "unreadable input"):
        if isinstance(source, Model):
            applicable(options, "A Model is not a file")
            search(source.replace(**{k: v for k, v in terms.items() if v is not None and v is not False}), found)
        elif isinstance(source, MDP):
            _describe(source.replace(**applicable(terms | options, "The model is built", "discount", "start")), found)
        elif path is None:
            _check_table(
                table_of(source, **applicable(options, "A frame is not a file", "columns"), faults=found),
                found,
                **terms,
            )
        elif path.suffix.lower() in TABLES:
            table = table_in(path, options, found)
            terms |= {name: as_in_file(terms[name], table.states) for name in ("terminal", "start")}
            _check_table(table, found, **terms)
        else:
            _describe(_loaded(path, terms | options), found)
    return found.report()


@contextlib.contextmanager
def _noting(found: Findings, kind: str) -> Iterator[None]:
    """For a problem that ends a whole step."""
    try:
        yield
    except ModelError as error:
        found.add_one(kind, str(error))


def _check_table(table: Table, found: Findings, discount: Any, terminal: Any, start: Any, normalize: bool) -> None:
    checked, ends, weights = None, np.empty(0, np.int64), None
    with _noting(found, "bad options"):
        checked = None if discount is None else checked_discount(discount, undiscounted=True)
    with _noting(found, "bad options"):
        ends = terminal_states(terminal, table.states)[0]
    with _noting(found, "bad options"):
        weights = start_distribution(start, table.states, normalize)
    draft = drafted(table, checked, ends, found)
    kept = audit(draft, ends, normalize, found)
    if table.extras:
        found.note(f"These columns are not read: {', '.join(map(repr, table.extras))}.")
    found.describe(table.states, draft.state[kept], draft.rows.take(kept), weights)


def _loaded(path: Path, options: dict[str, Any]) -> MDP:
    if path.suffix.lower() == ".npz":
        with Archive(path) as archive:
            if archive.kind not in (None, "model"):
                raise ModelError(f"{path} holds a result, not a model. Check the model that it came from.")
    if options["discount"] is None:
        options["discount"] = _ANY_DISCOUNT
    mdp: MDP = load(path, **options)
    return mdp


def _describe(mdp: MDP, found: Findings) -> None:
    found.describe(mdp.state_labels, mdp.state_codes(), mdp.rows, mdp.start)
