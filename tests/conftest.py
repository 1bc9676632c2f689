import functools
import math

import pytest
from hypothesis import HealthCheck, settings

import mdpkit as mk
from mdpkit.bellman.devices import check_device
from mdpkit.model.functions import runner

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture
def gpu():
    try:
        check_device("cuda")
    except mk.DeviceError:
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Runs a test once per device, by making that device the default."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
        for name in ("solve", "evaluate"):
            monkeypatch.setattr(mk, name, functools.partial(getattr(mk, name), device="cuda"))
    return request.param


@pytest.fixture
def compiled(monkeypatch):
    """Compiles even the smallest `Model`. A fall back to plain Python warns, which fails the test."""
    monkeypatch.setattr(runner, "PLAIN_WORK", -1)


@pytest.fixture(params=["plain", "compiled"])
def dialect(request, monkeypatch):
    monkeypatch.setattr(runner, "PLAIN_WORK", math.inf if request.param == "plain" else -1)


@pytest.fixture
def cpu_only(device):
    if device != "cpu":
        pytest.skip("concerns the CPU")
