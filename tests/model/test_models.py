"""The constructors agree with each other, leave their input alone, and refuse what is wrong."""

import dataclasses
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mdpkit as mk

S, A = 4, 3
rng = np.random.default_rng(0)
P = rng.random((S, A, S)) * (rng.random((S, A, S)) < 0.6) + 0.1 * np.eye(S)[:, None]
P /= P.sum(axis=2, keepdims=True)
R3 = rng.normal(size=(S, A, S))
R = (P * R3).sum(axis=2)
STATE, ACTION = np.divmod(np.arange(S * A), A)
V = np.zeros(S)
for _ in range(500):
    V = (R + 0.9 * P @ V).max(axis=1)
BEST = (R + 0.9 * P @ V).argmax(axis=1)

s, a, t = np.nonzero(P)
TABLE = {"state": s, "action": a, "next_state": t, "probability": P[s, a, t], "reward": R3[s, a, t]}
MIX = rng.permutation(S * A)


def pairs(matrix=None, **options):
    options = {"rewards": R.ravel(), "discount": 0.9} | options
    return mk.from_pairs(STATE, ACTION, P.reshape(-1, S) if matrix is None else matrix, **options)


def per_action(array, kind=sparse.csr_array):
    return [kind(array[:, action]) for action in range(A)]


BUILDERS = {
    "dense pairs": pairs,
    "csr": lambda: pairs(sparse.csr_matrix(P.reshape(-1, S))),
    "csc": lambda: pairs(sparse.csc_array(P.reshape(-1, S))),
    "lil": lambda: pairs(sparse.lil_array(P.reshape(-1, S))),
    "shuffled pairs": lambda: mk.from_pairs(
        STATE[MIX] * 1.0, ACTION[MIX].astype(np.int8), P.reshape(-1, S)[MIX], rewards=R.ravel()[MIX], discount=0.9
    ),
    "sas": lambda: mk.from_arrays(P, rewards=R, discount=0.9),
    "sas by transition": lambda: mk.from_arrays(P.tolist(), rewards=R3, discount=0.9),
    "ass": lambda: mk.from_arrays(P.transpose(1, 0, 2), rewards=R, discount=0.9),
    "ass by transition": lambda: mk.from_arrays(P.transpose(1, 0, 2), rewards=R3.transpose(1, 0, 2), discount=0.9),
    "sparse list": lambda: mk.from_arrays(per_action(P, sparse.coo_matrix), rewards=R, discount=0.9),
    "sparse lists": lambda: mk.from_arrays(per_action(P), rewards=per_action(R3), discount=0.9),
    "dict": lambda: mk.from_table(TABLE, discount=0.9),
    "polars": lambda: mk.from_table(pl.DataFrame(TABLE).sample(fraction=1, shuffle=True, seed=0), discount=0.9),
    "pandas": lambda: mk.from_table(pd.DataFrame(TABLE).sample(frac=1, random_state=0), discount=0.9),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_every_form_gives_the_same_model(build):
    mdp = build()
    assert (mdp.n_states, mdp.n_pairs) == (S, S * A)
    assert_array_equal(mdp.pair_states, STATE)
    assert_array_equal(mdp.pair_actions, ACTION)
    assert_allclose(mdp.P.toarray(), P.reshape(-1, S))
    solution = mk.solve(mdp)
    assert_allclose(solution.value, V, atol=1e-6)
    assert_array_equal(solution.policy, BEST)
    assert_allclose(solution.q(), (R + 0.9 * P @ V).ravel(), atol=1e-6)


def test_costs_come_back_in_their_own_sign():
    solution = mk.solve(mk.from_arrays(P, costs=-R, discount=0.9), "value")
    assert (solution.lower <= -V).all()
    assert (solution.upper >= -V).all()
    assert_array_equal(solution.policy, BEST)
    assert_allclose(solution.q(), -(R + 0.9 * P @ V).ravel(), atol=1e-6)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_clean_csr_is_shared(index_type):
    matrix = sparse.csr_array(P.reshape(-1, S))
    matrix.indices, matrix.indptr = matrix.indices.astype(index_type), matrix.indptr.astype(index_type)
    mdp = pairs(matrix)
    assert np.shares_memory(mdp.rows.probability, matrix.data)
    assert np.shares_memory(mdp.rows.successor, matrix.indices)
    assert_allclose(mk.solve(mdp).value, V, atol=1e-6)


def test_the_callers_arrays_are_left_alone():
    matrix = sparse.csr_array(([1.0, 2.0, 1.0, 3.0], [1, 0, 1, 1], [0, 3, 4]), shape=(2, 2))
    costs, initial = np.array([1.0, 2.0]), np.ones(2)
    mdp = mk.from_pairs([0, 1], [0, 0], matrix, costs=costs, discount=0.5, normalize=True)
    assert_allclose(mk.solve(mdp, initial=initial).value, [8 / 3, 4])
    assert (matrix.data.tolist(), matrix.indices.tolist()) == ([1, 2, 1, 3], [1, 0, 1, 1])
    assert (costs.tolist(), initial.tolist()) == ([1, 2], [1, 1])
    costs[:] = matrix.data[:] = 0
    assert mdp.payoffs.tolist() == [1, 2]


def test_a_model_is_immutable():
    mdp = pairs()
    with pytest.raises(dataclasses.FrozenInstanceError):
        mdp.discount = 0.5
    for array in (mdp.payoffs, mdp.states, mdp.P.data):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


def test_models_and_solutions_pickle():
    mdp, solution = pickle.loads(pickle.dumps((pairs(), mk.solve(pairs()))))
    assert_array_equal(mk.solve(mdp).value, solution.value)


def test_replace_shares_the_transitions():
    mdp = pairs(rewards=np.zeros(S * A), discount=0.5)
    for changes in ({"rewards": R}, {"rewards": R.ravel()}):
        changed = mdp.replace(**changes, discount=0.9)
        assert changed.rows is mdp.rows
        assert_allclose(mk.solve(changed).value, V, atol=1e-6)
    assert_allclose(mk.solve(mdp.replace(costs=np.ones(S))).value, 2)
    assert_allclose(mk.solve(mdp).value, 0)
    with pytest.raises(mk.ModelError, match="state 1, action 1 is nan"):
        mdp.replace(rewards=np.where(np.arange(S * A) == 4, np.nan, 0))
    with pytest.raises(mk.ModelError, match=r"one per pair \(12,\)"):
        mdp.replace(rewards=[1, 2])


def test_an_infinite_payoff_on_a_transition_forbids_only_if_it_can_happen():
    loops = np.stack([np.eye(3), np.eye(3)], axis=1)
    rewards = np.where(loops > 0, [[1], [2]], -np.inf)
    rewards[0, 1, 0] = -np.inf
    loops[1, 1], rewards[1, 1] = 0, -np.inf
    assert mk.solve(mk.from_arrays(loops, rewards=rewards, discount=0.5)).policy.tolist() == [0, 0, 1]
    rows = {"s": [0, 0], "a": [0, 1], "s_next": [0, 0], "p": [1, 1], "cost": [np.inf, 3]}
    assert mk.from_table(rows, discount=0.5).pair_actions.tolist() == [1]


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("labels", [["z", "b", "m", "a"], [(0, 0), (0, 1), (1, 0), (1, 1)], [-1.5, 0.0, 0.25, 7.0]])
def test_labels_of_any_kind(frame, labels):
    named = {key: [labels[i] for i in TABLE[key]] for key in ("state", "action", "next_state")}
    solution = mk.solve(mk.from_table(frame(TABLE | named), discount=0.9, start=labels[2]))
    assert solution.mdp.states.tolist() == labels
    assert [solution.action(label) for label in labels] == [labels[i] for i in BEST] == solution.policy.tolist()
    assert solution.start_value == solution.value_of(labels[2]) == pytest.approx(V[2])
    parts = ["state_0", "state_1", "action_0", "action_1"] if isinstance(labels[0], tuple) else ["state", "action"]
    assert solution.to_frame().columns == [*parts, "value", "lower", "upper"]
    assert mk.evaluate(solution.mdp, solution.to_frame()).value == pytest.approx(V)


def test_arrays_take_names():
    names = {"states": ["north", "east", "south", "west"], "actions": "xyz"}
    solution = mk.solve(mk.from_arrays(P, rewards=R, discount=0.9, **names, terminal="west"))
    assert solution.action("west") is None
    with pytest.raises(KeyError, match=r"no state 'nort'\. Did you mean 'north'"):
        solution.value_of("nort")


@pytest.mark.parametrize("terminal", [2, [2], {2}, {2: 0}, np.arange(S) == 2])
def test_forms_of_terminal(terminal):
    assert pairs(terminal=terminal).terminal.tolist() == [False, False, True, False]


@pytest.mark.parametrize("start", [{1: 0.25, 3: Fraction(3, 4)}, [0, 0.25, 0, 0.75]])
def test_forms_of_start(start):
    assert mk.solve(pairs(start=start)).start_value == pytest.approx(V[1] / 4 + 3 * V[3] / 4)


def broken_indptr():
    matrix = sparse.csr_array(P.reshape(-1, S))
    matrix.indptr[3] = 10**6
    return matrix


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pairs(costs=R.ravel()), "not both"),
        (lambda: pairs(rewards=None), "either rewards="),
        (lambda: pairs(rewards=R), r"rewards has shape \(4, 3\), but P has 12 rows"),
        (lambda: pairs(rewards=R.ravel() + 1j), "real numbers"),
        (lambda: pairs(P), "a row per pair"),
        (lambda: pairs(broken_indptr()), "not a valid CSR"),
        (lambda: pairs(discount=1.01), "from 0 to 1"),
        (lambda: pairs(discount=np.nan), "from 0 to 1"),
        (lambda: pairs(discount="0.9"), "must be a number"),
        (lambda: pairs(discount=1 - 1e-14), "too near 1"),
        (lambda: pairs(terminal=[9]), "terminal= names an unknown state.*no state 9"),
        (lambda: pairs(terminal={0: np.nan}), "finite"),
        (lambda: pairs(start=-1), "start= names an unknown state"),
        (lambda: pairs(start={0: 0.5}), "sum to 0.5"),
        (lambda: pairs(start=[2, -1, 0, 0]), "state 1 the probability -1"),
        (lambda: pairs(states="aabc"), "'a' twice"),
        (lambda: mk.from_pairs([0, 2], [0, 0], np.eye(2), rewards=[0, 0], discount=0), r"state\[1\] is 2"),
        (lambda: mk.from_pairs([-1, 0], [0, 0], np.eye(2), rewards=[0, 0], discount=0), r"state\[0\] is -1"),
        (lambda: mk.from_pairs([0, 0], [0, 1], np.eye(2), rewards=[0, 0], discount=0), "State 1 has no feasible"),
        (lambda: mk.from_pairs([], [], np.empty((0, 0)), rewards=[], discount=0), "no states"),
        (lambda: mk.from_arrays(P, rewards=R.T, discount=0.9), r"give \(4,\), \(4, 3\)"),
        (lambda: mk.from_arrays(P, rewards=R, discount=0.9, layout="ass"), r"must be \(A, S, S\)"),
        (lambda: mk.from_arrays(P[0], rewards=R, discount=0.9), r"\(S, A, S\) or"),
        (lambda: mk.from_arrays(P, rewards=R3 * np.nan, discount=0.9), "State 0, action 0: the reward is nan"),
        (lambda: mk.from_arrays([sparse.eye(2), sparse.eye(3)], rewards=[0, 0], discount=0), r"P\[1\] has shape"),
        (lambda: mk.from_table("model.csv", discount=0.9), "use load"),
        (lambda: mk.from_table(TABLE | {"cost": s}, discount=0.9), "both a reward and a cost"),
        (lambda: mk.from_table(TABLE | {"state": s[1:]}, discount=0.9), "different lengths"),
        (lambda: mk.from_table({"state": s}, discount=0.9), "no column for the action, next_state"),
        (lambda: mk.from_table(pd.DataFrame(TABLE | {"action": [None, *a[1:]]}), discount=0), "Row 0: the action"),
        (lambda: mk.from_table(TABLE | {"reward": ["x"] * len(s)}, discount=0), "Row 0: the reward is 'x'"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(mk.ModelError, match=message):
        build()


@pytest.mark.parametrize(
    "policy",
    [
        BEST,
        BEST.tolist(),
        dict(enumerate(BEST)),
        lambda state: BEST[state],
        lambda state: {BEST[state]: 1.0, 99: 0.0},
        np.eye(A)[BEST],
        np.eye(A)[BEST].tolist(),
    ],
)
def test_forms_of_policy(policy):
    assert_allclose(mk.evaluate(pairs(), policy).value, V, atol=1e-12)


def test_a_solution_is_a_policy_of_any_model_with_its_states():
    solution = mk.solve(pairs())
    for mdp in (solution.mdp, pairs()):
        assert_allclose(mk.evaluate(mdp, solution).value, V, atol=1e-12)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 0, 5, 0], "action 5 in state 2.*Choose from 0, 1, 2"),
        ([0, 0], "one for each of the 4 states"),
        ({0: 0}, "no action for state 1"),
        (np.full((S, A), 0.3), "In state 0.*sum to 0.9"),
        (np.full((S, 2), 0.5), r"shape \(4, 2\)"),
        (lambda _: {0: 2, 1: -1}, "probability -1"),
        (3, "Give a solution"),
    ],
)
def test_bad_policies(policy, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.evaluate(pairs(), policy)


def test_pandas_objects_are_read_by_label():
    names = ["c", "a", "d", "b"]
    mdp = mk.from_arrays(P, rewards=R, discount=0.9, states=names, start=pd.Series({"a": 1.0, "c": 0.0}))
    by_name = pd.Series(BEST, names).sort_index()
    frames = pd.get_dummies(by_name) * 1.0, by_name.rename_axis("state").reset_index(name="action")
    for policy in (by_name, *frames, mk.solve(mdp).to_frame().sort("state")):
        assert mk.evaluate(mdp, policy).start_value == pytest.approx(V[1])
    shuffled = pd.DataFrame(R, index=names).sort_index()
    assert mk.from_arrays(P, rewards=shuffled, discount=0.9, states=names).payoffs.tolist() == mdp.payoffs.tolist()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pairs(terminal=[0, 0, 1, 0]), "looks like a mask"),
        (lambda: pairs(terminal=pd.Series({2: 1.0})), "values or its index"),
        (lambda: pairs(terminal={2: 10}).replace(costs=R), "sign of the old payoffs"),
        (lambda: pairs(states=4), "Give a list"),
    ],
)
def test_ambiguous_arguments_are_refused(build, message):
    with pytest.raises(mk.ModelError, match=message):
        build()


def test_columns_may_leave_out_numbers_that_are_no_action():
    mdp = mk.from_pairs([0, 0], [1, 5], [[1], [1]], rewards=[0, 0], discount=0.5).replace(rewards=[[1, 3]])
    for policy in ([[0.5, 0.5]], lambda state: [0.5, 0.5], sparse.csr_array([[0.5, 0.5]])):
        assert_allclose(mk.evaluate(mdp, policy).value, 4)
