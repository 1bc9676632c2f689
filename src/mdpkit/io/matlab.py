"""The variables of a MATLAB .mat file, as the arrays that NumPy would have."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from scipy import io

from mdpkit.errors import ModelError
from mdpkit.model.arrays import Layout
from mdpkit.model.rows import is_sparse
from mdpkit.model.terms import SUM_TOLERANCE

_DAMAGE = (io.matlab.MatReadError, zlib.error, OSError, LookupError, TypeError, ValueError)


def read_variables(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ModelError(f"{path}: no such file. Check the path.")
    try:
        variables = io.loadmat(path, mat_dtype=True)
    except NotImplementedError:
        raise ModelError(f"{path} is in MATLAB's format 7.3. Save it again with save(..., '-v7').") from None
    except _DAMAGE as error:
        raise ModelError(
            f"{path} is cut off, damaged or not a .mat file ({error}). Save it again with save(..., '-v7')."
        ) from None
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def as_arrays(found: dict[str, Any], layout: Layout | None) -> tuple[dict[str, Any], Layout | None]:
    """The variables by role, and the layout. MATLAB gives everything two axes or more, and drops a last one of 1."""
    if "s_indices" in found:
        raise ModelError("Its s_indices could count from 0 or from 1. Give the transitions as a cell array instead.")
    found = {role: _plain(value) for role, value in found.items()}
    P = found["transitions"]
    if P.ndim == 2:  # the only action's
        P = found["transitions"] = _per_action([P])
        for role in found.keys() & {"rewards", "costs"}:
            if found[role].ndim == 2:  # by transition
                found[role] = _per_action([found[role]])
    # With as many actions as states, MATLAB's order of axes holds, unless another would be valid too.
    is_cube = P.ndim == 3 and len(set(P.shape)) == 1
    if layout is None and is_cube and not np.allclose(P.sum(axis=2), 1, atol=SUM_TOLERANCE):
        layout = "ssa"
    return found, layout


def _plain(value: Any) -> Any:
    """A vector with one axis, and a cell array as names or as a matrix for each action."""
    if is_sparse(value):
        return value.toarray().ravel() if 1 in value.shape else value
    if value.dtype != object:
        return value.ravel() if value.ndim == 2 and 1 in value.shape else value
    cells = value.ravel()
    if all(cell.dtype.kind == "U" and cell.size == 1 for cell in cells):
        return np.array([cell.item() for cell in cells])
    return _per_action(list(cells))


def _per_action(matrices: list[Any]) -> Any:
    return np.fromiter(matrices, object, len(matrices))
