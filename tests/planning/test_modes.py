"""Models in which a vehicle's place, or the like, decides what the rest of the state is worth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mdpkit as mk
from mdpkit.features.basis import Basis
from mdpkit.features.builders import Features
from mdpkit.features.modes import FIRST, by_mode, count_features, deciding, find_modes, one_mode
from mdpkit.model.labels import Labels, label_array
from mdpkit.planning import job, search
from mdpkit.planning.improvers.soft_iteration import ModalIteration

WEARING = 0.1, 0.05, 0.15, 0.08


def features_at(points, modes):
    states = Labels.encode("state", label_array(list(map(tuple, points.tolist()))))[0]
    return Basis(Features((by_mode(modes),)), states).at_points(points)


@given(st.integers(-3, 6), st.integers(-9, 9), st.integers(0, 1), st.integers(0, 1))
def test_only_the_columns_of_the_nearest_mode_are_filled(place, stock, flag, side):
    seen = [(-1, 0), (-1, 1), (2, 0), (5, 0), (5, 1)]
    modes = np.array([[0, 0, 0, 0], [0, 2, 0, 0], *([one, np.nan, np.nan, other] for one, other in seen)])
    level = min((-1, 2, 5), key=lambda own: abs(own - place))
    expected = np.zeros((5, 4))
    expected[seen.index((level, side if level != 2 else 0))] = 1, stock, (2 / (2 + abs(stock))) ** 2, flag
    assert features_at(np.array([[place, stock, flag, side]]), modes)[0] == pytest.approx(expected.ravel())
    assert count_features(modes) == expected.size


def found(points, residual):
    return find_modes(points, np.ones(len(points)), features_at(points, one_mode(points)), residual)


@pytest.mark.parametrize("seed", range(3))
def test_the_parts_that_pick_a_queue_are_found_and_no_others(seed):
    rng = np.random.default_rng(seed)
    points = np.c_[rng.integers(3, size=4000), rng.integers(2, size=(4000, 2)), rng.integers(9, size=(4000, 6))] * 1.0
    served = points[np.arange(4000), (3 + 2 * points[:, 0] + points[:, 1]).astype(int)]
    assert np.flatnonzero(deciding(found(points, served - served.mean()))).tolist() == [0, 1]
    assert not deciding(found(points, rng.normal(size=4000))).any()


def test_modes_may_lie_far_apart_and_a_rare_one_gets_no_features():
    rng = np.random.default_rng(0)
    place, queues = rng.integers(3, size=4000), rng.integers(9, size=(4000, 3))
    points = np.c_[np.where(np.arange(4000) < 20, -1, 25 * place), queues] * 1.0
    assert found(points, queues[np.arange(4000), place] - 4.0)[FIRST:, 0].tolist() == [0, 25, 50]


def test_a_part_with_many_rare_values_is_no_mode():
    rng = np.random.default_rng(0)
    points = np.c_[rng.geometric(0.4, 4000), rng.integers(9, size=4000)] * 1.0
    assert not deciding(found(points, np.sin(points[:, 0])))[0]


def mend(state, move):
    """A mechanic walks round a ring of pumps, which wear through six levels."""
    place, cost = state[4], sum(5.0 * (state[i] == 5) for i in range(4))
    wear = [0 if i == place and move == 0 else state[i] for i in range(4)]
    cost += 2.0 * (move == 0 and state[place] > 0)
    for worn in range(5):
        after = [min(wear[i] + (i == worn), 5) for i in range(4)]
        chance = WEARING[worn] if worn < 4 else 1 - sum(WEARING)
        yield chance, (after[0], after[1], after[2], after[3], (place + move) % 4), cost


def test_a_mechanic_is_routed_far_better_than_by_chance_and_his_plan_is_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(job, "count_states", lambda *_: None)
    monkeypatch.setattr(search, "IMPROVERS", [ModalIteration])
    model = mk.Model(lambda _: (-1, 0, 1), mend, start=(0,) * 5, discount=0.99, sense="min")
    plan = mk.approximate(model, rounds=2, time_limit=5, seed=0)
    assert plan.candidates["features"][-1] == "4 modes"
    worth = mk.evaluate(model, plan).start_value
    assert worth < 0.3 * mk.evaluate(model, "uniform").start_value

    mk.save(plan, tmp_path / "plan.npz")
    assert mk.evaluate(model, mk.load(tmp_path / "plan.npz")).start_value == pytest.approx(worth)


def test_without_modes_the_improver_uses_up_no_round(monkeypatch):
    monkeypatch.setattr(job, "count_states", lambda *_: None)
    monkeypatch.setattr(search, "IMPROVERS", [ModalIteration, search.SmoothIteration])
    monkeypatch.setattr("mdpkit.features.modes._MOST_VALUES", 1)
    plan = mk.approximate(mk.gallery.lost_sales(lead=3), rounds=4, time_limit=3, seed=0)
    assert plan.candidates["round"].to_list() == [0, 1, 2, 3, 4]
    assert not plan.candidates["features"].str.contains("mode").any()
