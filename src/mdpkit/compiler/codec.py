"""States and actions as rows of 64-bit words, which compiled loops can store, compare and hash."""

import dataclasses
import enum
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mdpkit.compiler.capture import EXACT
from mdpkit.compiler.shapes import (
    Shape,
    enum_shape,
    is_plain_dataclass,
    member_words,
    opaque,
    text_of,
    tuple_shape,
    word_of,
)
from mdpkit.runtime.jit import Floats, Ints

_WHOLE = {int, bool, *(kind for kind in np.sctypeDict.values() if issubclass(kind, np.integer | np.bool_))}


def label_shape(labels: Sequence[Any], room: int) -> Shape:
    """The shape that some labels share. A tuple whose length varies gets room for so many items."""
    kinds = set(map(type, labels))
    if kinds <= _WHOLE:
        return Shape("int", thing=bool if kinds and kinds <= {bool, np.bool_} else int)
    if kinds <= _WHOLE | {float, np.float64}:
        return Shape("float")
    if kinds <= {str, np.str_}:
        return Shape("text")
    kind = type(labels[0])
    if kinds == {kind} and issubclass(kind, enum.Enum):
        return enum_shape(kind)
    if kinds == {kind} and is_plain_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return tuple_shape(kind, [label_shape([getattr(x, name) for x in labels], room) for name in names])
    if not all(issubclass(each, tuple) for each in kinds):
        return opaque(" and ".join(sorted(each.__name__ for each in kinds)))
    if len(set(map(len, labels))) == 1:
        return tuple_shape(kind, [label_shape(part, room) for part in zip(*labels, strict=True)])
    item = label_shape(list(itertools.chain.from_iterable(labels)), room)
    return Shape("row", (item,), detail=max(room, *map(len, labels)))


def encoded(shape: Shape, labels: Sequence[Any]) -> Ints:
    """Raises `ValueError` for a label of another shape."""
    kinds = set(map(type, labels))  # the usual ones are encoded part by part, which is far faster
    if shape.kind == "float" and kinds <= {float, np.float64}:
        return words_of_floats(np.array(labels, float))
    if shape.kind == "int" and kinds == {int} and -(2**63) <= min(labels) <= max(labels) < 2**63:
        return np.array(labels, np.int64)[:, None]
    if shape.kind in ("text", "enum") and kinds == {shape.thing or str}:
        words = {label: next(_words(shape, label)) for label in set(labels)}
        return np.array(list(map(words.__getitem__, labels)), np.int64)[:, None]
    is_tuple = shape.kind == "tuple" and shape.parts and not dataclasses.is_dataclass(shape.thing)
    if is_tuple and all(issubclass(kind, tuple) for kind in kinds) and set(map(len, labels)) == {len(shape.parts)}:
        return np.hstack(list(map(encoded, shape.parts, zip(*labels, strict=True))))
    rows = [list(_words(shape, label)) for label in labels]
    return np.array(rows, np.int64).reshape(len(rows), shape.width)


def words_of_floats(numbers: Floats) -> Ints:
    return _spread((numbers + 0.0).view(np.uint64)).view(np.int64)[:, None]


def floats_of_words(words: Ints) -> Floats:
    return _spread(words[:, 0].astype(np.uint64)).view(float)


def _spread(bits: Ints) -> Ints:
    """As `primitives` spreads them. It undoes itself."""
    spread: Ints = bits ^ bits >> np.uint64(32)
    return spread


def _words(shape: Shape, label: Any) -> Iterator[int]:
    kind = type(label)
    if shape.kind == "int" and kind in _WHOLE and -(2**63) <= int(label) < 2**63:
        yield int(label)
    elif shape.kind == "float" and (isinstance(label, float) or (kind in _WHOLE and abs(int(label)) < EXACT)):
        (bits,) = struct.unpack("Q", struct.pack("d", label + 0.0))
        yield struct.unpack("q", struct.pack("Q", bits ^ bits >> 32))[0]  # as `primitives` spreads them
    elif shape.kind == "text" and kind in (str, np.str_):
        yield word_of(str(label))
    elif shape.kind == "enum" and kind is shape.thing:
        yield member_words(shape)[shape.names.index(label.name)]
    elif shape.kind == "tuple" and dataclasses.is_dataclass(shape.thing):
        if kind is not shape.thing:
            raise ValueError(label)
        for part, name in zip(shape.parts, shape.names, strict=True):
            yield from _words(part, getattr(label, name))
    elif shape.kind == "tuple" and isinstance(label, tuple) and len(label) == len(shape.parts):
        for part, item in zip(shape.parts, label, strict=True):
            yield from _words(part, item)
    elif shape.kind == "row" and kind is tuple and len(label) <= shape.detail:
        yield len(label)
        for item in label:
            yield from _words(shape.parts[0], item)
        yield from [0] * (shape.parts[0].width * (shape.detail - len(label)))
    else:
        raise ValueError(label)


def decoded(shape: Shape, rows: Ints) -> list[Any]:
    if shape.kind == "row":
        item = shape.parts[0]
        return [tuple(decoded(item, row[1:].reshape(shape.detail, item.width)[: row[0]])) for row in rows]
    if shape.kind == "tuple":
        ends = itertools.accumulate(part.width for part in shape.parts)
        parts = [decoded(part, rows[:, end - part.width : end]) for part, end in zip(shape.parts, ends, strict=True)]
        tuples = list(zip(*parts, strict=True)) if parts else [()] * len(rows)
        return tuples if shape.thing is None else list(itertools.starmap(shape.thing, tuples))
    words = rows[:, 0]
    if shape.kind == "float":
        return list(floats_of_words(rows).tolist())
    if shape.kind == "text":
        return list(map(text_of, words.tolist()))
    if shape.kind == "enum":
        return list(map(dict(zip(member_words(shape), shape.thing, strict=True)).__getitem__, words.tolist()))
    return list((words.astype(bool) if shape.thing is bool and not (words & ~1).any() else words).tolist())
