"""Results in other shapes, kept to the states visited, in workbooks and in pictures."""

import numpy as np
import openpyxl
import pytest

import mdpkit as mk
from mdpkit.io.tables.policies import read_policy
from tests.centre import centre
from tests.explaining.test_explain import shop


@pytest.fixture(scope="module")
def best():
    return mk.solve(shop(3, room=12, means=(2, 5)))


def test_grids_q_and_the_matrix(best):
    assert best.value_grid[5 + 3, 1] == best.value_of((3, 1))
    assert best.policy_grid[5 - 2, 0] == best.action((-2, 0))
    assert best.grid_axes["stock"].tolist() == list(range(-5, 13))
    q = best.q_table()
    assert np.nanmin(q, axis=1) == pytest.approx(best.value, abs=1e-5)
    assert np.isnan(q).sum() == q.size - best.mdp.n_pairs
    assert best.q_actions[np.nanargmin(q, axis=1)].tolist() == best.policy.tolist()
    P = best.transition_matrix()
    shares = mk.stationary_distribution(best.mdp, best)
    assert shares @ P == pytest.approx(shares)
    assert (mk.solve(shop(3, room=12, means=(2, 5)), store=False).transition_matrix() - P).data == pytest.approx(0)


def test_gaps_and_terminal_states():
    model = mk.Model(
        lambda s: [1] if s[0] < 2 else [], lambda s, a: [(1, (s[0] + 1, "b"), 1)], start=(0, "a"), discount=0.5
    )
    result = mk.solve(model)
    assert np.isnan(result.value_grid).tolist() == [[False, True], [True, False], [True, False]]
    assert result.transition_matrix().toarray().tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 1]]
    frame = result.to_pandas()
    assert frame["state_1"].tolist() == ["a", "b", "b"]
    assert (str(frame["action"].dtype), frame["action"].isna().tolist()) == ("Int64", [False, False, True])


def test_visits(best):
    frame, counts = mk.visits(best), mk.occupancy(best.mdp, best)
    assert frame["share"].to_list() == pytest.approx(counts[counts > 1e-7] / 20)
    assert len(frame) < best.mdp.n_states
    model = mk.gallery.forest(ages=5)
    for result in (mk.solve(model, horizon=3), mk.solve([model] * 3)):
        frame, by_time = mk.visits(result, model), mk.occupancy(model, result)
        assert frame.select("time", "age").to_numpy().tolist() == np.argwhere(by_time).tolist()
        assert frame["share"].to_list() == pytest.approx(by_time[by_time > 0] / 3)


def test_a_workbook_has_pivots_and_still_reads_back(best, tmp_path):
    mk.save(best, path := tmp_path / "best.xlsx")
    book = openpyxl.load_workbook(path)
    header, *rows = book["action"].values
    assert header == ("stock", "season = 0", "season = 1")
    assert np.array(rows)[:, 1:].tolist() == best.policy_grid.tolist()
    assert np.array(list(book["value"].values)[1:])[:, 1:] == pytest.approx(best.value_grid)
    assert mk.evaluate(best.mdp, read_policy(path, best.mdp)).value == pytest.approx(best.value)
    mk.save(best, path, visited=True, pivot=("season", "stock"))
    rows = list(openpyxl.load_workbook(path)["action"].values)[1:]
    assert sum(cell is not None for row in rows for cell in row[1:]) == len(mk.visits(best))
    with pytest.raises(mk.ModelError, match="two of the fields stock, season"):
        mk.save(best, path, pivot=("stock", "price"))


def test_a_line_for_each_value(best):
    lines = mk.plot(best, by="season").axes[-1].lines
    assert pytest.approx(best.value_grid) == np.array([line.get_ydata() for line in lines]).T


def test_pictures_of_runs_and_sweeps():
    mdp = mk.tabulate(centre(room=15))
    runs = mk.simulate(mdp, mk.solve(mdp), duration=5, runs=9, seed=0, trajectories=True)
    panel = mk.plot(runs).axes[0]
    assert panel.lines[-1].get_ydata().tolist() == runs.trajectories.filter(run=0)["calls"].to_list()
    assert panel.lines[-1].get_xdata().max() == pytest.approx(5, abs=0.1)
    assert sum(bar.get_height() for bar in mk.plot(runs, kind="runs").axes[0].patches) == 9
    frame = mk.sweep(mk.gallery.forest(ages=3), fire=[0.05, 0.1, 0.95])
    assert mk.plot(frame).axes[0].lines[-1].get_xdata().tolist() == [0.525]
