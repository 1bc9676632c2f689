"""The sampled check, models that change after a solve, near twins, huge grids, and a Numba that has changed."""

import dataclasses
import functools
import math
import operator
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from numba.core import event
from numpy.testing import assert_allclose

import mdpkit as mk
from mdpkit.compiler import runner
from mdpkit.compiler.backend import allowed
from tests.compiler.test_functions import walk


@pytest.fixture
def leaky(compiled, monkeypatch):
    """Lets `~` of a bool through, which is `not` when compiled, and always true in Python."""
    monkeypatch.setitem(allowed.OPERATIONS[None], operator.invert, allowed.Rule(allowed.WHOLE, allowed.fresh))
    runner._version.cache_clear()
    with pytest.warns(mk.SlowModelWarning, match=r"test_safety.py, line \d+.*another answer than Python"):
        yield


old_bools = pytest.mark.filterwarnings("ignore:Bitwise inversion:DeprecationWarning")


@old_bools
@pytest.mark.parametrize("store", [True, False])
def test_a_difference_in_one_corner_is_noticed(leaky, store):
    corner = (49, 0) if store else (0, 49)

    def transitions(state, action):
        yield 1.0, state, 1.0 if ~(state == corner) else 0.0

    assert_allclose(mk.solve(walk(transitions, start=None, grid=(50, 50)), store=store).value, 2)


@old_bools
def test_a_difference_in_the_reachable_states_is_noticed(leaky):
    def transitions(state, action):
        yield 1.0, min(state + 1, 99) if ~(state == 70) else state, 0.0

    assert mk.tabulate(walk(transitions)).n_states == 100


def climb(state, action):
    yield 1.0, min(state + 1, 9), float(action)


@old_bools
def test_a_difference_in_a_policy_is_noticed(leaky):
    model = walk(climb, lambda state: range(2))
    runs = mk.simulate(model, lambda state: 1 if ~(state == 9) else 0, runs=2, steps=60, seed=0)
    assert runs.mean == pytest.approx(2)


@old_bools
def test_a_difference_in_a_feature_is_noticed(leaky):
    model = walk(climb, lambda state: range(2), grid=10)
    fit = mk.lralp(model, lambda state: (1.0 if ~(state == 9) else 3.0, state), relevance=list(range(10)))
    assert fit.value_of(9) == pytest.approx(2)


def test_the_check_compiles_no_function_twice(compiled):
    def transitions(state, action):
        yield 1.0, state, 17.0

    with event.install_recorder("numba:compile") as recorded:
        mk.tabulate(walk(transitions, grid=3))
    names = [each.data["dispatcher"].py_func.__name__ for _, each in recorded.buffer if each.is_start]
    assert names.count("transitions") == names.count("_replay") == 1


class Limit(NamedTuple):
    level: float


@pytest.mark.filterwarnings("ignore::mdpkit.SlowModelWarning")
def test_numpy_numbers_in_params_keep_their_booleans(compiled):
    def transitions(state, action, p):
        yield 1.0, state, (state == p.level) + (state >= p.level)

    for level, paid in ((137.0, 2), (np.float64(137.0), 1)):
        model = walk(transitions, lambda state, p: range(1), grid=500, params=Limit(level))
        assert mk.tabulate(model).payoffs[137] == paid


class Fees:
    def __init__(self):
        self.fee = 1.0


@pytest.mark.filterwarnings("ignore::mdpkit.SlowModelWarning")
@pytest.mark.parametrize("holder", ["number", "array", "params", "dict", "object", "partial", "terminal"])
def test_q_factors_are_never_those_of_later_data(dialect, holder):
    number, array, table, fees, ends = 1.0, np.ones(1), {0: 1.0}, Fees(), {1: 0.0}
    fee = {
        "number": lambda p: number,
        "array": lambda p: array[0],
        "params": lambda p: p.level[0],
        "dict": lambda p: table[0],
        "object": lambda p: fees.fee,
        "partial": functools.partial(lambda p, source: source[0], source=array),
        "terminal": lambda p: 1.0,
    }[holder]

    def transitions(state, action, p):
        yield 1.0, 1, fee(p)

    params = Limit(array if holder == "params" else np.ones(1))
    solution = mk.solve(walk(transitions, lambda state, p: range(1), grid=2, params=params, terminal=ends), store=False)
    assert_allclose(solution.q(), [1])
    number = array[0] = table[0] = fees.fee = 5.0
    ends[0] = 5.0
    try:
        outcome = solution.q().round(9).tolist()
    except mk.ModelError as error:
        outcome = str(error)
    assert outcome in ([1], "The model's functions or data have changed since it was solved. Solve it again.")


@dataclasses.dataclass(frozen=True)
class Level:
    x: float


def stroll(move, start):
    return walk(lambda state, step: [(1, move(state, step), 0)], lambda state: (-1, 1), start=start)


@pytest.mark.parametrize(
    ("move", "start"),
    [
        (lambda x, step: min(max(x + 0.1 * step, 0), 1), 0),
        (lambda x, step: ("up", (min(max(x[1][0] + 0.1 * step, 0.0), 1.0), 2)), ("up", (0.0, 2))),
        (lambda x, step: max(x - 0.1, 0), 1.0),  # only 0 has a twin
        (lambda x, step: min(x + 0.1, 1), 0),  # only 1 has
        (lambda x, step: min(max(x * 1.1**step, 1e-20), 1e-18), 1e-20),
        (lambda s, step: Level(min(max(s.x + 0.1 * step, 0.0), 1.0)), Level(0.0)),
        (lambda x, step: np.float32(min(max(np.float32(x) + np.float32(0.1 * step), 0), 1)), np.float32(0)),
    ],
)
def test_near_twins_are_refused(move, start):
    with pytest.raises(mk.ModelError, match=r"The states .* and .* differ only by the rounding.*whole steps"):
        mk.tabulate(stroll(move, start))


@pytest.mark.parametrize(
    "points",
    [
        [round(0.1 * k, 9) for k in range(11)],
        [0.0, 1e-12, 2e-12, 1.0],
        [0.0, 1e-20, 1.0],
        list(np.linspace(0, 1, 101, dtype=np.float32)),
        [0.0, *(2.0**-k for k in range(200))],
        [1 - 2.0**-k for k in range(54)],
        [0.0, 1e15, 1e15 + 1, math.inf],
    ],
)
def test_distinct_floats_are_not_twins(points):
    model = stroll(lambda x, step: points[(points.index(x) + step) % len(points)], points[0])
    assert mk.tabulate(model).n_states == len(points)


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize(
    ("start", "fields"), [(0.5, ["wealth"]), ("dry", ["sky"]), ((0.5, "dry"), ["net worth", "sky"])]
)
def test_fields_name_states_that_are_not_ints(start, fields, store):
    frame = mk.solve(walk(lambda s, a: [(1, s, 1)], start=start, fields=fields), store=store).to_frame()
    assert frame.select(fields).row(0) == (start if isinstance(start, tuple) else (start,))


@pytest.mark.parametrize("store", [True, False])
def test_a_probability_just_below_zero_counts_as_zero(dialect, store):
    def transitions(state, action):
        a, b, c = 0.3, 0.4, 0.6
        total = a + b + c
        for rate in (a, b, c):
            yield rate / total, 0, 1.0
        yield 1 - a / total - b / total - c / total, 1, math.nan

    assert next(p for p, following, _ in transitions(0, 0) if following) < 0
    assert mk.solve(walk(transitions), store=store).value.tolist() == pytest.approx([2])


def test_single_precision_payoffs_are_averaged_in_double():
    payoffs = np.array([0.1, 1e4], np.float32)
    mdp = mk.tabulate(walk(lambda s, a: [(0.3, 0, payoffs[0]), (0.7, 0, payoffs[1])]))
    assert mdp.payoffs[0] == pytest.approx(0.3 * float(payoffs[0]) + 7000, rel=1e-14)


@pytest.mark.parametrize("grid", [10**30, 2 * 10**9, range(0, 4 * 10**9, 2), (10**6,) * 4])
@pytest.mark.parametrize("call", [mk.solve, mk.tabulate])
def test_a_huge_grid_is_refused_at_once(grid, call, monkeypatch):
    for module in ("tabulate", "implicit"):
        monkeypatch.setattr(f"mdpkit.compiler.{module}.available_memory", lambda: 16e9)
    model = walk(climb, start=None, grid=grid)
    assert "000,000,000 states on a grid" in repr(model)
    with pytest.raises(mk.ModelError, match=r"The grid has [\d,]+ states.*Make it smaller"):
        call(model)


def test_a_huge_grid_can_be_simulated_and_approximated(dialect):
    def transitions(state, action):
        yield 1.0, (min(state[0] + 1, 9), 10**15), 1.0

    model = walk(transitions, start=(0, 10**15), grid=(10**30, 10**30))
    assert mk.simulate(model, lambda state: 0, runs=2, steps=60, seed=0).mean == pytest.approx(2)
    fit = mk.lralp(model, mk.features.polynomial(0), relevance=[(k, 10**15) for k in range(10)])
    assert fit.value_of((3, 10**15)) == pytest.approx(2)


def test_a_model_offers_only_its_own_names():
    assert set(dir(mk.gallery.forest())) >= {"replace", "params", "discount"}
    assert not {"extra", "ends", "axes", "starts"} & set(dir(mk.gallery.forest()))


WITHOUT_AN_INTERNAL = """
import sys, warnings
import numba.core.compiler
del numba.core.untyped_passes.LiteralPropagationSubPipelinePass
import mdpkit as mk
from mdpkit.compiler import runner
stored = mk.solve(mk.tabulate(mk.gallery.forest(5)))
assert not any(name.startswith("mdpkit.compiler.backend") for name in sys.modules)
runner.PLAIN_WORK = -1
with warnings.catch_warnings(record=True, action="always") as caught:
    values = [mk.solve(mk.gallery.forest(5), store=store).start_value for store in (True, False)]
assert [each.category for each in caught] == [mk.SlowModelWarning], caught
assert "LiteralPropagation" in str(caught[0].message)
assert max(abs(value - stored.start_value) for value in values) < 1e-5
"""


def test_without_an_internal_of_numba_models_run_as_plain_python():
    done = subprocess.run([sys.executable, "-c", WITHOUT_AN_INTERNAL], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
