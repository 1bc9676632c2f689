"""The search for a model that cannot be compiled."""

import collections
import itertools
import math
import os
import subprocess
import sys
import warnings

import cloudpickle
import pytest

import mdpkit as mk
from mdpkit.compiler import memo, remembered
from mdpkit.compiler.runner import PlainRunner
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
    known, dynamics = {}, PlainRunner(backlog_model(collections.Counter())).dynamics
    for stock in range(-memo.PLAIN_STATES - 10, 0):
        assert (
            memo.decided(known, stock, dynamics._replace(actions=lambda _: "abc"), lambda s, _: s % 3, ())
            == "abc"[stock % 3]
        )
    assert len(known) == 10


def test_equal_sets_that_list_their_members_otherwise_get_one_action_and_the_plan_is_restored(unlisted, tmp_path):
    machines = [1, 9, 17, 25, 33]  # they collide in a small set

    def transitions(broken, mended):
        left = broken - {mended}
        return [(0.2, left | {machine}, sum(left)) for machine in machines]

    model = mk.Model(list, transitions, start=frozenset(machines), discount=0.5, sense="min")
    plan = mk.approximate(model, rounds=1, time_limit=2, seed=1)
    one, other = frozenset([1, 9]), frozenset([9, 1])
    assert list(one) != list(other)
    assert plan.action(one) == plan.action(other) == 9

    mk.save(plan, tmp_path / "plan.npz")
    backwards = model.replace(actions=lambda broken: list(broken)[::-1])
    assert mk.load(tmp_path / "plan.npz").restore(backwards).action(one) == 9


def test_outcomes_that_share_one_list_are_remembered_apart():
    def transitions(state, action):
        row = []
        for following in range(2):
            row[:] = 0.5, following, 1.0 - following
            yield row

    model = remembered.remembering(mk.Model(lambda _: [0], transitions, start=0, discount=0.5))
    assert mk.solve(model).start_value == pytest.approx(1.0)


def test_a_samplers_draws_for_a_set_of_names_are_the_same_in_any_process():
    program = (
        "import mdpkit as mk; from mdpkit.planning.sampler import planning_model\n"
        "start = 3, frozenset('abcdef')\n"
        "sampler = mk.Sampler(lambda s: [0], lambda s, a, rng: (s, rng.random()), start=start, discount=0.5)\n"
        "print(planning_model(sampler).transitions(start, 0)[0][2])"
    )
    payoffs = {
        float(subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}))
        for seed in "12"
    }
    assert len(payoffs) == 1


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
