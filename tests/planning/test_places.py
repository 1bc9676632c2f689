"""Models with many places, which differ in no order that a smooth function could follow."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mdpkit as mk
from mdpkit.criteria.average import Average
from mdpkit.features.basis import Basis
from mdpkit.features.builders import Features
from mdpkit.features.places import Map, Terms, by_place
from mdpkit.model.labels import Labels, label_array
from mdpkit.planning.budget import Budget
from mdpkit.planning.greedy import myopic
from mdpkit.planning.improvers import place_iteration, placing
from mdpkit.planning.improvers.arrivals import arrivals_from
from mdpkit.planning.improvers.curves import Curves, Links, q_values, terms_for
from mdpkit.planning.improvers.place_iteration import PlaceIteration
from mdpkit.planning.improvers.placing import find_place
from mdpkit.planning.improvers.soft_iteration import SmoothIteration
from mdpkit.planning.request import Request
from mdpkit.planning.trials import RUNS, Candidate, Simulator

TOWNS, ZONES = 60, 4
_rng = np.random.default_rng(0)
ORDER = _rng.permutation(TOWNS)
"""Of the towns along the road, so that their numbers say nothing."""
ALONG, MINUTES, ZONE = np.argsort(ORDER), _rng.uniform(1, 9, (TOWNS, 4)), _rng.integers(ZONES, size=TOWNS)
HOPS = -1, 1, 2, 3


def roads(state):
    return [road for road in range(4) if state[0] != ORDER[-1] and 0 <= ALONG[state[0]] + HOPS[road] < TOWNS]


def drive(state, road):
    """Snow comes and goes in four zones, and triples the time to a town."""
    town = ORDER[ALONG[state[0]] + HOPS[road]]
    minutes = MINUTES[state[0], road] * (1 + 2 * state[1 + ZONE[town]])
    for zone in range(ZONES + 1):
        snow = [state[1 + i] ^ (i == zone) for i in range(ZONES)]
        yield 0.05 if zone < ZONES else 0.8, (town, snow[0], snow[1], snow[2], snow[3]), minutes


def journey():
    return mk.Model(roads, drive, start=(int(ORDER[0]), 0, 1, 0, 1), discount=1, sense="min")


def feature_at(points, places):
    states = Labels.encode("state", label_array(list(map(tuple, points.tolist()))))[0]
    return Basis(Features((by_place(places),)), states).at_points(points)[:, 0]


@given(st.integers(-3, 9), st.integers(-9, 9), st.integers(0, 1))
def test_a_state_gets_the_curve_of_the_nearest_place(east, stock, side):
    map_ = Map.of(np.array([[-1.0, 0, 0], [2, 5, 1], [7, 3, 0]]), (0, 2))
    curves = np.random.default_rng(0).normal(size=(6, 3))
    terms = Terms(np.array([1, 1]), np.array([-np.inf, 4]), np.array([1.0, 5]))
    number = 2 * np.abs(np.array([-1, 2, 7]) - east).argmin() + side
    point = np.array([[east, stock, side]], float)
    assert map_.numbers(point) == [number]
    wanted = curves[number] @ [1, stock - 1, max(stock, 4) - 5]
    assert feature_at(point, map_.places(terms, curves)) == pytest.approx(wanted)


@pytest.mark.parametrize("seed", range(3))
def test_the_parts_of_a_place_are_found_and_no_others(seed):
    rng = np.random.default_rng(seed)
    points = np.c_[rng.integers(12, size=(6000, 5)), rng.integers(2, size=(6000, 3))]
    terrain, delay = rng.normal(size=(2, 12, 12))[:, points[:, 1], points[:, 3]]
    assert find_place(points * 1.0, terrain + delay * points[:, 6]) == (1, 3)
    assert find_place(points * 1.0, rng.normal(size=6000)) == ()


@pytest.mark.parametrize(
    "compiled", [True, pytest.param(False, marks=pytest.mark.filterwarnings("ignore::mdpkit.SlowModelWarning"))]
)
def test_values_that_the_curves_can_hold_come_out_exactly(compiled):
    """A stock halves or is refilled, at a linear cost. One action is forbidden, and a run may end with a prize."""

    def transitions(state, action):
        place, stock = state
        if action == 2:
            yield 0.5, (0, stock), 0.0
            yield 0.5, (1, stock), -np.inf
        else:
            yield 0.5, ((place + 1 + action) % 5, stock / 2), place * (1 - stock)
            yield 0.1, (-1, 0.0), 1.0
            yield 0.4, ((3 * place) % 5, 1 + stock / 4), action * stock

    def uncompiled(state, action):
        return transitions(state, int(f"{action!r}"))

    def value(state, depth):
        if state[0] < 0 or not depth:
            return 7.0 * (state[0] < 0)
        return np.mean([sum(p * (r + 0.2 * value(s, depth - 1)) for p, s, r in transitions(state, a)) for a in (0, 1)])

    model = mk.Model(
        lambda _: (0, 2, 1),
        transitions if compiled else uncompiled,
        start=(0, 0.0),
        terminal={(-1, 0.0): 7.0},
        discount=0.2,
    )
    states = list(itertools.product(range(5), np.linspace(0, 3, 4000 if compiled else 400).tolist()))
    points = np.array(states)
    map_ = Map.of(points, (0,))
    terms = terms_for(map_, points)
    arrivals, curves = arrivals_from(states, map_, terms, myopic(model, None).architecture), Curves(map_, terms, points)
    assert arrivals.state.tolist() == np.arange(len(states)).repeat(2).tolist()

    theta = curves.solve_for(
        np.full(2 * len(states), 0.5), arrivals, Links.of(map_, points, arrivals), 0.2, np.zeros((5, 2))
    )
    some = np.linspace(0, len(states) - 1, 7).astype(int)
    wanted = pytest.approx([value(states[i], 6) for i in some], abs=3e-3 if compiled else 2e-2)
    assert feature_at(points[some], map_.places(terms, theta)) == wanted
    assert q_values(theta, arrivals, 0.2).reshape(-1, 2).mean(axis=1)[some] == wanted


def test_a_driver_is_routed_nearly_as_well_as_can_be_and_the_plan_is_saved(only, tmp_path):
    only(PlaceIteration)
    model = journey()
    plan = mk.approximate(model, "total", rounds=1, time_limit=5, seed=0)
    assert plan.candidates["features"][-1] == "59 places"
    worth = mk.evaluate(model, plan, criterion="total").start_value
    assert worth < 1.02 * mk.solve(model, criterion="total").start_value

    mk.save(plan, tmp_path / "plan.npz")
    assert mk.evaluate(model, mk.load(tmp_path / "plan.npz"), criterion="total").start_value == pytest.approx(worth)


def test_other_fits_build_on_the_places(only):
    only(PlaceIteration, SmoothIteration)
    plan = mk.approximate(journey(), "total", rounds=2, time_limit=5, seed=0)
    assert plan.candidates["features"][-1] == "degree 2, 59 places, 16 hinges"


def test_a_sample_does_not_keep_time_with_a_cycle():
    model = mk.Model(lambda _: [0], lambda day, _: [(1.0, (day + 1) % 120, 0.0)], start=0, discount=1)
    simulator = Simulator(model, Request(Average(), None, {}, Budget(1, 1), 0, 1), drawn=False)
    blank = myopic(model, None)
    for spacing in (24, 119, 120):
        candidate = Candidate("", blank, blank, speed=spacing * 6400.0)
        assert len(simulator.sample(candidate, 6400, 1.0, np.zeros(RUNS), 0).states) > 30


def test_a_survey_that_fills_its_memory_ends(only, monkeypatch):
    only(PlaceIteration, SmoothIteration)
    monkeypatch.setattr(place_iteration, "MOST_NUMBERS", 2e5)
    features = mk.approximate(journey(), "total", rounds=4, time_limit=5, seed=0).candidates["features"].to_list()
    assert features.count("59 places") == 1


def test_a_stock_without_bounds_is_no_place(only, monkeypatch):
    def transitions(state, order):
        for wanted in range(4):
            yield 0.25, (state[0] + order - wanted, state[0] % 2), abs(state[0])

    only(PlaceIteration, SmoothIteration)
    monkeypatch.setattr(placing, "find_place", lambda *_: (0,))
    model = mk.Model(lambda _: range(4), transitions, start=(0, 0), discount=0.99, sense="min")
    features = mk.approximate(model, rounds=2, time_limit=3, seed=0).candidates["features"]
    assert features.to_list() == ["", "degree 2, 16 hinges", "degree 2, 16 hinges"]
