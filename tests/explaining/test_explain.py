"""Rules do what they say, and lose what they say."""

import math

import numpy as np
import pytest
from scipy import sparse
from scipy.stats import poisson

import mdpkit as mk
from mdpkit.compiler import runner
from mdpkit.explaining import listed
from tests.centre import centre


def shop(fixed=20.0, room=30, means=(4,), **settings):
    """With backorders, so that an (s, S) policy is optimal (Scarf), and an order-up-to level without a fixed cost."""
    demand = [poisson.pmf(range(16), mean).tolist() for mean in means]

    def transitions(state, order):
        stock, season = state
        for sold, chance in enumerate(demand[season]):
            left = stock + order - sold
            yield chance, (max(left, -5), (season + 1) % len(means)), fixed * (order > 0) + max(left, -9 * left)

    terms = {"grid": (range(-5, room + 1), len(means)), "start": (0, 0), "fields": "stock season", "normalize": True}
    return mk.Model(lambda s: range(room + 1 - s[0]), transitions, discount=0.95, sense="min", **terms | settings)


def read_aloud(rules, mdp):
    """The action that the printed text gives in each state."""
    columns = mdp.state_labels.columns(np.arange(mdp.n_states))
    for parts in zip(*(column.tolist() for column in columns.values()), strict=True):
        fields = dict(zip(columns, parts, strict=True)) | {"always": True}
        (action,) = [action for when, action in rules.rules if eval(when, fields)]
        yield eval(action, fields)


@pytest.mark.parametrize(("fixed", "means"), [(20, (4,)), (0, (4,)), (3, (2, 7, 4))])
def test_inventory_thresholds_are_exact(fixed, means):
    best = mk.solve(mk.tabulate(shop(fixed, means=means)))
    rules = mk.explain(best)
    assert (rules.exact, rules.loss, len(rules.rules)) == (True, 0, 2 * len(means))
    assert list(read_aloud(rules, best.mdp)) == best.policy.tolist()
    assert [rules.action(tuple(state)) for state in best.states] == best.policy.tolist()
    assert sum(rules.shares) == pytest.approx(1)
    assert (
        rules.action((-5, 0))
        == mk.simulate(shop(fixed, 60, means), rules, 1, 1, start=(-5, 0), trajectories=True).trajectories["action"][0]
    )


def test_a_threshold_is_found_among_more_states_than_are_sampled():
    n = 30_000
    reward = np.column_stack([np.zeros(n), np.arange(n) - 21_234.5]).ravel()
    P = sparse.csr_array((np.ones(2 * n), np.zeros(2 * n, int), np.arange(2 * n + 1)), shape=(2 * n, n))
    mdp = mk.from_pairs(np.repeat(np.arange(n), 2), np.tile([0, 1], n), P, rewards=reward, discount=0.9, start=0)
    assert mk.explain(mk.solve(mdp)).rules == [("state <= 21234", "0"), ("state >= 21235", "1")]


@pytest.mark.parametrize("criterion", ["discounted", "average"])
@pytest.mark.parametrize("solved", [0, 10**6])
def test_a_small_tree_states_its_true_loss(criterion, solved, monkeypatch):
    monkeypatch.setattr(listed, "_MOST_SOLVED", solved)
    mdp = mk.tabulate(mk.gallery.perishable(life=2, most_ordered=8))
    best = mk.solve(mdp, criterion=criterion)
    few, more = (mk.explain(best, max_rules=most) for most in (1, 4))
    for rules in (few, more):
        spoken = np.clip(list(read_aloud(rules, mdp)), 0, 8)
        true = mk.evaluate(mdp, spoken, criterion=criterion)
        assert rules.loss == pytest.approx(true.start_value - best.start_value, abs=rules.margin)
        assert rules.score == pytest.approx(mk.evaluate(mdp, rules).start_value)
    assert (few.exact, len(few.rules)) == (False, 1)
    assert len(more.rules) <= 4
    assert more.loss <= min(few.loss, 0.01 * best.start_value)


@pytest.mark.parametrize("seed", range(6))
def test_random_models_with_gaps_in_their_actions(seed):
    rng = np.random.default_rng(seed)
    reward = np.where(rng.random((12, 4)) < 0.3, -np.inf, rng.normal(size=(12, 4)))
    reward[np.arange(12), rng.integers(4, size=12)] = 0.1
    names = {"actions": ["north", "east", "south", "west"], "states": list("abcdefghijkl")} if seed % 2 else {}
    mdp = mk.from_arrays(rng.dirichlet(np.ones(12), (12, 4)), rewards=reward, discount=0.9, layout="sas", **names)
    best = mk.solve(mdp)
    assert mk.explain(best).exact
    rules = mk.explain(best, max_rules=2)
    lost = best.value - mk.evaluate(mdp, lambda state: rules.action(state)).value
    assert (rules.loss, rules.worst_loss) == pytest.approx((lost.mean(), lost.max()), abs=1e-9)


def test_the_call_centre():
    rules = mk.explain(mk.solve(centre()))
    assert [action for _, action in rules.rules] == ["all", "gold", "none"]
    assert mk.evaluate(centre(), rules).gain == pytest.approx(68.095, abs=1e-3)


def endless_queue():
    def events(n, speed):
        yield 1.0, n + 1, 0.0
        yield (0.8, 2.0)[speed == "fast"] * (n > 0), n - 1, 0.0

    def cost(n, speed):
        return n + 6.0 * (speed == "fast")

    return mk.continuous(lambda n: ("slow", "fast"), events, cost, 0.3, start=0, max_rate=3, sense="min", fields="n")


def test_a_model_without_end_is_simulated(monkeypatch):
    monkeypatch.setattr(runner, "PLAIN_WORK", math.inf)
    monkeypatch.setattr("mdpkit.explaining.sampled._STATES", 100)
    monkeypatch.setattr("mdpkit.explaining.explain._MOST_LISTED", 100)

    def policy(n):
        return "fast" if n > 1 else "slow"

    same = mk.explain(policy, endless_queue(), runs=10)
    assert (same.rules, same.loss, same.source) == ([("n <= 1", "slow"), ("n >= 2", "fast")], 0, "simulated")
    capped = endless_queue().replace(grid=40, clip=True)
    blunt = mk.explain(policy, endless_queue(), runs=30, max_rules=1)
    true = [mk.evaluate(capped, own).start_value for own in (blunt, policy)]
    assert blunt.loss == pytest.approx(true[0] - true[1], abs=blunt.margin)


def test_rules_compile(monkeypatch):
    model = shop(room=12)
    rules = mk.explain(mk.solve(model))
    plain = mk.simulate(model, rules, 20, 5, 0).returns
    monkeypatch.setattr(runner, "PLAIN_WORK", 0)
    assert mk.simulate(model, rules, 20, 5, 0).returns == pytest.approx(plain)


def test_real_axes_and_chance_steps():
    def use(level, fill):
        yield 1.0, 1.0 if fill else level, 2.0 * fill

    def leak(level):
        yield 0.5, 0.7 * level, 1 - level
        yield 0.5, level, 1 - level

    model = mk.Model(lambda x: (False, True), use, then=[leak], grid=np.linspace(0, 1, 22), discount=0.9, sense="min")
    best = mk.solve(model)
    rules = mk.explain(best)
    assert (rules.exact, len(rules.rules)) == (True, 2)
    assert list(read_aloud(rules, best.mdp)) == best.policy.tolist()
    assert rules.action(0.013) == 1


def test_rules_that_never_end_lose_everything():
    rows = {"state": [0, 0, 1, 1], "action": list("abab"), "next_state": [1, 0, 1, 2], "probability": [1] * 4}
    best = mk.solve(mk.from_table(rows | {"cost": [1] * 4}, discount=1, terminal=2, start=0))
    assert mk.explain(best, max_rules=1).loss == math.inf
    assert mk.explain(best).action(2) is None


def test_an_airline_over_a_horizon():
    def bookings(seats, fare):
        chance = {100: 0.5, 250: 0.15}[fare]
        return [(chance, seats - 1, fare), (1 - chance, seats, 0)]

    model = mk.Model(lambda seats: (100, 250) if seats else (), bookings, start=12, discount=1, fields="seats")
    best = mk.solve(model, horizon=40, terminal_values=lambda seats: 10 * seats)
    rules = mk.explain(best, max_rules=4)
    assert "time" in str(rules)
    assert 0 < rules.loss < 0.01 * best.start_value
    assert rules.loss == pytest.approx(best.start_value - mk.evaluate(model, rules).start_value)
    assert (rules.action(12, 39), rules.action(1, 0), rules.action(0, 5)) == (100, 250, None)


def test_refusals(tmp_path):
    model = mk.gallery.forest(ages=3)
    for result in (mk.solve([model, model]), mk.solve([model, model], repeat=True)):
        with pytest.raises(mk.ModelError, match="Make the time a field"):
            mk.explain(result)
    mk.save(mk.solve(model), tmp_path / "s.npz")
    with pytest.raises(mk.ModelError, match="second argument"):
        mk.explain(mk.load(tmp_path / "s.npz"))
    assert mk.explain(mk.load(tmp_path / "s.npz"), model).exact
    with pytest.raises(mk.ModelError, match="fields"):
        mk.evaluate(shop(room=2), mk.explain(mk.solve(model)))
    with pytest.raises(ValueError, match="max_rules must"):
        mk.explain(mk.solve(model), max_rules=0)


def test_waiting_for_ever_is_not_as_good_as_arriving():
    def transitions(place, key):
        return [(1, place + 1, float(place == 5))] if key == 1 + place % 2 else [(1, place, 0.0)]

    locks = mk.Model(lambda place: [] if place == 6 else [0, 1, 2], transitions, start=0, discount=1)
    best = mk.solve(locks)
    rules = mk.explain(best)
    assert rules.exact
    assert mk.evaluate(locks, rules).start_value == pytest.approx(1)
    few = mk.explain(best, max_rules=2)
    assert not few.exact
    assert few.loss == pytest.approx(1 - mk.evaluate(locks, few).start_value)
