"""What is given by state or by pair goes by label, or is refused; and a model stays as it was built."""

import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import mdpkit as mk

TABLE = pl.read_csv(Path(__file__).parents[2] / "examples" / "machine.csv")
A = mk.from_table(TABLE, discount=0.95, start="New")
B = mk.from_table(TABLE.reverse(), discount=0.95, start="New")
BEST = 182.191781


def as_series(result):
    return pd.Series(result.value, result.states)


@pytest.mark.parametrize(
    "form", [lambda x: x, as_series, lambda x: x.value_of, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_terminal_values_go_by_label(form):
    given = form(mk.solve(A))
    assert mk.solve(B, horizon=1, terminal_values=given).start_value == pytest.approx(BEST)
    assert mk.evaluate(B, mk.solve(A), horizon=2, terminal_values=given).start_value == pytest.approx(BEST)
    low, high = mk.simulate(B, mk.solve(A), seed=0, horizon=1, terminal_values=given, confidence=0.999).mean_interval
    assert low < BEST < high
    assert mk.solve(B, initial=given).iterations == 1
    assert_allclose(B.q(given), mk.solve(B).q())


def test_a_horizon_solution_brings_its_terminal_values_by_label():
    plan = mk.solve(A, horizon=3, terminal_values={"Broken": 1000})
    assert mk.evaluate(B, plan).start_value == pytest.approx(18.5036, abs=1e-4)
    low, high = mk.simulate(B, plan, runs=20_000, seed=0).mean_interval
    assert low < 18.5036 < high


@pytest.mark.parametrize("options", [{"horizon": 1, "terminal_values": "given"}, {"initial": "given"}])
@pytest.mark.parametrize("form", [lambda x: x, as_series])
def test_other_labels_are_refused(options, form):
    other = mk.from_table(TABLE.with_columns(pl.col("state", "next_state").replace("Worn", "Used")), discount=0.95)
    with pytest.raises(mk.ModelError, match=r"'Worn'|'Used'"):
        mk.solve(A, **{key: form(mk.solve(other)) if x == "given" else x for key, x in options.items()})


def test_a_result_keeps_its_meaning_in_a_model_of_the_other_sense():
    mirrored = B.replace(rewards=-B.payoffs)
    assert mk.solve(mirrored, horizon=1, terminal_values=mk.solve(A)).start_value == pytest.approx(-BEST)


def test_a_default_index_that_could_be_labels_is_refused():
    mdp = mk.from_arrays(np.eye(3)[:, None], rewards=[1, 2, 3], discount=0.5, states=[2, 0, 1])
    with pytest.raises(mk.ModelError, match="positions or states"):
        mk.solve(mdp, horizon=1, terminal_values=pd.Series([5.0, 6.0, 7.0]))


def test_payoffs_by_label():
    by_state = pd.Series({"Broken": 4.0, "Failing": 3.0, "New": 1.0, "Worn": 2.0})
    expected = by_state[B.pair_states].tolist()
    by_pair = pd.Series(by_state[A.pair_states].tolist(), [A.pair_states, A.pair_actions])
    frame = pd.DataFrame(dict.fromkeys(["service", "replace", "run"], by_state))
    for given in (by_state, by_state.to_dict(), by_pair, frame, lambda state, action: by_state[state]):
        assert B.replace(costs=given).payoffs.tolist() == expected


def test_as_many_pairs_as_states_is_ambiguous():
    mdp = mk.from_pairs([0, 0, 1], [0, 1, 0], np.eye(3), rewards=[0, 0, 0], discount=0.9, terminal=2)
    with pytest.raises(mk.ModelError, match='by="state" or by="pair"'):
        mdp.replace(rewards=[1, 10, 0])
    assert mdp.replace(rewards=[1, 10, 0], by="state").payoffs.tolist() == [1, 1, 10]
    assert mdp.replace(rewards=[1, 10, 0], by="pair").payoffs.tolist() == [1, 10, 0]


@pytest.mark.parametrize("step", [0, -0.04])
@pytest.mark.parametrize("shape", [(16,), (16, 4)])
def test_a_reward_on_a_terminal_state_is_not_lost(step, shape):
    lake, rewards = mk.from_gymnasium(gymnasium.make("FrozenLake-v1"), discount=0.9), np.full(shape, float(step))
    assert (lake.replace(rewards=rewards).payoffs == step).all()
    rewards[15] = 1
    with pytest.raises(mk.ModelError, match=r"terminal=\{15: 1\}"):
        lake.replace(rewards=rewards)
    with pytest.raises(mk.ModelError, match=r"terminal=\{15: 1\}"):
        mk.from_arrays(np.full((16, 4, 16), 1 / 16), rewards=rewards, discount=0.9, terminal=15)


@pytest.mark.parametrize("use", [mk.solve, lambda mdp: mk.evaluate(mdp, "uniform"), lambda mdp: mdp.P, mk.MDP.to_frame])
def test_a_shared_matrix_cannot_change_unseen(use):
    P = sparse.csr_array([[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]])
    mdp = mk.from_pairs([0, 0, 1], [0, 1, 0], P, rewards=[1, 0, 0], discount=0.9)
    solution = mk.solve(mdp)
    assert np.shares_memory(mdp.P.data, P.data)
    P.data[:2] = 0.1, 0.9
    for stale in (lambda: use(mdp), lambda: use(mdp.replace(discount=0.5)), solution.q):
        with pytest.raises(mk.ModelError, match="has changed"):
            stale()
    P.data[:2] = 0.9, 0.1
    assert_allclose(mk.solve(mdp).value, solution.value)


def test_a_self_loop_that_rounds_below_zero_counts_as_zero():
    a, b, c = 0.3, 0.4, 0.6
    total = a + b + c
    row = [1 - a / total - b / total - c / total, a / total, b / total, c / total]
    assert row[0] < 0
    P, costs = np.array([row, *np.eye(4)[1:]])[:, None], np.arange(4.0)
    table = {"state": [0] * 4, "action": [0] * 4, "next_state": range(4), "probability": row, "cost": [1e20, 1, 1, 1]}
    worth = {1: 2, 2: 4, 3: 6}
    model = mk.Model(
        lambda s: [0], lambda s, a: zip(row, range(4), [0] * 4, strict=True), start=0, terminal=worth, discount=0.5
    )
    expected = 0.5 * (2 * a + 4 * b + 6 * c) / total
    assert mk.solve(mk.from_arrays(P, costs=costs, discount=0.5)).value[0] == pytest.approx(expected)
    assert mk.solve(mk.from_table(table, discount=0.5, terminal=worth)).value[0] == pytest.approx(1 + expected)
    assert mk.solve(model).start_value == mk.solve(model, store=False).start_value == pytest.approx(expected)
    assert mk.simulate(model, lambda s: 0, seed=0).mean == pytest.approx(expected, rel=0.05)
    assert mk.lralp(model, lambda s: 1.0, [0]).start_value == pytest.approx(expected)


def test_rates_are_not_advised_to_be_rescaled():
    with pytest.raises(mk.ModelError, match="rates") as caught:
        mk.from_arrays([[[0, 3.0]], [[5.0, 0]]], rewards=[1, 0], discount=0.9)
    assert "normalize" not in str(caught.value)


def test_the_arrays_of_pymdptoolbox_and_matlab():
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(4), (2, 4)), rng.normal(size=(2, 4, 4))
    boxed = [np.empty(2, object), np.empty(2, object)]
    boxed[0][:], boxed[1][:] = list(P), list(R)
    expected = mk.solve(mk.from_arrays(P, rewards=R, discount=0.9)).value
    for transitions, rewards in (boxed, (P.transpose(1, 2, 0), R.transpose(1, 2, 0))):
        assert_allclose(mk.solve(mk.from_arrays(transitions, rewards=rewards, discount=0.9)).value, expected)


NAMES = ["bad", "good"]
FRAME = pd.DataFrame([[1, 0], [0.1, 0.9]], index=NAMES, columns=NAMES)
PAYS = pd.Series({"bad": 0, "good": 1.0})
GOOD = 1 / (1 - 0.81)


@pytest.mark.parametrize("frame", [FRAME, FRAME[NAMES[::-1]]])
@pytest.mark.parametrize("rewards", [PAYS, PAYS[::-1], [pd.DataFrame(dict.fromkeys(NAMES, PAYS[::-1]))]])
@pytest.mark.parametrize(("states", "good"), [(NAMES[::-1], "good"), (None, 1)])
def test_frames_of_probabilities_go_by_label(frame, rewards, states, good):
    start = PAYS[::-1]
    mdp = mk.from_arrays([frame], rewards=rewards, states=states, start=start, discount=0.9, layout="ass")
    solution = mk.solve(mdp)
    assert solution.value_of(good) == solution.start_value == pytest.approx(GOOD, rel=1e-4)


@pytest.mark.parametrize("axes", [(None, None), ([1, 2], ["1", "2"]), (NAMES, ["to bad", "to good"])])
@pytest.mark.parametrize("states", [None, ["x", "y"]])
def test_frames_with_other_names_go_by_position(axes, states):
    frames = [pd.DataFrame(FRAME.to_numpy(), *axes)] * 3
    mdp = mk.from_arrays(frames, rewards=[0, 1], states=states, discount=0.9)
    assert_allclose(mk.solve(mdp).value, [0, GOOD], atol=1e-3)


def test_a_frame_that_is_half_named_or_out_of_order_is_refused():
    with pytest.raises(mk.ModelError, match="Name both"):
        mk.from_arrays([FRAME.reset_index(drop=True)], rewards=PAYS, states=NAMES[::-1], discount=0.9)
    with pytest.raises(mk.ModelError, match="columns of P are in another order"):
        mk.from_pairs([0, 1], [0, 0], FRAME, rewards=[0, 1], states=NAMES[::-1], discount=0.9)
    mdp = mk.from_pairs([0, 1], [0, 0], FRAME, rewards=PAYS[::-1], states=NAMES, discount=0.9)
    assert mdp.payoffs.tolist() == [0, 1]


def test_text_matches_the_numbers_that_it_spells():
    mdp = mk.from_arrays(np.eye(3)[:, None], rewards=pd.Series([5, 6, 7], ["2", "1", "0"]), discount=0.5)
    assert mdp.payoffs.tolist() == [7, 6, 5]
    assert mdp.replace(rewards=pd.Series([1, 2, 3], ["2", "1", "0"])).payoffs.tolist() == [3, 2, 1]


def test_an_average_result_supplies_its_bias():
    mdp = A.replace(discount=1)
    best = mk.solve(mdp, criterion="average")
    assert_allclose(mk.solve(mdp, horizon=1, terminal_values=best).value, best.value + best.bias, atol=1e-2)


def test_a_horizon_solution_that_is_misused_gets_advice_that_applies():
    solution = mk.solve(A, horizon=12)
    with pytest.raises(mk.ModelError, match="Pass the solution itself"):
        mk.evaluate(A, solution.to_frame(), horizon=12)
    with pytest.raises(ValueError, match="Leave out criterion="):
        mk.evaluate(A, solution, criterion="average")
    assert np.isfinite(mk.evaluate(A, solution.policy_at(0), criterion="average").value).all()
