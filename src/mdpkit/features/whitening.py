"""Change the basis of features, so that raw powers and nearly equal columns do no numerical harm."""

import numpy as np
from scipy import sparse

from mdpkit.features.basis import Matrix
from mdpkit.model.rows import dense
from mdpkit.runtime.jit import Floats

_MOST_ROTATED = 400  # columns, beyond which they are only scaled; speed rests on it
_DEPENDENT = 1e-10  # a relative singular value that counts as 0; accuracy rests on it


def column_sizes(matrix: Matrix, if_zero: Floats | float = 1.0) -> Floats:
    """The largest magnitude in each column, or `if_zero` where that is 0."""
    sizes = dense(abs(matrix).max(axis=0)).ravel() if matrix.shape[0] else np.zeros(matrix.shape[1])
    return np.where(sizes > 0, sizes, if_zero)


def whitening(matrix: Matrix, *, invertible: bool = False, if_zero: Floats | float = 1.0) -> Matrix:
    """R such that the columns of matrix·R are of like size and, if they are few and dense, at right angles.

    Directions in which the columns are dependent are dropped, unless R must be `invertible`.
    """
    scale = 1 / column_sizes(matrix, if_zero)
    if sparse.issparse(matrix) or len(scale) > _MOST_ROTATED or (np.count_nonzero(matrix, axis=1) <= 1).all():
        return sparse.diags_array(scale, format="csr")
    _, singular, directions = np.linalg.svd(np.linalg.qr(matrix * scale, mode="r") / np.sqrt(len(matrix)))
    singular = np.pad(singular, (0, len(scale) - len(singular)))
    independent = singular > _DEPENDENT * singular[0]
    rotation = scale[:, None] * directions.T / np.where(independent, singular, singular[0])
    return rotation if invertible else rotation[:, independent]
