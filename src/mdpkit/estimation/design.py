"""The features of a payoff, in any form that users give them, as a matrix with a row for each pair."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.errors import ModelError, blaming
from mdpkit.model.functions import needs_more_arguments
from mdpkit.model.labels import listing
from mdpkit.model.matching import is_pandas
from mdpkit.model.mdp import MDP, Payoffs
from mdpkit.model.rows import as_floats, dense, is_sparse
from mdpkit.model.terms import LARGEST_PAYOFF, payoff_name
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.memory import require_room

PayoffFeatures: TypeAlias = Callable[..., Any] | Mapping[str, Payoffs] | ArrayLike
"""A function of (state, action); {name: that feature, in any form that `MDP.replace` takes}; or an array."""

_BYTES_PER_ENTRY = 64  # of the matrix, with the scores and their temporaries; only the check for memory rests on it


class Design(NamedTuple):
    names: list[str]
    matrix: Floats
    """In the sign of the model's payoffs."""
    keys: list[Any]
    """The features' own names."""
    by_position: bool
    """Whether some were given as an array, which fits no other model."""


def design(features: Any, mdp: MDP, extra: tuple[Any, ...], names: Sequence[str] | None = None) -> Design:
    """`extra` holds a `Model`'s params, which a function may take last. `names` replace the features' own."""
    if isinstance(features, list | tuple) and features and all(map(callable, features)):
        features = {f"theta_{j}": function for j, function in enumerate(features)}
    by_position = not callable(features)
    if callable(features):
        keys, matrix = _from_function(features, mdp, extra)
    elif isinstance(features, Mapping) or hasattr(features, "columns"):
        keys = list(getattr(features, "columns", features))
        if hasattr(features, "columns") and "action" in keys:
            raise ModelError(
                "features has a column 'action', but a frame's rows are taken in the order of the model's pairs, and "
                "each column is a feature. Give a function of (state, action) that looks up the row."
            )
        matrix = np.array([_column(key, features[key], mdp, extra) for key in keys]).reshape(-1, mdp.n_pairs).T
        by_position = not all(callable(features[key]) or isinstance(features[key], Mapping) for key in keys)
    else:
        keys, matrix = None, _from_array(features, mdp)

    count = matrix.shape[1]
    if not count:
        raise ModelError("There are no features. Give at least one.")
    keys = list(keys or (f"theta_{j}" for j in range(count)))
    names = [names] if isinstance(names, str) else list(map(str, keys if names is None else names))
    if len(set(names)) != count or len(names) != count:
        raise ModelError(f"names= must name each of the {count:,} features once; got {listing(names)}.")
    if not (valid := np.abs(matrix) <= LARGEST_PAYOFF).all():
        pair, j = np.argwhere(~valid)[0]
        raise ModelError(
            f"The feature {names[j]!r} is {matrix[pair, j]} in {mdp.describe_pair(pair)}. Give a finite number."
        )
    require_room(_BYTES_PER_ENTRY * matrix.size, f"Estimating {count:,} parameters", "Use fewer features or states.")
    return Design(names, np.asfortranarray(matrix), keys, by_position)


def _from_function(function: Callable[..., Any], mdp: MDP, extra: tuple[Any, ...]) -> tuple[list[Any] | None, Floats]:
    """With the names that its dicts or named tuples give. A dict may leave out the zeros."""
    extra = extra if extra and needs_more_arguments(function, 2) else ()
    rows: list[Any] = []
    try:
        for pair in zip(
            mdp.state_labels.listed(mdp.state_codes()), mdp.action_labels.listed(mdp.action_code), strict=True
        ):
            rows.append(function(*pair, *extra))
    except Exception:
        with blaming(f"In the features of {mdp.describe_pair(len(rows))}"):
            raise
    names = getattr(rows[0], "_fields", None)
    by_name = [hasattr(row, "keys") for row in rows]  # a dict, or a row of a pandas frame
    if any(by_name):
        if not all(by_name):
            raise _unlike_the_others(by_name.index(False), rows, mdp)
        names = list(dict.fromkeys(name for row in rows for name in row.keys()))  # noqa: SIM118
        rows = [[row.get(name, 0.0) for name in names] for row in rows]
    try:
        return names, np.array(rows, float).reshape(len(rows), -1)
    except (TypeError, ValueError):
        odd = next(pair for pair, row in enumerate(rows) if _shape(row) is None or _shape(row) != _shape(rows[0]))
        raise _unlike_the_others(odd, rows, mdp) from None


def _unlike_the_others(pair: int, rows: list[Any], mdp: MDP) -> ModelError:
    return ModelError(
        f"The features of {mdp.describe_pair(pair)} are {rows[pair]!r}. Give the same count of numbers for every "
        "state and action, or always a dict."
    )


def _shape(row: Any) -> tuple[int, ...] | None:
    try:
        return np.array(row, float).shape
    except (TypeError, ValueError):
        return None


def _column(name: Any, feature: Any, mdp: MDP, extra: tuple[Any, ...]) -> Floats:
    if callable(feature):
        matrix = _from_function(feature, mdp, extra)[1]
        if matrix.shape[1] != 1:
            raise ModelError(f"The feature {name!r} gives {matrix.shape[1]} numbers. Give one.")
        return matrix[:, 0]
    try:
        return mdp.replace(**{f"{payoff_name(mdp.sense)}s": feature}).payoffs
    except ModelError as error:
        raise ModelError(f"In the feature {name!r}, which is read as payoffs are: {error}") from None


def _from_array(features: Any, mdp: MDP) -> Floats:
    if is_pandas(features):
        return _column(features.name, features, mdp, ())[:, None]
    if not (is_sparse(features) or isinstance(features, Sequence) or hasattr(features, "__array__")):
        raise ModelError(f"features is a {type(features).__name__}. Give a function of (state, action), or an array.")
    array = as_floats(dense(features) if is_sparse(features) else features, "features")
    if array.ndim in (1, 2) and len(array) == mdp.n_pairs:
        return array.reshape(mdp.n_pairs, -1)
    codes = mdp.action_columns(array.shape[:2]) if array.ndim == 3 else None
    if codes is None:
        raise ModelError(
            f"features has shape {array.shape}. Give a row for each of the {mdp.n_pairs:,} pairs, an array of states "
            "by actions by features, or a function of (state, action)."
        )
    matrix: Floats = array[mdp.state_codes(), codes.searchsorted(mdp.action_code)]
    return matrix
