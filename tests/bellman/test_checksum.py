"""The checksum that guards a borrowed matrix."""

import itertools

import numpy as np
import pytest

from mdpkit.model import rows as rows_module
from mdpkit.model.rows import Rows, offsets, survey
from mdpkit.runtime import threads


def arrays(lengths, kind=np.int32):
    """Round probabilities and zeros, with many repeats: the words that a weak hash loses."""
    probability = np.concatenate([[0.0] * (length - 2) + [0.5, 0.5] for length in lengths])
    return [offsets(np.array(lengths)).astype(kind), np.arange(sum(lengths), dtype=kind) % 3, probability]


@pytest.mark.parametrize("kind", [np.int32, np.int64])
@pytest.mark.parametrize("lengths", [[3], [4, 2, 2, 135, 3]])
def test_any_single_change_is_noticed(lengths, kind):
    own = arrays(lengths, kind)
    rows = Rows.of(*own)
    original = rows.checksum()
    for array in own:
        bits = array.view(f"u{array.itemsize}")
        for k, bit in itertools.product(range(len(bits)), range(8 * array.itemsize)):
            bits[k] ^= 1 << bit
            assert rows.checksum() != original, (array.dtype, k, bit)
            bits[k] ^= 1 << bit
    assert rows.checksum() == original


@pytest.mark.parametrize("which", [[1], [2], [1, 2]], ids=["successors", "probabilities", "both"])
def test_swapped_entries_are_noticed(which):
    own = arrays([4, 2, 2, 30, 3])
    original = Rows.of(*own).checksum()
    for i, j in itertools.combinations(range(len(own[1])), 2):
        swapped = [array.copy() for array in own]
        for k in which:
            swapped[k][[i, j]] = own[k][[j, i]]
        unchanged = all(map(np.array_equal, own, swapped))
        assert (Rows.of(*swapped).checksum() == original) == unchanged, (i, j)


def test_the_sum_is_the_surveys_on_any_number_of_threads(monkeypatch):
    rows = Rows.of(*arrays(np.random.default_rng(0).integers(2, 40, 500)))
    sums, cuts = set(), set()
    for count, smallest in [(1, 10**9), (2, 3000), (3, 700), (7, 50)]:
        monkeypatch.setattr(threads, "SMALLEST_BLOCK", smallest)
        monkeypatch.setattr(rows_module, "Blocks", lambda *a, count=count, **k: threads.Blocks(*a, count, **k))
        cuts.add(len(rows.blocks().ranges))
        sums |= {rows.checksum(), survey(rows, 3, 1e-9).checksum}
    assert len(cuts) > 2
    assert len(sums) == 1
