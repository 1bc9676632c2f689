"""The loop that writes pairs into the arrays of a stored model, with repeated successors merged."""

from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.outcomes import Dynamics, walk
from mdpkit.compiler.primitives import PointIndex, conform, locate, shared, shared_with_users, state_at, write
from mdpkit.compiler.recording import Recorded
from mdpkit.runtime.jit import Array, Floats, Ints, kernel, unsigned
from mdpkit.runtime.rounding import UNIT, add_product

Filled = tuple[int, int, tuple[float, ...]]


class Piece(NamedTuple):
    """The pairs and transitions of some consecutive states."""

    state: Ints
    action: Array
    payoff: Floats
    length: Ints
    successor: Ints
    probability: Floats

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.state), len(self.successor)

    def part(self, begin: Any, end: Any) -> "Piece":
        """`begin` and `end` each count pairs and transitions."""
        return Piece(*(a[begin[0] : end[0]] for a in self[:4]), *(a[begin[1] : end[1]] for a in self[4:]))

    def copy_from(self, source: "Piece") -> None:
        for own, other in zip(self, source, strict=True):
            own[...] = other


@shared
def _add(so_far: tuple[Any, ...], mass: float, probability: float, state: Any, reward: float, place: Any) -> Any:
    """Past the end of the piece, entries are only counted."""
    entries, merged, varies, common, total, total_lost, size = so_far
    index, row, successors, probabilities, slot, lost = place
    j = locate(index, state)
    if j < 0:
        raise ValueError("an unknown state")
    k = slot[unsigned(j)]
    if (row <= k) & (k < min(entries, len(successors))) and successors[k] == j:
        probabilities[k], lost[k] = add_product(probabilities[k], lost[k], probability, 1.0)
        merged = True
    else:
        if entries < len(successors):
            successors[unsigned(entries)], probabilities[unsigned(entries)] = j, probability
            slot[unsigned(j)] = entries
        entries += 1
    if mass == 0:
        common = reward
    elif reward != common or varies:  # most payoffs do not depend on the outcome, and need no averaging
        if not varies:
            total = common * mass
            size = abs(common) * mass
            varies = True
        total, total_lost = add_product(total, total_lost, probability, reward)
        size += probability * abs(reward)
    return entries, merged, varies, common, total, total_lost, size


@shared_with_users
def fill(
    at: Ints, dynamics: Dynamics, index: Any, begin: int, end: int, piece: Piece, slot: Ints, lost: Floats
) -> Filled:
    """Write states into the piece.

    Returns the counts of pairs and transitions, or -1 if they do not fit, and the findings: the longest row, the
    largest error of a row's sum, how far that exceeds mere rounding, and the most payoff that cancelled in a mean.

    `slot[j]` is where successor j was last written, or rubbish. `lost`, all zeros between rows, keeps the rounding
    of merged probabilities.
    """
    pairs = entries = 0
    longest = mass_error = excess = cancelled = 0.0
    for i in range(begin, end):
        at[0] = i
        state = state_at(index, i, dynamics.like)
        for action in dynamics.actions(state, *dynamics.action_args):
            row = entries
            place = index, row, piece.successor, piece.probability, slot, lost
            found = walk(dynamics, state, action, _add, (entries, False, False, 0.0, 0.0, 0.0, 0.0), place)
            entries, merged, varies, common, total, total_lost, size = found.total
            if pairs == len(piece.state) or entries > len(piece.successor):
                return -1, -1, (0.0, 0.0, 0.0, 0.0)
            if merged:
                for entry in range(unsigned(row), unsigned(entries)):
                    piece.probability[entry] += lost[entry]
                    lost[entry] = 0.0
            mean = -np.inf
            if not found.forbidden:
                mean = (total + total_lost) / (found.mass + found.lost) if varies else common
                cancelled = max(cancelled, (size - abs(total)) / found.mass) if varies else cancelled
                error = abs(found.mass - 1 + found.lost) + UNIT
                length = float(entries - row)
                longest = max(longest, length)
                mass_error = max(mass_error, error)
                excess = max(excess, error - (length + 3) * UNIT)
            pair = unsigned(pairs)
            piece.state[pair] = i
            piece.payoff[pair] = dynamics.sign * mean
            piece.length[pair] = entries - row
            write(piece.action, pairs, conform(action, dynamics.like_action))
            pairs += 1
    return pairs, entries, (longest, mass_error, excess, cancelled)


@shared
def _recorded_pairs(state: int, recorded: Recorded) -> range:
    found = recorded.found_as[state]
    return range(recorded.first_pair[found], recorded.first_pair[found + 1])


@shared
def _recorded_outcomes(state: int, pair: int, recorded: Recorded) -> Any:
    for k in range(unsigned(recorded.first[pair]), unsigned(recorded.first[pair + 1])):
        yield recorded.chance[k], recorded.successor[k], recorded.payoff[k]


@kernel
def fill_recorded(
    at: Ints,
    recorded: Recorded,
    sign: float,
    tolerance: float,
    index: PointIndex,
    piece: Piece,
    slot: Ints,
    lost: Floats,
) -> Filled:
    """The same for what plain Python gave. States are positions, and actions are the numbers of the recorded pairs."""
    like = len(slot)
    dynamics = Dynamics(like, like, _recorded_pairs, (recorded,), _recorded_outcomes, (recorded,), sign, tolerance)
    return fill(at, dynamics, index, np.int64(0), len(slot), piece, slot, lost)  # type: ignore[no-any-return]
