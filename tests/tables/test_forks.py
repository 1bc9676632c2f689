"""Tables in a forked worker, where Polars has lost its threads."""

import multiprocessing
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")

WORK = """
import collections, multiprocessing, os, warnings
import polars as pl

Point = collections.namedtuple("Point", "x y")
ROWS = {"state": ["a"], "action": ["go"], "next_state": ["a"], "probability": [1.0], "reward": [3.0]}

def value(mk, mdp):
    return round(float(mk.solve(mdp).value[0]), 4)

def everything():
    import mdpkit as mk
    os.mkdir("inner")
    mdp = mk.load("m.csv", discount=0.5)
    os.chdir("inner")
    for suffix in ("csv", "xlsx", "parquet", "arrow", "npz"):
        mk.save(mdp, f"m.{suffix}")
        assert value(mk, mk.load(f"m.{suffix}", discount=0.5)) == 6
    assert mk.check("m.csv").n_pairs == 1
    assert value(mk, mk.from_table(mdp.to_frame(), discount=0.5)) == 6
    assert mk.from_log(pl.DataFrame({k: ROWS[k] for k in ROWS if k != "probability"}), discount=0).counts.height == 1

    points = mk.from_table(ROWS | {"state": [Point(0, 1)], "next_state": [Point(0, 1)]}, discount=0.5)
    assert type(points.states[0]) is Point
    assert value(mk, mk.from_table(points.to_frame(), discount=0.5)) == 6
    mk.save(points, "points.csv")

    with warnings.catch_warnings(record=True) as caught:
        mk.from_table(ROWS | {"gamma": [0.9]}, discount=0.5)
    assert "says 0.9" in str(caught[0].message)
    try:
        mk.load("absent.csv", discount=0.5)
    except mk.ModelError as error:
        return str(error)

def one_load():
    import mdpkit as mk
    return mk.load("m.csv", discount=0.5).payoffs.tolist()

pl.DataFrame(ROWS).sort("state").write_csv("m.csv")
"""
POOL = """
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async({}).get(300))
"""


@pytest.mark.parametrize(
    ("before", "job", "printed"),
    [("one_load()", "everything", "absent.csv: No such file"), ("", "one_load", "[3.0]")],
    ids=["after a load", "mdpkit imported after the fork"],
)
def test_tables_work_in_a_forked_worker(tmp_path, before, job, printed):
    script = WORK + before + POOL.format(job)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.startswith(printed), done.stderr
    assert "Traceback" not in done.stderr
