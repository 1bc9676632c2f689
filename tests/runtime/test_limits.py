"""Limits on cores and memory, read from mock control groups and a scheduler's variables."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest

import mdpkit as mk
from mdpkit.runtime import limits, memory, team, threads

GB = 10**9


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a machine of 64 cores and 500 GB, on which this process holds 1 GB."""

    def forget():
        limits._cpu_quotas.cache_clear()
        limits._memory_limits.cache_clear()

    def set_up(membership=None, files=None, **variables):
        if membership:
            (tmp_path / "membership").write_text(membership)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})

    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GB))
    forget()
    yield set_up
    forget()


def quota_v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/a/b:c", {"a/b:c/cpu.max": "175000 50000", "other/cpu.max": "100000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "400000 100000"}, 4),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a/b\n0::/", quota_v1("cpu/a", 500_000) | quota_v1("cpu/x", 100_000), 5),
        ("2:cpu,cpuacct:/docker/unseen", quota_v1("cpu", 200_000), 2),
        ("2:cpu:/", quota_v1("cpu", -1), 64),
    ],
)
def test_a_quota_limits_the_threads(machine, membership, files, cores):
    machine(membership, files)
    assert threads.available_threads() == threads.Blocks(10**6, 10**9).threads == cores


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({"SLURM_CPUS_PER_TASK": 4, "SLURM_CPUS_ON_NODE": 16}, 4),
        ({"SLURM_CPUS_ON_NODE": 16}, 16),
        ({"NSLOTS": 3}, 3),
        ({"NCPUS": "", "NSLOTS": "many", "SLURM_CPUS_PER_TASK": 0}, 64),
    ],
)
def test_a_scheduler_limits_the_threads(machine, variables, cores):
    machine(**variables)
    assert threads.available_threads() == cores


@pytest.mark.parametrize(
    ("files", "variables", "cores"),
    [({}, {}, 16), ({"cpu.max": "800000 100000"}, {}, 2), ({}, {"SLURM_CPUS_PER_TASK": 3}, 3), ({}, {"NSLOTS": 20}, 5)],
)
def test_four_ranks_divide_only_the_limits_that_they_share(machine, monkeypatch, files, variables, cores):
    def allgather(own):
        gathered = [own]
        for other in (-1, -2, -3):
            with monkeypatch.context() as patch:
                patch.setattr(os, "getpid", lambda pid=other: pid)
                gathered.append([*threads.allowed_cores(), *limits.core_limits()])
        return gathered

    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=SimpleNamespace(COMM_TYPE_SHARED=0)))
    machine("0::/", files, **variables)
    node = SimpleNamespace(allgather=allgather, Free=lambda: None)
    assert team._fair_threads(SimpleNamespace(Split_type=lambda _: node)) == cores


V2_JOB = {
    "job/step/memory.max": "max",
    "job/memory.max": 10 * GB,
    "job/memory.current": 9 * GB,
    "job/memory.stat": f"anon {4 * GB}\nactive_file {2 * GB}\ninactive_file {3 * GB}",
}
V1_JOB = {
    "memory/memory.limit_in_bytes": 9223372036854771712,
    "memory/job/memory.limit_in_bytes": 8 * GB,
    "memory/job/memory.usage_in_bytes": 5 * GB,
    "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GB}",
}


@pytest.mark.parametrize(
    ("membership", "files", "variables", "left"),
    [
        (None, {}, {}, 500 * GB),
        ("0::/", {"memory.max": 4 * GB}, {}, 3 * GB),
        ("0::/", {"memory.max": GB // 2}, {}, 0),
        ("0::/job/step", V2_JOB, {}, 6 * GB),
        ("4:memory:/job/step", V1_JOB, {}, 5 * GB),
        ("4:memory:/", V1_JOB, {}, 500 * GB),
        (None, {}, {"SLURM_MEM_PER_NODE": 4096}, 2**32 - GB),
        (None, {}, {"SLURM_MEM_PER_NODE": 0}, 500 * GB),
        (None, {}, {"SLURM_MEM_PER_CPU": 1024, "SLURM_CPUS_ON_NODE": 8}, 2**33 - GB),
    ],
)
def test_a_limit_on_memory_counts(machine, membership, files, variables, left):
    machine(membership, files, **variables)
    assert memory.available_memory() == left


def test_a_model_beyond_the_limit_is_refused(machine):
    machine("4:memory:/", {"memory/memory.limit_in_bytes": GB})
    with pytest.raises(mk.ModelError, match="more memory than is available"):
        mk.gallery.random(2_000_000)
