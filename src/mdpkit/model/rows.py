"""Transition rows in compressed sparse form, and the compiled passes that build and check them."""

from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from mdpkit.errors import ModelError, TooLargeError
from mdpkit.runtime.hardware import AHEAD, CACHE_LINE, prefetch, short_loop
from mdpkit.runtime.jit import (
    ONE,
    Array,
    Floats,
    Ints,
    as_signed,
    as_unsigned,
    exact_anywhere,
    frozen,
    inlined,
    kernel,
    reordering_kernel,
    signed_int,
    unsigned,
)
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.rounding import UNIT, add_product
from mdpkit.runtime.threads import Blocks

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MOST_OWN_PAYOFFS = 4_000_000
"""Only environments use each transition's own payoff, so a larger model is spared its 8 bytes a transition."""

# Only speed rests on these.
_BATCH = 1500  # entries that stay in the nearest cache
_LONG_ROW = 256  # the mean length from which rows are surveyed one by one
_HASHED_AT_ONCE = 128  # entries, between two rounds of prefetching

# For hashes. The scrambler is 2⁶⁴ over the golden ratio, whose multiples are spread evenly.
SCRAMBLER, HALF_WORD, _LOW_HALF = (cast(int, np.uint64(n)) for n in (0x9E3779B97F4A7C15, 32, 2**32 - 1))
_SALT = cast(int, np.uint64(0xD1B54A32D192ED03))  # any mixed bits, so that position 0 scrambles too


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
        require_room(0 if matrix.flags.c_contiguous else matrix.nbytes, "A contiguous copy of P")
        matrix = frozen(np.ascontiguousarray(matrix))
        order = np.arange(len(matrix)) if order is None else order
        blocks = Blocks(len(order), len(order) * matrix.shape[1])
        lengths = np.empty(len(order), np.int64)
        blocks.run(_count_nonzero, matrix, order, lengths)
        first = offsets(lengths)
        successor, probability = _entries(int(first[-1]), np.int32)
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
        successor, probability = _entries(int(first[-1]), self.successor.dtype)
        Blocks(len(order), len(successor)).run(_take, self, order, first, successor, probability)
        return Rows.of(first, successor, probability)

    def between(self, begin: int, end: int) -> "Rows":
        """Consecutive rows, with their entries shared."""
        first = self.first[begin : end + 1]
        return Rows.of(first - first[0], *(entries[first[0] : first[-1]] for entries in self[1:]))

    def scaled(self, factor: Floats) -> "Rows":
        """Each row times its factor."""
        return self._replace(probability=frozen(self.probability * np.repeat(factor, self.lengths())))

    def normalized(self) -> "Rows":
        """Each row divided by its sum."""
        require_room(self.probability.nbytes, "Rescaling P", "Make its rows sum to 1 in float64 first.")
        probability = np.empty_like(self.probability)
        self.blocks().run(_normalize, self.first, self.probability, probability)
        return self._replace(probability=frozen(probability))

    def mass_error(self) -> float:
        """The most that the exact sum of a row differs from 1."""
        return max(self.blocks().run(_mass_error, self.first, self.probability))

    def checksum(self) -> int:
        """Of all three arrays. It changes with any entry, and with the entries' order."""
        return sum(self.blocks().run(_checksum, self.first, self.successor, self.probability.view(np.uint64))) % 2**64

    def to_scipy(self, n_states: int) -> "csr_array[np.float64]":
        from scipy.sparse import csr_array

        first, successor = map(as_signed, self[:2])
        return csr_array((self.probability, successor, first), shape=(self.count, n_states))


class RowSurvey(NamedTuple):
    """What one pass over the rows found."""

    bad_row: int
    """The first row that is not a probability distribution, or -1. If there is one, the other fields mean nothing."""
    longest: int
    mass_error: float
    """The most that a row's sum, added in float64, differs from 1."""
    needs_rescaling: bool
    ascending: bool = False
    """Whether the successors in every row are known to rise."""
    checksum: int = 0
    """That of `Rows.checksum`, which costs little while the rows are in the cache."""


def offsets(lengths: Ints) -> Ints:
    """Where rows of these lengths begin, and where the last one ends."""
    first = np.zeros(len(lengths) + 1, np.int32 if lengths.sum() < 2**31 else np.int64)
    np.cumsum(lengths, dtype=first.dtype, out=first[1:])
    return first


def _entries(count: int, kind: DTypeLike) -> tuple[Ints, Floats]:
    require_room(count * (8 + np.dtype(kind).itemsize), f"Storing {count:,} transitions")
    return np.empty(count, kind), np.empty(count)


@exact_anywhere
def pick(first: Ints, probability: Floats, row: int, uniform: float) -> int:
    """The entry of a row on which a uniform random number falls."""
    entry = low = unsigned(first[row])
    for k in range(low, unsigned(first[row + 1])):
        if probability[k] > 0:
            entry = k
            uniform -= probability[k]
            if uniform < 0:
                break
    return entry


@kernel
def mark_all(indices: Ints, marks: Array) -> bool:
    """Set their marks to 1. Returns whether all are in range."""
    for i in indices:
        if unsigned(i) >= unsigned(len(marks)):
            return False
        marks[unsigned(i)] = 1
    return True


def entries_of(first: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """The entries of some rows that begin at `first`, in order, and which of those rows each belongs to."""
    begin = first[rows].astype(np.int64)
    lengths = first[rows + 1].astype(np.int64) - begin
    owner = np.repeat(np.arange(len(rows)), lengths)
    return (begin - offsets(lengths)[:-1])[owner] + np.arange(len(owner)), owner


def is_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsr")  # spares dense input the import of SciPy


def dense(matrix: Any) -> Any:
    return matrix.toarray() if is_sparse(matrix) else matrix


def as_floats(values: Any, name: str) -> Floats:
    """`values` as a float64 array, without a copy if it is one."""
    try:
        if np.iscomplexobj(values):
            raise TypeError
        if isinstance(values, np.ndarray) and values.dtype != np.float64:
            require_room(8 * values.size, f"{name} in float64")
        return np.asarray(values, np.float64)
    except TooLargeError:
        raise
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


def survey(rows: Rows, n_states: int, tolerance: float) -> RowSurvey:
    """Check that each row is a distribution over the states, with a sum within `tolerance` of 1."""
    check = _survey_long_rows if len(rows.successor) > _LONG_ROW * rows.count else _survey
    blocks = rows.blocks().run(check, *rows, rows.probability.view(np.uint64), unsigned(n_states), tolerance)
    bad_rows, longest, mass_error, needs_rescaling, ascending, checksums = zip(*blocks, strict=True)
    bad_row = next((i for i in bad_rows if i >= 0), -1)
    checksum = sum(checksums) % 2**64
    return RowSurvey(bad_row, max(longest), max(mass_error), any(needs_rescaling), all(ascending), checksum)


def if_varying(rows: Rows, payoff: Floats) -> Floats | None:
    """A copy of a payoff per transition, unless each row has the same throughout, or they are too many to keep."""
    if len(payoff) > MOST_OWN_PAYOFFS:
        return None
    changes = np.zeros(len(payoff) + 1, bool)
    np.not_equal(payoff[1:], payoff[:-1], out=changes[1:-1])
    changes[rows.first] = False
    return frozen(payoff.copy()) if changes.any() else None


def expected_payoffs(rows: Rows, payoff: Floats) -> tuple[Floats, float]:
    """Each row's mean of a payoff per transition, and the most that cancelled out of any such mean."""
    mean = np.empty(rows.count)
    return mean, max(rows.blocks().run(_expect, rows.first, rows.probability, frozen(payoff), mean))


@kernel
def _survey(
    begin: int, end: int, first: Ints, successor: Ints, probability: Floats, bits: Ints, n_states: int, tolerance: float
) -> tuple[int, int, float, bool, bool, int]:
    """A batch of rows at a time: their sums, and then their entries in one flat loop, which vectorises."""
    longest = checksum = unsigned(0)
    mass_error = 0.0
    needs_rescaling, ascending = False, True
    row, stop = unsigned(begin), unsigned(end)
    while row < stop:
        batch = row
        bottom = low = unsigned(first[row])
        falls = 0  # places where the successors do not rise
        while row < stop and low - bottom < _BATCH:
            high = unsigned(first[row + ONE])
            mass = _sum(low, high, successor, probability)
            if not (mass > 0 and abs(mass - 1) < tolerance):
                break
            longest, mass_error = max(longest, high - low), max(mass_error, abs(mass - 1))
            needs_rescaling |= abs(mass - 1) > (high - low + 2) * UNIT
            falls -= low > bottom and successor[low] <= successor[low - ONE]  # a new row may start lower
            row, low = row + ONE, high
        bad = row > batch and (probability[bottom] < 0 or successor[bottom] >= n_states)
        for k in range(bottom + ONE, low):
            bad |= (probability[k] < 0) | (successor[k] >= n_states)
            falls += successor[k] <= successor[k - ONE]
        ascending &= falls == 0
        if bad or (row < stop and low - bottom < _BATCH):
            for k in range(bottom, low):
                if probability[k] < 0 or successor[k] >= n_states:
                    while first[row] > k:
                        row -= ONE
                    break
            return signed_int(row), 0, 0.0, False, False, checksum
        checksum += _hash_offsets(batch, row, first) + _hash_entries(bottom, low, successor, bits)
    return -1, signed_int(longest), mass_error, needs_rescaling, ascending, checksum


@reordering_kernel
def _survey_long_rows(
    begin: int, end: int, first: Ints, successor: Ints, probability: Floats, bits: Ints, n_states: int, tolerance: float
) -> tuple[int, int, float, bool, bool, int]:
    """The same, with one loop over each row, which keeps up with memory."""
    longest, checksum = unsigned(0), _hash_offsets(unsigned(begin), unsigned(end), first)
    mass_error = 0.0
    needs_rescaling = falls = False
    for row in range(begin, end):
        low, high = unsigned(first[row]), unsigned(first[row + 1])
        if low == high:
            return row, 0, 0.0, False, False, checksum
        mass, bad = probability[low], (probability[low] < 0) | (successor[low] >= n_states)
        checksum += _hash_entry(low, successor, bits)
        for batch in range(low + ONE, high, unsigned(_HASHED_AT_ONCE)):
            _fetch_ahead(batch, successor, bits)
            for k in range(batch, min(batch + unsigned(_HASHED_AT_ONCE), high)):
                mass += probability[k]
                bad |= (probability[k] < 0) | (successor[k] >= n_states)
                falls |= successor[k] <= successor[k - ONE]
                checksum += _hash_entry(k, successor, bits)
        if bad or not (mass > 0 and abs(mass - 1) < tolerance):
            return row, 0, 0.0, False, False, checksum
        longest, mass_error = max(longest, high - low), max(mass_error, abs(mass - 1))
        needs_rescaling |= abs(mass - 1) > (high - low + 2) * UNIT
    return -1, signed_int(longest), mass_error, needs_rescaling, not falls, checksum


@kernel
def _checksum(begin: int, end: int, first: Ints, successor: Ints, bits: Ints) -> int:
    low, high = min(unsigned(first[begin]), unsigned(len(bits))), min(unsigned(first[end]), unsigned(len(bits)))
    checksum = _hash_offsets(unsigned(begin), unsigned(end), first)
    for batch in range(low, high, unsigned(_HASHED_AT_ONCE)):
        _fetch_ahead(batch, successor, bits)
        checksum += _hash_entries(batch, min(batch + unsigned(_HASHED_AT_ONCE), high), successor, bits)
    return checksum


@inlined
def _fetch_ahead(batch: int, successor: Ints, bits: Ints) -> None:
    for k in range(batch + AHEAD, batch + AHEAD + unsigned(_HASHED_AT_ONCE), unsigned(2 * CACHE_LINE)):
        prefetch(bits, k)
        prefetch(bits, k + unsigned(CACHE_LINE))
        prefetch(successor, k)


@inlined
def _hash_offsets(begin: int, end: int, first: Ints) -> int:
    total = unsigned(0)
    for row in range(begin, end):
        total += _mixed(unsigned(first[row + ONE]) ^ (row * SCRAMBLER + _SALT)) + unsigned(first[row])
    return total


@inlined
def _hash_entries(low: int, high: int, successor: Ints, bits: Ints) -> int:
    total = unsigned(0)
    for k in range(low, high):
        total += _hash_entry(k, successor, bits)
    return total


@inlined
def _hash_entry(k: int, successor: Ints, bits: Ints) -> int:
    hashed: int = _mixed(bits[k] ^ (k * SCRAMBLER + _SALT + unsigned(successor[k]))) + bits[k]
    return hashed


@inlined
def _mixed(word: int) -> int:
    """The product of a word's halves, which vectorises where a 64-bit product would not.

    A half of 0 would hide any change in the other, so each word is first scrambled by its position.
    """
    return (word & _LOW_HALF) * (word >> HALF_WORD)


@inlined
def _sum(k: int, end: int, successor: Ints, probability: Floats) -> float:
    """Of a row's probabilities, while the entries to come are fetched."""
    a = b = c = d = 0.0
    while k + unsigned(4) <= end:
        short_loop()
        prefetch(probability, k + AHEAD)
        prefetch(successor, k + AHEAD)
        a, b = a + probability[k], b + probability[k + ONE]
        c, d = c + probability[k + unsigned(2)], d + probability[k + unsigned(3)]
        k += unsigned(4)
    prefetch(probability, k + AHEAD)
    prefetch(successor, k + AHEAD)
    if k + unsigned(2) <= end:
        a, b = a + probability[k], b + probability[k + ONE]
        k += unsigned(2)
    return (a + b) + (c + d + (probability[k] if k < end else 0.0))


@kernel
def _mass_error(begin: int, end: int, first: Ints, probability: Floats) -> float:
    worst = 0.0
    for row in range(begin, end):
        total, lost = -1.0, 0.0
        for k in range(first[row], first[row + 1]):
            total, lost = add_product(total, lost, probability[k], 1.0)
        worst = max(worst, abs(total + lost))
    return worst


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
        total = total_lost = mass = mass_lost = gains = losses = 0.0
        for k in range(first[row], first[row + 1]):
            total, total_lost = add_product(total, total_lost, probability[k], payoff[k])
            mass, mass_lost = add_product(mass, mass_lost, probability[k], 1.0)
            gains += probability[k] * max(payoff[k], 0.0)
            losses -= probability[k] * min(payoff[k], 0.0)
        mean[row] = (total + total_lost) / (mass + mass_lost)
        if mass > 0:
            cancelled = max(cancelled, 2 * min(gains, losses) / mass)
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
    begin: int, end: int, rows: Rows, order: Ints, new_first: Ints, new_successor: Ints, new_probability: Floats
) -> None:
    first, successor, probability = rows
    for row in range(begin, end):
        source, target = unsigned(first[order[row]]), unsigned(new_first[row])
        for k in range(unsigned(new_first[row + 1]) - target):
            new_successor[target + k], new_probability[target + k] = successor[source + k], probability[source + k]
