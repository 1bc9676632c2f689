"""Where a stored model can go and where it can stay, whatever the size of the probabilities."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.model.strong import UNLIMITED, Search, search
from mdpkit.runtime.hardware import short_loop
from mdpkit.runtime.jit import ONE, Array, Ints, as_unsigned, frozen, kernel, signed_int, unsigned
from mdpkit.runtime.memory import empty

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Only speed rests on these.
_FIRST_BUDGET = 32  # entries that a search for a small end component may read
_PLAIN_ROUNDS = 3  # of the search for sure ways, before it pays to find the end components

_STALE, _STACKED, _POSTPONED = 0, 1, 2  # a state has lost a pair since it was searched; it is in one of two lists


class Components(NamedTuple):
    label: Ints
    """Of each state's component, from 0 up; or -1 if it is in none."""
    inner: Array
    """Whether each pair stays within its state's component."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(self.label.max()) + 1


class Backwards:
    """Searches from some goals against the direction of the allowed pairs. Sets of states and pairs are masks."""

    def __init__(self, mdp: MDP, allowed: Array) -> None:
        self.mdp, self.allowed = mdp, allowed
        kind = mdp.rows.first.dtype
        cursor = np.zeros(mdp.n_states, kind)
        self.owner = empty(mdp.n_pairs, np.uint32)
        _list_sources(*_graph(mdp), allowed, cursor, empty(0, kind), self.owner)
        first = offsets(cursor).astype(kind)
        self.sources = first, empty(int(first[-1]), kind)
        """The pairs that lead to each state, as offsets into a list."""
        _list_sources(*_graph(mdp), allowed, first[:-1].copy(), self.sources[1], self.owner)

    def counts(self, pairs: Array) -> Ints:
        """How many of these each state has."""
        return np.bincount(self.owner[pairs], minlength=self.mdp.n_states)

    def distances(self, goals: Array, pairs: Array | None = None) -> Ints:
        """The fewest steps in which these pairs may reach a goal; -1 where there is no way."""
        unused = (self.allowed if pairs is None else pairs).copy()
        return self._spread(goals, unused, self.owner, np.ones(self.mdp.n_states, np.int64))

    def forced(self, goals: Array, pairs: Array) -> tuple[Array, Array]:
        """The states from which every policy of these pairs may reach a goal, and the pairs that lead to none such."""
        safe = pairs.copy()
        return self._spread(goals, safe, self.owner, self.counts(pairs)) >= 0, safe

    def surely(self, goals: Array) -> tuple[Ints, Array]:
        """The pairs after which some policy is sure to reach a goal, preceded by the `distances` along them."""
        safe, lost = self.allowed & ~goals[self.owner], np.zeros(self.mdp.n_states, bool)
        for round_ in itertools.count():
            distance = self.distances(goals, safe)
            if np.array_equal(distance < 0, lost):
                break
            lost, safe = (self.forced if round_ < _PLAIN_ROUNDS else self._forced_or_trapped)(distance < 0, safe)
        return distance, safe

    def _forced_or_trapped(self, goals: Array, pairs: Array) -> tuple[Array, Array]:
        """As `forced`, where staying for ever is no escape: one state of each end component answers for its exits."""
        label, inner = end_components(self.mdp, pairs)
        members = np.flatnonzero(label >= 0)
        leader = np.arange(self.mdp.n_states, dtype=np.uint32)
        leader[members] = members[np.unique(label[members], return_index=True)[1]][label[members]]
        leads = leader == np.arange(self.mdp.n_states)
        owner = np.where(inner, self.owner, leader[self.owner])
        needed = np.where(leads, np.bincount(owner[pairs & ~inner], minlength=len(leads)), 1)
        lost = self._spread(goals, pairs & ~(inner & leads[self.owner]), owner, needed) >= 0
        return self.forced(lost, pairs)

    def _spread(self, goals: Array, unused: Array, owner: Ints, needed: Ints) -> Ints:
        distance = goals.astype(np.int32) - 1
        _spread(*self.sources, owner, unused, needed, distance, empty(len(goals) + 1, np.uint32))
        return distance


def end_components(mdp: MDP, allowed: Array) -> Components:
    """The largest sets of states in which the allowed pairs can keep the process for ever, and reach each member."""
    n, pairs = mdp.n_states, np.flatnonzero(allowed)
    label, inner = np.full(n, -1), allowed.copy()
    if not len(pairs):
        return Components(label, inner)
    back = Backwards(mdp, allowed)
    left = back.counts(allowed)
    rows = mdp.rows.take(pairs)
    targets = rows.successor.copy()  # in which an entry that does not count leads back to its own state
    if not rows.probability.all():
        impossible = np.flatnonzero(rows.probability == 0)
        targets[impossible] = back.owner[pairs[rows.row_at(impossible)]]
    first = np.zeros(mdp.n_pairs + 1, mdp.rows.first.dtype)
    first[pairs + 1] = rows.lengths()
    np.cumsum(first, out=first)
    by_state = first.take(mdp.first_pair)
    graph = Search.of(by_state[:-1], by_state[1:], frozen(targets))
    lists = np.zeros((n, 3), bool), empty(n, np.uint32), np.arange(n, dtype=np.uint32)
    _drop_leaving_pairs(graph, targets, first, *back.sources, back.owner, inner, left, *lists)
    members = np.flatnonzero(left).astype(np.uint32)
    search(graph, members, UNLIMITED, UNLIMITED)
    label[members] = np.unique(graph.rank[members], return_inverse=True)[1]
    return Components(label, inner)


def closed_classes(mdp: MDP, allowed: Array) -> Ints:
    """A label for the states of each set that the allowed pairs connect and never leave; -1 for the other states."""
    return closed_classes_in(_state_graph(mdp, allowed))


def closed_classes_in(graph: "csr_array[np.float64]") -> Ints:
    """The same for a square matrix, whose every stored entry is an edge."""
    label = _strong_components(graph)
    source = np.repeat(label, np.diff(graph.indptr))
    leaky = np.zeros(label.max() + 1, bool)
    leaky[source[source != label[graph.indices]]] = True
    return np.where(leaky[label], -1, label)


def reaching(mdp: MDP, goals: Array) -> Array:
    """Whether each state can get to a goal."""
    reached = goals.copy()
    extend_reach(mdp, reached, 1)
    if extend_reach(mdp, reached, -1) == mdp.n_states:  # as is often so, which spares the transposing
        return reached
    return Backwards(mdp, np.repeat(~reached, np.diff(mdp.first_pair))).distances(reached) >= 0


def may_never_end(mdp: MDP, pairs: Ints) -> bool:
    """Whether a policy that takes these pairs may miss the terminal states, from the start or else from any state."""
    back = Backwards(mdp, np.bincount(pairs.astype(np.int64), minlength=mdp.n_pairs) > 0)
    stuck = back.distances(mdp.terminal) < 0
    return bool(stuck.any() and (mdp.start is None or (back.distances(stuck)[mdp.start > 0] >= 0).any()))


def extend_reach(mdp: MDP, reached: Array, step: int, *, any_entry: bool = False) -> int:
    """Go once through the states, up or down, and mark those that lead to a marked one. Counts all that are marked.

    With `any_entry`, one of probability 0 leads somewhere too, so that the probabilities need not be read.
    """
    begin, end = (0, mdp.n_states) if step > 0 else (mdp.n_states - 1, -1)
    first_pair, first, successor, probability = _graph(mdp)
    return _reach(begin, end, step, first_pair, first, successor, None if any_entry else probability, reached)


def ways_down(mdp: MDP, allowed: Array, distance: Ints) -> Ints:
    """Of the allowed pairs that may lessen a state's distance, the one expected to leave the least; else -1."""
    way = np.full(mdp.n_states, -1)
    _choose_ways(*_graph(mdp), allowed, distance, way)
    return way


def ways_to(mdp: MDP, allowed: Array, goals: Array) -> Ints:
    """The same for the distance to some goals."""
    return ways_down(mdp, allowed, Backwards(mdp, allowed).distances(goals))


def _graph(mdp: MDP) -> tuple[Ints, Ints, Ints, Array]:
    return as_unsigned(mdp.first_pair), mdp.rows.first, mdp.rows.successor, mdp.rows.probability


def _state_graph(mdp: MDP, allowed: Array) -> "csr_array[np.float64]":
    """With an edge wherever some allowed pair may lead."""
    from scipy.sparse import csr_array

    n, first = mdp.n_states, np.zeros(mdp.n_states + 1, np.int32)
    successor = np.empty(int(mdp.rows.lengths()[allowed].sum()), np.int32)
    _merge_actions(as_unsigned(mdp.first_pair), mdp.rows, allowed, np.full(n, -1), first, successor)
    return csr_array((np.ones(first[-1]), successor[: first[-1]], first), shape=(n, n))


def _strong_components(graph: "csr_array[np.float64]") -> Ints:
    from scipy.sparse import csgraph  # SciPy is slow to import

    return csgraph.connected_components(graph, connection="strong")[1].astype(np.int64)


@kernel
def _drop_leaving_pairs(
    graph: Search,
    targets: Ints,
    first: Ints,
    first_source: Ints,
    sources: Ints,
    owner: Ints,
    alive: Array,
    left: Ints,
    marks: Array,
    stack: Ints,
    later: Ints,
) -> None:
    """Drop each pair that may leave its strongly connected component, until none does. `left` counts a state's pairs.

    Any part that breaks off holds a state that has lost a pair. Short searches from those find the small parts, so a
    search of everything is needed only for the large ones (after Chatterjee and Henzinger, 2011).
    """
    rank, order = graph.rank, graph.order
    stacked, postponed, budget, wasted, helped = 0, len(later), _FIRST_BUDGET // 2, 0, False
    while stacked or postponed:
        if stacked:
            stacked -= 1
            roots, limit = stack[stacked : stacked + 1], budget if wasted < len(later) else 0
            marks[roots[0], _STACKED] = False
            if not (marks[roots[0], _STALE] and left[roots[0]]):
                continue
        else:
            roots, limit = later[:postponed], UNLIMITED
            for root in roots:
                marks[root, _POSTPONED] = False
            budget *= 1 if helped else 2
            postponed, wasted, helped = 0, 0, False
        found, _, complete = search(graph, roots, limit, signed_int(UNLIMITED))
        helped |= complete and limit < UNLIMITED
        if not complete:
            wasted += limit
            if not marks[roots[0], _POSTPONED]:
                marks[roots[0], _POSTPONED], later[postponed] = True, roots[0]
                postponed += 1
        for i in range(found):
            marks[order[i], _STALE] = False
        done = 0
        while done < found:
            state = order[done]
            done += 1
            for i in range(first_source[state], first_source[state + ONE]):
                pair = sources[i]
                source = owner[pair]
                if not alive[pair] or (rank[source] == rank[state] and left[state]):
                    continue
                alive[pair], marks[source, _STALE] = False, True
                for k in range(first[pair], first[pair + ONE]):
                    targets[k] = source
                left[source] -= 1
                if not left[source]:
                    order[found] = source
                    found += 1
                elif not marks[source, _STACKED]:
                    marks[source, _STACKED], stack[stacked] = True, source
                    stacked += 1
        for i in range(found):
            rank[order[i]] = 0


@kernel
def _list_sources(
    first_pair: Ints,
    first: Ints,
    successor: Ints,
    chance: Array,
    allowed: Array,
    cursor: Ints,
    pairs: Ints,
    owner: Ints,
) -> None:
    """Count them in `cursor`, and list them if there is room."""
    for state in range(unsigned(len(cursor))):
        for pair in range(first_pair[state], first_pair[state + ONE]):
            short_loop()
            owner[pair] = state
            if allowed[pair]:
                for k in range(first[pair], first[pair + ONE]):
                    if chance[k] > 0:
                        if len(pairs):
                            pairs[cursor[successor[k]]] = pair
                        cursor[successor[k]] += 1


@kernel
def _merge_actions(first_pair: Ints, rows: Rows, allowed: Array, latest: Ints, new_first: Ints, edges: Ints) -> None:
    first, successor, probability = rows
    count = 0
    for state in range(len(latest)):
        for pair in range(first_pair[state], first_pair[state + 1]):
            if allowed[pair]:
                for k in range(first[pair], first[pair + ONE]):
                    if probability[k] > 0 and latest[successor[k]] != state:
                        latest[successor[k]], edges[count] = state, successor[k]
                        count += 1
        new_first[state + 1] = count


@kernel
def _reach(
    begin: int, end: int, step: int, first_pair: Ints, first: Ints, successor: Ints, chance: Array | None, reached: Ints
) -> int:
    count = 0
    for state in range(begin, end, step):
        k, stop = unsigned(first[first_pair[state]]), unsigned(first[first_pair[state + 1]])
        found = reached[state]
        while k < stop and not found:
            found = reached[successor[k]] and (chance is None or chance[k] > 0)
            k += ONE
        reached[state] = found
        count += found
    return count


@kernel
def _spread(first: Ints, pairs: Ints, owner: Ints, unused: Array, needed: Ints, distance: Ints, queue: Ints) -> None:
    """A state joins those with a distance once the `needed` number of its pairs may lead to them."""
    found = done = 0
    for state in range(len(distance)):
        queue[unsigned(found)] = state
        found += distance[unsigned(state)] == 0
    while done < found:
        reached = queue[unsigned(done)]
        done += 1
        for k in range(first[reached], first[reached + ONE]):
            if unused[pairs[k]]:
                unused[pairs[k]], source = False, owner[pairs[k]]
                needed[source] -= 1
                if needed[source] == 0 and distance[source] < 0:
                    distance[source], queue[unsigned(found)] = distance[reached] + 1, source
                    found += 1


@kernel
def _choose_ways(
    first_pair: Ints, first: Ints, successor: Ints, probability: Array, allowed: Array, distance: Ints, way: Ints
) -> None:
    for state in range(len(way)):
        if distance[state] <= 0:
            continue
        least = np.inf
        for pair in range(first_pair[state], first_pair[state + 1]):
            expected, nearer = 0.0, False
            for k in range(first[pair], first[pair + ONE]):
                expected += probability[k] * distance[successor[k]]
                nearer |= probability[k] > 0 and 0 <= distance[successor[k]] < distance[state]
            if allowed[pair] and nearer and expected < least:
                least, way[state] = expected, signed_int(pair)
