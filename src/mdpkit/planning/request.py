"""What the user asked of `approximate`."""

from typing import Any, NamedTuple

from mdpkit.criteria.criterion import Criterion
from mdpkit.planning.budget import Budget
from mdpkit.policy.reading import PolicyLike


class Request(NamedTuple):
    criterion: Criterion
    features: Any
    """The user's own, or None."""
    baselines: dict[str, PolicyLike]
    budget: Budget
    seed: int
    threads: int | None
