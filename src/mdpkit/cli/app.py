"""The commands. Heavy modules are imported inside them, so that --help is instant."""

import atexit
import functools
import gc
import io
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

import mdpkit as mk
from mdpkit.cli import estimating, sweeping
from mdpkit.cli.launch import launched
from mdpkit.cli.options import (
    Aim,
    Explain,
    Export,
    Hints,
    Json,
    Output,
    Picture,
    Policy,
    Program,
    Runs,
    Search,
    Seed,
    Source,
    Threads,
    with_groups,
)
from mdpkit.errors import with_arguments_spelt

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

_INTERRUPTED = 130  # the shells' status for Ctrl-C
_OBJECTS_PER_COLLECTION = 200_000  # for speed: collecting among the imports' objects takes a fifth of a small run


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Under an MPI launcher, only the first rank runs a command that cannot use the others."""
    idle = launched()[1] > 0 and function.__name__ not in ("solve", "simulate", "approximate")
    return app.command()(with_groups(functools.wraps(function)(lambda **_: None) if idle else function))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mdpkit {mk.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Solve Markov decision processes, with proven bounds on the error."""


@command
def solve(
    source: Source,
    aim: Aim,
    output: Output,
    export: Export,
    picture: Picture,
    explain: Explain,
    method: Annotated[str, Option(help="auto, value, policy, modified, enhanced, async or lp.")] = "auto",
    tol: Annotated[float | None, Option(help="The largest error allowed in any value. [default: 1e-6]")] = None,
    max_iter: Annotated[int | None, Option(help="Stop after this many iterations.")] = None,
    time_limit: Annotated[float | None, Option(help="Stop after this many seconds.")] = None,
    checkpoint: Annotated[Path | None, Option(metavar="FILE.npz", help="Resume from it, and keep it fresh.")] = None,
    max_states: Annotated[int | None, Option(help="The most states to search for. [default: 10 million]")] = None,
    temperature: Annotated[float | None, Option(help="Logit choice, with shocks of this scale.")] = None,
    device: Annotated[str, Option(help="cpu, cuda, or auto for a GPU where it should be quicker.")] = "cpu",
    threads: Threads = None,
) -> None:
    """Find the best policy and its value."""
    from mdpkit.cli import outputs, report, sources

    with outputs.on_ranks() as team:
        team.once(lambda: outputs.prepare(source, output.out, picture))
        model = sources.solvable_from(source, aim, team)
        outputs.check_export(export, output.out)
        outputs.check_explain(explain, model)
        outputs.check_size(model, None if export.visited else output.out)
        settings: dict[str, Any] = {"tol": tol, "max_iter": max_iter, "time_limit": time_limit, "threads": threads}
        settings |= {"checkpoint": checkpoint, "max_states": max_states, "progress": sys.stderr.isatty(), **vars(aim)}
        settings |= {"device": device}
        began = time.perf_counter()
        try:
            solution = mk.solve(model, method, comm=team, temperature=temperature, **settings)
            status = 0
        except mk.Interrupted as interruption:
            solution, status = cast("mk.Solution", interruption.solution), _INTERRUPTED
            _complain("Warning", "Stopped by Ctrl-C. This is the best answer so far, and its bounds hold.")
    seconds = time.perf_counter() - began
    with outputs.delivering(solution, output, picture, export, model):
        report.values(solution, seconds, source.name, output, explain)
    raise typer.Exit(status)


@command
def evaluate(
    source: Source,
    policy: Policy,
    aim: Aim,
    output: Output,
    export: Export,
    picture: Picture,
    explain: Explain,
    threads: Threads = None,
) -> None:
    """Compute a policy's exact value."""
    from mdpkit.cli import outputs, report, sources

    outputs.prepare(source, output.out, picture, policy)
    model = sources.model_from(source, aim, by_time=True)
    outputs.check_export(export, output.out)
    outputs.check_explain(explain, model)
    acting = sources.policy_from(policy, model, aim)
    began = time.perf_counter()
    result = mk.evaluate(model, acting, threads=threads, **vars(aim))
    seconds = time.perf_counter() - began
    with outputs.delivering(result, output, picture, export, model):
        report.values(result, seconds, source.name, output, explain)


@command
def sweep(
    source: Source,
    over: sweeping.Over,
    aim: Aim,
    output: Output,
    picture: Picture,
    tol: Annotated[float | None, Option(help="As for solve.")] = None,
    threads: Threads = None,
) -> None:
    """Solve for each value of one or two settings, and show where the policy changes."""
    sweeping.run(source, over, aim, output, picture, tol, threads)


@command
def simulate(
    source: Source,
    aim: Aim,
    runs: Runs,
    output: Output,
    picture: Picture,
    policy: Policy = "optimal",
    duration: Annotated[float | None, Option(help="In place of --steps, for rates or durations.")] = None,
    seed: Seed = None,
    threads: Threads = None,
) -> None:
    """Run a policy many times, and estimate its value. --out writes every step."""
    from mdpkit.cli import outputs, report, sources

    with outputs.on_ranks() as team:
        team.once(lambda: outputs.prepare(source, output.out, picture, policy, table_only=True))
        model = team.together(lambda: sources.model_from(source, aim, by_time=True))
        acting = team.together(lambda: sources.policy_from(policy, model, aim))
        settings: dict[str, Any] = {"comm": team, "duration": duration, **vars(runs), **vars(aim)}
        traced = bool(output.out or picture.y) or picture.kind == "paths"
        result = mk.simulate(model, acting, seed=seed, trajectories=traced, threads=threads, **settings)
    with outputs.delivering(result, output, picture):
        report.simulation(result, model, source.name, output)


@command
def approximate(
    source: Source,
    search: Search,
    hints: Hints,
    output: Output,
    picture: Picture,
    explain: Explain,
    program: Program,
    runs: Runs,
    seed: Seed = None,
    threads: Threads = None,
) -> None:
    """Find a good policy for a model too large to solve. With --features, fit those by the approximate LP."""
    from mdpkit.cli import approximating

    if program.features:
        approximating.refuse_given(explain, "does not apply to --features. Leave them out, or use mk.explain")
        approximating.refuse_given(hints, "does not apply to --features. Use --add-features in its place")
        stopped = approximating.fit(source, search, program, runs, output, picture, seed, threads)
    else:
        for group in (program, runs):
            approximating.refuse_given(group, "applies to --features. Give them, or leave it out")
        stopped = approximating.search(source, search, hints, output, picture, explain, seed, threads)
    raise typer.Exit(_INTERRUPTED if stopped else 0)


@command
def learn(
    source: Source,
    output: Output,
    picture: Picture,
    method: Annotated[str, Option(help="enhanced or watkins.")] = "enhanced",
    steps: Annotated[int | None, Option(help="Samples. [default: by the model's size and discount]")] = None,
    features: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="As for approximate; or auto, or table.")
    ] = None,
    behaviour: Annotated[float | None, Option(help="The share of random actions while sampling.")] = None,
    fit: Annotated[str, Option(help="With features: least-squares or td.")] = "least-squares",
    exploration: Annotated[float | None, Option(help="The share of random actions in the rule.")] = None,
    seed: Seed = None,
) -> None:
    """Learn a policy from samples of a model, an environment or a log."""
    from mdpkit.cli import outputs, report, sources

    outputs.prepare(source, output.out, picture, *(features or []))
    if fit != "least-squares" and not features:
        raise ValueError("--fit applies to --features. Give them, or leave it out.")
    origin = sources.samples_from(source)
    options: dict[str, Any] = {"fit": fit, "exploration": exploration, "discount": source.discount}
    named = features in (["auto"], ["table"])
    options |= {"features": features and (features[0] if named else sources.features_from(features))}
    options |= {"behaviour": behaviour, "start": sources.log_start(origin, source)}
    result = mk.learn(origin, method, steps, seed, terminal=sources.log_terminals(origin, source), **options)
    with outputs.delivering(result, output, picture):
        report.learning(result, source.name, output)


@command
def estimate(
    source: Source,
    data: estimating.Data,
    settings: estimating.Settings,
    output: Output,
    picture: Picture,
    threads: Threads = None,
) -> None:
    """Estimate the parameters of a model's payoffs from observed decisions."""
    estimating.run(source, data, settings, output, picture, threads)


@command
def check(source: Source, as_json: Json = False) -> None:
    """List all of a model's problems, its unreachable states and its size."""
    from mdpkit.cli import report, sources

    report.announce_compiling()
    found = sources.checked(source)
    if as_json:
        report.print_json(found.to_dict())
    else:
        print(_as_options(found))
    raise typer.Exit(0 if found.ok else 1)


@command
def convert(source: Source, out: Annotated[Path, Argument(help="Its suffix tells the format.")]) -> None:
    """Write a model, or a saved result, in another format."""
    from mdpkit.cli import outputs, report, sources

    outputs.prepare(source, out, Picture())
    found = sources.convertible_from(source, whole=out.suffix.lower() == ".npz")
    mk.save(found, out)
    report.conversion(found, out)


@command
def gallery() -> None:
    """List the worked models, with their settings."""
    from mdpkit.cli import report

    report.gallery()


def _as_options(message: object) -> str:
    """A message of the library's, with each argument that it names spelt as the option that gives it."""
    commands = typer.main.get_group(app).commands.values()
    options = {own.name: own.opts[0] for command in commands for own in command.params if own.opts[0].startswith("--")}
    return with_arguments_spelt(str(message), {**options, "constants": "--set"})


def _complain(kind: str, message: object) -> None:
    if launched()[1] == 0:
        print(f"{kind}: {_as_options(message)}", file=sys.stderr)


def main() -> None:
    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        _complain("Warning", message)

    warnings.showwarning = show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a label that the stream's encoding lacks
    if launched()[1] > 0:
        sys.stdout = io.StringIO()  # help and the version, too, are printed once
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    try:
        app(prog_name="mdpkit")
    except (mk.DeviceError, ValueError, OSError, MemoryError) as error:
        _complain("Error", error)
        sys.exit(int(launched()[1] == 0))  # a launcher may kill all ranks when one fails, before the first has spoken
