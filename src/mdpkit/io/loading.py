"""`load`, which chooses the format by the file's suffix."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.errors import ModelError
from mdpkit.io import arrays, native
from mdpkit.io.tables.cells import as_in_file
from mdpkit.io.tables.formats import TABLES
from mdpkit.io.tables.mdpsolver import read_pair
from mdpkit.io.tables.transitions import is_timed, read_table
from mdpkit.model.arrays import Layout
from mdpkit.model.faults import FIRST, Faults
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Start, Terminal, checked_discount
from mdpkit.native.archive import Archive
from mdpkit.native.parts import part_in
from mdpkit.runtime.team import Team, team_of
from mdpkit.tables.forks import fork_safe
from mdpkit.tables.table import Table, tabulated

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

_STORM = (".prism", ".pm", ".nm", ".jani", ".drn", ".umb", ".tra")


def load(
    path: str | os.PathLike[str],
    *,
    discount: float | None = None,
    interest: float | None = None,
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
    comm: "Comm | Team | None" = None,
) -> Any:
    """A checked model from a file, or a result that `save` wrote to an .npz file. The suffix tells the format.

    A file that is not valid, or an option that does not apply to it, raises a `ModelError` that names the place.
    No file can run code.

    Args:
        path: A table (CSV, TSV, Excel, OpenDocument, Parquet or Arrow) with the columns state, action, next_state,
            probability, and reward or cost; arrays (.npz, .npy or .mat); a model for Storm; or what `save` wrote.
        discount: From 0 to 1. It is required unless the file holds one, or a model in continuous time.
        interest: For a table with a rate or a duration column, as for `from_table`.
        terminal: The states where the process ends: one, several, a mask, or {state: worth}.
        start: Where the process starts: a state, {state: probability}, or a probability for each state.
        normalize: Whether to rescale each pair's probabilities so that they sum to 1.
        columns: Other names for a table's columns or for the arrays' keys, as {role: name}.
        sheet: The sheet of a workbook, if more than one holds a table.
        rewards: A second file with the payoffs to maximise, by pair or by state; or Storm's name for them.
        costs: The same, to minimise.
        layout: The order of the axes in an array of transitions, where its shape cannot tell: see `from_arrays`.
        constants: Values for the constants that a PRISM or JANI model leaves open.
        property: For a model for Storm, a question such as 'Pmax=? [F "goal"]', or the name of one in a JANI file.
            It stands for the discount, the payoffs and the terminal states, and `solve` of the model answers it.
        comm: An mpi4py communicator. Each rank then reads only its share of a model that `save` wrote, for `solve`.

    Example:
        >>> mk.load("examples/machine.csv", discount=0.95).states.tolist()
        ['New', 'Worn', 'Failing', 'Broken']
    """
    path = Path(path)
    suffix = path.suffix.lower()
    terms: dict[str, Any] = {"discount": discount, "terminal": terminal, "start": start, "normalize": normalize}
    options: dict[str, Any] = {"columns": columns, "sheet": sheet, "rewards": rewards, "costs": costs}
    options |= {"layout": layout, "constants": constants, "property": property, "interest": interest}
    holds_arrays = f"{path} holds arrays"
    if property is not None and suffix not in _STORM:
        raise ModelError(f"{path} is not a model for Storm, so property= does not apply. Leave it out.")
    if is_table(path):
        return _load_table(path, options, **terms)
    if suffix == ".npy":
        return arrays.read_npy(path, **applicable(options, holds_arrays, "rewards", "costs", "layout"), **terms)
    if suffix == ".mat":
        return arrays.read_mat(path, **applicable(options, holds_arrays, "columns", "layout"), **terms)
    if suffix == ".npz":
        with team_of(comm) as team, Archive(path) as archive:
            if archive.kind is None:
                return arrays.read_npz(archive, **applicable(options, holds_arrays, "columns", "layout"), **terms)
            has_clock = archive.kind == "model" and "clock" in archive
            allowed = ["interest"] if has_clock else []
            applicable(options | {"normalize": normalize}, f"{path} was saved by mdpkit", *allowed)
            shared = team.size > 1 and archive.kind == "model" and not has_clock
            saved: Any = part_in(archive, team) if shared else native.read(archive)
            saved = saved.replace(interest=interest) if has_clock else saved
            return _changed(saved, path, discount, terminal, start)
    if suffix in _STORM:
        return _load_storm(path, options, terms)
    raise ModelError(
        f"{path}: cannot read this kind of file. Save a table as one of {', '.join(TABLES)}; "
        f"other models as one of .npz, .mat, {', '.join(_STORM)}."
    )


def _load_storm(path: Path, options: Mapping[str, Any], terms: dict[str, Any]) -> MDP:
    from mdpkit.io.storm.reading import read_property, read_storm

    given = applicable(options, f"{path} is a model for Storm", "rewards", "costs", "constants", "property")
    if (asked := given.pop("property")) is None:
        given = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in given.items()}
        return read_storm(path, **terms, **given)
    if not isinstance(asked, str):
        raise ModelError(f"""property= must be text, such as 'Pmax=? [F "goal"]'; got {asked!r}.""")
    given |= terms | {"discount": None if terms["discount"] == 1 else terms["discount"]}
    reason = "The property says what pays and where the process ends"
    return read_property(path, asked, **applicable(given, reason, "constants", "start", "normalize"))


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES and not arrays.has_three_axes(path)


@fork_safe
def _load_table(
    path: Path, options: Mapping[str, Any], *, discount: float | None, terminal: Any, start: Any, normalize: bool
) -> MDP:
    if discount is not None:
        checked_discount(discount, undiscounted=True)
    elif options["interest"] is None and not is_timed(path, options["columns"], options["sheet"]):
        raise ModelError(f"{path} holds no discount. Give one with discount=, such as 0.95.")
    table = table_in(path, {**options, "interest": None}, FIRST)
    terminal, start = as_in_file(terminal, table.states), as_in_file(start, table.states)
    terms = {"terminal": terminal, "start": start, "interest": options["interest"]}
    return tabulated(table, discount=discount, normalize=normalize, **terms)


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
