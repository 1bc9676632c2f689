"""The promises of a result, against exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mdpkit as mk
from mdpkit.bellman.storage.stored import chain
from tests.oracle import METHODS, assert_certified, assert_encloses, small_models


def assert_default_tolerance(solution, model):
    size = float(max(map(abs, model.optimum())))
    conditioning = 2.0**-53 * size / float(1 - model.discount)
    assert solution.converged
    assert solution.error_bound <= max(1e-6 * min(1, size), 100 * conditioning)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=150)
@given(small_models())
def test_solutions_are_enclosed_and_tight(method, model):
    solution = mk.solve(model.build(), method)
    assert_certified(solution, model)
    assert_default_tolerance(solution, model)


@pytest.mark.parametrize("method", ["auto", "policy"])
@settings(max_examples=200)
@given(small_models())
def test_the_strategies_of_large_models_hold_on_small_ones(method, model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chain, "_MOST_DIRECT", 0)
        solution = mk.solve(model.build(), method)
    assert_certified(solution, model)
    assert_default_tolerance(solution, model)


@pytest.mark.filterwarnings("ignore::mdpkit.ConvergenceWarning")
@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=150)
@given(small_models(), st.integers(1, 70), st.data())
def test_bounds_hold_from_any_start_when_stopped_early(method, model, max_iter, data):
    initial = data.draw(st.none() | st.lists(st.floats(-1e15, 1e15), min_size=model.n, max_size=model.n))
    max_iter = data.draw(st.sampled_from([1, 2, max_iter]))
    solution = mk.solve(model.build(), method, initial=initial, max_iter=max_iter)
    assert solution.iterations <= max_iter
    assert_certified(solution, model)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=40)
@given(small_models(discounts=["0", "0.5", "0.99", "0.9999"]))
def test_the_tolerance_named_as_reachable_is_reached(method, model):
    mdp, tol = model.build(), 1e-200
    try:
        mk.solve(mdp, method, tol=tol)
    except mk.ToleranceError as error:
        tol = error.reachable
    solution = mk.solve(mdp, method, tol=tol)
    assert solution.error_bound <= tol
    assert_certified(solution, model)


@settings(max_examples=200)
@given(small_models(), st.data())
def test_evaluate_encloses_a_randomised_policys_value(model, data):
    policy = {}
    for state in sorted(set(range(model.n)) - set(model.terminal)):
        weights = data.draw(st.dictionaries(st.sampled_from(model.actions(state)), st.integers(1, 5), min_size=1))
        policy[state] = {action: Fraction(weight, sum(weights.values())) for action, weight in weights.items()}
    assert_encloses(mk.evaluate(model.build(), policy), model.value_of(policy))


def test_payoffs_that_cancel_leave_their_rounding_in_the_bounds():
    chances, rewards = ["0.1", "0.2", "0.7"], ["7e11", "0.3", "-1e11"]
    table = {"state": [0] * 3, "action": [0] * 3, "next_state": [0] * 3}
    mdp = mk.from_table(table | {"p": list(map(float, chances)), "reward": list(map(float, rewards))}, discount=0.5)
    assert_encloses(mk.solve(mdp), [2 * sum(Fraction(p) * Fraction(r) for p, r in zip(chances, rewards, strict=True))])


def test_a_huge_penalty_on_an_unused_action_costs_no_accuracy():
    mdp = mk.from_pairs([0, 0], [0, 1], [[1], [1]], rewards=[1, -1e30], discount=0.99)
    assert_encloses(mk.solve(mdp, tol=1e-10), [100])


def test_long_rows_are_certified_as_tightly_as_short_ones():
    P = np.random.default_rng(0).dirichlet(np.ones(1500), 1500)
    solution = mk.solve(mk.from_pairs(range(1500), [0] * 1500, P, rewards=[1] * 1500, discount=0.9999))
    assert solution.error_bound <= 1e-6
    assert_encloses(solution, [10000] * 1500)
