"""Learning, against exact solutions."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import mdpkit as mk
from benchmarks.models import frozen_lake
from mdpkit.learning.stopping import Samples, StoppingProblem

SMALL = mk.tabulate(mk.gallery.location(3, discount=0.7).replace(terminal={(3, 3): 2}))
OPTIMAL = mk.solve(SMALL, tol=1e-11)


@pytest.mark.parametrize("method", ["enhanced", "watkins"])
@pytest.mark.parametrize("name", ["location", "automobile", "lake"])
def test_the_defaults_come_within_one_percent(method, name):
    mdp = frozen_lake() if name == "lake" else mk.tabulate(mk.gallery.MODELS[name]())
    run, optimal = mk.learn(mdp, method, seed=0), mk.solve(mdp, tol=1e-8)
    loss = np.abs(mk.evaluate(mdp, run).value - optimal.value)
    assert (loss <= 0.01 * np.abs(optimal.value) + 1e-8)[: 1 if name == "lake" else None].all()
    assert loss.max() <= run.loss_bound + 1e-8
    assert np.abs(run.value - optimal.value).max() <= run.error_bound + 1e-8
    assert ((run.lower <= optimal.upper) & (optimal.lower <= run.upper)).all()
    assert run.curve[-1].steps == run.steps
    assert not run.unseen


@pytest.mark.parametrize(
    "options",
    [
        {"exploration": "uniform"},
        {"exploration": lambda state: {1: 0.9, 3: 0.1}},
        {"renew": 25, "exploration": 0.2},
        {"batch": 50, "delay": 333, "order": "random"},
        {"method": "watkins", "batch": 24, "delay": 5},
        {"step_size": lambda n: n**-0.8},
    ],
)
def test_any_settings_reach_the_optimal_q(options):
    assert_allclose(mk.learn(SMALL, steps=3_000_000, seed=1, **options).q(), OPTIMAL.q(), atol=0.02)


@pytest.mark.filterwarnings("ignore::mdpkit.ConvergenceWarning")
def test_the_rules_by_hand():
    """Two loops that pay 1 and 2, at discount 1/2 and step size 1/2."""
    mdp = mk.from_pairs([0, 0], [0, 1], [[1], [1]], rewards=[1, 2], discount=0.5)

    def q(steps, **options):
        return mk.learn(mdp, steps=steps, step_size=0.5, **options).q().tolist()

    assert q(3, method="watkins") == [0.5 / 2 + (1 + 1.125 / 2) / 2, (2 + 0.5 / 2) / 2]
    assert q(3, renew=9) == [0.5 / 2 + (1 + 0.5 / 2) / 2, 1.125]  # μ is still the first action, and J still 0
    assert q(2, method="watkins", batch=2) == q(3, method="watkins", delay=1) == [0.5, 1]
    assert mk.learn(mdp, steps=1).unseen == [(0, 1)]


@pytest.mark.filterwarnings("ignore::mdpkit.ConvergenceWarning")
def test_a_run_is_seeded_and_can_be_continued():
    options = {"seed": 3, "batch": 7, "delay": 3, "order": "random", "exploration": 0.5}
    whole = mk.learn(SMALL, steps=5000, **options)
    assert_array_equal(mk.learn(SMALL, steps=1234, **options).resume(3766).q(), whole.q())
    assert (mk.learn(SMALL, steps=5000, **options | {"seed": 4}).q() != whole.q()).any()


def test_from_a_sampling_function():
    def sample(state, action, rng):
        if action == "quit":
            return "home", 1.0
        return ("hired", 10 + rng.normal()) if rng.random() < 0.2 else (state, 0.0)

    sampler = mk.Sampler(lambda s: ["look", "quit"] * (s == "search"), sample, start="search", discount=0.9)
    run = mk.learn(sampler, steps=100_000, seed=0)
    assert (run.action("search"), run.action("hired"), run.error_bound, run.lower) == ("look", None, None, None)
    assert run.value_of("search") == pytest.approx(2 / 0.28, rel=0.01)


def test_from_an_environment():
    run, mdp = mk.learn(gymnasium.make("FrozenLake8x8-v1"), discount=0.99, seed=0), frozen_lake()
    assert mk.evaluate(mdp, run).start_value >= 0.99 * mk.solve(mdp).start_value
    assert run.states.tolist() == list(range(64))
    assert not run.unseen


class Endless(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(1)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, seed=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, self.terminates, not self.terminates, {}


@pytest.mark.parametrize(("terminates", "value"), [(True, 1), (False, 10)])
def test_truncation_is_not_termination(terminates, value):
    assert mk.learn(Endless(terminates), steps=100, discount=0.9).value_of(0) == pytest.approx(value, rel=1e-3)


def test_from_a_log():
    rows = [("a", "go", "b", 1, 0), ("a", "go", "a", 3, 0), ("b", "go", "a", 8, 1), ("a", "peek", "c", 0, 0)]
    log = pd.DataFrame(rows, columns=["state", "action", "next_state", "cost", "done"])
    assert mk.learn(log, discount=0.5, terminal="c").action("a") == "peek"
    with pytest.warns(mk.UnseenWarning, match="such as 'c'"):
        run = mk.learn(log, discount=0.5, seed=0)
    assert dict(zip(run.pairs, run.q(), strict=True)) == pytest.approx(
        {("a", "go"): 16 / 3, ("a", "peek"): 8, ("b", "go"): 8}, rel=0.01
    )
    assert run.unseen == [("b", "peek"), ("c", "go"), ("c", "peek")]
    assert run.to_frame()["action"].to_list() == ["go", "go", None]
    assert run.loss_bound is None


@pytest.mark.filterwarnings("ignore::mdpkit.ConvergenceWarning", "ignore::mdpkit.UnseenWarning")
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (SMALL, {"steps": 10}),
        (SMALL, {"steps": 5000, "features": np.eye(9)}),
        (gymnasium.make("CliffWalking-v1"), {"steps": 50, "discount": 0.9}),
        ({"state": ["a", "a"], "action": ["go", "peek"], "next_state": ["a", "c"], "cost": [1, 0]}, {"discount": 0.5}),
    ],
)
def test_a_saved_run_comes_back_whole(source, options, tmp_path):
    run = mk.learn(source, seed=0, **options)
    mk.save(run, tmp_path / "run.npz")
    mk.save(mk.load(tmp_path / "run.npz"), tmp_path / "again.npz")
    loaded = mk.load(tmp_path / "again.npz")
    for name in [
        "pairs",
        "unseen",
        "curve",
        "coefficients",
        "interval",
        "loss_bound",
        "lower",
        "converged",
        "steps",
        "seed",
        "states",
        "policy",
    ]:
        assert_equal(getattr(loaded, name), getattr(run, name))
    assert (str(loaded), loaded.q().tolist()) == (str(run), run.q().tolist())
    assert loaded.to_frame().equals(run.to_frame())
    assert loaded.episodes.equals(run.episodes)
    with pytest.raises(mk.ModelError, match="Resume the original"):
        loaded.resume()


def test_an_unconverged_run_warns():
    with pytest.warns(mk.ConvergenceWarning, match="not converged after 1,000 samples") as caught:
        run = mk.learn(mk.gallery.queue(size=50), steps=1000, seed=0)
    assert (run.converged, caught[0].filename) == (False, __file__)


def test_kept_samples_give_the_solution_of_their_model():
    """Two queues in series, at a discount that replaying the samples would take for ever to settle."""
    rows = []

    def sample(state, action, rng):
        (x, y), event = state, rng.random()
        if event < 0.25:
            following = min(x + 1, 7), y
        elif event < 0.4 + 0.2 * (action & 1):
            following = (x - 1, y + 1) if x and y < 7 else state
        else:
            following = (x, max(y - 1, 0)) if event > 0.85 - 0.2 * (action >> 1) else state
        rows.append((state, action, following, x + 2.0 * y + 10 * action.bit_count()))
        return rows[-1][2:]

    sampler = mk.Sampler(lambda state: range(4), sample, start=(0, 0), discount=0.999, sense="min")
    run = mk.learn(sampler, "watkins", steps=30_000, seed=0, step_size=1e-3)
    log = dict(zip(("state", "action", "next_state", "cost"), map(list, zip(*rows, strict=True)), strict=True))
    implied = mk.from_log(log, discount=0.999, start=(0, 0), cautious=False)
    assert len(rows) == run.steps == 30_000
    assert mk.evaluate(implied, run).start_value == pytest.approx(mk.solve(implied).start_value)


def test_the_cliff_can_be_evaluated_and_its_curve_ends_at_the_optimum():
    env = gymnasium.make("CliffWalking-v1")
    run, mdp = mk.learn(env, discount=0.99, steps=10_000, seed=0), mk.from_gymnasium(env, discount=0.99)
    worth = -(1 - 0.99**13) / 0.01
    assert run.action(40) is None  # over the edge, where nobody stands
    assert mk.evaluate(mdp, run).start_value == pytest.approx(worth)
    assert mk.simulate(mdp, run, runs=2).mean == pytest.approx(worth)
    earned, episodes = mk.plot(run, exact=mk.solve(mdp)).axes
    assert [line.get_ydata()[-1] for line in earned.lines] == pytest.approx([worth, worth])
    assert episodes.collections[0].get_offsets()[:, 1].max() == run.episodes["total"].max() == -13


def test_evaluating_a_table_warns_of_a_gap_that_it_can_reach():
    log = {"state": [0, 0], "action": [0, 0], "next_state": [0, 0], "reward": [1, 1]}
    mdp = mk.from_pairs([0, 1], [0, 0], [[0.5, 0.5], [0, 1]], rewards=[1, 0], discount=0.5, start=0)
    with pytest.warns(mk.UnseenWarning, match="such as 1"):
        assert mk.evaluate(mdp, mk.learn(log, discount=0.5)).start_value == pytest.approx(4 / 3)


@pytest.mark.parametrize("seed", range(5))
def test_taxi(seed):
    env = gymnasium.make(next(name for name in gymnasium.registry if name.startswith("Taxi")))
    run = mk.learn(env, discount=0.99, steps=50_000, seed=seed)
    assert mk.evaluate(mk.from_gymnasium(env, discount=0.99), run).start_value == pytest.approx(6.33, abs=0.02)


def test_the_behaviour_takes_every_step():
    taken = []

    def sample(state, action, rng):
        taken.append(action)
        return 1 - state, float(action)

    sampler = mk.Sampler(lambda state: range(3), sample, start=0, discount=0.5)
    behaviour = mk.ByStep({0: lambda state: 0, 40: {0: 1, 1: 1}, 80: "greedy"})
    run = mk.learn(sampler, steps=400, behaviour=behaviour, features="table")
    assert (taken[:80], set(taken[100:])) == ([0] * 40 + [1] * 40, {1})
    assert run.unseen == [(0, 2), (1, 2)]
    assert mk.learn(SMALL, steps=3000, seed=0, behaviour="uniform").action((1, 1)) == OPTIMAL.action((1, 1))


@pytest.mark.filterwarnings("ignore::mdpkit.ConvergenceWarning")
def test_nu_follows_a_schedule():
    gains = mk.gallery.random(states=5, actions=3, successors=2, discount=0.9)

    def q(exploration):
        return mk.learn(gains, steps=400, seed=0, renew=50, exploration=exploration).q().tolist()

    assert q(mk.ByStep({0: "uniform", 400: "greedy"})) == q("uniform") != q("greedy")
    assert q(mk.ByStep({0: 1, 200: 0})) == q(mk.ByStep(lambda step: float(step < 200))) != q("uniform")
    asked = []
    solution = mk.solve(SMALL, "enhanced", exploration=mk.ByStep(lambda k: asked.append(k) or 1 / (1 + k)))
    assert_allclose(solution.value, OPTIMAL.value, atol=1e-6)
    assert asked[-1] > 1


@pytest.mark.parametrize("fit", ["least-squares", "td"])
def test_one_hot_features_reach_the_optimal_q(fit):
    run = mk.learn(SMALL, features=np.eye(9), fit=fit, steps=8_000_000, seed=0)
    assert_allclose(run.q(), OPTIMAL.q(), atol=0.03)
    assert run.coefficients[2][0] == pytest.approx(run.q()[1])


@pytest.mark.parametrize("seed", range(5))
def test_features_on_the_queue(seed):
    mdp = mk.tabulate(mk.gallery.queue())
    run = mk.learn(mdp, features=mk.features.polynomial(3), seed=seed)
    assert mk.evaluate(mdp, run).value.mean() >= 1.05 * -236.724337


def test_off_policy_td_diverges_and_the_stopping_problem_does_not():
    """The target policy always goes to a pair with twice the feature; the behaviour goes there half of the time."""
    feature, discount = np.array([1.0, 2.0]), 0.99
    visits = np.random.default_rng(0).integers(2, size=20_001)
    weight = 1.0
    for node in visits[:-1]:
        weight += 0.01 * feature[node] * (discount * feature[1] - feature[node]) * weight
    assert weight > 1e20

    problem = StoppingProblem(feature[:, None], Samples(visits[:-1], visits[1:], np.zeros(20_000)), False, discount)
    r, stop = np.array([1e6]), np.full(2, 2.0)
    for _ in range(20):
        r = problem.temporal_differences(r, stop, slice(None), 0.1)
    assert_allclose(problem.least_squares(r, stop), r, rtol=0.1)
    assert 1 < r[0] < 3


@pytest.mark.parametrize("fit", ["least-squares", "td"])
def test_optimal_stopping_matches_the_exact_solution(fit):
    def transitions(price, exercise):
        if exercise:
            yield 1, -1, max(6 - price, 0)
        else:
            yield 0.5, max(price - 1, 0), -0.01
            yield 0.5, min(price + 1, 9), -0.01

    exact = mk.solve(mk.Model(lambda price: range(2 * (price >= 0)), transitions, start=5, discount=0.95))
    rng, paths = np.random.default_rng(0), [np.arange(1000) % 10]
    for _ in range(100):
        paths.append((paths[-1] + rng.choice([-1, 1], 1000)).clip(0, 9))
    features = mk.features.tiles(np.arange(11.0))
    rule = mk.optimal_stopping(
        np.transpose(paths), lambda p: max(6 - p, 0), features, 0.95, running=lambda p: -0.01, fit=fit
    )
    assert [rule.stops(price) for price in range(10)] == [exact.action(price) == 1 for price in range(10)]
    assert_allclose([rule.value_of(price) for price in range(10)], exact.value[1:], atol=0.05)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (SMALL, {"method": "sarsa"}, "enhanced"),
        (SMALL, {"step_size": 2}, "at most 1"),
        (SMALL, {"features": np.eye(9), "method": "watkins"}, "only the enhanced rule"),
        (Endless(True), {}, "discount="),
        (gymnasium.make("CartPole-v1"), {"discount": 0.9, "features": "table"}, "discrete observations"),
        (gymnasium.make("CartPole-v1"), {"discount": 0.9, "method": "watkins"}, "needs features"),
        (Endless(True), {"discount": 0.9, "behaviour": lambda state: 7}, "not feasible"),
        (Endless(True), {"discount": 0.9, "behaviour": 1.5}, "behaviour must be"),
        (SMALL, {"features": "cubic"}, "features must be"),
        (SMALL, {"start": (1, 1)}, "apply to a log"),
        ({"s": [0], "a": [0], "to": [0], "p": [1], "r": [0]}, {"discount": 0.9}, "Load it as a model"),
        ({"s": [0], "a": [0], "to": [0], "r": [0], "done": ["?"]}, {"discount": 0.9}, "Row 0: terminated is"),
        (mk.Sampler(lambda s: [0], lambda s, a, rng: 0, start=0, discount=0.9), {}, "State 0, action 0, in sample"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(ValueError, match=message):
        mk.learn(source, **options)
