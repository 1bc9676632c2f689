"""`learn`: check the settings, and choose the source and the learner."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from mdpkit.compiler.tabulate import tabulate
from mdpkit.errors import ModelError
from mdpkit.learning.linear import EPSILON, LinearLearner
from mdpkit.learning.result import Learning
from mdpkit.learning.sources import EnvironmentSource, FunctionSource, LogSource, Sampler, Source
from mdpkit.learning.stopping import check_fit
from mdpkit.learning.tabular import Settings, TabularLearner
from mdpkit.model.arguments import check_count, check_setting, checked_seed
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import checked_discount

_MOST_WAITING = 2**26  # updates


def learn(
    source: Any,
    method: str = "enhanced",
    steps: int | None = None,
    seed: int | None = None,
    *,
    discount: float | None = None,
    terminal: Any = None,
    features: Any = None,
    fit: str = "least-squares",
    exploration: Any = None,
    step_size: Any = None,
    renew: float = 1,
    batch: int = 1,
    delay: int = 0,
    order: str = "in turn",
) -> Learning:
    """Learn Q-factors from samples, by the "enhanced" rule of Bertsekas and Yu or by "watkins".

    `source` is a stored model, a finite `Model`, a `Sampler`, a Gymnasium environment, or a table of logged
    transitions; the last two need `discount`. With `features`, the Q-factors are linear in them, and are fitted by
    "least-squares" or by "td". docs/learning.md describes the other settings.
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
    if features is not None and (method, step_size, renew, batch, delay, order) != (
        "enhanced",
        None,
        1,
        1,
        0,
        "in turn",
    ):
        raise ValueError(
            "With features, only the enhanced rule applies, without step_size, renew, batch, delay or order."
        )
    rng = np.random.default_rng(seed := checked_seed(seed))
    key, origin = int(rng.integers(2**63)), _origin(source, discount, terminal, rng)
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
