"""Optimising Gauss-Seidel sweeps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mdpkit.bellman.rules.rule import Rule, newton_step
from mdpkit.bellman.storage.stored.ordering import Ordering
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import offsets
from mdpkit.runtime.hardware import CACHE_LINE, prefetch, short_loop
from mdpkit.runtime.jit import ONE, Array, Floats, Ints, as_signed, as_unsigned, frozen, kernel, unsigned
from mdpkit.runtime.memory import empty, fits
from mdpkit.runtime.threads import Blocks

# Only speed rests on these.
_REACH = 200  # states that a sweep goes on for, past the last one whose value moved
_STATES_AHEAD = 8  # whose rows are prefetched
_BYTES_PER_ENTRY = 12  # of a copy of the model, for each transition and each pair
_ROOM_FOR_COPY = 4  # times its size must be free

Arrays = tuple[Array, ...]
"""A model's first_pair, the three arrays of its rows, and its rewards."""


class Terms(NamedTuple):
    discount: float
    bonus: float
    """Added to every reward."""
    inertia: float
    """The weight of a state's old value, which keeps an undiscounted self-loop finite."""
    threshold: float
    """A value that moves by more makes its state a seed."""


def gauss_seidel(
    mdp: MDP, ordering: Ordering, v: Floats, seeds: Array, terms: Terms, rule: Rule | None = None
) -> Floats:
    """Through the states in order and back, keeping near the `seeds`. Overwrites v."""
    sweep = _sweep if rule is None else partial(_sweep_by_rule, rule, empty(mdp.n_pairs), empty(mdp.n_pairs))
    size = _BYTES_PER_ENTRY * (mdp.n_transitions + mdp.n_pairs)
    order, model = ordering.order, (as_unsigned(mdp.first_pair), *mdp.rows, mdp.reward)
    if ordering.scattered and ordering.gathered is None and fits(_ROOM_FOR_COPY * size):
        ordering.gathered = np.arange(len(order), dtype=order.dtype), _gathered(mdp, model, ordering)
    if ordering.gathered is None:
        _there_and_back(sweep, ordering, order, model, terms, seeds.copy(), v)
        return v
    by_place = v.take(as_signed(order))
    _there_and_back(sweep, ordering, *ordering.gathered, terms, seeds.take(as_signed(order)), by_place)
    return by_place.take(as_signed(ordering.place), out=v, mode="clip")  # the default mode would buffer


def _gathered(mdp: MDP, model: Arrays, ordering: Ordering) -> Arrays:
    """The model's arrays, with its states renumbered by place."""
    order = ordering.order
    pairs = as_unsigned(offsets(np.diff(mdp.first_pair).take(as_signed(order))).astype(np.int64))
    entries = as_unsigned(offsets(np.diff(mdp.rows.first.take(mdp.first_pair)).take(as_signed(order))))
    copy = pairs, *(empty(len(array), array.dtype) for array in model[1:])
    copy[1][-1] = mdp.n_transitions  # where the last row ends
    blocks = Blocks(len(order), mdp.n_transitions, 2 if ordering.threaded else 1)
    blocks.run(_gather, order, ordering.place, model, entries, copy)
    return tuple(map(frozen, copy))


def _there_and_back(one_way: Callable[..., None], ordering: Ordering, *arguments: Any) -> None:
    def sweep(part: int, step: int) -> None:
        low, high = ordering.cuts[part : part + 2]
        begin, end = (low, high) if step > 0 else (high - 1, low - 1)
        one_way(begin, end, step, *arguments)

    ordering.on_halves(sweep, 1)
    sweep(2, 1)
    sweep(2, -1)
    ordering.on_halves(sweep, -1)


@kernel
def _gather(begin: int, end: int, order: Ints, place: Ints, model: Arrays, entries_before: Ints, copy: Arrays) -> None:
    first_pair, first, successor, probability, reward = model
    pairs_before, new_first, new_successor, new_probability, new_reward = copy
    for i in range(unsigned(begin), unsigned(end)):
        if i + unsigned(2 * _STATES_AHEAD) < end:  # in two stages, since one address is read from the other
            prefetch(first, first_pair[order[i + unsigned(2 * _STATES_AHEAD)]])
            prefetch(reward, first_pair[order[i + unsigned(2 * _STATES_AHEAD)]])
            coming = order[i + unsigned(_STATES_AHEAD)]
            for k in range(first[first_pair[coming]], first[first_pair[coming + ONE]], unsigned(CACHE_LINE)):
                short_loop()
                prefetch(successor, k)
                prefetch(probability, k)
        own, others = first_pair[order[i]], first_pair[order[i] + ONE]
        pair_shift, shift = pairs_before[i] - own, unsigned(entries_before[i]) - first[own]
        for pair in range(own, others):
            short_loop()
            new_first[pair + pair_shift], new_reward[pair + pair_shift] = first[pair] + shift, reward[pair]
        for k in range(first[own], first[others]):
            short_loop()
            new_successor[k + shift], new_probability[k + shift] = place[successor[k]], probability[k]


@kernel
def _sweep(begin: int, end: int, step: int, order: Ints, model: Arrays, terms: Terms, seeds: Array, v: Floats) -> None:
    """Optimise the states one after another, with each action's self-loop divided out."""
    first_pair, first, successor, probability, reward = model
    discount, bonus, inertia, threshold = terms
    reach = _REACH
    for place in range(begin, end, step):
        state = unsigned(order[unsigned(place)])
        reach = _REACH if seeds[state] else reach - 1
        if reach < 0 or first_pair[state] == first_pair[state + ONE]:
            continue
        best, old = -math.inf, v[state]
        v[state] = 0.0  # so that `move` leaves the self-loop out
        extra = bonus + inertia * old
        for pair in range(first_pair[state], first_pair[state + ONE]):
            stay = move = 0.0
            k, stop = unsigned(first[pair]), unsigned(first[pair + ONE])
            while True:
                short_loop()
                move += probability[k] * v[successor[k]]
                stay += probability[k] * (successor[k] == state)
                k += ONE
                if k >= stop:
                    break
            q = (reward[pair] + extra + discount * move) * (1 / (1 + inertia - discount * stay))
            best = q if q > best else best
        v[state], seeds[state] = best, seeds[state] | (abs(best - old) > threshold)
        reach = _REACH if seeds[state] else reach


@kernel
def _sweep_by_rule(
    rule: Rule,
    q: Floats,
    stay: Floats,
    begin: int,
    end: int,
    step: int,
    order: Ints,
    model: Arrays,
    terms: Terms,
    seeds: Array,
    v: Floats,
) -> None:
    """A rule's self-loops cannot be divided out, so each state takes a Newton step."""
    first_pair, first, successor, probability, reward = model
    reach = _REACH
    for place in range(begin, end, step):
        state = unsigned(order[unsigned(place)])
        own, others = first_pair[state], first_pair[state + ONE]
        reach = _REACH if seeds[state] else reach - 1
        if reach < 0 or own == others:
            continue
        for pair in range(own, others):
            q[pair], stay[pair] = reward[pair], 0.0
            for k in range(first[pair], first[pair + ONE]):
                q[pair] += terms.discount * probability[k] * v[successor[k]]
                stay[pair] += probability[k] * (successor[k] == state)
        change = newton_step(rule, q[own:others], stay[own:others], terms.discount, v[state])
        v[state] += change
        if abs(change) > terms.threshold:
            seeds[state], reach = True, _REACH
