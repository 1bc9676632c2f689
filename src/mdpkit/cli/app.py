"""The commands. Heavy modules are imported inside them, so that --help is instant."""

import re
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import mdpkit as mk

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mdpkit {mk.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Solve Markov decision processes, with proven bounds on the error."""


@app.command()
def solve(
    file: Annotated[Path, typer.Argument(help="A CSV file: state, action, next_state, probability, reward or cost.")],
    discount: Annotated[float | None, typer.Option(help="From 0 up to but not including 1.")] = None,
    terminal: Annotated[
        list[str] | None, typer.Option(metavar="STATE[=VALUE]", help="A state where the process ends. Repeatable.")
    ] = None,
    start: Annotated[str | None, typer.Option(metavar="STATE", help="Report the value from this state.")] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Rescale probabilities to sum to 1.")] = False,
    method: Annotated[str, typer.Option(help="auto, value, policy or modified.")] = "auto",
    tol: Annotated[float | None, typer.Option(help="The largest error allowed in any value. [default: 1e-6]")] = None,
    max_iter: Annotated[int | None, typer.Option(help="Stop after this many iterations.")] = None,
    time_limit: Annotated[float | None, typer.Option(help="Stop after this many seconds.")] = None,
    threads: Annotated[int | None, typer.Option(help="[default: all cores]")] = None,
    out: Annotated[Path | None, typer.Option(help="Write state, action, value, lower, upper to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
) -> None:
    """Find the best policy and its value."""
    from mdpkit.cli import report
    from mdpkit.io.files import check_destination

    report.announce_compiling()
    if out:
        check_destination(out)
        if out.exists() and file.exists() and out.samefile(file):
            raise ValueError(f"--out would overwrite the model, {file}. Name another file.")
    ends = dict(map(_terminal, terminal or []))
    mdp = mk.load(file, discount=discount, terminal=ends, start=start, normalize=normalize)
    began = time.perf_counter()
    solution = mk.solve(mdp, method, tol, max_iter=max_iter, time_limit=time_limit, threads=threads)
    seconds = time.perf_counter() - began
    if out:
        mk.save(solution, out)
    if as_json:
        report.print_json(solution, seconds)
    else:
        report.print_summary(solution, seconds, file, out)


def _terminal(text: str) -> tuple[str, float]:
    state, equals, value = text.rpartition("=")
    try:
        return (state, float(value)) if equals else (text, 0.0)
    except ValueError:
        return text, 0.0


def _complain(kind: str, message: object) -> None:
    """Print a message of the library's, with its keyword arguments spelt as options."""
    text = re.sub(r"(?<= )(terminal|start|discount|normalize)=(True)?(?=[ .,]|$)", r"--\1", f" {message}")[1:]
    text = re.sub(
        r"(^|(?<=Stopped by ))(max_iter|time_limit|tol|threads)\b", lambda m: "--" + m[2].replace("_", "-"), text
    )
    print(f"{kind}: {text}", file=sys.stderr)


def main() -> None:
    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        _complain("Warning", message)

    warnings.showwarning = show_warning
    try:
        app(prog_name="mdpkit")
    except (ValueError, OSError, MemoryError) as error:
        _complain("Error", error)
        sys.exit(1)
