"""These tests run on a real card where there is one. Elsewhere they run on the simulator, and compile for sm_90 too."""

import sys

import pytest
from llvmlite import binding

from mdpkit.compiler.gpu import kernel, ptx
from mdpkit.compiler.gpu.device import device
from mdpkit.errors import DeviceError


@pytest.fixture(autouse=True)
def card(monkeypatch):
    if binding.llvm_version_info[0] < 17:
        pytest.skip("A GPU needs Numba 0.62.")
    try:
        return device().card
    except DeviceError:
        monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    threaded = kernel.threaded

    def also_for_a_card(*arguments):
        machine = ptx.target_machine(90)
        text = ptx.ptx_of(threaded(*arguments[:-1], machine), machine)
        assert ".target sm_90" in text
        assert ".entry kernel" in text
        assert ".extern" not in text
        return threaded(*arguments)

    if sys.platform != "darwin":  # NVIDIA's mathematical library is not made for it
        monkeypatch.setattr(kernel, "threaded", also_for_a_card)
    return device().card
