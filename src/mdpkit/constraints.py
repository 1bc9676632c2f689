"""Builders of constraints, for `lralp`."""

from mdpkit.approximation.constraints import (
    aggregated,
    all_pairs,
    at_states,
    combined,
    conic_cover,
    sample_size,
    sampled,
)

__all__ = ["aggregated", "all_pairs", "at_states", "combined", "conic_cover", "sample_size", "sampled"]
