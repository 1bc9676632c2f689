"""No default solve runs for ever: models above the size solved by elimination, against SciPy's linear programs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import linprog

import mdpkit as mk
from mdpkit.bellman.linear import elimination
from mdpkit.methods import safeguard
from tests.criteria.models import rough_model

MOST_ITERATIONS = 400
ONCE_ENDLESS = [16, 272, 298, 408, 446, 491, 608, 821, 893, 1034, 1068, 1198]
ONCE_ENDLESS_WITH_ENDS = [137, 252, 292, 542, 584, 931, 1062, 1274]


def differences(mdp, discount=1.0):
    own = sparse.csr_array((np.ones(mdp.n_pairs), (np.arange(mdp.n_pairs), mdp.pair_states)), mdp.P.shape)
    return own, own - discount * mdp.P


def best_gains(mdp):
    """The multichain program: the least g with g ≥ Pg and g + h ≥ r + Ph."""
    own, flow = differences(mdp)
    rows = sparse.block_array([[flow, None], [own, flow]])
    bounds = [(0, 0) if ends else (None, None) for ends in mdp.terminal] + [(None, None)] * mdp.n_states
    objective = np.r_[np.ones(mdp.n_states), np.zeros(mdp.n_states)]
    return linprog(objective, -rows, -np.r_[np.zeros(mdp.n_pairs), mdp.payoffs], bounds=bounds).x[: mdp.n_states]


def check_average(mdp, method="auto"):
    gains = best_gains(mdp)
    if np.ptp(gains) > 1e-5:
        with pytest.raises(mk.ModelError, match="depends on the start"):
            mk.solve(mdp, method, criterion="average", max_iter=MOST_ITERATIONS)
    else:
        solution = mk.solve(mdp, method, criterion="average", max_iter=MOST_ITERATIONS)
        assert solution.gain == pytest.approx(gains[0], abs=1e-5)


@pytest.mark.parametrize("seed", [*range(25), *ONCE_ENDLESS])
def test_the_average_is_found_or_refused(seed):
    check_average(rough_model(seed))


@pytest.mark.parametrize("seed", ONCE_ENDLESS_WITH_ENDS)
def test_the_average_with_terminal_states(seed):
    check_average(rough_model(seed, ends=True))


@pytest.mark.parametrize("seed", ONCE_ENDLESS[:5])
def test_policy_iteration_is_safeguarded_too(seed):
    check_average(rough_model(seed), "policy")


@pytest.mark.parametrize("seed", range(15))
def test_the_safe_method_by_itself(seed, monkeypatch):
    monkeypatch.setattr(safeguard, "_PATIENCE", -1)
    check_average(rough_model(seed))
    check_discounted(rough_model(seed, 0.9999))
    check_total(rough_model(seed, ends=True), "policy")


def check_discounted(mdp):
    """The policy's value, by dense elimination, leaves nothing to gain."""
    solution = mk.solve(mdp, max_iter=MOST_ITERATIONS)
    pairs = np.flatnonzero(mdp.pair_actions == solution.policy[mdp.pair_states])
    value = np.linalg.solve(differences(mdp, mdp.discount)[1][pairs].toarray(), mdp.payoffs[pairs])
    rounding = 1e-14 * np.abs(value).max() / (1 - mdp.discount)
    assert_allclose(solution.value, value, atol=solution.loss_bound + rounding, rtol=0)
    assert (mdp.q(value) - value[mdp.pair_states]).max() <= solution.loss_bound + rounding


@pytest.mark.parametrize("discount", [0.999, 0.999999, 1 - 1e-9])
@pytest.mark.parametrize("seed", [*range(10), 13, 16, 35, 61])
def test_discounts_near_one(seed, discount):
    check_discounted(rough_model(seed, discount))


def check_total(mdp, method="auto"):
    solution = mk.solve(mdp, method, max_iter=MOST_ITERATIONS)
    earned = mk.evaluate(mdp, solution).value
    assert_allclose(earned, solution.value, atol=solution.loss_bound + 1e-9)
    assert_array_equal(np.isinf(earned), best_gains(mdp) < -1e-9)
    finite = np.isfinite(earned[mdp.pair_states])
    assert (mdp.q(earned)[finite] - earned[mdp.pair_states][finite]).max(initial=0) <= solution.loss_bound + 1e-9


@pytest.mark.parametrize("seed", range(25))
def test_the_total_is_found(seed):
    check_total(rough_model(seed, ends=True))


def test_elimination_is_refused_where_it_would_fill_in():
    n = 30_000
    assert elimination.solve_sparse(mk.gallery.random(n, 1, 3).rows, 0.9, np.ones(n)) is None
    walk = mk.tabulate(mk.Model(lambda s: [0], lambda s, a: [(0.5, 0, 0), (0.5, (s + 1) % n, 0)], grid=n, discount=0.9))
    assert_allclose(elimination.solve_sparse(walk.rows, 0.9, np.ones(n)), 10)
