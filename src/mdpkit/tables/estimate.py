"""A model estimated from logged transitions, by counting them."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from mdpkit.errors import ModelError, UnseenWarning
from mdpkit.model.arguments import check_count
from mdpkit.model.labels import Labels, frame_of, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows
from mdpkit.model.terms import LARGEST_PAYOFF, Start, Terminal, checked_discount, payoff_name, signed, terminal_states
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.tables.encoding import as_series
from mdpkit.tables.endings import with_endings
from mdpkit.tables.forks import fork_safe
from mdpkit.tables.posterior import Evidence, Posterior
from mdpkit.tables.table import Frame, Table, check_logged_payoffs, columns_by_role, encode_table, truths

_PAIR = ("state", "action")
_COUNTS = (*_PAIR, "count", "kept")
_MOST_IMAGINED = 50_000_000  # transitions of a uniform prior; it only guards the memory


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimate(MDP):
    """A model that knows what it was estimated from. `from_log` builds it."""

    _public = ("counts", "unknown_states")

    counts: pl.DataFrame
    """The state, action and count of each pair in the log, and whether the model `kept` it."""
    unknown_states: list[Any]
    """Those that the log left with no action, and that are not known to be terminal."""
    cautious: bool
    evidence: Evidence
    counted: tuple[Rows, Floats]
    """The transitions and the rewards that the evidence is about."""

    @property
    def is_logged(self) -> bool:
        """False for a model derived from this one that has other transitions."""
        return self.rows is self.counted[0]

    @cached_property
    def posterior(self) -> Posterior:
        return Posterior(self, self._own_evidence())

    def _own_evidence(self) -> Evidence:
        certain = np.zeros(len(self.evidence.pair))  # for payoffs that the user has put in place of the log's
        return (
            self.evidence._replace(excess=certain, variance=certain)
            if self.reward is not self.counted[1]
            else self.evidence
        )

    def packed_log(self) -> dict[str, Any]:
        """What a file keeps beside the model."""
        if not self.is_logged:
            return {}
        states, actions = self.state_labels, self.action_labels
        fields = self._own_evidence()._asdict() | {"cautious": self.cautious}
        fields["state"] = states.positions(label_array(self.counts["state"].to_list()))
        fields["action"] = actions.positions(label_array(self.counts["action"].to_list()))
        fields |= {name: self.counts[name].to_numpy() for name in ("count", "kept")}
        fields["unknown"] = states.positions(label_array(self.unknown_states))
        return {f"log_{name}": value for name, value in fields.items()}

    @classmethod
    def with_packed_log(cls, mdp: MDP, fields: Any) -> "Estimate":
        evidence = Evidence(*(fields[f"log_{name}"] for name in Evidence._fields))
        np.ravel_multi_index(evidence[:2], (mdp.n_pairs, mdp.n_states))  # a bad index is an error, not a crash
        counts = _counts(mdp.state_labels, mdp.action_labels, *(fields[f"log_{name}"] for name in _COUNTS))
        return cls.of(mdp, evidence, counts, fields["log_unknown"], cautious=fields["log_cautious"])

    @classmethod
    def of(cls, mdp: MDP, evidence: Evidence, counts: pl.DataFrame, unknown: Ints, *, cautious: bool) -> "Estimate":
        fields = {field.name: getattr(mdp, field.name) for field in dataclasses.fields(mdp)}
        fields |= {"evidence": evidence, "counted": (mdp.rows, mdp.reward), "cautious": bool(cautious)}
        return cls(**fields, counts=counts, unknown_states=mdp.state_labels.listed(unknown))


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
    prior: MDP | Literal["uniform"] | None = None,
    prior_weight: float = 1.0,
    cautious: bool = True,
) -> Estimate:
    """A model estimated from transitions that happened. Probabilities are observed shares, and payoffs are means.

    `solve` chooses cautiously where the counts are small, and gives an `estimate` of what its policy is really worth,
    with an `interval`. Nothing is earned after a terminated row. A state that the log leaves with no action is unknown:
    it stays where it is, at the worst payoff of the log, so that it never looks attractive, and an `UnseenWarning` says
    so.

    Args:
        table: A frame or a dict of columns: state, action, next_state, reward or cost, and perhaps terminated.
        discount: From 0 to 1.
        terminal: The states where the process ends: one, several, a mask, or {state: worth}.
        start: Where the process starts: a state, {state: probability}, or a probability for each state.
        min_count: A pair of a state and an action that is logged fewer times than this is left out.
        unknown: If given, the unknown states are instead terminal, and have this worth.
        columns: Other names for the columns, as {role: name}. The role "ignore" lists columns to pass over.
        prior: What you believed before the log: a stored model, whose pairs are added to the log's; or "uniform", by
            which each logged pair leads to every state alike.
        prior_weight: How many rows of each pair the prior counts for.
        cautious: If False, `solve` takes the best policy of the estimate at face value.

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
    if not (isinstance(prior_weight, numbers.Real) and 0 < prior_weight < math.inf):
        raise ModelError(f"prior_weight is a number of rows, above 0; got {prior_weight!r}.")
    if not (prior is None or isinstance(prior, MDP) or (isinstance(prior, str) and prior == "uniform")):
        raise ModelError(f'prior= takes a stored model or "uniform"; got {prior!r}. Store a Model with tabulate.')
    believed = prior if isinstance(prior, MDP) else None
    log, terminated, logged = _encoded(table, columns, believed, prior_weight)
    seen = _tally(log, terminated, logged)
    if isinstance(prior, str):
        seen = _with_uniform_prior(seen, len(log.states), prior_weight)
    weight = pl.col("times").sum().over(_PAIR)
    seen = seen.with_columns(
        probability=pl.col("times") / weight, kept=(pl.col("count") >= (min_count or 1)) | pl.col("believed")
    )
    if not seen["kept"].any():
        most = seen.select(pl.col("count").max()).item()
        raise ModelError(f"No pair is logged {min_count:,} times; the most is {most:,}. Lower min_count=.")

    named, values = terminal_states(terminal, log.states)
    if believed is not None:
        ends = log.states.positions(believed.state_labels.flat(np.flatnonzero(believed.terminal)))
        worth_there = signed(believed.terminal_reward[believed.terminal], believed.sense)
        named, values = np.r_[ends[ends >= 0], named], np.r_[worth_there[ends >= 0], values]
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
    pairs = seen.unique(_PAIR, maintain_order=True)
    counts = _counts(log.states, log.actions, *(pairs[name].to_numpy() for name in _COUNTS))
    return Estimate.of(mdp, _evidence(mdp, seen.filter("kept")), counts, lost, cautious=cautious)


def _encoded(table: Any, names: Any, prior: MDP | None, weight: float) -> tuple[Table, Array, Array]:
    """The log and then the prior, with a weight in place of each probability; which rows are terminated, and logged."""
    if isinstance(table, Mapping):
        table = {name: _as_series(column) for name, column in table.items()}
    columns = columns_by_role(table, log=True, columns=names)
    n = len(columns["state"])
    columns["probability"] = pl.Series(np.ones(n))
    log = encode_table(columns, "Row {}".format)
    check_logged_payoffs(log.payoff, payoff_name(log.sense), log.locate)
    flags = columns.pop("terminated", pl.Series(np.zeros(n, bool)))
    terminated = flags.to_numpy() if flags.dtype == pl.Boolean else np.array(truths(flags.to_list(), log.locate))
    if prior is not None:
        if prior.sense != log.sense:
            raise ModelError(f"The log has {payoff_name(log.sense)}s, and the prior does not. Give both in one sign.")
        rows = prior.to_frame().with_columns(pl.col("probability") * weight)
        columns[payoff_name(log.sense)] = pl.Series(log.payoff)
        both = {role: as_series([*columns[role].to_list(), *rows[role].to_list()], role) for role in rows.columns}
        log = encode_table(both, "Row {}".format)
    return log, np.r_[terminated, np.zeros(len(log.state) - n, bool)], np.arange(len(log.state)) < n


def _as_series(column: Any) -> Any:
    """Spares a list of one plain type from being examined cell by cell."""
    uniform = isinstance(column, list) and set(map(type, column)) in ({int}, {float}, {str}, {bool})
    return pl.Series(column) if uniform else column


def _tally(log: Table, terminated: Array, logged: Array) -> pl.DataFrame:
    """A row for each distinct transition: its weight, its payoff's mean and variance, and its pair's logged count."""
    keys = {"state": log.state, "action": log.action, "next_state": log.next_state, "terminated": terminated}
    weight, payoff = pl.col("weight"), pl.col("payoff")
    return (
        pl.DataFrame(keys | {"payoff": log.payoff, "weight": log.probability, "logged": logged})
        .group_by(list(keys))
        .agg(
            payoff=(weight * payoff).sum() / weight.sum(),
            variance=payoff.var(ddof=0),
            times=weight.sum(),
            count=pl.col("logged").sum().cast(pl.Int64),
            believed=~pl.col("logged").all(),
        )
        .sort(list(keys))
        .with_columns(
            pl.col(*_PAIR, "next_state").cast(pl.Int64),
            pl.col("count").sum().over(_PAIR),
            pl.col("believed").any().over(_PAIR),
        )
    )


def _with_uniform_prior(seen: pl.DataFrame, n_states: int, weight: float) -> pl.DataFrame:
    """The imagined rows have their pair's mean payoff."""
    payoff = (pl.col("times") * pl.col("payoff")).sum() / pl.col("times").sum()
    pairs = seen.group_by(_PAIR, maintain_order=True).agg(pl.col("count", "believed").first(), payoff=payoff)
    if len(pairs) * n_states > _MOST_IMAGINED:
        raise ModelError(f"A uniform prior makes {len(pairs) * n_states:,} transitions. Give a model as the prior.")
    rows = pairs.join(pl.DataFrame({"next_state": np.arange(n_states)}), how="cross", maintain_order="left_right")
    rows = rows.with_columns(terminated=False, variance=0.0, times=weight / n_states)
    return pl.concat([seen, rows], how="diagonal_relaxed")


def _evidence(mdp: MDP, seen: pl.DataFrame) -> Evidence:
    names = *_PAIR, "next_state", "terminated", "times", "payoff", "variance"
    state, action, following, terminated, times, payoff, variance = (seen[name].to_numpy() for name in names)
    n_actions = len(mdp.action_labels)
    pair = (mdp.state_codes() * n_actions + mdp.action_code).searchsorted(state * n_actions + action)
    successor = np.where(terminated & ~mdp.terminal[following], mdp.n_states - 1, following)
    return Evidence(pair, successor, times, signed(payoff, mdp.sense) - mdp.reward[pair], variance)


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


def _counts(states: Labels, actions: Labels, *columns: Array) -> pl.DataFrame:
    state, action, count, kept = columns
    return frame_of({"state": states.flat(state), "action": actions.flat(action), "count": count, "kept": kept})
