"""Notice states that are one and the same but for rounding, such as 0.3 and 0.1 + 0.2.

Honest floats may lie just as close, as 1 - 2**-k do. But those approach each other gradually, whereas twins form a
tight cluster with a wide gap around it.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mdpkit.errors import ModelError


class _Precision(NamedTuple):
    """What counts as rounding in one type of float. Only what is refused rests on these, and no bound."""

    dtype: Any
    close: float
    """The relative distance that many roundings may add up to."""
    isolated: float
    """How many times its own width a cluster of twins lies from all other values."""
    residue: float
    """The most that cancellation leaves of 0, relative to the next larger value."""


_DOUBLE = _Precision(np.float64, close=5e-13, isolated=1e6, residue=1e-10)
_SINGLE = _Precision(np.float32, close=4e-6, isolated=1e3, residue=1e-5)

Place = tuple[int, ...]
"""Of a number within nested tuples and dataclasses."""


def refuse_twins(states: list[Any]) -> None:
    if not _may_hold_floats(states):
        return
    values: defaultdict[Place, set[float]] = defaultdict(set)
    precisions: dict[Place, _Precision] = {}
    for state in states:
        for place, number in _floats(state):
            if isinstance(number, np.float32):
                precisions[place] = _SINGLE
            value = float(number)
            values[place].add(value)
            if math.isclose(value, round(value), rel_tol=precisions.get(place, _DOUBLE).close):
                values[place].add(float(round(value)))  # its twin may be an int
    merged = {
        (place, twin): kept
        for place, own in values.items()
        for twin, kept in _twins(sorted(own | {0.0}), precisions.get(place, _DOUBLE))
    }
    if not merged:
        return
    seen: dict[Any, Any] = {}
    for state in states:
        first = seen.setdefault(_rounded(state, merged), state)
        if first is not state:
            raise ModelError(
                f"The states {first!r} and {state!r} differ only by the rounding of floats, and would count as two. "
                "Count in whole steps, as with 3 for 0.3, or round each next state, as with round(x, 9)."
            )


def _may_hold_floats(labels: list[Any]) -> bool:
    """A quick look, level by level."""
    while labels:
        kinds = set(map(type, labels))
        if any(issubclass(kind, float | np.floating) or dataclasses.is_dataclass(kind) for kind in kinds):
            return True
        tuples = {kind for kind in kinds if issubclass(kind, tuple)}
        nested = labels if tuples == kinds else [label for label in labels if type(label) in tuples] if tuples else []
        labels = list(itertools.chain.from_iterable(nested))
    return False


def _unpacked(label: Any) -> Any:
    """A dataclass as a tuple of what its equality compares. Anything else is unchanged."""
    if not dataclasses.is_dataclass(type(label)) or not label.__dataclass_params__.eq:
        return label
    return type(label), *(getattr(label, field.name) for field in dataclasses.fields(label) if field.compare)


def _floats(label: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    label = _unpacked(label)
    if isinstance(label, tuple):
        for i, part in enumerate(label):
            yield from _floats(part, (*place, i))
    elif isinstance(label, float | np.floating) and math.isfinite(label):
        yield place, label


def _rounded(label: Any, merged: dict[tuple[Place, float], float], place: Place = ()) -> Any:
    label = _unpacked(label)
    if isinstance(label, tuple):
        return tuple(_rounded(part, merged, (*place, i)) for i, part in enumerate(label))
    return merged.get((place, label), label)


def _twins(rising: list[float], precision: _Precision) -> Iterator[tuple[float, float]]:
    """Each value that has twins, with the one that stands for them all."""
    values = np.array(rising)
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    ends = np.flatnonzero(gaps[1:] > precision.close * np.abs(values)) + 1
    starts = np.append(0, ends[:-1])
    widths = values[ends - 1] - values[starts]
    isolated = (widths > 0) & (precision.isolated * widths < np.minimum(gaps[starts], gaps[ends]))
    for start, end in zip(starts[isolated], ends[isolated], strict=True):
        if not all(value.is_integer() for value in rising[start:end]):  # large counts are exact
            yield from ((value, rising[start]) for value in rising[start:end])

    # What cancellation leaves of 0 is far below every honest value, and has no bits below the last ones of those.
    sizes = np.unique(np.abs(values))[1:]
    jumps = np.flatnonzero(sizes[:-1] < precision.residue * sizes[1:])
    if len(jumps):
        honest = float(sizes[jumps[0] + 1])
        residues = [value for value in rising if abs(value) < honest]
        last_bit = float(np.spacing(precision.dtype(honest)))
        if all(value % (last_bit / 4) == 0 and abs(value) < precision.residue for value in residues):
            yield from ((value, 0.0) for value in residues)
