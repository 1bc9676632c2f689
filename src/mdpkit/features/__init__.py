"""Builders of features, for the approximate methods and for learning."""

from mdpkit.features.builders import Features, aggregation, concatenate, piecewise_linear, polynomial, radial, tiles

__all__ = ["Features", "aggregation", "concatenate", "piecewise_linear", "polynomial", "radial", "tiles"]
__dir__ = __all__.copy  # so that tab completion offers nothing else
