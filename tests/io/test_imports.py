"""Models from Gymnasium, plain arrays, Storm's formats and logs."""

import json
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pytest
import stormpy
from gymnasium.envs.toy_text import FrozenLakeEnv
from quantecon.markov import DiscreteDP

import mdpkit as mk

ENVIRONMENTS = {
    "lake": ("FrozenLake-v1", {}, 16),
    "large lake": ("FrozenLake-v1", {"map_name": "8x8"}, 64),
    "cliff": ("CliffWalking-v1", {}, 49),
    "slippery cliff": ("CliffWalking-v1", {"is_slippery": True}, 49),
    "taxi": ("Taxi-v4", {}, 501),
    "rainy taxi": ("Taxi-v4", {"is_rainy": True}, 501),
}


def iterated(P, discount):
    """Value iteration on Gymnasium's own table."""
    rows = [(s, a, *outcome) for s in P for a in P[s] for outcome in P[s][a]]
    s, a, p, following, reward, ended = map(np.array, zip(*rows, strict=True))
    value, change = np.zeros(len(P)), 1
    while change > 1e-12:
        q = np.bincount(s * len(P[0]) + a, p * (reward + discount * ~ended * value[following]))
        best = q.reshape(len(P), -1).max(axis=1)
        value, change = best, np.abs(best - value).max()
    return value


@pytest.mark.parametrize("discount", [0.99, 1])
@pytest.mark.parametrize(("name", "options", "n_states"), ENVIRONMENTS.values(), ids=ENVIRONMENTS)
def test_environments_agree_with_an_independent_solve_and_with_acting(name, options, n_states, discount):
    env = gym.make(name, max_episode_steps=100_000, **options)
    mdp = mk.from_gymnasium(env, discount=discount)
    solution, expected = mk.solve(mdp, max_iter=2000), iterated(env.unwrapped.P, discount)
    assert mdp.states.tolist() == list(range(n_states))
    assert solution.value[: len(expected)] == pytest.approx(expected, abs=2e-6)
    assert solution.start_value == pytest.approx(env.unwrapped.initial_state_distrib @ expected, abs=2e-6)

    surprises, policy = [], solution.policy.tolist()
    for seed in range(60):
        state, total, weight, ended = env.reset(seed=seed)[0], 0, 1, False
        promised = solution.value[state]
        while not ended:
            state, reward, ended, cut_short, _ = env.step(policy[state])
            total, weight = total + weight * reward, weight * discount
            assert not cut_short
        surprises.append(total - promised)
    assert abs(np.mean(surprises)) <= 4 * np.std(surprises) / len(surprises) ** 0.5 + 2e-6


def test_termination_belongs_to_the_transition():
    P = {0: {0: [(0.5, 1, 1, True), (0.5, 1, 0, False)]}, 1: {0: [(1.0, 1, 1, False)]}}
    solution = mk.solve(mk.from_gymnasium(P, discount=0.5, start=[1, 0]))
    assert solution.value == pytest.approx([1, 2, 0])
    assert solution.start_value == pytest.approx(1)


def test_a_named_terminal_state_spares_the_extra_one():
    mdp = mk.from_gymnasium("CliffWalking-v1", discount=1, terminal={47: 20})
    assert (mdp.n_states, mk.solve(mdp).start_value) == (48, pytest.approx(7))


class Moved(FrozenLakeEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 14
        return self.s, {}


class TimeLimit(gym.Wrapper):
    """Named like one of Gymnasium's own."""


def patched(method):
    env = FrozenLakeEnv()
    setattr(env, method, lambda *_: None)
    return env


def test_an_environment_with_its_own_reset_takes_a_start():
    assert mk.from_gymnasium(Moved(), discount=0.9, start=14).start.argmax() == 14


class Shaped(FrozenLakeEnv):
    def step(self, a):
        state, reward, *rest = super().step(a)
        return state, reward - 1, *rest


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "CartPole-v1", "no table"),
        (lambda: "FrozenPond-v1", "cannot make"),
        (lambda: 3, "not a int"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (lambda: gym.wrappers.ClipReward(gym.make("Taxi-v4"), -1, 1), "ClipReward"),
        (lambda: gym.wrappers.TimeLimit(gym.wrappers.FlattenObservation(FrozenLakeEnv()), 5), "FlattenObservation"),
        (lambda: gym.wrappers.StickyAction(FrozenLakeEnv(), 0.2), "StickyAction"),
        (Shaped, "overrides step"),
        (Moved, "overrides reset"),
        (lambda: patched("reset"), "overrides reset"),
        (lambda: patched("step"), "overrides step"),
        (lambda: TimeLimit(FrozenLakeEnv()), "wrapper TimeLimit"),
        (lambda: {0: {0: [(1.0, 0, 1)]}}, "another form"),
        (lambda: {0: {0: [(1.0, 3, 1, False)]}}, "leads to state 3"),
        (lambda: {0: {0: [(0.5, 0, 1, False)]}}, "sum to 0.5"),
    ],
)
def test_environments_that_are_refused(make, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.from_gymnasium(make(), discount=0.9)


@pytest.fixture
def arrays(tmp_path):
    def read(contents, **options):
        np.savez(tmp_path / "model.npz", **contents)
        return mk.load(tmp_path / "model.npz", **options)

    return read


P = np.random.default_rng(0).dirichlet(np.ones(3), (3, 2))
R = np.random.default_rng(1).normal(size=(3, 2))
PAIRS = {"s_indices": [0, 0, 1, 1, 2, 2], "a_indices": [0, 1] * 3}


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        ({"P": P, "R": R, "gamma": 0.9}, {}),
        ({"Transitions": P.swapaxes(0, 1), "REWARD": R, "notes": np.array([{}])}, {"discount": 0.9}),
        ({"tx_mat": P, "r_mat": R[..., None] + 0 * P, "discount": 0.5}, {"discount": 0.9}),
        ({"Q": P.reshape(6, 3), "R": R.ravel(), "beta": [0.9], **PAIRS}, {}),
        ({"P": P, "T": 10, "pay": R, "cost": R, "g": 0.9}, {"columns": {"P": "P", "rewards": "pay", "discount": "g"}}),
    ],
)
def test_arrays_are_known_by_their_keys(arrays, contents, options):
    assert mk.solve(arrays(contents, **options)).value == pytest.approx(DiscreteDP(R, P, 0.9).solve().v, abs=1e-6)


def test_square_arrays_need_a_layout_unless_named_as_by_quantecon(arrays):
    square, costs = np.array([[[1, 0], [1, 0]], [[0, 1], [0, 1]]]), [[0, -1], [-5, -2]]
    with pytest.raises(mk.ModelError, match=r"model\.npz.*layout="):
        arrays({"P": square, "costs": costs}, discount=0.5)
    for contents, layout in (({"Q": square}, None), ({"P": square.swapaxes(0, 1)}, "ass")):
        mdp = arrays(contents | {"costs": costs}, discount=0.5, layout=layout)
        assert mk.solve(mdp).value == pytest.approx([-2, -10])


def test_arrays_with_names_a_start_and_terminal_states(arrays):
    names = {"states": [b"a", b"b", b"c"], "actions": ["x", "y"], "terminal": 2, "start": 1}
    for form in ({"P": P, "R": R}, {"Q": P.reshape(6, 3), "R": R.ravel(), **PAIRS}):
        mdp = arrays(form | names, discount=1, terminal={"a": 4})
        assert (mdp.terminal.tolist(), mdp.pair_actions.tolist()) == ([True, False, True], ["x", "y"])
        assert mk.solve(mdp).start_value == pytest.approx(((R[1] + 4 * P[1, :, 0]) / (1 - P[1, :, 1])).max())
    mdp = arrays({"P": P, "R": R, "d_0": [1, 0, 0]}, discount=0.9, terminal={"2": 0}, start="1")
    assert (mdp.terminal.tolist(), mdp.start.tolist()) == ([False, False, True], [0, 1, 0])


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ({"P": P, "T": P, "R": R}, {}, "Both P and T.*keys are P, T, R"),
        ({"P": P, "R": R, "C": R}, {}, "both rewards, R, and costs, C"),
        ({"arr_0": P, "arr_1": R}, {}, "transitions.*keys are arr_0, arr_1"),
        ({"P": P, "R": R}, {}, "no single discount"),
        ({"P": P, "R": R}, {"columns": {"rewards": "X"}}, "no key 'X'"),
        ({"P": P, "R": R}, {"columns": {"prizes": "R"}}, "The roles are"),
        ({"Q": P, "R": R, "s_indices": [0]}, {}, "a_indices"),
        ({"P": P[0], "R": R}, {"discount": 0.9}, "have shape"),
        ({"P": np.array([{}]), "R": R}, {}, "Cannot read P"),
    ],
)
def test_arrays_that_are_refused(arrays, contents, options, message):
    with pytest.raises(mk.ModelError, match=message):
        arrays(contents, **options)


CLIMB = """
mdp
const int top;
const double grip;
module climber
    step : [0..top] init 1;
    fallen : bool init false;
    [climb] !fallen & step < top -> grip : (step'=step+1) + 1-grip : (step'=max(step-1, 0));
    [leap] !fallen & step < top -> 0.6 : (step'=min(step+2, top)) + 0.4 : (fallen'=true);
    [leap] !fallen & step = 0 -> 0.1 : (step'=top) + 0.9 : (fallen'=true);
    [] !fallen & step = 1 -> (step'=2);
endmodule
label "summit" = step = top;
label "over" = step = top | fallen;
rewards "effort"
    true : 0.5;
    [climb] true : 1 + step;
endrewards
rewards "leaps"
    [leap] true : 1;
endrewards
"""
CONSTANTS = {"top": 4, "grip": "0.7"}


def checked_by_storm(model, formula):
    result = stormpy.model_checking(model, stormpy.parse_properties(formula)[0])
    return pytest.approx(result.get_value(model.initial_states[0]), rel=1e-5)


@pytest.fixture
def climb(tmp_path):
    """Storm's own model, whose files lie in `tmp_path`."""
    (tmp_path / "climb.nm").write_text(CLIMB)
    program = stormpy.instantiate_constants(stormpy.parse_prism_program(tmp_path / "climb.nm"), "top=4,grip=0.7")[0]
    model = stormpy.build_model(program, options=stormpy.BuilderOptions(build_full=True))
    stormpy.io.export_jani_to_file(tmp_path / "climb.jani", program.to_jani([])[0])
    stormpy.io.export_to_drn(model, tmp_path / "climb.drn")
    stormpy.io.export_to_umb(model, tmp_path / "climb.umb")
    return model


@pytest.mark.parametrize("suffix", ["nm", "jani", "drn", "umb"])
@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ({"costs": "effort", "terminal": "over"}, 'R{"effort"}min=? [F "over"]'),
        ({"rewards": "effort", "terminal": ["over"]}, 'R{"effort"}max=? [F "over"]'),
        ({"rewards": "leaps", "terminal": {"over": 0}}, 'R{"leaps"}max=? [F "over"]'),
        ({"rewards": "none", "terminal": {"summit": 1}}, 'Pmax=? [F "summit"]'),
        ({"costs": "none", "terminal": {"summit": 1}}, 'Pmin=? [F "summit"]'),
    ],
)
def test_storm_formats_agree_with_storm(tmp_path, climb, suffix, options, formula):
    constants = CONSTANTS if suffix == "nm" else None
    mdp = mk.load(tmp_path / f"climb.{suffix}", discount=1, constants=constants, **options)
    assert mk.solve(mdp).start_value == checked_by_storm(climb, formula)
    assert {"climb", "leap"} < set(mdp.pair_actions)


def test_prism_variables_and_actions_keep_their_names(tmp_path, climb):
    mdp = mk.load(tmp_path / "climb.nm", discount=0.9, constants=CONSTANTS, costs="effort", terminal={"(1, 1)": 3})
    assert set(mk.solve(mdp).to_frame().columns[:2]) == {"step_", "fallen"}
    assert (mdp.n_states, mk.solve(mdp).value_of((1, 1))) == (climb.nr_states, 3)
    at_the_foot = mdp.pair_actions[(mdp.pair_states == 0).all(axis=1)]
    assert [name.partition("#")[:2] for name in at_the_foot] == [("climb", ""), ("leap", "#"), ("leap", "#")]


def test_explicit_files_with_state_and_transition_rewards(tmp_path, capfd):
    files = {
        "coin.tra": "dtmc\n0 0 0.75\n0 1 0.25\n1 1 1\n",
        "coin.lab": "#DECLARATION\ninit heads\n#END\n0 init\n1 heads\n",
        "coin.state.rew": "0 1\n",
        "coin.trans.rew": "0 1 10\n",
    }
    for name, contents in files.items():
        (tmp_path / name).write_text(contents)
    assert mk.solve(mk.load(tmp_path / "coin.tra", discount=1, terminal="heads")).start_value == pytest.approx(14)
    (tmp_path / "coin.tails.trans.rew").write_text("0 0 1\n")
    mdp = mk.load(tmp_path / "coin.tra", discount=1, terminal="heads", costs="tails")
    assert mk.solve(mdp).start_value == pytest.approx(3)
    with pytest.raises(mk.ModelError, match="default, tails, none"):
        mk.load(tmp_path / "coin.tra", discount=1)
    assert capfd.readouterr() == ("", "")


WALK = "module m x : [0..2]; [] x < {} -> 0.1 : (x'=x+1) + 0.9 : (x'=x); endmodule label \"goal\" = x = 2;"


NAMES = """
label "out_of_bounds" = x = 1;
rewards "none" true : 1; endrewards
rewards "default" true : 2; endrewards
rewards true : 3; endrewards
"""


@pytest.mark.parametrize(
    ("rewards", "terminal", "expected"),
    [
        ("none", {"goal": 1}, 1),
        ("none", "goal", 20),
        ('"none"', {"goal": 1}, 21),
        ("default", "out_of_bounds", 20),
        ("default_", "out_of_bounds", 30),
    ],
)
def test_a_model_s_own_names_never_clash_with_ours_or_storm_s(tmp_path, rewards, terminal, expected):
    (path := tmp_path / "walk.pm").write_text(f"dtmc {WALK.format(2)} {NAMES}")
    mdp = mk.load(path, discount=1, rewards=rewards, terminal=terminal)
    assert mk.solve(mdp).start_value == pytest.approx(expected)


def test_jani_s_properties_say_which_rewards_count(tmp_path):
    (tmp_path / "walk.pm").write_text(f'dtmc {WALK.format(2)} rewards "r" true : 1; [] true : 2; endrewards')
    path = tmp_path / "walk.jani"
    stormpy.io.export_jani_to_file(path, stormpy.parse_prism_program(tmp_path / "walk.pm").to_jani([])[0])

    def define(**ways):
        properties = []
        for name, accumulate in ways.items():
            values = {"op": "Emin", "exp": "r", "reach": "goal", "accumulate": accumulate}
            expression = {"op": "filter", "fun": "values", "states": {"op": "initial"}, "values": values}
            properties.append({"name": name, "expression": expression})
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"properties": properties}))

    def value(**options):
        return mk.solve(mk.load(path, discount=1, terminal="goal", **options)).start_value

    for accumulate in (["steps"], ["exit"], ["steps", "exit"], ["steps", "time"]):
        define(only=accumulate)
        program, properties = stormpy.parse_jani_model(path)
        model = stormpy.build_model(program, properties)
        expected = stormpy.model_checking(model, properties[0]).get_value(model.initial_states[0])
        assert value() == pytest.approx(expected, rel=1e-5)
    define(moves=["steps"], stays=["exit"])
    assert (value(costs="moves"), value(costs="stays")) == pytest.approx((40, 20))
    with pytest.raises(mk.ModelError, match=r"different ways.*moves, stays"):
        value()


def test_reachability_in_a_chain_with_several_initial_states(tmp_path):
    (path := tmp_path / "walk.pm").write_text(f"dtmc {WALK.format(2)} init x > 0 endinit")
    solution = mk.solve(mk.load(path, discount=0.5, terminal={"goal": 1}))
    assert (solution.value_of(1), solution.start_value) == pytest.approx((1 / 11, 6 / 11), abs=1e-6)


@pytest.mark.parametrize(
    ("name", "contents", "options", "message"),
    [
        ("m.prism", f"ctmc {WALK.format(2)}", {}, "continuous time"),
        ("m.prism", f"pomdp observables x endobservables {WALK.format(2)}", {}, "partially observable"),
        ("m.pm", f"dtmc {WALK.format(3)}", {}, "out of its range"),
        ("m.pm", f"dtmc {WALK.format(3)} {NAMES}", {}, "out of its range"),
        ("m.pm", f"dtmc {WALK.format(2)}", {}, "no rewards.*labels are deadlock, goal, init"),
        ("m.pm", f"dtmc {WALK.format(2)}".replace("0.9", "0.8"), {"rewards": "none"}, "sum to"),
        ("m.pm", "dtmc module", {}, "Storm cannot read"),
        ("m.jani", "{", {}, "Storm cannot read"),
        ("m.umb", "text", {}, "Storm cannot read"),
        ("m.drn", "text", {}, "Storm cannot read"),
        ("m.drn", "", {"constants": {"n": 1}}, "Only PRISM and JANI"),
        ("m.tra", "dtmc\n0 0 1\n", {}, r"m\.lab"),
        ("m.nm", CLIMB, {"constants": {"top": 4}}, "leaves grip open.*parametric"),
        ("m.nm", CLIMB, {"constants": CONSTANTS | {"tip": 1}}, "no constant 'tip'"),
        ("m.nm", CLIMB, {"constants": CONSTANTS | {"top": "high"}}, "Storm cannot read"),
        ("m.nm", CLIMB, {"constants": CONSTANTS}, "several.*effort, leaps"),
        ("m.nm", CLIMB, {"constants": CONSTANTS, "costs": "time"}, "no reward structure 'time'"),
        ("m.nm", CLIMB, {"costs": "effort", "rewards": "leaps"}, "not both"),
        ("m.nm", CLIMB, {"constants": CONSTANTS, "costs": "leaps", "terminal": "top"}, "labels are"),
        ("m.nm", CLIMB, {"constants": CONSTANTS, "costs": "leaps", "terminal": {"over": 0, "summit": 1}}, "both 0 and"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_storm_models_that_are_refused(tmp_path, capfd, name, contents, options, message):
    (tmp_path / name).write_text(contents)
    with pytest.raises(mk.ModelError, match=f"{name}: .*{message}"):
        mk.load(tmp_path / name, discount=1, **options)
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "stormpy", None)
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(mk.ModelError, match=r"pip install stormpy"):
        mk.load(tmp_path / "m.nm", discount=1)
    with pytest.raises(mk.ModelError, match=r"pip install gymnasium"):
        mk.from_gymnasium("Taxi-v4", discount=1)


def log(*rows, payoff="reward"):
    names = ("state", "action", "next_state", payoff, "terminated")
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=False))


@pytest.mark.parametrize("form", [dict, pl.DataFrame, pd.DataFrame])
def test_a_log_is_counted(form):
    rows = [("a", "go", "a", 1, "no"), ("a", "go", "a", 3, "no"), ("a", "go", "a", 8, "yes"), ("a", "bet", "b", 9, "1")]
    mdp = mk.from_log(form(log(*rows)), discount=1, min_count=2, start="a")
    assert mdp.counts.rows() == [("a", "go", 3, True), ("a", "bet", 1, False)]
    assert (mdp.states.tolist(), mdp.terminal.tolist()) == (["a", "b", "end"], [False, True, True])
    assert mk.solve(mdp).start_value == pytest.approx(12)


def test_a_long_log_recovers_its_model(tmp_path):
    rng, n = np.random.default_rng(0), 300_000
    state, action = rng.integers(3, size=n), rng.integers(2, size=n)
    following = (rng.random((n, 1)) > P[state, action].cumsum(axis=1)).sum(axis=1)
    table = {"s": 10 * state, "a": action, "then": 10 * following, "cost": R[state, action] + rng.normal(size=n)}
    mdp = mk.from_log(table, discount=0.9, columns={"next_state": "then"})
    assert mdp.P.toarray() == pytest.approx(P.reshape(6, 3), abs=0.01)
    assert mdp.payoffs == pytest.approx(R.ravel(), abs=0.02)
    assert (mdp.sense, mdp.states.tolist(), mdp.counts["count"].sum()) == ("min", [0, 10, 20], n)
    mk.save(mdp, tmp_path / "estimate.npz")
    assert mk.solve(mk.load(tmp_path / "estimate.npz")).value == pytest.approx(mk.solve(mdp).value)


@pytest.mark.parametrize(("payoff", "sign"), [("reward", -1), ("cost", 1)])
def test_an_unknown_state_never_looks_attractive(payoff, sign):
    table = log(((0, 0), "stay", (0, 0), sign), ((0, 0), "flee", (0, 1), 2 * sign), payoff=payoff)
    with pytest.warns(mk.UnseenWarning, match=r"such as \(0, 1\)"):
        mdp = mk.from_log(table, discount=0.5)
    assert (mdp.unknown_states, mdp.terminal.any()) == ([(0, 1)], False)
    assert mk.solve(mdp).value == pytest.approx([2 * sign, 4 * sign])
    assert mk.solve(mdp.replace(discount=0.999)).action((0, 0)) == "stay"
    with pytest.raises(mk.ModelError, match="no worst value"):
        mk.from_log(table, discount=1)
    for options in ({"unknown": 3 * sign}, {"terminal": {(0, 1): 3 * sign}}):
        assert mk.solve(mk.from_log(table, discount=1, **options)).value == pytest.approx([5 * sign, 3 * sign])


def test_a_state_with_only_rare_pairs_is_no_better_than_the_worst_ending():
    table = log(*[(0, 0, 1, 1)] * 2, *[(0, 1, 2, 1)] * 2, (1, 0, 1, 100))
    with pytest.warns(mk.UnseenWarning):
        mdp = mk.from_log(table, discount=0.9, min_count=2, terminal={2: -50})
    assert mk.solve(mdp).value == pytest.approx([-44, -50, -50])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (log((0, 0, 0, 1.0), (0, 0, 0, -np.inf)), {}, "Row 1: the reward is -inf"),
        (log((0, 0, 0, 1.0), (0, 0, 0, np.nan)), {}, "Row 1: the reward is missing"),
        (log((0, 0, 0, 1, "perhaps")), {}, "Row 0: terminated is 'perhaps'"),
        (log((0, 0, 0, 1)) | {"probability": [1]}, {}, "does not belong"),
        (log((0, 0, 0, 1)), {"min_count": 2}, "Lower min_count"),
        (log((0, 0, 0, 1)), {"unknown": "worst"}, "Give a number"),
    ],
)
def test_logs_that_are_refused(table, options, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.from_log(table, discount=0.9, **options)
