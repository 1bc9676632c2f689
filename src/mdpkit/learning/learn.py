"""`learn`: check the settings, and choose the source and the learner."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from mdpkit.compiler.tabulate import tabulate
from mdpkit.errors import ModelError
from mdpkit.features.builders import FeaturesLike
from mdpkit.learning.linear import EPSILON, LinearLearner
from mdpkit.learning.result import Learning
from mdpkit.learning.sources import EnvironmentSource, FunctionSource, LogSource, Source
from mdpkit.learning.stopping import FitName, check_fit
from mdpkit.learning.tabular import Settings, TabularLearner
from mdpkit.model.arguments import check_count, check_setting, checked_seed
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.sampler import Sampler
from mdpkit.model.terms import Terminal, checked_discount
from mdpkit.policy.exploration import ExplorationLike
from mdpkit.runtime.jit import Floats, Ints

_MOST_WAITING = 2**26  # updates held back by batch and delay; it only guards the memory


def learn(
    source: Model | MDP | Sampler | object,
    method: str = "enhanced",
    steps: int | None = None,
    seed: int | None = None,
    *,
    discount: float | None = None,
    terminal: Terminal | None = None,
    features: "FeaturesLike | None" = None,
    fit: FitName = "least-squares",
    exploration: ExplorationLike | None = None,
    step_size: float | Callable[[Ints], Floats] | None = None,
    renew: float = 1,
    batch: int = 1,
    delay: int = 0,
    order: Literal["in turn", "random"] = "in turn",
) -> Learning:
    """Learn Q-factors, and their greedy policy, from samples. The error is bounded only if the source is a model.

    Args:
        source: A stored model, a finite `Model`, a `Sampler`, a Gymnasium environment, or a table of logged
            transitions.
        method: "enhanced" for the rule of Bertsekas and Yu, or "watkins" for classical Q-learning.
        steps: How many samples to take. The default grows with the number of pairs and with the discount.
        seed: Settles all the random numbers.
        discount: Needed for an environment or a log; it replaces a model's own.
        terminal: The states at which a log ends.
        features: As for `lralp`. If given, each action's Q-factors are a weighted sum of them.
        fit: With features, "least-squares", or "td" for temporal differences.
        exploration: ν: "greedy", "uniform", an ε that mixes the two or, with a model, any policy. By default it is
            greedy for a table, and ε = 0.3 with features.
        step_size: A number, or a function of an array of counts n of updates; by default 1/(1 + (1 - discount)(n - 1)).
        renew: A state's value J is renewed after this many updates for each of its actions.
        batch: How many updates are computed before any of them is written.
        delay: How many further updates each batch waits before it is written.
        order: Whether pairs are taken "in turn" or at "random".

    Example:
        >>> run = mk.learn(mk.load("examples/machine.csv", discount=0.95), steps=200_000, seed=0)
        >>> run.action("Worn")
        'service'
    """
    if method not in ("enhanced", "watkins"):
        raise ValueError(f'method must be "enhanced" or "watkins"; got {method!r}.')
    if order not in ("in turn", "random"):
        raise ValueError(f'order must be "in turn" or "random"; got {order!r}.')
    check_fit(fit)
    check_count("steps", steps)
    check_count("batch", batch)
    check_setting("delay", delay, numbers.Integral, 0, "a whole number from 0 up")
    check_setting("renew", renew, numbers.Real, math.ulp(0), "a number above 0")
    if batch + delay > _MOST_WAITING:
        raise ValueError(f"batch and delay together must be at most {_MOST_WAITING:,}.")
    tuned = step_size is not None or renew != 1 or batch != 1 or delay != 0 or order != "in turn"
    if features is not None and (method != "enhanced" or tuned):
        raise ValueError(
            "With features, only the enhanced rule applies, without step_size, renew, batch, delay or order."
        )
    seed = checked_seed(seed)
    rng = np.random.default_rng(seed)
    key = int(rng.integers(2**63))
    origin = _origin(source, discount, terminal, rng)
    if isinstance(origin, Source) and not isinstance(exploration, str | numbers.Real | None):
        raise ValueError('Without a model, exploration must be "greedy", "uniform" or a number from 0 to 1.')
    if features is not None:
        model = source if isinstance(source, Model) else None
        linear = LinearLearner(features, fit, EPSILON if exploration is None else exploration, key, model)
        return Learning(origin, linear, method, seed).resume(steps)
    settings = Settings(method == "enhanced", float(renew), int(batch), int(delay), order == "in turn", key)
    alpha = origin.discount if isinstance(origin, MDP) else origin.experience.discount
    learner = TabularLearner(settings, step_size, "greedy" if exploration is None else exploration, alpha)
    return Learning(origin, learner, method, seed).resume(steps)


def _origin(source: Any, discount: float | None, terminal: Any, rng: np.random.Generator) -> MDP | Source:
    source = getattr(source, "source", source) if type(source).__module__.startswith("mdpkit.") else source
    is_table = isinstance(source, Mapping) or hasattr(source, "columns")
    if terminal is not None and not is_table:
        raise ValueError("terminal= applies to a log. Any other source knows where it ends.")
    if isinstance(source, Model | MDP):
        source = source if discount is None else source.replace(discount=discount)
        checked_discount(source.discount)
        return source if isinstance(source, MDP) else tabulate(source)
    if isinstance(source, Sampler):
        if discount is not None:
            raise ValueError("A Sampler has its own discount. Leave out discount=.")
        return FunctionSource(source, rng)
    if not (is_table or hasattr(source, "action_space")):
        raise TypeError(
            f"Cannot learn from a {type(source).__name__}. Give a model, a Gymnasium environment, a table of logged "
            "transitions, or a sampling function inside mk.Sampler."
        )
    if discount is None:
        raise ModelError("This source holds no discount. Give one with discount=, such as 0.99.")
    if is_table:
        from mdpkit.tables.table import log_columns

        return LogSource(log_columns(source), checked_discount(discount), terminal)
    return EnvironmentSource(source, checked_discount(discount), rng)
