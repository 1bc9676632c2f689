"""The check behind the card: recompute a backup on the CPU in a sample of states, and compare."""

import math
from collections.abc import Callable

import numpy as np

from mdpkit.bellman.certificate import backup_error
from mdpkit.bellman.operator import Backup, Vector
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.gpu.probe import Pair, pairs_at
from mdpkit.compiler.diagnose import evenly_spread
from mdpkit.compiler.gpu.survey import Surveyed
from mdpkit.errors import DeviceError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Floats, Ints

# The size of the sample trades time against the chance of noticing a difference.
_MOST_STATES, _LEAST_STATES, _MOST_OUTCOMES = 64, 2, 2000

_LAST_BITS = 1e-12  # of a payoff or a probability, in which the card's exp, log and their kin may differ from the CPU's


def audit(model: Enumerated, rule: Rule | None, backup: Backup, take: Callable[[Vector, Ints], Floats]) -> None:
    """Raise `DeviceError` on a difference beyond rounding. `take` fetches some entries of a vector."""
    sample = _sample(model)
    pairs = [pair for own in sample.values() for pair in own]
    successors = np.unique(np.concatenate([[0], *(pair.successors for pair in pairs)]).astype(np.int64))
    v, found = take(backup.source, successors), take(backup.value, np.array(list(sample)))
    for (position, own), theirs in zip(sample.items(), found, strict=True):
        futures = [v[successors.searchsorted(pair.successors)] for pair in own]
        q = [x.reward + model.discount * math.fsum(x.probabilities * y) for x, y in zip(own, futures, strict=True)]
        ours = model.terminal_reward[position]
        if own:
            ours = max(q) if rule is None else rule.combine(np.array(q))
        size = max((np.abs(future).max() for future in futures), default=0.0)
        rounding = backup_error(backup.rounding, model.discount, size, abs(ours))
        if not abs(theirs - ours) <= 2 * rounding + _LAST_BITS * (size + abs(ours)):
            raise DeviceError(
                f"In state {model.state_labels[position]!r}, the GPU's backup gives {signed(theirs, model.sense):.15g} "
                f"and the CPU's gives {signed(ours, model.sense):.15g}, so its answer cannot be trusted. "
                "Leave out device= to solve on the CPU."
            )


def _sample(model: Enumerated) -> dict[int, list[Pair]]:
    """Some from all over, and as a rule the first and the last."""
    source = model.source if isinstance(model, Surveyed) else model.stored()
    sample: dict[int, list[Pair]] = {}
    outcomes = 0
    spread = (evenly_spread(_MOST_STATES - 2) * model.n_states).astype(int).tolist()
    for position in (*spread[:_LEAST_STATES], 0, model.n_states - 1, *spread):
        if position not in sample and (outcomes < _MOST_OUTCOMES or len(sample) < _LEAST_STATES):
            sample[position] = pairs_at(source, model.state_labels, position)
            outcomes += sum(len(pair.successors) for pair in sample[position])
    return sample
