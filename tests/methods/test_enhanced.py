"""Enhanced policy iteration, against the propositions of Bertsekas and Yu."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mdpkit as mk
from benchmarks.models import SUITE, residual_bound, stored
from mdpkit.runtime import threads
from tests.oracle import assert_certified, small_models

pytestmark = pytest.mark.filterwarnings("ignore:Stopped by max_iter")
seeds = given(st.integers(0, 10**6))


def random_model(seed, discount=0.9):
    rng = np.random.default_rng(seed)
    P = rng.dirichlet(np.full(8, 0.2), (8, 3))
    return mk.from_arrays(P, costs=rng.normal(size=(8, 3)), discount=discount), rng, rng.dirichlet(np.ones(3), 8)


def mapping(mdp, J, nu, Q):
    """Equation 2.5, as written."""
    return mdp.payoffs + mdp.discount * mdp.P @ (nu * np.minimum(J[:, None], Q.reshape(8, 3))).sum(axis=1)


@settings(max_examples=50)
@seeds
def test_proposition_2_1(seed):
    mdp, rng, nu = random_model(seed)
    (J, Q), (other_J, other_Q) = ((rng.normal(size=8), rng.normal(size=24)) for _ in range(2))
    mapped = mk.Stepper(mdp, Q, J).evaluate(exploration=nu).q
    assert_allclose(mapped, mapping(mdp, J, nu, Q), atol=1e-14)
    distance = np.abs(mapped - mk.Stepper(mdp, other_Q, other_J).evaluate(exploration=nu).q).max()
    assert distance <= 0.9 * max(np.abs(J - other_J).max(), np.abs(Q - other_Q).max())


@settings(max_examples=20)
@seeds
def test_solve_follows_equations_2_8_and_2_9(seed):
    mdp, rng, nu = random_model(seed)
    start, schedule = 50 + rng.normal(size=8), [4, 1, 7]
    Q = mdp.payoffs + 0.9 * mdp.P @ start
    for m in schedule:
        J = Q.reshape(8, 3).min(axis=1)
        for _ in range(m):
            Q = mapping(mdp, J, nu, Q)
    solution = mk.solve(mdp, "enhanced", initial=start, max_iter=4, sweeps=schedule, exploration=nu)
    if solution.error_bound == solution.history[-1].error_bound:  # the tightest certificate is the one returned
        assert_allclose(np.ptp(solution.value - Q.reshape(8, 3).min(axis=1)), 0, atol=1e-12)
        assert_array_equal(solution.policy, Q.reshape(8, 3).argmin(axis=1))


@pytest.mark.parametrize("exploration", ["greedy", "uniform", 0.3])
def test_one_sweep_is_value_iteration(exploration):
    mdp = mk.tabulate(mk.gallery.location())
    for k in (1, 2, 9):
        ours = mk.solve(mdp, "enhanced", max_iter=k, sweeps=1, exploration=exploration)
        assert_array_equal(ours.value, mk.solve(mdp, "value", max_iter=k).value)


def test_endless_greedy_sweeps_are_policy_iteration():
    mdp = mk.tabulate(mk.gallery.automobile())
    ours, classical = mk.solve(mdp, "enhanced", sweeps=math.inf), mk.solve(mdp, "policy")
    assert ours.iterations == classical.iterations > 4
    assert_allclose(*([step.error_bound for step in s.history] for s in (ours, classical)), atol=1e-5)
    for k in range(1, ours.iterations):
        expected = mk.solve(mdp, "policy", max_iter=k).policy
        assert_array_equal(mk.solve(mdp, "enhanced", sweeps=math.inf, max_iter=k).policy, expected)


@settings(max_examples=30)
@seeds
def test_any_start_exploration_and_schedule_converge(seed):
    mdp, rng, nu = random_model(seed)
    options = {"initial": 1000 * rng.normal(size=8), "sweeps": lambda k: int(rng.integers(1, 30)), "exploration": nu}
    assert_allclose(mk.solve(mdp, "enhanced", **options).value, mk.solve(mdp).value, atol=2e-6, rtol=0)


@settings(max_examples=8)
@seeds
def test_any_order_of_steps_converges(seed):
    mdp, rng, _ = random_model(seed, discount=0.5)
    stepper = mk.Stepper(mdp, 100 * rng.normal(size=24), 100 * rng.normal(size=8))
    for _ in range(400):
        pairs, states = np.argwhere(rng.random((8, 3)) < 0.4).tolist(), np.flatnonzero(rng.random(8) < 0.4)
        stepper.step(pairs, states, rng.dirichlet(np.ones(3), 8))
    assert_allclose(stepper.q, mk.solve(mdp).q(), atol=2e-6)


@pytest.mark.parametrize("method", ["enhanced", "async"])
@settings(max_examples=120)
@given(small_models(), st.sampled_from([None, 1, 3]))
def test_bounds_hold_in_exact_fractions(method, model, max_iter):
    solution = mk.solve(model.build(), method, max_iter=max_iter)
    assert solution.converged or max_iter
    assert_certified(solution, model)


@pytest.mark.parametrize("method", ["enhanced", "async"])
@pytest.mark.parametrize(("name", "size"), [("maze", 25), ("network", 5), ("random", 500)])
def test_on_several_threads(method, name, size, monkeypatch):
    monkeypatch.setattr(threads, "SMALLEST_BLOCK", 500)
    model = SUITE[name](size)
    assert residual_bound(model, mk.solve(stored(model), method, threads=2).value) <= 1.001e-6


RING = [(i, 0, (i - 2) % 6 + 1, 1, -1) for i in range(1, 7)] + [(i, 1, (i - 3) % 6 + 1, 1, -3) for i in (2, 4, 6)]
SWEEP = [2, 1, (1, 0), (2, 0), (6, 1), 6, 5, (5, 0), (6, 0), (4, 1), 4, 3, (3, 0), (4, 0), (2, 1)]


def errors_on_the_ring(rule, sweeps):
    mdp = mk.from_table(dict(zip(["s", "a", "to", "p", "cost"], zip(*RING, strict=True), strict=True)), discount=0.9)
    optimal = np.array([-28, -26.2, -30] * 3)
    stepper = mk.Stepper(mdp, [-28, -26.2, -12, -28, -26.2, -30, -10, -10, -12], policy=[0, 1, 0, 1, 0, 0], rule=rule)
    for _ in range(sweeps):
        for step in SWEEP:
            stepper.evaluate([step]) if isinstance(step, tuple) else stepper.improve([step])
        yield np.abs(stepper.q - optimal).max()


def test_the_classical_rule_cycles_where_the_enhanced_one_converges():
    assert_allclose(list(errors_on_the_ring("classical", 40))[1::2], 18)
    errors = list(errors_on_the_ring("enhanced", 97))
    assert_allclose(errors[:3], [16.2, 3.078, 2.7702])
    assert errors[96] < 1e-6 <= errors[95]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "enhanced", "sweeps": 0}, "sweeps must be"),
        ({"method": "enhanced", "sweeps": [2, 1.5]}, "sweeps must be"),
        ({"method": "enhanced", "exploration": 2}, "exploration must be"),
        ({"sweeps": 5}, 'belongs to method="enhanced"'),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        mk.solve(random_model(0)[0], **options)
