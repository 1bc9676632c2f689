"""Small inputs that MDP tools are known to get wrong."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import mdpkit as mk
from tests.oracle import METHODS

every_method = pytest.mark.parametrize("method", METHODS)


def chain(P, rewards, discount, **options):
    return mk.from_pairs(range(len(rewards)), [0] * len(rewards), P, rewards=rewards, discount=discount, **options)


def table(*rows):
    return dict(zip(["state", "action", "next_state", "probability", "reward"], zip(*rows, strict=True), strict=True))


@every_method
@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_a_small_span_is_not_a_small_error(method, scale):
    solution = mk.solve(chain(np.full((2, 2), 0.5), [scale, 3 * scale], 0.99), method)
    assert_allclose(solution.value, [199 * scale, 201 * scale], rtol=1e-8)


@every_method
def test_there_is_no_hidden_iteration_cap(method):
    assert_allclose(mk.solve(chain([[1]], [1], 0.99), method).value, [100], atol=1e-6, rtol=0)
    assert_allclose(mk.solve(chain(np.eye(2), [1, 0], 0.99), method).value, [100, 0], atol=1e-6, rtol=0)


@every_method
@pytest.mark.parametrize(("reward", "discount", "value"), [(5, 0.9, 50), (0, 0.9, 0), (5, 0, 5), (0, 0, 0)])
def test_constant_rewards(method, reward, discount, value):
    assert_allclose(mk.solve(chain(np.full((2, 2), 0.5), [reward] * 2, discount), method).value, value, rtol=1e-12)


@every_method
def test_values_near_underflow_halt(method):
    solution = mk.solve(chain([[1]], [1e-300], 0.9), method)
    assert solution.lower[0] <= 1e-299 <= solution.upper[0] < 1e-297


@every_method
def test_a_cube_needs_its_layout(method):
    loops, rewards = np.stack([np.eye(2)] * 2), [[0, 1], [5, 2]]
    with pytest.raises(mk.ModelError, match='layout="sas"'):
        mk.from_arrays(loops, rewards=rewards, discount=0.5)
    for P, layout in ((loops, "ass"), (loops.transpose(1, 0, 2), "sas")):
        solution = mk.solve(mk.from_arrays(P, rewards=rewards, discount=0.5, layout=layout), method)
        assert_allclose(solution.value, [2, 10], atol=1e-6, rtol=0)
        assert solution.policy.tolist() == [1, 0]


@every_method
def test_a_tie_within_rounding_halts(method):
    rows = table((0, 0, 1, 1, 0), (0, 1, 2, 1, 0), (1, 0, 1, 1, 0.3), (2, 0, 2, 1, 0.1 + 0.2))
    assert mk.solve(mk.from_table(rows, discount=0.9), method).value_of(0) == pytest.approx(2.7, abs=1e-6)


@every_method
def test_a_forbidden_action_is_never_worth_zero(method):
    solution = mk.solve(mk.from_arrays([[[0], [1]]], rewards=[[-np.inf, -1]], discount=0.9), method)
    assert solution.value_of(0) == pytest.approx(-10)
    assert solution.action(0) == 1


@pytest.mark.parametrize("P", [np.full((10, 10), 0.1, np.float32), np.full((6, 6), 0.166667)])
def test_rounded_rows_are_rescaled(P):
    assert_allclose(mk.solve(chain(P, [1] * len(P), 0.9999)).value, 10000, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("P", "total"), [(np.full((3, 3), 0.33), "0.99"), (np.full((2, 2), 0.6), "1.2")])
def test_wrong_sums_are_refused_unless_normalized(P, total):
    with pytest.raises(mk.ModelError, match=f"State 0, action 0: .*sum to {total},.*normalize=True"):
        chain(P, [1] * len(P), 0.9)
    assert_allclose(mk.solve(chain(P, [1] * len(P), 0.9, normalize=True)).value, 10)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("P", "rewards", "message"),
    [
        ([[1, 0], [1.5, -0.5]], [0, 0], "going to 1 is -0.5"),
        ([[1, 0], [np.nan, 1]], [0, 0], "going to 0 is nan"),
        ([[1, 0], [np.inf, 1]], [0, 0], "going to 0 is inf"),
        (np.eye(2), [0, np.nan], "reward is nan"),
        (np.eye(2), [0, np.inf], "reward is inf"),
        (sparse.csr_array(([1.0, 1.0], [0, 2], [0, 1, 2]), shape=(2, 2)), [0, 0], "next state 2 is out of range"),
        (sparse.csr_array(([1.0, 1.0], [0, -1], [0, 1, 2]), shape=(2, 2)), [0, 0], "next state -1 is out of range"),
        ([[1, 0], [0, 0]], [0, 0], "To forbid the action.*-inf"),
    ],
)
def test_bad_numbers_are_refused_by_place(P, rewards, message, normalize):
    with pytest.raises(mk.ModelError, match=f"State 1, action 0: .*{message}"):
        chain(P, rewards, 0.9, normalize=normalize)


def test_a_pair_given_twice_is_refused():
    with pytest.raises(mk.ModelError, match=r"State 0, action 0: .*twice"):
        mk.from_pairs([0, 0], [0, 0], [[1], [1]], rewards=[1, 2], discount=0.9)


def test_repeated_successors_add_up():
    rows = table((0, 0, 0, 1 / 3, 0), (0, 0, 0, 1 / 3, 0), (0, 0, "end", 1 / 3, 1))
    assert mk.solve(mk.from_table(rows, discount=0.9, terminal="end")).value_of(0) == pytest.approx(5 / 6)


def test_a_misspelt_next_state_is_refused():
    rows = table(("Fine", "run", "Brokn", 1, 0), ("Broken", "fix", "Fine", 1, -1))
    with pytest.raises(mk.ModelError, match=r"Row 0: .*'Brokn'.*Did you mean 'Broken'.*terminal="):
        mk.from_table(rows, discount=0.9)


def test_an_all_zero_row_of_an_array_is_refused():
    with pytest.raises(mk.ModelError, match=r"State 0, action 1: .*forbid.*cost of \+inf"):
        mk.from_arrays([[[1], [0]]], costs=[[1, 1]], discount=0.9)


def test_sparse_input_stays_sparse():
    def solved(n):
        return mk.solve(mk.from_arrays([sparse.identity(n)], rewards=np.ones(n), discount=0.9)).value

    solved(1000)
    tracemalloc.start()
    value = solved(200_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(value, 10)
    assert peak < 50e6


def test_state_numbers_are_only_labels():
    big = 4_000_000_000
    mdp = mk.from_table(table((0, 0, 7, 1, 1), (7, 0, big, 1, 1), (big, 0, big, 1, 0)), discount=0.5)
    assert mdp.states.tolist() == [0, 7, big]
    assert mk.solve(mdp).value_of(0) == pytest.approx(1.5)


@every_method
def test_a_terminal_states_rows_are_ignored(method):
    mdp = mk.from_table(table((0, 0, 1, 1, 1), (1, 0, 1, 1, 1)), discount=0.9, terminal=[1])
    assert_allclose(mk.solve(mdp, method).value, [1, 0])


@every_method
def test_a_terminal_state_can_have_a_worth(method):
    solution = mk.solve(mk.from_table(table((0, 0, 1, 1, 0)), discount=0.9, terminal={1: 10}), method)
    assert_allclose(solution.value, [9, 10])
    assert solution.action(1) is None
    assert solution.policy.tolist() == [0, -1]
    assert solution.to_frame()["action"].to_list() == [0, None]
