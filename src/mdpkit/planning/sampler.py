"""A `Sampler` as two models: one to plan with, and one to simulate."""

import functools
import zlib
from collections import Counter
from typing import Any

import numpy as np

from mdpkit.compiler.remembered import remembering
from mdpkit.model.functions import Model
from mdpkit.model.labels import canonical_text, plain
from mdpkit.model.sampler import Sampler

_DRAWS = 32  # of each pair, that stand for its outcomes; the quality of a decision rests on it


def _drawn_outcomes(sampler: Sampler, state: Any, action: Any) -> list[tuple[float, Any, float]]:
    """A state's actions always get the same random numbers, so that they are compared fairly and repeatably."""
    state = plain(state)
    rng = np.random.default_rng(zlib.crc32(canonical_text(state).encode()))
    counts: Counter[Any] = Counter()
    totals: dict[Any, float] = {}
    for _ in range(_DRAWS):
        following, payoff = sampler.sample(state, action, rng)
        counts[following] += 1
        totals[following] = totals.get(following, 0.0) + payoff
    return [(count / _DRAWS, following, totals[following] / count) for following, count in counts.items()]


def planning_model(sampler: Sampler) -> Model:
    transitions = functools.partial(_drawn_outcomes, sampler)
    return remembering(
        Model(sampler.actions, transitions, start=sampler.start, discount=sampler.discount, sense=sampler.sense)
    )


def true_model(sampler: Sampler, rng: np.random.Generator) -> Model:
    """Each call of its `transitions` gives one fresh draw."""
    return planning_model(sampler).replace(
        transitions=lambda state, action: [(1.0, *sampler.sample(state, action, rng))]
    )
