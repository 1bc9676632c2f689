"""The native file, tables of results, checkpoints, progress and Ctrl-C."""

import enum
import json
import signal
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

import mdpkit as mk
from mdpkit.bellman.storage.stored.operator import StoredOperator
from mdpkit.io.tables.policies import read_policy
from mdpkit.native import archive
from mdpkit.runtime import progress
from tests.oracle import assert_certified, small_models

Place = namedtuple("Place", "row column")
LABELS = {
    "text": ["é", "=1+1", "007", "a,b"],
    "numbers": [3, 7, 4_000_000_000, -1],
    "floats": [0.1, 0.2, 1e-300, np.inf],
    "mixed": [1, "1", None, (1, (2.5, "x"))],
    "named": [Place(0, "a"), Place(0, "b"), Place(1, "a"), Place(1, "b")],
    "sets": [frozenset(), frozenset({1}), frozenset({1, "x"}), True],
}
ARRAYS = ("value", "lower", "upper", "policy")


def labelled(labels):
    rng = np.random.default_rng(0)
    P, costs = rng.dirichlet(np.ones(4), (4, 3)), rng.normal(size=(4, 3))
    terms = {"terminal": {labels[3]: 2.5}, "start": {labels[0]: 0.3, labels[1]: 0.7}}
    return mk.from_arrays(P, costs=costs, discount=0.9, states=labels, actions=labels[:3], **terms)


@pytest.fixture
def through_a_file(tmp_path):
    def trip(thing):
        mk.save(thing, tmp_path / "saved.npz")
        with np.load(tmp_path / "saved.npz", allow_pickle=False) as arrays:
            assert all(arrays[name].dtype != object for name in arrays)
        return mk.load(tmp_path / "saved.npz")

    return trip


def assert_same(one, other, *names):
    for name in names:
        assert np.asarray(getattr(one, name)).tolist() == np.asarray(getattr(other, name)).tolist(), name


@pytest.mark.parametrize("kind", LABELS)
def test_labels_come_back(kind, through_a_file):
    solution = mk.solve(mdp := labelled(LABELS[kind]))
    model, saved = through_a_file(mdp), through_a_file(solution)
    assert_same(mdp, model, "states", "pair_actions", "payoffs", "start", "terminal", "discount", "sense")
    assert list(map(repr, model.states.tolist())) == list(map(repr, mdp.states.tolist()))
    for other in (saved, mk.solve(model)):
        assert_same(solution, other, *ARRAYS, "error_bound", "loss_bound", "converged", "iterations", "start_value")
    assert [saved.action(label) for label in LABELS[kind]] == [solution.action(label) for label in LABELS[kind]]
    assert mk.evaluate(mdp, saved).value == pytest.approx(solution.value)
    assert mk.solve(mdp, initial=saved).iterations == 1


@settings(max_examples=40)
@given(small_models())
def test_a_saved_model_keeps_its_bounds(tmp_path_factory, model):
    mk.save(model.build(), path := tmp_path_factory.mktemp("model") / "model.npz")
    assert_certified(mk.solve(mk.load(path)), model)


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("aim", [{}, {"criterion": "average"}, {"horizon": 30}], ids=str)
def test_results_of_a_model_come_back(aim, store, through_a_file):
    solution = mk.solve(model := mk.gallery.location(), store=store, **aim)
    saved = through_a_file(solution)
    assert_same(solution, saved, *ARRAYS, "criterion", "history", *["gain", "bias"] * ("criterion" in aim))
    assert saved.to_frame().equals(solution.to_frame())
    assert mk.simulate(model, saved, 20, 5, 0).mean == mk.simulate(model, solution, 20, 5, 0).mean
    assert_same(evaluation := mk.evaluate(model, saved), through_a_file(evaluation), *ARRAYS[:3], "horizon")
    with pytest.raises(mk.ModelError, match="does not hold its model's transitions"):
        saved.q()


def test_fits_come_back(through_a_file):
    mdp, cubic = mk.tabulate(mk.gallery.queue(size=60)), mk.features.polynomial(3)
    saved = through_a_file(fit := mk.lralp(mdp, cubic))
    for other in (saved, saved.restore(mdp, cubic)):
        assert_same(fit, other, "coefficients", "offset", "objective", "is_bound", "duals", "value", "policy")
        assert (other.action(7), other.value_of(7)) == (fit.action(7), pytest.approx(fit.value_of(7)))
    assert not saved.restore(mdp.replace(rewards=mdp.payoffs + 1), cubic).is_bound

    model, states = mk.gallery.queue(size=60), np.arange(0, 60, 3)
    saved = through_a_file(fit := mk.lralp(model, cubic, states))
    assert saved.restore(model, cubic).actions_at(range(60)) == fit.actions_at(range(60))
    with pytest.raises(mk.ModelError, match="restore"):
        saved.action(0)
    with pytest.raises(mk.ModelError, match="other values"):
        saved.restore(model, lambda s: (1.0, s, s, s))


def test_files_of_the_first_format_version_open():
    model, solution = (mk.load(Path(__file__).parent / "formats" / f"{name}_1.npz") for name in ("model", "solution"))
    assert (model.states.tolist(), model.discount) == (["New", "Worn", "Failing", "Broken"], 0.95)
    assert solution.start_value == pytest.approx(13300 / 73) == mk.solve(model).start_value
    assert solution.action("Broken") == "replace"
    fit = mk.load(Path(__file__).parent / "formats" / "fit_1.npz").restore(model, np.eye(4))
    assert (fit.value, len(fit.rounds)) == (pytest.approx(solution.value), 2)


def test_files_of_the_second_format_version_open():
    logit, plan = (mk.load(Path(__file__).parent / "formats" / f"{name}_2.npz") for name in ("solution", "plan"))
    assert logit.action("Worn") == pytest.approx({"run": 0.05, "service": 0.95}, abs=0.005)
    shop = mk.gallery.lost_sales(lead=2)
    assert mk.evaluate(shop, plan).start_value == pytest.approx(mk.solve(shop).start_value, rel=0.01)


def test_files_of_the_third_format_version_open():
    folder = Path(__file__).parent / "formats"
    model, solution, run = (mk.load(folder / f"{name}_3.npz") for name in ("model", "solution", "learning"))
    assert model.counts.rows() == [("ill", "rest", 3, True), ("ill", "operate", 1, True)]
    assert solution.action("ill") == "rest"
    assert [solution.estimate, *solution.interval] == pytest.approx([3.1069217, 1.1741861, 6.4194261])
    assert mk.solve(model).interval is not None
    assert (run.action(1.0), run.action(-1.0), run.steps) == (-1, 1, 400)
    plan = mk.load(folder / "plan_3.npz").restore(mk.gallery.lost_sales(lead=2))
    assert [plan.action(state) for state in ((0, 0), (2, 5), (9, 9))] == [5, 6, 0]


def test_files_of_the_fourth_format_version_open():
    plan, season = (mk.load(Path(__file__).parent / "formats" / f"{name}_4.npz") for name in ("solution", "season"))
    assert (plan.horizon, plan.at(1).states.tolist(), plan.final_states.tolist()) == (2, [0, 0.5, 2], [0, 0.5, 2])
    assert (plan.start_value, plan.action(1.0), plan.value_of(1.25, 1)) == (
        pytest.approx(1.8),
        1.0,
        pytest.approx(1.25),
    )
    assert (season.horizon, season.times, season.value_of("on", 3)) == (None, 2, pytest.approx(14 / 3, abs=1e-6))
    assert season.action("on", 1) == {"work": 1.0}


def test_the_names_of_a_states_parts_are_kept(tmp_path):
    model = mk.Model(lambda _: [0], lambda *_: [(1, ("b", 1), 1)], start=("a", 1), fields=["x", "y"], discount=0.5)
    mk.save(mk.solve(model), tmp_path / "saved.npz")
    assert mk.load(tmp_path / "saved.npz").to_frame().columns[:2] == ["x", "y"]


@pytest.mark.parametrize("what", ["model", "solution"])
def test_a_cut_off_or_damaged_file_is_refused_or_unharmed(what, tmp_path):
    mdp, path = labelled(LABELS["text"]), tmp_path / "saved.npz"
    mk.save(mdp if what == "model" else mk.solve(mdp), path)
    whole, expected, rng = path.read_bytes(), mk.load(path).to_frame(), np.random.default_rng(0)
    for length in (0, 3, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(mk.ModelError, match="cut off"):
            mk.load(path)
    for place in rng.integers(len(whole), size=300):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            loaded = mk.load(path)
        except mk.ModelError:
            continue
        assert loaded.to_frame().equals(expected)
        assert getattr(loaded, "mdp", loaded).start.tolist() == mdp.start.tolist()


def test_a_newer_file_and_a_bad_index_are_refused(tmp_path, monkeypatch):
    mk.save(labelled(LABELS["text"]), path := tmp_path / "saved.npz")
    with np.load(path) as file:
        arrays = dict(file)
    np.savez(path, **arrays | {"successor": arrays["successor"] + 4})
    with pytest.raises(mk.ModelError, match="out of range"):
        mk.load(path)
    monkeypatch.setattr(archive, "VERSION", 1)
    with pytest.raises(mk.ModelError, match=r"format version 4.*Upgrade"):
        mk.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "saved.npz").write_bytes(b"old")
    with pytest.raises(mk.ModelError, match="without pickle"):
        mk.save(labelled(list(enum.Enum("Season", "a b c d"))), path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("saved.npz", b"old")]


def test_labels_stay_text_in_tables(tmp_path):
    labels = ["=1+1", "007", "http://example.org", "{=A1}"]
    solution = mk.solve(labelled(labels))
    for suffix in ("xlsx", "parquet", "arrow"):
        mk.save(solution, tmp_path / f"out.{suffix}")
    cells = [row[0] for row in openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows(min_row=2)]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in cells] == [(text, "s", None) for text in labels]
    assert pl.read_parquet(tmp_path / "out.parquet").equals(solution.to_frame())
    assert pl.read_ipc(tmp_path / "out.arrow").equals(solution.to_frame())


def test_a_table_has_a_column_for_each_field(tmp_path):
    mk.save(
        mk.solve(labelled(LABELS["named"])),
        path := tmp_path / "out.csv",
    )
    assert pl.read_csv(path).columns[:4] == ["row", "column", "action_row", "action_column"]


def test_models_and_results_print_as_tables():
    solution = mk.solve(mdp := labelled(["<b>", "\x1b[2J", "c", "d"]))
    assert str(solution).splitlines()[1].split() == ["state", "action", "value"]
    assert str(mdp).endswith("... and 26 more")
    assert "\x1b" not in str(solution) + str(mdp)
    assert "<td>&lt;b&gt;</td>" in solution._repr_html_()


def test_progress_is_shown_only_if_asked(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    mk.solve(mdp := labelled(LABELS["text"]))
    assert capsys.readouterr() == ("", "")
    mk.solve(mdp, tol=1e-7, progress=True)
    assert "iteration 1: error at most" in (shown := capsys.readouterr().err)
    assert "target 1e-07" in shown


def test_ctrl_c_keeps_the_best_answer(monkeypatch, tmp_path):
    mdp, backup, calls = mk.tabulate(mk.gallery.queue(size=200)), StoredOperator.backup, iter(range(5))
    truth = mk.solve(mdp)

    def interrupted(*arguments, **options):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return backup(*arguments, **options)

    monkeypatch.setattr(StoredOperator, "backup", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        mk.solve(mdp, "value", checkpoint=tmp_path / "kept.npz")
    for solution in (caught.value.solution, mk.load(tmp_path / "kept.npz")):
        assert (solution.converged, solution.iterations) == (False, 5)
        assert ((solution.lower <= truth.lower) & (truth.upper <= solution.upper)).all()


def test_a_checkpoint_never_replaces_another_file(tmp_path):
    mdp, path = labelled(LABELS["text"]), tmp_path / "kept.npz"
    for other in (mdp, mk.solve(labelled(LABELS["numbers"]))):
        mk.save(other, path)
        before = path.read_bytes()
        with pytest.raises(mk.ModelError, match="not a checkpoint of this model"):
            mk.solve(mdp, checkpoint=path)
        assert path.read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_solve_killed_at_any_moment_resumes(tmp_path):
    mk.save(mdp := mk.tabulate(mk.gallery.queue(size=3000)).replace(discount=0.99999), tmp_path / "model.npz")
    truth, path, rng = mk.solve(mdp), tmp_path / "kept.npz", np.random.default_rng(0)
    eager = "from mdpkit.exact import checkpoint as w; w._CHECKPOINT_SECONDS, w._CHECKPOINT_SHARE = 0, 1e9"
    command = [sys.executable, "-c", f"{eager}; from mdpkit.cli import main; main()", "solve", "model.npz", "--json"]
    command += ["--checkpoint", "kept.npz"]
    for ending in [signal.SIGKILL] * 5 + [signal.SIGINT]:
        stamp = path.exists() and path.stat().st_mtime_ns
        with subprocess.Popen([*command, "--method", "value"], cwd=tmp_path, stdout=subprocess.PIPE) as process:
            while process.poll() is None and (path.exists() and path.stat().st_mtime_ns) == stamp:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.05))
            process.send_signal(ending)
            printed = process.communicate()[0]
        kept = mk.load(path)
        assert ((kept.lower <= truth.value) & (truth.value <= kept.upper)).all()
    assert (process.returncode, json.loads(printed)["converged"]) == (130, False)
    for most in (truth.iterations + 3, 1):
        result = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
        assert np.abs(result["value"] - truth.value).max() <= result["error_bound"] + truth.error_bound
        assert result["iterations"] <= most
    assert_array_equal(result["policy"], truth.policy)


@pytest.mark.parametrize("aim", [{"horizon": 2}, {"criterion": "average"}], ids=str)
def test_a_field_is_never_overwritten_by_a_column_of_the_result(aim):
    model = mk.Model(lambda s: [0], lambda s, a: [(1, (0, 0), 1.0)], grid=(2, 2), fields="time bias", discount=0.5)
    frame = mk.solve(model, **aim).to_frame()
    assert frame.select(frame.columns[:2]).rows() == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert {"time", "bias"} < set(frame.columns)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize(
    "labels",
    [
        [(0.0, False), (0.5, True), (1e-7, False), (2.0, True)],
        [("1", "a"), ("1", "=b"), ("2", "a"), ("007", "-c")],
        [True, False, "maybe", 2.5],
    ],
    ids=["floats", "text", "mixed"],
)
def test_a_saved_table_is_read_back_as_the_same_policy(labels, suffix, tmp_path):
    solution = mk.solve(mdp := labelled(labels))
    mk.save(solution, path := tmp_path / f"policy.{suffix}")
    assert read_policy(path, mdp) == {state: {solution.action(state): 1} for state in labels[:3]}


@pytest.mark.parametrize("twins", [["go ", "go"], [1, "1"], ["=x", "'=x"]])
def test_a_table_that_cannot_tell_two_labels_apart_is_no_policy(twins, tmp_path):
    mdp = mk.from_pairs([0, 0], twins, [[1], [1]], rewards=[1, 0], discount=0.5)
    mk.save(mk.solve(mdp), tmp_path / "policy.csv")
    with pytest.raises(mk.ModelError, match="cannot tell"):
        read_policy(tmp_path / "policy.csv", mdp)


def test_other_results_can_be_saved(through_a_file, tmp_path):
    mdp = mk.tabulate(mk.gallery.queue(size=20))
    fit = mk.lralp(mdp, mk.features.polynomial(2))
    assert_same(fit, through_a_file(through_a_file(fit)), "coefficients", "policy")
    mk.save(mk.solve_constrained(mdp.replace(start=0), {}), tmp_path / "mixed.csv")
    assert read_policy(tmp_path / "mixed.csv", mdp)[0] == {mk.solve(mdp).action(0): 1}


def test_a_tuple_is_named_as_typed(tmp_path):
    mk.save(mk.tabulate(mk.gallery.location()), path := tmp_path / "model.npz")
    for text in ("2,3", "(2,3)", "(2, 3)"):
        mdp = mk.load(path, start=text)
        assert mdp.states[mdp.start.argmax()].tolist() == [2, 3]
