"""The covariance of the estimates."""

import math
from typing import Literal

import numpy as np

from mdpkit.estimation.decisions import Decisions
from mdpkit.estimation.errors import EstimationError
from mdpkit.estimation.maximum import Maximum
from mdpkit.runtime.jit import Floats

Errors = Literal["outer", "hessian", "sandwich"]

# The share of the Hessian below which the outer product is rounding. Which fits are refused rests on it.
_SINGULAR = 1e-8


def covariance(maximum: Maximum, decisions: Decisions, errors: Errors) -> tuple[Floats, float]:
    """With the degrees of freedom of the intervals."""
    point, basis, _ = maximum
    counts = decisions.counts(len(point.policy))
    inverse_hessian = np.linalg.inv(point.gram(point.curvature * counts.sum(), basis))
    freedom = math.inf
    if errors == "hessian":
        whitened = inverse_hessian
    elif errors == "outer":
        outer = point.gram(counts, basis)
        if np.linalg.eigvals(inverse_hessian @ outer).real.min() < _SINGULAR:
            raise EstimationError(
                'The outer product of the scores is singular, so it gives no standard errors. Use errors="hessian".'
            )
        whitened = np.linalg.inv(outer)
    else:
        cluster = np.arange(len(decisions.pair)) if decisions.cluster is None else decisions.cluster
        scores = (point.scores.matrix @ basis).T
        totals = np.array([np.bincount(cluster, decisions.weight * own[decisions.pair]) for own in scores])
        count = totals.shape[1]
        if count <= len(basis):
            raise EstimationError(
                f"The standard errors need more clusters than parameters, but there are {count:,} and {len(basis):,}. "
                'Give a finer cluster=, or use errors="hessian".'
            )
        influence = inverse_hessian @ totals
        whitened = influence @ influence.T * count / (count - 1)
        freedom = count - 1
    matrix = basis @ whitened @ basis.T
    return (matrix + matrix.T) / 2, freedom
