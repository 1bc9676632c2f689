"""Options that several commands share. A parameter whose type is one of these groups stands for all its fields."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_POLICIES = "A file as --out writes it, FILE.py:NAME, gallery:NAME, optimal or uniform."
_FEATURES = "polynomial:N, piecewise_linear:N, tiles:N, radial:N, gallery:NAME or FILE.py:NAME. Repeatable."

Policy = Annotated[str, Option(metavar="SOURCE", help=_POLICIES)]
Threads = Annotated[int | None, Option(help="[default: all cores]")]
Seed = Annotated[int | None, Option(help="[default: a new one, which is printed]")]
Json = Annotated[bool, Option("--json", help="Print the whole result as JSON.")]
Texts = list[str] | None


@dataclasses.dataclass
class Source:
    name: Annotated[str, Argument(metavar="MODEL", help="A file, FILE.py:NAME, gallery:NAME or gym:ID.")]
    discount: Annotated[float | None, Option(help="From 0 to 1.")] = None
    interest: Annotated[float | None, Option(help="In its place, for rates or durations. [default: 0]")] = None
    settings: Annotated[Texts, Option("--set", metavar="KEY=VALUE", help="A model's setting. Repeatable.")] = None
    terminal: Annotated[Texts, Option(metavar="STATE[=WORTH]", help="Where the process ends. Repeatable.")] = None
    start: Annotated[str | None, Option(metavar="STATE", help="Where the process starts.")] = None
    normalize: Annotated[bool, Option("--normalize", help="Rescale probabilities to sum to 1.")] = False
    columns: Annotated[
        Texts, Option("--column", metavar="ROLE=NAME", help="A column's name, as in state=Zustand. Repeatable.")
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="Of a workbook.")] = None
    rewards: Annotated[str | None, Option(metavar="NAME", help="A file of rewards, or Storm's name for them.")] = None
    costs: Annotated[str | None, Option(metavar="NAME", help="The same, to minimise.")] = None
    property: Annotated[
        str | None,
        Option(metavar="TEXT", help="""A PRISM property, as in 'Pmax=? [F "goal"]', or a JANI file's name for one."""),
    ] = None
    layout: Annotated[str | None, Option(metavar="sas|ass|ssa", help="The axes of an array of transitions.")] = None
    min_count: Annotated[
        int | None, Option(metavar="N", help="Estimate the model from a log, with the pairs seen this often.")
    ] = None
    unknown: Annotated[float | None, Option(help="The worth of a state that the log leaves with no action.")] = None


@dataclasses.dataclass
class Aim:
    criterion: Annotated[
        str | None, Option(metavar="total|average", help="The plain sum, or the long-run payoff per step.")
    ] = None
    horizon: Annotated[int | None, Option(metavar="N", help="End after this many decisions.")] = None
    repeat: Annotated[
        bool | None, Option("--repeat", help="A list of models is a season, which begins again after the last.")
    ] = None


@dataclasses.dataclass
class Runs:
    steps: Annotated[int | None, Option(help="The most per run. [default: until the discount is 1e-6]")] = None
    runs: Annotated[int, Option(help="Independent runs.")] = 1000
    warmup: Annotated[int, Option(help="First steps to leave out of the average.")] = 0


@dataclasses.dataclass
class Search:
    """What `approximate` takes with or without --features."""

    criterion: Annotated[
        str | None, Option(metavar="total|average", help="Judge policies by this, and not at the discount.")
    ] = None
    time_limit: Annotated[float | None, Option(help="In seconds. [default: 60; none with --features]")] = None
    rounds: Annotated[
        int | None, Option(help="Try this many candidates; with --features, each on constraints drawn anew.")
    ] = None


@dataclasses.dataclass
class Hints:
    """What it takes only without."""

    baseline: Annotated[Texts, Option(metavar="SOURCE", help=f"A policy to beat. Repeatable. {_POLICIES}")] = None
    add_features: Annotated[Texts, Option(metavar="SOURCE", help="As --features, beside the automatic ones.")] = None


@dataclasses.dataclass
class Program:
    """What it takes only with."""

    features: Annotated[Texts, Option(metavar="SOURCE", help=f"Fit just these, by the approximate LP. {_FEATURES}")] = (
        None
    )
    relevance: Annotated[
        str | None,
        Option(
            metavar="SOURCE",
            help="geometric:RATIO, or a policy whose visits matter. [default: all states; uniform with --rounds]",
        ),
    ] = None
    samples: Annotated[int, Option(help="States to draw for --relevance, and for the constraints.")] = 10_000
    constraints: Annotated[str, Option(help="relevant, sampled or cover.")] = "relevant"
    slack: Annotated[
        list[float] | None,
        Option(metavar="MEAN", help="The mean violation allowed. With --rounds, repeatable. [default: 0]"),
    ] = None
    spacing: Annotated[int | None, Option(help="Steps between the states drawn. [default: 20 in rounds]")] = None


@dataclasses.dataclass
class Output:
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write it all as .csv, .tsv, .xlsx, .parquet, .arrow or .npz.")
    ] = None
    as_json: Json = False


@dataclasses.dataclass
class Picture:
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the result as .png, .svg or .pdf.")] = None
    kind: Annotated[str | None, Option("--plot-kind", metavar="KIND", help="Such as value or convergence.")] = None
    x: Annotated[str | None, Option("--plot-x", metavar="FIELD", help="A state's field for the x axis.")] = None
    y: Annotated[str | None, Option("--plot-y", metavar="FIELD", help="One for the y axis.")] = None
    by: Annotated[str | None, Option("--plot-by", metavar="FIELD", help="One with a line for each value.")] = None
    at: Annotated[Texts, Option("--plot-at", metavar="FIELD=VALUE", help="Fix another. Repeatable.")] = None


@dataclasses.dataclass
class Export:
    visited: Annotated[bool, Option("--visited", help="--out keeps to the states visited, with their shares.")] = False
    pivot: Annotated[
        str | None, Option(metavar="DOWN,ACROSS", help="Two fields, for further sheets of a workbook.")
    ] = None


@dataclasses.dataclass
class Explain:
    explain: Annotated[bool, Option("--explain", help="Give the policy as a few rules, with their loss.")] = False
    max_rules: Annotated[int | None, Option(metavar="N", help="[default: 24 if they are exact, else 8]")] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [each for p in own for each in (fields[p.name].values() if p.name in groups else [p])]

    @functools.wraps(command)
    def flattened(**given: Any) -> None:
        grouped = {name: group(**{key: given.pop(key) for key in fields[name]}) for name, group in groups.items()}
        command(**grouped, **given)

    flattened.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    flattened.__annotations__ = {p.name: p.annotation for p in flat}
    return flattened
