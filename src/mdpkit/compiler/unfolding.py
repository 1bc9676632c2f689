"""A model with chance steps as a stored one, in which each state part-way through a period is a state of its own.

Without a discount it has the same values, and its size is the sum of the steps' sizes.
"""

from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.factored import Factored
from mdpkit.compiler.implicit import Implicit
from mdpkit.compiler.stages import Stage
from mdpkit.compiler.tabulate import check_fits, filled, step_roundings
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.runtime.memory import available_memory


class _WithPartWay(Labels):
    """Numbers, which messages show as the model's own states."""

    def __init__(self, own: Labels, count: int) -> None:
        super().__init__("state", count)
        self._own = own

    def __getitem__(self, position: int | np.integer[Any]) -> Any:
        return self._own[position] if position < len(self._own) else "one part-way through a period"


class _Decisions(NamedTuple):
    """A row for each pair."""

    state: Ints
    actions: Labels
    code: Ints
    rows: Rows
    reward: Floats
    roundings: int
    cancelled_reward: float


def _of_model(process: Implicit) -> tuple[_Decisions, tuple[Stage, ...]]:
    runner, period = process.runner, process.period
    check_fits(process.size.bytes, memory := available_memory())
    terms = process.size, memory, range(process.n_states), runner.blame_state(process.state_labels)
    piece, findings = filled(runner, period.decision, period.index, period.stages[0].rows.count, *terms)
    actions, codes = runner.encode("action", piece.action, exact=False)
    rows, reward = (
        Rows.of(offsets(piece.length), piece.successor, piece.probability),
        signed(piece.payoff, process.sense),
    )
    roundings = int(findings[0]) + step_roundings(process.source)
    return _Decisions(piece.state, actions, codes, rows, reward, roundings, findings[-1]), period.stages


def _of_chain(chain: Factored) -> tuple[_Decisions, tuple[Stage, ...]]:
    own, acting = chain.stages[0], np.flatnonzero(~chain.terminal)
    pairs = acting, Labels("action", 1), np.zeros(len(acting), np.int64), own.rows.take(acting), own.reward[acting]
    return _Decisions(*pairs, own.longest + chain.extra_roundings, own.cancelled_reward), chain.stages[1:]


def unfolded(process: Implicit | Factored) -> MDP:
    """The model's own states come first. The decisions carry the payoffs of the whole period."""
    n = process.n_states
    decisions, stages = _of_chain(process) if isinstance(process, Factored) else _of_model(process)
    parts = [decisions.rows, *(stage.rows for stage in stages)]

    later, size = np.zeros(n), np.zeros(n)  # the mean reward of the steps to come, and of its size
    for stage in reversed(stages):
        later, size = stage.reward + _means(stage.rows, later), np.abs(stage.reward) + _means(stage.rows, size)
    own, mass = decisions.reward, _means(parts[0], np.ones(len(later)))
    feasible = np.isfinite(own)
    reward = own + _means(parts[0], later) / np.where(feasible, mass, 1)
    sizes = np.abs(own) + _means(parts[0], size) / np.where(feasible, mass, 1)
    # The sums above are rounded more often than a stored reward is taken to be.
    excess = sum(stage.longest + 2 for stage in stages) + decisions.roundings
    cancelled = decisions.cancelled_reward + sum(stage.cancelled_reward for stage in stages)
    cancelled += float((sizes[feasible] - np.abs(reward[feasible])).max(initial=0))

    lengths = np.concatenate([part.lengths() for part in parts])
    is_kept = np.r_[np.ones(n, bool), lengths[len(reward) :] > 0]  # nothing leads to the others
    position, count = is_kept.cumsum() - 1, int(is_kept.sum())
    shifts = [*np.cumsum([n, *(stage.rows.count for stage in stages[:-1])]), 0]
    successors = [position[shift:][part.successor] for part, shift in zip(parts, shifts, strict=True)]
    rows = Rows.of(
        offsets(np.r_[lengths[: len(reward)], lengths[len(reward) :][is_kept[n:]]]),
        np.concatenate(successors, dtype=np.int32 if count < 2**31 else np.int64),
        np.concatenate([part.probability for part in parts]),
    )
    draft = Draft(
        _WithPartWay(process.state_labels, count),
        decisions.actions,
        np.r_[decisions.state, np.arange(n, count)],
        np.pad(decisions.code, (0, count - n)),
        rows,
        signed(np.pad(reward, (0, count - n)), process.sense),
        process.sense,
        cancelled,
        ends_if_idle=True,
        extra_roundings=1 + excess,
    )
    ends = np.flatnonzero(process.terminal_reward)
    worth = dict(zip(ends.tolist(), signed(process.terminal_reward[ends], process.sense).tolist(), strict=True))
    start = None if process.start is None else np.pad(process.start, (0, count - n))
    normalize = isinstance(process, Implicit) and process.source.normalize
    return assemble(draft, discount=1.0, terminal=worth, start=start, normalize=normalize)


def _means(rows: Rows, values: Floats) -> Floats:
    owner = np.repeat(np.arange(rows.count), rows.lengths())
    return np.bincount(owner, rows.probability * values[rows.successor], rows.count)
