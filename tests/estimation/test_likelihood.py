"""The likelihood and its derivatives, by elimination and by iteration, against dense arithmetic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import mdpkit as mk
from mdpkit.bellman.linear.pattern import factorize, sparse_factors, substitute, substitute_transposed
from mdpkit.bellman.rules.logit import Logit
from mdpkit.bellman.storage.stored import refinement
from mdpkit.estimation import fixed_point
from mdpkit.estimation.likelihood import Likelihood
from mdpkit.estimation.start import two_step_estimate
from mdpkit.runtime.jit import as_unsigned
from tests.contracts.reference import Dense
from tests.estimation.models import expected_counts


@pytest.fixture(params=["eliminated", "handed over", "iterated", "last resort"])
def inner(request, monkeypatch):
    if request.param == "handed over":
        monkeypatch.setattr(fixed_point, "_newton", lambda *_: False)
    elif request.param != "eliminated":
        monkeypatch.setattr(fixed_point, "sparse_factors", lambda mdp: None)
    if request.param == "last resort":
        monkeypatch.setattr(refinement, "_RUNS", 0)


def differences(function, theta, h=1e-5):
    return np.array([(function(theta + h * e) - function(theta - h * e)) / (2 * h) for e in np.eye(len(theta))])


@pytest.mark.usefixtures("inner")
@pytest.mark.parametrize(("ends", "discount"), [(True, 0.9), (False, 0.9), (False, 0.9999), (True, 0.0)])
def test_derivatives_match_finite_differences(ends, discount):
    rng, dense = np.random.default_rng(0), Dense(discount, ends=ends)
    mdp = dense.stored()
    features, counts, theta = rng.normal(size=(mdp.n_pairs, 3)), rng.poisson(1.0, mdp.n_pairs), rng.normal(size=3)
    likelihood = Likelihood(mdp, features, counts, Logit(0.7))
    point = likelihood.expansion(theta)

    dense.reward[mdp.pair_states, mdp.pair_actions] += features @ theta
    v = dense.precise(0.7).astype(float)
    q = (dense.reward + discount * dense.P @ v)[mdp.pair_states, mdp.pair_actions]
    log_policy = (q - v[mdp.pair_states]) / 0.7
    assert_allclose(point.log_policy, log_policy, atol=1e-9)
    assert point.value == pytest.approx(counts @ log_policy / counts.sum(), abs=1e-10)

    assert_allclose(point.gradient, differences(lambda x: likelihood.at(x)[0], theta), atol=1e-6)
    assert_allclose(
        -point.gram(point.curvature, np.eye(3)), differences(lambda x: likelihood.at(x)[1], theta), atol=1e-6
    )
    assert_allclose(point.scores.matrix.T, differences(lambda x: likelihood.expansion(x).log_policy, theta), atol=1e-5)
    assert_allclose(point.gradient, counts @ point.scores.matrix / counts.sum(), atol=1e-9)


@pytest.mark.usefixtures("inner")
@pytest.mark.parametrize("ends", [True, False])
def test_the_two_step_start_is_right_for_exact_shares(ends):
    mdp, theta = Dense(0.95, ends=ends).stored(), np.array([0.5, -0.3])
    features = np.random.default_rng(0).normal(size=(mdp.n_pairs, 2))
    solution = mk.solve(mdp.replace(rewards=mdp.payoffs + features @ theta, by="pair"), temperature=3)
    counts = np.exp((solution.q() - solution.value[mdp.state_codes()]) / 3)
    likelihood = Likelihood(mdp, features, counts, Logit(3.0))
    likelihood.rarest = 1e-15  # no smoothing
    at_zero = likelihood.expansion(np.zeros(2))
    assert_allclose(two_step_estimate(likelihood, ["a", "b"])[0], theta, atol=1e-5)
    assert_allclose(likelihood.expansion(np.zeros(2)).scores.matrix, at_zero.scores.matrix, atol=1e-8)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 4), st.booleans(), st.integers(0, 1000))
def test_the_factors_solve_both_ways(n, width, hub, seed):
    rng = np.random.default_rng(seed)
    successors = rng.integers(n, size=(2 * n, width))
    successors[::2, 0] *= not hub
    P = sparse.csr_array(
        (np.full(successors.size, 1 / width), (np.arange(2 * n).repeat(width), successors.ravel())), (2 * n, n)
    )
    ends = [n - 1] if seed % 2 and n > 1 else None
    mdp = mk.from_pairs(np.arange(n).repeat(2), [0, 1] * n, P, rewards=np.zeros(2 * n), discount=0.99, terminal=ends)
    factors = sparse_factors(mdp)
    for policy in (np.tile([1.0, 0.0], mdp.n_pairs // 2), rng.dirichlet([1, 1], mdp.n_pairs // 2).ravel()):
        matrix = np.eye(n)
        np.subtract.at(matrix, mdp.pair_states, 0.99 * policy[:, None] * mdp.P.toarray())
        factorize(factors, as_unsigned(mdp.first_pair), mdp.rows, 0.99, policy)
        for solve, own in ((substitute, matrix), (substitute_transposed, matrix.T)):
            rhs = rng.normal(size=n)
            solve(factors, x := rhs.copy())
            assert_allclose(own @ x, rhs, atol=1e-11)


@pytest.mark.parametrize(
    "build",
    [
        lambda: mk.gallery.random(1500, 2, 4, discount=0.9999),
        lambda: mk.tabulate(mk.gallery.network(5)),
        lambda: mk.tabulate(mk.gallery.maze(25)),
        lambda: mk.tabulate(mk.gallery.queue(400)),
    ],
    ids=["random", "network", "maze", "queue"],
)
def test_iteration_recovers_the_parameters_of_larger_models(build, monkeypatch):
    monkeypatch.setattr(fixed_point, "sparse_factors", lambda mdp: None)
    monkeypatch.setattr(refinement, "solve_sparse", None)  # iteration alone must do
    mdp, theta = build(), np.array([0.5, -0.3])
    features = np.random.default_rng(0).normal(size=(mdp.n_pairs, 2))
    data = expected_counts(mdp, features, theta)
    assert_allclose(mk.estimate(mdp, data, features, weights="n").coefficients, theta, atol=1e-6)
    potential = np.random.default_rng(1).normal(size=mdp.n_states) * ~mdp.terminal
    shaping = potential[mdp.state_codes()] - mdp.discount * (mdp.P @ potential)  # changes no choice
    with pytest.raises(mk.EstimationError, match="cannot identify 'theta_2': no choice"):
        mk.estimate(mdp, data, np.c_[features, shaping], weights="n")
