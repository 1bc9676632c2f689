"""Lists of models against the one model over (time, state), in exact fractions."""

import pickle
import weakref
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import mdpkit as mk
from mdpkit.bellman.storage.choice import Storage
from tests.oracle import METHODS
from tests.times import small_lists

FORMS = st.sampled_from(["stored", "functions", "mixed"])


def assert_encloses(result, small, states, truth):
    for (time, state), true in zip(states, truth, strict=True):
        if time < len(small.periods):
            later = result.at(time)
            i = later.states.tolist().index(state)
            assert Fraction(later.lower[i]) <= true <= Fraction(later.upper[i])
            assert abs(Fraction(result.value_of(state, time)) - true) <= Fraction(result.error_bound)


def assert_certified(solution, small, final=lambda _: 0):
    flat, states = small.flattened(final)
    best = flat.optimum()
    assert_encloses(solution, small, states, best)
    policy = [solution.action(state, time) if time < len(small.periods) else None for time, state in states]
    for optimal, got in zip(best, flat.value_of(policy), strict=True):
        assert 0 <= small.sign * (optimal - got) <= Fraction(solution.loss_bound)


@settings(max_examples=60)
@given(small_lists(repeat=False), FORMS, st.sampled_from([None, False]))
def test_a_list_is_its_flattened_model(small, form, store):
    solution = mk.solve(small.build(form), terminal_values=lambda state: 3 - state, store=store)
    assert_certified(solution, small, lambda state: 3 - state)
    assert solution.start_value == solution.value_of(small.start)


@settings(max_examples=80)
@given(small_lists(repeat=True), FORMS, st.sampled_from(METHODS))
def test_a_season_is_its_flattened_model(small, form, method):
    solution = mk.solve(small.build(form), method, repeat=True)
    assert_certified(solution, small)
    assert solution.converged


@settings(max_examples=30)
@given(small_lists(repeat=True), st.integers(1, 2))
@pytest.mark.filterwarnings("ignore::mdpkit.ConvergenceWarning")
def test_a_season_that_is_stopped_early_keeps_its_bounds(small, max_iter):
    assert_certified(mk.solve(small.build("stored"), "value", repeat=True, max_iter=max_iter), small)


@settings(max_examples=40)
@given(st.booleans().flatmap(small_lists), FORMS)
def test_evaluate_matches_the_flattened_model(small, form):
    def mix(time, state):
        actions = [action for own, action in small.periods[time].rows if own == state]
        return dict.fromkeys(actions, Fraction(1, len(actions)))

    policies = [lambda s, t=t: {a: float(p) for a, p in mix(t, s).items()} for t in range(len(small.periods))]
    result = mk.evaluate(small.build(form), policies, repeat=small.repeat)
    flat, states = small.flattened()
    truth = flat.value_of([None if i in flat.terminal else mix(*state) for i, state in enumerate(states)])
    assert_encloses(result, small, states, truth)


def shop(demand, price=4.0, discount=0.95, **settings):
    def transitions(stock, order):
        yield 1 - demand, stock + order, -order - 0.1 * stock
        yield demand, max(stock + order - 1, 0), price * min(stock + order, 1) - order - 0.1 * stock

    return mk.Model(lambda stock: range(4 - stock), transitions, discount=discount, **{"start": 0} | settings)


def months(**settings):
    return [shop(demand, **settings) for demand in (0.05, 0.9, 0.6)]


def by_hand(models, discount):
    """A season as one `Model`."""
    return mk.Model(
        lambda state: models[state[0]].actions(state[1]),
        lambda state, action: [
            (p, ((state[0] + 1) % len(models), after), x)
            for p, after, x in models[state[0]].transitions(state[1], action)
        ],
        start=(0, 0),
        discount=discount,
        terminal={(time, s): x for time, model in enumerate(models) for s, x in model.ends().items()},
    )


@pytest.mark.parametrize("options", [{"criterion": "average"}, {"temperature": 0.5}, {"store": False}, {"tol": 1e-10}])
def test_a_season_under_other_settings(options):
    season, flat = mk.solve(months(), repeat=True, **options), mk.solve(by_hand(months(), 0.95), **options)
    for time, stock in flat.states.tolist():
        assert season.value_of(stock, time + 6) == pytest.approx(flat.value_of((time, stock)), abs=2e-6)
        assert season.action(stock, time) == pytest.approx(flat.action((time, stock)), abs=1e-5)
    assert_allclose(mk.evaluate(months(), season).value, mk.evaluate(by_hand(months(), 0.95), flat).value[:4])


def test_a_season_without_a_discount_runs_until_it_ends():
    def leaking(pay):
        return mk.Model(
            lambda _: [0], lambda *_: [(0.5, "on", pay), (0.5, "off", pay)], start="on", terminal="off", discount=1
        )

    solution = mk.solve([leaking(3), leaking(6)], repeat=True)
    assert (solution.criterion, solution.value_of("on"), solution.value_of("on", 1)) == (
        "total",
        pytest.approx(8),
        pytest.approx(10),
    )


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.3}, {"criterion": "total"}, {"terminal_values": [0, 1, 2, 3]}]
)
def test_one_model_many_times_is_a_horizon(options):
    model = shop(0.5)
    listed, plain = mk.solve([model] * 5, **options), mk.solve(model, horizon=5, **options)
    assert listed.value.tolist() == plain.value.tolist()
    assert [listed.policy_at(t).tolist() for t in range(5)] == [plain.policy_at(t).tolist() for t in range(5)]
    assert_allclose(mk.evaluate(model, listed).value, mk.evaluate([model] * 5, plain).value)


def test_a_season_can_be_gone_round_up_to_a_horizon():
    expected = mk.solve((months() * 3)[:7])
    assert mk.solve(months(), repeat=True, horizon=7).to_frame().equals(expected.to_frame())
    assert expected.at(2).to_frame().equals(mk.solve((months() * 3)[2:7]).to_frame())


def test_a_model_without_a_grid_has_the_states_that_earlier_times_lead_to():
    jump = mk.Model(lambda _: ["go"], lambda *_: [(1, 5, 1)], start=0, discount=1)
    fall = mk.Model(lambda _: ["go"], lambda state, _: [(1, max(state - 1, 0), state)], start=0, discount=1)
    assert mk.solve([jump, fall, fall]).start_value == 10
    assert mk.solve([fall.replace(discount=0.5), jump], repeat=True).value_of(5) == pytest.approx(11)


def test_a_binomial_tree_prices_an_american_put(dialect):
    """Hull's example of five steps: 4.49."""
    dt = 1 / 12
    up, discount = np.exp(0.4 * dt**0.5), np.exp(-0.1 * dt)
    rise = (1 / discount - 1 / up) / (up - 1 / up)

    def step(time):
        def transitions(ups, exercise):
            if exercise:
                yield 1.0, -1, max(50 - 50 * up ** (2 * ups - time), 0.0)
            else:
                yield rise, ups + 1, 0.0
                yield 1 - rise, ups, 0.0

        return mk.Model(
            lambda _: range(2), transitions, grid=range(-1, time + 1), start=0, terminal=-1, discount=discount
        )

    assert mk.solve([step(time) for time in range(6)]).start_value == pytest.approx(4.49, abs=0.005)


def test_single_passes_read_each_times_own_data(compiled):
    """The shops are closures, with other numbers each. One model between them has other code."""
    other = mk.Model(lambda _: [0], lambda stock, _: [(1.0, stock, 0.5 * stock)], grid=4, discount=0.7)
    models = [*months(grid=4), other, *months(grid=4)]
    found = mk.solve(models)
    value = np.zeros(4)
    for time, model in reversed(list(enumerate(models))):
        q = [[model.transitions(stock, order) for order in model.actions(stock)] for stock in range(4)]
        value = [max(sum(p * (x + model.discount * value[s]) for p, s, x in row) for row in rows) for rows in q]
        assert_allclose(found.value_at(time), value)
    with pytest.raises(mk.ModelError, match="At time 1: State 0, action 0: the probability"):
        mk.solve([shop(demand, grid=4) for demand in (0.5, 1.5, 0.5)])


def test_only_one_time_is_held_at_once(monkeypatch):
    alive, most, listed = weakref.WeakSet(), [], Storage.listed

    def watched(*arguments):
        most.append(len(alive))
        alive.add(mdp := listed(*arguments))
        return mdp

    monkeypatch.setattr(Storage, "listed", watched)
    mk.solve(months() * 2)
    assert most == [0] * 6


@pytest.mark.parametrize(
    "options", [{}, {"repeat": True}, {"repeat": True, "criterion": "average"}, {"temperature": 1}]
)
@pytest.mark.parametrize("sense", ["max", "min"])
def test_results_are_saved_and_pickled_whole(options, sense, tmp_path):
    models = months(sense=sense, terminal=None if "criterion" in options else {3: 2.5})
    solution = mk.solve(models, **options)
    for result in (solution, mk.evaluate(models, solution), solution.at(1)):
        mk.save(result, tmp_path / "saved.npz")
        for copy in (mk.load(tmp_path / "saved.npz"), pickle.loads(pickle.dumps(result))):
            assert (type(copy), repr(copy)) == (type(result), repr(result))
            assert copy.to_frame().equals(result.to_frame())
            assert copy.action(1, 1) == result.action(1, 1)
    mk.save(solution, tmp_path / "saved.npz")
    assert mk.evaluate(models, mk.load(tmp_path / "saved.npz")).start_value == mk.evaluate(models, solution).start_value


def test_a_season_resumes_from_its_checkpoint(tmp_path):
    cold = mk.solve(months(), "value", repeat=True, checkpoint=tmp_path / "run.npz")
    assert mk.solve(months(), "value", repeat=True, checkpoint=tmp_path / "run.npz").iterations == 1 < cold.iterations


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mk.solve([]), "list of models is empty"),
        (lambda: mk.solve([shop(0.5), "winter"]), "At time 1: Expected a model"),
        (lambda: mk.solve([shop(0.5), shop(0.5, sense="min")]), "times 0 and 1 mix rewards and costs"),
        (lambda: mk.solve([shop(0.5), shop(1.5), shop(0.5)]), "At time 1: State 0, action 0: the probability"),
        (lambda: mk.solve([shop(0.5, grid=4), shop(0.5, grid=3)]), "At time 0: .*state 3, which the model of time 1"),
        (lambda: mk.solve(months(), horizon=2), "has 3 models"),
        (lambda: mk.solve(months(), criterion="average"), "Give repeat=True"),
        (lambda: mk.solve(months(), "lp", repeat=True), "does not apply to a season.*auto"),
        (lambda: mk.solve(months(), repeat=True, terminal_values=1), "terminal_values are for the end"),
        (lambda: mk.solve(shop(0.5), repeat=True), "for a list of models"),
        (lambda: mk.solve(months()).action(0, 3), "from 0 to 2"),
        (lambda: mk.evaluate(months()[:2], mk.solve(months())), "horizon of 3, and the list has 2"),
        (lambda: mk.evaluate(months()[:2], mk.solve(months(), repeat=True)), "repeats after 3"),
        (lambda: mk.stationary_distribution(months(), mk.solve(months())), "has no long run"),
        (lambda: mk.evaluate(months(), ["uniform"] * 2), "2 policies"),
        (lambda: mk.evaluate(months(), ["uniform", lambda _: 3, "uniform"]), "At time 1: .*action 3 in state 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_next_states_are_shared_among_the_points_of_the_next_times_grid():
    grids = [np.linspace(0, 1, 4), np.linspace(0, 1.6, 9), np.array([0.0, 0.3, 0.9, 2.2])]

    def grow(wealth, eaten):
        yield 1.0, wealth * (1 - eaten), (wealth * eaten) ** 0.5

    def luck(wealth):
        return [(0.5, wealth, 0.0), (0.5, wealth + 0.5, 0.0)]

    models = [
        mk.Model(lambda _: [0.0, 0.5, 1.0], grow, then=[luck], grid=grid, start=0.9, discount=0.9, clip=time == 2)
        for time, grid in enumerate(grids)
    ]
    solution, value, ahead = mk.solve(models, terminal_values=lambda wealth: wealth), grids[2], grids[2]
    for time, grid in reversed(list(enumerate(grids))):
        kept = grid[:, None] * [1, 0.5, 0]
        future = np.interp(kept, ahead, value) + np.interp(kept + 0.5, ahead, value)
        value, ahead = (np.sqrt(grid[:, None] - kept) + 0.45 * future).max(axis=1), grid
        assert_allclose(solution.value_at(time), value)
    assert solution.value_of(0.1, 2) == pytest.approx(np.interp(0.1, grids[2], solution.value_at(2)))
    assert_allclose(mk.evaluate(models, solution).value, value)
    assert [row.sum() for row in mk.occupancy(models, solution)] == pytest.approx([1, 1, 1])
    low, high = mk.simulate(models, solution, runs=2000, seed=0, confidence=0.999).mean_interval
    assert low < solution.start_value < high
    with pytest.raises(mk.ModelError, match=r"At time 0: .*off the grid, 4 points from 0\.0 to 1\.0"):
        mk.solve(models[1::-1] + models[2:])
