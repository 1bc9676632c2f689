"""A failure to write never costs the answer."""

import os
import shutil
import signal

import pytest

import mdpkit as mk
from mdpkit.cli import outputs
from mdpkit.cli.options import Output, Picture
from mdpkit.exact import checkpoint

resource = pytest.importorskip("resource")

N = 2000


def chain(states=range(N)):
    """Each state stays where it is, and is worth twice its number."""
    states = list(states)
    rows = {"state": list(map(str, states)), "action": ["stay"] * len(states), "p": [1] * len(states), "r": states}
    return mk.from_table(rows | {"next_state": rows["state"]}, discount=0.5)


@pytest.fixture(scope="module")
def solution():
    return mk.solve(chain())


def on_a_full_disk(job):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        return job()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".xlsx", ".parquet", ".arrow"])
def test_a_full_disk_gives_one_error_and_keeps_the_old_file(tmp_path, solution, suffix):
    (path := tmp_path / f"out{suffix}").write_text("old")
    with pytest.raises(OSError, match=f"out{suffix} could not be written .*File too large"):
        on_a_full_disk(lambda: mk.save(solution, path))
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "old")


def test_a_read_only_file_is_refused(tmp_path, solution):
    (path := tmp_path / "out.csv").write_text("old")
    path.chmod(0o444)
    with pytest.raises(mk.ModelError, match=r"out\.csv is read-only"):
        mk.save(solution, path)
    assert path.read_text() == "old"


def test_the_command_line_keeps_what_it_cannot_write(tmp_path, solution, capsys, monkeypatch):
    def deliver(out):
        with outputs.delivering(solution, Output(out), Picture()):
            print("The report")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(OSError, match="The result is kept in"):
        deliver(tmp_path / "removed" / "out.npz")
    assert mk.load(*tmp_path.glob("*/*.npz")).value.tolist() == solution.value.tolist()
    with pytest.raises(OSError, match=r"out\.parquet could not be written.*printed instead"):
        on_a_full_disk(lambda: deliver(tmp_path / "out.parquet"))
    printed = capsys.readouterr().out
    assert printed.count("The report") == 2
    assert f"{N - 1} | stay | {solution.value[-1]}" in printed


def test_a_checkpoint_on_a_full_disk_warns_once(tmp_path, solution, monkeypatch):
    monkeypatch.setattr(checkpoint, "_CHECKPOINT_SECONDS", 0)
    with pytest.warns(RuntimeWarning, match=r"checkpoint .*run\.npz was not renewed") as caught:
        found = on_a_full_disk(lambda: mk.solve(solution.mdp, checkpoint=tmp_path / "run.npz"))
    assert len(caught) == 1
    assert found.value_of("7") == pytest.approx(14)


def test_a_checkpoint_whose_folder_is_removed(tmp_path, monkeypatch):
    (folder := tmp_path / "runs").mkdir()
    monkeypatch.setattr(checkpoint.Checkpoint, "earlier", lambda *_: shutil.rmtree(folder))
    with pytest.warns(RuntimeWarning, match=r"run\.npz"):
        assert mk.solve(chain([7]), checkpoint=folder / "run.npz").value == pytest.approx([14])


def test_a_checkpoint_is_matched_by_its_labels(tmp_path):
    mk.solve(chain([1, 2, 3]), checkpoint=(path := tmp_path / "run.npz"))
    resumed = mk.solve(chain([3, 1, 2]), "value", checkpoint=path)
    assert resumed.value == pytest.approx([6, 2, 4], abs=1e-6)
    assert resumed.iterations == 1
    with pytest.raises(mk.ModelError, match="not a checkpoint of this model"):
        mk.solve(chain([1, 2, 4]), checkpoint=path)
