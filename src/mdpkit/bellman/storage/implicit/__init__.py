"""The matrix-free operator, which recomputes a `Model`'s transitions in every backup."""
