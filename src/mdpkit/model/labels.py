"""The user's names for states and actions, and their positions in arrays."""

import dataclasses
import difflib
import numbers
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mdpkit.errors import ModelError, UnknownLabelError
from mdpkit.runtime.jit import Array, Ints, frozen

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

RESERVED_COLUMNS = {"action", "value", "lower", "upper", "run", "step", "reward", "cost"}
"""Of results, and so no name for a part of a state."""

_MOST_COMPARED = 20_000  # labels searched for a likely misspelling; only the speed of an error rests on it


def plain(label: Any) -> Any:
    """A NumPy scalar as a Python one, and a list or an array as a tuple."""
    label = label.tolist() if isinstance(label, np.generic | np.ndarray) else label
    return tuple(map(plain, label)) if isinstance(label, list) else label


def canonical_text(label: Any) -> str:
    """Its `repr`, but with the members of any set in one order, however the set was built and in any process."""
    if "frozenset({" not in (text := repr(label)):
        return text
    if isinstance(label, frozenset):
        if all(isinstance(member, int) for member in label):
            return repr(frozenset(sorted(label)))
        return f"frozenset({sorted(map(canonical_text, label))})"
    if dataclasses.is_dataclass(label):
        label = tuple(getattr(label, field.name) for field in dataclasses.fields(label))
    return f"({', '.join(map(canonical_text, label))})" if isinstance(label, tuple) else text


def listing(labels: Sequence[Any], most: int = 10) -> str:
    """The first few, for a message."""
    shown = ", ".join(repr(label.item() if isinstance(label, np.generic) else label) for label in labels[:most])
    return shown if len(labels) <= most else f"{shown}, ..."


def label_array(labels: Iterable[Any]) -> Array:
    """A flat array: of numbers if the labels are numbers of one kind, else of the objects themselves."""
    if isinstance(labels, range) or hasattr(labels, "__array__"):
        array = np.asarray(labels)
        if array.ndim == 1 and array.dtype.kind in "iufb":
            return array
        labels = array.tolist()
    items = list(map(plain, labels))
    if set(map(type, items)) in ({float}, {int}, {bool}) and (array := np.array(items)).tolist() == items:
        return array
    return np.fromiter(items, object, len(items))


def joined_columns(first: dict[str, Array], *others: dict[str, Array]) -> dict[str, Array]:
    """Side by side. A part of the state that is named like a later column, such as time, gets an underscore."""
    rest = {name: column for columns in others for name, column in columns.items()}
    own = dict[str, Array]()
    for name, column in first.items():
        clash = name in rest
        while clash:
            name += "_"
            clash = name in rest or name in first or name in own
        own[name] = column
    return own | rest


def frame_of(columns: dict[str, Array]) -> "pl.DataFrame":
    """A Polars frame, with nulls for NaN. A column of labels gets a native type where they all have the same one."""
    import polars as pl

    def series(column: Array) -> pl.Series:
        if column.dtype != object:
            return pl.Series(column, nan_to_null=True)
        kinds = set(map(type, column)) - {type(None)}
        native = len(kinds) <= 1 and kinds < {int, float, str, bool}
        return pl.Series(column.tolist(), dtype=None if native else pl.Object)

    return pl.DataFrame({name: series(column) for name, column in columns.items()})


def to_pandas(frame: "pl.DataFrame") -> "pd.DataFrame":
    """By way of NumPy, since Polars' own way needs pyarrow."""
    try:
        import pandas as pd
    except ImportError:
        raise ModelError("to_pandas needs pandas. Install it: pip install pandas.") from None

    def series(column: "pl.Series") -> Any:
        if column.dtype.is_integer() and column.has_nulls():  # or else they would become floats
            return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(writable=True), column.is_null().to_numpy())
        return column.to_numpy()

    return pd.DataFrame({column.name: series(column) for column in frame})


class Labels:
    """Distinct labels in a fixed order. `kind` is "state" or "action"; a count stands for 0, 1, 2, ..."""

    def __init__(self, kind: str, labels: int | Array) -> None:
        self.kind = kind
        self._labels = range(labels) if isinstance(labels, int) else frozen(labels)

    @classmethod
    def given(cls, kind: str, labels: Iterable[Any] | None, count: int) -> "Labels":
        """The user's names for `count` things, checked; numbers if there are none."""
        if labels is None:
            return cls(kind, count)
        if not isinstance(labels, Iterable):
            raise ModelError(f"{kind}s= is {labels!r}. Give a list with a label for each {kind}, or leave it out.")
        self = cls(kind, label_array(labels).copy())
        if len(self) != count:
            raise ModelError(f"{kind}s= has {len(self):,} labels, but the model has {count:,} {kind}s. Give one each.")
        if len(self._positions) != count:
            twice = next(label for i, label in enumerate(self.array.tolist()) if self._positions[label] != i)
            raise ModelError(f"{kind}s= has the label {twice!r} twice. Give each {kind} its own.")
        return self

    @classmethod
    def encode(cls, kind: str, column: Array) -> tuple["Labels", Ints]:
        """A column's distinct labels, and each entry's position among them.

        Numbers are sorted; anything else keeps the order of its first appearance.
        """
        if column.dtype != object:
            distinct, codes = np.unique(column, return_inverse=True)
            return cls(kind, distinct), codes
        seen: dict[Any, int] = {}
        codes = np.fromiter((seen.setdefault(label, len(seen)) for label in column), np.int64, len(column))
        return cls(kind, label_array(seen)), codes

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, position: int | np.integer[Any]) -> Any:
        label = self._labels[position]
        return label.item() if isinstance(label, np.generic) else label

    def __contains__(self, label: object) -> bool:
        return self._find(label) >= 0

    @cached_property
    def array(self) -> Array:
        return frozen(np.arange(len(self))) if isinstance(self._labels, range) else self._labels

    def take(self, positions: Ints) -> Array:
        """The labels at some positions."""
        return positions.astype(np.int64) if isinstance(self._labels, range) else self._labels[positions]

    def listed(self, positions: Ints) -> list[Any]:
        """The same as Python values."""
        labels: list[Any] = self.take(positions).tolist()
        return labels

    def columns(self, positions: Ints) -> dict[str, Array]:
        """The same as named columns of a table: one for each part, if the labels are tuples of one length."""
        if self._parts is None:
            return {self.kind: self.take(positions)}
        return {name: part[positions] for name, part in self._parts.items()}

    def flat(self, positions: Ints) -> Array:
        """The same as one column."""
        labels = self.take(positions)
        return labels if labels.ndim == 1 else np.fromiter(map(tuple, labels.tolist()), object, len(labels))

    @property
    def numbered(self) -> bool:
        """Whether the labels are their own positions."""
        return type(self) is Labels and isinstance(self._labels, range)

    @cached_property
    def _parts(self) -> dict[str, Array] | None:
        first = self[0] if len(self) else None
        if not (isinstance(first, tuple) and first):
            return None
        if not all(isinstance(label, tuple) and len(label) == len(first) for label in self._labels):
            return None
        names = getattr(first, "_fields", ())
        if not names or self.kind == "action" or RESERVED_COLUMNS & set(names):  # a state may have the same names
            names = [f"{self.kind}_{name}" for name in names or range(len(first))]
        return dict(zip(names, map(label_array, zip(*self._labels, strict=True)), strict=True))

    def position(self, label: object) -> int:
        if (position := self._find(label)) < 0:
            raise UnknownLabelError(self.describe_unknown(label))
        return position

    def around(self, label: Any) -> list[tuple[float, int]]:
        """The positions that a label stands for, with their weights: its own, unless it lies between real points."""
        return [(1.0, self.position(label))]

    def describe_unknown(self, label: object) -> str:
        close = self.closest(label)
        examples = listing(self.listed(np.arange(min(len(self), 6))), most=5)
        hint = f"Its {self.kind}s are {examples}." if close is None else f"Did you mean {close!r}?"
        return f"The model has no {self.kind} {label!r}. {hint}"

    def positions(self, labels: Array) -> Ints:
        """The position of each label, and -1 for an unknown one."""
        if labels.ndim > 1:
            labels = label_array(labels)
        if isinstance(self._labels, range) and labels.dtype.kind in "iu":
            return np.where((labels >= 0) & (labels < len(self)), labels.astype(np.int64), -1)
        return np.fromiter(map(self._find, labels.tolist()), np.int64, len(labels))

    def closest(self, label: object, among: Iterable[int] | None = None) -> Any:
        """The label that `label` most likely misspells, or None."""
        candidates = (self[i] for i, _ in zip(among or range(len(self)), range(_MOST_COMPARED), strict=False))
        spelt = {str(other).lower(): other for other in candidates if isinstance(other, str) or isinstance(label, str)}
        matches = difflib.get_close_matches(str(label).lower(), spelt, n=1)
        return spelt[matches[0]] if matches else None

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {label: i for i, label in enumerate(self.array.tolist())}

    def _find(self, label: Any) -> int:
        if isinstance(self._labels, range):
            known = isinstance(label, numbers.Real) and 0 <= float(label) < len(self) and label % 1 == 0
            return int(label) if known else -1
        try:
            return self._positions.get(label, -1)
        except TypeError:  # not hashable, so not a label
            return -1


class ChosenLabels(Labels):
    """Some of a model's states, in any order. They serve only to give a state its own name in a message."""

    def __init__(self, whole: Labels, chosen: Ints) -> None:
        super().__init__("state", len(chosen))
        self._whole, self._chosen = whole, chosen

    def __getitem__(self, position: int | np.integer[Any]) -> Any:
        return self._whole[self._chosen[position]]

    def listed(self, positions: Ints) -> list[Any]:
        return self._whole.listed(self._chosen[positions])

    def __contains__(self, label: object) -> bool:
        return label in self._whole


class RowLabels(Labels):
    """States that are the rows of a table."""

    def __init__(self, columns: dict[str, Array]) -> None:
        super().__init__("state", len(next(iter(columns.values()))))
        self._columns = columns

    def columns(self, positions: Ints) -> dict[str, Array]:
        return {name: column[positions] for name, column in self._columns.items()}
