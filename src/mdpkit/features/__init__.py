"""Builders of features, for `lralp` and `lookahead`."""

from mdpkit.features.builders import (
    Features,
    aggregation,
    concatenate,
    piecewise_linear,
    polynomial,
    radial,
    tiles,
)

__all__ = ["Features", "aggregation", "concatenate", "piecewise_linear", "polynomial", "radial", "tiles"]
