"""`check` lists every problem, in the words of `load`."""

import json

import numpy as np
import polars as pl
import pytest

import mdpkit as mk
from mdpkit.io.checking.check import check

GOOD = """state,action,next_state,probability,cost
New,run,New,0.7,0
New,run,Worn,0.3,0
Worn,run,Worn,0.6,10
Worn,run,Broken,0.4,60
Worn,service,New,0.8,35
Worn,service,Worn,0.2,35
Broken,replace,New,1,150
Broken,sell,New,1,100
Spare,fit,New,1,5
"""
SLIPS = {
    "unreadable cells": ("0.7,0", "most,0", 2),
    "missing cells": ("0.6,10", ",10", 4),
    "next states without rows": ("run,Broken", "run,Brokn", 5),
    "bad sums": ("0.8,35", "0.7,35", 6),
    "bad probabilities": ("1,150", "-1,150", 8),
    "bad payoffs": ("1,100", "1,nan", 9),
    "misspellings": ("Spare", "worn", 10),
}


@pytest.fixture
def file(tmp_path):
    def file(text):
        (path := tmp_path / "m.csv").write_text(text)
        return path

    return file


def counts(report):
    return {problems.kind: problems.count for problems in report.problems}


def test_all_problems_at_once_in_the_words_of_load(file):
    text, refusals = GOOD, {}
    for kind, (good, bad, line) in SLIPS.items():
        text = text.replace(good, bad)
        with pytest.raises(mk.ModelError, match=f"line {line}:") as refusal:
            mk.load(file(GOOD.replace(good, bad)), discount=0.9)
        refusals[kind] = [str(refusal.value)]
    report = check(file(text))
    assert not report.ok
    assert {problems.kind: problems.messages for problems in report.problems} == refusals
    assert str(report).startswith("7 problems found.")
    assert json.loads(json.dumps(report.to_dict()))["problems"][0]["count"] == 1


def test_a_good_model_in_every_form(file, tmp_path):
    mdp = mk.load(path := file(GOOD), discount=0.9)
    mk.save(mdp, tmp_path / "m.npz")
    for source in (path, str(path), pl.read_csv(path), mdp, tmp_path / "m.npz"):
        report = check(source)
        assert (report.ok, report.n_states, report.n_pairs, report.n_transitions) == (True, 4, 6, 9)
        assert report.notes == ["1 state cannot be reached from any other: 'Spare'."]
        assert check(source, start="Spare").notes == []
    assert check(path, start="Worn", terminal="Worn").notes == [
        "3 states cannot be reached from the start: 'New', 'Broken', 'Spare'."
    ]


def test_the_stored_size_is_near_that_of_the_arrays():
    mdp = mk.gallery.random(2000)
    arrays = (*mdp.rows, mdp.reward, mdp.action_code, mdp.first_pair, mdp.terminal_reward)
    assert check(mdp).bytes_to_store == pytest.approx(sum(array.nbytes for array in arrays), rel=0.05)


def test_long_lists_are_cut_and_counted(file):
    report = check(file("s,a,to,p,r\n" + "".join(f"{i},0,{i},0.5,x\n" for i in range(25))))
    assert counts(report) == {"unreadable cells": 25, "bad sums": 25}
    assert str(report).count("and 15 more") == 2
    assert check(file("s,a,to,p,r\n0,0,0,0.5,1\n"), normalize=True).ok


@pytest.mark.parametrize("form", [dict, pl.DataFrame])
def test_rows_keep_their_numbers_past_missing_labels(form):
    rows = {"s": [None, 0, 0, 1], "a": [0, 0, 0, 0], "to": [0, None, 1, 1], "p": [1.0, 0.5, 0.5, 0.9], "r": [0] * 4}
    report = check(form(rows | {"note": list("abcd")}))
    assert counts(report) == {"missing cells": 2, "bad sums": 1}
    assert report.problems[1].messages[0].startswith("Row 3: state 1")
    assert "not read: 'note'" in report.notes[0]


def test_text_labels_may_be_missing_too(file):
    report = check(file(GOOD.replace("Spare,fit", "Spare,").replace("sell,New", "sell,")))
    assert counts(report) == {"missing cells": 2}


def test_what_stops_the_reading_is_a_problem(file, tmp_path):
    assert "No such file" in check(tmp_path / "absent.csv").problems[0].messages[0]
    assert counts(check(file(GOOD), layout="sas")) == {"unreadable input": 1}
    report = check(file(GOOD.replace("0.7", "0.6")), discount=95, terminal="Brokn")
    assert counts(report) == {"bad options": 2, "bad sums": 1}
    assert counts(check(file(GOOD.replace("1,5", "1,inf")))) == {"states without actions": 1}
    with pytest.raises(TypeError, match="unexpected keyword argument 'sheets'"):
        check(file(GOOD), sheets="A")


def test_both_of_mdpsolver_s_files_are_checked(tmp_path):
    np.save(tmp_path / "t.npy", [[0, 0, 0, 0.9], [0, 1, 0, 1]])
    (tmp_path / "r.csv").write_text("0,0,1\n0,0,2\nx,0,2\n")
    assert counts(check(tmp_path / "t.npy", rewards=tmp_path / "r.csv")) == dict.fromkeys(
        ["bad sums", "missing payoffs", "payoffs given twice", "payoffs without transitions"], 1
    )


def walk(state, action):
    yield 0.5 if state in (2, 5) else 1.0, min(state + 1, 9), 1 / (state - 7)


def test_a_model_s_faulty_states():
    report = check(mk.Model(lambda state: [0], walk, start=0, discount=0.9))
    assert [message[:7] for message in report.problems[0].messages] == ["State 2", "State 5", "State 7"]
    assert "ZeroDivisionError" in report.problems[0].messages[2]


def step(state, action):
    yield 1.0, state + 1, 0.0


def test_a_grid_s_edges_and_strays():
    report = check(mk.Model(lambda state: [0], step, grid=5, start=2, discount=0.9))
    assert (report.complete, report.n_states, counts(report)) == (True, 5, {"faulty states": 1})
    assert report.notes == ["2 states cannot be reached from the start: 0, 1."]
    report = check(mk.Model(lambda state: [0, 1], step, grid=10**9, discount=0.9))
    assert (report.complete, report.n_pairs) == (False, 2 * 10**9)
    assert "State 999999999, action 0: the next state 1000000000 is off the grid" in str(report)


def test_an_endless_model_is_searched_within_bounds():
    report = check(mk.Model(lambda state: [0], step, start=0, discount=0.9))
    assert (report.ok, report.complete) == (True, False)
    assert "may have no end" in report.notes[0]
