"""Optimal stopping by a deadline."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mdpkit as mk
from benchmarks.learning import PUT_DISCOUNT, longstaff_schwartz, put_paths, put_rule
from mdpkit.learning.vectorised import Vectorised

CUBIC = mk.features.polynomial(3)


def test_the_put():
    paths = put_paths(20_000, 0)
    rule, fresh = put_rule(paths), put_paths(200_000, 1)
    assert rule.payoffs(paths).mean() == pytest.approx(longstaff_schwartz(paths), abs=1e-3)
    assert 4.46 < rule.payoffs(fresh).mean() < 4.478 + 0.02
    assert [rule.stops(36, 0), rule.stops(36, 48), rule.stops(45, 49), rule.stops(45, 50)] == [False, True, False, True]
    assert rule.stops(fresh[:300, 40], 40).tolist() == [rule.stops(price, 40) for price in fresh[:300, 40]]
    assert 0 < rule.value_of(42, 25) < rule.value_of(38, 25) < 4
    with pytest.raises(mk.ModelError, match="from 0 to 50"):
        rule.stops(36)


@pytest.mark.parametrize("count", [100, 300])
def test_a_clock_in_the_state_marks_a_deadline(count):
    paths = np.stack([np.tile(np.linspace(0, 1, 51), (count, 1)), put_paths(count, 0)], axis=2)
    terms = paths, lambda state: max(40 - state[1], 0), CUBIC, PUT_DISCOUNT
    rule = mk.optimal_stopping(*terms)
    assert np.isfinite(rule.coefficients).all()
    assert rule.value_of((0, 36)) == pytest.approx(4.478, abs=0.7)
    with pytest.raises(mk.ModelError, match="finite=True"):
        mk.optimal_stopping(*terms, finite=False)


def test_uniform_offers_with_a_fee():
    """With k offers to come, going on is worth c[k] = (1 + c[k - 1]²)/2 - fee."""
    offers = np.random.default_rng(0).random((50_000, 4))
    rule = mk.optimal_stopping(offers, lambda x: x, lambda x: [1.0], 1, running=lambda x: -0.05, finite=True)
    expected = [0.45]
    for _ in range(2):
        expected.append((1 + expected[-1] ** 2) / 2 - 0.05)
    assert_allclose([rule.continuation(0.5, time) for time in (2, 1, 0)], expected, atol=0.005)
    assert rule.payoffs(offers).mean() == pytest.approx((1 + expected[-1] ** 2) / 2, abs=0.005)


def test_features_that_repeat_give_the_same_rule():
    paths = put_paths(1000, 0)
    twice = mk.optimal_stopping(paths, lambda price: max(40 - price, 0), CUBIC + CUBIC, PUT_DISCOUNT, finite=True)
    assert_allclose(twice.payoffs(paths), put_rule(paths).payoffs(paths))


def halvings(state):
    x, count = abs(state[0]), 0
    while x > 0.5:
        x, count = x / 2, count + 1
    return count


@pytest.mark.parametrize(
    "function",
    [
        lambda s: max(max(s) - 1, 0),
        lambda s: 3 if 0 < s[0] < 1 and not s[1] > 0 else s[1],
        lambda s: np.mean(s),
        lambda s: np.max(s) if s[0] > 2.5 else 0,
        lambda s: math.exp(s[0]),
        lambda s: (s[0] > 0) + (s[1] > 0),
        lambda s: 1 / s[0] if s[0] else 0,
        lambda s: [1, s[0], min(s)],
        lambda s: np.array(s) ** 2,
        halvings,
    ],
)
def test_functions_on_arrays_agree_with_plain_calls(function):
    points = np.random.default_rng(0).normal(size=(500, 2)).round(1)
    assert_allclose(Vectorised(function, "f")(points), [function(tuple(point)) for point in points.tolist()])
