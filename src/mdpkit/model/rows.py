"""Transition rows in compressed sparse form, and the compiled passes that build and check them."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mdpkit.model.errors import ModelError
from mdpkit.runtime.jit import Array, Floats, Ints, as_unsigned, frozen, kernel, reordering_kernel, unsigned
from mdpkit.runtime.rounding import UNIT, add_product
from mdpkit.runtime.threads import Blocks

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Rows(NamedTuple):
    """Row i goes to `successor[k]` with `probability[k]`, for k from `first[i]` up to `first[i + 1]`.

    Successors come in any order and may repeat. The arrays are read-only and the indices unsigned.
    """

    first: Ints
    successor: Ints
    probability: Floats

    @classmethod
    def of(cls, first: Ints, successor: Ints, probability: Array) -> "Rows":
        """Views of the arrays, where their types allow."""
        first, successor = (as_unsigned(np.ascontiguousarray(indices)) for indices in (first, successor))
        return cls(first, successor, frozen(np.ascontiguousarray(probability, np.float64)))

    @classmethod
    def from_dense(cls, matrix: Floats, order: Ints | None = None) -> "Rows":
        """The non-zero entries of a matrix's rows, taken in `order`."""
        matrix = frozen(np.ascontiguousarray(matrix))
        order = np.arange(len(matrix)) if order is None else order
        blocks = Blocks(len(order), len(order) * matrix.shape[1])
        lengths = np.empty(len(order), np.int64)
        blocks.run(_count_nonzero, matrix, order, lengths)
        first = offsets(lengths)
        successor, probability = np.empty(first[-1], np.int32), np.empty(first[-1])
        blocks.run(_compress, matrix, order, first, successor, probability)
        return cls.of(first, successor, probability)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.first) - 1

    def lengths(self) -> Ints:
        return np.diff(self.first).astype(np.int64)

    def blocks(self) -> Blocks:
        return Blocks(self.count, len(self.successor), item_at=self.row_at)

    def row_at(self, entries: Ints) -> Ints:
        """The rows that hold some entries."""
        return self.first.searchsorted(entries.astype(self.first.dtype), side="right") - 1

    def take(self, order: Ints) -> "Rows":
        """A copy of some rows."""
        first = offsets(self.lengths()[order])
        successor, probability = np.empty(first[-1], self.successor.dtype), np.empty(first[-1])
        Blocks(len(order), len(successor)).run(_take, *self, order, first, successor, probability)
        return Rows.of(first, successor, probability)

    def scaled(self, factor: Floats) -> "Rows":
        """Each row times its factor."""
        return self._replace(probability=frozen(self.probability * np.repeat(factor, self.lengths())))

    def normalized(self) -> "Rows":
        """Each row divided by its sum."""
        probability = np.empty_like(self.probability)
        self.blocks().run(_normalize, self.first, self.probability, probability)
        return self._replace(probability=frozen(probability))

    def to_scipy(self, n_states: int) -> "csr_array[np.float64]":
        from scipy.sparse import csr_array

        first, successor = (indices.view(f"i{indices.itemsize}") for indices in self[:2])
        return csr_array((self.probability, successor, first), shape=(self.count, n_states))


class RowSurvey(NamedTuple):
    """What one pass over the rows found."""

    bad_row: int
    """The first row that is not a probability distribution, or -1. The other fields stop there."""
    longest: int
    mass_error: float
    """The most that a row's sum, added in float64, differs from 1."""
    needs_rescaling: bool


def offsets(lengths: Ints) -> Ints:
    """Where rows of these lengths begin, and where the last one ends."""
    first = np.zeros(len(lengths) + 1, np.int32 if lengths.sum() < 2**31 else np.int64)
    np.cumsum(lengths, dtype=first.dtype, out=first[1:])
    return first


def is_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsr")  # spares dense input the import of SciPy


def dense(matrix: Any) -> Any:
    return matrix.toarray() if is_sparse(matrix) else matrix


def as_floats(values: Any, name: str) -> Floats:
    """`values` as a float64 array, without a copy if it is one."""
    try:
        if np.iscomplexobj(values):
            raise TypeError
        return np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise ModelError(f"{name} must be an array of real numbers, with rows of equal length.") from None


def rows_of(matrix: Any, name: str) -> tuple[Rows, int]:
    """The rows of a sparse or dense matrix, and its number of columns. CSR in float64 is not copied."""
    matrix = matrix if is_sparse(matrix) else as_floats(matrix, name)
    if matrix.ndim != 2:
        raise ModelError(f"{name} must have a row per pair and a column per state, but its shape is {matrix.shape}.")
    if not is_sparse(matrix):
        return Rows.from_dense(matrix), matrix.shape[1]
    if matrix.format != "csr":
        try:
            matrix = matrix.tocoo().tocsr()  # COO checks its indices; a direct conversion would trust them
        except ValueError as error:
            raise ModelError(f"{name} is not a valid sparse matrix: {error}. Rebuild it.") from None
    first = matrix.indptr
    entries = min(len(matrix.indices), len(matrix.data))
    if len(first) != matrix.shape[0] + 1 or first[0] != 0 or first[-1] > entries or (first[1:] < first[:-1]).any():
        raise ModelError(f"{name} is not a valid CSR matrix: its indptr must rise from 0 to its number of entries.")
    return Rows.of(first, matrix.indices[: first[-1]], as_floats(matrix.data[: first[-1]], name)), matrix.shape[1]


def survey(rows: Rows, n_states: int, slack: float) -> RowSurvey:
    """Check that each row is a distribution over the states, with a sum within `slack` of 1."""
    parts = rows.blocks().run(_survey, *rows, unsigned(n_states), slack)
    bad_rows, longest, mass_error, needs_rescaling = zip(*parts, strict=True)
    return RowSurvey(next((i for i in bad_rows if i >= 0), -1), max(longest), max(mass_error), any(needs_rescaling))


def expected_payoffs(rows: Rows, payoff: Floats) -> tuple[Floats, float]:
    """Each row's mean of a payoff per transition, and the most that cancelled out of any such mean."""
    mean = np.empty(rows.count)
    return mean, max(rows.blocks().run(_expect, rows.first, rows.probability, frozen(payoff), mean))


@reordering_kernel
def _survey(
    begin: int, end: int, first: Ints, successor: Ints, probability: Floats, n_states: int, slack: float
) -> tuple[int, int, float, bool]:
    longest, mass_error, needs_rescaling = 0, 0.0, False
    for row in range(begin, end):
        low, high = first[unsigned(row)], first[unsigned(row + 1)]
        mass, bad = 0.0, False
        for k in range(low, high):
            mass += probability[k]
            bad |= (probability[k] < 0) | (successor[k] >= n_states)
        error, length = abs(mass - 1), int(np.int64(high - low))
        if bad or not (mass > 0 and error < slack):
            return row, longest, mass_error, needs_rescaling
        longest, mass_error = max(longest, length), max(mass_error, error)
        needs_rescaling |= error > (length + 2) * UNIT
    return -1, longest, mass_error, needs_rescaling


@kernel
def _normalize(begin: int, end: int, first: Ints, probability: Floats, out: Floats) -> None:
    for row in range(begin, end):
        mass = lost = 0.0
        for k in range(first[row], first[row + 1]):
            mass, lost = add_product(mass, lost, probability[k], 1.0)
        for k in range(first[row], first[row + 1]):
            out[k] = probability[k] / (mass + lost)


@kernel
def _expect(begin: int, end: int, first: Ints, probability: Floats, payoff: Floats, mean: Floats) -> float:
    cancelled = 0.0
    for row in range(begin, end):
        total = total_lost = mass = mass_lost = size = 0.0
        for k in range(first[row], first[row + 1]):
            total, total_lost = add_product(total, total_lost, probability[k], payoff[k])
            mass, mass_lost = add_product(mass, mass_lost, probability[k], 1.0)
            size += probability[k] * abs(payoff[k])
        mean[row] = (total + total_lost) / (mass + mass_lost)
        if mass > 0:
            cancelled = max(cancelled, (size - abs(total)) / mass)
    return cancelled


@kernel
def _count_nonzero(begin: int, end: int, matrix: Floats, order: Ints, lengths: Ints) -> None:
    for row in range(begin, end):
        entries, length = matrix[order[row]], 0
        for column in range(len(entries)):
            length += entries[unsigned(column)] != 0
        lengths[row] = length


@kernel
def _compress(
    begin: int, end: int, matrix: Floats, order: Ints, first: Ints, successor: Ints, probability: Floats
) -> None:
    for row in range(begin, end):
        entries, column = matrix[order[row]], 0
        for k in range(unsigned(first[row]), unsigned(first[row + 1])):
            while entries[unsigned(column)] == 0:
                column += 1
            successor[k], probability[k] = column, entries[unsigned(column)]
            column += 1


@kernel
def _take(
    begin: int,
    end: int,
    first: Ints,
    successor: Ints,
    probability: Floats,
    order: Ints,
    new_first: Ints,
    new_successor: Ints,
    new_probability: Floats,
) -> None:
    for row in range(begin, end):
        source, target = unsigned(first[order[row]]), unsigned(new_first[row])
        for k in range(unsigned(new_first[row + 1]) - target):
            new_successor[target + k], new_probability[target + k] = successor[source + k], probability[source + k]
