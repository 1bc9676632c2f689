"""For methods that can do with estimates: a sample of a period's paths, where there are too many to walk."""

import dataclasses
import math

from mdpkit.compiler.diagnose import paths_per_outcome, step_lengths
from mdpkit.errors import TooLargeError
from mdpkit.model.functions import Model, ThinnedModel

# These trade the speed of a search against its quality.
_MOST_WALKED = 64  # paths after an outcome of the decision
_MOST_GROWTH = 4  # of the outcomes, by multiplying out

_MOST_PATHS = 1_000_000  # paths, for a job that cannot do with a sample; it bounds the memory


def has_many_paths(model: Model) -> bool:
    """Whether multiplying out its steps would give far more outcomes than they have."""
    lengths = step_lengths(model)
    return math.prod(lengths) > max(_MOST_WALKED, _MOST_GROWTH * sum(lengths))


def walkable(model: Model) -> Model:
    if isinstance(model, ThinnedModel) or not has_many_paths(model):
        return model
    return ThinnedModel(**{field.name: getattr(model, field.name) for field in dataclasses.fields(model)})


def refuse_too_many_paths(model: Model) -> None:
    """Before a job that walks them all."""
    if not isinstance(model, ThinnedModel) and (paths := paths_per_outcome(model)) > _MOST_PATHS:
        raise TooLargeError(
            f"An action has about {paths:.3g} paths through the steps of a period, too many to multiply out. "
            "solve, simulate and approximate take the Model itself, and keep its steps apart."
        )
