"""Write out a model's transitions as a stored model."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import actions_at, outcomes_of
from mdpkit.compiler.primitives import conform, locate, state_at, write
from mdpkit.compiler.runner import Dynamics, Runner, run
from mdpkit.compiler.states import states_of
from mdpkit.errors import TooLargeError
from mdpkit.model.arguments import check_model
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, RowSurvey, offsets
from mdpkit.model.terms import LARGEST_PAYOFF, SUM_TOLERANCE, signed
from mdpkit.runtime.helpers import side_by_side
from mdpkit.runtime.jit import Array, Floats, Ints, unsigned
from mdpkit.runtime.memory import available_memory
from mdpkit.runtime.rounding import UNIT, add_product
from mdpkit.runtime.threads import Blocks

_SAMPLED_STATES = 24
_BYTES_PER_PAIR, _BYTES_PER_TRANSITION = 64, 12  # at the peak of building
_PIECE = 300_000  # outcomes
_SPARE = 1.5  # room beyond an estimate
_WORK_PER_OUTCOME = 4  # in transitions of a stored backup


def tabulate(
    model: Model,
    *,
    max_states: int | None = None,
    terminal: Any = None,
    start: Any = None,
    normalize: bool | None = None,
    threads: int | None = None,
) -> MDP:
    """The model's grid, or all the states that can be reached from its start, as a stored model.

    States made of ints are sorted, and others come in the order found. The search stops with `ModelError` at
    `max_states`: by default 10 million, or 1 million if the model runs as plain Python.
    """
    if not isinstance(model, Model):
        raise TypeError(f"tabulate takes a Model, not a {type(model).__name__}.")
    given = {"terminal": terminal, "start": start, "normalize": normalize}
    model = model.replace(**{name: value for name, value in given.items() if value is not None})
    states = states_of(model, max_states)
    return store(model, states, Size.of(model, states), available_memory(), threads)


class Size(NamedTuple):
    """Estimated totals."""

    pairs: float
    outcomes: float
    transitions: float

    @classmethod
    def of(cls, model: Model, states: Labels, span: range | None = None, count: int = _SAMPLED_STATES) -> "Size":
        """From a few states, spread by the golden ratio so as not to fall in step with a grid."""
        span = range(len(states)) if span is None else span
        spread = np.arange(0.5, count) * (math.sqrt(5) - 1) / 2 % 1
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
    _check_fits(size.bytes, memory)

    def job(runner: Runner) -> MDP:
        runner.spend(size.outcomes)
        return store_dynamics(runner, runner.dynamics, states, runner.index(states), size, memory)

    return run(model, job, "tabulate", threads)


def _check_fits(needed: float, memory: float) -> None:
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
        _check_fits(size.bytes / _SPARE, memory)  # pages that are never written take no memory
        pairs, entries = int(size.pairs) + 64, int(size.transitions) + 1024
        by_pair = np.empty(pairs, np.int64), runner.empty("action", pairs), np.empty(pairs), np.empty(pairs, np.int32)
        return cls(*by_pair, np.empty(entries, np.int32), np.empty(entries))

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.state), len(self.successor)

    def part(self, begin: Any, end: Any) -> "_Piece":
        return _Piece(*(a[begin[0] : end[0]] for a in self[:4]), *(a[begin[1] : end[1]] for a in self[4:]))

    def copy_from(self, source: "_Piece") -> None:
        for own, other in zip(self, source, strict=True):
            own[...] = other


def store_dynamics(runner: Runner, dynamics: Dynamics, states: Labels, index: Any, size: Size, memory: float) -> MDP:
    model, draft = runner.model, draft_dynamics(runner, dynamics, states, index, size, memory, range(len(states)))
    return assemble(
        draft, discount=model.discount, terminal=model.ends(), start=start_of(model), normalize=model.normalize
    )


def draft_dynamics(
    runner: Runner, dynamics: Dynamics, states: Labels, index: Any, size: Size, memory: float, span: range
) -> Draft:
    """Of a span of the states. Threads fill small pieces of their own, in waves, and then copy them to their place."""
    model, n, threads = runner.model, len(states), size.blocks(len(span), runner.threads).threads
    settings = signed(1.0, model.sense), math.inf if model.normalize else SUM_TOLERANCE
    waves = math.ceil((size.outcomes + len(span)) / (threads * _PIECE))
    cuts = np.unique(np.linspace(span.start, span.stop, waves * threads + 1).round().astype(int)).tolist()
    scratch = [_Piece.empty(runner, size.times(2 * _SPARE / max(len(cuts) - 1, 1)), math.inf) for _ in range(threads)]
    slots, lost = [np.empty(n, np.uint32) for _ in scratch], [np.zeros(piece.counts[1]) for piece in scratch]

    def fill(thread: int, begin: int, end: int) -> tuple[_Piece, tuple[float, ...]]:
        while True:
            piece = scratch[thread]
            arguments = dynamics, index, begin, end, *settings, piece, slots[thread], lost[thread]
            pairs, entries, found = runner.call(_fill, runner.blame_state(states), *arguments)
            if pairs >= 0:
                return piece.part((0, 0), (pairs, entries)), found
            scratch[thread] = _Piece.empty(runner, Size(piece.counts[0], 0, piece.counts[1]).times(3), memory)
            lost[thread] = np.zeros(scratch[thread].counts[1])

    whole, filled, worst = _Piece.empty(runner, size.times(_SPARE), memory), np.zeros(2, int), np.zeros(4)
    for wave in range(0, len(cuts) - 1, threads):
        ranges = itertools.pairwise(cuts[wave : wave + threads + 1])
        pieces, findings = zip(*side_by_side(fill, [(i, *cut) for i, cut in enumerate(ranges)]), strict=True)
        ends = np.cumsum([filled, *(piece.counts for piece in pieces)], axis=0)
        if (ends[-1] > whole.counts).any():
            whole, before = _Piece.empty(runner, Size(ends[-1, 0], 0, ends[-1, 1]).times(_SPARE), memory), whole
            whole.part((0, 0), filled).copy_from(before.part((0, 0), filled))
        side_by_side(_Piece.copy_from, [(whole.part(*ends[i : i + 2]), piece) for i, piece in enumerate(pieces)])
        filled, worst = ends[-1], np.max([worst, *findings], axis=0)

    whole = whole.part((0, 0), filled)
    actions, codes = runner.encode("action", whole.action, exact=False)
    rows = Rows.of(offsets(whole.length), whole.successor, whole.probability)
    longest, mass_error, excess, cancelled = worst.tolist()
    terms = whole.payoff, model.sense, cancelled, RowSurvey(-1, int(longest), mass_error, excess > 0)
    return Draft(states, actions, whole.state, codes, rows, *terms, ends_if_idle=True, extra_roundings=1)


def stored_with(
    model: Model | MDP, policy: Any, threads: int | None = None, *, undiscounted: bool = False
) -> tuple[MDP, Any]:
    """The model stored, and the policy with any params that it takes bound to it."""
    model = check_model(model, undiscounted=undiscounted)
    if isinstance(model, MDP):
        return model, policy
    if callable(policy) and (extra := model.extra_for(policy)):
        return tabulate(model, threads=threads), lambda state: policy(state, *extra)
    return tabulate(model, threads=threads), policy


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
    """Write states into the piece. Returns the counts, or -1 if they do not fit, and the findings of a `RowSurvey`
    with what cancelled.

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
            row, merged, forbidden, varies = entries, False, False, False
            common = total = total_lost = mass = mass_lost = size = 0.0
            for chance, following, payoff in dynamics.transitions(state, action, *dynamics.extra):
                probability, reward = float(chance), sign * payoff
                if probability == 0:
                    continue
                if reward == -np.inf and probability > 0:
                    forbidden = True
                    continue
                j = locate(index, conform(following, dynamics.like))
                if not (probability > 0 and j >= 0 and abs(reward) <= LARGEST_PAYOFF):
                    raise ValueError("a bad outcome")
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
                        total, size, varies = common * (mass + mass_lost), abs(common) * mass, True
                    total, total_lost = add_product(total, total_lost, probability, reward)
                    size += probability * abs(reward)
                mass, mass_lost = add_product(mass, mass_lost, probability, 1.0)
            if merged:
                for entry in range(unsigned(row), unsigned(entries)):
                    probabilities[entry], lost[entry] = probabilities[entry] + lost[entry], 0.0
            mean = -np.inf
            if not forbidden:
                if not (mass > 0 and abs(mass - 1) < tolerance):
                    raise ValueError("bad probabilities")
                mean = (total + total_lost) / (mass + mass_lost) if varies else common
                cancelled = max(cancelled, (size - abs(total)) / mass) if varies else cancelled
                error, length = abs(mass - 1 + mass_lost) + UNIT, float(entries - row)
                longest, mass_error = max(longest, length), max(mass_error, error)
                excess = max(excess, error - (length + 3) * UNIT)
            pair = unsigned(pairs)
            piece.state[pair], piece.payoff[pair], piece.length[pair] = i, sign * mean, entries - row
            write(piece.action, pairs, conform(action, dynamics.like_action))
            pairs += 1
    return pairs, entries, (longest, mass_error, excess, cancelled)
