"""Runs and visits in a list of models, against the one model over (time, state)."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import mdpkit as mk
from tests.exact.test_times import FORMS, by_hand, months, shop
from tests.times import small_lists


def flat_chain(small, solution):
    """The flattened model's states, its discounted transition matrix under the solution's policy, and its start."""
    flat, states = small.flattened()
    rows = [
        [0] * flat.n if i in flat.terminal else flat.rows[i, solution.action(state, time)][1]
        for i, (time, state) in enumerate(states)
    ]
    return states, np.array(rows, float), np.array([state == (0, small.start) for state in states], float)


def figures(rows, solution, states):
    return [rows[time][solution.at(time).states.tolist().index(s)] for time, s in states if time < solution.times]


@settings(max_examples=60)
@given(small_lists(repeat=False, discounts=["1"]) | small_lists(repeat=True), FORMS)
def test_occupancy_is_that_of_the_flattened_model(small, form):
    models = small.build(form)
    solution = mk.solve(models, repeat=small.repeat)
    states, P, start = flat_chain(small, solution)
    found = figures(mk.occupancy(models, solution), solution, states)
    assert_allclose(found, np.linalg.solve(np.eye(len(P)) - P.T, start)[: len(found)], rtol=1e-9, atol=1e-12)


@settings(max_examples=30)
@given(small_lists(repeat=True, discounts=["0.5"], endless=True), FORMS)
def test_the_long_run_of_a_season(small, form):
    models = small.build(form)
    solution = mk.solve(models, repeat=True)
    states, P, start = flat_chain(small, solution)
    lazy = np.linalg.matrix_power(np.eye(len(P)) / 2 + P, 2**16)
    assert_allclose(
        figures(mk.stationary_distribution(models, solution), solution, states), len(models) * start @ lazy, atol=1e-9
    )


@settings(max_examples=40)
@given(st.booleans().flatmap(lambda repeat: small_lists(repeat, ["0", "0.5", "0.9", "1"])), FORMS)
def test_runs_earn_the_value(small, form):
    models = small.build(form)
    solution = mk.solve(models, repeat=small.repeat, terminal_values=None if small.repeat else lambda state: state)
    steps = 30 * len(models) if small.repeat else None
    runs = mk.simulate(models, solution, steps, runs=40 if small.repeat else 200, seed=1, confidence=1 - 1e-6)
    scale = max(np.abs(solution.value_at(time)).max() for time in range(len(models)))
    assert abs(runs.mean - solution.start_value) <= runs.mean_interval.margin(runs.mean) + 0.05 * scale + 1e-6


@pytest.mark.parametrize("form", ["plain", "compiled", "stored"])
def test_runs_are_those_of_the_flattened_model(form, request):
    models = months(terminal={3: 2.5})
    flat = by_hand(models, 0.95)
    if form == "stored":
        models, flat = list(map(mk.tabulate, models)), mk.tabulate(flat)
    settings = {"steps": 8, "runs": 50, "seed": 3, "trajectories": True}
    expected = mk.simulate(flat, lambda state: 1, **settings)
    if form == "compiled":
        request.getfixturevalue("compiled")
    runs = mk.simulate(models, lambda stock: 1, repeat=True, **settings)
    assert_allclose(runs.returns, expected.returns)
    assert runs.cut_short.tolist() == expected.cut_short.tolist()
    assert runs.trajectories.rows() == expected.trajectories.drop("state_0").rows()


def test_a_seasons_average_is_simulated_over_whole_seasons():
    models = list(map(mk.tabulate, months()))
    best = mk.solve(models, repeat=True, criterion="average")
    low, high = mk.simulate(models, best, runs=30, seed=0).average_interval
    assert low < best.gain < high < low + 0.05


def test_a_horizon_has_a_distribution_at_each_time():
    model = shop(0.5, terminal={3: 0})
    best = mk.solve(model, horizon=4)
    rows, by_pair = mk.occupancy(model, best, final=True), mk.occupancy(model, best, pairs=True)
    assert (rows.shape, rows[0].tolist()) == ((5, 4), [1, 0, 0, 0])
    assert 0.95 ** np.arange(4) @ by_pair @ mk.tabulate(model).payoffs == pytest.approx(best.start_value)


def test_undiscounted_visits():
    P = [[0.75, 0.125, 0.125, 0, 0], [0, 0, 0, 1, 0], [0, 1, 0, 0, 0], [0, 0, 0, 0, 1]]
    mdp = mk.from_pairs([0, 1, 3, 4], [0] * 4, P, rewards=[0] * 4, discount=1, terminal=[2], start=0)
    for counts in (mk.occupancy(mdp, "uniform"), mk.occupancy(mdp.replace(discount=0.5), "uniform", criterion="total")):
        assert_allclose(counts, [4, np.inf, 0.5, np.inf, 0])


def test_what_a_season_absorbs_is_there_at_every_time():
    assert_allclose(mk.stationary_distribution(months(terminal=3), lambda _: 1), [[0, 0, 0, 1]] * 3)
