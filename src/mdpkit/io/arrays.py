"""A model from files of plain arrays: .npz and .mat, whose arrays are known by their keys, or two .npy files."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.io.tables.cells import as_in_file
from mdpkit.model.arrays import Layout, from_arrays, from_pairs
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import either_payoff, payoff_name, terminal_states
from mdpkit.native.archive import Archive
from mdpkit.runtime.jit import Array

_SPELLINGS = {
    "transitions": "p t q transition tx tx_mat transition_matrix transition_probabilities probability probabilities",
    "rewards": "r reward r_mat reward_matrix",
    "costs": "c cost c_mat cost_matrix",
    "start": "d_0 mu_0 p_0 initial initial_state initial_distribution initial_state_distrib start_state",
    "discount": "gamma beta discount_factor",
    "terminal": "terminals terminal_states",
    "states": "state_names state_labels",
    "actions": "action_names action_labels",
    "s_indices": "",
    "a_indices": "",
}
_ROLES = {name.replace("_", ""): role for role, names in _SPELLINGS.items() for name in (role, *names.split())}
# NumPy stores objects as a pickle, and opening a pickle can run any code.
_NO_OBJECTS = "Save a plain array of numbers or text, such as np.stack(matrices): objects are never read."


def read_npz(archive: Archive, columns: Mapping[str, str] | None, layout: Layout | None, **terms: Any) -> MDP:
    """`columns` is {role: key}."""
    with _naming(archive.path):
        keys = _find_keys(list(archive.arrays), columns or {})
        found = {role: _array(archive, key) for role, key in keys.items()}
        if keys["transitions"].lower() == "q":  # QuantEcon's name, and so its order of axes
            layout = layout or "sas"
        return _build(found, layout, **terms)


def read_mat(path: Path, columns: Mapping[str, str] | None, layout: Layout | None, **terms: Any) -> MDP:
    from mdpkit.io import matlab  # SciPy is slow to import

    variables = matlab.read_variables(path)
    with _naming(path):
        keys = _find_keys(list(variables), columns or {})
        found, layout = matlab.as_arrays({role: variables[key] for role, key in keys.items()}, layout)
        for role in ("start", "terminal"):
            own = found.get(role)
            if own is None or (role == "start" and own.size > 1) or own.dtype.kind in "bU":
                continue
            if own.size and (terms[role] is None or (isinstance(terms[role], Mapping) and not terms[role])):
                raise ModelError(
                    f"Its variable {keys[role]} gives states by number, which MATLAB counts from 1 and mdpkit from 0. "
                    f"Give them in {role}=, counted from 0."
                )
            del found[role]
        if "start" in found and found["start"].dtype.kind == "U":
            found["start"] = found["start"].squeeze()
        return _build(found, layout, **terms)


def read_npy(path: Path, rewards: Any, costs: Any, layout: Layout | None, **terms: Any) -> MDP:
    """The transitions from one file, and the payoffs from a second."""
    with _naming(path):
        second, sense = either_payoff(rewards, costs)
        name = f"{payoff_name(sense)}s"
        if not isinstance(second, str | os.PathLike) or Path(second).suffix.lower() != ".npy":
            raise ModelError(f"It holds an array of transitions, so {name}= must name an .npy file.")
    found = {"transitions": _npy(path), name: _npy(Path(second))}
    with _naming(path):
        return _build(found, layout, **terms)


def has_three_axes(path: Path) -> bool:
    """Whether it is an .npy file with an array of transitions, rather than with the rows of a table."""
    with contextlib.suppress(OSError, ValueError, EOFError):  # the reader words the error
        return path.suffix.lower() == ".npy" and np.lib.format.open_memmap(path, "r").ndim == 3
    return False


def holds_discount(path: Path, columns: Mapping[str, str] | None) -> bool:
    if path.suffix.lower() == ".mat":
        from mdpkit.io import matlab

        return "discount" in map(_role_of, [*matlab.read_variables(path), *(columns or ())])
    with Archive(path) as archive:
        return archive.kind is not None or "discount" in map(_role_of, [*archive.arrays, *(columns or ())])


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{path}: {error}") from None


def _npy(path: Path) -> Array:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r")).copy()
    except (OSError, ValueError, EOFError) as error:
        raise ModelError(f"Cannot read {path} ({error}). {_NO_OBJECTS}") from None


def _role_of(name: str) -> str | None:
    return _ROLES.get(name.lower().replace("_", ""))


def _find_keys(keys: list[str], columns: Mapping[str, str]) -> dict[str, str]:
    """The key for each role."""
    has = f"Its keys are {', '.join(keys) or 'none'}."
    named = {}
    for name, key in columns.items():
        role = _role_of(name)
        if role is None:
            raise ModelError(f"columns= has the role {name!r}. The roles are {', '.join(_SPELLINGS)}.")
        if key not in keys:
            raise ModelError(f"It has no key {key!r}. {has}")
        named[role] = key
    settled = {*named, *(("rewards", "costs") if {"rewards", "costs"} & set(named) else ())}
    found = dict(named)
    for key in keys:
        role = _role_of(key)
        if role is None or role in settled or key in named.values():
            continue
        if role in found:
            raise ModelError(
                f"Both {found[role]} and {key} could hold the {role}. {has} Choose with columns={{{role!r}: {key!r}}}."
            )
        found[role] = key
    if "rewards" in found and "costs" in found:
        raise ModelError(
            f"It has both rewards, {found['rewards']}, and costs, {found['costs']}. {has} "
            f"Choose with columns={{'rewards': {found['rewards']!r}}} or columns={{'costs': {found['costs']!r}}}."
        )
    pairs = ["s_indices", "a_indices"] if {"s_indices", "a_indices"} & set(found) else []
    for role in ("transitions", "costs" if "costs" in found else "rewards", *pairs):
        if role not in found:
            raise ModelError(f"No key is known to hold the {role}. {has} Name one with columns={{{role!r}: KEY}}.")
    return found


def _array(archive: Archive, key: str) -> Array:
    archive.require_room_for(key)
    try:
        array: Array = archive.arrays[key]
    except ValueError as error:
        raise ModelError(f"Cannot read {key} ({error}). {_NO_OBJECTS}") from None
    return array.astype(str) if array.dtype.kind == "S" else array


def _build(
    found: dict[str, Array],
    layout: Layout | None,
    *,
    discount: float | None,
    terminal: Any,
    start: Any,
    normalize: bool,
) -> MDP:
    """`discount` and `start` take the place of the file's, and `terminal` adds to its."""
    if discount is None:
        if "discount" not in found or found["discount"].size != 1:
            raise ModelError("It holds no single discount. Give one with discount=, such as 0.95.")
        discount = found["discount"].item()
    P, names = found["transitions"], found.get("states")
    shape = (len(P), *P[0].shape) if P.dtype == object and len(P) else P.shape
    if len(shape) != (2 if "s_indices" in found else 3):
        raise ModelError(
            f"The transitions have shape {shape}. Give (S, A, S), (A, S, S) or (S, S, A); or (pairs, S) with "
            "s_indices and a_indices."
        )
    n_states = shape[-1] if len(shape) == 2 else sorted(shape)[1]  # of three lengths, two are S
    states = Labels.given("state", None if names is None else np.atleast_1d(names), n_states)
    try:
        ends = _worths(_by_label(found.get("terminal"), states), states)
    except ModelError as error:
        raise ModelError(str(error).replace("terminal=", "Its array of terminal states", 1)) from None
    ends |= _worths(as_in_file(terminal, states), states)
    start = found.get("start") if start is None else start
    if isinstance(start, np.ndarray) and start.ndim == 0:
        start = states[states.position(_by_label(start, states)[0])]
    options: dict[str, Any] = {role: found[role] for role in ("rewards", "costs") if role in found}
    options |= {"discount": discount, "terminal": ends or None, "start": as_in_file(start, states)}
    options["normalize"] = normalize
    if "s_indices" not in found:
        return from_arrays(P, layout=layout, states=names, actions=found.get("actions"), **options)
    return from_pairs(found["s_indices"], _by_label(found["a_indices"], _actions(found)), P, states=names, **options)


def _worths(terminal: Any, states: Labels) -> dict[Any, float]:
    positions, worth = terminal_states(terminal, states)
    return dict(zip(states.listed(positions), worth.tolist(), strict=True))


def _actions(found: dict[str, Array]) -> Labels | None:
    return Labels("action", np.atleast_1d(found["actions"])) if "actions" in found else None


def _by_label(given: Array | None, labels: Labels | None) -> Any:
    """Whole numbers are positions, unless the labels are numbers themselves."""
    if given is None:
        return None
    given = np.atleast_1d(given)
    if labels is None or given.dtype.kind not in "iu" or (labels.kind == "state" and labels.array.dtype != object):
        return given
    outside = given[(given < 0) | (given >= len(labels))]
    if len(outside):
        raise ModelError(f"It names {len(labels):,} {labels.kind}s, but uses {labels.kind} {outside[0]}. Name each.")
    return labels.take(given)
