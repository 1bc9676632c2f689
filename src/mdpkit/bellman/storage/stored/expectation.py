"""E[v] over one row, which is where a solve spends most of its time."""

from typing import NamedTuple, cast

import numpy as np

from mdpkit.bellman.operator import Rounding
from mdpkit.model.mdp import MDP
from mdpkit.runtime.hardware import AHEAD, prefetch, short_loop
from mdpkit.runtime.jit import ONE, Floats, Ints, inlined, inlined_reordering, unsigned
from mdpkit.runtime.rounding import UNIT, add_product

_TWO, _THREE, _FOUR = (cast(int, np.uint64(n)) for n in (2, 3, 4))

_SHORTEST_RUN = 32  # consecutive successors from which a vectorised sum pays (speed)
_MOST_ROWS_AHEAD = 32  # that are prefetched (speed)
_COMPENSATED_DEPTH = 2  # roundings: a term's product, and the sum of the total and what it lost (soundness)


class SumMode(NamedTuple):
    """How to sum a row. In its place, None selects the quick way, whose kernels are compiled without these tests."""

    compensated: bool
    runs: bool
    """Whether to look for rows whose successors are consecutive."""


def sum_mode_of(mdp: MDP, *, compensated: bool = False) -> SumMode | None:
    runs = mdp.row_survey.ascending and mdp.n_transitions >= _SHORTEST_RUN * mdp.n_pairs
    return SumMode(compensated, runs) if compensated or runs else None


def rounding_of(mdp: MDP, sum_mode: SumMode | None) -> Rounding:
    """Compensated sums are worth a pass that finds the rows' exact sums."""
    longest, compensated = mdp.row_survey.longest, sum_mode is not None and sum_mode.compensated
    mass = mdp.rows.mass_error() if compensated else mdp.row_survey.mass_error + max(longest - 1, 0) * UNIT
    second_order = longest**2 * UNIT  # what compensated sums leave, in roundings
    mass += (second_order + 2 * mdp.extra_roundings) * UNIT
    return Rounding(depth(longest, sum_mode) + second_order, mass, mdp.largest_reward, mdp.cancelled_reward)


def depth(length: int, sum_mode: SumMode | None) -> int:
    """The most roundings that a term of a row passes through."""
    if sum_mode is None:
        return min(length, length // 4 + 4)  # one of four running sums, and then their total
    return _COMPENSATED_DEPTH if sum_mode.compensated else length


def rows_ahead(mdp: MDP) -> int:
    """How many rows make up about `AHEAD` entries."""
    return min(_MOST_ROWS_AHEAD, 1 + int(AHEAD) * mdp.n_pairs // (2 * mdp.n_transitions + 1))


@inlined
def expect(
    k: int, end: int, later: int | None, successor: Ints, probability: Floats, v: Floats, sum_mode: SumMode | None
) -> float:
    """Over the entries from k up to `end`, while those from `later` on are fetched."""
    if sum_mode is not None:
        compensated, runs = sum_mode
        if compensated:
            return _compensated(k, end, successor, probability, v)
        if runs and end - k >= _SHORTEST_RUN and unsigned(successor[end - ONE] - successor[k]) == end - ONE - k:
            return _over_run(k, end - k, unsigned(successor[k]), probability, v)
    a = b = c = d = 0.0  # four running sums hide the latency of addition, and beat the CPU's gather instructions
    start = k
    while k + _FOUR <= end:
        short_loop()
        _fetch(k - start, later, successor, probability)
        a += probability[k] * v[successor[k]]
        b += probability[k + ONE] * v[successor[k + ONE]]
        c += probability[k + _TWO] * v[successor[k + _TWO]]
        d += probability[k + _THREE] * v[successor[k + _THREE]]
        k += _FOUR
    _fetch(k - start, later, successor, probability)
    if k + _TWO <= end:
        a += probability[k] * v[successor[k]]
        b += probability[k + ONE] * v[successor[k + ONE]]
        k += _TWO
    if k < end:
        c += probability[k] * v[successor[k]]
    return (a + b) + (c + d)


@inlined
def _fetch(k: int, later: int | None, successor: Ints, probability: Floats) -> None:
    if later is not None:
        prefetch(probability, later + k)
        prefetch(successor, later + k)


@inlined
def _compensated(begin: int, end: int, successor: Ints, probability: Floats, v: Floats) -> float:
    total = lost = 0.0
    for k in range(begin, end):
        total, lost = add_product(total, lost, probability[k], v[successor[k]])
    return total + lost


@inlined_reordering
def _over_run(begin: int, length: int, first_state: int, probability: Floats, v: Floats) -> float:
    """Consecutive successors need no indices, and vectorise."""
    total = 0.0
    for k in range(length):
        total += probability[begin + k] * v[first_state + k]
    return total
