"""Optimising Gauss-Seidel sweeps."""

import math
from typing import NamedTuple

import numpy as np

from mdpkit.bellman.rules.rule import Rule, newton_step
from mdpkit.bellman.storage.stored.ordering import Ordering
from mdpkit.bellman.storage.stored.partition import Partition, direction, through
from mdpkit.bellman.vectors import WORK_PER_ENTRY
from mdpkit.model.mdp import MDP
from mdpkit.runtime.hardware import AHEAD, CACHE_LINE, prefetch, short_loop
from mdpkit.runtime.jit import ONE, Array, Floats, Ints, as_unsigned, frozen, inlined, kernel, signed_int, unsigned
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
    partition, n, size = ordering.partition, len(v), _BYTES_PER_ENTRY * (mdp.n_transitions + mdp.n_pairs)
    model = as_unsigned(mdp.first_pair), *mdp.rows, mdp.reward
    blocks = Blocks(n, WORK_PER_ENTRY * n, partition.threads)
    sweep, *extras = (_sweep,) if rule is None else (_sweep_by_rule, rule, empty(mdp.n_pairs), empty(mdp.n_pairs))
    old = empty(n) if partition.coupled and partition.parts > 1 else None
    # News crosses one tile a pass. It has far to go from a lower bound, or once the states have been put in order.
    far = not terms.threshold or (ordering.scattered and ordering.gathered is None)
    trips = math.isqrt(partition.parts) if far else 1

    def there_and_back(order: Ints | None, place: Ints | None, model: Arrays, seeds: Array, v: Floats) -> None:
        for step in (1, -1) * trips:
            if old is not None:
                blocks.run(_copy, v, old)
            for run in (partition.on_parts, partition.on_border)[::step]:
                run(sweep, step, partition.cuts, order, place, model, terms, seeds, v, old, *extras)

    if ordering.scattered and ordering.gathered is None and fits(_ROOM_FOR_COPY * size):
        ordering.gathered = _gathered(mdp, model, partition)
    if ordering.gathered is None:
        there_and_back(partition.order, partition.place, model, seeds.copy(), v)
        return v
    by_place, seeds_by_place = empty(n), empty(n, bool)
    blocks.run(_to_places, partition.order, v, seeds, by_place, seeds_by_place)
    there_and_back(None, None, ordering.gathered, seeds_by_place, by_place)
    blocks.run(_from_places, partition.place, by_place, v)
    return v


def _gathered(mdp: MDP, model: Arrays, partition: Partition) -> Arrays:
    """The model's arrays, with its states renumbered by place."""
    sizes = partition.on_all(_measure, partition.cuts, partition.order, *model[:2])
    copy = tuple(empty(len(array), array.dtype) for array in model)
    copy[0][-1], copy[1][-1] = mdp.n_pairs, mdp.n_transitions  # where the last state and the last row end
    before = np.cumsum([(0, 0), *sizes], axis=0, dtype=np.uint64)
    partition.on_all(_gather, partition.cuts, before, partition.order, partition.place, model, copy)
    return tuple(map(frozen, copy))


@kernel
def _copy(begin: int, end: int, v: Floats, out: Floats) -> None:
    for i in range(unsigned(begin), unsigned(end)):
        out[i] = v[i]


@kernel
def _to_places(begin: int, end: int, order: Ints, v: Floats, seeds: Array, new_v: Floats, new_seeds: Array) -> None:
    for i in range(unsigned(begin), unsigned(end)):
        new_v[i], new_seeds[i] = v[order[i]], seeds[order[i]]


@kernel
def _from_places(begin: int, end: int, place: Ints, by_place: Floats, v: Floats) -> None:
    for state in range(unsigned(begin), unsigned(end)):
        v[state] = by_place[place[state]]


@kernel
def _measure(part: int, _: int, cuts: Ints, order: Ints, first_pair: Ints, first: Ints) -> tuple[int, int]:
    """A part's pairs and transitions."""
    pairs = entries = unsigned(0)
    for i in range(unsigned(cuts[part]), unsigned(cuts[part + 1])):
        own, others = first_pair[order[i]], first_pair[order[i] + ONE]
        pairs += others - own
        entries += first[others] - first[own]
    return pairs, entries


@kernel
def _gather(part: int, _: int, cuts: Ints, before: Ints, order: Ints, place: Ints, model: Arrays, copy: Arrays) -> None:
    first_pair, first, successor, probability, reward = model
    new_first_pair, new_first, new_successor, new_probability, new_reward = copy
    pairs, entries, end = before[part, 0], before[part, 1], unsigned(cuts[part + 1])
    for i in range(unsigned(cuts[part]), end):
        if i + unsigned(2 * _STATES_AHEAD) < end:  # in two stages, since one address is read from the other
            prefetch(first, first_pair[order[i + unsigned(2 * _STATES_AHEAD)]])
            prefetch(reward, first_pair[order[i + unsigned(2 * _STATES_AHEAD)]])
            coming = order[i + unsigned(_STATES_AHEAD)]
            for k in range(first[first_pair[coming]], first[first_pair[coming + ONE]], unsigned(CACHE_LINE)):
                short_loop()
                prefetch(successor, k)
                prefetch(probability, k)
        own, others = first_pair[order[i]], first_pair[order[i] + ONE]
        new_first_pair[i], pair_shift, shift = pairs, pairs - own, entries - first[own]
        pairs, entries = others + pair_shift, first[others] + shift
        for pair in range(own, others):
            short_loop()
            new_first[pair + pair_shift], new_reward[pair + pair_shift] = first[pair] + shift, reward[pair]
        for k in range(first[own], first[others]):
            short_loop()
            new_successor[k + shift], new_probability[k + shift] = place[successor[k]], probability[k]


@inlined
def _seen(state: int, place: Ints | None, begin: int, size: int, v: Floats, old: Floats | None) -> float:
    """A state's value, as a part sees it. Were it to see what other threads are writing, results would not repeat."""
    if old is None:
        return v[state]  # type: ignore[no-any-return]
    return (v if through(place, state) - begin < size else old)[state]  # type: ignore[no-any-return]


@kernel
def _sweep(
    part: int,
    _: int,
    step: int,
    cuts: Ints,
    order: Ints | None,
    place: Ints | None,
    model: Arrays,
    terms: Terms,
    seeds: Array,
    v: Floats,
    old: Floats | None,
) -> None:
    """Optimise the states one after another, with each action's self-loop divided out."""
    first_pair, first, successor, probability, reward = model
    discount, bonus, inertia, threshold = terms
    ahead = signed_int(AHEAD) * step * direction(order, cuts[part], cuts[part + 1])
    reach = _REACH
    begin, size = unsigned(cuts[part]), unsigned(cuts[part + 1] - cuts[part])
    for i in range(size):
        state = through(order, begin + i if step > 0 else begin + size - ONE - i)
        reach = _REACH if seeds[state] else reach - 1
        if reach < 0 or first_pair[state] == first_pair[state + ONE]:
            continue
        best, before = -math.inf, v[state]
        v[state] = 0.0  # so that `move` leaves the self-loop out
        extra = bonus + inertia * before
        for pair in range(first_pair[state], first_pair[state + ONE]):
            stay = move = 0.0
            k, stop = unsigned(first[pair]), unsigned(first[pair + ONE])
            prefetch(probability, signed_int(k) + ahead)
            prefetch(successor, signed_int(k) + ahead)
            while True:
                short_loop()
                move += probability[k] * _seen(successor[k], place, begin, size, v, old)
                stay += probability[k] if successor[k] == state else 0.0
                k += ONE
                if k >= stop:
                    break
            q = (reward[pair] + extra + discount * move) * (1 / (1 + inertia - discount * stay))
            best = q if q > best else best
        v[state], seeds[state] = best, seeds[state] | (abs(best - before) > threshold)
        reach = _REACH if seeds[state] else reach


@kernel
def _sweep_by_rule(
    part: int,
    _: int,
    step: int,
    cuts: Ints,
    order: Ints | None,
    place: Ints | None,
    model: Arrays,
    terms: Terms,
    seeds: Array,
    v: Floats,
    old: Floats | None,
    rule: Rule,
    q: Floats,
    stay: Floats,
) -> None:
    """A rule's self-loops cannot be divided out, so each state takes a Newton step."""
    first_pair, first, successor, probability, reward = model
    reach = _REACH
    begin, size = unsigned(cuts[part]), unsigned(cuts[part + 1] - cuts[part])
    for i in range(size):
        state = through(order, begin + i if step > 0 else begin + size - ONE - i)
        own, others = first_pair[state], first_pair[state + ONE]
        reach = _REACH if seeds[state] else reach - 1
        if reach < 0 or own == others:
            continue
        for pair in range(own, others):
            q[pair], stay[pair] = reward[pair], 0.0
            for k in range(first[pair], first[pair + ONE]):
                q[pair] += terms.discount * probability[k] * _seen(successor[k], place, begin, size, v, old)
                stay[pair] += probability[k] * (successor[k] == state)
        change = newton_step(rule, q[own:others], stay[own:others], terms.discount, v[state])
        v[state] += change
        if abs(change) > terms.threshold:
            seeds[state], reach = True, _REACH
