"""Builders of constraints, for `lralp`."""

from mdpkit.approximation.constraints import (
    Constraints,
    aggregated,
    all_pairs,
    at_states,
    combined,
    conic_cover,
    sample_size,
    sampled,
)

__all__ = ["Constraints", "aggregated", "all_pairs", "at_states", "combined", "conic_cover", "sample_size", "sampled"]
__dir__ = __all__.copy  # so that tab completion offers nothing else
