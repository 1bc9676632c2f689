"""The limits that a container or a batch scheduler puts on this process, which the machine's own figures leave out."""

import contextlib
import functools
import math
import os
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_NO_LIMIT = 2**60  # cgroup v1 spells "no limit" as a number of bytes above this
_MEBIBYTE = 2**20  # Slurm's unit

# Variables that count cores: those of one process (Slurm, PBS), and those of a job (Slurm, Grid Engine, LSF).
_CORES_OF_PROCESS = ("SLURM_CPUS_PER_TASK", "NCPUS")
_CORES_OF_JOB = ("SLURM_CPUS_ON_NODE", "NSLOTS", "LSB_DJOB_NUMPROC")


def core_limits() -> dict[str, float]:
    """Each limit on the number of cores, by a name that is the same in the processes of a node that share it."""
    limits = {f"{name} of {os.getpid()}": _variable(name) for name in _CORES_OF_PROCESS}
    limits |= {name: _variable(name) for name in _CORES_OF_JOB}
    return {name: cores for name, cores in (limits | _cpu_quotas()).items() if cores > 0}


def memory_left(resident: int) -> float:
    """The bytes left under the tightest limit, for a process that holds `resident` bytes. Infinite if there is none."""
    cores = _variable("SLURM_CPUS_ON_NODE") or _variable("SLURM_CPUS_PER_TASK") or 1
    granted = _variable("SLURM_MEM_PER_NODE") or _variable("SLURM_MEM_PER_CPU") * cores or math.inf
    left = [limit - (_memory_used(group) or resident) for group, limit in _memory_limits().items()]
    return max(0, min([granted * _MEBIBYTE - resident, *left]))


@functools.cache
def _cpu_quotas() -> dict[str, float]:
    quotas = {}
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # "max" and "-1" mean no quota
            quotas[str(group)] = int(words[0]) / int(words[1])
    return quotas


@functools.cache
def _memory_limits() -> dict[Path, int]:
    limits = {}
    for group in _groups("memory"):
        words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if words and words[0].isdecimal() and int(words[0]) < _NO_LIMIT:
            limits[group] = int(words[0])
    return limits


def _memory_used(group: Path) -> int:
    """By all of a group's processes, or 0 if unknown. Cached files do not count, since the system drops them."""
    used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes") or ["0"]
    words = _words(group / "memory.stat")
    stat = dict(zip(words[::2], words[1::2], strict=True))
    cached = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))
    return max(0, int(used[0]) - cached)


def _groups(controller: str) -> list[Path]:
    """The folders of this process's control group and its ancestors, under cgroup v2 or v1.

    Not all need exist: a container often sees its own group as the root, whatever the group's path.
    """
    groups = []
    with contextlib.suppress(OSError):  # not Linux
        for line in os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = _CGROUPS / controller if controllers else _CGROUPS
                own = PurePosixPath(path.lstrip("/"))
                groups += [root / group for group in (own, *own.parents)]
    return groups


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _variable(name: str) -> float:
    """A whole number from the environment, or 0."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
