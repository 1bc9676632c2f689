"""Decisions as people keep them."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import mdpkit as mk
from tests.estimation.models import BUS, FEATURES, panel


def actions(state):
    return [] if state[0] == 3 else ["wait", "Sell"] if state[1] == "high" else ["wait", "Sell", "fix"]


def transitions(state, action):
    age = 3 if action == "Sell" else 0 if action == "fix" else min(state[0] + 1, 2)
    return [(0.5, (age, "low"), 0.0), (0.5, (age, "high"), 0.0)]


def features(state, action):
    return {"price": (action == "Sell") * (1 + (state[1] == "high")), "age": -state[0] * (action == "wait")}


SHOP = mk.Model(actions, transitions, start=(0, "low"), fields=["age", "demand"], discount=0.9)
PAIRS = [(*state, action) for state in itertools.product(range(3), ["low", "high"]) for action in actions(state)]
TABLE = pd.DataFrame(PAIRS, columns=["age", "demand", "action"]).assign(
    n=np.arange(15) % 4 + 1.5, firm=list("abcde") * 3
)


def estimated(data, **settings):
    return mk.estimate(SHOP, data, features, **{"weights": "n", "cluster": "firm"} | settings)


def assert_same(found):
    expected = estimated(TABLE)
    assert_allclose(found.coefficients, expected.coefficients, rtol=1e-7)
    assert_allclose(found.covariance, expected.covariance, rtol=1e-6)


def test_each_row_is_counted_for_its_own_pair():
    counts = estimated(TABLE).choices().select("age", "demand", "action", "count").rows()
    assert sorted(counts) == sorted(TABLE[["age", "demand", "action", "n"]].itertuples(index=False))


def test_frames():
    lists = TABLE.to_dict("list")
    for data in (
        lists,
        pl.DataFrame(lists).lazy(),
        pl.DataFrame(lists).cast({"action": pl.Categorical, "age": pl.UInt8}),
        TABLE.astype({"age": float, "action": "category"}).set_index(["firm", "age"]),
        TABLE.assign(state=list(zip(TABLE.age, TABLE.demand, strict=True))).drop(columns=["age", "demand"]),
        TABLE.assign(state="Ohio", duration=2).rename(columns={"action": "Choice", "age": "AGE"}),
    ):
        assert_same(estimated(data))
    renamed = TABLE.rename(columns={"age": "Alter", "demand": "d", "action": "y"})
    assert_same(estimated(renamed, columns={"state": ["Alter", "d"], "action": "y"}))
    assert_same(estimated(renamed, columns={"age": "Alter", "demand": "d", "action": "y"}))
    assert_same(estimated(TABLE, weights=TABLE.n.to_numpy(), cluster=TABLE.firm))


def test_files(tmp_path):
    TABLE.to_excel(tmp_path / "a.xlsx", startrow=2)
    pl.DataFrame(TABLE.to_dict("list")).write_parquet(tmp_path / "a.parquet")
    typed = TABLE.assign(action=" " + TABLE.action.str.upper(), age=TABLE.age * 1.0)
    text = "Survey of shops\n" + typed.to_csv(sep=";", decimal=",", index=False) + ";;;;\n"
    (tmp_path / "a.csv").write_text(text, "utf-8-sig")
    for path in tmp_path.iterdir():
        assert_same(estimated(path))


def test_a_single_field_may_be_called_state():
    data = panel()
    expected = mk.estimate(BUS, data, FEATURES).coefficients
    plain = {"state": data["mileage"], "action": data["action"] == 1}
    assert_allclose(mk.estimate(BUS, plain, FEATURES).coefficients, expected)
    with pytest.raises(mk.ModelError, match="both 'mileage' and 'state'"):
        mk.estimate(BUS, plain | {"mileage": 5000 * data["mileage"]}, FEATURES)


@pytest.mark.parametrize("column", ["age", "demand", "action", "n", "firm"])
def test_missing_cells_are_refused_or_dropped(column, tmp_path):
    data = pd.concat([TABLE, TABLE[:2].assign(**{column: None})])
    data.to_csv(tmp_path / "a.csv", na_rep="NA", index=False)
    for source, place in ((data, "Row 15"), (tmp_path / "a.csv", "line 17")):
        with pytest.raises(mk.ModelError, match=rf"{place}: the \w+ is missing \(the first of 2 .* drop_missing=True"):
            estimated(source)
        assert_same(found := estimated(source, drop_missing=True))
        assert "2 rows dropped" in repr(found)


def test_rows_without_a_decision_count_for_nothing():
    more = pd.DataFrame([(3, "low", None, 1, "a"), (0, "high", "fix", 0, "z")], columns=TABLE.columns)
    assert_same(estimated(pd.concat([more, TABLE])))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((0, "high", "fix", 1), r"action 'fix' is not feasible in state \(0, 'high'\), where .* only 'wait', 'Sell'"),
        ((0, "high", "sel", 1), "action 'sel' is not feasible"),
        ((3, "low", "wait", 1), "which is terminal"),
        ((7, "low", "wait", 1), r"no state \(7, 'low'\)"),
        ((0.5, "low", "wait", 1), "no state"),
        ((0, "low", "wait", -1), "weight is -1"),
        ((0, "low", "wait", "two"), "weight is 'two'"),
    ],
)
def test_a_row_that_the_model_cannot_produce(row, message):
    with pytest.raises(mk.ModelError, match=f"Row 15: .*{message}"):
        estimated(pd.concat([TABLE, pd.DataFrame([(*row, "a")], columns=TABLE.columns)]))


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (TABLE.drop(columns="demand"), {}, "no column 'demand' for the state"),
        (TABLE, {"weights": "w"}, "no column 'w' for the weight"),
        (TABLE, {"weights": [1, 2]}, "different lengths"),
        (TABLE, {"columns": {"y": "action"}}, "role 'y'. Choose from state, action, age, demand"),
        (TABLE[:0], {}, "no rows"),
        (TABLE.assign(n=0), {}, "No row"),
        (TABLE.to_numpy(), {}, "Give a data frame"),
        ("absent.csv", {}, "Check the path"),
        ("data.dta", {}, "cannot read this kind"),
    ],
)
def test_bad_tables(data, settings, message):
    with pytest.raises(mk.ModelError, match=message):
        estimated(data, **settings)


def test_pandas_columns_in_another_order_are_refused():
    with pytest.raises(mk.ModelError, match="indexes of 'data' and 'weight' differ"):
        estimated(TABLE.sort_values("n"), weights=TABLE.n)
    with pytest.raises(mk.ModelError, match="indexes of 'demand' and 'action' differ"):
        estimated(dict(TABLE) | {"action": TABLE.action.sort_values()})


def test_a_field_of_the_state_never_stands_for_the_action():
    habit = mk.Model(lambda s: [0, 1], lambda s, a: [(1, a, 0)], start=0, fields=["choice"], discount=0)
    data = {"choice": [0, 0, 1, 1], "decision": [0, 1, 1, 1]}
    assert mk.estimate(habit, data, lambda s, a: a).coefficients == pytest.approx(np.log(3))
    with pytest.raises(mk.ModelError, match="no column 'action'"):
        mk.estimate(habit, {"choice": data["choice"]}, lambda s, a: a)


def test_a_header_with_one_known_name_says_what_it_lacks(tmp_path):
    pd.DataFrame(panel()).rename(columns={"action": "replaced"}).to_csv(tmp_path / "a.csv")
    with pytest.raises(mk.ModelError, match=r"no column 'action' for the action; it has .*'replaced'"):
        mk.estimate(BUS, tmp_path / "a.csv", FEATURES)


def test_spaces_in_and_between_names_shift_no_column(tmp_path):
    (tmp_path / "a.txt").write_text("bus id mileage action flag\n7 0 1 1\n7 1 0 1\n7 1 1 0\n7 0 0 0\n")
    with pytest.raises(mk.ModelError, match="no header"):
        mk.estimate(BUS, tmp_path / "a.txt", lambda s, a: a)


def test_features_from_rows_of_a_frame_keep_their_names():
    found = mk.estimate(SHOP, TABLE, lambda s, a: pd.Series(features(s, a)).sort_values(), weights="n")
    assert found.parameters == pytest.approx(estimated(TABLE).parameters)
