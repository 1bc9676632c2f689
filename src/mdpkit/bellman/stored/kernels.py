"""The passes over a stored model's rows. Each takes a block of states, from `begin` up to `end`."""

import math

import numpy as np

from mdpkit.bellman.stored.pruning import Ceilings
from mdpkit.bellman.vectors import NOTHING_YET, Tally, tallied
from mdpkit.runtime.jit import ONE, Floats, Ints, inlined, kernel, unsigned
from mdpkit.runtime.rounding import add_product

TWO, THREE, FOUR = (np.uint64(n) for n in (2, 3, 4))

QUICK, CAREFUL, BLANK = range(3)
"""How a backup takes expectations: by `expect`, by `expect_carefully`, or not at all because v is 0."""

CAREFUL_DEPTH = 2
"""Of `expect_carefully`: a term's product, and the sum of the total and what it lost."""


def depth(length: int) -> int:
    """The most roundings that a term passes through in `expect`."""
    return min(length, length // 4 + 4)


@inlined
def expect(k: int, end: int, successor: Ints, probability: Floats, v: Floats) -> float:
    """E[v] over one row. Four running sums hide the latency of addition, and beat the CPU's gather instructions."""
    a = b = c = d = 0.0
    while k + FOUR <= end:
        a += probability[k] * v[successor[k]]
        b += probability[k + ONE] * v[successor[k + ONE]]
        c += probability[k + TWO] * v[successor[k + TWO]]
        d += probability[k + THREE] * v[successor[k + THREE]]
        k += FOUR  # type: ignore[assignment]
    if k + TWO <= end:
        a += probability[k] * v[successor[k]]
        b += probability[k + ONE] * v[successor[k + ONE]]
        k += TWO  # type: ignore[assignment]
    if k < end:
        c += probability[k] * v[successor[k]]
    return (a + b) + (c + d)


@inlined
def expect_carefully(begin: int, end: int, successor: Ints, probability: Floats, v: Floats) -> float:
    total = lost = 0.0
    for k in range(begin, end):
        total, lost = add_product(total, lost, probability[k], v[successor[k]])
    return total + lost


@inlined
def _future(pair: int, first: Ints, successor: Ints, probability: Floats, v: Floats, mode: int) -> float:
    low, high = unsigned(first[pair]), unsigned(first[pair + ONE])
    if mode == QUICK:
        return expect(low, high, successor, probability, v)
    return expect_carefully(low, high, successor, probability, v) if mode == CAREFUL else 0.0


@kernel
def backup(
    begin: int,
    end: int,
    first_pair: Ints,
    first: Ints,
    successor: Ints,
    probability: Floats,
    gain: Floats,
    terminal_gain: Floats,
    discount: float,
    mode: int,
    times: int,
    ceilings: Ceilings | None,
    v: Floats,
    out: Floats,
    policy: Ints,
) -> tuple[Tally, Tally]:
    """out ← Tv. With all states in one block, `times` may be any odd number: v and out then swap roles each time."""
    change = extent = NOTHING_YET
    for _ in range(times):
        change = extent = NOTHING_YET
        for state in range(unsigned(begin), unsigned(end)):
            own, others = first_pair[state], first_pair[state + ONE]
            best, choice = -math.inf, own
            if own == others:
                best, choice = terminal_gain[state], own - ONE
            elif ceilings is None:
                for pair in range(own, others):
                    q = gain[pair] + discount * _future(pair, first, successor, probability, v, mode)
                    if q > best:
                        best, choice = q, pair
            else:
                ceiling, known, rise, margin, last_policy = ceilings
                choice = incumbent = own + unsigned(last_policy[state])
                best = gain[choice] + discount * _future(choice, first, successor, probability, v, mode)
                ceiling[choice] = best + margin * abs(best) - rise
                for pair in range(own, others):
                    if pair != incumbent and (not known or ceiling[pair] + rise >= best):
                        q = gain[pair] + discount * _future(pair, first, successor, probability, v, mode)
                        ceiling[pair] = q + margin * abs(q) - rise
                        if q > best or (q == best and pair < choice):
                            best, choice = q, pair
            out[state], policy[state] = best, choice - own
            change, extent = tallied(change, best - v[state]), tallied(extent, best)
        v, out = out, v
    return change, extent


@kernel
def mass_error(begin: int, end: int, first: Ints, probability: Floats) -> float:
    """The most that the exact sum of one of these rows differs from 1."""
    worst = 0.0
    for row in range(begin, end):
        total, lost = -1.0, 0.0
        for k in range(first[row], first[row + 1]):
            total, lost = add_product(total, lost, probability[k], 1.0)
        worst = max(worst, abs(total + lost))
    return worst


@kernel
def relax(
    begin: int,
    end: int,
    step: int,
    first_pair: Ints,
    first: Ints,
    successor: Ints,
    probability: Floats,
    gain: Floats,
    discount: float,
    v: Floats,
) -> None:
    """Optimise the states in place, one after another, with each action's self-loop divided out."""
    for signed_state in range(begin, end, step):
        state = unsigned(signed_state)
        best = -math.inf
        for pair in range(first_pair[state], first_pair[state + ONE]):
            stay = move = 0.0
            for k in range(first[pair], first[pair + ONE]):
                if successor[k] == state:
                    stay += probability[k]
                else:
                    move += probability[k] * v[successor[k]]
            q = (gain[pair] + discount * move) * (1 / (1 - discount * stay))
            best = q if q > best else best
        if best > -math.inf:
            v[state] = best


@kernel
def follow(
    begin: int,
    end: int,
    first_pair: Ints,
    first: Ints,
    successor: Ints,
    probability: Floats,
    policy: Ints,
    held: Ints,
    low: Ints,
    high: Ints,
    stride: int,
    own_successor: Ints,
    own_probability: Floats,
) -> int:
    """Set `low` and `high` to a new policy's rows, copied `stride` apart unless that is 0. Counts the changes."""
    changed = 0
    for state in range(unsigned(begin), unsigned(end)):
        if policy[state] == held[state]:
            continue
        changed += 1
        held[state] = policy[state]
        pair = first_pair[state] + unsigned(policy[state])
        source = target = unsigned(first[pair])
        length = first[pair + ONE] - source
        if stride:
            target = state * unsigned(stride)
            for k in range(length):
                own_successor[target + k], own_probability[target + k] = successor[source + k], probability[source + k]
        low[state], high[state] = target, target + length
    return changed


@kernel
def sweep(
    begin: int,
    end: int,
    low: Ints,
    high: Ints,
    successor: Ints,
    probability: Floats,
    discount: float,
    times: int,
    rhs: Floats,
    x: Floats,
    out: Floats,
) -> Tally:
    """out ← rhs + αPx; `times` as in `backup`."""
    change = NOTHING_YET
    for _ in range(times):
        change = NOTHING_YET
        for state in range(unsigned(begin), unsigned(end)):
            future = expect(unsigned(low[state]), unsigned(high[state]), successor, probability, x)
            out[state] = new = rhs[state] + discount * future
            change = tallied(change, new - x[state])
        x, out = out, x
    return change


@kernel
def densify(low: Ints, high: Ints, successor: Ints, probability: Floats, discount: float, out: Floats) -> None:
    """Add -αP to a dense matrix."""
    for state in range(len(low)):
        for k in range(low[state], high[state]):
            out[state, successor[k]] -= discount * probability[k]
