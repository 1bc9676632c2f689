"""The two ways of the `approximate` command: an automatic search, or the approximate LP on given features."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import mdpkit as mk
from mdpkit.cli import outputs, report, sources
from mdpkit.cli.options import Aim, Explain, Hints, Output, Picture, Program, Runs, Search, Source
from mdpkit.criteria.problem import criterion_of
from mdpkit.model.arguments import check_count, checked_seed
from mdpkit.simulation.simulate import checked_steps


def refuse_given(group: Explain | Hints | Program | Runs, reason: str) -> None:
    for field in dataclasses.fields(group):
        if getattr(group, field.name) not in (field.default, []):
            raise ValueError(f"--{field.name.replace('_', '-')} {reason}.")


def search(
    source: Source,
    limits: Search,
    hints: Hints,
    output: Output,
    picture: Picture,
    explain: Explain,
    seed: int | None,
    threads: int | None,
) -> bool:
    """Returns whether Ctrl-C cut it short."""
    outputs.check_explain(explain)
    aim, baselines, added = Aim(limits.criterion), hints.baseline or [], hints.add_features or []
    with outputs.on_ranks() as team:
        team.once(lambda: outputs.prepare(source, output.out, picture, *baselines, *added))
        model = team.together(lambda: sources.model_from(source, aim, any_kind=True))
        settings: dict[str, Any] = {name: value for name, value in vars(limits).items() if value is not None}
        settings["baselines"] = team.together(lambda: {own: sources.policy_from(own, model, aim) for own in baselines})
        settings["features"] = team.together(lambda: sources.features_from(added) if added else None)
        plan, stopped = _until_stopped(mk.approximate, model, seed=seed, threads=threads, comm=team, **settings)
    with outputs.delivering(plan, output, picture):
        report.plan(plan, source.name, output, explain)
    return stopped


def fit(
    source: Source,
    limits: Search,
    program: Program,
    runs: Runs,
    output: Output,
    picture: Picture,
    seed: int | None,
    threads: int | None,
) -> bool:
    """Returns whether Ctrl-C cut it short."""
    _check_program(program, limits)
    features, samples, slack = program.features or [], program.samples, program.slack
    with outputs.on_ranks() as team, outputs.rescuing(output, team) as finished:
        team.once(lambda: outputs.prepare(source, output.out, picture, *features, program.relevance or ""))
        model = team.together(lambda: sources.model_from(source, Aim()))
        drawn = team.broadcast(checked_seed(seed))
        checked_steps(criterion_of(model.discount, limits.criterion), model.discount, **vars(runs))
        basis = team.together(lambda: sources.features_from(features))
        states = team.together(
            lambda: sources.relevance_from(program.relevance, model, samples, program.spacing, drawn)
        )
        shared: dict[str, Any] = {"threads": threads, "comm": team}
        if limits.rounds is None:
            chosen = sources.constraints_from(program.constraints, samples)
            found = mk.lralp(model, basis, states, chosen, drawn, slack=slack[0] if slack else 0, **shared)
            stopped = False
        else:
            optional = vars(limits) | {"slack": slack, "spacing": program.spacing}
            given = {name: value for name, value in optional.items() if value is not None} | vars(runs) | shared
            found, stopped = _until_stopped(mk.resample, model, basis, states, samples=samples, seed=drawn, **given)
        finished.append(found)
        simulation = found.simulate(criterion=limits.criterion, **vars(runs), **shared)
    with outputs.delivering(found, output, picture):
        report.fit(found, simulation, source.name, output)
    return stopped


def _check_program(program: Program, limits: Search) -> None:
    """Refuse the options that would have no effect."""
    if limits.rounds is not None:
        if program.constraints != "relevant":
            raise ValueError("--rounds draws its own constraints. Leave out --constraints.")
    elif len(program.slack or ()) > 1 or limits.time_limit is not None:
        raise ValueError("--time-limit and a second --slack apply to --rounds. Give it, or leave them out.")
    elif program.spacing is not None and (program.relevance or "geometric:").startswith("geometric:"):
        raise ValueError("--spacing applies to a policy's visits. Give --rounds, or a policy as --relevance.")
    check_count("samples", program.samples)


def _until_stopped(job: Callable[..., Any], *arguments: Any, **settings: Any) -> tuple[Any, bool]:
    try:
        return job(*arguments, **settings, progress=sys.stderr.isatty()), False
    except mk.Interrupted as interruption:
        print("Warning: Stopped by Ctrl-C. The best policy so far is kept.", file=sys.stderr)
        return interruption.solution, True
