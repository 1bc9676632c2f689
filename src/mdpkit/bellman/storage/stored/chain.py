"""One policy's rows of a stored model."""

import numpy as np

from mdpkit.bellman.operator import Range
from mdpkit.bellman.storage.stored.expectation import SumMode, expect, rows_ahead, sum_mode_of
from mdpkit.bellman.storage.stored.ilu import IncompleteLU
from mdpkit.bellman.storage.stored.ordering import Ordering, Orderings
from mdpkit.bellman.vectors import NOTHING_YET, HostSpace, Tally, range_of, tallied
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.runtime.hardware import AHEAD, CACHE_LINE, prefetch, short_loop
from mdpkit.runtime.jit import ONE, Array, Floats, Ints, as_unsigned, frozen, kernel, unsigned
from mdpkit.runtime.memory import empty
from mdpkit.runtime.threads import Blocks

# Only speed rests on these.
_MOST_DIRECT = 120  # states up to which dense elimination is quicker than iterating
_MOST_ALWAYS_ELIMINATED = 2000  # states up to which, once a Krylov method has failed, it is not tried again
_LONG_ROW = 100  # rows this long stream from memory well enough where they are
_MOST_SPREAD = 2  # times the mean length: a longer row would make the copy mostly gaps
_MOST_PADDING = 1.25  # times the mean length
_LONGEST_UNROLLED, _LEAST_UNROLLED = 8, 10_000  # entries a row, and states, for a sweep compiled for that length
_CALL_COST = 5000  # of a sweep or a backup of any size, in transitions
_STATES_AHEAD = 16  # whose new rows are prefetched
_SAMPLE = 100  # states that show whether the chain is scattered
_CACHED = 600_000  # entries that stay in the cache between sweeps
_LARGEST_COPY = 50_000_000  # entries; past that, the time goes on fetching values and a copy would only cost memory


class StoredChain:
    """Short rows are copied side by side, a fixed stride apart, so that a new policy rewrites only what changed.

    Rows of nearly equal length are also padded to one length, with self-loops of probability 0, for the branch
    predictor's sake.
    """

    def __init__(self, mdp: MDP, space: HostSpace, threads: int | None, orderings: Orderings, backup_work: int) -> None:
        n, rows, longest = mdp.n_states, mdp.rows, mdp.row_survey.longest
        mean = mdp.n_transitions / max(mdp.n_pairs, 1)
        even = longest <= _MOST_SPREAD * (mean + 1)
        compact = even and mean < _LONG_ROW and n * longest < min(mdp.n_transitions, _LARGEST_COPY)
        self.space, self._orderings, self._mdp = space, orderings, mdp
        self._stride = longest if compact else 0
        self._padded = compact and longest <= _MOST_PADDING * mean + 1
        unrolled = self._padded and longest <= _LONGEST_UNROLLED and n >= _LEAST_UNROLLED and not mdp.terminal.any()
        self._width = (0,) * longest if unrolled else None  # the compiler knows a tuple's length
        self._copies = empty(n * self._stride, rows.successor.dtype), empty(n * self._stride)
        self._bounds = np.zeros(n, rows.first.dtype), np.zeros(n, rows.first.dtype)
        successor, probability = map(frozen, self._copies) if compact else rows[1:]
        self._rows = (*self._bounds, successor, probability)
        self._sum_mode = None if compact else sum_mode_of(mdp)
        self._ahead = None if n * mean < _CACHED else 0 if compact else rows_ahead(mdp)
        self._held, self.changed = np.full(n, -1, np.int32), np.zeros(n, bool)
        self._blocks = Blocks(n, int(n * (mean + 1)), threads)
        self._spare, self._zeros = empty(n), np.zeros(n)
        self._factors: IncompleteLU | None = None
        self._policy: Ints | None = None
        self._stale, self._eliminates = True, False
        self.discount = mdp.discount
        self.cost = (self._blocks.work + _CALL_COST) / (backup_work + _CALL_COST)

    @property
    def scattered(self) -> bool:
        low, high, successor, _ = self._rows
        n = len(self._held)
        sample = np.arange(0, n, 1 + n // _SAMPLE)
        sample = sample[high[sample] > low[sample]]
        targets = successor[np.array([low[sample], (low[sample] + high[sample]) // 2, high[sample] - 1])]
        return len(np.unique(targets[(targets < n // 2) != (sample < n // 2)])) > len(sample) / 4

    def set_discount(self, discount: float) -> None:
        self.discount = discount
        self._stale = True

    def follow(self, policy: Ints) -> float:
        if policy is self._policy:
            return 0.0
        self._policy = policy
        own = self._held, self.changed, *self._bounds, self._stride, self._padded, *self._copies
        changed = sum(self._blocks.run(_follow, as_unsigned(self._mdp.first_pair), *self._mdp.rows, policy, *own))
        self._stale |= changed > 0
        return changed / len(policy)

    def sweep(self, rhs: Floats, x: Floats, times: int) -> tuple[Floats, Range, int]:
        chain = *self._rows, self._width, self._sum_mode, self._ahead, self.discount
        change, times = self._blocks.back_and_forth(_sweep, times, *chain, rhs, x, self._spare)
        if times % 2:
            x, self._spare = self._spare, x
        return x, range_of(change), times

    def expect(self, sum_mode: SumMode | None, v: Floats, out: Floats) -> None:
        """out ← Pv"""
        if sum_mode is not None and self._stride:
            sum_mode = sum_mode._replace(runs=False)  # a padded row's successors need not rise
        self._blocks.run(_sweep, 1, *self._rows, self._width, sum_mode, self._ahead, 1.0, self._zeros, v, out)

    def solve_directly(self, rhs: Floats, *, last_resort: bool = False) -> Floats | None:
        n = len(rhs)
        if n <= _MOST_DIRECT:
            x = rhs.copy()
            _eliminate(*self._rows, self.discount, np.zeros((n, n)), x)
            return x
        self._eliminates |= last_resort and n <= _MOST_ALWAYS_ELIMINATED
        if not (last_resort or self._eliminates):
            return None
        from mdpkit.bellman.linear.elimination import solve_sparse  # SciPy is slow to import

        acting = ~self._mdp.terminal
        rows = self._mdp.rows.take((self._mdp.first_pair[:-1] + self._held)[acting])
        lengths = np.zeros(n, np.int64)
        lengths[acting] = rows.lengths()
        return solve_sparse(Rows.of(offsets(lengths), *rows[1:]), self.discount, rhs)

    def precondition(self, v: Floats) -> IncompleteLU:
        self._factors = self._factors or IncompleteLU(len(self._held), self._mdp.rows)
        if self._stale:
            self._factor(self._factors, self._orderings.current(v, self._rows))
            self._stale = False
        return self._factors

    def _factor(self, factors: IncompleteLU, ordering: Ordering) -> None:
        if ordering.gathered is None:
            factors.factor(self._rows, self.discount, ordering, self._stride)
            return
        first_pair, first, successor, probability, _ = ordering.gathered  # which can be read in one stream
        bounds = empty(len(self._held), first.dtype), empty(len(self._held), first.dtype)
        self._blocks.run(_find_rows, ordering.partition.order, self._held, first_pair, first, *bounds)
        factors.factor((*bounds, successor, probability), self.discount, ordering, self._stride, by_place=True)

    def reorder(self) -> None:
        self._orderings.advance()
        self._stale = True


@kernel
def _follow(
    begin: int,
    end: int,
    first_pair: Ints,
    first: Ints,
    successor: Ints,
    probability: Floats,
    policy: Ints,
    held: Ints,
    changed: Array,
    low: Ints,
    high: Ints,
    stride: int,
    padded: bool,
    own_successor: Ints,
    own_probability: Floats,
) -> int:
    """Set `low` and `high` to a new policy's rows, copied `stride` apart unless that is 0. Counts the changes."""
    count, width = 0, unsigned(stride)
    for state in range(unsigned(begin), unsigned(end)):
        coming = min(state + unsigned(_STATES_AHEAD), unsigned(end - 1))
        if width >= CACHE_LINE and policy[coming] != held[coming]:
            source = unsigned(first[first_pair[coming] + unsigned(policy[coming])])
            for k in range(unsigned(0), width + unsigned(CACHE_LINE - 1), unsigned(CACHE_LINE)):
                short_loop()
                prefetch(successor, source + k)
                prefetch(probability, source + k)
                prefetch(own_successor, coming * width + k)
                prefetch(own_probability, coming * width + k)
        changed[state] = policy[state] != held[state]
        if not changed[state]:
            continue
        count += 1
        held[state] = policy[state]
        pair = first_pair[state] + unsigned(policy[state])
        source = target = unsigned(first[pair])
        length = first[pair + ONE] - source
        if width:
            target = state * width
            own, length = length, width if padded else length
            for k in range(length):
                own_successor[target + k] = successor[source + k] if k < own else state
                own_probability[target + k] = probability[source + k] if k < own else 0.0
        low[state], high[state] = target, target + length
    return count


@kernel
def _find_rows(
    begin: int, end: int, order: Ints, held: Ints, first_pair: Ints, first: Ints, low: Ints, high: Ints
) -> None:
    """Where the policy's rows lie in a model that is gathered in this order."""
    for i in range(unsigned(begin), unsigned(end)):
        action = held[order[i]]
        pair = first_pair[i] + unsigned(max(action, 0))
        low[i], high[i] = first[pair], first[pair + unsigned(action >= 0)]


@kernel
def _sweep(
    begin: int,
    end: int,
    times: int,
    low: Ints,
    high: Ints,
    successor: Ints,
    probability: Floats,
    width: tuple[int, ...] | None,
    sum_mode: SumMode | None,
    ahead: int | None,
    discount: float,
    rhs: Floats,
    x: Floats,
    out: Floats,
) -> Tally:
    """out ← rhs + αPx. With all states in one block, `times` may be any number: x and out then swap roles.

    The row that is `ahead` by so many states is prefetched; with 0, whatever follows in memory.
    """
    change = NOTHING_YET
    for _ in range(times):
        change = NOTHING_YET
        for state in range(unsigned(begin), unsigned(end)):
            short_loop()
            if width is None:
                k, stop = unsigned(low[state]), unsigned(high[state])
            else:
                k, stop = state * unsigned(len(width)), (state + ONE) * unsigned(len(width))
            if ahead is None:
                future = expect(k, stop, None, successor, probability, x, sum_mode)
            else:
                later = unsigned(low[min(state + unsigned(ahead), unsigned(end - 1))]) if ahead else k + AHEAD
                future = expect(k, stop, later, successor, probability, x, sum_mode)
            out[state] = new = rhs[state] + discount * future
            change = tallied(change, new - x[state])
        x, out = out, x
    return change


@kernel
def _eliminate(
    low: Ints, high: Ints, successor: Ints, probability: Floats, discount: float, matrix: Floats, x: Floats
) -> None:
    """x ← (I - αP)⁻¹x, in a matrix of zeros. The dominant diagonal needs no pivoting, so zeros can be skipped."""
    n = unsigned(len(x))
    for i in range(n):
        row = matrix[i]
        row[i] = 1
        for k in range(low[i], high[i]):
            short_loop()
            row[successor[k]] -= discount * probability[k]
        for j in range(i):
            if row[j] != 0:
                factor, above = row[j], matrix[j]
                x[i] -= factor * x[j]
                for k in range(j + ONE, n):
                    row[k] -= factor * above[k]
        inverse = 1 / row[i]
        x[i] *= inverse
        for k in range(i, n):
            row[k] *= inverse
    for i in range(len(x) - 1, 0, -1):
        for j in range(unsigned(i)):
            x[j] -= matrix[j, unsigned(i)] * x[i]
