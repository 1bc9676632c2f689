"""Tables in every format, MDPSolver's two files, and columns with other names or meanings."""

import datetime
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import mdpkit as mk
from mdpkit.io.tables.policies import read_policy
from mdpkit.io.tables.transitions import is_log, read_log
from mdpkit.tables.encoding import factorized

HEADER = ["state", "action", "next_state", "probability", "reward"]
ROWS = [["Usé", "run", "Usé", 1 / 3, 6], ["Usé", "run", "New", 2 / 3, 0], ["New", "run", "Usé", 1, 3]]
EXPECTED = [4.5, 5.25]  # at discount 0.5
FRAME = pl.DataFrame(ROWS, HEADER, orient="row")
FORMATS = [".csv", ".tsv", ".xlsx", ".parquet", ".arrow"]


def values(path, **options):
    return mk.solve(mk.load(path, discount=0.5, **options), tol=1e-12).value


def written(path, text):
    path.write_text(text, "utf-8")
    return path


def changed(row, column, cell):
    return [HEADER, *([cell if (i, j) == (row, column) else x for j, x in enumerate(r)] for i, r in enumerate(ROWS))]


@pytest.fixture
def book(tmp_path):
    def book(rows=None, **sheets):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for name, cells in (sheets or {"Model": rows}).items():
            sheet = workbook.create_sheet(name)
            for row in cells:
                sheet.append(row)
        workbook.save(path := tmp_path / "m[1].xlsx")
        return path

    return book


SHEETS = {
    "clean": [HEADER, *ROWS],
    "title and blank rows": [[], ["A state, an action"], [], HEADER, [], ROWS[0], [" "], *ROWS[1:]],
    "away from the corner": [[None, None, *row] for row in [[], HEADER, *ROWS]],
    "padding": [[f" {x} " if isinstance(x, str) else x for x in row] for row in [HEADER, *ROWS]],
    "a fraction": changed(0, 3, "1/3"),
    "a percentage": changed(2, 3, "100 %"),
    "numbers as text": [[str(x) for x in row] for row in [HEADER, *ROWS]],
    "a decimal comma as text": changed(0, 4, "6,0"),
    "notes": [[*HEADER, "note"], [*ROWS[0], datetime.date(2024, 1, 3)], [*ROWS[1], "#REF!"], ROWS[2]],
}


@pytest.mark.parametrize("rows", SHEETS.values(), ids=SHEETS)
def test_sheets_give_the_clean_result(book, rows):
    assert_allclose(values(book(rows)), EXPECTED, rtol=1e-12)


def test_a_sheet_keeps_every_digit_and_never_doubts_a_number(book):
    mdp = mk.load(book([HEADER, [7, 0, "7", 1, 1e-12], [7, 1, 7, 1, 1.234], [7, 2, 7, 1, "0,5"]]), discount=0)
    assert (mdp.states.tolist(), mdp.payoffs.tolist()) == ([7], [1e-12, 1.234, 0.5])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[], ["Title"], *changed(1, 3, datetime.date(2024, 3, 2))], "'Model', row 5: the probability is a date"),
        (changed(2, 0, datetime.date(2024, 1, 2)), "row 4: the state is a date.*2024-01-02"),
        (changed(1, 4, "#DIV/0!"), "row 3: the reward in cell E3 is the error value #DIV/0!"),
        (changed(1, 4, True), "row 3: the reward is 'true'"),
        (changed(1, 4, "1,200"), "row 3: the comma in 1,200"),
        (changed(1, 3, 0.5), "sheet 'Model', row 2: .*sum to 0.83"),
        ([HEADER[:4], *ROWS], "sheet 'Model', row 1: .*no column for the reward"),
        ([HEADER], "no rows"),
        ([], "found no header"),
    ],
)
def test_a_sheet_s_refusals_name_the_row(book, rows, message):
    with pytest.raises(mk.ModelError, match=message):
        values(book(rows))


def test_sheets_are_chosen_only_if_there_is_no_doubt(book):
    policy = [["state", "action"], ["New", "run"]]
    assert_allclose(values(book(Empty=[], Policy=policy, Model=[HEADER, *ROWS])), EXPECTED)
    path = book(Low=[HEADER, [0, 0, 0, 1, 1]], High=[HEADER, [0, 0, 0, 1, 4]])
    assert_allclose(values(path, sheet="High"), [8])
    with pytest.raises(mk.ModelError, match=r"'Low', 'High'.*sheet="):
        values(path)
    with pytest.raises(mk.ModelError, match=r"no sheet 'Mid'.*'Low', 'High'"):
        values(path, sheet="Mid")


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".arr", ".feather", ".ipc"])
def test_typed_files(tmp_path, suffix):
    frame = FRAME.with_columns(pl.col("state").cast(pl.Categorical), probability=pl.Series(["1/3", "2/3", "100%"]))
    (frame.write_parquet if suffix == ".parquet" else frame.write_ipc)(path := tmp_path / f"m[1]{suffix}")
    assert_allclose(values(path), EXPECTED)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".arrow"])
def test_damaged_and_absent_files(tmp_path, suffix):
    with pytest.raises(mk.ModelError, match="No such file"):
        values(path := tmp_path / f"m{suffix}")
    mk.save(mk.from_table(FRAME, discount=0.5), path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(mk.ModelError, match="damaged"):
        values(path)


@pytest.mark.parametrize("option", [{"sheet": "A"}, {"layout": "sas"}, {"constants": {"N": 1}}])
def test_options_that_do_not_apply_are_refused(tmp_path, option):
    for path in (tmp_path / "m.csv", tmp_path / "m.npz"):
        mk.save(mk.from_table(FRAME, discount=0.5), path)
        with pytest.raises(mk.ModelError, match=f"{next(iter(option))}= does not apply"):
            values(path, **option)


def test_columns_name_the_roles(tmp_path):
    german = dict(zip(HEADER, ["Zustand", "Aktion", "Folge Zustand", "Wkt", "Ertrag"], strict=True))
    frame = FRAME.rename(german).with_columns(state=pl.lit("Texas"), cost=9)
    frame.write_csv(path := tmp_path / "m.csv")
    assert_allclose(values(path, columns=german), EXPECTED)
    assert_allclose(
        mk.solve(mk.from_table(pd.DataFrame(frame.to_dict(as_series=False)), discount=0.5, columns=german)).value,
        EXPECTED,
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"state": "Zustand"}, "no column 'Zustand', which columns= gives for the state; it has 'state'"),
        ({"Zustand": "state"}, "Did you mean {'state': 'Zustand'}"),
        ({"state": "x", "action": "X"}, "two roles"),
        (["state"], "Give {role: name}"),
    ],
)
def test_bad_columns(columns, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.from_table(FRAME, discount=0.5, columns=columns)


TRANSITIONS = np.array([[0, 0, 0, 0.5], [0, 0, 1, 0.5], [1, 0, 1, 1], [0, 1, 1, 1]])
REWARDS = np.array([[1, 0, -1], [0, 0, 5], [0, 1, 10]])
PAIRS = {
    "npy": lambda path, rows, header: np.save(path, rows),
    "header.csv": lambda path, rows, header: np.savetxt(path, rows, "%g", ",", header=header, comments=""),
    "unknown.csv": lambda path, rows, header: np.savetxt(path, rows, "%g", ",", header=header.replace("t", "x")),
    "pandas.csv": lambda path, rows, header: pd.DataFrame(rows).to_csv(path, index=False),
    "bare.csv": lambda path, rows, header: np.savetxt(path, rows, "%g", ",", encoding="utf-8-sig"),
    "savetxt.txt": lambda path, rows, header: np.savetxt(path, rows),
}


def pair(folder, kind="bare.csv", rewards=REWARDS):
    paths = folder / f"t.{kind}", folder / f"r.{kind}"
    PAIRS[kind](paths[0], TRANSITIONS, "stateFrom,action,stateTo,probability")
    PAIRS[kind](paths[1], np.array(rewards), "state,action,reward")
    return paths


@pytest.mark.parametrize("kind", PAIRS)
def test_mdpsolver_s_files(tmp_path, kind):
    transitions, payoffs = pair(tmp_path, kind)
    mdp = mk.load(transitions, rewards=payoffs, discount=0.5)
    assert (mdp.states.tolist(), mdp.pair_actions.tolist(), mdp.payoffs.tolist()) == ([0, 1], [0, 1, 0], [5, 10, -1])
    assert_allclose(mk.solve(mdp).value, [9, -2], atol=1e-6)
    with pytest.raises(mk.ModelError, match="rewards= or costs="):
        values(transitions)


@pytest.mark.parametrize(
    "text",
    ["state,reward\n1,-1\n0,5\n", "0,5\n1,-1\n", "0;5,0\n1;-1\n", "0,1\n0,5\n1,-1\n", "reward\n5\n-1\n", "0\n5\n-1\n"],
)
def test_a_second_file_with_a_reward_for_each_state(tmp_path, text):
    transitions, payoffs = pair(tmp_path)
    assert mk.load(transitions, rewards=written(payoffs, text), discount=0.5).payoffs.tolist() == [5, 5, -1]


def test_a_bare_column_of_rewards_must_fit(tmp_path):
    transitions, payoffs = pair(tmp_path, "npy", [5, -1])
    assert mk.load(transitions, rewards=payoffs, discount=0.5).payoffs.tolist() == [5, 5, -1]
    with pytest.raises(mk.ModelError, match="3 payoffs do not name their states"):
        values(transitions, rewards=pair(tmp_path, "npy", [5, 10, -1])[1])
    with pytest.raises(mk.ModelError, match="no header"):
        values(transitions, rewards=written(tmp_path / "r.csv", "Zustand,x,y,reward\n1,a,b,-1\n0,a,b,5\n"))
    with pytest.raises(mk.ModelError, match="name the file in costs="):
        values(transitions, rewards=written(tmp_path / "c.csv", "state,cost\n0,5\n1,1\n"))


def test_a_first_row_of_0_1_2_can_be_data(tmp_path):
    transitions, payoffs = pair(tmp_path, rewards=[[0, 1, 2], [0, 0, 5], [1, 0, -1]])
    assert mk.load(transitions, rewards=payoffs, discount=0.5).payoffs.tolist() == [5, 2, -1]


@pytest.mark.parametrize("suffix", [".arrow", ".arrows"])
def test_arrow_s_stream_format(tmp_path, suffix):
    FRAME.write_ipc_stream(path := tmp_path / f"m{suffix}")
    assert_allclose(values(path), EXPECTED)


@pytest.mark.parametrize("cell", ["NaN", "-inf"])
def test_a_log_s_bad_payoff_is_named_by_its_line(tmp_path, cell):
    with pytest.raises(mk.ModelError, match=f"log.csv, line 3: the reward is {cell.lower()}"):
        read_log(written(tmp_path / "log.csv", f"s,a,to,r\n0,0,0,1\n0,0,0,{cell}\n"))


def test_a_second_file_of_costs_or_with_named_columns(tmp_path):
    transitions, payoffs = pair(tmp_path)
    assert_allclose(values(transitions, costs=payoffs), [6, -2])
    FRAME.drop("reward").write_csv(transitions)
    written(payoffs, "reward;action;state\n3;run;New\n2,0;run;Usé\n")
    assert_allclose(values(transitions, rewards=payoffs), EXPECTED)
    with pytest.raises(mk.ModelError, match="name the file in rewards="):
        values(transitions, costs=payoffs)
    FRAME.write_csv(transitions)
    with pytest.raises(mk.ModelError, match="column 'reward', which does not belong"):
        values(transitions, rewards=payoffs)


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (REWARDS[:2], r"t.bare.csv, line 4: state 0, action 1: .*r.bare.csv has no reward"),
        ([*REWARDS, [0, 0, 5]], "r.bare.csv, line 4: .*second reward"),
        ([*REWARDS, [1, 1, 5]], "line 4: state 1, action 1: this pair has no transitions"),
        ([*REWARDS[:2], [0, 1, np.nan]], "r.bare.csv, line 3: .*reward is nan"),
    ],
)
def test_the_second_file_must_match_the_first(tmp_path, rewards, message):
    transitions, payoffs = pair(tmp_path, rewards=rewards)
    with pytest.raises(mk.ModelError, match=message):
        values(transitions, rewards=payoffs)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("name", "scale"), [("Szenario", 1), ("period", 1), ("scenario_id", 30)])
def test_versions_are_never_averaged(tmp_path, name, scale, normalize):
    frame = pl.concat(FRAME.with_columns(pl.col("probability") * scale, pl.lit(i).alias(name)) for i in (1, 2))
    frame.write_csv(path := tmp_path / "m.csv")
    with pytest.raises(mk.ModelError, match=f"line 5: a second '{name}' begins"):
        values(path, normalize=normalize)
    with pytest.raises(mk.ModelError, match="Row 3: a second"):
        mk.from_table(pd.DataFrame(frame.to_dict(as_series=False)), discount=0.5, normalize=normalize)
    assert_allclose(values(path, normalize=True, columns={"ignore": name}), EXPECTED)


def test_columns_that_only_describe_rows_are_ignored():
    counts = FRAME.with_columns(probability=pl.Series([10, 20, 5]), outcome=pl.Series(["stay", "fix", "wear"]))
    frame = counts.with_columns(scenario=1, discount=0.5, note=pl.Series(["a", None, "a"])).with_row_index("id")
    assert_allclose(mk.solve(mk.from_table(frame, discount=0.5, normalize=True)).value, EXPECTED)


def test_columns_that_may_matter_are_not_passed_over():
    with pytest.raises(mk.ModelError, match="Row 2: the column 'Discount' changes"):
        mk.from_table(FRAME.with_columns(Discount=pl.Series([0.5, 0.5, 0.9])), discount=0.5)
    with pytest.warns(UserWarning, match="says 0.9, but the discount is 0.5"):
        mk.from_table(FRAME.with_columns(gamma=0.9), discount=0.5)
    with pytest.warns(UserWarning, match="Row 1: the column 'stage' is ignored"):
        mk.from_table(FRAME.with_columns(stage=pl.Series([1, 2, 1])), discount=0.5)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["1", "0"], [0, 1]),
        (["1", "01"], ["1", "01"]),
        (["1", "+1"], ["1", "+1"]),
        (["0", "-0"], ["0", "-0"]),
        (["5", "-3"], [-3, 5]),
        (["5", " 3 "], [3, 5]),
        (["5", "3.0"], [3, 5]),
        (["1", "1e3"], ["1", "1e3"]),
        (["4000000000", "1"], [1, 4_000_000_000]),
        (["1", "9" * 19], ["1", "9" * 19]),
        (["(0, 1)", "(1, 1)"], ["(0, 1)", "(1, 1)"]),
    ],
)
def test_one_late_cell_decides_the_labels_type(tmp_path, cells, labels):
    rows = [f'"{cells[0]}",{i},"{cells[0]}",1,1\n' for i in range(300)] + [f'"{cells[1]}",0,"{cells[1]}",1,1\n']
    assert mk.load(written(tmp_path / "m.csv", "s,a,to,p,r\n" + "".join(rows)), discount=0).states.tolist() == labels


@pytest.mark.parametrize("label", ["{}", "state number {}"])
def test_a_large_shuffled_file_is_the_same_model(tmp_path, label):
    mdp = mk.gallery.random(6000, 4, 5, discount=0.5)
    frame = mdp.to_frame().with_columns(pl.format(label, name).alias(name) for name in ("state", "next_state"))
    frame.sample(fraction=1, shuffle=True, seed=0).write_csv(path := tmp_path / "m.csv")
    loaded = mk.load(path, discount=0.5)
    numbers = [int(str(state).split()[-1]) for state in loaded.states]
    assert_allclose(mk.solve(loaded, tol=1e-10).value, mk.solve(mdp, tol=1e-10).value[numbers], atol=1e-9)


def test_colliding_hashes_do_not_merge_labels(monkeypatch):
    real = pl.Series.hash
    monkeypatch.setattr(pl.Series, "hash", lambda self, seed: real(self, seed) * min(seed, 1))
    distinct, codes = factorized(pl.Series(["b", "a", None, "b"]))
    assert (distinct.to_list(), codes.tolist()) == (["b", "a", None], [0, 1, 2, 0])


def transitions_of(mdp):
    return {row[:3]: pytest.approx(row[3:], rel=1e-14) for row in mdp.to_frame().iter_rows()}


WORDS = st.from_regex(r"[=+@-]?[a-zé][a-z0-9,;\"' \n]{0,5}[a-z]", fullmatch=True)
LABELS = st.one_of(st.lists(kind, min_size=1, max_size=4, unique=True) for kind in (WORDS, st.integers(-9, 10**17)))


@pytest.mark.parametrize("suffix", FORMATS)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(states=LABELS, actions=LABELS, seed=st.integers(0, 100))
def test_a_saved_model_loads_back(tmp_path_factory, suffix, states, actions, seed):
    rng, shape = np.random.default_rng(seed), (len(states), len(actions))
    P, costs = rng.dirichlet(np.ones(len(states)), shape), rng.normal(size=shape) * 10.0 ** rng.integers(-12, 12)
    mdp = mk.from_arrays(P, costs=costs, discount=0.5, layout="sas", states=states, actions=actions)
    mk.save(mdp, path := tmp_path_factory.mktemp("saved") / f"m{suffix}")
    loaded = mk.load(path, discount=0.5)
    assert loaded.sense == "min"
    assert {row[:3]: row[3:] for row in loaded.to_frame().iter_rows()} == transitions_of(mdp)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".arrow"])
def test_tuples_load_back(tmp_path, suffix):
    states = [(0, -1), (2, 3)]
    rows = {"s": states, "a": [(1,), (1,)], "to": states[::-1], "p": [1, 1], "r": [1, 2]}
    mk.save(mk.from_table(rows, discount=0.5), path := tmp_path / f"m{suffix}")
    mdp = mk.load(path, discount=0.5, start="(2, 3)")
    assert (mdp.states.tolist(), mdp.pair_actions.tolist(), mdp.start.tolist()) == (states, [(1,), (1,)], [0, 1])


@pytest.mark.parametrize("suffix", FORMATS)
def test_policies_in_every_format(tmp_path, suffix):
    rows = {"s": ["=a", "=a", "b"], "a": [0.5, 1.0, 0.5], "to": ["b"] * 3, "p": [1] * 3, "r": [0, 1, 0]}
    mdp = mk.from_table(rows, discount=0.5)
    mk.save(mk.solve(mdp), path := tmp_path / f"policy{suffix}")
    assert read_policy(path, mdp) == {"=a": {1.0: 1}, "b": {0.5: 1}}


def test_logs_in_every_format(tmp_path, book):
    log = {
        "state": [0, 1],
        "action": ["go", "go"],
        "next_state": [1, 2],
        "reward": [0.5, 2],
        "terminated": [False, True],
    }
    frame = pl.DataFrame(log, strict=False)
    frame.write_csv(tmp_path / "log.csv")
    frame.write_parquet(tmp_path / "log.parquet")
    FRAME.write_parquet(tmp_path / "m.parquet")
    for path in (tmp_path / "log.csv", tmp_path / "log.parquet", book([frame.columns, *frame.rows()])):
        assert is_log(path)
        assert read_log(path) == log
    assert not any(map(is_log, (tmp_path / "m.parquet", book([HEADER, *ROWS]), tmp_path / "absent.xlsx")))


def test_a_csv_needs_no_other_reader(tmp_path):
    FRAME.write_csv(path := tmp_path / "m.csv")
    code = "import sys, mdpkit; mdpkit.load(sys.argv[1], discount=1); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    assert not set(modules.split()) & {"fastexcel", "pyarrow", "pandas", "scipy.sparse", "stormpy"}
