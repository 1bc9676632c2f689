"""The `estimate` command."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import mdpkit as mk
from mdpkit.cli.options import Aim, Output, Picture, Source, Texts


@dataclasses.dataclass
class Data:
    data: Annotated[Path, Option(metavar="FILE", help="A table with a row for each decision: its state and action.")]
    features: Annotated[
        str, Option(metavar="SOURCE", help="FILE.py:NAME or gallery:NAME: a function of (state, action).")
    ]
    data_columns: Annotated[
        Texts, Option("--data-column", metavar="ROLE=NAME", help="A column's name, as in action=replaced. Repeatable.")
    ] = None
    data_sheet: Annotated[str | None, Option(metavar="NAME", help="Of a workbook of data.")] = None
    initial: Annotated[Texts, Option(metavar="NAME=VALUE", help="A parameter's value to start from. Repeatable.")] = (
        None
    )


@dataclasses.dataclass
class Settings:
    """Those that go to `mk.estimate` as they are."""

    weights: Annotated[str | None, Option(metavar="COLUMN", help="A row counts as that many decisions.")] = None
    errors: Annotated[str | None, Option(help="outer, hessian or sandwich. [default: outer]")] = None
    cluster: Annotated[str | None, Option(metavar="COLUMN", help="Cluster the standard errors by it.")] = None
    confidence: Annotated[float, Option(help="Of the intervals.")] = 0.95
    drop_missing: Annotated[bool, Option("--drop-missing", help="Leave out the rows with a missing cell.")] = False
    temperature: Annotated[float, Option(help="The scale of the shocks.")] = 1.0
    optimizer: Annotated[str, Option(help="L-BFGS-B, BFGS or trust-exact.")] = "L-BFGS-B"
    max_iter: Annotated[int, Option(help="The most iterations of the optimiser.")] = 1000
    max_states: Annotated[int | None, Option(help="The most states to search for. [default: 10 million]")] = None


_METHODS = {
    "outer": "from the outer product of the scores",
    "hessian": "from the Hessian",
    "sandwich": "from the sandwich formula",
    "clustered": "clustered",
}


def run(source: Source, data: Data, settings: Settings, output: Output, picture: Picture, threads: int | None) -> None:
    from mdpkit.cli import outputs, sources
    from mdpkit.errors import with_arguments_spelt

    outputs.prepare(source, output.out, picture, str(data.data), data.features, table_only=True)
    model = sources.model_from(source, Aim())
    features = sources.named(data.features, {"bus_features": mk.gallery.bus_features}, "features")
    sources.settings_of(data.data_columns, "--data-column")  # only checks them, since a name must stay text
    given: dict[str, Any] = {
        "columns": dict(text.split("=", 1) for text in data.data_columns or ()),
        "sheet": data.data_sheet,
        "initial": sources.settings_of(data.initial, "--initial") or None,
    }
    try:
        fit = mk.estimate(model, data.data, features, threads=threads, **given, **vars(settings))
    except mk.ModelError as error:  # the model's own table has the plain options
        spelling = {"columns": "--data-column", "sheet": "--data-sheet"}
        raise mk.ModelError(with_arguments_spelt(str(error), spelling)) from None
    with outputs.delivering(fit, output, picture):
        _report(fit, source.name, data.data, settings.cluster, output)


def _report(fit: "mk.Estimation", model: str, data: Path, cluster: str | None, output: Output) -> None:
    from mdpkit.cli.report import print_json
    from mdpkit.model.terms import payoff_name

    if output.as_json:
        plain = ("names", "log_likelihood", "n_observations", "n_dropped", "errors", "confidence", "iterations")
        record = {name: getattr(fit, name) for name in plain}
        record |= {name: getattr(fit, name).tolist() for name in ("coefficients", "standard_errors", "covariance")}
        print_json(record | {"intervals": fit.intervals().tolist()})
        return
    dropped = f"; rows left out for a missing cell: {fit.n_dropped:,}" if fit.n_dropped else ""
    by = f" by {cluster}" if cluster else ""
    print(f"Model   {model}: {fit.mdp.n_states:,} states, {payoff_name(fit.sense)}s at discount {fit.mdp.discount}")
    print(f"Data    {data}: {fit.n_observations:,.10g} decisions{dropped}")
    print(f"Fit     log-likelihood {fit.log_likelihood:.4f}")
    print(f"Errors  {_METHODS[fit.errors]}{by}, with {100 * fit.confidence:g}% intervals\n")
    print(str(fit).partition("\n")[2])
