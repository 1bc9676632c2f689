"""A model from a plain .npz file, whose arrays are known by their keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.io.tables.cells import as_in_file
from mdpkit.model.arrays import Layout, from_arrays, from_pairs
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import terminal_states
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


def read_arrays(
    archive: Archive,
    *,
    discount: float | None = None,
    terminal: Any = None,
    start: Any = None,
    normalize: bool = False,
    columns: Mapping[str, str] | None = None,
    layout: Layout | None = None,
) -> MDP:
    """`columns` is {role: key}. `discount` and `start` take the place of the file's, and `terminal` adds to its."""
    try:
        keys = _find_keys(list(archive.arrays), columns or {})
        found = {role: _array(archive, key) for role, key in keys.items()}
        if discount is None and ("discount" not in found or found["discount"].size != 1):
            raise ModelError("It holds no single discount. Give one with discount=, such as 0.95.")
        if keys["transitions"].lower() == "q":  # QuantEcon's name, and so its order of axes
            layout = layout or "sas"
        discount = found["discount"].item() if discount is None else discount
        return _build(found, layout, terminal, start, discount=discount, normalize=normalize)
    except ModelError as error:
        raise type(error)(f"{archive.path}: {error}") from None


def holds_discount(path: Path, columns: Mapping[str, str] | None) -> bool:
    with Archive(path) as archive:
        return archive.kind is not None or "discount" in map(_role_of, [*archive.arrays, *(columns or ())])


def _role_of(name: str) -> str | None:
    return _ROLES.get(name.lower().replace("_", ""))


def _find_keys(keys: list[str], columns: Mapping[str, str]) -> dict[str, str]:
    """The key for each role."""
    has, named = f"Its keys are {', '.join(keys) or 'none'}.", {}
    for name, key in columns.items():
        if (role := _role_of(name)) is None:
            raise ModelError(f"columns= has the role {name!r}. The roles are {', '.join(_SPELLINGS)}.")
        if key not in keys:
            raise ModelError(f"It has no key {key!r}. {has}")
        named[role] = key
    settled = {*named, *(("rewards", "costs") if {"rewards", "costs"} & set(named) else ())}
    found = dict(named)
    for key in keys:
        if (role := _role_of(key)) is None or role in settled or key in named.values():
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
        raise ModelError(
            f"Cannot read {key} ({error}). Save a plain array of numbers or text: not a sparse matrix or other objects."
        ) from None
    return array.astype(str) if array.dtype.kind == "S" else array


def _build(found: dict[str, Array], layout: Layout | None, terminal: Any, start: Any, **options: Any) -> MDP:
    P, names = found["transitions"], found.get("states")
    if P.ndim != (2 if "s_indices" in found else 3):
        raise ModelError(
            f"The transitions have shape {P.shape}. Give (S, A, S) or (A, S, S), or (pairs, S) with s_indices and "
            "a_indices."
        )
    states = Labels.given("state", None if names is None else np.atleast_1d(names), P.shape[-1])
    ends: dict[Any, float] = {}
    for own, given in ((True, _by_label(found.get("terminal"), states)), (False, as_in_file(terminal, states))):
        try:
            positions, worth = terminal_states(given, states)
        except ModelError as error:
            raise (
                ModelError(str(error).replace("terminal=", "Its array of terminal states")) if own else error
            ) from None
        ends |= dict(zip(states.listed(positions), worth.tolist(), strict=True))
    if start is None and (start := found.get("start")) is not None and start.ndim == 0:
        start = states[states.position(_by_label(start, states)[0])]
    options |= {role: found[role] for role in ("rewards", "costs") if role in found}
    options |= {"terminal": ends, "start": as_in_file(start, states), "states": names}
    if "s_indices" not in found:
        return from_arrays(P, layout=layout, actions=found.get("actions"), **options)
    return from_pairs(found["s_indices"], _by_label(found["a_indices"], _actions(found)), P, **options)


def _actions(found: dict[str, Array]) -> Labels | None:
    return Labels("action", np.atleast_1d(found["actions"])) if "actions" in found else None


def _by_label(given: Array | None, labels: Labels | None) -> Any:
    """Whole numbers are positions, unless the labels are numbers themselves."""
    if given is None:
        return None
    given = np.atleast_1d(given)
    if labels is None or given.dtype.kind not in "iu" or (labels.kind == "state" and labels.array.dtype != object):
        return given
    if len(outside := given[(given < 0) | (given >= len(labels))]):
        raise ModelError(f"It names {len(labels):,} {labels.kind}s, but uses {labels.kind} {outside[0]}. Name each.")
    return labels.take(given)
