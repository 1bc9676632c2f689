"""Labels and models as the fields of an `Archive`."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.axes import AxisGrid, axes_of
from mdpkit.model.clock import Clock
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import Form, GridLabels, NamedLabels, SortedLabels
from mdpkit.model.mdp import MDP
from mdpkit.model.outline import Outline
from mdpkit.model.rows import Rows
from mdpkit.model.terms import check_sense, checked_discount, signed
from mdpkit.native.archive import Archive
from mdpkit.runtime.jit import Array, Ints, as_signed, frozen

Fields = dict[str, Any]


def pack_labels(labels: Labels, name: str) -> Fields:
    if isinstance(labels, GridLabels | SortedLabels):
        example = labels.form.example
        form = {"example": _to_json(example), "fields": labels.form.fields}
        if isinstance(labels, GridLabels):
            return {name: {"grid": [list(map(int, labels.low)), list(map(int, labels.shape))]} | form}
        return {name: form, f"{name}_points": labels.points}
    if isinstance(labels, AxisGrid):
        axes = [[x.start, x.stop, x.step] if isinstance(x, range) else None for x in labels.axes]
        reals = {f"{name}_axis_{i}": x.points for i, x in enumerate(labels.axes) if not isinstance(x, range)}
        return {name: {"axes": axes, "example": _to_json(labels.example), "fields": labels.fields}} | reals
    if labels.numbered:
        return {name: len(labels)}
    listed = [_to_json(label) for label in labels.array] if labels.array.dtype == object else labels.array
    return {name: listed} | ({f"{name}_fields": labels.fields} if isinstance(labels, NamedLabels) else {})


def unpack_labels(archive: Archive, name: str, kind: str) -> Labels:
    packed, types = archive[name], dict[Any, Any]()
    if isinstance(packed, dict) and "axes" in packed:
        grid = [range(*x) if x else archive.array(f"{name}_axis_{i}", "f", -1) for i, x in enumerate(packed["axes"])]
        return AxisGrid(axes_of(tuple(grid))[0], _from_json(packed["example"], types), packed["fields"])
    if isinstance(packed, dict):
        form = Form(_from_json(packed["example"], types), packed["fields"] and tuple(packed["fields"]))
        if "grid" in packed:
            return GridLabels(kind, form, *packed["grid"])
        return SortedLabels(kind, form, archive.array(f"{name}_points", "i", -1, form.width))
    if isinstance(packed, list):
        packed = np.fromiter((_from_json(label, types) for label in packed), object, len(packed))
    elif not isinstance(packed, int):
        packed = archive.array(name, "iufb", -1)
    fields = f"{name}_fields"
    return NamedLabels(kind, packed, archive[fields]) if fields in archive else Labels(kind, packed)


def _to_json(label: Any) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    if label is None or type(label) in (str, int, float, bool):
        return label
    if isinstance(label, tuple) and hasattr(label, "_fields"):
        return {"named": [type(label).__name__, label._fields], "of": list(map(_to_json, label))}
    if isinstance(label, tuple):
        return list(map(_to_json, label))
    if isinstance(label, frozenset):
        return {"set": list(map(_to_json, label))}
    raise ModelError(
        f"The label {label!r} is a {type(label).__name__}, which a file cannot hold without pickle. "
        "Use text, numbers, or tuples or frozensets of them; or save a table, such as a .csv file."
    )


def _from_json(packed: Any, types: dict[Any, Any]) -> Any:
    if isinstance(packed, list):
        return tuple(_from_json(part, types) for part in packed)
    if not isinstance(packed, dict):
        return packed
    if "set" in packed:
        return frozenset(_from_json(packed["set"], types))
    key = _from_json(packed["named"], types)
    if key not in types:
        types[key] = collections.namedtuple(*key, rename=True)
    return types[key](*_from_json(packed["of"], types))


def pack_outline(mdp: Enumerated, actions: Labels) -> Fields:
    terminal = np.flatnonzero(mdp.terminal)
    fields: Fields = {name: getattr(mdp, name) for name in ("discount", "sense", "n_pairs", "n_transitions")}
    fields |= {"terminal": terminal, "terminal_worth": signed(mdp.terminal_reward[terminal], mdp.sense)}
    if mdp.clock:
        fields["clock"] = dataclasses.asdict(mdp.clock)
    if mdp.start is not None:
        possible = np.flatnonzero(mdp.start)
        fields |= {"start": possible, "start_probability": mdp.start[possible]}
    return fields | pack_labels(mdp.state_labels, "states") | pack_labels(actions, "actions")


def unpack_outline(archive: Archive) -> Outline:
    states, actions = unpack_labels(archive, "states", "state"), unpack_labels(archive, "actions", "action")
    sense = archive["sense"]
    check_sense(sense)
    idle, worth, start = np.zeros(len(states), bool), np.zeros(len(states)), None
    terminal = archive.array("terminal", "i", -1)
    idle[terminal] = True
    worth[terminal] = signed(archive.array("terminal_worth", "f", len(terminal)), sense)
    if "start" in archive:
        start = np.zeros(len(states))
        start[archive.array("start", "i", -1)] = archive.array("start_probability", "f", -1)
    discount = checked_discount(archive["discount"], undiscounted=True)
    counts = archive["n_pairs"], archive["n_transitions"]
    clock = Clock(**archive["clock"]) if "clock" in archive else None
    return Outline(states, frozen(worth), start, discount, sense, frozen(idle), counts, actions, clock=clock)


def pack_model(mdp: MDP) -> Fields:
    first, successor = map(as_signed, mdp.stored().rows[:2])
    own = {} if mdp.own_payoffs is None else {"own_payoffs": mdp.own_payoffs}
    return (
        pack_outline(mdp, mdp.action_labels)
        | own
        | {
            "first_pair": mdp.first_pair,
            "action": mdp.action_code,
            "payoff": mdp.payoffs,
            "first_transition": first,
            "successor": successor,
            "probability": mdp.rows.probability,
            "cancelled": mdp.cancelled_reward,
            "extra_roundings": mdp.extra_roundings,
            "must_end": mdp.must_end,
            "horizon": mdp.horizon,
        }
    )


def unpack_model(archive: Archive) -> MDP:
    """Checked like any other, since a bad index would crash the process."""
    outline = unpack_outline(archive)
    mdp = assemble(unpack_draft(archive, outline, 0, outline.n_states, archive.array), discount=outline.discount)
    start = None if outline.start is None else frozen(outline.start)
    asked = {name: archive[name] for name in ("must_end", "horizon") if name in archive}
    return dataclasses.replace(mdp, terminal_reward=outline.terminal_reward, start=start, **asked)


def unpack_draft(archive: Archive, outline: Outline, begin: int, end: int, read: Callable[..., Array]) -> Draft:
    """The rows of a range of states."""

    def stretch(name: str, kinds: str, count: int, part: slice) -> Array:
        array = read(name, kinds, count)[part]
        return array if array.flags.writeable else np.array(array)

    def starts(name: str, count: int, part: slice, most: int) -> tuple[Ints, slice]:
        first = stretch(name, "i", count + 1, slice(part.start, part.stop + 1))
        if first[0] < 0 or first[-1] > most or (first[1:] < first[:-1]).any():
            raise ValueError(f"{name} is out of order")
        return first - first[0], slice(int(first[0]), int(first[-1]))

    n_pairs, n_entries = outline.counts
    first_pair, pairs = starts("first_pair", outline.n_states, slice(begin, end), n_pairs)
    first, entries = starts("first_transition", n_pairs, pairs, n_entries)
    action, payoff = stretch("action", "i", n_pairs, pairs), stretch("payoff", "f", n_pairs, pairs)
    if len(action) and not 0 <= action.min() <= action.max() < len(outline.action_labels):
        raise ValueError("an action is out of range")
    successor = stretch("successor", "i", n_entries, entries)
    rows = Rows.of(first, successor, stretch("probability", "f", n_entries, entries))
    state = np.repeat(np.arange(begin, end), np.diff(first_pair))
    draft = Draft(outline.state_labels, outline.action_labels, state, action, rows, payoff, outline.sense)
    draft.cancelled, draft.extra_roundings = float(archive["cancelled"]), int(archive["extra_roundings"])
    draft.ends_if_idle = True
    draft.clock = outline.clock
    if "own_payoffs" in archive:
        draft.own_payoffs = stretch("own_payoffs", "f", n_entries, entries)
    return draft
