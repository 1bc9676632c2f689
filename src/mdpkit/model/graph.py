"""Where a stored model can go and where it can stay, whatever the size of the probabilities."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.runtime.jit import ONE, Array, Ints, as_unsigned, kernel, signed_int, unsigned

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_DROPPED = -2  # the label of a state that has lost its own, once the pairs that lead to it are being dropped


class Components(NamedTuple):
    label: Ints
    """Of each state's component, from 0 up; or -1 if it is in none."""
    inner: Array
    """Whether each pair stays within its state's component."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(self.label.max()) + 1


def end_components(mdp: MDP, allowed: Array) -> Components:
    """The largest sets of states in which the allowed pairs can keep the process for ever, and reach each member."""
    graph, alive, loops = _graph(mdp), allowed.copy(), np.zeros(mdp.n_pairs, bool)
    _set_loops_aside(*graph, alive, loops)  # with them, a line of states would be split off one per round
    label, split, sources = np.where(mdp.terminal, -1, 0), False, None
    while alive.any():
        if _cut(*graph, label, alive) and alive.any():
            sources = sources or _sources(mdp, alive)
            _cascade(graph[0], *sources, label, alive, np.empty(mdp.n_states, np.int64))
        elif split:
            break
        label = np.where(label < 0, -1, _strong_components(_state_graph(mdp, alive)))
        split = True
    if not alive.any():
        label[:] = -1
    if loops.any():
        alone = np.unique(mdp.state_codes()[loops])
        alone = alone[label[alone] < 0]
        label[alone] = label.max() + 1 + np.arange(len(alone))
    label[label >= 0] = np.unique(label[label >= 0], return_inverse=True)[1]
    return Components(label, alive | loops)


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
    return _distances(mdp, np.repeat(~reached, np.diff(mdp.first_pair)), reached) >= 0


def extend_reach(mdp: MDP, reached: Array, step: int, *, any_entry: bool = False) -> int:
    """Go once through the states, up or down, and mark those that lead to a marked one. Counts all that are marked.

    With `any_entry`, one of probability 0 leads somewhere too, so that the probabilities need not be read.
    """
    begin, end = (0, mdp.n_states) if step > 0 else (mdp.n_states - 1, -1)
    first_pair, first, successor, probability = _graph(mdp)
    return _reach(begin, end, step, first_pair, first, successor, None if any_entry else probability, reached)


def ways_to(mdp: MDP, allowed: Array, goals: Array) -> Ints:
    """For each state, the allowed pair that is expected to end nearest to a goal, of those that may get nearer."""
    way = np.full(mdp.n_states, -1)
    _choose_ways(*_graph(mdp), allowed, _distances(mdp, allowed, goals), way)
    return way


def _distances(mdp: MDP, allowed: Array, goals: Array) -> Ints:
    """The fewest steps in which a goal can be reached; -1 where there is no way."""
    distance = np.where(goals, 0, -1)
    _spread(*_sources(mdp, allowed), distance, np.empty(mdp.n_states + 1, np.int64))
    return distance


def _graph(mdp: MDP) -> tuple[Ints, Ints, Ints, Array]:
    return as_unsigned(mdp.first_pair), mdp.rows.first, mdp.rows.successor, mdp.rows.probability


def _sources(mdp: MDP, allowed: Array) -> tuple[Ints, Ints, Ints]:
    """The allowed pairs that lead to each state, as offsets into a list; and the state of every pair."""
    cursor = np.zeros(mdp.n_states, np.int64)
    _list_sources(*mdp.rows, allowed, cursor, np.empty(0, np.int64))
    first = offsets(cursor).astype(np.int64)
    pairs = np.empty(first[-1], np.int64)
    _list_sources(*mdp.rows, allowed, first[:-1].copy(), pairs)
    return first, pairs, mdp.state_codes()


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
def _set_loops_aside(
    first_pair: Ints, first: Ints, successor: Ints, probability: Array, alive: Array, loops: Array
) -> None:
    for state in range(unsigned(len(first_pair) - 1)):
        for pair in range(first_pair[state], first_pair[state + ONE]):
            if alive[pair]:
                k = unsigned(first[pair])
                while k < first[pair + ONE] and (successor[k] == state or probability[k] == 0):
                    k += ONE
                loops[pair] = k == first[pair + ONE]
                alive[pair] = not loops[pair]


@kernel
def _cut(first_pair: Ints, first: Ints, successor: Ints, probability: Array, label: Ints, alive: Array) -> bool:
    """Drop the pairs that may leave their state's label, and then the label of a state without pairs."""
    changed = False
    for state in range(unsigned(len(label))):
        kept = False
        for pair in range(first_pair[state], first_pair[state + ONE]):
            k = unsigned(first[pair])
            while alive[pair] and k < first[pair + ONE]:
                if label[successor[k]] != label[state] and probability[k] > 0:
                    alive[pair], changed = False, True
                k += ONE
            kept |= alive[pair]
        if not kept and label[state] >= 0:
            label[state], changed = -1, True
    return changed


@kernel
def _cascade(first_pair: Ints, first: Ints, pairs: Ints, owner: Ints, label: Ints, alive: Array, stack: Ints) -> None:
    """Drop the pairs that lead to a state without a label, and so on."""
    for root in range(len(label)):
        depth, stack[0] = int(label[root] == -1), root
        while depth:
            depth -= 1
            state = stack[depth]
            label[state] = _DROPPED
            for pair in pairs[first[state] : first[state + 1]]:
                if alive[pair]:
                    alive[pair], source = False, owner[pair]
                    other = first_pair[source]
                    while other < first_pair[source + 1] and not alive[other]:
                        other += ONE
                    if other == first_pair[source + 1]:
                        label[source], stack[depth] = _DROPPED, source
                        depth += 1


@kernel
def _list_sources(first: Ints, successor: Ints, probability: Array, allowed: Array, cursor: Ints, pairs: Ints) -> None:
    """Count them in `cursor`, and list them if there is room."""
    for pair in range(len(allowed)):
        if allowed[pair]:
            for k in range(first[pair], first[pair + 1]):
                if probability[k] > 0:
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
def _spread(first: Ints, pairs: Ints, owner: Ints, distance: Ints, queue: Ints) -> None:
    found = done = 0
    for state in range(len(distance)):
        queue[found] = state
        found += distance[state] == 0
    while done < found:
        for pair in pairs[first[queue[done]] : first[queue[done] + 1]]:
            if distance[owner[pair]] < 0:
                distance[owner[pair]], queue[found], found = distance[queue[done]] + 1, owner[pair], found + 1
        done += 1


@kernel
def _choose_ways(
    first_pair: Ints, first: Ints, successor: Ints, probability: Array, allowed: Array, distance: Ints, way: Ints
) -> None:
    for state in range(len(way)):
        least = np.inf
        for pair in range(first_pair[state], first_pair[state + 1]):
            expected, nearer = 0.0, False
            for k in range(first[pair], first[pair + ONE]):
                expected += probability[k] * distance[successor[k]]
                nearer |= probability[k] > 0 and 0 <= distance[successor[k]] < distance[state]
            if allowed[pair] and nearer and expected < least:
                least, way[state] = expected, signed_int(pair)
