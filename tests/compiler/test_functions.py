"""Models written as functions: the same answers compiled or not, stored or not, and clear errors."""

import collections
import dataclasses
import itertools
import math
import types
import warnings
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from numba.core import event
from numpy.testing import assert_allclose, assert_array_equal

import mdpkit as mk
from mdpkit.bellman.storage.implicit import chain
from mdpkit.compiler import tabulate as tabulating
from tests.oracle import METHODS, assert_certified, small_models


def one_action(state):
    return [0]


def walk(transitions, actions=one_action, **options):
    return mk.Model(actions, transitions, **{"start": 0, "discount": 0.5} | options)


def test_only_reachable_states_are_found(dialect):
    solution = mk.solve(walk(lambda s, a: [(1, min(s + 2, 6), 1), (0, -1, math.nan)], lambda s: range(1)))
    assert solution.mdp.states.tolist() == [0, 2, 4, 6]
    assert_allclose(solution.value, 2)


class Tables(NamedTuple):
    feasible: np.ndarray
    P: np.ndarray
    payoff: np.ndarray


def table_actions(state, t):
    for action in range(4):
        if t.feasible[state, action]:
            yield action


def table_transitions(state, action, t):
    for following in range(len(t.P)):
        yield t.P[state, action, following] / 2, following, t.payoff[state, action]
    for following in range(len(t.P)):
        yield t.P[state, action, following] / 2, following, t.payoff[state, action]


def as_functions(small):
    tables = Tables(np.zeros((small.n, 4), bool), np.zeros((small.n, 4, small.n)), np.zeros((small.n, 4)))
    for pair, (payoff, row) in small.rows.items():
        tables.feasible[pair], tables.P[pair], tables.payoff[pair] = True, row, payoff
    worth = {state: float(value) for state, value in small.terminal.items() if value}
    terms = {"discount": float(small.discount), "sense": "max" if small.sign > 0 else "min", "terminal": worth}
    return mk.Model(table_actions, table_transitions, grid=small.n, params=tables, **terms)


@pytest.mark.parametrize("store", [True, False])
@settings(max_examples=120)
@given(small_models())
def test_bounds_hold_in_exact_fractions(dialect, store, small):
    solution = mk.solve(as_functions(small), store=store)
    assert solution.converged
    assert_certified(solution, small)


@pytest.mark.parametrize("rows_stored", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_matrix_free_agrees_with_stored(compiled, method, rows_stored, monkeypatch):
    if not rows_stored:
        monkeypatch.setattr(chain, "_LONGEST_STORED", 0)
        monkeypatch.setattr(chain, "_ALWAYS_STORED", 0)
    model = mk.gallery.maze(14, discount=0.99)
    stored, free = mk.solve(model), mk.solve(model, method, store=False)
    assert not isinstance(free.mdp, mk.MDP)
    assert (free.mdp.n_pairs, free.converged) == (stored.mdp.n_pairs, True)
    assert_allclose(free.value, stored.value, atol=2e-6, rtol=0)
    assert_allclose(free.q(), stored.q(), atol=2e-6, rtol=0)
    assert_allclose(mk.evaluate(model, free).value, stored.value, atol=4e-6, rtol=0)


def test_a_model_too_large_to_store_is_solved_all_the_same(compiled, monkeypatch):
    def transitions(state, action):
        yield 1.0, action, -abs(state - action)

    model = walk(transitions, lambda state: range(3000))
    for module in ("tabulate", "implicit"):
        monkeypatch.setattr(f"mdpkit.compiler.{module}.available_memory", lambda: 50e6)
    with pytest.raises(mk.ModelError, match=r"takes about 0\.\d+ GB"):
        mk.tabulate(model)
    solution = mk.solve(model)
    assert solution.mdp.n_pairs == 3000**2
    assert_array_equal(solution.policy, range(3000))
    assert_allclose(solution.value, 0, atol=1e-6)


def test_pieces_grow_where_the_estimate_is_far_too_low(compiled, monkeypatch):
    def transitions(state, action):
        yield 1.0, (state + action) % 500, float(action)

    monkeypatch.setattr(tabulating, "_PIECE", 50)
    mdp = mk.tabulate(walk(transitions, lambda state: range(9000 if state == 1 else 1), grid=500))
    assert mdp.n_pairs == 9499
    assert_array_equal(mdp.P.indices, (mdp.pair_states + mdp.pair_actions) % 500)
    assert_array_equal(mdp.payoffs, mdp.pair_actions)


class Shelf(NamedTuple):
    front: int
    back: int


def shelf_actions(shelf):
    return [(move, 1 - move) for move in range(2)][::-1]


def test_tuples_keep_their_fields_and_repeats_merge(compiled):
    def transitions(shelf, action):
        yield 0.5, Shelf(max(shelf.front - action[0], -1), shelf.back), 1.0
        yield 0.25, Shelf(shelf.front, min(shelf.back + 2 * action[1], 4)), 2.5
        yield 0.25, Shelf(shelf.front, min(shelf.back + 2 * action[1], 4)), float(action[0] > 0)

    solution = mk.solve(walk(transitions, shelf_actions, start=Shelf(0, 0)))
    mdp = solution.mdp
    assert mdp.states.tolist() == [list(state) for state in itertools.product((-1, 0), (0, 2, 4))]
    assert mdp.pair_actions.tolist() == [[0, 1], [1, 0]] * 6
    assert mdp.P[[6]].toarray().tolist() == [[0, 0, 0, 0.5, 0.5, 0]]
    assert mdp.P[[6]].nnz == 2
    assert mdp.payoffs[:2].tolist() == [1.125, 1.375]
    assert solution.action((0, 2)) == solution.action(mdp.states[4]) == (1, 0)
    assert solution.to_frame().columns[:4] == ["front", "back", "action_0", "action_1"]
    for policy in (solution.policy, lambda shelf: (shelf.back >= 0, 0)):
        assert_allclose(mk.evaluate(mdp, policy).value, 2.75)
    with pytest.raises(KeyError, match=r"no state \(0, 1\)"):
        solution.value_of((0, 1))


@pytest.mark.parametrize("store", [True, False])
def test_any_hashable_labels(store):
    def transitions(state, action):
        yield (1, frozenset({1}), 0) if action == "wait" else (1, None, 3 if state == "idle" else 8)

    solution = mk.solve(walk(transitions, lambda state: ["wait", "go"] if state else [], start="idle"), store=store)
    assert solution.mdp.states.tolist() == ["idle", frozenset({1}), None]
    assert solution.policy.tolist() == ["wait", "go", None]
    assert_allclose(solution.value, [4, 8, 0])


@pytest.mark.parametrize("store", [True, False])
def test_terminal_start_and_forbidden_actions(dialect, store):
    def transitions(state, action):
        yield 1.0, state + action, math.inf if action == 7 else 1.0

    model = walk(transitions, lambda state: (1, 7), sense="min", terminal={2: 8}, start={0: 0.5, 1: 0.5})
    solution = mk.solve(model, store=store)
    assert_allclose(solution.value, [3.5, 5, 8])
    assert solution.policy.tolist() == [1, 1, -1]
    assert solution.start_value == pytest.approx(4.25)


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize(("third", "normalize"), [(0.333333, False), (7, True)])
def test_rows_are_rescaled(store, third, normalize):
    model = walk(lambda s, a: [(third, j, j) for j in range(3)], discount=0.9999, normalize=normalize)
    assert_allclose(mk.solve(model, store=store).value, 10000, atol=1e-6, rtol=0)


def test_a_grid_may_have_offsets_and_steps(dialect):
    model = walk(
        lambda s, a: ((1.0, (s[0], 10), 1.0 * s[1]),), lambda s: (0,), start=None, grid=[range(-1, 1), range(0, 20, 10)]
    )
    solution = mk.solve(model)
    assert solution.mdp.states.tolist() == [[-1, 0], [-1, 10], [0, 0], [0, 10]]
    assert_allclose(solution.value, [10, 20, 10, 20])


def test_an_endless_model_stops_at_the_limit(dialect):
    with pytest.raises(mk.ModelError, match=r"More than 5,000 states.*Truncate.*lralp.*max_states="):
        mk.tabulate(mk.gallery.network(buffer=None), max_states=5000)
    assert mk.tabulate(mk.gallery.network(buffer=2).replace(grid=None), max_states=81).n_states == 81


class Fault(NamedTuple):
    probability: float = 1.0
    following: int = 0
    payoff: float = 0.0
    index: int = 0


SHORT = np.zeros(2)


def faulty(state, action, fault):
    if state == 3 and action == 1:
        yield fault.probability, fault.following, fault.payoff + SHORT[fault.index]
    else:
        yield 1.0, (state + 1) % 5, 0.0


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault(probability=0.9), ": the probabilities sum to 0.9,"),
        (Fault(probability=-1), ": the probability of going to 0 is -1"),
        (Fault(probability=math.nan), ": the probability of going to 0 is nan"),
        (Fault(probability=0), ": it has no outcomes"),
        (Fault(following=5), ": the next state 5 is off the grid"),
        (Fault(payoff=math.nan), ": the reward is .*nan"),
        (Fault(index=2), r", in transitions\(\): IndexError.*test_functions.py, line \d+"),
    ],
)
def test_faults_are_reported_by_state_and_action(dialect, store, fault, message):
    with pytest.raises(mk.ModelError, match=f"State 3, action 1{message}"):
        mk.solve(walk(faulty, lambda state, fault: range(2), grid=5, params=fault), store=store)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: walk(lambda s, a: [(1, s)]), r"Yield \(probability, next state, reward\)"),
        (lambda: walk(lambda s, a: (1, s, 0)), r"Yield \(probability, next state, reward\)"),
        (lambda: walk(lambda s, a: [(1, [s], 0)]), "not hashable"),
        (lambda: walk(lambda s, a: [(1, s, 0)], lambda s: None), r"actions\(\) gave None"),
        (lambda: walk(lambda s, a: [(1, s, 0)], lambda s: [1, 1]), "given twice"),
        (lambda: walk(lambda s, a: [(1, s, -math.inf)]), "State 0 has no feasible action"),
        (lambda: walk(lambda s: [(1, s, 0)]), "TypeError"),
        (lambda: walk(lambda s, a: [(1, s, 0)], terminal=[9]), "unknown state"),
        (lambda: walk(faulty, start=None), "start= state"),
        (lambda: walk(faulty, start=[0, 0]), "Use a tuple"),
        (lambda: walk(faulty, params=(1, 2)), "a dict, a NamedTuple"),
        (lambda: walk(faulty, sense="cost"), '"max"'),
        (lambda: walk(faulty, fields=["a", "b"]), "1 parts"),
        (lambda: walk(faulty, grid=(10**6, 10**6), start=None), "grid has 1,000,000,000,000 states"),
        (lambda: walk(faulty, params=Fault()).replace(colour=1), "Choose from probability"),
    ],
)
def test_bad_models(build, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.tabulate(build())


RATE, COSTS, LISTED = 1.0, np.array([1.0, 2.0]), [1, 0.5]
helpers = types.ModuleType("helpers")
helpers.bonus = lambda state: 0.0


@dataclasses.dataclass
class Settings:
    fee: float = 0.0


SETTINGS = Settings()


def doubled(state, times=1):
    return RATE * COSTS[state] * LISTED[state] * 2**times


def test_no_change_to_what_a_model_reads_goes_unseen(compiled, monkeypatch):
    def transitions(state, action):
        yield 1.0, state, doubled(state) + helpers.bonus(state) + SETTINGS.fee + offset

    def check():
        expected = [next(transitions(state, 0))[2] for state in range(2)]
        assert mk.tabulate(model).payoffs.tolist() == expected
        return expected

    offset, model = 0, walk(transitions, lambda state: range(1), grid=2)
    seen = [check()]
    for change in (
        lambda: monkeypatch.setitem(globals(), "RATE", 3.0),
        lambda: COSTS.fill(5),
        lambda: LISTED.reverse(),
        lambda: monkeypatch.setattr(helpers, "bonus", lambda state: 7.0),
        lambda: monkeypatch.setattr(SETTINGS, "fee", 11.0),
        lambda: monkeypatch.setattr(doubled, "__defaults__", (2,)),
    ):
        change()
        seen.append(check())
    offset = 13
    seen.append(check())
    assert len(set(map(tuple, seen))) == len(seen)


def test_a_sweep_over_params_compiles_once(compiled):
    mk.tabulate(mk.gallery.forest(10, fire=0.5))
    with event.install_recorder("numba:compile") as recorded:
        first = [mk.tabulate(mk.gallery.forest(20).replace(fire=fire)).P[0, 0] for fire in (0.1, 1, 0.3)]
    assert first == [0.1, 1, 0.3]
    assert not recorded.buffer


PRICES = collections.deque([4.0, 6.0])


def reads_a_deque(state, action):
    yield 1.0, state, PRICES[state]


def overflows(state, action):
    yield 1.0, state, (3 + state) * 2**62 / 2**61


def inverts(state, action):
    yield 1.0, state, 8.0 * 2 ** (state - 1)


def changes_type(state, action):
    yield 1.0, state / 1, 5.0


@pytest.mark.parametrize(
    ("transitions", "payoffs", "message"),
    [
        (reads_a_deque, [4, 6], r"test_functions.py, line \d+ \(yield 1.0, state, PRICES\[state\]\): it uses PRICES"),
        (overflows, [6, 8], "beyond 64 bits"),
        (inverts, [4, 8], "negative power"),
        (changes_type, [5, 5], "type float64"),
    ],
)
def test_what_cannot_compile_runs_as_python_and_says_so_once(compiled, transitions, payoffs, message):
    model = walk(transitions, lambda state: range(1), grid=2)
    with pytest.warns(mk.SlowModelWarning, match=message):
        assert mk.tabulate(model).payoffs.tolist() == payoffs
    with warnings.catch_warnings(action="error"):
        assert_allclose(mk.solve(model.replace(grid=None, start=1)).value, 2 * payoffs[1])


BYTES, SINGLES, MIXED = np.array([1, 3], np.uint8), np.array([0.1, 0.2], np.float32), [1, 2.5]


def stores_a_float_among_ints(state):
    cost = [0, 0]
    cost[state] = 2.5
    return sum(cost)


def appends_a_float_to_ints(state):
    cost = [1]
    cost.append(2.5)
    return sum(cost)


def recursive(state):
    return 1.0 if state == 0 else 2 * recursive(state - 1)


@pytest.mark.filterwarnings("ignore:overflow encountered", "ignore::mdpkit.SlowModelWarning")
@pytest.mark.parametrize(
    "payoff",
    [
        stores_a_float_among_ints,
        appends_a_float_to_ints,
        recursive,
        lambda s: (BYTES[0] > 0) + (BYTES[s] > 0),
        lambda s: BYTES[0] - BYTES[s],
        lambda s: BYTES[s] * 100,
        lambda s: SINGLES[s] <= 0.1,
        lambda s: (MIXED + MIXED)[s],
        lambda s: pow(2, -s),
        lambda s: min(int(2.0 ** (70 * s)), 1000),
        lambda s: round(0.005 + s / 100, 2),
        lambda s: s + 0.5 in {1, 2, 3},
    ],
)
def test_where_numba_would_differ_python_has_the_last_word(compiled, payoff):
    def transitions(state, action):
        yield 1.0, state, payoff(state)

    assert mk.tabulate(walk(transitions, grid=2)).payoffs.tolist() == [float(payoff(0)), float(payoff(1))]


def misses_a_case(state):
    if state < 1:
        items = [1.0]
    elif state > 1:
        items = [2.0]
    return items[0]


@pytest.mark.parametrize(
    ("payoff", "error"),
    [
        (misses_a_case, "UnboundLocalError"),
        (lambda s: math.log(abs(s - 1)), "ValueError"),
        (lambda s: max(0.0, math.sqrt(-s)), "ValueError"),
    ],
)
def test_what_python_refuses_compiled_code_refuses(compiled, payoff, error):
    def transitions(state, action):
        yield 1.0, state, payoff(state)

    with pytest.raises(mk.ModelError, match=f"State 1, action 0, in transitions..: {error}"):
        mk.tabulate(walk(transitions, grid=3))


class Prices:
    fee = 0.25


FEES, ROWS = (0, 1.5), [[1, 0], [0.5, 0.5]]


def test_ordinary_code_compiles(dialect):
    def actions(state):
        if state == 3:
            return []
        if state == 2:
            return range(2)
        return (0, 1) if state else (0,)

    def transitions(state, action):
        if action == 0:
            chance = math.comb(4, 2) / math.factorial(3)
        elif action == 1:
            return [(1, 3, FEES[action] + Prices.fee)]
        return [(chance * ROWS[min(state, 1)][j], state + j, (state > 0) + (j > 0)) for j in range(2)]

    mdp = mk.tabulate(walk(transitions, actions, start=1))
    assert mdp.states.tolist() == [1, 2, 3]
    assert mdp.payoffs.tolist() == [1.5, 1.75, 1.5, 1.75]
