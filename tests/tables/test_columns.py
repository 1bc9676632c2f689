"""Columns and cells that must not change the problem in silence."""

import numpy as np
import polars as pl
import pytest

import mdpkit as mk

ROWS = {"state": [0, 0], "action": [0, 0], "next_state": [0, 0], "probability": [0.5, 0.5], "reward": [1, 3]}
LOG = {name: column for name, column in ROWS.items() if name != "probability"}


@pytest.mark.parametrize(
    "name",
    ["delay", "sojourn_time", "Mean holding time (h)", "intensity", "rate_per_day", "durationMs"],
)
def test_rates_and_durations_are_not_ignored(name):
    for build, table in ((mk.from_table, ROWS), (mk.from_log, LOG)):
        with pytest.raises(mk.ModelError, match="every step of a model takes the same time"):
            build(table | {name: [2, 5]}, discount=0.5)
        assert build(table | {name: [2, 5]}, discount=0.5, columns={"ignore": name}).payoffs.tolist() == [2]


@pytest.mark.parametrize("name", ["strategy", "heart_rate", "operate", "timestamp"])
def test_names_that_only_resemble_them_are_ignored(name):
    assert mk.from_table(ROWS | {name: [2, 5]}, discount=0.5).payoffs.tolist() == [2]


def test_rates_are_never_advised_to_be_normalized():
    for table in (LOG | {"intensity": [2, 5]}, LOG | {"probability": [2, 5]}):
        report = mk.check(table)
        assert not report.ok
        assert "rate" in repr(report)
        assert "rescale with normalize" not in repr(report)


def test_a_probability_rounded_below_zero_is_zero(tmp_path):
    (path := tmp_path / "m.csv").write_text("s,a,to,p,r\n0,0,0,-1.7e-16,-inf\n0,0,1,1,4\n1,0,1,1,0\n")
    assert mk.check(path).ok
    assert mk.solve(mk.load(path, discount=0.5)).value == pytest.approx([4, 0], abs=1e-6)


def test_an_arrow_stream_is_a_table():
    class Stream:
        def __arrow_c_stream__(self, requested_schema=None):
            return pl.DataFrame(ROWS).__arrow_c_stream__(requested_schema)

    assert mk.from_table(Stream(), discount=0.5).payoffs.tolist() == [2]


def test_returned_types_complete_only_their_public_names():
    estimate, report = mk.from_log(LOG, discount=0.5), mk.check(ROWS)
    assert (type(estimate), type(report)) == (mk.Estimate, mk.Report)
    assert {"counts", "unknown_states"} <= set(dir(estimate))
    assert "row_survey" not in dir(estimate)
    assert {"ok", "to_dict"} <= set(dir(report))


def test_a_time_for_each_state_is_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="every step takes the same time"):
        mk.from_table(ROWS | {"state": [0, 1], "probability": [1, 1], "time": [2, 5]}, discount=0.5)


@pytest.mark.parametrize(
    "states", [[0.3, 0.1 + 0.2], [("a", 0.3), ("a", 0.1 + 0.2)], np.array([0.3, 0.30000004], np.float32)]
)
def test_near_twins_are_refused(states):
    with pytest.raises(mk.ModelError, match="differ only by the rounding"):
        mk.from_table(ROWS | {"state": states, "next_state": states, "probability": [1, 1]}, discount=0.5)
