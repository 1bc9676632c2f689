"""Vector arithmetic on the CPU. Unlike BLAS it starts no threads of its own, so the bits never depend on them."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from mdpkit.bellman.operator import Notes, Range, Term
from mdpkit.model.enumerated import Enumerated
from mdpkit.runtime.jit import Array, Floats, exact_anywhere, kernel, reordering_kernel, unsigned
from mdpkit.runtime.memory import empty, require_room
from mdpkit.runtime.threads import Blocks

_BYTES_PER_STATE = 80  # of the vectors that every method needs

FEW_ACTIONS = 30
"""With more a state, a pass through them all in some order costs more than it saves."""

NOTHING_YET = (math.inf, -math.inf, 0.0)
"""A tally: the least and the greatest number seen, and a sum that turns NaN if any was not finite."""

Tally = tuple[float, float, float]


@exact_anywhere
def tallied(tally: Tally, x: float) -> Tally:
    low, high, check = tally
    return x if x < low else low, x if x > high else high, check + 0.0 * x


def range_of(tallies: Iterable[Tally]) -> Range:
    low, high, check = zip(*tallies, strict=True)
    return Range(min(low), max(high)) if sum(check) == 0 else Range(-math.inf, math.inf)


class HostSpace:
    def __init__(self, n: int, threads: int | None) -> None:
        self._n, self._threads = n, threads
        self._blocks = Blocks(n, n, threads)

    def without_first(self, count: int) -> "HostSpace":
        return HostSpace(self._n - count, self._threads)

    def combine(self, *terms: Term, plus: float = 0.0, out: Floats | None = None) -> Floats:
        out = empty(self._n) if out is None else out
        (a, x), (b, y), (c, z) = terms + ((0.0, terms[-1][1]),) * (3 - len(terms))  # padded for the one kernel
        self._blocks.run(_combine, float(a), x, float(b), y, float(c), z, plus, out)
        return out

    def dots(self, x: Floats, y: Floats) -> tuple[float, float]:
        across, square = zip(*self._blocks.run(_dots, x, y), strict=True)
        return sum(across), sum(square)

    def range_of_difference(self, x: Floats, y: Floats) -> Range:
        return range_of(self._blocks.run(_tally_difference, x, y))


class HostOperator:
    """What operators with their vectors in this process's memory share."""

    def __init__(self, model: Enumerated, threads: int | None, notes: Notes | None, leading: int = 0) -> None:
        """The `leading` states have no actions, but are not terminal: their values are set from outside."""
        require_room(_BYTES_PER_STATE * model.n_states, f"Solving for {model.n_states:,} states", "Try mk.lralp.")
        self.discount, self.space = model.discount, HostSpace(model.n_states, threads)
        self._terminals, self._worth = leading + np.flatnonzero(model.terminal[leading:]), model.terminal_reward
        self.notes = dataclasses.replace(notes) if notes else Notes()
        self.work = model.n_transitions
        self.few_actions = model.n_pairs <= FEW_ACTIONS * model.n_states
        self.has_terminals = len(self._terminals) > 0

    def vector(self, values: Floats | None) -> Floats:
        v = empty(len(self._worth))
        v[:] = 0 if values is None else values
        return self._pinned(v)

    def to_numpy(self, vector: Array) -> Array:
        return vector

    def shifted(self, v: Floats, shift: float) -> Floats:
        return self._pinned(self.space.combine((1, v), plus=shift))

    def _pinned(self, v: Floats) -> Floats:
        v[self._terminals] = self._worth[self._terminals]
        return v


@kernel
def _combine(
    begin: int, end: int, a: float, x: Floats, b: float, y: Floats, c: float, z: Floats, plus: float, out: Floats
) -> None:
    if out is x or out is y:  # told so, the compiler vectorises what it would take for a dangerous overlap
        own, other, weight = (a, y, b) if out is x else (b, x, a)
        for i in range(unsigned(begin), unsigned(end)):
            out[i] = own * out[i] + weight * other[i] + c * z[i] + plus
        return
    for i in range(unsigned(begin), unsigned(end)):
        out[i] = a * x[i] + b * y[i] + c * z[i] + plus


@reordering_kernel
def _dots(begin: int, end: int, x: Floats, y: Floats) -> tuple[float, float]:
    across = square = 0.0
    for i in range(unsigned(begin), unsigned(end)):
        across, square = across + x[i] * y[i], square + y[i] * y[i]
    return across, square


@kernel
def _tally_difference(begin: int, end: int, x: Floats, y: Floats) -> Tally:
    tally = NOTHING_YET
    for i in range(unsigned(begin), unsigned(end)):
        tally = tallied(tally, x[i] - y[i])
    return tally
