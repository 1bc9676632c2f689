"""The gallery against published and independently computed values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mdpkit as mk
from benchmarks.models import SUITE, stored

pytestmark = pytest.mark.usefixtures("dialect")


def test_queue():
    solution = mk.solve(mk.gallery.queue())
    assert_allclose(
        [*solution.value[[0, 499]], solution.value.mean()], [-8.482448, -181.214438, -236.724337], atol=2e-6, rtol=0
    )
    assert np.flatnonzero(np.diff(solution.policy) > 0).tolist() == [152, 554]


def test_dynamic_location():
    solution = mk.solve(mk.gallery.location())
    found = solution.value_of((1, 1)), solution.value_of((10, 10)), solution.value.mean()
    assert_allclose(found, [135.392772, 137.628397, 137.051967], atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("discount", "kept", "cost"), [(0.97, range(4, 27), 3924.70929), (0.999, range(3, 26), 149829.03309)]
)
def test_automobile_replacement(discount, kept, cost):
    solution = mk.solve(mk.gallery.automobile(discount))
    assert solution.policy.tolist() == [-1 if age in kept else 12 for age in range(1, 41)]
    assert solution.value_of(1) == pytest.approx(cost, abs=1e-5)


def test_automobile_average_cost():
    mdp = mk.tabulate(mk.gallery.automobile(0.999))
    assert mk.stationary_distribution(mdp, mk.solve(mdp), pairs=True) @ mdp.payoffs == pytest.approx(150.946, abs=1e-3)


def test_perishable_inventory():
    solution = mk.solve(mk.gallery.perishable(life=2, fifo=False))
    assert_array_equal(solution.policy.reshape(11, 11)[:9, :9].T, [[3, 3, 3, 2, 1, 0, 0, 0, 0]] * 9)


@pytest.mark.parametrize(
    ("name", "settings", "sign"),
    [("perishable", (3, 4), -1), ("savings", (30, 5), 1), ("maze", (12,), 1), ("forest", (50,), 1)],
)
def test_agrees_with_the_same_model_built_in_numpy(name, settings, sign):
    expected = mk.solve(stored(SUITE[name](*settings))).value
    assert_allclose(sign * mk.solve(mk.gallery.MODELS[name](*settings)).value, expected, atol=2e-6, rtol=0)


def test_network_has_the_rows_of_the_one_built_in_numpy():
    mdp, arrays = mk.tabulate(mk.gallery.network(3)), SUITE["network"](3)
    pairs = 4 * mdp.state_codes() + 2 * (mdp.pair_actions[:, 0] == 4) + (mdp.pair_actions[:, 1] == 3)
    assert_allclose(mdp.P.toarray(), arrays.P[pairs].toarray(), atol=1e-15)
    assert_allclose(mdp.payoffs, -arrays.reward[pairs])


def test_random_is_seeded():
    assert_array_equal(*(mk.solve(mk.gallery.random(50, seed=3)).value for _ in range(2)))


def test_parts_match_their_kronecker_product():
    model = mk.gallery.parts(count=2, levels=3)
    wear = [(1 - p) * np.eye(3) + p * np.eye(3)[[1, 2, 2]] for p in model.params.wear]
    running, renew = model.params.running_cost, np.eye(3)[[0, 0, 0]]
    repairs = [np.eye(9), np.kron(renew, np.eye(3)), np.kron(np.eye(3), renew)]
    value = np.zeros(9)
    for _ in range(600):
        ahead = np.add.outer(running, running).ravel() + 0.95 * np.kron(*wear) @ value
        value = np.min([cost + repair @ ahead for cost, repair in zip([0, 3, 3], repairs, strict=True)], axis=0)
    np.testing.assert_allclose(mk.solve(model).value, value, atol=1e-6)


def test_household_matches_value_iteration():
    model = mk.gallery.household(points=15, incomes=3)
    p = model.params
    spent = np.subtract.outer(np.add.outer(1.025 * p.assets, 1.25 * p.labour), p.assets)
    utility, value = np.where(spent > 0, -1 / spent, -np.inf), np.zeros((15, 3))
    for _ in range(800):
        value = (utility + 0.96 * p.income_chain @ value.T).max(axis=2)
    np.testing.assert_allclose(mk.solve(model).value, value.ravel(), atol=1e-6)
