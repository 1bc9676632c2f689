"""What `check` found."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mdpkit.model.display import Public, counted
from mdpkit.model.faults import Faults
from mdpkit.model.labels import Labels
from mdpkit.model.rows import Rows
from mdpkit.runtime.jit import Floats, Ints

MOST_SHOWN = 10
"""Of each kind of problem."""

# Only the report's estimates of memory rest on these.
_BYTES_PER_STATE = 16
_BYTES_PER_PAIR = 16
_BYTES_PER_TRANSITION = 12
_SOLVING_BYTES_PER_STATE = 600  # the vectors and the preconditioner, besides a copy of one policy's rows


@dataclasses.dataclass
class Problems:
    """Those of one kind: how many there are, and a message for each of the first few."""

    kind: str
    count: int = 0
    messages: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(repr=False)
class Report(Public):
    """What `check` found. A size is None if the input could not be read.

    Args:
        problems: What would refuse the model, by kind. Each has a `kind`, a `count` and the first `messages`.
        notes: What would not refuse it, such as states that cannot be reached.
        n_states: The number of states.
        n_pairs: The number of feasible pairs of a state and an action.
        n_transitions: The number of transitions.
        bytes_to_store: An estimate of the stored model's size.
        bytes_to_solve: A rough estimate of the memory for a solve, which includes the stored model.
        complete: False if a `Model` has more states than were looked at. Its size is then an estimate or, without a
            grid, a lower limit.
    """

    _public = (
        "ok",
        "problems",
        "notes",
        "n_states",
        "n_pairs",
        "n_transitions",
        "complete",
        "to_dict",
        "bytes_to_store",
        "bytes_to_solve",
    )

    problems: list[Problems]
    notes: list[str]
    n_states: int | None = None
    n_pairs: int | None = None
    n_transitions: int | None = None
    bytes_to_store: int | None = None
    bytes_to_solve: int | None = None
    complete: bool = True

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __repr__(self) -> str:
        total = sum(problems.count for problems in self.problems)
        lines = [f"{counted(total, 'problem')} found." if total else "No problems found."]
        for problems in self.problems:
            lines += [f"{problems.kind.capitalize()} ({problems.count:,}):", *(f"  {m}" for m in problems.messages)]
            if hidden := problems.count - len(problems.messages):
                lines.append(f"  and {hidden:,} more")
        lines += [f"Note: {note}" for note in self.notes]
        if self.bytes_to_store is not None and self.bytes_to_solve is not None:
            lines.append(
                f"Size: {self.n_states:,} states, {self.n_pairs:,} pairs, {self.n_transitions:,} transitions; "
                f"about {_amount(self.bytes_to_store)} to store and {_amount(self.bytes_to_solve)} to solve."
            )
        return "\n".join(lines)


def _amount(size: int) -> str:
    """To two digits, in kB, MB, GB or TB."""
    power = min(max(1, (len(str(size)) - 1) // 3), 4)
    return f"{float(f'{size / 1000**power:.2g}'):,g} {' kMGT'[power]}B"


class Findings(Faults):
    """Collects a report."""

    def __init__(self) -> None:
        self._problems: dict[str, Problems] = {}
        self._reported: dict[Hashable, Ints] = {}
        self._report = Report([], [])

    def add(self, kind: str, places: Ints | Sequence[int], word: Callable[[int], str], column: Hashable = None) -> None:
        if column is not None:
            before = self._reported.get(column, np.empty(0, np.int64))
            places = np.setdiff1d(np.asarray(places, np.int64), before)
            self._reported[column] = np.append(before, places)
        if len(places):
            problems = self._problems.setdefault(kind, Problems(kind))
            problems.count += len(places)
            problems.messages += [word(int(place)) for place in places[: MOST_SHOWN - len(problems.messages)]]

    def add_one(self, kind: str, message: str) -> None:
        self.add(kind, [0], lambda _: message)

    def note(self, text: str) -> None:
        self._report.notes.append(text)

    def describe(self, states: Labels, pair_state: Ints, rows: Rows, start: Floats | None) -> None:
        """The size of a whole model, and the states that play no part in it."""
        self.measure(len(states), rows.count, len(rows.successor))
        possible = rows.probability > 0
        self.note_strays(states, np.repeat(pair_state, rows.lengths())[possible], rows.successor[possible], start)

    def measure(self, n_states: int, n_pairs: int, n_transitions: int, *, complete: bool = True) -> None:
        report = self._report
        report.n_states, report.n_pairs, report.n_transitions = n_states, n_pairs, n_transitions
        report.complete = complete
        stored = _BYTES_PER_STATE * n_states + _BYTES_PER_PAIR * n_pairs + _BYTES_PER_TRANSITION * n_transitions
        report.bytes_to_store = stored
        policy = stored * min(n_states, n_pairs) // max(n_pairs, 1)
        report.bytes_to_solve = stored + policy + _SOLVING_BYTES_PER_STATE * n_states

    def note_strays(self, states: Labels, source: Ints, target: Ints, start: Floats | None) -> None:
        from scipy.sparse import coo_array, csgraph

        n = len(states)
        reached = np.zeros(n + 1, bool)
        if start is None:
            reached[target[source != target]] = True
            reached[0] |= n == 1
        else:
            roots = np.flatnonzero(start)  # reached from one further node
            edges = np.append(source, np.full(len(roots), n)), np.append(target.astype(np.int64), roots)
            graph = coo_array((np.ones(len(edges[0])), edges), shape=(n + 1, n + 1)).tocsr()
            reached[csgraph.breadth_first_order(graph, n, return_predecessors=False)] = True
        strays = np.flatnonzero(~reached[:n])
        if len(strays):
            names = ", ".join(repr(states[i]) for i in strays[:MOST_SHOWN])
            more = ", ..." if len(strays) > MOST_SHOWN else ""
            origin = "any other" if start is None else "the start"
            self.note(f"{counted(len(strays), 'state')} cannot be reached from {origin}: {names}{more}.")

    def report(self) -> Report:
        return dataclasses.replace(self._report, problems=list(self._problems.values()))
