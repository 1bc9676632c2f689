"""Notice states that are one and the same but for rounding, such as 0.3 and 0.1 + 0.2.

Honest floats may lie just as close, as 1 - 2**-k do. But those approach each other gradually, whereas twins form a
tight cluster with a wide gap around it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from mdpkit.errors import ModelError

# Only what is refused rests on these, and no bound.
_CLOSE = 5e-13  # relative distance that thousands of roundings may add up to
_ISOLATED = 1e6  # how many times its own width a cluster of twins lies from all other values
_RESIDUE = 1e-10  # the most that cancellation leaves of 0, relative to the next larger value

Place = tuple[int, ...]
"""Of a number within nested tuples."""


def refuse_twins(states: list[Any]) -> None:
    values: defaultdict[Place, set[float]] = defaultdict(set)
    for state in states:
        for place, value in _floats(state):
            values[place].add(value)
    merged = {(place, twin): kept for place, own in values.items() for twin, kept in _twins(sorted(own | {0.0}))}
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


def _floats(label: Any, place: Place = ()) -> Iterator[tuple[Place, float]]:
    if isinstance(label, tuple):
        for i, part in enumerate(label):
            yield from _floats(part, (*place, i))
    elif isinstance(label, float) and math.isfinite(label):
        yield place, label
        if math.isclose(label, round(label), rel_tol=_CLOSE):  # its twin may be an int
            yield place, float(round(label))


def _rounded(label: Any, merged: dict[tuple[Place, float], float], place: Place = ()) -> Any:
    if isinstance(label, tuple):
        return tuple(_rounded(part, merged, (*place, i)) for i, part in enumerate(label))
    return merged.get((place, label), label)


def _twins(rising: list[float]) -> Iterator[tuple[float, float]]:
    """Each value that has twins, with the one that stands for them all."""
    values = np.array(rising)
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    ends = np.flatnonzero(gaps[1:] > _CLOSE * np.abs(values)) + 1
    starts = np.append(0, ends[:-1])
    widths = values[ends - 1] - values[starts]
    isolated = (widths > 0) & (_ISOLATED * widths < np.minimum(gaps[starts], gaps[ends]))
    for start, end in zip(starts[isolated], ends[isolated], strict=True):
        if not all(value.is_integer() for value in rising[start:end]):  # large counts are exact
            yield from ((value, rising[start]) for value in rising[start:end])

    # What cancellation leaves of 0 is far below every honest value, and has no bits below the last ones of those.
    sizes = np.unique(np.abs(values))[1:]
    jumps = np.flatnonzero(sizes[:-1] < _RESIDUE * sizes[1:])
    if len(jumps):
        honest = float(sizes[jumps[0] + 1])
        residues = [value for value in rising if abs(value) < honest]
        if all(value % (math.ulp(honest) / 4) == 0 and abs(value) < _RESIDUE for value in residues):
            yield from ((value, 0.0) for value in residues)
