"""What is given by state is matched by label, and the builders show only their public names."""

import numpy as np
import pandas as pd
import pytest

import mdpkit as mk

GROUPS = np.array([0, 0, 0, 1, 1, 2, 2, 2, 2, 2])


@pytest.fixture(scope="module")
def queue():
    return mk.tabulate(mk.gallery.queue(size=10, discount=0.9))


def backwards(values):
    return pd.Series(values).iloc[::-1]


@pytest.mark.parametrize("groups", [backwards(GROUPS), backwards(GROUPS).to_dict()], ids=["series", "dict"])
def test_groups(queue, groups):
    by_hand = mk.lralp(queue, np.eye(3)[GROUPS])
    assert mk.lralp(queue, mk.features.aggregation(groups)).value == pytest.approx(by_hand.value)
    fits = [
        mk.lralp(queue, mk.features.polynomial(0), constraints=mk.constraints.aggregated(given))
        for given in (groups, GROUPS)
    ]
    assert fits[0].objective == pytest.approx(fits[1].objective)


def test_psi(queue):
    fit = mk.lralp(queue, mk.features.polynomial(1))
    psi = 10.0 + np.arange(10)
    for given in (backwards(psi), lambda jobs: 10 + jobs):
        assert mk.error_analysis(fit, given) == pytest.approx(mk.error_analysis(fit, psi))


def test_weights_in_a_series_are_not_taken_for_a_sample():
    with pytest.raises(mk.ModelError, match="relevance holds floats"):
        mk.lralp(mk.gallery.queue(size=10), mk.features.polynomial(1), pd.Series(np.ones(10)))


@pytest.mark.parametrize("module", [mk.features, mk.constraints, mk.gallery])
def test_only_public_names_are_offered(module):
    assert dir(module) == sorted(module.__all__)
