"""`load`, which chooses the format by the file's suffix."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.errors import ModelError
from mdpkit.io import native
from mdpkit.io.tables.cells import as_in_file
from mdpkit.io.tables.formats import TABLES
from mdpkit.io.tables.mdpsolver import read_pair
from mdpkit.io.tables.transitions import read_table
from mdpkit.model.faults import FIRST, Faults
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import checked_discount
from mdpkit.native.archive import Archive
from mdpkit.native.parts import part_in
from mdpkit.runtime.team import team_of
from mdpkit.tables.table import Table, tabulated

_STORM = (".prism", ".pm", ".nm", ".jani", ".drn", ".umb", ".tra")


def load(
    path: str | os.PathLike[str],
    *,
    discount: float | None = None,
    terminal: Any = None,
    start: Any = None,
    normalize: bool = False,
    columns: Mapping[str, Any] | None = None,
    sheet: str | None = None,
    rewards: str | os.PathLike[str] | None = None,
    costs: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    constants: Any = None,
    comm: Any = None,
) -> Any:
    """A model from a file, or a result that `save` wrote to an .npz file. The suffix tells the format.

    A table (CSV, TSV, Excel, OpenDocument, Parquet or Arrow) has a row per transition: state, action, next_state,
    probability, and reward or cost. `columns` gives other names for these, as {role: name}, and `sheet` picks a
    workbook's sheet. With `rewards` or `costs`, the payoffs come by pair from that second file, as MDPSolver has them.

    Plain arrays in an .npz file take `columns` and `layout`. A model for Storm takes `constants`, and the name of its
    reward structure or file in `rewards` or `costs`.

    With an mpi4py communicator as `comm`, each rank reads only its share of a model that `save` wrote, for `solve`.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    terms: dict[str, Any] = {"discount": discount, "terminal": terminal, "start": start, "normalize": normalize}
    options: dict[str, Any] = {"columns": columns, "sheet": sheet, "rewards": rewards, "costs": costs}
    options |= {"layout": layout, "constants": constants}
    if suffix == ".npz":
        with team_of(comm) as team, Archive(path) as archive:
            if archive.kind is None:
                from mdpkit.io.arrays import read_arrays

                return read_arrays(archive, **terms, **applicable(options, f"{path} holds arrays", "columns", "layout"))
            applicable(options | {"normalize": normalize}, f"{path} was saved by mdpkit")
            shared = team.size > 1 and archive.kind == "model"
            return _changed(part_in(archive, team) if shared else native.read(archive), path, discount, terminal, start)
    if suffix in _STORM:
        options = applicable(options, f"{path} is a model for Storm", "rewards", "costs", "constants")
        options = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in options.items()}
        from mdpkit.io.storm import read_storm

        return read_storm(path, **terms, **options)
    if suffix not in TABLES:
        raise ModelError(
            f"{path}: cannot read this kind of file. Save a table as one of {', '.join(TABLES)}; "
            f"other models as one of .npz, {', '.join(_STORM)}."
        )
    if discount is None:
        raise ModelError(f"{path} holds no discount. Give one with discount=, such as 0.95.")
    checked_discount(discount, undiscounted=True)
    table = table_in(path, options, FIRST)
    terminal, start = (as_in_file(states, table.states) for states in (terminal, start))
    return tabulated(table, discount=discount, terminal=terminal, start=start, normalize=normalize)


def table_in(path: Path, options: Mapping[str, Any], faults: Faults) -> Table:
    given = applicable(options, f"{path} is a table", "columns", "sheet", "rewards", "costs")
    rewards, costs = given.pop("rewards"), given.pop("costs")
    if rewards is None and costs is None:
        return read_table(path, **given, faults=faults)
    return read_pair(path, rewards, costs, **given, faults=faults)


def applicable(options: Mapping[str, Any], reason: str, *names: str) -> dict[str, Any]:
    """The options with these names. Any other that is given is refused."""
    for name, value in options.items():
        if name not in names and _is_given(value):
            raise ModelError(f"{reason}, so {name}= does not apply. Leave it out.")
    return {name: options.get(name) for name in names}


def _changed(saved: Any, path: Path, discount: float | None, terminal: Any, start: Any) -> Any:
    """What mdpkit saved, with the settings that can still be changed."""
    if not isinstance(saved, MDP | Part):
        if discount is not None or start is not None or _is_given(terminal):
            raise ModelError(f"{path} holds a result, not a model. Leave out discount=, terminal= and start=.")
        return saved
    if _is_given(terminal):
        raise ModelError(f"{path} has its own terminal states. Leave out terminal=.")
    return saved.replace(discount=discount, start=as_in_file(start, saved.state_labels))


def _is_given(option: Any) -> bool:
    return not (option is None or option is False or (isinstance(option, Mapping) and not option))
