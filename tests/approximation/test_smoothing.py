"""The smoothed ALP, against SciPy's `linprog` on the written-out program."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import linprog

import mdpkit as mk

F, C = mk.features, mk.constraints


def random_model(rng, n, actions, discount, sense="rewards", ties=False):
    pairs = n * actions
    P = sparse.csr_array(
        (rng.dirichlet(np.ones(3), pairs).ravel(), (np.arange(pairs).repeat(3), rng.integers(0, n, 3 * pairs))),
        (pairs, n),
    )
    payoffs = rng.integers(0, 2, pairs) * 1.0 if ties else rng.normal(size=pairs)
    state, action = np.divmod(np.arange(pairs), actions)
    return mk.from_pairs(state, action, P, **{sense: payoffs}, discount=discount)


def assert_optimal(fit, mdp, Phi, c, shares, budget, kept=None):
    """The fit is feasible, and as good as the solution over the weights and a slack for each state."""
    sign, n, state = 1 if mdp.sense == "max" else -1, mdp.n_states, mdp.state_codes()
    rows = np.isin(state, np.arange(n) if kept is None else kept)
    A, b = (Phi[state] - mdp.discount * (mdp.P @ Phi))[rows], sign * mdp.payoffs[rows]
    owners = sparse.eye_array(n, format="csr")[state[rows]]
    matrix = sparse.block_array([[-sparse.csr_array(A), -owners], [None, shares[None]]])
    bounds = [(None, None)] * Phi.shape[1] + [(0, None if share else 0) for share in shares]
    expected = linprog(np.r_[c @ Phi, np.zeros(n)], matrix, np.r_[-b, budget], bounds=bounds)
    assert sign * fit.objective == pytest.approx(expected.fun, rel=1e-6, abs=1e-6)
    slacks = np.zeros(n)
    np.maximum.at(slacks, state[rows], b - A @ (sign * fit.coefficients))
    assert shares @ slacks <= budget + 1e-7
    assert slacks[shares == 0].max(initial=0) < 1e-7
    assert_allclose(fit.duals @ A, c @ Phi, atol=1e-5)


@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 4, 40]),
    st.integers(1, 3),
    st.sampled_from([0, 0.9, 0.999]),
    st.sampled_from([1e-4, 0.02, 0.5, 30]),
    st.sampled_from(["rewards", "costs"]),
    st.booleans(),
)
def test_it_solves_the_written_out_program(seed, n, actions, discount, budget, sense, ties):
    rng = np.random.default_rng(seed)
    mdp = random_model(rng, n, actions, discount, sense, ties)
    Phi = np.c_[np.ones(n), rng.integers(0, 3, (n, rng.integers(7)))]
    c = rng.random(n) * (rng.random(n) < 0.8) + np.eye(n)[0]
    fit = mk.lralp(mdp, Phi, c, slack=budget)
    assert_optimal(fit, mdp, Phi, c, c / c.sum(), budget)
    assert (fit.is_bound, fit.slack) == (False, budget)


@pytest.mark.parametrize(("budget", "ties"), [(0.001, False), (0.3, False), (0.1, True), (2, True)])
def test_with_more_states_than_it_looks_at(budget, ties):
    rng, n = np.random.default_rng(0), 3000
    mdp, Phi, c = random_model(rng, n, 4, 0.95, ties=ties), np.c_[np.ones(n), rng.normal(size=(n, 3))], rng.random(n)
    assert_optimal(mk.lralp(mdp, Phi, c, slack=budget), mdp, Phi, c, c / c.sum(), budget)


def test_with_sparse_features():
    rng, n = np.random.default_rng(1), 300
    mdp, Phi, c = random_model(rng, n, 2, 0.99), np.eye(100)[np.arange(n) % 100], np.full(n, 1 / n)
    assert_optimal(mk.lralp(mdp, sparse.csr_array(Phi), slack=0.05), mdp, Phi, c, c, 0.05)


def test_a_state_listed_twice_counts_twice():
    rng, n = np.random.default_rng(2), 30
    mdp, Phi, listed = random_model(rng, n, 3, 0.9), np.c_[np.ones(n), np.arange(n)], rng.integers(0, n, 60)
    fit = mk.lralp(mdp, Phi, constraints=C.at_states(listed), slack=0.2)
    assert_optimal(fit, mdp, Phi, np.full(n, 1 / n), np.bincount(listed, minlength=n) / 60, 0.2, listed)


def test_a_budget_of_zero_is_the_alp_and_a_small_one_is_near_it():
    queue = mk.tabulate(mk.gallery.queue(size=100, discount=0.9))
    plain, zero, small = (mk.lralp(queue, F.polynomial(2), **own) for own in ({}, {"slack": 0}, {"slack": 1e-10}))
    assert zero.is_bound
    assert_array_equal(zero.coefficients, plain.coefficients)
    assert small.objective == pytest.approx(plain.objective, abs=1e-6)
    assert mk.error_analysis(small).bound == math.inf


def test_by_hand():
    """With only a constant, (1 - α)·value is the level above which the rewards 1, 2, 3 and 4 have that mean excess."""
    mdp = mk.from_pairs(range(4), [0] * 4, np.eye(4), rewards=[1, 2, 3, 4], discount=0.5)
    assert [mk.lralp(mdp, F.polynomial(0), slack=s).objective for s in (0.25, 0.75, 2)] == pytest.approx([6, 4, 1])


@pytest.mark.usefixtures("dialect")
def test_a_sampled_model_with_terminal_states_agrees_with_its_table():
    model = mk.gallery.tetris(3, 4, 0.9)
    mdp = mk.tabulate(model)
    sample = mdp.states[np.random.default_rng(0).integers(mdp.n_states, size=200)]
    sampled = mk.lralp(model, mk.gallery.tetris_features, sample, slack=0.01)
    stored = mk.lralp(mdp, mk.gallery.tetris_features, sample, C.at_states(sample), slack=0.01)
    assert sampled.objective == pytest.approx(stored.objective, abs=1e-7)
    assert sampled.objective < mk.lralp(model, mk.gallery.tetris_features, sample).objective - 0.01


@pytest.mark.parametrize("slack", [-1, math.nan, math.inf, "0.1", None, [0.1]])
def test_a_bad_slack_is_refused(slack):
    with pytest.raises(ValueError, match="slack must be a number from 0 up"):
        mk.lralp(mk.gallery.queue(size=5), F.polynomial(1), slack=slack)


def test_combined_constraints_take_no_slack():
    with pytest.raises(mk.ModelError, match="A slack belongs to one state"):
        mk.lralp(mk.gallery.queue(size=9), F.polynomial(1), constraints=C.aggregated(lambda s: s // 3), slack=1)
