"""A launcher that belongs to another MPI, played by its environment variables."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mdpkit.cli import launch

EXAMPLE = Path(__file__).parents[2] / "examples" / "machine.csv"
PMIX = {"PMIX_NAMESPACE": "job@1", "PMIX_RANK": "0"}
OPEN_MPI = PMIX | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}
SRUN = PMIX | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
HYDRA = {"PMI_SIZE": "2", "PMI_RANK": "0", "MPI_LOCALNRANKS": "2"}


@pytest.mark.parametrize("launcher", [OPEN_MPI, SRUN], ids=["Open MPI", "srun"])
def test_mpich_under_a_pmix_launcher_gets_a_message_and_no_abort(launcher):
    command = [sys.executable, "-m", "mdpkit", "solve", EXAMPLE, "--discount", "0.9"]
    done = subprocess.run(command, env=os.environ | launcher, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: The launcher started 2 ranks, but mpi4py loads MPICH")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("launcher", "library", "foreign"),
    [
        (HYDRA, "Open MPI v5.0.11", True),
        (OPEN_MPI, "Open MPI v5.0.11", False),
        ({"PMI_SIZE": "2", "PMI_RANK": "0"}, "Open MPI v4.1.6", False),
        (HYDRA, "MPICH Version: 5.0.2", False),
        (SRUN, "MPICH Version: 4.2.0\nMPICH configure: --with-pmix=/usr", False),
        (SRUN, "Intel(R) MPI Library 2021.11", False),
    ],
)
def test_only_a_known_mismatch_is_refused_untried(monkeypatch, launcher, library, foreign):
    monkeypatch.setattr(os, "environ", dict(launcher))
    assert launch._foreign_launcher(library) == foreign
