"""Draw states from those that a policy visits."""

import math
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.policy.base import Policy
from mdpkit.policy.reading import PolicyLike, read_policy
from mdpkit.runtime.jit import Ints
from mdpkit.simulation.episodes import Setting
from mdpkit.simulation.running import Batch, Done, advance_runs

_FEWEST_RUNS = 50  # side by side; with fewer, a slowly mixing model's sample would be lopsided


def discounted_visits(
    model: Model | MDP, policy: PolicyLike, starts: list[Any], rng: np.random.Generator, threads: int | None = None
) -> list[Any]:
    """For each start, a state drawn from the policy's discounted visits: where it is after a geometric time."""
    lengths = rng.geometric(1 - model.discount, len(starts)) - 1
    labels, positions = _walked(model, read_policy(policy, model), starts, lengths, rng, threads).last
    return labels.listed(positions)


def _walked(
    model: Model | MDP, policy: Policy, starts: list[Any], lengths: Ints, rng: np.random.Generator, threads: int | None
) -> Done:
    setting = Setting(int(rng.integers(2**63)), int(lengths.max()) + 1, 0, model.discount)
    return advance_runs(model, policy, Batch(setting, setting.steps - lengths, starts, threads=threads))


def spaced_visits(
    model: Model | MDP,
    policy: PolicyLike,
    n: int,
    spacing: int,
    rng: np.random.Generator,
    threads: int | None,
    survival: float = 1.0,
) -> list[Any]:
    """n states, none terminal, that runs from the start visit `spacing` steps apart. A run that ends begins anew.

    Each visit is taken with the same chance, so the gaps are geometric, and keep step with no period of the model.
    Runs that outlast each step only with the chance `survival` give the visits at that discount.
    """
    spacing = spacing if survival == 1 else min(spacing, math.ceil(1 / (1 - survival)))  # or few runs would give one
    policy = read_policy(policy, model)
    states: list[Any] = []
    taken: list[Any] = []
    fruitless = 0
    while len(taken) < n:
        fresh = drawn_starts(model, max(math.isqrt(n), _FEWEST_RUNS) - len(states), rng)
        lengths = rng.geometric(1 / spacing, len(states) + len(fresh)) - np.repeat([0, 1], [len(states), len(fresh)])
        done = _walked(model, policy, states + fresh, lengths, rng, threads)
        going = ~done.runs.ended & (survival == 1 or rng.random(len(lengths)) < survival**lengths)
        states = done.last[0].listed(done.last[1][going])
        taken += states
        fruitless = 0 if states else fruitless + 1
        if fruitless > spacing:
            raise ModelError("The runs end as soon as they begin. Give a start= that is not terminal.")
    return [taken[i] for i in rng.permutation(len(taken))[:n]]


def drawn_starts(model: Model | MDP, n: int, rng: np.random.Generator) -> list[Any]:
    if model.start is None:
        raise ModelError("The model has no start. Give one with start=.")
    if isinstance(model, MDP):
        return model.state_labels.listed(rng.choice(model.n_states, n, p=np.asarray(model.start, float)))
    possible, weights = model.starts()
    return [possible[i] for i in rng.choice(len(possible), n, p=weights)]
