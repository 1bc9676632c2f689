"""A table of rates, or of durations, as one of probabilities for each step. `model/clock.py` has the idea."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.clock import INSTANT, NO_DISCOUNT, Clock, checked_interest
from mdpkit.model.faults import Faults
from mdpkit.model.terms import SUM_TOLERANCE, payoff_name
from mdpkit.runtime.jit import Floats, Ints

if TYPE_CHECKING:
    from mdpkit.tables.table import Table

_SPARSE = 4  # possible pairs for each row, beyond which they are sorted and not counted; only speed rests on it


def in_steps(table: "Table", discount: Any, interest: Any, *, ends: bool, normalize: bool, faults: Faults) -> "Table":
    """The table itself, unless it is in continuous time. `ends` says whether the model has terminal states."""
    if not table.timing:
        if interest is not None:
            raise ModelError("interest= is for a table with a rate or a duration column. Give discount= in its place.")
        return table
    if discount is not None and (discount != 1 or interest):
        raise ModelError(
            f"The table has a column of {'durations' if 'duration' in table.timing else 'rates'}. {NO_DISCOUNT}"
        )
    interest = checked_interest(0.0 if interest is None else interest)
    pair, example = _pairs(table)
    running = _running(table, pair, example, faults)
    if "duration" in table.timing:
        rate, spread = _as_rates(table, pair, example, interest, normalize, faults)
        running, lump = running + spread, np.zeros(len(rate))
    else:
        rate, lump = _checked(table, "rate", table.timing["rate"], faults), table.payoff
    total = np.bincount(pair, rate)
    clock = Clock(float(total.max()) or 1.0, interest, not (interest or ends), "duration" in table.timing)

    idle = np.flatnonzero(total < clock.rate)  # the pairs that need a row for staying
    source = np.r_[np.arange(len(rate)), example[idle]]
    return dataclasses.replace(
        table,
        state=table.state[source],
        action=table.action[source],
        next_state=np.r_[table.next_state, table.state[example[idle]]],
        probability=np.r_[rate, clock.rate - total[idle]] / clock.rate,
        payoff=clock.weight * np.r_[running[pair] + clock.rate * lump, running[idle]],
        locate=lambda row: table.locate(int(source[row])),
        extras={},
        unread=None,
        timing={},
        clock=clock,
    )


def _pairs(table: "Table") -> tuple[Ints, Ints]:
    """Each row's pair, and each pair's first row."""
    key = table.state.astype(np.int64) * len(table.actions) + table.action
    if len(table.states) * len(table.actions) > _SPARSE * len(key):
        pair = np.unique(key, return_inverse=True)[1]
    else:
        pair = (np.cumsum(np.bincount(key) > 0) - 1)[key]
    example = np.full(pair.max() + 1, len(pair))
    np.minimum.at(example, pair, np.arange(len(pair)))
    return pair, example


def _checked(table: "Table", name: str, cells: Floats, faults: Faults) -> Floats:
    """With 0 in place of those that are reported."""

    def word(row: int) -> str:
        diagonal = name == "rate" and table.state[row] == table.next_state[row]
        hint = ", and leave out the diagonal of a generator matrix" if diagonal else ""
        return table.word(row, f"the {name} is {cells[row]}. Give a finite number from 0 up{hint}.")

    fine = (cells >= 0) & (cells < np.inf)
    faults.add(f"bad {name} cells", np.flatnonzero(~fine), word)
    return np.where(fine, cells, 0.0)


def _running(table: "Table", pair: Ints, example: Ints, faults: Faults) -> Floats:
    """Each pair's payoff per unit of time."""
    name = f"{payoff_name(table.sense)}_rate"
    if (cells := table.timing.get(name)) is None:
        return np.zeros(len(example))

    def word(row: int) -> str:
        problem = f"the {name} is {cells[row]:g}, but {cells[example[pair[row]]]:g} in the pair's first row"
        return table.word(row, f"{problem}. Give all of a pair's rows the same.")

    running: Floats = cells[example]
    faults.add("bad payoffs", np.flatnonzero((cells != running[pair]) & ~np.isnan(cells)), word)
    return np.where(np.bincount(pair, np.isnan(cells)) > 0, np.nan, running)


def _as_rates(
    table: "Table", pair: Ints, example: Ints, interest: float, normalize: bool, faults: Faults
) -> tuple[Floats, Floats]:
    """The rates, and each pair's payoff per unit of time, with the same optimality equation as the durations."""
    time = _checked(table, "duration", table.timing["duration"], faults)
    probability = _checked(table, "probability", table.probability, faults)
    mass = np.bincount(pair, probability)
    off = (mass == 0) | (np.abs(mass - 1) >= (np.inf if normalize else SUM_TOLERANCE))
    faults.add(
        "bad sums",
        example[off],
        lambda row: table.word(row, f"the probabilities sum to {mass[pair[row]]:.10g}, not 1. Correct them."),
    )
    span = np.bincount(pair, probability * (-np.expm1(-interest * time) / interest if interest else time))
    faults.add(
        "bad duration cells", example[(span == 0) & ~off], lambda row: table.word(row, f"the duration is 0. {INSTANT}")
    )
    span[span == 0] = 1.0
    paid = np.bincount(pair, probability * np.where(probability > 0, table.payoff, 0.0))
    return probability * np.exp(-interest * time) / span[pair], paid / span
