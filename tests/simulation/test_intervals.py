"""The interval for the long-run average allows for the start."""

import math
from pathlib import Path

import pytest

import mdpkit as mk

MACHINE = mk.load(Path(__file__).parents[2] / "examples" / "machine.csv", discount=0.95, start="New")
QUEUE = mk.tabulate(mk.gallery.queue(size=20, discount=0.95))


@pytest.mark.parametrize(
    ("mdp", "options"),
    [
        (MACHINE, {}),
        (MACHINE.replace(discount=0.7, start="Broken"), {}),
        (QUEUE, {}),
        (QUEUE, {"criterion": "average", "steps": 1500}),
        (QUEUE, {"warmup": 20}),
    ],
)
def test_it_covers_the_long_run(mdp, options):
    policy = mk.solve(mdp).policy
    gain = mk.evaluate(mdp, policy, criterion="average").gain
    intervals = [mk.simulate(mdp, policy, runs=400, seed=seed, **options).average_interval for seed in range(60)]
    assert sum(low <= gain <= high for low, high in intervals) >= 54


def test_it_is_narrow_where_the_start_is_soon_forgotten():
    result = mk.simulate(MACHINE, mk.solve(MACHINE), seed=0)
    assert result.average_interval.high - result.average_interval.low < 0.05 * result.average


def test_it_is_infinite_while_the_average_drifts():
    growing = mk.Model(lambda s: [0], lambda s, a: [(0.5, s, s), (0.5, s + 1, s)], start=0, discount=0.9)
    assert mk.simulate(growing, "uniform", runs=50, seed=0).average_interval == (-math.inf, math.inf)
    low, high = mk.simulate(growing, "uniform", steps=101, runs=50, seed=0).average_interval
    assert low < 25 < high < 27
