"""Results as text."""

import json
import math
import sys
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import Any

from numba.core import event

from mdpkit.exact.solution import Solution
from mdpkit.model.terms import payoff_name

_ROWS_SHOWN = 10


def announce_compiling() -> None:
    """Explain the wait of a first run, on a terminal."""

    class Announcer(event.Listener):  # type: ignore[misc]
        said = False

        def on_start(self, _: Any) -> None:
            if not self.said and sys.stderr.isatty():
                print("Compiling for this machine. It takes a few seconds, once.", file=sys.stderr)
            self.said = True

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


def print_summary(solution: Solution, seconds: float, source: object, out: Path | None) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    mdp = solution.mdp
    aim = f"{'maximise' if mdp.sense == 'max' else 'minimise'} {payoff_name(mdp.sense)}s"
    size = _count(mdp.n_states, "state"), _count(mdp.n_pairs, "pair"), _count(mdp.n_transitions, "transition")
    ending = "converged" if solution.converged else "STOPPED EARLY"
    decimals = min(max(math.ceil(-math.log10(max(solution.error_bound, 1e-6))), 0), 6)
    largest = float(abs(solution.value).max())
    number = f".{decimals}f" if 1e-2 <= largest < 1e12 or largest == 0 else ".6e"
    print(f"Model   {source}: {', '.join(size)}")
    print(f"Aim     {aim} at discount {mdp.discount}")
    print(f"Method  {solution.method}: {ending} after {_count(solution.iterations, 'iteration')} in {seconds:.3f} s")
    print(
        f"Bounds  values within {_up(solution.error_bound)} of optimal; policy loses at most {_up(solution.loss_bound)}"
    )
    if mdp.start is not None:
        print(f"Start   value {solution.start_value:{number}}")

    table = Table("state", "action", "value", box=None, pad_edge=False)
    table.columns[0].overflow = table.columns[1].overflow = table.columns[2].overflow = "fold"
    table.columns[2].justify = "right"
    for state, action, value, *_ in solution.to_frame().head(_ROWS_SHOWN).iter_rows():
        shown = "(terminal)" if action is None else action
        table.add_row(Text(_printable(state)), Text(_printable(shown)), format(value, number))
    print()
    Console().print(table)
    if mdp.n_states > _ROWS_SHOWN:
        print(f"... and {mdp.n_states - _ROWS_SHOWN:,} more" + ("" if out else "; --out FILE writes them all"))
    if out:
        print(f"\nWrote {out}")


def print_json(solution: Solution, seconds: float) -> None:
    mdp, columns = solution.mdp, solution.to_frame().to_dict(as_series=False)
    result = {name: getattr(mdp, name) for name in ("n_states", "n_pairs", "n_transitions", "discount", "sense")}
    result |= {
        name: getattr(solution, name) for name in ("method", "converged", "iterations", "error_bound", "loss_bound")
    }
    result |= {"seconds": seconds, "start_value": None if mdp.start is None else solution.start_value}
    print(json.dumps(result | {"states": columns.pop("state"), "policy": columns.pop("action")} | columns))


def _count(n: int, thing: str) -> str:
    return f"{n:,} {thing}{'s' * (n != 1)}"


def _up(bound: float) -> str:
    """Two digits, rounded up so that it stays a bound."""
    return f"{float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(bound)):.2g}"


def _printable(label: object) -> str:
    """Control characters in a label must not reach the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(label))
