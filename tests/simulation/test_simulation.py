"""Simulation, occupancy and the long run, against exact values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mdpkit as mk
from mdpkit.runtime import threads
from mdpkit.simulation import running

LOCATION = mk.gallery.location(4, discount=0.8)
STATES = [(repairman, trailer) for repairman in range(1, 5) for trailer in range(1, 5)]


def follow(state):
    return state[0]


def chain(P, **options):
    n = P.shape[0]
    return mk.from_pairs(range(n), [0] * n, P, rewards=np.arange(n), **{"discount": 0.5} | options), np.zeros(n, int)


def test_every_form_of_a_policy_gives_the_same_runs(dialect):
    as_dict = {state: state[0] for state in STATES}
    forms = follow, lambda state, params: min(state[0], params.sites), as_dict, np.array(list(as_dict.values()))
    expected = mk.simulate(mk.tabulate(LOCATION), follow, 30, 20, seed=1).returns
    for policy in forms:
        assert_allclose(mk.simulate(LOCATION, policy, 30, 20, seed=1).returns, expected, rtol=1e-14)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("randomised", [True, False])
def test_intervals_cover_the_exact_values(compiled, stored, randomised):
    model = mk.tabulate(LOCATION) if stored else LOCATION
    policy = {state: {1: 0.3, 4: 0.7} for state in STATES} if randomised else mk.solve(model)
    mean = mk.evaluate(model, policy).start_value
    average = mk.stationary_distribution(model, policy, pairs=True) @ mk.tabulate(LOCATION).payoffs
    results = [mk.simulate(model, policy, 100, 50, seed, warmup=30, confidence=0.9) for seed in range(200)]
    assert 168 <= sum(r.mean_interval.low <= mean <= r.mean_interval.high for r in results) <= 191
    assert 168 <= sum(r.average_interval.low <= average <= r.average_interval.high for r in results) <= 191


def test_a_function_may_randomise():
    def policy(state):
        return {1: 0.3, 4: 0.7}

    expected = mk.simulate(LOCATION, {state: policy(state) for state in STATES}, 20, 20, seed=0)
    assert_allclose(mk.simulate(LOCATION, policy, 20, 20, seed=0).returns, expected.returns)


def test_threads_and_windows_change_nothing(compiled, monkeypatch):
    model, policy = mk.gallery.network(None), mk.gallery.longest_queue_first
    expected = mk.simulate(model, policy, 500, 40, seed=5, threads=1)
    monkeypatch.setattr(threads, "SMALLEST_BLOCK", 10)
    monkeypatch.setattr(running, "_WINDOW", 77)
    assert_array_equal(mk.simulate(model, policy, 500, 40, seed=5, threads=3).returns, expected.returns)
    assert mk.simulate(model, policy, 500, 40, seed=6).mean != expected.mean


def test_longest_queue_first_holds_the_known_number_of_jobs():
    result = mk.simulate(mk.gallery.network(None), mk.gallery.longest_queue_first, 10**6, 100, seed=0, warmup=20_000)
    assert result.average == pytest.approx(45.5, abs=1.5)


def test_common_luck_sharpens_a_comparison():
    model, slow, fast = mk.gallery.queue(50, discount=0.99), lambda jobs: 1, lambda jobs: 1 + (jobs > 3)
    ours, same, other = (mk.simulate(model, policy, seed=seed) for policy, seed in ((slow, 0), (fast, 0), (fast, 1)))
    low, high = ours.minus(same).mean_interval
    assert low <= mk.evaluate(model, slow).start_value - mk.evaluate(model, fast).start_value <= high
    assert high - low < np.diff(ours.minus(other).mean_interval)[0]


def countdown(**options):
    return mk.Model(lambda s: range(2 * (s > 0)), lambda s, a: ((1.0, s - a, 2.0),), start=2, discount=0.5, **options)


@pytest.mark.parametrize("stored", [True, False])
def test_runs_end_or_are_cut_short(dialect, stored):
    model = countdown(terminal={0: 8}, sense="min", fields="left")
    model = mk.tabulate(model) if stored else model
    ending = mk.simulate(model, lambda s: 1, 2, 2, trajectories=True)
    assert (ending.mean, ending.average, ending.cut_short.any()) == (2 + 1 + 8 / 4, 2, False)
    assert ending.trajectories.columns == ["run", "step", "left", "action", "cost"]
    assert ending.trajectories.rows() == [(0, 0, 2, 1, 2), (0, 1, 1, 1, 2), (1, 0, 2, 1, 2), (1, 1, 1, 1, 2)]
    endless = mk.simulate(model, lambda s: 0, runs=3)
    assert endless.cut_short.all()
    assert endless.mean == pytest.approx(4, rel=1e-5)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda s: 3 - s, "action 2 in state 1, where it is not feasible. Choose from 0, 1"),
        ({2: 1}, "no action for state 1"),
        (lambda s: 1 // (s - 1), "State 1, in the policy: ZeroDivisionError"),
    ],
)
def test_bad_policies_are_named(dialect, policy, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.simulate(countdown(), policy, 5, 2)


def test_starts_are_drawn_from_their_distribution():
    mdp, policy = chain(np.eye(3))
    with pytest.raises(mk.ModelError, match="start="):
        mk.simulate(mdp, policy)
    drawn = mk.simulate(mdp, policy, 1, 20_000, seed=0, start=[0.2, 0, 0.8]).returns
    assert_allclose(np.bincount(drawn.astype(int)) / 20_000, [0.2, 0, 0.8], atol=0.01)


@pytest.mark.parametrize(
    "model", [LOCATION, mk.gallery.network(7), mk.gallery.maze(40)], ids=["small", "network", "maze"]
)
def test_occupancy_prices_the_payoffs(model):
    solution = mk.solve(model)
    visits = mk.occupancy(solution.mdp, solution, pairs=True)
    assert visits @ solution.mdp.payoffs == pytest.approx(solution.start_value, abs=1e-5)


def test_a_periodic_chain_has_a_long_run():
    mdp, policy = chain(np.roll(np.eye(3), 1, axis=1), start=0)
    assert_allclose(mk.stationary_distribution(mdp, policy), 1 / 3)
    assert_allclose(mk.occupancy(mdp, policy), np.array([4, 2, 1]) * 2 / 7)


def test_the_long_run_of_several_classes_depends_on_the_start():
    P = np.array([[0.2, 0.2, 0, 0.6], [0, 0, 1, 0], [0, 0.5, 0.5, 0], [1, 0, 0, 0]])
    mdp, policy = chain(P, terminal=3)
    with pytest.raises(mk.ModelError, match=r"never reach each other.*start="):
        mk.stationary_distribution(mdp, policy)
    assert_allclose(mk.stationary_distribution(mdp, policy, start=0), [0, 1 / 12, 2 / 12, 3 / 4])
    assert_allclose(mk.stationary_distribution(mdp, policy, start=2), [0, 1 / 3, 2 / 3, 0])


@pytest.mark.parametrize("up", [0.2, 0.8])
def test_a_long_queue_whose_tail_underflows(up):
    n = 5000
    P = sparse.diags_array([1 - up, up], offsets=[-1, 1], shape=(n, n), format="lil")
    P[0, 0], P[-1, -1] = 1 - up, up
    geometric = 0.75 * 0.25 ** np.arange(n)
    assert_allclose(mk.stationary_distribution(*chain(P)), geometric if up < 0.5 else geometric[::-1], atol=1e-12)


def test_a_large_chain_is_stationary():
    solution = mk.solve(mk.gallery.network(9))
    mdp = solution.mdp
    by_pair = mk.stationary_distribution(mdp, solution, pairs=True)
    assert_allclose(by_pair @ mdp.P, np.bincount(mdp.state_codes(), by_pair), atol=1e-12)
    assert by_pair.sum() == pytest.approx(1)


def test_a_run_may_not_leave_the_grid(dialect):
    with pytest.raises(mk.ModelError, match="State 1, action 1: the next state 0 is off the grid"):
        mk.simulate(countdown(grid=range(1, 3)), lambda s: 1, 5, 2)
    with pytest.raises(mk.ModelError, match="The start, 9, is not on the grid"):
        mk.simulate(countdown(grid=3), lambda s: 1, start=9)
