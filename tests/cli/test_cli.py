import json
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import mdpkit as mk
from mdpkit.cli.app import _as_options

EXAMPLE = Path(__file__).parents[2] / "examples" / "machine.csv"
NEW = 13300 / 73  # the example's first value at discount 0.95


def mdpkit(*arguments, cwd=None):
    command = [sys.executable, "-m", "mdpkit", *map(str, arguments)]
    return without_notice(subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False))


def without_notice(done):
    """Whether a run has to compile depends on the tests before it."""
    done.stderr = "".join(line for line in done.stderr.splitlines(True) if not line.startswith("Compiling, "))
    return done


def test_json_and_out(tmp_path):
    done = mdpkit("solve", EXAMPLE, "--discount", 0.95, "--start", "New", "--json", "--out", tmp_path / "policy.csv")
    result, saved = json.loads(done.stdout), pl.read_csv(tmp_path / "policy.csv")
    assert (done.returncode, done.stderr) == (0, "")
    assert result["lower"][0] <= NEW <= result["upper"][0]
    assert result["start_value"] == pytest.approx(NEW)
    assert saved.columns == ["state", "action", "value", "lower", "upper"]
    assert saved["action"].to_list() == result["policy"] == ["run", "service", "service", "replace"]


def test_terminal_values_and_labels_that_look_like_markup(tmp_path):
    (tmp_path / "m.csv").write_text("s,a,to,p,r\n1,[bold]\x1b[2J,2,1,0\n")
    done = mdpkit("solve", tmp_path / "m.csv", "--discount", 0.9, "--terminal", "2=10")
    assert [line.split() for line in done.stdout.splitlines()[-2:]] == [
        ["1", r"[bold]\x1b[2J", "9.000000"],
        ["2", "(terminal)", "10.000000"],
    ]


def test_a_label_that_the_pipe_cannot_encode_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "m.csv").write_text("s,a,to,p,r\nŁodź,go,Łodź,1,1\n", "utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    done = mdpkit("solve", tmp_path / "m.csv", "--discount", 0.5)
    assert done.stdout.splitlines()[-1].split() == [r"\u0141od\u017a", "go", "2.000000"]


@pytest.mark.parametrize(
    ("message", "spelt"),
    [
        ("State 'a start= b': name it in terminal=.", "State 'a start= b': name it in --terminal."),
        ("The model's \"it's x= 1\" needs normalize=True.", "The model's \"it's x= 1\" needs --normalize."),
        ("runs/m.csv needs columns=.", "runs/m.csv needs --column."),
        ('max_iter must go; pass layout="ssa".', "--max-iter must go; pass --layout ssa."),
    ],
)
def test_arguments_become_options_and_labels_stay(message, spelt):
    assert _as_options(message) == spelt


def test_stopping_early_is_said_aloud():
    done = mdpkit("solve", EXAMPLE, "--discount", 0.95, "--max-iter", 1)
    assert "STOPPED EARLY" in done.stdout
    assert done.stderr.startswith("Warning: Stopped by --max-iter")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.csv", "with --discount"),
        ("absent.csv --discount 0.9", "No such file"),
        ("m.csv --discount 95", "such as 0.95"),
        ("m.csv --discount 0.9 --tol 1e-30", "reachable tolerance"),
        ("m.csv --discount 0.9 --terminal Brokn", "Did you mean 'Broken'"),
        ("m.csv --discount 0.9 --out m.csv", "would overwrite the input"),
        ("m.csv --discount 0.9 --out absent/out.csv", "cannot write there"),
    ],
)
def test_bad_input_gives_one_message(tmp_path, arguments, message):
    shutil.copy(EXAMPLE, tmp_path / "m.csv")
    done = mdpkit("solve", *arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert (tmp_path / "m.csv").read_bytes() == EXAMPLE.read_bytes()


def test_import_and_help_load_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "mdpkit", "solve", "--help"], capture_output=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.decode().splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "scipy", "polars"}


@pytest.mark.parametrize(
    "model", ["gallery:network --set buffer=2", "gallery:maze --set side=10", f"{EXAMPLE} --discount 0.9 --start New"]
)
def test_a_saved_policy_evaluates_and_simulates_to_its_value(tmp_path, model):
    def result(command, *options):
        return json.loads(mdpkit(command, *model.split(), "--json", *options, cwd=tmp_path).stdout)

    value = result("solve", "--out", "p.csv")["start_value"]
    assert result("evaluate", "--policy", "p.csv")["start_value"] == pytest.approx(value, abs=3e-6)
    low, high = result("simulate", "--policy", "p.csv", "--seed", 1, "--runs", 10)["mean_interval"]
    assert low <= value <= high


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("solve gallery:nope", "It has queue, network"),
        ("solve gallery:queue --set sise=3", "Its settings are size,"),
        ("solve gallery:queue --set size", "KEY=VALUE"),
        ("solve gallery:network --set buffer=none --max-states 100", "raise --max-states"),
        ("solve broken.py:model", "ZeroDivisionError: division by zero (broken.py, line 2)"),
        ("learn log.csv --discount 0.5", "line 3: action 'Go' looks like 'go'"),
        ("solve absent.py:model", "no such file"),
        ("evaluate gallery:forest --set ages=2 --policy p.csv", "p.csv, line 3: The model has no action 5"),
    ],
)
def test_bad_sources_give_one_message(tmp_path, arguments, message):
    (tmp_path / "log.csv").write_text("s,a,to,r\n0,go,0,1\n0,Go,0,1\n")
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    (tmp_path / "p.csv").write_text("Age;Action\n0;0\n1;5\n")
    done = mdpkit(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert message in done.stderr


def test_approximate(tmp_path):
    options = "gallery:queue --features polynomial:3 --runs 5 --steps 10 --json --out w.csv"
    result = json.loads(mdpkit("approximate", *options.split(), cwd=tmp_path).stdout)
    assert (result["is_bound"], result["violation_share"]) == (True, 0)
    assert result["objective"] > -236.724337  # the mean optimal value
    assert pl.read_csv(tmp_path / "w.csv")["feature"].to_list() == ["1", "jobs", "jobs^2", "jobs^3", "offset"]


def test_approximate_in_rounds(tmp_path):
    options = "gallery:tetris --set width=4 --set height=5 --features gallery:tetris_features --samples 30 --seed 1"
    options += " --rounds 2 --slack 0 --slack 0.01 --criterion total --runs 5 --json --out fit.npz --plot rounds.png"
    result = json.loads(mdpkit("approximate", *options.split(), cwd=tmp_path).stdout)
    assert [(entry["number"], entry["slack"]) for entry in result["rounds"]] == [(1, 0), (1, 0.01), (2, 0), (2, 0.01)]
    kept = next(entry for entry in result["rounds"] if entry["kept"])
    assert (kept["slack"], kept["score"]) == (result["slack"], max(entry["score"] for entry in result["rounds"]))
    lines = 5 * result["simulation"]["mean"]
    assert lines == pytest.approx(round(lines))  # not discounted
    assert (tmp_path / "rounds.png").exists()


@pytest.mark.parametrize("options", ["--rounds 2 --steps 5", "--steps 50"])
def test_a_fit_outlives_a_later_fault(tmp_path, options):
    (tmp_path / "m.py").write_text(
        "import mdpkit as mk\n"
        "def step(s, a): yield 1, s + 1 if a else 0, a / (s < 25)\n"
        "model = mk.Model(lambda s: range(2), step, start=0, discount=0.9)\n"
    )
    options += " --features polynomial:0 --relevance uniform --samples 200 --seed 1 --runs 2 --out fit.csv"
    done = mdpkit("approximate", "m.py", *options.split(), cwd=tmp_path)
    assert (done.returncode, "State 25" in done.stderr) == (1, True)
    assert pl.read_csv(tmp_path / "fit.csv")["coefficient"][0] == pytest.approx(10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--slack 1 --slack 2", "apply to --rounds"),
        ("--spacing 5", "applies to a policy's visits"),
        ("--rounds 2 --constraints cover", "Leave out --constraints"),
        ("--rounds 0", "--rounds must be a whole number"),
        ("--slack -1", "--slack must be a number from 0 up"),
        ("--criterion best", "--criterion must be"),
    ],
)
def test_approximate_refuses_idle_options(options, message):
    done = mdpkit("approximate", "gallery:queue", "--features", "polynomial:1", *options.split())
    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.parametrize(
    ("source", "value", "bounded"),
    [
        ("log.csv --discount 0.5", 3, False),
        ("gym:FrozenLake-v1 --set is_slippery=false --discount 0.5 --steps 20000", 0.5**5, False),
        (f"{EXAMPLE} --discount 0.95", NEW, True),
    ],
)
def test_learn(tmp_path, source, value, bounded):
    (tmp_path / "log.csv").write_text("State;Action;Next state;Reward;Done\na;go;b;1,5;no\nb;go;a;3;YES\n")
    result = json.loads(mdpkit("learn", *source.split(), "--seed", 0, "--json", cwd=tmp_path).stdout)
    assert result["value"][0] == pytest.approx(value, rel=0.02)
    assert (result["error_bound"] is not None) == bounded


def test_learn_from_a_log_with_real_states(tmp_path):
    points = [(k / 100 - 1, k * 37 % 200 / 100 - 1) for k in range(200)]
    rows = [f'"{point}",{name},"(0.5, 0.5)",{pay}' for point in points for name, pay in zip("xy", point, strict=True)]
    (tmp_path / "log.csv").write_text("\n".join(["state,action,next_state,reward", *rows]))
    assert "95% interval" in mdpkit("learn", "log.csv", "--discount", 0.5, "--out", "run.npz", cwd=tmp_path).stdout
    assert [mk.load(tmp_path / "run.npz").action(state) for state in ((0.6, 0.1), (-0.3, 0.4))] == ["x", "y"]


def test_one_command_from_a_workbook_to_a_picture(tmp_path):
    pl.read_csv(EXAMPLE).rename({"state": "Zustand"}).write_excel(tmp_path / "m.xlsx")
    arguments = "m.xlsx --discount 0.95 --column state=Zustand --out policy.npz --plot policy.png"
    done = mdpkit("solve", *arguments.split(), cwd=tmp_path)
    assert done.stdout.endswith("Wrote policy.npz and policy.png\n")
    assert (tmp_path / "policy.png").read_bytes().startswith(b"\x89PNG")
    done = mdpkit("evaluate", EXAMPLE, "--discount", 0.95, "--policy", tmp_path / "policy.npz", "--json")
    assert json.loads(done.stdout)["value"][0] == pytest.approx(NEW)


def test_convert_goes_round(tmp_path):
    assert "--discount" in mdpkit("convert", EXAMPLE, tmp_path / "m.npz").stderr
    mdpkit("convert", EXAMPLE, tmp_path / "m.parquet")
    mdpkit("convert", "m.parquet", "m.npz", "--discount", 0.95, cwd=tmp_path)
    assert json.loads(mdpkit("solve", "m.npz", "--json", cwd=tmp_path).stdout)["value"][0] == pytest.approx(NEW)
    done = mdpkit("convert", EXAMPLE, tmp_path / "m.csv", "--terminal", "Broken=50")
    assert done.stdout.endswith("Read it with --terminal Broken=50.0\n")


def test_check_lists_every_problem(tmp_path):
    (tmp_path / "m.csv").write_text("s,a,to,p,r\nA,x,B,0.5,1\nB,x,Z,1,1\nB,y,A,1,much\n")
    done = mdpkit("check", tmp_path / "m.csv")
    assert done.returncode == 1
    assert all(f"line {line}" in done.stdout for line in (2, 3, 4))
    assert json.loads(mdpkit("check", EXAMPLE, "--json").stdout)["ok"]


def test_the_other_criteria():
    average = json.loads(mdpkit("solve", "gallery:automobile", "--criterion", "average", "--json").stdout)
    assert average["gain_bounds"] == pytest.approx([150.946] * 2, abs=1e-3)
    lake = json.loads(mdpkit("solve", "gym:FrozenLake-v1", "--discount", 1, "--json").stdout)
    assert lake["start_value"] == pytest.approx(14 / 17)
    best = json.loads(mdpkit("solve", EXAMPLE, "--horizon", 9, "--start", "New", "--json").stdout)
    runs = json.loads(mdpkit("simulate", EXAMPLE, "--horizon", 9, "--start", "New", "--seed", 0, "--json").stdout)
    assert runs["mean"] == pytest.approx(best["start_value"], rel=0.1)
    neglect = "--policy", "gallery:longest_queue_first", "--runs", 2, "--json"
    assert "criterion must be" in mdpkit("simulate", "gallery:network", "--criterion", "mean", *neglect).stderr
    early = mdpkit("solve", "gym:CliffWalking-v1", "--discount", 1, "--method", "value", "--max-iter", 1, "--json")
    assert json.loads(early.stdout)["lower"][0] is None


def test_a_model_estimated_from_a_log(tmp_path):
    (tmp_path / "log.csv").write_text("s,a,to,r\n0,x,0,1\n0,x,0,3\n0,y,0,9\n")
    done = mdpkit("solve", tmp_path / "log.csv", "--discount", 0.5, "--min-count", 2, "--json")
    assert json.loads(done.stdout)["value"] == pytest.approx([4])


def test_approximate_needs_no_option_and_its_plan_serves_as_a_policy(tmp_path):
    shop, plan = ["gallery:lost_sales", "--set", "lead=2"], tmp_path / "plan.npz"
    result = json.loads(mdpkit("approximate", *shop, "--baseline", "uniform", "--json", "--out", plan).stdout)
    assert result["bound"] == pytest.approx(result["score"])
    assert result["baselines"]["uniform"]["score"] > result["score"]
    exact = json.loads(mdpkit("evaluate", *shop, "--policy", plan, "--json").stdout)
    assert exact["start_value"] == pytest.approx(result["score"])
    assert "--slack applies to --features" in mdpkit("approximate", *shop, "--slack", 1).stderr


def test_a_list_of_models_is_a_season_with_repeat(tmp_path):
    code = 'mk.Model(lambda _: ["work"], lambda *_, pay=pay: [(1, "on", pay)], start="on", discount=1)'
    (tmp_path / "shifts.py").write_text(f"import mdpkit as mk\nmodel = [{code} for pay in (1, 3)]\n")
    options = "shifts.py", "--discount", "0.5", "--json"
    record = json.loads(mdpkit("solve", *options, "--repeat", "--out", "best.npz", cwd=tmp_path).stdout)
    assert record["by_time"]["value"] == pytest.approx([10 / 3, 14 / 3])
    runs = json.loads(mdpkit("simulate", *options, "--policy", "best.npz", "--runs", "2", cwd=tmp_path).stdout)
    assert runs["mean"] == pytest.approx(10 / 3, rel=1e-5)
