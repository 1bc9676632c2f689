"""What every storage must do under every rule. `where` holds the arguments of `solve` that select the storage."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mdpkit as mk
from mdpkit.bellman.capabilities import Capability
from mdpkit.bellman.certificate import backup_error
from mdpkit.bellman.linear.krylov import bicgstab
from mdpkit.bellman.rules import rule_of
from mdpkit.bellman.storage.choice import Storage
from mdpkit.runtime.team import team_of
from tests.contracts.reference import Dense, N, probabilities

TEMPERATURES = [None, 0.7]


def model_of(dense, where):
    return dense.functions() if "store" in where else dense.stored()


def lacks_rows(where):
    return where.get("store") is False or "device" in where


def check_operator(where, temperature):
    for dense in (Dense(), Dense(ends=False, sense="min")):
        with team_of(where.get("comm")) as team:
            storage = Storage(where.get("threads"), team, where.get("store")).on(where.get("device", "cpu"))
            model = model_of(dense, where)
            rule = rule_of({"temperature": temperature})[0]
            operator = storage.operator(storage.listed(model, frozenset()), rule)
            assert (operator.discount, operator.has_terminals) == (dense.discount, bool(dense.worth))
            assert_array_equal(operator.to_numpy(operator.vector(None)), dense.pinned(np.zeros(N)))
            chain, rng = operator.chain(), np.random.default_rng(1)
            for _ in range(3):
                values = dense.pinned(rng.normal(size=N))
                backup = _check_backup(operator, dense, values, temperature)
                _check_chain(operator, chain, backup, dense.chain(dense.backup(values, temperature)[1]))
            if temperature is None:
                lacks = {capability for limits in storage.limits(model) for capability in limits.lacks}
                _check_optional(operator, dense, lacks)
            elif operator.gauss_seidel_pays:
                _check_gauss_seidel(operator, dense, temperature)
            operator.sharpen()
            assert _check_backup(operator, dense, values, temperature).rounding.depth <= backup.rounding.depth


def _check_backup(operator, dense, values, temperature):
    v = operator.vector(values)
    assert_array_equal(operator.to_numpy(operator.shifted(v, 2.5)), dense.pinned(values + 2.5))
    several = operator.backup(v, times=3)
    expected = values
    for _ in range(several.steps):
        expected = dense.backup(expected, temperature)[0]
    assert_allclose(operator.to_numpy(several.value), expected, rtol=0, atol=1e-13)

    backup, (expected, policy) = operator.backup(v), dense.backup(values, temperature)
    value = operator.to_numpy(backup.value)
    error = backup_error(backup.rounding, dense.discount, abs(values).max(), abs(value).max())
    assert abs(value - expected).max() <= 2 * error < 1e-12  # NumPy rounds too
    assert_array_equal(operator.to_numpy(v), values)
    assert backup.change == ((value - values).min(), (value - values).max())
    assert backup.extent == (value.min(), value.max())
    assert_allclose(probabilities(operator.to_policy(backup.policy)().action), policy, rtol=0, atol=1e-13)
    return backup


def _check_chain(operator, chain, backup, P):
    space = chain.space
    assert 0 <= chain.follow(backup.policy) <= 1
    assert chain.follow(backup.policy) == 0
    rhs = space.combine((1, backup.value), (-1, backup.source))
    r, x = operator.to_numpy(rhs).copy(), operator.to_numpy(backup.source).copy()
    assert_allclose(space.dots(backup.source, rhs), (x @ r, r @ r))
    for discount in (0.5, operator.discount):
        chain.set_discount(discount)
        swept, change, made = chain.sweep(rhs, space.combine((1, backup.source)), 3)
        assert 1 <= made <= 3
        expected = x
        for _ in range(made):
            before, expected = expected, r + discount * P @ expected
        assert_allclose(operator.to_numpy(swept), expected, rtol=0, atol=1e-13)
        assert_allclose(change, ((expected - before).min(), (expected - before).max()), rtol=0, atol=1e-13)

        expected = np.linalg.solve(np.eye(N) - discount * P, r)
        if (direct := chain.solve_directly(rhs, last_resort=True)) is not None:
            assert_allclose(operator.to_numpy(direct), expected, rtol=0, atol=1e-12)
        system = chain.precondition(backup.source)
        solved, reached = bicgstab(space, system, space.combine((1, rhs)), 1e-12, 100, lambda: False)
        assert reached
        assert_allclose(operator.to_numpy(solved), expected, rtol=0, atol=1e-9)
        chain.reorder()


def _check_gauss_seidel(operator, dense, temperature):
    optimum = dense.iterated(temperature, 400)[0]
    below = dense.pinned(optimum - 1)
    swept = operator.to_numpy(operator.gauss_seidel(operator.vector(optimum), -1.0))
    assert (dense.backup(below, temperature)[0] - 1e-12 <= swept).all()
    assert (swept <= optimum + 1e-12).all()
    return below


def _check_optional(operator, dense, lacks):
    assert operator.gauss_seidel_pays
    below = _check_gauss_seidel(operator, dense, None)
    if Capability.STORED_ROWS in lacks:
        with pytest.raises(NotImplementedError):
            operator.stopping()
        return
    stop, stopping = operator.vector(below), operator.stopping()
    policy = operator.backup(stop).policy
    W = stopping.sweep(stop, policy, stopping.exploration("greedy"), operator.vector(below), 1)[0]
    assert_allclose(operator.to_numpy(W), np.maximum(below, dense.backup(below, None)[0]), rtol=0, atol=1e-13)
    if Capability.WHOLE_MODEL not in lacks:
        assert operator.whole_model().n_states == N


def _assert_solves(solution, dense, value, policy=None):
    assert solution.converged
    assert solution.error_bound <= 1e-6
    assert (solution.lower - 1e-12 <= dense.sign * value).all()
    assert (dense.sign * value <= solution.upper + 1e-12).all()
    if policy is not None:
        assert_allclose(probabilities(solution.action), policy, rtol=0, atol=1e-5)


def check_discounted(where, temperature):
    for dense in (Dense(sense="min"), Dense(ends=False)):
        model, expected = model_of(dense, where), dense.iterated(temperature, 400)
        for method in ("value", "modified", "policy", "auto"):
            solution = mk.solve(model, method, temperature=temperature, **where)
            _assert_solves(solution, dense, *expected)
        assert solution.iterations <= 10
        assert mk.solve(model, initial=solution, temperature=temperature, **where).iterations <= 2


def check_horizon(where, temperature):
    dense = Dense(sense="min")
    for criterion, discount in ((None, None), ("total", 1.0)):
        solution = mk.solve(model_of(dense, where), criterion=criterion, horizon=6, temperature=temperature, **where)
        _assert_solves(solution, dense, *dense.iterated(temperature, 6, discount))
        later = probabilities(lambda state, solution=solution: solution.action(state, 4))
        assert_allclose(later, dense.iterated(temperature, 2, discount)[1], rtol=0, atol=1e-12)


def check_total(where, temperature):
    dense = Dense(discount=1.0)
    settings = {"temperature": temperature, **where}
    if temperature or lacks_rows(where) or ("comm" in where and where["comm"].size > 1):
        with pytest.raises(
            ValueError, match=r"needs .*, so it does not apply to (temperature=|store=False|device=|several)"
        ):
            mk.solve(model_of(dense, where), **settings)
    else:
        policy = dense.iterated(None, 2000)[1]  # the policy settles long before the values do
        reward = dense.pinned(np.where(policy > 0, dense.reward, 0).sum(axis=1))
        v = np.linalg.solve(np.eye(N) - dense.chain(policy), reward)
        assert_allclose(dense.backup(v, None)[0], v, rtol=0, atol=1e-12)
        _assert_solves(mk.solve(model_of(dense, where), **settings), dense, v, policy)


def check_average(where, temperature):
    dense = Dense(ends=False)
    settings = {"criterion": "average", "temperature": temperature, **where}
    if temperature:
        with pytest.raises(ValueError, match=r"average criterion needs the plain maximum .* Leave it out"):
            mk.solve(model_of(dense, where), **settings)
        return
    v = dense.iterated(None, 300, 1.0)[0]
    value, policy = dense.backup(v, None, 1.0)
    _assert_solves(mk.solve(model_of(dense, where), **settings), dense, value - v, policy)


def check_other_methods(where, temperature):
    dense = Dense()
    for method in ("enhanced", "async", "lp"):
        shared_out = "comm" in where and where["comm"].size > 1
        if temperature or lacks_rows(where) or (method == "lp" and shared_out):
            with pytest.raises(ValueError, match=rf"Method {method} needs .*, so it does not apply to .*\. \w"):
                mk.solve(model_of(dense, where), method, temperature=temperature, **where)
        else:
            _assert_solves(mk.solve(model_of(dense, where), method, **where), dense, *dense.iterated(None, 400))


CHECKS = [check_operator, check_discounted, check_horizon, check_total, check_average, check_other_methods]
