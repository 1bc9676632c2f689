"""What is particular to the GPU. The solver tests of the other files also run on it, through the `device` fixture."""

import gc
import sys

import pytest

import mdpkit as mk
from benchmarks.models import SUITE, stored


def test_without_cupy_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(mk.DeviceError, match="cuda12 or cuda13 extra"):
        mk.solve(stored(SUITE["queue"](10)), device="cuda")


@pytest.fixture
def pool(gpu):
    import cupy

    gc.collect()
    pool = cupy.get_default_memory_pool()
    yield pool
    pool.set_limit(0)


def test_a_model_is_uploaded_once_and_freed_with_itself(pool):
    before = pool.used_bytes()
    mdp = stored(SUITE["random"](2000))
    mk.solve(mdp, device="cuda")
    held = pool.used_bytes()
    assert held - before > 12 * mdp.n_transitions
    cheaper = mdp.replace(discount=0.5)
    mk.solve(cheaper, device="cuda")
    assert pool.used_bytes() == held
    del mdp, cheaper
    gc.collect()
    assert pool.used_bytes() == before


def test_a_model_that_does_not_fit_is_refused(pool):
    pool.set_limit(pool.used_bytes() + 10**6)
    with pytest.raises(mk.DeviceError, match=r"needs 0\.0\d+ GB of GPU memory"):
        mk.solve(stored(SUITE["random"](20_000)), device="cuda")
