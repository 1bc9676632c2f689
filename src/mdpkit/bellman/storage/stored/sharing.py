"""Take each distinct row's expectation once.

Rows repeat wherever an action settles part of the next state and chance does the rest, as in saving, ordering stock
or replacing a machine.
"""

import math
from typing import cast

import numpy as np

from mdpkit.bellman.storage.stored.backups import Pairs, PlainBackups, Tallies
from mdpkit.bellman.storage.stored.expectation import SumMode, expect, rows_ahead
from mdpkit.bellman.vectors import NOTHING_YET, Tally, tallied
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import HALF_WORD, SCRAMBLER, Rows, offsets
from mdpkit.runtime.hardware import AHEAD, prefetch, short_loop
from mdpkit.runtime.jit import ONE, Floats, Ints, as_signed, inlined, kernel, unsigned
from mdpkit.runtime.memory import empty
from mdpkit.runtime.threads import Blocks, in_parallel

# Only speed rests on these.
_LEAST_WORK = 200_000  # transitions
_SHORTEST_ROW = 4  # shorter rows are read as quickly as they are looked up
_LEAST_REPEATS = 4  # of the average row
_SLOTS_PER_ROW = 8  # of the hash table, for each distinct row
_PROBES = 3  # slots tried for a row
_GROUP = cast(int, np.uint64(4))  # Q-factors that are compared among themselves first


class SharedBackups(PlainBackups):
    def __init__(self, mdp: MDP, threads: int | None, originals: Ints, original: Ints) -> None:
        """`originals` lists the pairs whose rows are read, and `original` has each pair's position among them."""
        super().__init__(mdp, threads)
        self._originals, self._original, self._ahead = originals, original, rows_ahead(mdp)
        self._futures = empty(len(originals))
        self._row_blocks = Blocks(len(originals), len(originals) * mdp.n_transitions // mdp.n_pairs, threads)
        self.work = self._row_blocks.work + 2 * mdp.n_pairs
        """Of a backup, in transitions."""

    def run(self, sum_mode: SumMode | None, times: int, v: Floats, out: Floats, policy: Ints) -> Tallies:
        self._row_blocks.run(_expect_rows, self._rows, sum_mode, self._originals, self._ahead, v, self._futures)
        return self.blocks.run(_backup, self._pairs, self._original, self._futures, v, out, policy)


def shared_backups(mdp: MDP, threads: int | None) -> SharedBackups | None:
    """If enough rows repeat for it to pay."""
    if not _pays(mdp):
        return None
    rows, n = mdp.rows._replace(probability=mdp.rows.probability.view(np.uint64)), mdp.n_pairs
    if (distinct := _estimate_distinct(rows)) > n / _LEAST_REPEATS:
        return None
    original = empty(n, np.uint32)
    slots = 1 << math.ceil(math.log2(_SLOTS_PER_ROW * (min(distinct, n) + 1)))

    def match(begin: int, end: int) -> Ints:
        found = empty(end - begin, np.uint32)
        return found[: _match(begin, end, *rows, np.full(slots, n, np.uint32), found, original)]

    blocks = Blocks(n, mdp.n_transitions, threads, rows.row_at)
    found = blocks.run(match)
    originals = np.concatenate(found)
    if len(found) > 1:
        originals, renamed = _merged(rows, originals, blocks.threads, slots)
        starts = np.array([begin for begin, _ in blocks.ranges], np.int64)
        blocks.run(_rename, starts, offsets(np.array([len(part) for part in found])), renamed, original)
    return SharedBackups(mdp, threads, originals, original) if len(originals) <= 2 * n / _LEAST_REPEATS else None


def _merged(rows: Rows, pairs: Ints, threads: int, slots: int) -> tuple[Ints, Ints]:
    """Of the pairs that different blocks have found, those with distinct rows; and each one's position among them."""
    hashes, twin = empty(len(pairs), np.uint64), empty(len(pairs), np.uint32)
    blocks = Blocks(len(pairs), len(pairs) * len(rows.successor) // rows.count, threads)
    blocks.run(_hash_rows, *rows, pairs, hashes)
    tables = np.zeros((blocks.threads, 1 << (slots // blocks.threads).bit_length()), np.uint32)
    in_parallel(_match_hashes, np.arange(blocks.threads + 1, dtype=np.int64), (*rows, pairs, hashes, tables, twin))
    is_first = twin == np.arange(len(pairs), dtype=np.uint32)
    return pairs[is_first], (is_first.cumsum(dtype=np.uint32) - np.uint32(1)).take(as_signed(twin))


def _pays(mdp: MDP) -> bool:
    return mdp.n_transitions >= max(_LEAST_WORK, _SHORTEST_ROW * mdp.n_pairs) and mdp.n_pairs < 2**32


def _estimate_distinct(rows: Rows) -> float:
    """From how many of a small sample of rows look like an earlier one, as in the birthday problem."""
    hashes = empty(min(rows.count, 2 * math.isqrt(rows.count)), np.uint64)
    _hash_sample(*rows, hashes)
    hashes.sort()
    seen = 1 + int(np.count_nonzero(hashes[1:] != hashes[:-1]))
    return max(seen, seen * seen / (2 * (len(hashes) - seen) + 1e-9))


@inlined
def _hash(low: int, high: int, successor: Ints, bits: Ints) -> int:
    """A hash of a row's ends and middle."""
    middle, last = (low + high) >> ONE, high - ONE
    where = ((successor[low] * SCRAMBLER + successor[middle]) * SCRAMBLER + successor[last]) * SCRAMBLER + high - low
    mixed: int = where + bits[low] + (bits[middle] >> ONE) - (bits[last] >> unsigned(2))
    return (mixed ^ (mixed >> HALF_WORD)) * SCRAMBLER


@kernel
def _hash_sample(first: Ints, successor: Ints, bits: Ints, hashes: Ints) -> None:
    """A row at random from each of equal stretches."""
    stretch, draw = unsigned((len(first) - 1) // len(hashes)), SCRAMBLER
    for i in range(unsigned(len(hashes))):
        draw = (draw ^ (draw >> HALF_WORD)) * SCRAMBLER
        row = i * stretch + (draw >> HALF_WORD) % stretch
        hashes[i] = _hash(unsigned(first[row]), unsigned(first[row + ONE]), successor, bits)


@kernel
def _match(
    begin: int, end: int, first: Ints, successor: Ints, bits: Ints, table: Ints, found: Ints, original: Ints
) -> int:
    """Compare each row, bit for bit, with earlier ones. A repeat that is missed only costs time.

    Repeats come in stretches, so the row after the last match is tried first, and only then the latest of like hash.
    """
    count, twin, mask = 0, unsigned(begin), unsigned(len(table) - 1)
    for pair in range(unsigned(begin), unsigned(end)):
        low, high = unsigned(first[pair]), unsigned(first[pair + ONE])
        twin += ONE
        prefetch(bits, low + AHEAD)
        prefetch(bits, high + AHEAD - ONE)
        prefetch(successor, low + AHEAD)
        if twin >= pair or not _same(low, high, twin, first, successor, bits):
            slot = _hash(low, high, successor, bits) >> HALF_WORD & mask
            for _ in range(_PROBES):
                slot = (slot + ONE) & mask
                twin = min(unsigned(table[slot]), pair)
                if twin == pair or _same(low, high, twin, first, successor, bits):
                    break
                twin = pair
            table[slot] = pair
            if twin == pair:
                found[count], original[pair] = pair, count
                count += 1
        original[pair] = original[twin]
    return count


@kernel
def _hash_rows(begin: int, end: int, first: Ints, successor: Ints, bits: Ints, pairs: Ints, hashes: Ints) -> None:
    for i in range(unsigned(begin), unsigned(end)):
        hashes[i] = _hash(unsigned(first[pairs[i]]), unsigned(first[pairs[i] + ONE]), successor, bits) >> HALF_WORD


@kernel
def _match_hashes(
    thread: int, _: int, first: Ints, successor: Ints, bits: Ints, pairs: Ints, hashes: Ints, tables: Ints, twin: Ints
) -> None:
    """Each thread takes a share of the hashes, and finds each such row's first twin. A table holds positions plus 1."""
    table, mask = tables[thread], unsigned(tables.shape[1] - 1)
    for i in range(unsigned(len(pairs))):
        if hashes[i] * unsigned(len(tables)) >> HALF_WORD == unsigned(thread):
            low, high, twin[i] = unsigned(first[pairs[i]]), unsigned(first[pairs[i] + ONE]), i
            for probe in range(unsigned(_PROBES)):
                slot = (hashes[i] + probe) & mask
                if not table[slot]:
                    table[slot] = i + ONE
                    break
                if _same(low, high, unsigned(pairs[table[slot] - ONE]), first, successor, bits):
                    twin[i] = table[slot] - ONE
                    break


@kernel
def _rename(begin: int, end: int, starts: Ints, found_before: Ints, renamed: Ints, original: Ints) -> None:
    """From positions among a block's own originals to those among all."""
    block = len(starts) - 1
    while starts[block] > begin:
        block -= 1
    for pair in range(unsigned(begin), unsigned(end)):
        original[pair] = renamed[unsigned(found_before[block]) + original[pair]]


@inlined
def _same(low: int, high: int, row: int, first: Ints, successor: Ints, bits: Ints) -> bool:
    other, difference = unsigned(first[row]), unsigned(0)
    if unsigned(first[row + ONE]) - other != high - low:
        return False
    for k in range(high - low):
        short_loop()
        difference |= bits[low + k] ^ bits[other + k] | unsigned(successor[low + k] ^ successor[other + k])
    return difference == 0


@kernel
def _expect_rows(
    begin: int, end: int, rows: Rows, sum_mode: SumMode | None, pairs: Ints, ahead: int, v: Floats, out: Floats
) -> None:
    first, successor, probability = rows
    for i in range(unsigned(begin), unsigned(end)):
        low, high = unsigned(first[pairs[i]]), unsigned(first[pairs[i] + ONE])
        later = unsigned(first[pairs[min(i + unsigned(ahead), unsigned(end - 1))]])
        out[i] = expect(low, high, later, successor, probability, v, sum_mode)


@kernel
def _backup(
    begin: int, end: int, pairs: Pairs, original: Ints, futures: Floats, v: Floats, out: Floats, policy: Ints
) -> tuple[Tally, Tally]:
    first_pair, reward, terminal_reward, discount = pairs
    change = extent = NOTHING_YET
    for state in range(unsigned(begin), unsigned(end)):
        own, others = first_pair[state], first_pair[state + ONE]
        best, choice = (-math.inf, own) if own < others else (terminal_reward[state], own - ONE)
        group = own
        for pair in range(own, others - (others - own) % _GROUP, _GROUP):  # one comparison in four waits on the last
            short_loop()
            top = -math.inf
            for k in range(_GROUP):
                q = reward[pair + k] + discount * futures[original[pair + k]]
                top = q if k == 0 or q > top else top
            if top > best:
                best, group = top, pair
        best = -math.inf if own < others else best
        for k in range(min(others - own, _GROUP + _GROUP)):  # the best group, and the pairs at the end
            short_loop()
            pair = group + k if k < _GROUP else others - (min(others - own, _GROUP + _GROUP) - k)
            q = reward[pair] + discount * futures[original[pair]]
            if q > best:
                best, choice = q, pair
        out[state], policy[state] = best, choice - own
        change, extent = tallied(change, best - v[state]), tallied(extent, best)
    return change, extent
