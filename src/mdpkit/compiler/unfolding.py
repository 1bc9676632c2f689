"""A model with chance steps as a stored one, in which each state part-way through a period is a state of its own.

Without a discount it has the same values, and its size is the sum of the steps' sizes.
"""

from typing import Any

import numpy as np

from mdpkit.compiler.implicit import Implicit
from mdpkit.compiler.tabulate import check_fits, filled, step_roundings
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.memory import available_memory


class _WithPartWay(Labels):
    """Numbers, which messages show as the model's own states."""

    def __init__(self, own: Labels, count: int) -> None:
        super().__init__("state", count)
        self._own = own

    def __getitem__(self, position: int | np.integer[Any]) -> Any:
        return self._own[position] if position < len(self._own) else "one part-way through a period"


def unfolded(process: Implicit) -> MDP:
    """The model's own states come first. The decisions carry the payoffs of the whole period."""
    runner, period, n = process.runner, process.period, process.n_states
    stages, blame = period.stages, runner.blame_state(process.state_labels)
    check_fits(process.size.bytes, memory := available_memory())
    terms = stages[0].rows.count, process.size, memory, range(n), blame
    piece, findings = filled(runner, period.decision, period.index, *terms)
    actions, codes = runner.encode("action", piece.action, exact=False)
    parts = [Rows.of(offsets(piece.length), piece.successor, piece.probability), *(stage.rows for stage in stages)]
    begins = np.cumsum([n, *(stage.rows.count for stage in stages)])

    later, size = np.zeros(n), np.zeros(n)  # the mean reward of the steps to come, and of its size
    for stage in reversed(stages):
        later, size = stage.reward + _means(stage.rows, later), np.abs(stage.reward) + _means(stage.rows, size)
    own, mass = signed(piece.payoff, process.sense), _means(parts[0], np.ones(len(later)))
    feasible = np.isfinite(own)
    reward = own + _means(parts[0], later) / np.where(feasible, mass, 1)
    sizes = np.abs(own) + _means(parts[0], size) / np.where(feasible, mass, 1)
    # The sums above are rounded more often than a stored reward is taken to be.
    excess = sum(stage.longest + 2 for stage in stages) + findings[0]
    cancelled = findings[-1] + sum(stage.cancelled_reward for stage in stages)
    cancelled += float((sizes[feasible] - np.abs(reward[feasible])).max(initial=0))

    lengths = [part.lengths() for part in parts]
    reached = n + np.flatnonzero(np.concatenate(lengths[1:]))
    successors = [part.successor.astype(np.int64) + shift for part, shift in zip(parts, [*begins[:-1], 0], strict=True)]
    rows = Rows.of(
        offsets(np.concatenate([lengths[0], *(each[each > 0] for each in lengths[1:])])),
        np.concatenate(successors).astype(np.int32 if begins[-1] < 2**31 else np.int64),
        np.concatenate([part.probability for part in parts]),
    )
    draft = Draft(
        _WithPartWay(process.state_labels, int(begins[-1])),
        actions,
        np.r_[piece.state, reached],
        np.r_[codes, np.zeros(len(reached), np.int64)],
        rows,
        signed(np.r_[reward, np.zeros(len(reached))], process.sense),
        process.sense,
        cancelled,
        ends_if_idle=True,
        extra_roundings=int(1 + excess) + step_roundings(process.source),
    )
    ends = np.flatnonzero(process.terminal_reward)
    worth = dict(zip(ends.tolist(), signed(process.terminal_reward[ends], process.sense).tolist(), strict=True))
    start = None if process.start is None else np.pad(process.start, (0, begins[-1] - n))
    return assemble(draft, discount=1.0, terminal=worth, start=start, normalize=process.source.normalize)


def _means(rows: Rows, values: Floats) -> Floats:
    owner = np.repeat(np.arange(rows.count), rows.lengths())
    return np.bincount(owner, rows.probability * values[rows.successor], rows.count)
