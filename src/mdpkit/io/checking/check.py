"""`check`, which lists all of a model's problems at once."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.io.checking.report import Findings, Report
from mdpkit.io.checking.search import search
from mdpkit.io.loading import applicable, is_table, load, table_in
from mdpkit.io.tables.cells import as_in_file
from mdpkit.model.arguments import is_list_of_models
from mdpkit.model.arrays import Layout
from mdpkit.model.assemble import audit
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Start, Terminal, checked_discount, start_distribution, terminal_states
from mdpkit.native.archive import Archive
from mdpkit.tables.forks import fork_safe
from mdpkit.tables.rates import in_steps
from mdpkit.tables.table import Frame, Table, drafted, table_of

_ANY_DISCOUNT = 0.5  # for a reader that needs one: nothing in the report depends on it


def check(
    source: str | os.PathLike[str] | Frame | MDP | Model,
    *,
    discount: float | None = None,
    terminal: Terminal | None = None,
    start: Start | None = None,
    normalize: bool = False,
    columns: Mapping[str, Any] | None = None,
    sheet: str | None = None,
    rewards: str | os.PathLike[str] | None = None,
    costs: str | os.PathLike[str] | None = None,
    layout: Layout | None = None,
    constants: Mapping[str, bool | float | str] | None = None,
    property: str | None = None,
) -> Report:
    """All of a model's problems at once, with notes on it and its size. A bad model raises nothing: see `ok`.

    Args:
        source: A file, a data frame, an `MDP` or a `Model`.
        discount: From 0 to 1. None is needed.
        terminal: The states where the process ends: one, several, a mask, or {state: worth}.
        start: Where the process starts: a state, {state: probability}, or a probability for each state.
        normalize: Whether to rescale each pair's probabilities so that they sum to 1.
        columns, sheet, rewards, costs, layout, constants, property: As for `load`.

    Example:
        >>> report = mk.check({"state": [0], "action": [0], "next_state": [0], "probability": [0.9], "reward": [1]})
        >>> report.ok, [problems.kind for problems in report.problems]
        (False, ['bad sums'])
    """
    options: dict[str, Any] = {"columns": columns, "sheet": sheet, "rewards": rewards, "costs": costs}
    options |= {"layout": layout, "constants": constants, "property": property}
    terms: dict[str, Any] = {"discount": discount, "terminal": terminal, "start": start, "normalize": normalize}
    found = Findings()
    with _noting(found, "unreadable input"):
        if is_list_of_models(source):
            raise ModelError("This is a list of models. Check the model of each time by itself.")
        if isinstance(source, Model):
            applicable(options, "A Model is not a file")
            given = {name: value for name, value in terms.items() if value is not None and value is not False}
            search(source.replace(**given), found)
        elif isinstance(source, MDP):
            _describe(source.replace(**applicable(terms | options, "The model is built", "discount", "start")), found)
        elif isinstance(source, str | os.PathLike) and not is_table(Path(source)):
            _describe(_loaded(Path(source), terms | options), found)
        else:
            return _table_report(source, terms, options)
    return found.report()


@fork_safe
def _table_report(source: Any, terms: dict[str, Any], options: dict[str, Any]) -> Report:
    """Of a table in a file or in a frame."""
    found = Findings()
    with _noting(found, "unreadable input"):
        if isinstance(source, str | os.PathLike):
            table = table_in(Path(source), options, found)
            terms = terms | {name: as_in_file(terms[name], table.states) for name in ("terminal", "start")}
        else:
            table = table_of(source, **applicable(options, "A frame is not a file", "columns"), faults=found)
        _check_table(table, found, **terms)
    return found.report()


@contextlib.contextmanager
def _noting(found: Findings, kind: str) -> Iterator[None]:
    """For a problem that ends a whole step."""
    try:
        yield
    except ModelError as error:
        found.add_one(kind, str(error))


def _check_table(table: Table, found: Findings, discount: Any, terminal: Any, start: Any, normalize: bool) -> None:
    checked = weights = None
    ends = np.empty(0, np.int64)
    with _noting(found, "bad options"):
        checked = None if discount is None else checked_discount(discount, undiscounted=True)
    with _noting(found, "bad options"):
        ends = terminal_states(terminal, table.states)[0]
    with _noting(found, "bad options"):
        weights = start_distribution(start, table.states, normalize)
    table = in_steps(table, checked, None, ends=len(ends) > 0, normalize=normalize, faults=found)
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
            if archive.kind == "model" and options["discount"] is None:
                options["discount"] = archive["discount"]
    if options["discount"] is None and options["property"] is None:
        options["discount"] = _ANY_DISCOUNT
    mdp: MDP = load(path, **options)
    return mdp


def _describe(mdp: MDP, found: Findings) -> None:
    found.describe(mdp.state_labels, mdp.state_codes(), mdp.rows, mdp.start)
