"""Whether an MPI launcher started this process, as one of several."""

import os
import warnings
from typing import Any

# The variables in which launchers give the number of ranks, and this one's.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


def launched() -> tuple[int, int]:
    """The number of ranks and this one's, according to the launcher."""
    if os.environ.get("MDPKIT_MPI") != "0":
        for size, rank in _LAUNCHERS:
            if size in os.environ and rank in os.environ:
                return int(os.environ[size]), int(os.environ[rank])
    return 1, 0


def world() -> Any:
    """The communicator of all ranks, or None if there is only one."""
    size, _ = launched()
    if size == 1:
        return None
    remedy = "or set MDPKIT_MPI=0 to run the processes apart"
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)  # under another MPI's launcher, MPI_Init may abort the process
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")  # the error below says more
            from mpi4py import MPI
    except ImportError:
        raise ValueError(f"{size} ranks were launched, but mpi4py is not installed. Install it, {remedy}.") from None
    except RuntimeError:
        raise ValueError(
            f"{size} ranks were launched, but mpi4py finds no MPI runtime. Load your cluster's MPI or install the "
            f"mpich package, {remedy}."
        ) from None
    if not MPI.Is_initialized() and not _foreign_launcher(MPI.Get_library_version()):
        MPI.Init_thread()
    if not MPI.Is_initialized() or MPI.COMM_WORLD.Get_size() != size:
        raise ValueError(
            f"The launcher started {size} ranks, but mpi4py loads {MPI.get_vendor()[0]}, which cannot join them: they "
            f"belong to different MPIs. Use the mpiexec of the MPI that mpi4py loads, {remedy}."
        )
    return MPI.COMM_WORLD


def _foreign_launcher(library: str) -> bool:
    """Whether the MPI that describes itself so is known not to speak the launcher's protocol.

    Open MPI speaks PMIx, and so does its launcher. MPICH and its launcher speak PMI, unless built for PMIx.
    """
    launcher_speaks_pmix = "PMIX_NAMESPACE" in os.environ or "PMIX_RANK" in os.environ
    if library.startswith("MPICH"):
        return launcher_speaks_pmix and "--with-pmix" not in library and "--with-pmi=pmix" not in library
    launched_by_mpich = "MPI_LOCALNRANKS" in os.environ
    return library.startswith("Open MPI") and launched_by_mpich and not launcher_speaks_pmix
