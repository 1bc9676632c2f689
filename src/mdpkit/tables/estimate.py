"""A model estimated from logged transitions, by counting them."""

import dataclasses
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from mdpkit.errors import ModelError, UnseenWarning
from mdpkit.model.arguments import check_count
from mdpkit.model.labels import frame_of
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import LARGEST_PAYOFF, Start, Terminal, checked_discount, payoff_name, signed, terminal_states
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.tables.endings import with_endings
from mdpkit.tables.forks import fork_safe
from mdpkit.tables.table import Frame, Table, check_logged_payoffs, columns_by_role, encode_table, truths

_PAIR = ("state", "action")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimate(MDP):
    """A model that knows what it was estimated from. `from_log` builds it."""

    _public = ("counts", "unknown_states")

    counts: pl.DataFrame
    """The state, action and count of each pair in the log, and whether the model `kept` it."""
    unknown_states: list[Any]
    """Those that the log left with no action, and that are not known to be terminal."""


@fork_safe
def from_log(
    table: Frame,
    *,
    discount: float,
    terminal: Terminal | None = None,
    start: Start | None = None,
    min_count: int = 1,
    unknown: float | None = None,
    columns: Mapping[str, Any] | None = None,
) -> Estimate:
    """A model estimated from transitions that happened. Probabilities are observed shares, and payoffs are means.

    Nothing is earned after a terminated row. A state that the log leaves with no action is unknown: it stays where it
    is, at the worst payoff of the log, so that it never looks attractive, and an `UnseenWarning` says so.

    Args:
        table: A frame or a dict of columns: state, action, next_state, reward or cost, and perhaps terminated.
        discount: From 0 to 1.
        terminal: The states where the process ends: one, several, a mask, or {state: worth}.
        start: Where the process starts: a state, {state: probability}, or a probability for each state.
        min_count: A pair of a state and an action that is logged fewer times than this is left out.
        unknown: If given, the unknown states are instead terminal, and have this worth.
        columns: Other names for the columns, as {role: name}. The role "ignore" lists columns to pass over.

    Example:
        >>> log = {"state": [0, 0], "action": ["go", "go"], "next_state": [0, 0], "reward": [1, 3]}
        >>> estimate = mk.from_log(log, discount=0.5)
        >>> estimate.payoffs.tolist(), estimate.counts.rows()
        ([2.0], [(0, 'go', 2, True)])
    """
    discount = checked_discount(discount, undiscounted=True)
    check_count("min_count", min_count)
    if unknown is not None and not (isinstance(unknown, numbers.Real) and abs(unknown) <= LARGEST_PAYOFF):
        raise ModelError(f"unknown= is the worth of a state left with no action. Give a number; got {unknown!r}.")
    log, terminated = _encoded(table, columns)
    seen = _tally(log, terminated).with_columns(kept=pl.col("count") >= (min_count or 1))
    if not seen["kept"].any():
        most = seen.select(pl.col("count").max()).item()
        raise ModelError(f"No pair is logged {min_count:,} times; the most is {most:,}. Lower min_count=.")

    named, values = terminal_states(terminal, log.states)
    live = np.zeros(len(log.states), bool)
    live[log.state] = live[log.next_state[~terminated]] = True
    worth = dict.fromkeys(np.flatnonzero(~live).tolist(), 0.0) | dict(zip(named.tolist(), values.tolist(), strict=True))
    seen = seen.with_columns(pl.col("kept") & ~pl.col("state").is_in(list(worth)))
    rows = seen.filter("kept").select(*_PAIR, "next_state", "terminated", "probability", "payoff")
    live[named] = live[rows["state"].to_numpy()] = False
    lost = np.flatnonzero(live)
    if unknown is not None:
        worth |= dict.fromkeys(lost.tolist(), float(unknown))
    elif len(lost):
        rows = pl.concat([rows, _traps(log, lost, values, discount)], how="diagonal_relaxed")

    arrays: dict[str, Any] = {name: rows[name].to_numpy() for name in rows.columns}
    ending = arrays.pop("terminated")
    estimated = dataclasses.replace(log, locate=lambda _: "The log", **arrays)
    mdp = with_endings(estimated, ending, worth, discount=discount, start=start, normalize=False)
    fields = {field.name: getattr(mdp, field.name) for field in dataclasses.fields(mdp)}
    return Estimate(**fields, counts=_counts(log, seen), unknown_states=log.states.listed(lost))


def _encoded(table: Any, names: Any) -> tuple[Table, Array]:
    """The log, and which of its rows are terminated."""
    if isinstance(table, Mapping):
        table = {name: _as_series(column) for name, column in table.items()}
    columns = columns_by_role(table, log=True, columns=names)
    n = len(columns["state"])
    log = encode_table(columns | {"probability": pl.Series(np.ones(n))}, "Row {}".format)
    check_logged_payoffs(log.payoff, payoff_name(log.sense), log.locate)
    flags = columns.get("terminated", pl.Series(np.zeros(n, bool)))
    return log, flags.to_numpy() if flags.dtype == pl.Boolean else np.array(truths(flags.to_list(), log.locate))


def _as_series(column: Any) -> Any:
    """Spares a list of one plain type from being examined cell by cell."""
    uniform = isinstance(column, list) and set(map(type, column)) in ({int}, {float}, {str}, {bool})
    return pl.Series(column) if uniform else column


def _tally(log: Table, terminated: Array) -> pl.DataFrame:
    """A row for each distinct transition: its mean payoff, its pair's count, and its share of that."""
    keys = {"state": log.state, "action": log.action, "next_state": log.next_state, "terminated": terminated}
    return (
        pl.DataFrame(keys | {"payoff": log.payoff})
        .group_by(list(keys))
        .agg(pl.col("payoff").mean(), times=pl.len().cast(pl.Int64))
        .sort(list(keys))
        .with_columns(pl.col(*_PAIR, "next_state").cast(pl.Int64), count=pl.col("times").sum().over(_PAIR))
        .with_columns(probability=pl.col("times") / pl.col("count"))
    )


def _traps(log: Table, states: Ints, terminal_worth: Floats, discount: float) -> pl.DataFrame:
    """Loops that are no better than anything else. Unlike a fixed worth, they remain so under another criterion."""
    least, least_worth = (float(signed(values, log.sense).min(initial=0)) for values in (log.payoff, terminal_worth))
    found = f"The log leaves {len(states):,} of its states with no action, such as {log.states[states[0]]!r}."
    remedy = "Name those where the process ends in terminal=, or give the worth of the rest as unknown=."
    if discount == 1 and min(least, least_worth) < 0:
        raise ModelError(f"{found} At a discount of 1 there is no worst value to give them. {remedy}")
    payoff = signed(min(least, (1 - discount) * least_worth), log.sense)
    assumed = f"They are taken to stay there for ever, at a {payoff_name(log.sense)} of {payoff:g} a step."
    warnings.warn(f"{found} {assumed} {remedy}", UnseenWarning, stacklevel=4)
    usual = int(np.bincount(log.action).argmax())
    loops = {"action": usual, "terminated": False, "probability": 1.0, "payoff": payoff}
    return pl.DataFrame({"state": states, "next_state": states} | loops)


def _counts(log: Table, seen: pl.DataFrame) -> pl.DataFrame:
    pairs = seen.unique(_PAIR, maintain_order=True)
    state, action, count, kept = (pairs[name].to_numpy() for name in (*_PAIR, "count", "kept"))
    return frame_of({"state": log.states.flat(state), "action": log.actions.flat(action), "count": count, "kept": kept})
