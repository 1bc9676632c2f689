"""The options and the command for what comes after a solve."""

import json

import openpyxl
import pytest
from typer.testing import CliRunner

from mdpkit.cli.app import app


def run(line, *more):
    return CliRunner().invoke(app, [*line.split(), *map(str, more)], catch_exceptions=False).stdout


def test_a_table_of_rates_is_solved_explained_and_swept(tmp_path):
    rows = "state,action,next_state,rate,cost_rate\nup,run,down,1,0\ndown,fix,up,1,4\ndown,rush,up,3,6\n"
    (path := tmp_path / "m.csv").write_text(rows)
    assert "Average 1.500000 per unit of time" in run("solve", path)
    record = json.loads(run("solve --explain --json", path))["explanation"]
    assert {rule["action"]: rule["share"] for rule in record["rules"]} == pytest.approx({"run": 0.75, "rush": 0.25})
    rows = json.loads(run("sweep --over interest=1:7:3 --start down --json", path))["rows"]
    assert [(row["interest"], row["policy"]) for row in rows] == [(1, 1), (4, 2), (7, 2)]
    assert rows[0]["value"] == pytest.approx(2.4)


def test_visited_states_and_a_pivot(tmp_path):
    run("solve gallery:perishable --set most_ordered=5 --visited --pivot age0,age1 --out", path := tmp_path / "a.xlsx")
    book = openpyxl.load_workbook(path)
    assert next(book.active.values)[-1] == "share"
    assert next(book["action"].values)[:3] == ("age2", "age0", "age1 = 0")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solve gallery:forest --visited", "--out FILE"),
        ("solve gallery:forest --max-rules 2", "applies to --explain"),
        ("sweep gallery:forest --over fire", "no values"),
        ("sweep gallery:forest --over fire=1:0", "FIRST:LAST:STEP"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(ValueError, match=message):
        run(line)
