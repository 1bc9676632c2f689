"""Find a conic cover: a few feature vectors of which all others are non-negative combinations."""

import numpy as np
from scipy import sparse
from scipy.optimize import nnls

from mdpkit.errors import ModelError
from mdpkit.features.basis import Matrix, check_fits
from mdpkit.features.whitening import column_sizes
from mdpkit.model.rows import dense
from mdpkit.runtime.jit import Floats, Ints

_COVERED = 1e-9  # the distance from the cone, that counts as covered, for a vector of length 1; accuracy rests on it


def conic_cover_of(features: Matrix, most: int) -> Ints:
    """The rows of a cover. Every row is checked against it."""
    if (units := _unit_vectors(sparse.csr_array(features))) is not None:
        return units
    check_fits(2 * features.shape[0], features.shape[1])
    points = dense(features) / column_sizes(features)
    points /= np.linalg.norm(points, axis=1, keepdims=True).clip(1e-300)
    points, rows = np.unique(points, return_index=True, axis=0)
    cover: list[int] = []
    for i, point in enumerate(points):
        gap = _gap(points[cover], point)
        while np.linalg.norm(gap) > _COVERED:
            furthest = int(np.argmax(points @ gap))  # likely an edge of the cone, which covers many at once
            cover.append(i if furthest in cover else furthest)
            if len(cover) > 2 * most:
                cover = _pruned(points, cover, most)
            gap = _gap(points[cover], point)
    kept: Ints = rows[_pruned(points, cover, most)]
    return kept


def _unit_vectors(features: Matrix) -> Ints | None:
    """Non-negative features that each have a state to themselves, as tiles do, are covered by those states."""
    features.eliminate_zeros()
    alone = np.flatnonzero(np.diff(features.indptr) == 1)
    columns, firsts = np.unique(features.indices[features.indptr[alone]], return_index=True)
    covers = (features.data > 0).all() and len(columns) == len(np.unique(features.indices)) > 0
    return alone[firsts] if covers else None


def _gap(edges: Floats, point: Floats) -> Floats:
    """From the nearest point of the edges' cone to the point."""
    return point - nnls(edges.T, point, maxiter=100 * len(edges))[0] @ edges if len(edges) else point


def _pruned(points: Floats, cover: list[int], most: int) -> list[int]:
    for i in list(cover):
        others = [j for j in cover if j != i]
        cover = others if np.linalg.norm(_gap(points[others], points[i])) <= _COVERED / 1000 else cover
    if len(cover) > most:
        raise ModelError(
            f"A conic cover of these features takes more than {most:,} states, as it does for polynomials. "
            "Use tiles or piecewise-linear features, sample the constraints, or raise max_states=."
        )
    return cover
