"""The check behind the card: recompute a backup on the CPU in a sample of states, and compare.

A period in steps is checked one pass at a time, as the card makes it. Its paths may be far too many to multiply out.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from mdpkit.bellman.certificate import backup_error
from mdpkit.bellman.operator import Backup, Vector
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.gpu.probe import Pair, recomputed_pairs, stored_pairs
from mdpkit.compiler.diagnose import evenly_spread
from mdpkit.compiler.gpu.survey import Surveyed
from mdpkit.errors import DeviceError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Floats, Ints

# The size of the sample trades time against the chance of noticing a difference.
_MOST_STATES, _LEAST_STATES, _MOST_OUTCOMES = 64, 2, 2000

_LAST_BITS = 1e-12  # of a payoff or a probability, in which the card's exp, log and their kin may differ from the CPU's

Sample = dict[int, list[Pair]]
"""The pairs of some states, by position."""


@dataclasses.dataclass
class Audit:
    model: Enumerated
    backup: Backup
    take: Callable[[Vector, Ints], Floats]
    """Fetches some entries of a vector."""

    def run(self, rule: Rule | None, part_way: Iterable[Vector]) -> None:
        """Raise `DeviceError` on a difference beyond rounding. `part_way` is as in `Transitions`."""
        model, v, discount = self.model, self.backup.source, self.model.discount
        if isinstance(model, Surveyed):
            decision, *chance = model.passes
            for own, out in zip(reversed(chance), part_way, strict=True):
                reached = [x + int(own.idle[x:].argmin()) for x in _spread(own.source.length)]  # the next that is
                sample = _sample([x for x in reached if not own.idle[x]], partial(recomputed_pairs, model, own))
                self._compare(sample, own.source.label, None, discount, v, out)
                v, discount = out, 1.0
            sample = _sample(_spread(model.n_states), partial(recomputed_pairs, model, decision))
        else:
            sample = _sample(_spread(model.n_states), partial(stored_pairs, model.stored()))
        self._compare(sample, model.state_labels.__getitem__, rule, discount, v, self.backup.value)

    def _compare(
        self, sample: Sample, label: Callable[[int], object], rule: Rule | None, discount: float, v: Vector, out: Vector
    ) -> None:
        """Whether `out` is the backup of `v`."""
        rows = [pair.successors.astype(np.int64) for pairs in sample.values() for pair in pairs]
        successors = np.unique(np.concatenate([np.empty(0, np.int64), *rows]))
        worth, found = self.take(v, successors), self.take(out, np.array(list(sample), np.int64))
        combine = np.max if rule is None else rule.combine
        for (position, pairs), theirs in zip(sample.items(), found, strict=True):
            if pairs:
                futures = [worth[successors.searchsorted(pair.successors)] for pair in pairs]
                expected = [math.fsum(pair.probabilities * x) for pair, x in zip(pairs, futures, strict=True)]
                q = np.array([pair.reward for pair in pairs]) + discount * np.array(expected)
                # A probability such as 1 - sum(others) is off by the last bits of 1, however small it is.
                doubt = _LAST_BITS * np.array([pair.largest_payoff for pair in pairs])
                low, ours, high = (combine(q + sign * doubt) for sign in (-1, 0, 1))
                size = max(np.abs(future).max() for future in futures)
                slack = 2 * backup_error(self.backup.rounding, discount, size, abs(ours))
                slack += _LAST_BITS * (size + self.backup.extent.largest)  # a payoff near 0 may be a difference
            else:
                low = ours = high = self.model.terminal_reward[position]
                slack = 0.0
            if not low - slack <= theirs <= high + slack:
                sense = self.model.sense
                raise DeviceError(
                    f"In state {label(position)!r}, the GPU's backup gives {signed(theirs, sense):.15g} and the CPU's "
                    f"gives {signed(ours, sense):.15g}, so its answer cannot be trusted. "
                    "Leave out device= to solve on the CPU."
                )


def _spread(n: int) -> list[int]:
    """Positions from all over, with the first and the last early among them."""
    spread = (evenly_spread(_MOST_STATES - 2) * n).astype(int).tolist()
    return list(dict.fromkeys([*spread[:_LEAST_STATES], 0, n - 1, *spread]))


def _sample(positions: list[int], pairs_at: Callable[[int], list[Pair] | None]) -> Sample:
    sample: Sample = {}
    outcomes = 0
    for position in positions:
        if outcomes >= _MOST_OUTCOMES and len(sample) >= _LEAST_STATES:
            break
        if position not in sample and (pairs := pairs_at(position)) is not None:
            sample[position] = pairs
            outcomes += sum(len(pair.successors) for pair in pairs)
    return sample
