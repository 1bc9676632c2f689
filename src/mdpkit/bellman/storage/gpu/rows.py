"""A stored model's rows on the card."""

import numpy as np

from mdpkit.bellman.linear.polynomial import Step
from mdpkit.bellman.operator import Rounding, Vector
from mdpkit.bellman.storage.gpu.vectors import DeviceSpace
from mdpkit.bellman.storage.stored.backups import q_factors
from mdpkit.bellman.storage.stored.expectation import expect, rounding_of, sum_mode_of
from mdpkit.compiler.gpu.device import BEGIN, END
from mdpkit.compiler.primitives import shared
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows
from mdpkit.runtime.jit import ONE, Floats, Ints, as_unsigned, unsigned

_MOST_PADDING = 2.5  # the longest row over the average one, up to which a policy's rows are packed (speed)


def bytes_for_rows(mdp: MDP) -> float:
    """With one policy's rows, and each pair's reward and Q-factor."""
    rows = sum(array.nbytes for array in mdp.rows)
    return rows * (1 + _MOST_PADDING * mdp.n_states / max(mdp.n_pairs, mdp.n_states)) + 16 * mdp.n_pairs


class DeviceRows:
    def __init__(self, mdp: MDP, space: DeviceSpace) -> None:
        self._mdp, self._device = mdp, space.device
        self.first_pair, self.row_length = mdp.first_pair, mdp.n_transitions / max(mdp.n_pairs, 1)
        self._first_pair, self._reward, self._rows = self._device.put(
            (as_unsigned(mdp.first_pair), mdp.reward, mdp.rows)
        )
        self._sum_mode = sum_mode_of(mdp)
        self._rounding = rounding_of(mdp, self._sum_mode)

    def rounding(self) -> Rounding:
        return self._rounding

    def sharpen(self) -> None:
        self._sum_mode = sum_mode_of(self._mdp, compensated=True)
        self._rounding = rounding_of(self._mdp, self._sum_mode)

    def maximise(self, v: Vector, worth: Vector, out: Vector) -> Vector:
        q, policy = self._device.card.empty(self._mdp.n_pairs), self._device.card.empty(len(v), np.int32)
        self.q_factors(v, q)
        self._device.each(_best, len(v), BEGIN, self._first_pair, worth, q, out, policy)
        return policy

    def part_way(self, v: Vector) -> list[Vector]:
        return []

    def compact(self, policy: Vector) -> Vector:
        return policy

    def step_of(self, policy: Vector) -> Step:
        mdp, device, n = self._mdp, self._device, len(policy)
        chosen, longest = (self._first_pair, policy, self._rows), mdp.row_survey.longest
        if longest * mdp.n_pairs > _MOST_PADDING * mdp.n_transitions:
            return lambda *terms: device.each(_step_in_place, n, BEGIN, *chosen, *terms)
        successor, probability = (device.card.empty(longest * n, each.dtype) for each in self._rows[1:])
        device.each(_pack, n, BEGIN, *chosen, (longest,), successor, probability)
        return lambda *terms: device.each(_step, n, BEGIN, (longest,), successor, probability, *terms)

    def q_factors(self, v: Vector, q: Vector) -> None:
        terms = self._reward, float(self._mdp.discount), self._rows, self._sum_mode
        self._device.each(q_factors.py_func, len(q), BEGIN, END, *terms, v, q)  # type: ignore[attr-defined]

    def futures(self, x: Vector, q: Vector) -> None:
        self._device.each(_futures, len(q), BEGIN, self._rows, x, q)

    def pair_actions(self) -> tuple[Labels, Ints]:
        return self._mdp.action_labels, self._mdp.action_code


def _best(state: int, first_pair: Ints, worth: Floats, q: Floats, out: Floats, policy: Ints) -> None:
    own, others = first_pair[state], first_pair[state + 1]
    best, choice = (q[own], 0) if own < others else (worth[state], -1)
    for pair in range(own + ONE, others):
        if q[pair] > best:
            best, choice = q[pair], np.int64(pair - own)  # type: ignore[assignment]
    out[state], policy[state] = best, choice


def _futures(pair: int, rows: Rows, x: Floats, q: Floats) -> None:
    begin, end = unsigned(rows.first[pair]), unsigned(rows.first[pair + 1])
    q[pair] = expect(begin, end, None, rows.successor, rows.probability, x, None)


def _pack(
    state: int, first_pair: Ints, policy: Ints, rows: Rows, longest: tuple[int], successor: Ints, probability: Floats
) -> None:
    """The k-th entries of all states side by side, so that neighbouring threads read neighbouring memory."""
    begin, end = _entries(state, first_pair, policy, rows)
    for k in range(longest[0]):
        entry, slot = begin + unsigned(k), unsigned(k * len(policy) + state)
        successor[slot] = rows.successor[entry] if entry < end else unsigned(state)
        probability[slot] = rows.probability[entry] if entry < end else 0.0


@shared
def _entries(state: int, first_pair: Ints, policy: Ints, rows: Rows) -> tuple[int, int]:
    if policy[state] < 0:
        return unsigned(0), unsigned(0)
    pair = unsigned(first_pair[state]) + unsigned(policy[state])
    return unsigned(rows.first[pair]), unsigned(rows.first[pair + ONE])


def _step(
    state: int,
    longest: tuple[int],
    successor: Ints,
    probability: Floats,
    weight: float,
    y: Floats,
    factor: float,
    x: Floats,
    out: Floats,
) -> None:
    total = 0.0
    for k in range(longest[0]):
        slot = unsigned(k * len(out) + state)
        total += probability[slot] * x[successor[slot]]
    out[state] = factor * total + (weight * y[state] if weight else 0.0)


def _step_in_place(
    state: int,
    first_pair: Ints,
    policy: Ints,
    rows: Rows,
    weight: float,
    y: Floats,
    factor: float,
    x: Floats,
    out: Floats,
) -> None:
    begin, end = _entries(state, first_pair, policy, rows)
    out[state] = factor * expect(begin, end, None, rows.successor, rows.probability, x, None) + weight * y[state]
