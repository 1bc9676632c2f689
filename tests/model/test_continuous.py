"""Models given by rates or durations, against the equations of continuous time solved directly."""

import itertools
import math
import pickle

import numpy as np
import pytest

import mdpkit as mk
from mdpkit.compiler import runner
from tests.centre import centre

N, A = 3, 2
POLICIES = list(itertools.product(range(A), repeat=N))
EVERY = np.arange(N)


def drawn(seed):
    """Rates or weights, lump payoffs, running payoffs and durations."""
    rng = np.random.default_rng(seed)
    return (
        rng.exponential(3, (N, A, N)),
        rng.normal(size=(N, A, N)),
        rng.normal(size=(N, A)),
        rng.uniform(0.2, 4, (N, A)),
    )


def table(**columns):
    s, a, t = np.indices((N, A, N)).reshape(3, -1)
    spread = {name: x[s, a, t] if x.ndim == 3 else x[s, a] for name, x in columns.items()}
    return {"state": s, "action": a, "next_state": t} | spread


def models(weight, lump, running, interest, duration=None):
    def events(s, a):
        return [(weight[s, a, t], t, lump[s, a, t]) for t in range(N)]

    lasting = None if duration is None else lambda s, a: duration[s, a]
    timing = {"rate": weight} if duration is None else {"probability": weight, "duration": duration}
    yield mk.continuous(lambda s: range(A), events, lambda s, a: running[s, a], interest, duration=lasting, start=0)
    yield mk.from_table(table(reward=lump, reward_rate=running, **timing), interest=interest, start=0)


def shares_of(generator):
    return np.linalg.lstsq(np.vstack([generator.T, np.ones(N)]), np.eye(N + 1)[N], rcond=None)[0]


@pytest.mark.parametrize("seed", range(4))
def test_rates(seed):
    rate, lump, running, _ = drawn(seed)
    flow = running + (rate * lump).sum(axis=2)
    chains = [(rate[EVERY, p] - np.diag(rate[EVERY, p].sum(axis=1)), flow[EVERY, p]) for p in POLICIES]
    value = np.max([np.linalg.solve(0.3 * np.eye(N) - G, r) for G, r in chains], axis=0)
    G, r = max(chains, key=lambda chain: shares_of(chain[0]) @ chain[1])
    gain = shares_of(G) @ r
    for model in models(rate, lump, running, 0.3):
        solution = mk.solve(model)
        assert (solution.lower - 1e-12 <= value).all()
        assert (value <= solution.upper + 1e-12).all()
        assert mk.occupancy(model, solution).sum() == pytest.approx(1 / 0.3)
        for averaged in (mk.solve(model, criterion="average"), mk.solve(model.replace(interest=0))):
            assert averaged.gain == pytest.approx(gain, abs=1e-6)
            assert G @ averaged.bias == pytest.approx(gain - r, abs=1e-4)
            assert mk.evaluate(model, averaged).gain == pytest.approx(gain, abs=1e-6)
            assert mk.stationary_distribution(model, averaged) == pytest.approx(shares_of(G))


@pytest.mark.parametrize("seed", range(4))
def test_durations(seed):
    P, lump, running, time = drawn(seed)
    P /= P.sum(axis=2, keepdims=True)
    paid, decay = (P * lump).sum(axis=2), np.exp(-0.3 * time)
    first = paid + running * (1 - decay) / 0.3
    values = [np.linalg.solve(np.eye(N) - (decay[..., None] * P)[EVERY, p], first[EVERY, p]) for p in POLICIES]
    visits = {p: shares_of(P[EVERY, p] - np.eye(N)) for p in POLICIES}
    gain = max(x @ (paid + running * time)[EVERY, p] / (x @ time[EVERY, p]) for p, x in visits.items())
    for model in models(P, lump, running, 0.3, time):
        assert mk.solve(model).value == pytest.approx(np.max(values, axis=0), abs=1e-6)
        assert math.isnan(mk.simulate(model, "uniform", runs=2, seed=0).average)
    for model in models(P, lump, running, 0.0, time):
        assert mk.solve(model).gain == pytest.approx(gain, abs=1e-6)
    with pytest.raises(mk.ModelError, match="Build it anew"):
        model.replace(interest=0.3)
    functions = next(models(P, lump, running, 0.3, time))
    assert mk.solve(functions, criterion="average").gain == pytest.approx(gain, abs=1e-6)
    spent = visits[0, 0, 0] * time[:, 0]
    assert mk.stationary_distribution(functions, [0, 0, 0]) == pytest.approx(spent / spent.sum())


def test_the_call_centre(tmp_path):
    solution = mk.solve(centre())
    assert round(solution.gain, 3) == 68.095
    assert mk.solve(centre(), initial=solution).iterations <= 2
    assert mk.solve(centre(), store=False).bias == pytest.approx(solution.bias, abs=1e-4)
    assert mk.solve(centre().replace(gold=90.0)).gain == pytest.approx(mk.solve(centre(gold=90.0)).gain)
    for name in ("m.npz", "m.csv"):
        mk.save(mk.tabulate(centre()), tmp_path / name)
        assert mk.solve(mk.load(tmp_path / name)).gain == pytest.approx(solution.gain)
        assert mk.check(tmp_path / name).ok
        discounted = mk.solve(mk.load(tmp_path / name, interest=0.1))
        assert discounted.value == pytest.approx(mk.solve(centre(0.1)).value)
    mk.save(solution, tmp_path / "s.npz")
    for copy in (mk.load(tmp_path / "s.npz"), pickle.loads(pickle.dumps(solution))):
        assert copy.bias == pytest.approx(solution.bias)


def test_it_compiles(monkeypatch):
    plain = mk.solve(centre()).gain
    monkeypatch.setattr(runner, "PLAIN_WORK", 0)
    assert mk.solve(centre()).gain == pytest.approx(plain)


def test_simulations_are_in_units_of_time():
    mdp = mk.tabulate(centre())
    best = mk.solve(mdp)
    runs = mk.simulate(mdp, best, runs=40, seed=0, duration=100, warmup=20, trajectories=True)
    assert runs.average_interval.low < best.gain < runs.average_interval.high < best.gain + 2
    assert runs.totals.mean() == pytest.approx(80 * runs.average, rel=1e-3)
    assert runs.trajectories["time"].max() == pytest.approx(100, abs=0.1)
    assert runs.trajectories["reward"].sum() == pytest.approx(runs.returns.sum())
    best = mk.solve(mdp := mdp.replace(interest=0.05))
    runs = mk.simulate(mdp, best, runs=100, seed=0)
    assert runs.mean_interval.low < best.start_value < runs.mean_interval.high
    assert runs.average == pytest.approx(68.095, abs=0.3)


def test_the_time_until_an_end():
    def decay(n, _):
        yield 2.0 * n, n - 1, 0.0

    named = mk.continuous(lambda n: [0], decay, 1, start=3, terminal=[0], sense="min")
    idle = mk.continuous(lambda n: [0] if n else [], decay, 1, start=3, sense="min")
    total = mk.solve(idle, criterion="total")
    for result in (mk.solve(named), total, mk.evaluate(idle, total)):
        assert result.start_value == pytest.approx(11 / 12, abs=1e-6)
    assert mk.occupancy(named, total) == pytest.approx([1, 1 / 2, 1 / 4, 1 / 6])
    assert mk.visits(total)["share"].to_list() == pytest.approx([6 / 11, 3 / 11, 2 / 11])


def test_a_real_axis():
    def wear(x, _):
        yield 4.0, x / 2, 0.0

    model = mk.continuous(lambda x: [0], wear, lambda x, _: x, 0.5, grid=np.linspace(0, 1, 8))
    assert mk.solve(model).value_of(0.9) == pytest.approx(0.9 / 2.5, abs=1e-6)


def simple(outcomes, **settings):
    return mk.continuous(lambda s: [0], lambda s, a: outcomes, start=0, **settings)


ROW = {"state": [0], "action": [0], "next_state": [0], "reward": [1]}
TWICE = {name: 2 * column for name, column in ROW.items()}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: simple([(-1, 0, 0)]), "rate of going to 0 is -1"),
        (lambda: simple([(math.inf, 0, 0)]), "takes no time"),
        (lambda: simple([(1, 0)]), r"events\(\) gave \(1, 0\). Yield \(rate, next"),
        (lambda: simple([("1", 0, 0)], duration=1), r"events\(\) gave .*Yield \(probability, next"),
        (
            lambda: mk.continuous(lambda s: [0], lambda s, a: [(1 / s, 0, 0)], start=0),
            r"in events\(\): ZeroDivisionError",
        ),
        (lambda: simple([(1, 0, 0)], running=lambda s, a: None), r"running\(\) gave None"),
        (lambda: simple([(1, 0, 0)], duration=lambda s, a: {}[s]), r"in duration\(\): KeyError"),
        (lambda: mk.solve(simple([(1, 0, 0)], running=lambda s, a: 1 / s, max_rate=2)), r"in running\(\): Zero"),
        (lambda: simple([(1, 0, 0)], interest=-1), "interest must"),
        (lambda: simple([(1e9, 0, 0)], interest=1e-9), "cannot tell from 0"),
        (lambda: simple([(1, 0, 0)], duration=0), "duration is 0"),
        (lambda: simple([(3, 0, 0)], duration=1), "sum to 3"),
        (lambda: mk.solve(simple([(3, 0, 0)], max_rate=2)), "higher max_rate"),
        (lambda: mk.solve(centre(), horizon=5), "no horizon"),
        (lambda: mk.solve([centre(), centre()]), "no list of models"),
        (lambda: mk.solve(centre(), criterion="discounted"), "needs interest"),
        (lambda: mk.solve(centre(0.1), temperature=1), "Logit choice does not apply"),
        (lambda: centre().replace(discount=0.9), "interest="),
        (lambda: centre().replace(then=[print]), "then= does not apply"),
        (lambda: mk.tabulate(centre()).replace(costs={0: 1}), "anew"),
        (lambda: mk.simulate(mk.gallery.queue(size=5), "uniform", duration=3), "steps="),
        (lambda: mk.from_table(ROW | {"rate": [2]}, discount=0.9), "interest="),
        (lambda: mk.from_table(ROW | {"rate": [-2]}), "Row 0.*diagonal"),
        (lambda: mk.from_table(ROW | {"probability": [1]}, interest=0.1), "discount="),
        (lambda: mk.from_table(ROW | {"rate": [2], "probability": [1]}), "both a rate and"),
        (lambda: mk.from_table(ROW | {"probability": [1], "duration": [0]}), "duration is 0"),
        (lambda: mk.from_table(ROW | {"probability": [0.5], "duration": [1]}), "sum to 0.5"),
        (lambda: mk.from_table(ROW | {"probability": [1], "reward_rate": [1]}, discount=0.9), "no rate or duration"),
        (lambda: mk.from_table(TWICE | {"rate": [1, 2], "reward_rate": [1, 2]}), "Row 1.*the same"),
        (lambda: mk.from_log(ROW | {"duration": [1]}, discount=0.9), "same time"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_a_typed_table_of_durations(tmp_path):
    rows = "state;action;to;p;Hours;cost\nup;run;down;1;9,5;0\ndown;fix;up;50%;0,25;10\ndown;fix;down;1/2;0,25;10\n"
    (path := tmp_path / "m.csv").write_text(rows)
    assert mk.solve(mk.load(path, columns={"duration": "Hours"})).gain == pytest.approx(20 / 10)


@pytest.mark.parametrize("slip", ["RUN", "run."])
def test_a_misspelt_action_in_a_table_of_rates(tmp_path, slip):
    rows = f"state,action,next_state,rate,cost\nup,run,down,2,5\nup,{slip},up,3,1\ndown,fix,up,4,0\n"
    (path := tmp_path / "m.csv").write_text(rows)
    with pytest.raises(mk.ModelError, match=r"line 3.*looks like 'run'"):
        mk.load(path)


@pytest.mark.parametrize("interest", [0, 0.3])
def test_q_factors_keep_the_action_until_the_state_changes(interest):
    rate, lump, running, _ = drawn(0)
    flow, leaving = running + (rate * lump).sum(axis=2), rate * (1 - np.eye(N))[:, None]
    functions, stored = models(rate, lump, running, interest)
    for model in (functions, stored, functions.replace(max_rate=100)):
        best = mk.solve(model)
        net, future = (flow, best.value) if interest else (flow - best.gain, best.bias)
        assert best.q_table() == pytest.approx((net + leaving @ future) / (interest + leaving.sum(axis=2)), abs=1e-4)


def test_q_factors_of_actions_that_never_leave():
    model = mk.continuous(lambda s: [1, 2], lambda s, a: [], lambda s, a: a, start=0)
    assert mk.solve(model).q() == pytest.approx([-math.inf, 0], abs=1e-6)


def test_the_linear_programs_occupancy_is_a_time():
    _, model = models(*drawn(0)[:3], 0.3)
    best = mk.solve(model, method="lp")
    assert best.occupancy.reshape(N, A).sum(axis=1) == pytest.approx(mk.occupancy(model, best))


def test_a_plans_bias_is_an_amount(tmp_path):
    _, model = models(*drawn(0)[:3], 0)
    mk.save(plan := mk.approximate(model, seed=0), tmp_path / "plan.npz")
    for own in (plan, mk.load(tmp_path / "plan.npz")):
        assert own.to_frame()["bias"].to_list() == pytest.approx(mk.solve(model).bias, abs=1e-5)
