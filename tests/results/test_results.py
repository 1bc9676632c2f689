"""Every result offers the same few things, whatever made it."""

import pickle
import warnings

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import mdpkit as mk

MODEL = mk.gallery.queue(size=30, discount=0.9)
MDP = mk.tabulate(MODEL)
CUBIC = mk.features.polynomial(3)


def sample(jobs, action, rng):
    chances, following, payoffs = zip(*MODEL.transitions(jobs, action, *MODEL.extra), strict=True)
    drawn = np.searchsorted(np.cumsum(chances), rng.random())
    return following[drawn], payoffs[drawn]


SAMPLER = mk.Sampler(lambda jobs: range(4), sample, start=0, discount=0.9, sense=MODEL.sense)
MAKERS = {
    "solution": lambda: mk.solve(MDP),
    "matrix-free": lambda: mk.solve(MODEL, store=False),
    "average": lambda: mk.solve(MDP, criterion="average"),
    "horizon": lambda: mk.solve(MDP, horizon=4, terminal_values=lambda jobs: -jobs),
    "evaluation": lambda: mk.evaluate(MODEL, lambda jobs: jobs % 4),
    "randomised evaluation": lambda: mk.evaluate(MDP, "uniform"),
    "constrained": lambda: mk.solve_constrained(MDP, {"effort": (lambda jobs, rate: rate, 1.0)}),
    "stored fit": lambda: mk.lralp(MDP, CUBIC),
    "functional fit": lambda: mk.lralp(MODEL, CUBIC, range(30)),
    "learning": lambda: mk.learn(MDP, steps=20_000, seed=0),
    "sampled learning": lambda: mk.learn(SAMPLER, steps=20_000, seed=0),
}


@pytest.fixture(scope="module", params=MAKERS)
def result(request):
    with warnings.catch_warnings(action="ignore", category=mk.ConvergenceWarning):  # the learners are kept short
        return MAKERS[request.param]()


def test_the_common_names(result):
    assert isinstance(result, mk.Result)
    assert result.states.tolist() == list(range(30))
    assert result.start_value == pytest.approx(result.value_of(0))
    assert set(result.action(3) if isinstance(result.action(3), dict) else [result.action(3)]) <= {0, 1, 2, 3}
    assert isinstance(result.to_frame(), pl.DataFrame)


def test_it_serves_as_a_start_and_as_a_policy(result):
    assert_allclose(mk.solve(MDP, initial=result).value, mk.solve(MDP).value, atol=1e-6)
    exact = mk.evaluate(MDP, result)
    runs = mk.simulate(MDP, result, runs=200, seed=0, confidence=0.9999)
    low, high = runs.average_interval if exact.criterion == "average" else runs.mean_interval
    assert low <= exact.start_value <= high


def test_a_pickled_copy_has_no_transitions(result):
    packed = pickle.dumps(result)
    copy = pickle.loads(packed)
    assert MDP.P.data.tobytes()[:200] not in packed
    assert copy.start_value == result.start_value
    assert [copy.action(jobs) for jobs in range(30)] == [result.action(jobs) for jobs in range(30)]
    assert copy.to_frame().equals(result.to_frame())
    assert repr(copy) == repr(result)
    assert_allclose(mk.evaluate(MDP, copy).value, mk.evaluate(MDP, result).value)


def test_its_type_is_exported_and_its_internals_are_hidden(result):
    assert getattr(mk, type(result).__name__) is type(result)
    assert {"states", "value_of", "action", "start_value", "to_frame"} <= set(dir(result))
    assert not {"bare", "table", "enclosure", "notes", "in_loop", "architecture"} & set(dir(result))


@pytest.mark.parametrize("model", [MDP, MODEL])
def test_a_horizon_of_zero(model, tmp_path):
    solution = mk.solve(model, horizon=0, terminal_values={0: 7})
    mk.save(solution, tmp_path / "over.npz")
    for result in (solution, mk.load(tmp_path / "over.npz"), mk.evaluate(model, solution)):
        assert (result.value.tolist(), result.error_bound) == ([7] + [0] * 29, 0)
    assert mk.simulate(model, solution, runs=3).returns.tolist() == [7] * 3
    assert solution.to_frame()["action"].null_count() == 30
    with pytest.raises(ValueError, match="no decision"):
        solution.action(0)


@pytest.mark.parametrize("name", ["evaluation", "randomised evaluation"])
def test_a_saved_evaluation_keeps_its_policy(name, tmp_path):
    result = MAKERS[name]()
    mk.save(result, tmp_path / "value.npz")
    assert mk.load(tmp_path / "value.npz").action(5) == result.action(5)


@pytest.mark.parametrize("options", [{}, {"horizon": 3}])
def test_the_total_means_the_same_to_all(options):
    walk = mk.Model(lambda s: range(s < 3), lambda s, a: [(1.0, s + 1, 1.0)], start=0, discount=0.5)
    solution = mk.solve(walk, criterion="total", **options)
    assert solution.start_value == pytest.approx(3)
    assert solution.q()[0] == pytest.approx(3)
    for policy, asked in ((solution, {}), (lambda s: 0, {"criterion": "total", **options})):
        assert mk.evaluate(walk, policy, **asked).start_value == pytest.approx(3)
        assert mk.simulate(walk, policy, runs=2, **asked).mean == 3


def test_the_average_means_the_same_to_all():
    walk = mk.Model(lambda s: range(s < 3), lambda s, a: [(1.0, s + 1, 1.0)], start=0, discount=0.5)
    low, high = mk.simulate(walk, "uniform", runs=2, criterion="average").average_interval
    assert low <= 0 <= high < 0.01
    assert mk.solve(walk, criterion="average").gain == pytest.approx(0, abs=1e-6)
