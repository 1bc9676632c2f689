"""Rules as a tree of tests on the fields of a state, and their wording."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mdpkit.model.display import printable
from mdpkit.runtime.jit import Array, Ints

_MOST_PAIRED = 4  # whole-number fields whose sums and differences are tried; only quality and speed rest on it


class Term(NamedTuple):
    """What a rule may look at: a field, or a sum or a difference of fields."""

    name: str
    fields: tuple[int, ...]
    signs: tuple[int, ...]
    kind: str
    """NumPy's letter: "i" for whole numbers, "f" for real ones, and "O" for names."""

    def of(self, parts: Sequence[Any]) -> Any:
        """Of one state, from its parts, or of many, from their columns."""
        if len(self.fields) == 1:
            return parts[self.fields[0]]
        return sum(sign * parts[field] for field, sign in zip(self.fields, self.signs, strict=True))


def terms_of(columns: dict[str, Array]) -> list[Term]:
    """The fields come first."""
    kinds = [{"i": "i", "u": "i", "f": "f"}.get(column.dtype.kind, "O") for column in columns.values()]
    names = list(map(printable, columns))
    terms = [Term(name, (i,), (1,), kind) for i, (name, kind) in enumerate(zip(names, kinds, strict=True))]
    whole = [i for i, kind in enumerate(kinds) if kind == "i"]
    if len(whole) > 2:
        terms.append(Term(" + ".join(names[i] for i in whole), tuple(whole), (1,) * len(whole), "i"))
    for i, j in itertools.combinations(whole if len(whole) <= _MOST_PAIRED else [], 2):
        terms.append(Term(f"{names[i]} + {names[j]}", (i, j), (1, 1), "i"))
        terms.append(Term(f"{names[i]} - {names[j]}", (i, j), (1, -1), "i"))
    return terms


class Test(NamedTuple):
    """Whether a term is at most a number, or is one of some names."""

    term: Term
    limit: Any

    def passed(self, value: Any) -> Any:
        """By one value of the term, or by each of an array."""
        if self.term.kind != "O":
            return value <= self.limit
        if isinstance(value, np.ndarray):
            return np.fromiter(map(frozenset(self.limit).__contains__, value.tolist()), bool, len(value))
        return value in self.limit


class Choice(NamedTuple):
    """An action; or a number to which a term is added, or from which it is taken, as in an order up to a level."""

    action: Any
    sign: int = 0
    term: Term | None = None

    def of(self, parts: Sequence[Any]) -> Any:
        return self.action if self.term is None else self.action + self.sign * self.term.of(parts)

    def __str__(self) -> str:
        if self.term is None:
            return _shown(self.action)
        if self.sign < 0:
            return f"{self.action} - " + (f"({self.term.name})" if len(self.term.fields) > 1 else self.term.name)
        return (
            f"{self.term.name} {'+' if self.action > 0 else '-'} {abs(self.action)}" if self.action else self.term.name
        )


@dataclasses.dataclass
class Tree:
    """A leaf makes its `choice`. Any other node sends a state that passes its `test` to the first of its `branches`."""

    choice: Choice
    test: Test | None = None
    branches: tuple["Tree", ...] = ()

    def leaves(
        self, path: tuple[tuple[Test, bool], ...] = ()
    ) -> Iterator[tuple[Choice, tuple[tuple[Test, bool], ...]]]:
        """Each with the tests on the way to it, and whether they were passed."""
        if self.test is None:
            yield self.choice, path
        for branch, passed in zip(self.branches, (True, False), strict=False):
            assert self.test is not None
            yield from branch.leaves((*path, (self.test, passed)))

    def __len__(self) -> int:
        return sum(map(len, self.branches)) or 1

    def choice_at(self, parts: Sequence[Any]) -> Choice:
        if self.test is None:
            return self.choice
        return self.branches[not self.test.passed(self.test.term.of(parts))].choice_at(parts)

    def sorted_out(self, columns: Sequence[Array], rows: Ints) -> Iterator[tuple[Choice, Ints]]:
        """The rows that reach each leaf."""
        if self.test is None:
            yield self.choice, rows
            return
        for branch, own in zip(self.branches, split(self.test, columns, rows), strict=True):
            yield from branch.sorted_out(columns, own)


def values_of(term: Term, columns: Sequence[Array], rows: Ints) -> Array:
    values: Array = term.of({field: columns[field][rows] for field in term.fields})  # type: ignore[arg-type]
    return values


def split(test: Test, columns: Sequence[Array], rows: Ints) -> tuple[Ints, Ints]:
    passed = test.passed(values_of(test.term, columns, rows))
    return rows[passed], rows[~passed]


def round_limit(below: Any, above: Any) -> Any:
    """The shortest number that is at least `below`, and less than `above`."""
    if not isinstance(below, float):
        return below
    for digits in range(-20, 20):
        for limit in (round(below, digits), round(below / 2 + above / 2, digits)):
            if below <= limit < above:
                return limit
    return below


def needed(path: Sequence[tuple[Test, bool]], passes: Callable[[Test], Array]) -> list[tuple[Test, bool]]:
    """Without the tests that the others imply, given which of all the states pass each."""
    kept = list(path)
    for step in sorted(path, key=lambda step: -len(step[0].term.fields)):
        if others := [other for other in kept if other is not step]:
            within = functools.reduce(operator.and_, (passes(test) == outcome for test, outcome in others))
            kept = kept if (within & (passes(step[0]) != step[1])).any() else others
    return kept


def condition(path: Sequence[tuple[Test, bool]], names_of: Callable[[Term], Sequence[Any]]) -> str:
    """In Python's notation, with all the tests of one term merged. `names_of` gives all of a field's, or none."""
    parts = []
    for term in sorted({test.term for test, _ in path}, key=lambda term: (len(term.fields), term.fields, term.signs)):
        passed = [test.limit for test, outcome in path if test.term == term and outcome]
        failed = [test.limit for test, outcome in path if test.term == term and not outcome]
        if term.kind == "O":
            barred = [name for names in failed for name in names]
            if not passed and 0 < len(names_of(term)) <= 2 * len(barred):  # the others are fewer
                passed = [names_of(term)]
            parts.append(_among(term.name, passed, barred))
        else:
            parts.append(_between(term, max(failed, default=-math.inf), min(passed, default=math.inf)))
    return " and ".join(parts) or "always"


def _among(field: str, allowed: list[tuple[Any, ...]], barred: list[Any]) -> str:
    if allowed:
        names = [name for name in allowed[0] if name not in barred and all(name in own for own in allowed)]
        one, several = "==", "in"
    else:
        names = list(dict.fromkeys(barred))
        one, several = "!=", "not in"
    listed = ", ".join(printable(repr(name)) for name in names)
    return f"{field} {one} {listed}" if len(names) == 1 else f"{field} {several} ({listed})"


def _between(term: Term, above: Any, most: Any) -> str:
    if above == -math.inf:
        return f"{term.name} <= {most}"
    if term.kind == "f":
        return f"{term.name} > {above}" if most == math.inf else f"{above} < {term.name} <= {most}"
    if most == math.inf:
        return f"{term.name} >= {above + 1}"
    return f"{term.name} == {most}" if most == above + 1 else f"{above + 1} <= {term.name} <= {most}"


def _shown(action: Any) -> str:
    return f"{action:.10g}" if isinstance(action, float) else printable(action)
