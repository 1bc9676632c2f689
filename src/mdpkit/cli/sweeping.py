"""The `sweep` command."""

import dataclasses
import math
from typing import Annotated, Any

from typer import Option

import mdpkit as mk
from mdpkit.cli.options import Aim, Output, Picture, Source

Over = Annotated[
    list[str],
    Option(metavar="KEY=A,B,C", help="A setting and its values, or KEY=FIRST:LAST:STEP. Give one or two."),
]

_MOST_VALUES = 10_000  # of a range; more is taken for a slip


def run(
    source: Source, over: list[str], aim: Aim, output: Output, picture: Picture, tol: float | None, threads: int | None
) -> None:
    from mdpkit.cli import outputs, report, sources

    outputs.prepare(source, output.out, picture, table_only=True)
    settings = dict(map(_setting, over))
    if len(settings) < len(over):
        raise ValueError("--over names a setting twice. Give all its values at once.")

    def model(**values: Any) -> Any:
        own = {name: values.pop(name) for name in ("discount", "interest") if name in values}
        texts = [*(source.settings or ()), *(f"{name}={value!r}" for name, value in values.items())]
        return sources.model_from(dataclasses.replace(source, settings=texts or None, **own), aim, by_time=True)

    frame = mk.sweep(model, settings, tol=tol, threads=threads, **vars(aim))
    with outputs.delivering(frame, output, picture):
        report.sweep(frame, source.name, output)


def _setting(text: str) -> tuple[str, list[Any]]:
    from mdpkit.cli.sources import literal

    name, _, values = (part.strip() for part in text.partition("="))
    if not values:
        raise ValueError(f"--over {text} has no values. Write it as KEY=A,B,C or KEY=FIRST:LAST:STEP.")
    ends = [literal(part.strip()) for part in values.split(":")]
    if len(ends) > 1 and all(isinstance(end, int | float) for end in ends):
        first, last, step = (*ends, 1)[:3]
        if len(ends) > 3 or not step or not 0 <= (last - first) / step < _MOST_VALUES:
            raise ValueError(f"--over {text}: give FIRST:LAST:STEP, with at most {_MOST_VALUES:,} values.")
        return name, [round(first + i * step, 12) for i in range(math.floor((last - first) / step + 1e-9) + 1)]
    listed = literal(f"[{values}]")
    return name, listed if isinstance(listed, list) else [literal(part.strip()) for part in values.split(",")]
