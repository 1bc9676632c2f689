"""Occupancy and the long run on chains that nearly fall apart, against fractions and closed forms."""

from fractions import Fraction

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import softmax

import mdpkit as mk
from mdpkit.simulation import balance, elimination


def chain(moves, discount=0.5, **options):
    """The model and only policy of a chain, whose self-loops take up what its other moves leave."""
    moves = sparse.csr_array(moves)
    n = moves.shape[0]
    P = sparse.csr_array(moves + sparse.diags_array((1 - moves.sum(axis=1)).clip(0)))
    return mk.from_pairs(range(n), [0] * n, P, rewards=np.zeros(n), discount=discount, **options), np.zeros(n, int)


def shuffles(n, seed=0):
    """Moves that mix quickly and leave the uniform distribution as it is. Elimination fills them in."""
    rng = np.random.default_rng(seed)
    successor = np.concatenate([np.roll(np.arange(n), 1), rng.permutation(n), rng.permutation(n)])
    return sparse.csr_array((np.full(3 * n, 0.25), (np.tile(np.arange(n), 3), successor)))


def birth_and_death(up, down):
    return sparse.diags_array([down, up], offsets=[-1, 1])


def exact_generator(moves):
    """I - P in fractions."""
    rates = sympy.Matrix([[Fraction(p) for p in row] for row in moves])
    return sympy.diag(*(rates * sympy.ones(len(moves), 1))) - rates


def wild_moves(seed, n=7):
    """An irreducible chain whose probabilities span 30 orders of magnitude."""
    rng = np.random.default_rng(seed)
    linked = (rng.random((n, n)) < 0.3) | np.roll(np.eye(n, dtype=bool), 1, axis=1)
    return linked * (1 - np.eye(n)) * 10.0 ** -rng.uniform(1, 30, (n, n))


@pytest.fixture
def iterated(monkeypatch):
    """Fails the test if it eliminates."""
    monkeypatch.setattr(balance, "eliminate", None)


@pytest.mark.parametrize("e", [1e-12, 1e-17, 1e-300])
def test_three_weakly_coupled_states_share_the_time_equally(e):
    P = [[0.5 - e, 0.5, e], [0.5, 0.5 - e, e], [e, e, 1 - 2 * e]]
    mdp = mk.from_pairs(range(3), [0] * 3, P, rewards=[0, 0, 0], discount=0.5)
    assert_allclose(mk.stationary_distribution(mdp, "uniform"), 1 / 3, rtol=1e-14)


@pytest.mark.parametrize("seed", range(5))
def test_every_share_of_a_small_chain_has_all_its_digits(seed):
    moves = wild_moves(seed)
    (shares,) = exact_generator(moves).T.to_DM().to_field().nullspace().to_list()
    assert_allclose(mk.stationary_distribution(*chain(moves)), [float(x / sum(shares)) for x in shares], rtol=1e-13)


@pytest.mark.parametrize("discount", [0, 0.9, 1 - 1e-10])
def test_every_occupancy_of_a_small_chain_has_all_its_digits(discount):
    moves, g = wild_moves(5), sympy.Rational(discount)
    visits = ((1 - g) * sympy.eye(7) + g * exact_generator(moves)).inv()[2, :]
    assert_allclose(mk.occupancy(*chain(moves, discount, start=2)), [float(x) for x in visits], rtol=1e-13)


@pytest.mark.parametrize("size", [50, 600])
@pytest.mark.parametrize("e", [1e-5, 1e-9, 1e-13, 1e-40])
def test_weakly_coupled_blocks(size, e):
    """Each block reaches the next at one state, from which it is also entered. So its states keep equal shares."""
    moves = sparse.block_diag([shuffles(size, seed) for seed in range(3)], format="lil")
    moves[0, size], moves[size, 2 * size], moves[2 * size, 0] = e, 2 * e, 4 * e
    assert_allclose(mk.stationary_distribution(*chain(moves)), np.repeat([4, 2, 1], size) / 7 / size, rtol=1e-8)


@pytest.mark.parametrize("depth", [10, 40, 1500])
@pytest.mark.parametrize("tail", [0, 1000])
def test_a_double_well_even_if_its_barrier_underflows(depth, tail):
    """The chance of climbing falls by 4 a step. The second well is one step deeper."""
    rises = np.repeat([1, -1, 1, -1], [tail, depth, depth + 1, tail])
    moves = birth_and_death(np.where(rises > 0, 0.4, 0.1), np.where(rises > 0, 0.1, 0.4))
    height = np.append(0, rises.cumsum())
    expected = softmax((height - height.max()) * np.log(4))
    assert_allclose(mk.stationary_distribution(*chain(moves)), expected, rtol=1e-8, atol=1e-12)


def test_two_wells_on_a_grid():
    """Two independent walks, of which one at a time moves."""
    rises = np.repeat([-1, 1], [30, 31])
    wells = birth_and_death(np.where(rises > 0, 0.2, 0.05), np.where(rises > 0, 0.05, 0.2))
    shares = softmax(np.append(0, rises.cumsum()) * np.log(4))
    found = mk.stationary_distribution(*chain(sparse.kronsum(wells, wells)))
    assert_allclose(found, np.outer(shares, shares).ravel(), rtol=1e-10)


@pytest.mark.parametrize("n", [20, 1500])
@pytest.mark.parametrize("e", [1e-12, 1e-20])
def test_absorption_from_a_nearly_closed_class(n, e):
    moves = sparse.block_diag([shuffles(n), sparse.csr_array((2, 2))], format="lil")
    moves[3, n], moves[7, n + 1] = e, 3 * e
    shares = mk.stationary_distribution(*chain(moves, start=0))
    assert_allclose(shares, [0] * n + [0.25, 0.75], atol=1e-9)


@pytest.mark.parametrize("depth", [30, 2000])
def test_a_gambler_who_is_drawn_to_the_middle(depth):
    """The way out to the right is a step longer, and so four times less likely."""
    inward = np.repeat([0.4, 0.1], [depth, depth + 1])
    up, down = inward.copy(), 0.5 - inward
    up[0] = down[-1] = 0
    shares = mk.stationary_distribution(*chain(birth_and_death(up, down), start=depth))
    assert_allclose(shares[[0, -1]], [0.8, 0.2], rtol=1e-12)


@pytest.mark.parametrize("n", [30, 5000])
def test_sticky_states_hold_the_time_in_proportion(n):
    speed = np.ones(n)
    speed[[3, 11, 20]] = 1e-18, 3e-18, 1e-9
    shares = mk.stationary_distribution(*chain(sparse.diags_array(speed) @ shuffles(n)))
    assert_allclose(shares, 1 / speed / (1 / speed).sum(), rtol=1e-8)


@pytest.mark.parametrize("discount", [0.9, 1 - 1e-6, 1 - 1e-10])
def test_a_large_occupancy_needs_no_elimination(iterated, discount):
    n = 20_000
    visits = mk.occupancy(*chain(shuffles(n), discount, start=np.full(n, 1 / n)))
    assert_allclose(visits, 1 / n / (1 - discount), rtol=1e-8)


def test_the_occupancy_of_a_long_ring_near_a_discount_of_1():
    n, g = 3000, 1 - 1e-10
    visits = mk.occupancy(*chain(sparse.eye_array(n, k=1) + sparse.eye_array(n, k=1 - n), g, start=0))
    assert_allclose(visits, g ** np.arange(n) / -np.expm1(n * np.log1p(g - 1)), rtol=1e-8)


def test_large_classes_need_no_elimination(iterated):
    n = 10_000
    moves = sparse.block_diag([shuffles(n), shuffles(n // 2), sparse.csr_array((1, 1)), shuffles(n)], format="lil")
    moves[-1, 0], moves[-1, n] = 1e-12, 3e-12
    shares = mk.stationary_distribution(*chain(moves, start={moves.shape[0] - 5: 0.8, n + n // 2: 0.2}))
    assert_allclose(shares, np.repeat([0.2 / n, 1.2 / n, 0.2, 0], [n, n // 2, 1, n]), rtol=1e-8)


@pytest.mark.parametrize("size", [600, 20_000])
def test_a_chain_that_defeats_both_methods_is_refused(monkeypatch, size):
    monkeypatch.setattr(elimination, "_MOST_WORK", 100_000)
    moves = sparse.block_diag([shuffles(size), shuffles(size)], format="lil")
    moves[0, size] = moves[size, 0] = 1e-15
    with pytest.raises(mk.ModelError, match=r"too rarely.*Make the model smaller"):
        mk.stationary_distribution(*chain(moves))


@pytest.mark.parametrize(("up", "confined"), [(0.3, True), (0.9, False)])
def test_visits_near_the_start_leave_out_only_what_cannot_matter(up, confined, monkeypatch):
    monkeypatch.setattr("mdpkit.simulation.balance._WORTH_A_LOOK", 1000)
    n, discount = 1500, 0.999
    P = np.diag(np.full(n - 1, up), 1) + np.diag(np.full(n - 1, 1 - up), -1)
    P[0, 0], P[-1, -1] = 1 - up, up
    walk = mk.from_pairs(np.arange(n), np.zeros(n, int), P, rewards=np.zeros(n), discount=discount)
    found = mk.occupancy(walk, "uniform", start=0)
    assert np.abs(found - np.linalg.solve(np.eye(n) - discount * P.T, np.eye(n)[0])).sum() < 1e-8 * found.sum()
    assert found[1000:].any() != confined
