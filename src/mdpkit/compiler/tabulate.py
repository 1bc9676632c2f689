"""Write out a model's transitions as a stored model."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import actions_at, evenly_spread, outcomes_of
from mdpkit.compiler.primitives import checked_probability, conform, locate, state_at, write
from mdpkit.compiler.runner import Dynamics, Runner, run
from mdpkit.compiler.states import check_grid_fits, states_of
from mdpkit.errors import TooLargeError
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, RowSurvey, offsets
from mdpkit.model.terms import SUM_TOLERANCE, Start, Terminal, signed
from mdpkit.runtime.helpers import side_by_side
from mdpkit.runtime.jit import Array, Floats, Ints, unsigned
from mdpkit.runtime.memory import available_memory
from mdpkit.runtime.rounding import UNIT, add_product
from mdpkit.runtime.threads import Blocks

# Only speed and memory rest on these.
_SAMPLED_STATES = 24  # for an estimate of the size
_BYTES_PER_PAIR, _BYTES_PER_TRANSITION = 64, 12  # at the peak of building
_PIECE = 300_000  # outcomes that a thread writes at a time
_SPARE = 1.5  # room beyond an estimate
_SPARE_PAIRS, _SPARE_TRANSITIONS = 64, 1024  # further room, for estimates near 0
_GROWTH = 3  # of a piece that was too small
_WORK_PER_OUTCOME = 4  # in transitions of a stored backup


def tabulate(
    model: Model,
    *,
    max_states: int | None = None,
    terminal: Terminal | None = None,
    start: Start | None = None,
    normalize: bool | None = None,
    threads: int | None = None,
) -> MDP:
    """The model's grid, or all the states that can be reached from its start, as a stored model.

    Every outcome is checked, and repeated successors are merged. States made of ints are sorted, and others come in
    the order found. A model that is too large for the memory is refused with `ModelError` before it is stored.

    Args:
        model: The `Model`.
        max_states: The most states to list. By default a search stops at 10 million, or at 1 million if the model runs
            as plain Python, and a grid may have 2**31 - 1.
        terminal: Replaces the model's `terminal`.
        start: Replaces the model's `start`.
        normalize: Replaces the model's `normalize`.
        threads: The most threads to use; by default, one for each available core.

    Example:
        >>> mdp = mk.tabulate(mk.gallery.forest(ages=3))
        >>> mdp.n_states, mdp.n_pairs
        (3, 6)
    """
    if not isinstance(model, Model):
        raise TypeError(f"tabulate takes a Model, not a {type(model).__name__}.")
    given = {"terminal": terminal, "start": start, "normalize": normalize}
    model = model.replace(**{name: value for name, value in given.items() if value is not None})
    check_grid_fits(model, available_memory())
    states = states_of(model, max_states)
    return store(model, states, Size.of(model, states), available_memory(), threads)


class Size(NamedTuple):
    """Estimated totals."""

    pairs: float
    outcomes: float
    transitions: float

    @classmethod
    def of(cls, model: Model, states: Labels, span: range | None = None, count: int = _SAMPLED_STATES) -> "Size":
        """From one action in each of a few states."""
        span = range(len(states)) if span is None else span
        spread = evenly_spread(count)
        sample = states.listed(np.unique(span.start + (spread * len(span)).astype(np.int64))[: len(span)])
        totals = np.zeros(3)
        for turn, state in enumerate(sample):
            if actions := actions_at(model, state):
                outcomes = outcomes_of(model, state, actions[int(spread[-1 - turn] * len(actions))])
                distinct = {repr(outcome[1:2]) for outcome in outcomes if isinstance(outcome, tuple | list)}
                totals += len(actions) * np.array([1, len(outcomes), len(distinct)])
        return cls(*(totals * len(span) / max(len(sample), 1)).tolist())

    @property
    def bytes(self) -> float:
        return _BYTES_PER_PAIR * self.pairs + _BYTES_PER_TRANSITION * self.transitions

    def times(self, factor: float) -> "Size":
        return Size(*(count * factor for count in self))

    def blocks(self, n_states: int, threads: int | None) -> Blocks:
        return Blocks(n_states, int(_WORK_PER_OUTCOME * (self.outcomes + n_states)), threads)


def store(model: Model, states: Labels, size: Size, memory: float, threads: int | None) -> MDP:
    """Raises `TooLargeError` rather than take more than `memory` bytes."""
    check_fits(size.bytes, memory)

    def job(runner: Runner) -> MDP:
        runner.spend(size.outcomes)
        return store_dynamics(runner, runner.dynamics, states, runner.index(states), size, memory)

    return run(model, job, "tabulate", threads)


def check_fits(needed: float, memory: float) -> None:
    if needed > memory:
        raise TooLargeError(
            f"Storing this model takes about {needed / 1e9:.3g} GB, and {memory / 1e9:.3g} GB is available. "
            "solve and simulate take the Model itself, and need not store it."
        )


class _Piece(NamedTuple):
    """The pairs and transitions of some consecutive states."""

    state: Ints
    action: Array
    payoff: Floats
    length: Ints
    successor: Ints
    probability: Floats

    @classmethod
    def empty(cls, runner: Runner, size: Size, memory: float) -> "_Piece":
        check_fits(size.bytes / _SPARE, memory)  # pages that are never written take no memory
        pairs = int(size.pairs) + _SPARE_PAIRS
        entries = int(size.transitions) + _SPARE_TRANSITIONS
        return cls(
            state=np.empty(pairs, np.int64),
            action=runner.empty("action", pairs),
            payoff=np.empty(pairs),
            length=np.empty(pairs, np.int32),
            successor=np.empty(entries, np.int32),
            probability=np.empty(entries),
        )

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.state), len(self.successor)

    def part(self, begin: Any, end: Any) -> "_Piece":
        """`begin` and `end` each count pairs and transitions."""
        return _Piece(*(a[begin[0] : end[0]] for a in self[:4]), *(a[begin[1] : end[1]] for a in self[4:]))

    def copy_from(self, source: "_Piece") -> None:
        for own, other in zip(self, source, strict=True):
            own[...] = other


def store_dynamics(runner: Runner, dynamics: Dynamics, states: Labels, index: Any, size: Size, memory: float) -> MDP:
    model = runner.model
    draft = draft_dynamics(runner, dynamics, states, index, size, memory, range(len(states)))
    return assemble(
        draft, discount=model.discount, terminal=model.ends(), start=start_of(model), normalize=model.normalize
    )


def draft_dynamics(
    runner: Runner, dynamics: Dynamics, states: Labels, index: Any, size: Size, memory: float, span: range
) -> Draft:
    """Of a span of the states. Threads fill small pieces of their own, in waves, and then copy them to their place."""
    model = runner.model
    threads = size.blocks(len(span), runner.threads).threads
    sign, tolerance = signed(1.0, model.sense), sum_tolerance(model)
    waves = math.ceil((size.outcomes + len(span)) / (threads * _PIECE))
    cuts = np.unique(np.linspace(span.start, span.stop, waves * threads + 1).round().astype(int)).tolist()
    scratch = [_Piece.empty(runner, size.times(2 * _SPARE / max(len(cuts) - 1, 1)), math.inf) for _ in range(threads)]
    slots = [np.empty(len(states), np.uint32) for _ in scratch]
    lost = [np.zeros(piece.counts[1]) for piece in scratch]

    def fill(thread: int, begin: int, end: int) -> tuple[_Piece, tuple[float, ...]]:
        while True:
            piece = scratch[thread]
            arguments = dynamics, index, begin, end, sign, tolerance, piece, slots[thread], lost[thread]
            pairs, entries, found = runner.call(_fill, runner.blame_state(states), *arguments)
            if pairs >= 0:
                return piece.part((0, 0), (pairs, entries)), found
            scratch[thread] = _Piece.empty(runner, Size(piece.counts[0], 0, piece.counts[1]).times(_GROWTH), memory)
            lost[thread] = np.zeros(scratch[thread].counts[1])

    whole = _Piece.empty(runner, size.times(_SPARE), memory)
    filled = np.zeros(2, int)  # pairs and transitions
    worst = np.zeros(4)  # of the findings of `_fill`
    for wave in range(0, len(cuts) - 1, threads):
        ranges = itertools.pairwise(cuts[wave : wave + threads + 1])
        pieces, findings = zip(*side_by_side(fill, [(i, *cut) for i, cut in enumerate(ranges)]), strict=True)
        ends = np.cumsum([filled, *(piece.counts for piece in pieces)], axis=0)
        if (ends[-1] > whole.counts).any():
            before = whole
            whole = _Piece.empty(runner, Size(ends[-1, 0], 0, ends[-1, 1]).times(_SPARE), memory)
            whole.part((0, 0), filled).copy_from(before.part((0, 0), filled))
        side_by_side(_Piece.copy_from, [(whole.part(*ends[i : i + 2]), piece) for i, piece in enumerate(pieces)])
        filled = ends[-1]
        worst = np.max([worst, *findings], axis=0)

    whole = whole.part((0, 0), filled)
    actions, codes = runner.encode("action", whole.action, exact=False)
    rows = Rows.of(offsets(whole.length), whole.successor, whole.probability)
    longest, mass_error, excess, cancelled = worst.tolist()
    survey = RowSurvey(-1, int(longest), mass_error, excess > 0)
    return Draft(
        states,
        actions,
        whole.state,
        codes,
        rows,
        whole.payoff,
        model.sense,
        cancelled,
        survey,
        ends_if_idle=True,
        extra_roundings=1,
    )


def sum_tolerance(model: Model) -> float:
    """How far from 1 the probabilities of an action may sum."""
    return math.inf if model.normalize else SUM_TOLERANCE


def start_of(model: Model) -> dict[Any, float] | None:
    return None if model.start is None else dict(zip(*model.starts(), strict=True))


def _fill(
    at: Ints,
    dynamics: Dynamics,
    index: Any,
    begin: int,
    end: int,
    sign: float,
    tolerance: float,
    piece: _Piece,
    slot: Ints,
    lost: Floats,
) -> tuple[int, int, tuple[float, ...]]:
    """Write states into the piece.

    Returns the counts of pairs and transitions, or -1 if they do not fit, and the findings: the longest row, the
    largest error of a row's sum, how far that exceeds mere rounding, and the most payoff that cancelled in a mean.

    `slot[j]` is where successor j was last written, or rubbish. `lost`, all zeros between rows, keeps the rounding
    of merged probabilities.
    """
    pairs = entries = 0
    longest = mass_error = excess = cancelled = 0.0
    successors, probabilities = piece.successor, piece.probability
    for i in range(begin, end):
        at[0] = i
        state = state_at(index, i, dynamics.like)
        for action in dynamics.actions(state, *dynamics.action_args):
            if pairs == len(piece.state):
                return -1, -1, (0.0, 0.0, 0.0, 0.0)
            row = entries
            merged = forbidden = varies = False
            common = total = total_lost = mass = mass_lost = size = 0.0
            for chance, following, payoff in dynamics.transitions(state, action, *dynamics.extra):
                probability = checked_probability(chance, payoff, sign)
                if probability == 0:
                    continue
                reward = sign * float(payoff)
                if reward == -np.inf:
                    forbidden = True
                    continue
                j = locate(index, conform(following, dynamics.like))
                if j < 0:
                    raise ValueError("an unknown state")
                k = slot[unsigned(j)]
                if (row <= k) & (k < entries) and successors[k] == j:
                    probabilities[k], lost[k] = add_product(probabilities[k], lost[k], probability, 1.0)
                    merged = True
                elif entries == len(successors):
                    return -1, -1, (0.0, 0.0, 0.0, 0.0)
                else:
                    successors[unsigned(entries)], probabilities[unsigned(entries)] = j, probability
                    slot[unsigned(j)] = entries
                    entries += 1
                if mass == 0:
                    common = reward
                elif reward != common or varies:  # most payoffs do not depend on the outcome, and need no averaging
                    if not varies:
                        total = common * (mass + mass_lost)
                        size = abs(common) * mass
                        varies = True
                    total, total_lost = add_product(total, total_lost, probability, reward)
                    size += probability * abs(reward)
                mass, mass_lost = add_product(mass, mass_lost, probability, 1.0)
            if merged:
                for entry in range(unsigned(row), unsigned(entries)):
                    probabilities[entry] += lost[entry]
                    lost[entry] = 0.0
            mean = -np.inf
            if not forbidden:
                if not (mass > 0 and abs(mass - 1) < tolerance):
                    raise ValueError("bad probabilities")
                mean = (total + total_lost) / (mass + mass_lost) if varies else common
                cancelled = max(cancelled, (size - abs(total)) / mass) if varies else cancelled
                error = abs(mass - 1 + mass_lost) + UNIT
                length = float(entries - row)
                longest = max(longest, length)
                mass_error = max(mass_error, error)
                excess = max(excess, error - (length + 3) * UNIT)
            pair = unsigned(pairs)
            piece.state[pair] = i
            piece.payoff[pair] = sign * mean
            piece.length[pair] = entries - row
            write(piece.action, pairs, conform(action, dynamics.like_action))
            pairs += 1
    return pairs, entries, (longest, mass_error, excess, cancelled)
