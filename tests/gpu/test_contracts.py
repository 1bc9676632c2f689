import pytest

from tests.contracts.checks import CHECKS, TEMPERATURES


@pytest.mark.parametrize("where", [{"device": "cuda"}, {"device": "cuda", "store": False}], ids=["rows", "functions"])
@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("check", CHECKS)
def test_contract(check, where, temperature):
    check(where, temperature)
