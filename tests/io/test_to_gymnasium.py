"""Environments made from models."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import mdpkit as mk
from tests.centre import centre

BET = {"state": ["in"] * 3, "action": ["bet", "bet", "go"], "next_state": ["in", "in", "out"]}
BET |= {"probability": [0.5, 0.5, 1], "cost": [-3, 1, 2]}


def halving():
    def spill(level):
        yield 0.5, level / 2, 1.0
        yield 0.5, level, 0.0

    grid = np.linspace(0, 1, 4)
    return mk.Model(
        lambda x: [0, 1], lambda x, a: [(1, a or x, x - a / 2)], then=[spill], grid=grid, start=0.5, discount=0.5
    )


def stored_bet():
    return mk.from_table(BET, discount=0.5, terminal={"out": 10}, start="in")


@pytest.mark.parametrize(("build", "observe"), [(stored_bet, "position"), (halving, "state"), (centre, "position")])
def test_the_checker_passes(build, observe):
    check_env(mk.to_gymnasium(build(), observe=observe))


@pytest.mark.parametrize("build", [stored_bet, halving, lambda: centre(10.0, room=3)])
def test_returns_estimate_the_value(build):
    model = build()
    best, env, returns = mk.solve(model), mk.to_gymnasium(model, max_steps=25), []
    for seed in range(150):
        (_, info), total, weight, over = env.reset(seed=seed), 0.0, 1.0, False
        while not over:
            _, reward, ended, cut, info = env.step(env.unwrapped.actions.index(best.action(info["state"])))
            total += weight * reward
            weight *= model.discount
            over = ended or cut
        returns.append(total if model.sense == "max" else -total)
    assert np.mean(returns) == pytest.approx(best.start_value, abs=3 * np.std(returns) / np.sqrt(150))


def test_each_transition_pays_its_own(tmp_path):
    mk.save(stored_bet(), tmp_path / "m.npz")
    env = mk.to_gymnasium(mk.load(tmp_path / "m.npz"))
    env.reset(seed=0)
    assert {env.step(0)[1] for _ in range(30)} == {3, -1}
    assert env.step(1)[1:3] == (-7, True)
    env = mk.to_gymnasium(stored_bet().replace(costs=[4, 5], by="pair"))
    env.reset(seed=0)
    assert env.step(0)[1] == -4
    coin = mk.from_arrays(
        np.full((2, 1, 2), 0.5), rewards=np.tile([0, 7], (2, 1, 1)), discount=0.5, start=0, layout="sas"
    )
    env = mk.to_gymnasium(coin)
    env.reset(seed=0)
    assert {env.step(0)[:2] for _ in range(30)} == {(0, 0), (1, 7)}


def test_masks():
    env = mk.to_gymnasium(centre(room=2))
    _, info = env.reset(options={"state": 2})
    assert [env.actions[i] for i in np.flatnonzero(info["action_mask"])] == ["none"]
    assert env.action_masks().tolist() == info["action_mask"].astype(bool).tolist()
    assert env.actions[env.step(env.actions.index("all"))[4]["action"]] == "none"


def test_a_model_without_end():
    model = mk.Model(lambda n: [1, 2], lambda n, a: [(1.0, n + a, 0)], start=0, discount=0.9)
    env = mk.to_gymnasium(model, observe="state", actions=[2, 1])
    env.reset()
    assert env.step(0)[0].tolist() == [2]
    with pytest.raises(mk.ModelError, match="leaves out"):
        mk.to_gymnasium(model, observe="state", actions=[2]).reset()


def test_only_a_small_model_keeps_each_transitions_payoff(monkeypatch):
    assert mk.from_table(BET, discount=0.9, terminal=["out"]).own_payoffs.tolist() == BET["cost"]
    monkeypatch.setattr("mdpkit.model.rows.MOST_OWN_PAYOFFS", 2)
    large = mk.from_table(BET, discount=0.9, terminal=["out"], start="in")
    assert large.own_payoffs is None
    env = mk.to_gymnasium(large)
    env.reset(seed=0)
    assert env.step(0)[1] == 1
