import gc
import math
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from mdpkit.compiler import runner

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

# Set before anything compiles, so that the user's own cache is neither read nor filled. Subprocesses inherit it, and so
# do the workers, which then share what they compile. Their BLAS must not start a thread for every core in each.
_CACHE = tempfile.TemporaryDirectory(prefix="mdpkit-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ |= {"MDPKIT_CACHE_DIR": _CACHE.name, "OPENBLAS_NUM_THREADS": "1"}

# Numba keeps millions of objects, which Python would otherwise go through again and again.
gc.set_threshold(200_000)


def pytest_unconfigure():
    _CACHE.cleanup()


@pytest.fixture
def compiled(monkeypatch):
    """Compiles even the smallest `Model`. A fall back to plain Python warns, which fails the test."""
    monkeypatch.setattr(runner, "PLAIN_WORK", -1)


@pytest.fixture(params=["plain", "compiled"])
def dialect(request, monkeypatch):
    monkeypatch.setattr(runner, "PLAIN_WORK", math.inf if request.param == "plain" else -1)
