"""Checks of the arguments that many entry points share."""

import numbers
from typing import Any

import numpy as np

from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.outline import Outline
from mdpkit.model.terms import checked_discount


def is_list_of_models(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(own, MDP | Model) for own in given)


def check_model(model: Any, *, undiscounted: bool = False) -> MDP | Model:
    """The model; for a solution's `mdp` that is not stored, the `Model` behind it."""
    model = getattr(model, "source", model) if isinstance(model, Enumerated) else model
    if isinstance(model, Outline):
        model.stored()  # raises, and says why there are no transitions
    if is_list_of_models(model):
        raise TypeError(
            "Expected one model, not a list of them. Give the model of one time; only solve, evaluate, simulate, "
            "occupancy and stationary_distribution take a list."
        )
    if not isinstance(model, MDP | Model):
        raise TypeError(
            f"Expected a model, not a {type(model).__name__}. "
            "Build one with Model, from_pairs, from_arrays, from_table or load."
        )
    checked_discount(model.discount, undiscounted=undiscounted)
    return model.stored() if isinstance(model, MDP) else model


def check_setting(name: str, value: Any, kind: type, least: float, wanted: str) -> None:
    if value is not None and not (isinstance(value, kind) and value >= least):  # type: ignore[operator]
        raise ValueError(f"{name} must be {wanted}; got {value!r}.")


def checked_seed(seed: Any) -> int:
    """A new one if none is given."""
    check_setting("seed", seed, numbers.Integral, 0, "a whole number from 0 up")
    return int(np.random.default_rng().integers(2**32) if seed is None else seed)


def check_count(name: str, value: Any) -> None:
    check_setting(name, value, numbers.Integral, 1, "a whole number from 1 up")


def check_required(name: str, count: Any) -> None:
    if count is None:
        raise ValueError(f"{name} must be a whole number from 1 up; got None.")
    check_count(name, count)
