"""Builders of features, for `lralp` and `lookahead`."""

from mdpkit.model.features.builders import (
    Features,
    aggregation,
    concatenate,
    piecewise_linear,
    polynomial,
    radial,
    tiles,
)

__all__ = ["Features", "aggregation", "concatenate", "piecewise_linear", "polynomial", "radial", "tiles"]
