"""The search for a model that cannot be compiled."""

import collections
import itertools
import math
import warnings

import cloudpickle
import pytest

import mdpkit as mk
from mdpkit.compiler import memo, remembered
from mdpkit.planning import job

pytestmark = pytest.mark.filterwarnings("ignore::mdpkit.SlowModelWarning")


@pytest.fixture
def unlisted(monkeypatch):
    monkeypatch.setattr(job, "count_states", lambda *_: None)


def backlog_model(asked):
    """Python gives the states -1 and -2 one hash, and they need different orders."""

    def transitions(stock, order):
        asked[stock, order] += 1
        for demand in range(3):
            left = max(stock + order - demand, -6)
            yield 1 / 3, left, max(left, -5.0 * left)

    return mk.Model(lambda stock: range(5 - stock), transitions, start=0, discount=0.9, sense="min")


def test_the_policy_is_optimal_and_the_model_is_seldom_asked_twice(unlisted):
    asked = collections.Counter()
    model = backlog_model(asked)
    plan = mk.approximate(model, rounds=2, time_limit=20, seed=0)
    assert max(asked.values()) < 200  # before it is known not to compile; the search meets a pair 8,000 times
    assert [plan.action(stock) for stock in (-2, -1, 0, 1, 2)] == [4, 3, 2, 1, 0]
    assert plan.score == pytest.approx(mk.solve(model).start_value, abs=3 * plan.margin + 1e-9)


def test_a_remembered_model_with_steps_and_params_has_the_same_values(monkeypatch):
    monkeypatch.setattr(remembered, "_MOST_OUTCOMES", 5)

    def sell(stock, params):
        return [(0.5, stock, 0.0), (0.5, max(stock - 1, 0), params["price"] * min(stock, 1))]

    def spoil(stock):
        return [(0.9, stock, 0.0), (0.1, 0, 0.0)]

    def buy(stock, order, params):
        return [(1.0, stock + order, -order)]

    model = mk.Model(lambda s, _: range(4 - s), buy, then=[sell, spoil], start=0, discount=0.9, params={"price": 4})
    copy = cloudpickle.loads(cloudpickle.dumps(remembered.remembering(model)))
    assert mk.solve(copy).value == pytest.approx(mk.solve(model).value)


def test_a_memo_in_plain_python_is_bounded():
    known = {}
    for state in range(memo.PLAIN_STATES + 10):
        memo.remember(known, state, state % 7)
    assert len(known) == 10
    assert (memo.recall(known, memo.PLAIN_STATES), memo.recall(known, 0)) == (memo.PLAIN_STATES % 7, -1)


def test_a_tour_of_a_set_of_places_is_no_longer_than_nearest_first_and_warns_once(tmp_path):
    places = [(math.sin(7 * k), math.cos(3 * k * k)) for k in range(22)]

    def transitions(state, to):
        yield 1.0, (to, state[1] - {to}), math.dist(places[state[0]], places[to])

    tour, left = [0], set(range(1, len(places)))
    model = mk.Model(lambda state: sorted(state[1]), transitions, start=(0, frozenset(left)), discount=1, sense="min")
    while left:
        tour.append(min(left, key=lambda to: math.dist(places[tour[-1]], places[to])))
        left.remove(tour[-1])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mk.SlowModelWarning)
        plan = mk.approximate(model, rounds=1, time_limit=20, seed=0)
        mk.save(plan, tmp_path / "plan.npz")
        runs = mk.simulate(model, mk.load(tmp_path / "plan.npz"), runs=2, seed=0)
    assert [each.category for each in caught] == [mk.SlowModelWarning]
    assert runs.mean == pytest.approx(plan.score)
    assert runs.mean <= sum(math.dist(places[a], places[b]) for a, b in itertools.pairwise(tour)) + 1e-9
