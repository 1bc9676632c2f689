"""Results as text."""

import inspect
import json
import math
import shlex
import sys
import textwrap
from collections.abc import Callable
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import Any

import numpy as np
from numba.core import event

import mdpkit as mk
from mdpkit.cli.options import Explain, Output
from mdpkit.criteria.criterion import Criterion
from mdpkit.model.clock import unit_of
from mdpkit.model.display import ROWS_SHOWN, counted, printable, with_margin
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import label_array, plain
from mdpkit.model.terms import aim, payoff_name, signed
from mdpkit.results.sampling import described
from mdpkit.results.solution import NEVER_ENDS, Evaluation, Solution
from mdpkit.results.times import EvaluationByTime
from mdpkit.runtime.jit import Array

# Only the look of the output rests on these.
_WIDTH = 100
_MOST_COLUMNS = 12
_LONGEST_LABEL = 14  # characters of a real number
_FINEST = 1e-6  # the last decimal shown
_SMALLEST_FIXED = 1e-2  # values outside this range are shown with an exponent
_LARGEST_FIXED = 1e12
_SMALLEST_SIX_DIGITS = 0.1  # among the values that are shown with six decimals


def announce_compiling() -> None:
    """Explain the wait of a first run and, on a terminal, that of a large `Model`, which recurs."""

    class Announcer(event.Listener):  # type: ignore[misc]
        said = False

        def on_start(self, compiling: Any) -> None:
            kept = compiling.data["dispatcher"].stats.cache_path is not None
            if not self.said and (kept or sys.stderr.isatty()):
                reuse = " Later runs reuse it." if kept else ""
                print(f"Compiling, which takes a few seconds.{reuse}", file=sys.stderr)
                self.said = True

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


def values(result: Evaluation, seconds: float, source: str, output: Output, explain: Explain) -> None:
    """Of a solution or an evaluation."""
    if output.as_json:
        print_json(_record(result) | {"seconds": seconds} | _rules_record(result, explain))
        return
    _print_values(result, seconds, source, output)
    _print_rules(result, explain)


def _rules_record(policy: Any, explain: Explain) -> dict[str, Any]:
    if not explain.explain:
        return {}
    rules = mk.explain(policy, max_rules=explain.max_rules)
    figures = _fields(rules, "exact score loss margin worst_loss source")
    return {"explanation": {"rules": rules.to_frame().to_dicts()} | figures}


def _print_rules(policy: Any, explain: Explain) -> None:
    if explain.explain:
        print(f"\n{mk.explain(policy, max_rules=explain.max_rules)}")


def sweep(frame: Any, source: str, output: Output) -> None:
    if output.as_json:
        print_json({"rows": tuple(frame.to_dicts())})
        return
    print(f"Model   {source}")
    print(f"Bounds  values within {_up(frame['error_bound'].max())} of optimal")
    print("A new policy number marks a change, and changed counts the states whose action differs.\n")
    columns = {own.name: label_array(own.to_list()) for own in frame.drop("error_bound", "iterations", "value")}
    _print_table(columns | {"value": frame["value"].to_numpy()}, 0, ".8g", None, nothing="None")


def _print_values(result: Evaluation, seconds: float, source: str, output: Output) -> None:
    mdp = result.mdp
    averaged = result.criterion == "average"
    sizes = abs(result.bias if averaged else result.value)
    largest = float(sizes.max(where=sizes < math.inf, initial=0))
    decimals = max(math.ceil(-math.log10(min(max(result.error_bound, _FINEST), 1))), 0)
    number = f".{decimals}f" if _SMALLEST_FIXED <= largest < _LARGEST_FIXED or largest == 0 else ".6e"
    by_time = isinstance(result, EvaluationByTime)
    print(f"Model   {source}: {counted(mdp.n_states, 'state') + ' at time 0' if by_time else _size(mdp)}")
    timed = result.horizon is not None
    span = f" over {counted(result.horizon or 0, 'step')}" if timed else ""
    if isinstance(result, EvaluationByTime) and not timed:
        span = f" over seasons of {counted(result.times, 'step')}"
    mdps = [moment.mdp for moment in result.moments] if isinstance(result, EvaluationByTime) else [mdp]
    measure = (
        f" per {unit_of(mdp.clock)}, in the long run" if averaged else f"{span} at {_discounts(mdps, result.judged_by)}"
    )
    print(f"Aim     {aim(mdp.sense)}{measure}")
    within = f"{'average' if averaged else 'values'} within {_up(result.error_bound)} of"
    if result.sampling is not None:
        _print_worth(result)
        print()
        _print_table(*result.head(), ".5g", output.out)
        return
    if isinstance(result, Solution):
        ending = (
            f"{'converged' if result.converged else 'STOPPED EARLY'} after {counted(result.iterations, 'iteration')}"
        )
        print(f"Method  {result.method}{'' if timed else f': {ending}'} in {seconds:.3f} s")
        print(f"Bounds  {within} optimal; policy loses at most {_up(result.loss_bound)}")
    else:
        print(f"Bounds  {within} the policy's")
    if result.may_never_end:
        print(f"Policy  {NEVER_ENDS}")
    if averaged:
        print(
            f"Average {result.gain:{number if abs(result.gain) >= _SMALLEST_FIXED else '.6g'}} per {unit_of(mdp.clock)}"
        )
    elif mdp.start is not None:
        possible = mdp.start > 0
        low, high = (float(mdp.start[possible] @ bound[possible]) for bound in (result.lower, result.upper))
        print(f"Start   value {result.start_value:{_with_digits(number, low, high)}}")
    print("\nAt time 0:" if timed or by_time else "")
    columns, count = result.head()
    if averaged:
        _print_table(columns, count, number, output.out)
        return
    bounds = zip(result.value[:ROWS_SHOWN], result.lower[:ROWS_SHOWN], result.upper[:ROWS_SHOWN], strict=True)
    formats = {value: _with_digits(number, low, high) for value, low, high in bounds}
    _print_table(columns, count, lambda value: formats.get(value, number), output.out)


def _with_digits(number: str, low: float, high: float) -> str:
    """The format for a value between these bounds: with six digits, if it is small and they prove that many."""
    small = number.endswith("f") and 0 < abs(low) < _SMALLEST_SIX_DIGITS
    return "#.6g" if small and high - low <= 2 * _FINEST * abs(low) else number


def _discounts(models: list[Any], criterion: Criterion) -> str:
    if clock := models[0].clock:
        return f"interest {clock.interest if criterion.discounts else 0:g}"
    discounts = [model.discount if criterion.discounts else 1.0 for model in models]
    low, high = min(discounts), max(discounts)
    return f"discount {low}" if low == high else f"discounts from {low:.6g} to {high:.6g}"


def _print_worth(result: "Evaluation | mk.Learning") -> None:
    print(f"Policy  {result.sampling_summary()}")
    print("        The interval allows for sampling, and for having chosen the policy on the same log.")


def conversion(found: Any, out: Path) -> None:
    if not isinstance(found, mk.MDP):
        print(f"Wrote {out}")
        return
    print(f"Wrote {out}: {_size(found)}")
    if out.suffix.lower() != ".npz":
        reached = np.bincount(found.rows.successor.astype(np.int64), minlength=found.n_states) > 0
        ends = np.flatnonzero(found.terminal & reached)
        lost = np.count_nonzero(found.terminal & ~reached)
        if lost:
            print(f"Left out: {counted(int(lost), 'terminal state')} that nothing leads to.")
        options = ""
        for state in ends[:ROWS_SHOWN]:
            label = printable(found.state_labels[state])
            worth = float(signed(found.terminal_reward[state], found.sense))
            options += " --terminal " + shlex.quote(f"{label}={worth!r}" if worth else label)
        if len(ends) > ROWS_SHOWN:
            options += " ..."
        print("A table keeps no discount, start or terminal states; an .npz file does.")
        if options:
            print(f"Read it with{options}")


def _size(mdp: Enumerated) -> str:
    return ", ".join(map(counted, (mdp.n_states, mdp.n_pairs, mdp.n_transitions), ("state", "pair", "transition")))


def simulation(result: "mk.Simulation", model: Any, source: str, output: Output) -> None:
    if output.as_json:
        terms = _fields(model[0] if isinstance(model, list) else model, "discount sense")
        terms |= {"discount": [own.discount for own in model]} if isinstance(model, list) else {}
        print_json(_simulation_record(result) | terms)
        return
    print(f"Model    {source}")
    _print_runs(result, model)


def fit(result: "mk.Fit", runs: "mk.Simulation", source: str, output: Output) -> None:
    if output.as_json:
        share = None if result.slack else result.violation_share()
        record = _fields(result, "objective policy_value is_bound feature_names offset added_states seed slack")
        record |= {"coefficients": result.coefficients.tolist(), "violation_share": share}
        record |= {"rounds": tuple(entry._asdict() for entry in result.rounds)}
        print_json(record | {"simulation": _simulation_record(runs)})
        return
    n_added = len(result.added_states)
    added = f", with those of {counted(n_added, 'state')} added to bound it" if n_added else ""
    print(f"Model    {source}")
    for kept in (entry for entry in result.rounds if entry.kept):
        last = result.rounds[-1]
        score = with_margin(kept.score, kept.margin)
        print(f"Rounds   {last.number} in {last.seconds:.0f} s; round {kept.number} did best in its trial, at {score}")
    print(f"Program  {counted(len(result.coefficients), 'feature')}, {counted(len(result.duals), 'constraint')}{added}")
    print(f"Values   {result.objective:.6g} on average over the relevant states; {result.verdict}")
    print(f"Policy   {with_margin(*result.policy_value)} is what the greedy policy is worth from those states")
    if result.slack:
        print(f"Slack    states may violate their constraints by {result.slack:g} on average")
    print("\nThe greedy policy, on fresh runs:" if result.rounds else "\nThe greedy policy:")
    _print_runs(runs, result.model)


def plan(result: "mk.Plan", source: str, output: Output, explain: Explain) -> None:
    verdict = result.verdict
    if output.as_json:
        record = _fields(verdict, "criterion sense score margin source bound improving winner seconds seed")
        baselines = {name: {"score": score, "margin": margin} for name, (score, margin) in verdict.baselines.items()}
        record |= _rules_record(result, explain)
        print_json(record | {"baselines": baselines, "candidates": tuple(own._asdict() for own in verdict.tried)})
        return
    print(f"Model     {source}, with seed {result.seed}\n{result}")
    _print_rules(result, explain)


def _feature_learning(result: "mk.FeatureLearning", source: str, output: Output) -> None:
    if output.as_json:
        record = _fields(result, "method steps seed converged estimate interval source error_bound loss_bound")
        print_json(record | {name: getattr(result, name).tolist() for name in ("states", "policy", "value")})
        return
    print(f"Source  {source}")
    print(f"Method  features: {result.steps:,} steps with seed {result.seed} in {result.curve[-1].seconds:.1f} s")
    print(f"Policy  worth {described(result.estimate, result.interval)}, {result.source}")
    print("\nSome of the states visited:")
    _print_table(*result.head(), ".5g", output.out)


def learning(result: "mk.Learning | mk.FeatureLearning", source: str, output: Output) -> None:
    if isinstance(result, mk.FeatureLearning):
        _feature_learning(result, source, output)
        return
    frame = result.to_frame()
    unseen = result.unseen
    if output.as_json:
        record = _fields(result, "method steps seed converged estimate interval error_bound loss_bound unseen")
        record |= {"value": result.value.tolist()}
        labels = result.states.tolist()
        print_json(record | {"states": labels, "policy": [result.action(plain(label)) for label in labels]})
        return
    method = "kept samples" if result.error_bound is None else result.method
    print(f"Source  {source}: {counted(len(frame), 'state')}")
    print(f"Method  {method}: {result.steps:,} steps with seed {result.seed} in {result.curve[-1].seconds:.1f} s")
    if result.sampling is not None:
        _print_worth(result)
    elif result.error_bound is None or result.loss_bound is None:
        print("Bounds  none, since the model is not known")
    else:
        print(
            f"Bounds  values within {_up(result.error_bound)} of optimal; policy loses at most {_up(result.loss_bound)}"
        )
    if unseen:
        print(f"Unseen  {counted(len(unseen), 'pair')}, such as {printable(', '.join(map(repr, unseen[:3])))}")
    print()
    first = frame.head(ROWS_SHOWN).drop("lower", "upper", *([] if result.sampling is None else ["value"]), strict=False)
    _print_table({c.name: label_array(c.to_list()) for c in first}, len(frame), ".6g", output.out, nothing="(none)")


def _simulation_record(result: "mk.Simulation") -> dict[str, Any]:
    figures = _fields(result, "mean mean_interval average average_interval confidence steps warmup seed")
    return figures | {"runs": len(result.returns), "cut_short": int(result.cut_short.sum())}


def _print_runs(result: "mk.Simulation", model: Any) -> None:
    models = model if isinstance(model, list) else [model]
    runs = len(result.returns)
    cut_short = int(result.cut_short.sum())
    name = payoff_name(models[0].sense)
    limit = f"time {result.steps / result.clock.rate:.6g}" if result.clock else f"{result.steps:,} steps"
    endings = f"{runs - cut_short:,} ended, {cut_short:,} stopped at {limit}"
    print(f"Runs     {runs:,} with seed {result.seed}: {endings}")
    if result.judged_by.name != "average":
        mean = with_margin(result.mean, result.mean_interval.margin(result.mean))
        print(f"Mean     {mean}  {name} at {_discounts(models, result.judged_by)}")
    margin = result.average_interval.margin(result.average)
    unit = unit_of(result.clock)
    if margin == math.inf and runs > 1:
        print(f"Average  {result.average:.6g}  {name} per {unit} so far; it is still drifting, so raise --steps")
    elif result.clock is None or result.clock.keeps_shares:
        print(f"Average  {with_margin(result.average, margin)}  {name} per {unit}")
    print(f"The margins are for {result.confidence:.0%} confidence.")


def gallery() -> None:
    for name, build in mk.gallery.MODELS.items():
        parameters = inspect.signature(build).parameters.values()
        settings = " ".join(f"{p.name}={p.default}".replace(" ", "") for p in parameters)
        summary = " ".join((build.__doc__ or "").split("\n\n")[0].split())
        print(textwrap.fill(summary, _WIDTH, initial_indent=f"{name:<12}", subsequent_indent=" " * 12))
        print(f"{'':<12}{settings}\n")
    print("For example: mdpkit solve gallery:queue --set size=500")
    print(f"Policies for network: {', '.join(f'gallery:{name}' for name in mk.gallery.POLICIES)}")
    print(f"Features for tetris: {', '.join(f'gallery:{name}' for name in mk.gallery.FEATURES)}")


def _record(result: Evaluation) -> dict[str, Any]:
    mdp = result.mdp
    record = _fields(mdp, "n_states n_pairs n_transitions discount sense") | _fields(result, "criterion error_bound")
    if result.criterion == "average":
        record |= _fields(result, "gain gain_bounds") | {"bias": result.bias.tolist()}
    record |= {} if result.sampling is None else _fields(result, "estimate interval")
    record |= {"interest": mdp.clock.interest} if mdp.clock else {}
    record |= {"horizon": result.horizon} if result.horizon is not None else {}
    if isinstance(result, EvaluationByTime):
        record |= {"times": result.times, "discount": [moment.mdp.discount for moment in result.moments]}
        record["by_time"] = result.to_frame().to_dict(as_series=False)
    record |= {} if result.may_never_end is None else _fields(result, "may_never_end")
    record |= {"start_value": None if mdp.start is None else _spelt(result.start_value), "states": mdp.states.tolist()}
    if isinstance(result, Solution):
        policy = [None if ends else action for action, ends in zip(result.policy.tolist(), mdp.terminal, strict=True)]
        record |= _fields(result, "method converged iterations loss_bound") | {"policy": policy}
    for name in ("value", "lower", "upper"):
        figures = getattr(result, name)
        record[name] = figures.tolist()
        for state in np.flatnonzero(np.isinf(figures)).tolist():  # null stands for a bound that is not known yet
            record[name][state] = _spelt(record[name][state]) if figures[state] == result.value[state] else None
    return record


def _spelt(value: float) -> float | str:
    """JSON has no infinity, and null would lose the sign of one that is an answer."""
    return str(value) if math.isinf(value) else value


def _fields(thing: object, names: str) -> dict[str, Any]:
    return {name: getattr(thing, name) for name in names.split()}


def print_json(record: dict[str, Any]) -> None:
    def finite(x: Any) -> Any:
        """JSON has no infinity."""
        if isinstance(x, dict):
            return {key: finite(value) for key, value in x.items()}
        if isinstance(x, tuple):
            return list(map(finite, x))
        return None if isinstance(x, float) and not math.isfinite(x) else x

    print(json.dumps(finite(record), default=str))


def _print_table(
    columns: dict[str, Array],
    count: int,
    number: str | Callable[[float], str],
    out: Path | None,
    nothing: str = "(terminal)",
) -> None:
    """Of the first rows. The last column holds the figures, and any other real numbers are shortened."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    if "probability" in columns and columns["probability"].dtype.kind == "f":
        columns = columns | {"probability": np.char.mod("%.6g", columns["probability"])}
    if len(columns) > _MOST_COLUMNS:  # a state of many fields would crowd out the answer
        listed = list(columns.items())
        gap = [("...", np.full(len(listed[0][1]), "..."))]
        columns = dict(listed[: _MOST_COLUMNS // 2] + gap + listed[2 - _MOST_COLUMNS // 2 :])
    figures = {"estimate", "low", list(columns)[-1]}
    headers = (
        Column(Text(printable(name)), overflow="fold", justify="right" if name in figures else "left")
        for name in columns
    )
    table = Table(*headers, box=None, pad_edge=False)
    for *labels, value in zip(*(column.tolist() for column in columns.values()), strict=True):
        labels = [f"{x:.6g}" if isinstance(x, float) and len(repr(x)) > _LONGEST_LABEL else x for x in labels]
        figure = f"{value:z{number(value) if callable(number) else number}}"
        table.add_row(*(Text(nothing if x is None else printable(x)) for x in labels), figure)
    Console().print(table)
    if count > ROWS_SHOWN:
        print(f"... and {count - ROWS_SHOWN:,} more" + ("" if out else "; --out FILE writes them all"))


def _up(bound: float) -> str:
    """Two digits, rounded up so that it stays a bound."""
    return f"{float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(bound)):.2g}"
