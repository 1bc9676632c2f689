"""Every storage in one process, by every rule. The distributed one gets the same checks in `tests.bellman.ranks`."""

import pytest

from mdpkit.bellman.storage.implicit import operator as implicit
from tests.bellman.test_speed import force
from tests.contracts.checks import CHECKS, TEMPERATURES, check_operator


@pytest.fixture(params=["stored", "iterative", "pruning", "sharing", "ordering", "matrix-free", "recomputed"])
def where(request, monkeypatch):
    if request.param == "stored":
        return {}
    force(monkeypatch, request.param)
    if request.param == "recomputed":
        monkeypatch.setattr(implicit, "worth_storing", lambda size: False)
    return {"store": False} if request.param in ("matrix-free", "recomputed") else {"threads": 2}


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("check", CHECKS)
def test_contract(check, where, temperature):
    check(where, temperature)


@pytest.mark.usefixtures("compiled")
def test_a_rule_on_compiled_functions():
    check_operator({"store": False}, 0.7)
