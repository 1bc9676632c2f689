"""The neural network against plain NumPy, its runs against the Bellman equation, and its policies against optima."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mdpkit as mk
from mdpkit.compiler.runner import PlainRunner
from mdpkit.features.basis import Basis
from mdpkit.features.builders import Features
from mdpkit.features.layers import FIRST_OUT, SECOND, SECOND_BIAS, SECOND_OUT, SIZES
from mdpkit.features.neural import Network, by_network
from mdpkit.model.labels import Labels, label_array
from mdpkit.planning.greedy import myopic
from mdpkit.planning.improvers import neural_iteration
from mdpkit.planning.improvers.backups import DIVERTED, ENDED, GREEDY, Runs
from mdpkit.planning.improvers.neural_iteration import NeuralIteration
from mdpkit.planning.improvers.policy_iteration import ConvexIteration
from mdpkit.planning.improvers.training import Trainer

LEVELS = [-2, 0, 5], [0, 1], [1, 2, 3, 9], [10**9, 10**9 + 1, 10**9 + 2]
POINTS = np.column_stack([np.resize(own, 60) for own in LEVELS]).astype(float)


def random_network():
    """The first part and the third make the place."""
    network = Network.untrained(POINTS, (0, 2), np.random.default_rng(0))
    network.weights[:] = np.random.default_rng(1).normal(0, 0.3, network.weights.shape)
    return network


def by_numpy(weights, point):
    a, _, c, d = (np.abs(np.array(own) - x).argmin() for own, x in zip(LEVELS, point, strict=True))
    sizes = ((point - POINTS.mean(axis=0)) / POINTS.std(axis=0)).clip(-8, 8)
    rows = SIZES + 4 + np.array([a, 3, 4 + c, 8 + d, 11 + a + 3 * c])  # a flag's size says all, so it has one level
    first = (sizes @ weights[SIZES : SIZES + 4] + weights[rows].sum(axis=0)).clip(0)
    second = (first @ weights[SECOND:SIZES] + weights[SECOND_BIAS]).clip(0)
    return first @ weights[FIRST_OUT] + second @ weights[SECOND_OUT]


def feature_at(point, network):
    states = Labels.encode("state", label_array([tuple(point)]))[0]
    return Basis(Features((by_network(network),)), states).at_points(np.array([point], float))[0, 0]


@given(st.integers(-40, 40), st.integers(0, 1), st.integers(-3, 12), st.integers(10**9 - 2, 10**9 + 4))
def test_the_feature_is_the_network_of_the_nearest_levels(a, b, c, d):
    network, point = random_network(), (a + 0.1, b, c + 0.1, d)
    assert feature_at(point, network) == pytest.approx(by_numpy(network.weights.astype(float), point), abs=1e-4)


@pytest.mark.parametrize(
    "damaged",
    [
        lambda own: own._replace(weights=own.weights[:-1]),
        lambda own: own._replace(cuts=own.cuts[1:]),
        lambda own: own._replace(parts=own.parts[:-1]),
        lambda own: own._replace(parts=own.parts * [1, 1, 1, 2]),
        lambda own: own._replace(parts=own.parts * np.nan),
    ],
)
def test_a_network_whose_arrays_disagree_is_refused(damaged):
    with pytest.raises(ValueError, match="does not fit"):
        feature_at(POINTS[0], damaged(random_network()))


def test_a_step_of_training_gathers_the_gradient_that_differences_show():
    trainer, point = Trainer(random_network()), POINTS[7]
    trainer.scale, weights = 1.0, trainer.network.weights.astype(float)
    error = by_numpy(weights, point) - 1
    trainer.train(point[None].copy(), np.ones(1), 1, np.random.default_rng(0))
    gathered = trainer._moments[1] / 0.1 / 64 / np.clip(error, -2, 2)  # Adam's mean after one batch
    for seed in range(5):
        change = np.random.default_rng(seed).normal(0, 1e-7, weights.shape)
        slope = by_numpy(weights + change, point) - by_numpy(weights, point)
        assert (gathered * change).sum() == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("size", [1e-20, 1, 1e60])
def test_it_learns_how_parts_act_together_whatever_the_size_of_the_targets(size):
    rng = np.random.default_rng(0)
    points = rng.integers([9, 2, 2], size=(500, 3)).astype(float)
    targets = size * rng.normal(size=9)[points[:, 0].astype(int)] * (points[:, 1] != points[:, 2])
    trainer = Trainer(Network.untrained(points, (), rng))
    for _ in range(40):
        trainer.train(points, targets, 1000, rng)
    assert np.abs(trainer.values(points) - targets).mean() < 0.05 * np.abs(targets).mean()


def test_runs_note_their_residuals_and_how_they_went_on():
    """Action 0 stays for 1, and 1 moves on for 3. Action 2 is forbidden, and state 2 ends with a prize of 10."""
    model = mk.Model(
        lambda _: range(3),
        lambda state, action: [(1.0, state + (action > 0), (1.0, 3.0, -np.inf)[action])],
        start=0,
        terminal={2: 10.0},
        discount=0.5,
    )
    runner, blank = PlainRunner(model), myopic(model, None)
    runs = Runs(runner, [0, 0], 1.0, np.array([0.0, 1.0]), blank.architecture.check)
    points, residuals, sequels = runs.advance(blank.prepared(runner), 200, seed=0)
    states = points[..., 0]
    assert residuals == pytest.approx(np.where(states == 0, 3, 3 + 0.5 * 10))
    assert (states[0].tolist(), sequels[0].tolist()) == ([0, 1] * 100, [GREEDY, ENDED] * 100)
    stayed = states[1, 1:] == states[1, :-1]
    assert ((sequels[1, :-1] == DIVERTED) == stayed).all()
    assert 0.2 < stayed.mean() < 0.45


PRICES = np.random.default_rng(1).choice([1.0, 2, 6], 40)


def buy(state, order):
    """A shop buys at a price that depends on the day. Its stock is stamped with a large number."""
    day, stock = state[0], state[1] - 10**9 + order
    for wanted in range(4):
        cost = PRICES[day] * order + 0.15 * stock + 9 * max(wanted - stock, 0)
        yield 0.25, ((day + 1) % 40, 10**9 + min(max(stock - wanted, 0), 30)), cost


def shop():
    return mk.Model(lambda _: range(0, 10, 3), buy, start=(0, 10**9), discount=0.99, sense="min")


def test_it_follows_a_calendar_that_no_smooth_fit_can_and_the_plan_is_saved(only, tmp_path):
    only(ConvexIteration, NeuralIteration)
    model = shop()
    plan = mk.approximate(model, rounds=3, time_limit=6, seed=0)
    assert plan.candidates["features"][-1].endswith("a network")
    best, worth = mk.solve(model).start_value, mk.evaluate(model, plan).start_value
    assert plan.candidates["score"][1] > 1.1 * best
    assert worth < 1.01 * best

    mk.save(plan, tmp_path / "plan.npz")
    assert mk.evaluate(model, mk.load(tmp_path / "plan.npz")).start_value == pytest.approx(worth)


@pytest.mark.parametrize(("name", "value"), [("network", 261.25747), ("places", 253.09072)])
def test_saved_plans_keep_their_values(name, value):
    """The second has a broken line for each day, which no improver fits any more."""
    plan = mk.load(Path(__file__).parents[1] / "native" / "formats" / f"plan_{name}_4.npz").restore(shop())
    assert plan.value_of((3, 10**9 + 4)) == pytest.approx(value, abs=1e-3)


def test_it_repeats_with_any_threads(only):
    only(NeuralIteration)
    one, two = (mk.approximate(shop(), rounds=1, time_limit=2, seed=0, threads=threads).values for threads in (1, 2))
    assert one.recipe.network.weights.tolist() == two.recipe.network.weights.tolist()


def test_it_takes_no_round_where_time_is_too_short(only, monkeypatch):
    only(NeuralIteration, ConvexIteration)
    monkeypatch.setattr(neural_iteration, "_FEWEST_BACKUPS", 1e9)
    plan = mk.approximate(shop(), rounds=1, time_limit=2, seed=0)
    assert plan.candidates["candidate"].to_list()[1:] == ["convex policy iteration"]
