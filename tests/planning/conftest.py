import math

import pytest

from mdpkit.compiler import runner
from mdpkit.planning import job, search


@pytest.fixture
def unlisted_and_plain(monkeypatch):
    monkeypatch.setattr(job, "count_states", lambda *_: None)
    monkeypatch.setattr(runner, "PLAIN_WORK", math.inf)


@pytest.fixture
def only(monkeypatch):
    """Keeps a search to some improvers, and from listing the states."""
    monkeypatch.setattr(job, "count_states", lambda *_: None)
    return lambda *improvers: monkeypatch.setattr(search, "IMPROVERS", list(improvers))
