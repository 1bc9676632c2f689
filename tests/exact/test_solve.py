"""The methods on models of real structure, against a peer and against the Bellman equation."""

import functools
import multiprocessing
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP
from scipy import sparse

import mdpkit as mk
from benchmarks.models import SUITE, renumbered, residual_bound, stored
from mdpkit.runtime import threads
from tests.oracle import METHODS

# Each family at a small size, and the most iterations that "auto" may take on it.
FAMILIES = {
    "random": ((600,), 8),
    "dense": ((150, 5), 6),
    "queue": ((2000,), 8),
    "maze": ((40,), 13),
    "network": ((6,), 12),
    "savings": ((60,), 13),
    "perishable": ((3, 6), 9),
    "forest": ((3000,), 6),
}


@functools.cache
def family(name):
    model = SUITE[name](*FAMILIES[name][0])
    peer = DiscreteDP(model.reward, model.P, model.discount, model.state, model.action)
    return model, peer.solve("mpi", epsilon=1e-8, k=100, max_iter=10**6).v


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", FAMILIES)
def test_agrees_with_quantecon(name, method):
    model, reference = family(name)
    solution = mk.solve(stored(model), method)
    assert solution.converged
    assert solution.error_bound <= 1e-6
    assert np.abs(solution.value - reference).max() <= solution.error_bound + 1e-8
    assert (reference - mk.evaluate(solution.mdp, solution).value).max() <= solution.loss_bound + 1e-8


@pytest.mark.parametrize("name", FAMILIES)
def test_auto_takes_few_iterations(name):
    assert mk.solve(stored(family(name)[0])).iterations <= FAMILIES[name][1]


@pytest.mark.parametrize("name", FAMILIES)
def test_shuffled_states_and_many_blocks(name, monkeypatch):
    monkeypatch.setattr(threads, "SMALLEST_BLOCK", 100)
    monkeypatch.setattr(threads, "LARGEST_BLOCK", 3000)
    model = renumbered(family(name)[0])
    assert residual_bound(model, mk.solve(stored(model), threads=3).value) <= 1e-6


@pytest.mark.parametrize("method", METHODS)
def test_terminal_states_in_a_large_model(method):
    model, reference = family("maze")
    goal = int(model.state[model.reward.argmax()])
    solution = mk.solve(stored(model, terminal=goal), method)
    assert_allclose(solution.value, reference, atol=1.1e-6, rtol=0)
    assert solution.lower[goal] == solution.upper[goal] == 0


@pytest.mark.parametrize("method", ["auto", "policy"])
def test_a_long_shuffled_cycle_that_defeats_krylov_methods(method):
    n, discount = 2000, 0.999999
    order = np.random.default_rng(0).permutation(n)
    P = sparse.csr_array((np.ones(n), (order, np.roll(order, -1))))
    mdp = mk.from_pairs(range(n), [0] * n, P, rewards=np.arange(n) == order[-1], discount=discount)
    assert_allclose(mk.solve(mdp, method).value[order], discount ** np.arange(n)[::-1] / (1 - discount**n), atol=1e-6)


@functools.cache
def threaded_model():
    return stored(SUITE["network"](11))


def threaded_value(_=None):
    return mk.solve(threaded_model(), threads=2).value


def test_the_same_bits_from_any_python_thread():
    expected = threaded_value()
    with ThreadPoolExecutor(3) as pool:
        for value in pool.map(threaded_value, range(3)):
            assert_array_equal(value, expected)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_same_bits_in_a_forked_worker():
    expected = threaded_value()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(threaded_value).get(120), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("limit", [{"max_iter": 2}, {"time_limit": 0}])
def test_a_limit_warns_and_keeps_valid_bounds(method, limit):
    model, reference = family("maze")
    with pytest.warns(mk.ConvergenceWarning, match=next(iter(limit))):
        solution = mk.solve(stored(model), method, **limit)
    assert not solution.converged
    assert ((solution.lower <= reference + 1e-8) & (reference - 1e-8 <= solution.upper)).all()
    assert solution.history[-1].iteration == solution.iterations <= 2


def test_a_warm_start_from_the_answer_takes_one_iteration():
    mdp = stored(family("network")[0])
    assert mk.solve(mdp, initial=mk.solve(mdp)).iterations == 1


def test_an_unreachable_tolerance_names_the_reachable_one():
    mdp = stored(family("queue")[0])
    with pytest.raises(mk.ToleranceError) as caught:
        mk.solve(mdp, tol=1e-15)
    named = float(re.search(r"reachable tolerance is (\S+):", str(caught.value))[1])
    assert mk.solve(mdp, tol=named).error_bound <= named < 1e-8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "valeu"}, "Choose from auto, value"),
        ({"tol": 0}, "above 0"),
        ({"tol": np.nan}, "above 0"),
        ({"max_iter": 0}, "from 1 up"),
        ({"threads": 1.5}, "whole number"),
        ({"time_limit": -1}, "seconds"),
        ({"initial": [0, 0]}, "each of the 150 states"),
        ({"initial": np.inf}, "inf in state 0"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        mk.solve(stored(family("dense")[0]), **settings)
