"""Stored models, and the choice of a device."""

import os
import pickle
import runpy
import subprocess
import sys
from decimal import Decimal
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mdpkit as mk
from mdpkit.bellman.storage.gpu import operator, rows, worth
from mdpkit.compiler.gpu import device as devices
from mdpkit.runtime.progress import Progress
from tests.contracts.reference import Dense


@settings(max_examples=25)
@given(st.integers(1, 400), st.integers(1, 4), st.booleans(), st.sampled_from([0, 0.5, 0.99]), st.integers(0, 99))
def test_bounds_hold_for_the_policys_own_value(n, actions, one_long_row, discount, seed):
    rng = np.random.default_rng(seed)
    P = np.zeros((n, actions, n))
    np.put_along_axis(P, rng.integers(n, size=(n, actions, 2)), rng.random((n, actions, 2)) + 0.01, axis=2)
    P[0, 0] += one_long_row
    P /= P.sum(axis=2, keepdims=True)
    rewards = rng.normal(size=(n, actions))
    state, action = np.divmod(np.arange(n * actions), actions)
    model = mk.from_pairs(state, action, P.reshape(-1, n), rewards=rewards.ravel(), discount=discount)
    solution = mk.solve(model, device="cuda")
    chosen = np.arange(n), solution.policy
    v = np.linalg.solve(np.eye(n) - discount * P[chosen], rewards[chosen])
    assert_allclose(solution.value, v, rtol=0, atol=solution.error_bound + 1e-11)
    assert ((rewards + discount * P @ v).max(axis=1) <= v + 2e-6).all()


def test_bounds_hold_in_high_precision_near_the_limit_of_rounding():
    dense = Dense(0.9999, ends=False)
    solution = mk.solve(dense.stored(), temperature=1e-300, tol=2e-7, device="cuda")
    for low, truth, high in zip(solution.lower, dense.precise(1e-300, None), solution.upper, strict=True):
        assert Decimal(low) <= truth <= Decimal(high)


def test_a_solution_leaves_nothing_on_the_card(tmp_path):
    model = Dense().stored()
    solution = mk.solve(model, device="cuda")
    assert (solution.device, solution.notes) == ("cuda", None)
    assert_array_equal(mk.solve(model, device="cuda").value, solution.value)
    assert mk.solve(model, initial=solution).iterations <= 2
    pytest.importorskip("polars")  # `python -m benchmarks.gpu` does without it
    mk.save(solution, tmp_path / "solution.npz")
    for copy in (pickle.loads(pickle.dumps(solution)), mk.load(tmp_path / "solution.npz")):
        assert copy.action(1) == solution.action(1) == mk.solve(model).action(1)


@pytest.mark.parametrize("settings", [{}, {"horizon": 3}, {"criterion": "average"}])
def test_a_wrong_backup_is_refused(settings, monkeypatch):
    model = Dense(ends=False).stored()
    build = rows.DeviceRows.__init__
    wrong = model.replace(rewards=model.payoffs + 1e-8)
    monkeypatch.setattr(rows.DeviceRows, "__init__", lambda self, _, space: build(self, wrong, space))
    with pytest.raises(mk.DeviceError, match=r"In state \d+, the GPU's backup gives .* cannot be trusted"):
        mk.solve(model, device="cuda", **settings)


def test_too_little_memory_is_refused_at_once(card, monkeypatch):
    monkeypatch.setattr(card, "free_bytes", lambda: 1e9)
    with pytest.raises(mk.DeviceError, match=r"GPU's memory: it takes about 9.6 GB, and 1 GB is free"):
        mk.solve(mk.gallery.network(99), device="cuda")


def test_a_device_must_be_known():
    with pytest.raises(ValueError, match="""device must be "cpu", "cuda" or "auto"; got 'gpu'"""):
        mk.solve(Dense().stored(), device="gpu")


def test_the_command_says_that_there_is_no_gpu():
    pytest.importorskip("polars")
    command = [sys.executable, "-m", "mdpkit", "solve", "gallery:forest", "--device", "cuda"]
    hidden = os.environ | {"NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "GPU" in done.stderr
    assert "eave out --device" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("model", "suits"),
    [
        (mk.gallery.network(56), True),
        (mk.gallery.perishable(6), True),
        (mk.gallery.network(17), False),
        (mk.gallery.network(None), False),
        (mk.gallery.queue(20_000_000), False),
        (mk.gallery.random(100), False),
    ],
)
def test_what_suits_a_gpu(model, suits):
    assert worth.suits_a_gpu(model) == suits


def test_auto_takes_the_gpu_only_where_it_can_and_should(monkeypatch):
    model = mk.gallery.random(2000, 2, 10)
    assert mk.solve(model, device="auto").device == "cpu"
    monkeypatch.setattr(worth, "_LEAST_STATES", 0)
    monkeypatch.setattr(worth, "_LEAST_TRANSITIONS", 0)
    assert mk.solve(model, device="auto").device == "cuda"
    assert mk.solve(model, "enhanced", device="auto").device == "cpu"
    assert mk.solve(mk.tabulate(mk.gallery.maze(60)), device="auto").device == "cpu"

    def fails(*_, **__):
        raise mk.DeviceError("No usable GPU was found.")

    enough = max(mk.solve(model, "value", device=each).iterations for each in ("cpu", "cuda"))
    monkeypatch.setattr(operator.Audit, "run", fails)
    solution = mk.solve(model, "value", device="auto", max_iter=enough)
    assert (solution.device, solution.converged) == ("cpu", True)
    monkeypatch.setattr(devices, "_device", fails)
    assert mk.solve(model, device="auto").device == "cpu"


def test_a_card_that_another_process_holds_is_a_device_error(monkeypatch):
    class CudaError(RuntimeError):
        pass

    cupy = mock.MagicMock()
    cupy.cuda.runtime.CUDARuntimeError = cupy.cuda.driver.CUDADriverError = CudaError
    cupy.cuda.Device().compute_capability = "90"
    cupy.cuda.Device().__enter__.side_effect = CudaError("cudaErrorDevicesUnavailable")
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    busy = runpy.run_path(devices.__file__.replace("device.py", "card.py"))["Card"]()
    monkeypatch.setattr(devices, "_device", lambda simulated: devices.Device(busy))
    with pytest.raises(mk.DeviceError, match=r"cannot be used \(cudaErrorDevicesUnavailable\). Leave out device="):
        mk.solve(Dense().stored(), device="cuda")


def test_an_interrupted_solve_tells_its_device(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "show", interrupt)
    with pytest.raises(mk.Interrupted) as stop:
        mk.solve(Dense().stored(), device="cuda")
    assert stop.value.solution.device == "cuda"
