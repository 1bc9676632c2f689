"""Files as people save and type them."""

import csv

import polars as pl
import pytest
from numpy.testing import assert_allclose

import mdpkit as mk

CLEAN = """state,action,next_state,probability,reward
Usé,run,Usé,0.75,1200.5
Usé,run,New,0.25,-2
New,run,Usé,1,3
"""
EXPECTED = [900.25 / 0.5625, 3 + 900.25 / 1.125]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        path = tmp_path / "m[1].csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return mk.load(path, discount=0.5, **options)

    return load


VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "semicolons and points": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n , ,,,\n"),
    "title": 'The "state, action" table for 5" pipes\n,,,\n' + CLEAN,
    "padding": CLEAN.replace(",", " , ").replace(" run ", ' "run" '),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "a note off to the side": CLEAN.replace("-2", "-2,,check this"),
    "an accent typed two ways": CLEAN.replace("New,run,Usé", "New,run,Use\u0301"),
    "header case": CLEAN.replace("state,action,next_state", "STATE,Action,Next State"),
    "other names": CLEAN.replace("state,action,next_state,probability", '"idstatefrom",idaction,idstateto,p'),
    "other order": "".join(",".join(["note", *line.split(",")[::-1]]) + "\n" for line in CLEAN.splitlines()),
    "fractions and percentages": CLEAN.replace("0.75", "3/4").replace("0.25", "25 %"),
    "a total": CLEAN + "\nTotal,,,2,1201.5\n",
    "subtotals": CLEAN.replace("New,run", ",Subtotal:,,1,1198.5\nNew,run"),
    "money": CLEAN.replace("1200.5", '"$1,200.50"').replace("-2", "(2)"),
    "grouped with decimal commas": SEMICOLONS.replace("1200,5", "1.200,5").replace("-2", "−2"),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_variants_give_the_clean_result(load, text):
    solution = mk.solve(load(text))
    assert solution.mdp.states.tolist() == ["Usé", "New"]
    assert solution.policy.tolist() == ["run", "run"]
    assert_allclose(solution.value, EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no header"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.replace("probability", "chance"), "line 1: .*no column for the probability"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("Title\n\n" + CLEAN.replace("0.25", "0.24"), "line 4: state 'Usé', action 'run': .*sum to 0.99"),
        (CLEAN.replace("0.25", "-0.25"), "line 3: .*is -0.25"),
        (CLEAN.replace("0.25", "nan"), "line 3: .*going to 'New' is nan"),
        (CLEAN.replace("-2", "nan"), "line 3: .*reward is nan"),
        (CLEAN.replace("-2", "n/a"), "line 3: the reward is 'n/a'"),
        (CLEAN.replace("reward\n", "reward\n,,,-,EUR\n"), "line 2: .*row of units"),
        (CLEAN.replace("reward\n", "reward\nname,name,name,0-1,[1000 $]\n"), "line 2: .*row of units"),
        (CLEAN + "Total,run,,1,3\n", "line 5: the next_state is missing"),
        (CLEAN.replace("0.25", "1/0"), "line 3: the probability is '1/0'"),
        (CLEAN.replace(",3", ","), "line 4: the reward is missing"),
        (CLEAN.replace(",3", ",").replace("run", '"r\nun"', 2), "line 6: the reward is missing"),
        (CLEAN.replace("0.25", "0,25"), "line 3: more cells"),
        (CLEAN.replace("New,run", 'New,5" run'), "line 4: a quotation mark"),
        (SEMICOLONS.replace("1200,5", "1.200"), "line 2: the point in 1.200 could mark decimals or thousands"),
        (SEMICOLONS.replace("0,25", "0.25"), "line 3: 0.25 has another decimal mark"),
        ('s,a,to,p,r,note\n0,0,0,1,1,"\n0,1,0,1,7,ok\n0,2,0,1,2,"\n', "line 2: a quotation mark opens a cell"),
        (CLEAN.replace("run,New", "run,Nwe"), "line 3: .*Did you mean 'New'"),
        (CLEAN + "new,sell,Usé,1,9\n", "line 5: state 'new' looks like 'New'"),
        (CLEAN.replace("run,New", "Run,New"), "line 3: action 'Run' looks like 'run'"),
        ("s,a,idoutcome,s_next,p,r\n0,0,0,0,1,1\n0,0,1,0,1,2\n", "line 3: a second outcome"),
    ],
)
def test_refusals_name_the_cause(load, text, message):
    with pytest.raises(mk.ModelError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [(["10", "9.0"], [9, 10]), (["007", "7"], ["007", "7"]), (["NA", "null"], ["NA", "null"]), ("aA", ["a", "A"])],
)
def test_labels_are_numbers_only_if_nothing_is_lost(load, cells, labels):
    mdp = load("s,a,to,p,r\n" + "".join(f"{cell},0,{cell},1,1\n" for cell in cells), terminal=[cells[0]])
    assert mdp.states.tolist() == labels
    assert mdp.n_pairs == 1


def test_missing_pieces(tmp_path):
    with pytest.raises(mk.ModelError, match="No such file"):
        mk.load(tmp_path / "absent.csv", discount=0.5)
    with pytest.raises(mk.ModelError, match="discount="):
        mk.load(tmp_path / "absent.csv")
    with pytest.raises(mk.ModelError, match=r"one of \.csv"):
        mk.load(tmp_path / "model.doc", discount=0.5)


def test_saved_values_are_exact_and_labels_stay_text(tmp_path):
    labels = ["=1+1", "@x", "-A1", "-1.5", 'é,"q"']
    rows = {"state": labels, "action": ["+go"] * 5, "next_state": labels, "p": [1] * 5, "reward": [-1 / 3] * 5}
    solution = mk.solve(mk.from_table(rows, discount=0.9))
    mk.save(solution, tmp_path / "out.csv")
    saved = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["state"] for row in saved] == ["'=1+1", "'@x", "'-A1", "-1.5", 'é,"q"']
    assert saved[0]["action"] == "'+go"
    assert [float(row["lower"]) for row in saved] == solution.lower.tolist()


def test_a_failed_save_keeps_the_old_file(tmp_path, load, monkeypatch):
    def fail(_, path, **__):
        path.write_text("half")
        raise OSError("disk full")

    solution, out = mk.solve(load(CLEAN)), tmp_path / "out.csv"
    out.write_text("old")
    monkeypatch.setattr(pl.DataFrame, "write_csv", fail)
    with pytest.raises(OSError, match="disk full"):
        mk.save(solution, out)
    assert out.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
