"""The files that a command writes."""

import contextlib
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import mdpkit as mk
from mdpkit.cli import report, sources
from mdpkit.cli.launch import world
from mdpkit.cli.options import Explain, Export, Output, Picture, Source
from mdpkit.io.saving import check_destination
from mdpkit.io.tables.writers import check_sheet_rows
from mdpkit.model.arguments import check_count
from mdpkit.model.display import printable
from mdpkit.runtime.team import Team, team_of


@contextlib.contextmanager
def on_ranks() -> Iterator[Team]:
    """For the work that ranks share. Only the first goes on after it, so that output is written once."""
    with team_of(world()) as team:
        team.gathers_to_all = False
        yield team
    if team.rank > 0:
        raise typer.Exit


def prepare(source: Source, out: Path | None, picture: Picture, *inputs: str, table_only: bool = False) -> None:
    """Refuse now what would fail after the work is done."""
    report.announce_compiling()
    if out:
        check_destination(out, table_only=table_only)
        for file in map(sources.file_of, (source.name, source.rewards or "", source.costs or "", *inputs)):
            if out.exists() and file.exists() and out.samefile(file):
                raise ValueError(f"Writing {out} would overwrite the input, {file}. Name another file.")
    if picture.plot:
        from mdpkit.plots import figure

        figure.check_destination(picture.plot)
        sources.settings_of(picture.at, "--plot-at")
    elif picture != Picture():
        raise ValueError("The --plot-... options need --plot FILE. Give it, or leave them out.")


def check_export(export: Export, out: Path | None) -> None:
    if export != Export() and not out:
        raise ValueError("--visited and --pivot shape what --out FILE writes. Give it, or leave them out.")
    if export.pivot and out and out.suffix.lower() != ".xlsx":
        raise ValueError("--pivot is for a workbook. Give --out an .xlsx file.")
    if export.visited:
        check_table(out)


def check_explain(explain: Explain, model: Any = None) -> None:
    from mdpkit.explaining.explain import NO_LISTS

    check_count("max_rules", explain.max_rules)
    if explain.max_rules and not explain.explain:
        raise ValueError("--max-rules applies to --explain. Give it, or leave it out.")
    if explain.explain and isinstance(model, list):
        raise ValueError(NO_LISTS)


def check_table(out: Path | None) -> None:
    if out:
        check_destination(out, table_only=True)


def check_size(model: Any, out: Path | None) -> None:
    """Of a table with a row per state, where the states are known before the solve."""
    if out and out.suffix.lower() == ".xlsx":
        check_sheet_rows(sum(map(_known_states, model if isinstance(model, list) else [model])))


def _known_states(model: Any) -> int:
    return int((0 if model.grid is None else model.grid_size()) if isinstance(model, mk.Model) else model.n_states)


@contextlib.contextmanager
def rescuing(output: Output, team: Team) -> Iterator[list[Any]]:
    """If the work within fails or is stopped, save the result that was put in the list, or that the error holds."""
    finished: list[Any] = []
    try:
        yield finished
    except BaseException as error:
        result = finished[0] if finished else getattr(error, "solution", None)
        if result is not None and output.out and team.rank == 0:
            try:
                mk.save(result, output.out)
            except (OSError, ValueError) as failure:
                raise OSError(f"{error} {failure} {_kept_elsewhere(result, output)}") from None
            print(f"Wrote what was found so far to {output.out}", file=sys.stderr)
        raise


@contextlib.contextmanager
def delivering(
    result: Any, output: Output, picture: Picture, export: Export | None = None, model: Any = None
) -> Iterator[None]:
    """Around the report: the result is saved first and drawn last, so that a failure of one step loses no other."""
    try:
        if output.out:
            export = export or Export()
            own = model if isinstance(model, list) else None  # a result for one model holds it
            pivot = [name.strip() for name in export.pivot.split(",")] if export.pivot else None
            mk.save(mk.visits(result, own) if export.visited else result, output.out, pivot=pivot)
    except (OSError, ValueError) as error:
        yield
        raise OSError(f"{error} {_kept_elsewhere(result, output)}") from None
    except BaseException:
        yield
        raise
    yield
    if picture.plot:
        at = dict(text.split("=", 1) for text in picture.at) if picture.at else None
        mk.plot(result, picture.plot, kind=picture.kind, x=picture.x, y=picture.y, by=picture.by, at=at)
    written = [str(path) for path in (output.out, picture.plot) if path]
    if written and not output.as_json:
        print(f"\nWrote {' and '.join(written)}")


def _kept_elsewhere(result: Any, output: Output) -> str:
    """Keep a result that --out could not, in the temporary folder or else on the screen; and say where it is."""
    suffix = ".npz" if output.out and output.out.suffix.lower() == ".npz" else ".csv"
    with contextlib.suppress(OSError, ValueError):
        spare = Path(tempfile.mkdtemp(prefix="mdpkit-"), f"result{suffix}")
        mk.save(result, spare)
        return f"The result is kept in {spare}."
    if not output.as_json:
        frame = result.to_frame() if hasattr(result, "to_frame") else result
        print()
        for row in itertools.chain([frame.columns], frame.iter_rows()):
            print(" | ".join("" if cell is None else printable(cell) for cell in row))
    return "The result is printed instead."
