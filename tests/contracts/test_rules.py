"""The logit rule's bounds and policies, and what it takes to add a rule."""

import json
import math
import pickle
import subprocess
import sys
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pytest
from numba.core.caching import NullCache
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import mdpkit as mk
from mdpkit.bellman.rules import RULES
from mdpkit.bellman.rules.rule import apply_rule
from tests.contracts.reference import Dense, N, probabilities

both_storages = pytest.mark.parametrize("store", [True, False])


@both_storages
@pytest.mark.parametrize("horizon", [None, 30])
@pytest.mark.parametrize("temperature", [1e-300, 1e-9, 0.01, 1, 1e4])
@pytest.mark.parametrize("ends", [True, False])
def test_logit_bounds_hold_in_high_precision(ends, temperature, horizon, store):
    dense = Dense(0.9999, ends=ends)
    solution = mk.solve(dense.functions(), temperature=temperature, horizon=horizon, store=store)
    assert solution.converged
    assert solution.error_bound <= max(1e-6, 1e-10 * abs(solution.value).max())
    assert horizon or solution.iterations <= 12
    for low, truth, high in zip(solution.lower, dense.precise(temperature, horizon), solution.upper, strict=True):
        assert Decimal(low) <= truth <= Decimal(high)


@both_storages
def test_rusts_buses(store):
    def transitions(mileage, replace):
        cost = 10.075 if replace else 0.001 * 2.293 * mileage
        start = 0 if replace else mileage
        return [(count / 4292, min(start + move, 89), -cost) for move, count in enumerate((1682, 2555, 55))]

    solution = mk.solve(
        mk.Model(lambda mileage: (0, 1), transitions, grid=90, discount=0.9999, sense="max"), temperature=1, store=store
    )
    assert solution.value_of(0) == pytest.approx(-1278.50622, abs=1e-5)
    assert solution.action(60)[1] == pytest.approx(0.0345203, abs=1e-7)
    assert solution.iterations <= 12


@both_storages
@pytest.mark.parametrize("horizon", [None, 1, 5])
def test_a_logit_policy_works_like_any_other(horizon, store, tmp_path):
    dense, steps = Dense(), horizon or 400
    model = dense.functions()
    solution = mk.solve(model, temperature=0.7, horizon=horizon, store=store)
    soft = plain = dense.pinned(np.zeros(N))
    for _ in range(steps):
        soft, policy = dense.backup(soft, 0.7)
        rewards = (policy * np.where(policy > 0, dense.reward, 0)).sum(axis=1)
        plain = dense.pinned(rewards + dense.discount * dense.chain(policy) @ plain)

    mk.save(solution, tmp_path / "solution.npz")
    for own in (solution, pickle.loads(pickle.dumps(solution)), mk.load(tmp_path / "solution.npz")):
        assert_array_equal(own.value, solution.value)
        assert_allclose(probabilities(own.action), policy, atol=1e-6)
        assert own.action(1, (horizon or 1) - 1) == solution.action(1, (horizon or 1) - 1)
        assert "probability" in str(own)
        frame = own.to_frame()
        frame = frame.filter(frame["time"] == 0) if horizon else frame
        for state, action, chance in frame.drop_nulls("action").select("state", "action", "probability").rows():
            assert chance == pytest.approx(policy[state, action], abs=1e-6)
        assert frame["probability"].sum() == pytest.approx(N)
        assert_allclose(mk.evaluate(model, own).value, plain, atol=1e-5)
    for simulated in (model, dense.stored()):
        returns = mk.simulate(simulated, own, runs=1000, seed=0).returns
        assert abs(returns.mean() - plain[1]) <= 4 * returns.std() / math.sqrt(len(returns))


@pytest.mark.parametrize("temperature", [0, -1, math.nan, math.inf, "1"])
def test_a_bad_temperature_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature must be a number above 0"):
        mk.solve(Dense().stored(), temperature=temperature)


class HalfSoft(NamedTuple):
    """The mean of the maximum and the logit value."""

    softness: float

    def combine(self, q):
        choice, total = 0, 0.0
        for k in range(len(q)):
            if q[k] > q[choice]:
                choice = k
        best = q[choice]
        for k in range(len(q)):
            q[k] = math.exp((q[k] - best) / self.softness)
            total += q[k]
        for k in range(len(q)):
            q[k] /= 2 * total
        q[choice] += 0.5
        return best + self.softness * math.log(total) / 2

    def rounding_scale(self, n_actions):
        return 8 * self.softness * n_actions


@both_storages
def test_a_new_rule_needs_only_an_entry(store, monkeypatch):
    monkeypatch.setattr(apply_rule, "_cache", NullCache())  # no other program could read a cache that names this file
    monkeypatch.setitem(RULES, "softness", HalfSoft)
    dense, v = Dense(), np.zeros(N)
    for _ in range(400):
        q = dense.reward + dense.discount * dense.P @ v
        v = dense.pinned((q.max(axis=1) + 2 * logsumexp(q / 2, axis=1)) / 2)
    solution = mk.solve(dense.functions(), softness=2.0, store=store)
    assert abs(solution.value - v).max() <= solution.error_bound + 1e-13 <= 1e-6
    assert solution.iterations <= 10
    with pytest.raises(ValueError, match="different backup rules"):
        mk.solve(dense.stored(), softness=2.0, temperature=1)


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("temperature", [1e-6, 0.01, 1])
def test_a_long_chain_takes_few_newton_steps(temperature, store):
    solution = mk.solve(mk.gallery.forest(3000, discount=0.9999), temperature=temperature, store=store)
    assert solution.converged
    assert solution.iterations <= 10


def test_the_command_solves_and_draws_a_logit_policy(tmp_path):
    options = "solve gallery:bus --set replacement=10.075 --set maintenance=2.293 --temperature 1 --json --plot a.png"
    done = subprocess.run(
        [sys.executable, "-m", "mdpkit", *options.split()], cwd=tmp_path, capture_output=True, check=True
    )
    assert json.loads(done.stdout)["policy"][60]["1"] == pytest.approx(0.0345203, abs=1e-7)
    assert (tmp_path / "a.png").stat().st_size
    command = [sys.executable, "-m", "mdpkit", *options.partition(" --json")[0].split()]
    assert " 0.999958 " in subprocess.run(command, capture_output=True, text=True, check=True).stdout
