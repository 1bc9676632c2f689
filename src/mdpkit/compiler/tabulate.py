"""Write out a model's transitions as a stored model."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import actions_at, evenly_spread, one_path
from mdpkit.compiler.filling import Piece, fill, fill_recorded
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import PointIndex
from mdpkit.compiler.recording import Recording
from mdpkit.compiler.runner import PlainRunner, Runner, run
from mdpkit.compiler.states import check_grid_fits, check_max_states, reachable
from mdpkit.compiler.steps import PATHS
from mdpkit.compiler.thinning import refuse_too_many_paths
from mdpkit.errors import TooLargeError
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.functions import Model, ThinnedModel
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, RowSurvey, offsets
from mdpkit.model.terms import Start, Terminal, signed, terminal_states
from mdpkit.runtime.helpers import side_by_side
from mdpkit.runtime.jit import Array, Floats, Ints, frozen
from mdpkit.runtime.memory import available_memory
from mdpkit.runtime.threads import Blocks, MirroredBlocks

# Only speed and memory rest on these.
_SAMPLED_STATES = 24  # for an estimate of the size
_BYTES_PER_PAIR, _BYTES_PER_TRANSITION = 64, 12  # at the peak of building
_RECORDED_BYTES = 32  # for each outcome of a model in plain Python, besides those
_PIECE = 300_000  # outcomes that a thread writes at a time
_SPARE = 1.5  # room beyond an estimate
_SPARE_PAIRS, _SPARE_TRANSITIONS = 64, 1024  # further room, for estimates near 0
_GROWTH = 3  # of a piece that was too small
WORK_PER_OUTCOME = 4  # in transitions of a stored backup

_ROUNDINGS_PER_STEP = 4  # a sum or two differences, a division and a product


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
    return Tabulation(model, max_states).stored(lambda _: available_memory(), threads)


class Size(NamedTuple):
    """Estimated totals."""

    pairs: float
    outcomes: float
    transitions: float

    @classmethod
    def of(cls, model: Model, states: Labels, span: range | None = None, count: int = _SAMPLED_STATES) -> "Size":
        """From one action in each of a few states, with the steps of a period multiplied out."""
        corners = 2**model.real_axes
        most = model.grid_size() if model.then and model.grid is not None else math.inf

        def row(actions: int, path: list[list[Any]]) -> tuple[float, float]:
            if isinstance(model, ThinnedModel):
                return PATHS * sum(map(len, path)), PATHS
            distinct = [len({repr(x[1:2]) for x in outcomes if isinstance(x, tuple | list)}) for outcomes in path]
            merged = min(math.prod(distinct) * corners, most)
            return math.prod(float(len(outcomes)) for outcomes in path) * corners, merged

        return cls._sampled(model, states, span, count, row)

    @classmethod
    def of_backup(cls, model: Model, states: Labels, count: int = _SAMPLED_STATES) -> "Size":
        """The same with the steps apart, as if there were as many states before each."""

        def row(actions: int, path: list[list[Any]]) -> tuple[float, float]:
            outcomes = len(path[0]) + sum(map(len, path[1:])) / actions
            return outcomes, outcomes

        return cls._sampled(model, states, None, count, row)

    @classmethod
    def _sampled(cls, model: Model, states: Labels, span: range | None, count: int, row: Callable[..., Any]) -> "Size":
        """`row` gives a pair's outcomes and transitions, from the number of actions and `one_path`."""
        span = range(len(states)) if span is None else span
        spread = evenly_spread(count)
        sample = states.listed(np.unique(span.start + (spread * len(span)).astype(np.int64))[: len(span)])
        totals = np.zeros(3)
        for turn, state in enumerate(sample):
            if actions := actions_at(model, state):
                path = one_path(model, state, actions[int(spread[-1 - turn] * len(actions))])
                totals += len(actions) * np.array([1, *row(len(actions), path)], float)
        return cls(*(totals * len(span) / max(len(sample), 1)).tolist())

    @property
    def bytes(self) -> float:
        return _BYTES_PER_PAIR * self.pairs + _BYTES_PER_TRANSITION * self.transitions

    def times(self, factor: float) -> "Size":
        return Size(*(count * factor for count in self))

    def blocks(self, n_states: int, threads: int | None) -> Blocks:
        return MirroredBlocks(n_states, int(WORK_PER_OUTCOME * (self.outcomes + n_states)), threads)


class Tabulation:
    """One attempt to store a model. It keeps the states, if it has found them, for whatever follows a refusal."""

    def __init__(self, model: Model, max_states: int | None) -> None:
        check_max_states(model, max_states)
        self._model, self._max_states = model, max_states
        self.states = None if model.grid is None else model.listed_grid()
        self._recording = Recording(model, self.states, max_states)

    def stored(self, allowance: Callable[[int], float], threads: int | None) -> MDP:
        """Raises `NoRoomError` rather than take more bytes than the `allowance` for so many states."""

        def job(runner: Runner) -> MDP:
            if isinstance(runner, PlainRunner):
                return self._recorded(runner, allowance)
            states = self.states = self.states or reachable(runner, self._max_states)
            size, memory = Size.of(self._model, states), allowance(len(states))
            check_fits(size.bytes, memory)
            return store_dynamics(runner, runner.dynamics, states, runner.index(states), size, memory)

        refuse_too_many_paths(self._model)
        return run(self._model, job, "tabulate", threads)

    def _recorded(self, runner: Runner, allowance: Callable[[int], float]) -> MDP:
        recording, announced = self._recording, 0.0
        runner.spend(len(self.states or ()))
        estimate = functools.cache(lambda: Size.of(self._model, self._model.listed_grid()))
        while not recording.advance(runner.dynamics):
            memory = allowance(len(recording.states))
            size = Size(recording.pairs, recording.outcomes, recording.outcomes)
            check_fits(size.bytes + _RECORDED_BYTES * size.outcomes, memory)
            if self._model.grid is not None:
                size = size.times(len(recording.states) / recording.done)
                if size.bytes > memory:  # judging by the first states, which may not be typical
                    check_fits(estimate().bytes, memory)
            runner.spend(max(size.outcomes - announced, 0))
            announced = max(size.outcomes, announced)
        runner.spend(max(recording.outcomes - announced, 0))

        states, actions, recorded = recording.finished()
        self.states, at = states, np.full(1, -1)
        piece = _empty_piece(np.empty((recording.pairs, 1), np.int64), recording.outcomes)
        index = PointIndex((0,), (len(states),), piece.action[:0], np.empty(0, np.int32))
        scratch = np.empty(len(states), np.uint32), np.zeros(recording.outcomes)
        try:
            terms = runner.dynamics.sign, runner.dynamics.tolerance
            pairs, entries, findings = fill_recorded(at, recorded, *terms, index, piece, *scratch)
        except ValueError:
            runner.blame_state(states)(int(at[0]))
            raise
        piece = piece.part((0, 0), (pairs, entries))
        codes = recorded.action[piece.action[:, 0]]
        return _assembled(self._model, _draft(self._model, states, actions, codes, piece, findings))


class NoRoomError(TooLargeError):
    """The transitions do not fit in memory, though the states may."""


def check_fits(needed: float, memory: float) -> None:
    if needed > memory:
        raise NoRoomError(
            f"Storing this model takes about {needed / 1e9:.3g} GB, and {memory / 1e9:.3g} GB is available. "
            "solve and simulate take the Model itself, and need not store it."
        )


def _empty_piece(actions: Array, entries: int) -> Piece:
    return Piece(
        state=np.empty(len(actions), np.int64),
        action=actions,
        payoff=np.empty(len(actions)),
        length=np.empty(len(actions), np.int32),
        successor=np.empty(entries, np.int32),
        probability=np.empty(entries),
    )


def _piece_for(runner: Runner, size: Size, memory: float) -> Piece:
    check_fits(size.bytes / _SPARE, memory)  # pages that are never written take no memory
    actions = runner.empty("action", int(size.pairs) + _SPARE_PAIRS)
    return _empty_piece(actions, int(size.transitions) + _SPARE_TRANSITIONS)


def store_dynamics(runner: Runner, dynamics: Dynamics, states: Labels, index: Any, size: Size, memory: float) -> MDP:
    return _assembled(runner.model, draft_dynamics(runner, dynamics, states, index, size, memory, range(len(states))))


def _assembled(model: Model, draft: Draft) -> MDP:
    return assemble(
        draft, discount=model.discount, terminal=model.ends(), start=start_of(model), normalize=model.normalize
    )


def draft_dynamics(
    runner: Runner, dynamics: Dynamics, states: Labels, index: Any, size: Size, memory: float, span: range
) -> Draft:
    """Of a span of the states."""
    whole, findings = filled(runner, dynamics, index, len(states), size, memory, span, runner.blame_state(states))
    actions, codes = runner.encode("action", whole.action, exact=False)
    return _draft(runner.model, states, actions, codes, whole, findings)


def filled(
    runner: Runner,
    dynamics: Dynamics,
    index: Any,
    n_successors: int,
    size: Size,
    memory: float,
    span: range,
    blame: Callable[[int], None],
) -> tuple[Piece, list[float]]:
    """And the findings of `fill`. Threads fill small pieces of their own, in waves, and copy them to their place."""
    threads = size.blocks(len(span), runner.threads).threads
    waves = math.ceil((size.outcomes + len(span)) / (threads * _PIECE))
    cuts = np.unique(np.linspace(span.start, span.stop, waves * threads + 1).round().astype(int)).tolist()
    scratch = [_piece_for(runner, size.times(2 * _SPARE / max(len(cuts) - 1, 1)), math.inf) for _ in range(threads)]
    slots = [np.empty(n_successors, np.uint32) for _ in scratch]
    lost = [np.zeros(piece.counts[1]) for piece in scratch]

    def fill_piece(thread: int, begin: int, end: int) -> tuple[Piece, tuple[float, ...]]:
        while True:
            piece = scratch[thread]
            arguments = dynamics, index, begin, end, piece, slots[thread], lost[thread]
            pairs, entries, found = runner.call(fill, blame, *arguments)
            if pairs >= 0:
                return piece.part((0, 0), (pairs, entries)), found
            scratch[thread] = _piece_for(runner, Size(piece.counts[0], 0, piece.counts[1]).times(_GROWTH), memory)
            lost[thread] = np.zeros(scratch[thread].counts[1])

    whole = _piece_for(runner, size.times(_SPARE), memory)
    done = np.zeros(2, int)  # pairs and transitions
    worst = np.zeros(4)  # of the findings of `fill`
    for wave in range(0, len(cuts) - 1, threads):
        ranges = itertools.pairwise(cuts[wave : wave + threads + 1])
        pieces, findings = zip(*side_by_side(fill_piece, [(i, *cut) for i, cut in enumerate(ranges)]), strict=True)
        ends = np.cumsum([done, *(piece.counts for piece in pieces)], axis=0)
        if (ends[-1] > whole.counts).any():
            before = whole
            whole = _piece_for(runner, Size(ends[-1, 0], 0, ends[-1, 1]).times(_SPARE), memory)
            whole.part((0, 0), done).copy_from(before.part((0, 0), done))
        side_by_side(Piece.copy_from, [(whole.part(*ends[i : i + 2]), piece) for i, piece in enumerate(pieces)])
        done = ends[-1]
        worst = np.max([worst, *findings], axis=0)

    return whole.part((0, 0), done), worst.tolist()


def _draft(model: Model, states: Labels, actions: Labels, codes: Ints, whole: Piece, findings: Any) -> Draft:
    rows = Rows.of(offsets(whole.length), whole.successor, whole.probability)
    longest, mass_error, excess, cancelled = findings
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
        clock=model.clock,
        extra_roundings=1 + step_roundings(model),
    )


def step_roundings(model: Model) -> int:
    """Those that chance steps and the sharing among real points add to a path's probability. Soundness rests on it."""
    return _ROUNDINGS_PER_STEP * (len(model.then) + model.real_axes)


def start_of(model: Model) -> dict[Any, float] | None:
    return None if model.start is None else dict(zip(*model.starts(), strict=True))


def worth_in(model: Model, states: Labels) -> Floats:
    """An `Enumerated`'s `terminal_reward`."""
    ends, worth = terminal_states(model.ends(), states)
    terminal_reward = np.zeros(len(states))
    terminal_reward[ends] = signed(worth, model.sense)
    return frozen(terminal_reward)
