"""A table's columns of labels as positions."""

import itertools
from typing import Any

import numpy as np
import polars as pl

from mdpkit.errors import ModelError
from mdpkit.model.labels import Labels, label_array
from mdpkit.runtime.jit import ONE, Ints, kernel, unsigned
from mdpkit.runtime.threads import Blocks

# Only speed rests on these.
_STRIDE = 250_000  # rows whose temporaries stay in the cache
_FIRST_SLOTS = 2**10  # of the hash table
_GROWTH = 8  # of a hash table that is half full
_SPARSEST = 4  # whole numbers up to this many times the number of rows are ranked without hashing


def as_series(column: Any, role: str) -> pl.Series:
    """A column of numbers, text or other objects, with nulls where it has gaps."""
    if isinstance(column, pl.Series) and not column.dtype.is_nested():
        text = column.dtype in (pl.Categorical, pl.Enum)
        return column.cast(pl.String) if text else column.fill_nan(None) if column.dtype.is_float() else column
    if isinstance(column, pl.Series):
        column = [cell and tuple(cell.values() if isinstance(cell, dict) else cell) for cell in column.to_list()]
    elif hasattr(column, "isna") and column.isna().any():  # pandas has several spellings of a gap
        column = [None if gap else value for value, gap in zip(column, column.isna(), strict=True)]
    if not hasattr(column, "__len__") or isinstance(column, str):
        raise ModelError(f"The table's {role} column is {column!r}. Give one entry per row.")
    array = label_array(column)
    if array.dtype != object:
        return pl.Series(array, nan_to_null=True)
    is_text = set(map(type, array)) <= {str, type(None)}
    return pl.Series(array.tolist(), dtype=pl.String if is_text else pl.Object)


def encode(kind: str, *columns: pl.Series) -> tuple[Labels, list[Ints]]:
    """One set of labels for several columns, and each column's positions in it. An Enum is so encoded already."""
    dtype = columns[0].dtype
    if isinstance(dtype, pl.Enum) and all(column.dtype == dtype for column in columns):
        return Labels(kind, dtype.categories.to_numpy()), [_codes(column.to_physical()) for column in columns]
    if all(column.dtype == pl.String for column in columns):
        distinct, codes = factorized(pl.concat(columns))
        labels = Labels(kind, distinct.to_numpy())
    elif all(
        column.dtype.is_integer() and column.dtype not in (pl.UInt64, pl.Int128, pl.UInt128) for column in columns
    ):
        return _encode_integers(kind, columns)
    else:
        items = [label for column in columns for label in column.to_list()]
        numeric = all(column.dtype.is_numeric() for column in columns)
        labels, codes = Labels.encode(kind, np.array(items) if numeric else label_array(items))
    return labels, np.split(codes, len(columns))


def _encode_integers(kind: str, columns: tuple[pl.Series, ...]) -> tuple[Labels, list[Ints]]:
    ends: list[Any] = [end for column in columns for end in (column.min(), column.max())]
    if min(ends) < 0 or max(ends) >= min(_SPARSEST * len(columns[0]), 2**31):
        distinct, codes = factorized(pl.concat([column.cast(pl.Int64) for column in columns]))
        labels, rank = np.unique(distinct.to_numpy(), return_inverse=True)
        return Labels(kind, labels), np.split(rank.astype(np.int32)[codes], len(columns))
    numbers = list(map(_codes, columns))
    present = np.zeros(max(ends) + 1, bool)
    for column in numbers:
        present[column] = True
        if present.all():
            return Labels(kind, len(present)), numbers
    position = np.cumsum(present, dtype=np.int32) - 1
    return Labels(kind, np.flatnonzero(present)), [position[column] for column in numbers]


def _codes(column: pl.Series) -> Ints:
    return column.cast(pl.Int32).to_numpy(writable=True)


def factorized(column: pl.Series) -> tuple[pl.Series, Ints]:
    """The distinct cells in the order of their first appearance, and each cell's position among them.

    Numbering their hashes is several times faster than Polars' own encoding. The outcome is checked against the cells.
    """
    n = len(column)
    blocks = Blocks(n, n)
    hashes = np.empty(n, np.uint64)
    codes = np.empty(n, np.int32)

    def fill(begin: int, end: int, seed: int) -> None:
        for i in range(begin, end, _STRIDE):
            hashes[i : min(end, i + _STRIDE)] = column[i : min(end, i + _STRIDE)].hash(seed).to_numpy()

    def agrees(begin: int, end: int, distinct: pl.Series) -> bool:
        parts = (slice(i, min(end, i + _STRIDE)) for i in range(begin, end, _STRIDE))
        return all(distinct.gather(pl.Series(codes[part].view(np.uint32))).equals(column[part]) for part in parts)

    for seed in itertools.count():
        blocks.run(fill, seed)
        n_slots = _FIRST_SLOTS
        while True:
            firsts = np.empty(n_slots // 2, np.int64)
            count = _number(hashes, np.zeros((n_slots, 2), np.uint64), firsts, codes)
            if count >= 0:
                break
            n_slots *= _GROWTH
        distinct = column.gather(firsts[:count]).rechunk()
        if all(blocks.run(agrees, distinct)):
            break
    return distinct, codes


@kernel
def _number(hashes: Ints, slots: Ints, firsts: Ints, codes: Ints) -> int:
    """How many hashes differ, or -1 if more than fit. A slot holds a hash and its number, counted from 1."""
    count = 0
    mask = unsigned(len(slots) - 1)
    for row in range(unsigned(len(hashes))):
        slot = hashes[row] & mask
        while slots[slot, 1] and slots[slot, 0] != hashes[row]:
            slot = (slot + ONE) & mask
        if not slots[slot, 1]:
            if count == len(firsts):
                return -1
            firsts[count] = row
            count += 1
            slots[slot, 0], slots[slot, 1] = hashes[row], count
        codes[row] = slots[slot, 1] - ONE
    return count
