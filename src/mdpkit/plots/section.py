"""The states that a picture shows: one or two fields vary, and the others are fixed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.labels import Labels
from mdpkit.runtime.jit import Array, Floats, Ints

_LONGEST_LABEL = 28  # characters


def text(label: Any, longest: int = _LONGEST_LABEL) -> str:
    """A label as Matplotlib must get it to show it as it is: two dollar signs would start a formula."""
    shown = str(tuple(label) if isinstance(label, tuple) else f"{label:.6g}" if isinstance(label, float) else label)
    return (shown if len(shown) <= longest else shown[: longest - 1] + "…").replace("$", r"\$")


class Field(NamedTuple):
    """A part of some states or actions: its distinct values, and each one's position among them."""

    name: str
    levels: Labels
    codes: Ints

    @classmethod
    def of(cls, name: str, column: Array) -> "Field":
        levels, codes = Labels.encode(name, column)
        if column.dtype != levels.array.dtype:  # numbers that were held as objects, and so are not yet sorted
            levels, codes = Labels.encode(name, levels.take(codes))
        return cls(name, levels, codes)

    @property
    def numeric(self) -> bool:
        """If so, the levels rise."""
        return self.levels.array.dtype.kind in "iuf" and bool(np.isfinite(self.levels.array).all())

    @property
    def places(self) -> Array:
        """Along an axis."""
        return self.levels.take(self.codes).astype(float) if self.numeric else self.codes


class Section(NamedTuple):
    states: Ints
    fields: list[Field]
    fixed: dict[str, Any]

    def title(self, heading: str) -> str:
        where = ", ".join(f"{text(name)} = {text(value)}" for name, value in self.fixed.items())
        return f"{heading}\nat {where}" if where else heading


def section(
    labels: Labels,
    x: str | None,
    y: str | None,
    at: Mapping[str, Any],
    start: Floats | None = None,
    actions: Ints | None = None,
) -> Section:
    """By default the two fields with the most values vary. The others are fixed where that leaves the most to see."""
    states = np.arange(len(labels))
    columns = labels.columns(states)
    shown = [name for name in (x, y) if name is not None]
    if unknown := [name for name in (*shown, *at) if name not in columns]:
        raise ModelError(f"The states have no field {unknown[0]!r}. Their fields are {', '.join(columns)}.")
    if len({*shown, *at}) < len(shown) + len(at):
        raise ModelError("x=, y= and at= name a field twice. Name each once.")
    fields = {name: Field.of(name, column) for name, column in columns.items()}

    fixed = {}
    for name, value in at.items():
        field, code = fields[name], _code_of(fields[name], value)
        states, fixed[name] = states[field.codes[states] == code], field.levels[code]
    if not len(states):
        raise ModelError(f"No state has {', '.join(f'{k} = {v!r}' for k, v in fixed.items())}. Change at=.")
    if x is None:
        free = [name for name in fields if name not in (*shown, *at)]
        sizes = {name: np.count_nonzero(np.bincount(fields[name].codes[states])) for name in free}
        ranked = sorted(free, key=lambda name: -sizes[name])[: 2 - len(shown)]
        shown = [name for name in free if name in ranked and (sizes[name] > 1 or name == ranked[0])] + shown
    if not shown:
        raise ModelError("at= fixes every field of the state. Leave one out.")
    for name in (name for name in fields if name not in (*shown, *at)):
        codes = fields[name].codes[states]
        code = _richest(codes, None if start is None else start[states], None if actions is None else actions[states])
        states, fixed[name] = states[codes == code], fields[name].levels[code]
    fixed = {name: fixed[name] for name in fields if name in fixed}
    return Section(states, [Field.of(name, columns[name][states]) for name in shown], fixed)


def _richest(codes: Ints, start: Floats | None, actions: Ints | None) -> int:
    """The value with the most different actions; of those, with the most states; and of those, with the start."""
    sizes = np.bincount(codes)
    variety = np.zeros(len(sizes), np.int64)
    if actions is not None:
        pairs = np.unique((actions * len(sizes) + codes)[actions >= 0])
        variety = np.bincount(pairs % len(sizes), minlength=len(sizes))
    return int(np.lexsort((-np.bincount(codes, start), -sizes, -variety))[0])


def _code_of(field: Field, value: Any) -> int:
    """Text also stands for the number that it spells, as it comes from a command line."""
    if value in field.levels:
        return field.levels.position(value)
    spelt = list(map(str, field.levels.array.tolist()))
    if value not in spelt:
        known = ", ".join(spelt if len(spelt) <= 8 else [*spelt[:5], "...", spelt[-1]])
        raise ModelError(f"No state has {field.name} = {value!r}. Give at= one of: {known}.")
    return spelt.index(value)
