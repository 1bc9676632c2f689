"""Finite horizons, total reward and average reward, against exact fractions and known answers."""

import contextlib
import dataclasses
import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from quantecon.markov import DiscreteDP, backward_induction
from scipy import sparse

import mdpkit as mk
from benchmarks.models import SUITE, episodic, renumbered, stored
from mdpkit.bellman.storage.stored import chain
from mdpkit.model.graph import end_components
from tests.oracle import assert_encloses, small_models

METHODS = ["auto", "policy", "value"]
HAIR = Fraction(1, 10**60)


def table(*rows, discount=1, **options):
    names = "state", "action", "next_state", "probability", "reward"
    return mk.from_table(dict(zip(names, zip(*rows, strict=True), strict=True)), discount=discount, **options)


def policies(model):
    choices = [model.actions(state) or [None] for state in range(model.n)]
    return itertools.product(*choices)


def limits(model, policy):
    """A policy's (average, total) in each state: the terms in 1/h and in 1 of its value at a discount of 1 - h."""
    once, twice = (dataclasses.replace(model, discount=1 - h).value_of(policy) for h in (HAIR, 2 * HAIR))
    scale = max(abs(x) for x in [*(payoff for payoff, _ in model.rows.values()), *model.terminal.values()]) or 1

    def snapped(x):
        return scale * Fraction(x / scale).limit_denominator(10**25)

    return [snapped(2 * HAIR * (a - b)) for a, b in zip(once, twice, strict=True)], [
        snapped(2 * b - a) for a, b in zip(once, twice, strict=True)
    ]


def best(model, vectors):
    return [model.sign * max(model.sign * x for x in column) for column in zip(*vectors, strict=True)]


def total_of(model, policy):
    average, total = limits(model, policy)
    return [np.sign(g) * np.inf if g else t for g, t in zip(average, total, strict=True)]


def best_total(model):
    """None if it is infinite everywhere, or if some policy meets rewards of both signs for ever."""
    gains, losses = (
        dataclasses.replace(
            model, rows={pair: (max(sign * payoff, 0), row) for pair, (payoff, row) in model.rows.items()}
        )
        for sign in (1, -1)
    )
    for policy in policies(model):
        if any(up and down for up, down in zip(limits(gains, policy)[0], limits(losses, policy)[0], strict=True)):
            return None
    optimum = best(model, [total_of(model, policy) for policy in policies(model)])
    return None if all(abs(x) == np.inf for x in optimum) else optimum


def assert_encloses_total(result, exact):
    for low, value, high, true in zip(result.lower, result.value, result.upper, exact, strict=True):
        assert low <= true <= high
        assert value == true or abs(Fraction(value) - true) <= result.error_bound


@pytest.fixture(params=["eliminating", "iterating"], scope="module")
def strategy(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "iterating":
            patch.setattr(chain, "_MOST_DIRECT", 0)
        yield


undiscounted = st.one_of(
    small_models(["1"], 4, payoffs)
    for payoffs in (st.sampled_from([0, 0, 0, -1, -2]), st.sampled_from([0, 0, 1]), st.integers(-4, 1))
).filter(lambda model: len(model.rows) <= 9)


@settings(max_examples=250)
@given(undiscounted, st.sampled_from(METHODS))
def test_total_reward_is_enclosed_and_attained_or_else_refused(strategy, model, method):
    optimum = best_total(model)
    try:
        solution = mk.solve(model.build(), method)
    except mk.ModelError:
        assert optimum is None
        return
    attained = total_of(model, solution.policy)
    optimum = optimum or best(model, [total_of(model, policy) for policy in policies(model)])
    assert solution.error_bound <= 1e-10 * max([1e4, *(abs(x) for x in optimum if abs(x) < np.inf)])
    assert_encloses_total(solution, optimum)
    assert_encloses_total(solution, attained)
    assert_encloses_total(mk.evaluate(solution.mdp, solution), attained)


@settings(max_examples=250)
@given(undiscounted, st.sampled_from(METHODS))
def test_average_reward_is_enclosed_and_attained_or_else_refused(strategy, model, method):
    optimum = best(model, [limits(model, policy)[0] for policy in policies(model)])
    if max(optimum) - min(optimum) > 0:
        with pytest.raises(mk.ModelError, match="depends on the start"):
            mk.solve(model.build(), method, criterion="average", tol=float(max(optimum) - min(optimum)) / 4)
        return
    solution = mk.solve(model.build(), method, criterion="average")
    assert solution.converged
    assert_encloses(solution, optimum)
    assert_encloses(solution, limits(model, solution.policy)[0])
    mdp = solution.mdp
    q = solution.q()[mdp.best_pairs(model.sign * solution.q())]
    assert np.abs(q - solution.bias[~mdp.terminal]).max(initial=0) <= 2 * solution.error_bound


@pytest.mark.filterwarnings("ignore::mdpkit.ConvergenceWarning")
@settings(max_examples=100)
@given(undiscounted, st.integers(1, 6), st.sampled_from(METHODS))
def test_undiscounted_bounds_hold_when_stopped_early(model, max_iter, method):
    gains = best(model, [limits(model, policy)[0] for policy in policies(model)])
    with contextlib.suppress(*[mk.ModelError] * (len(set(gains)) > 1)):
        assert_encloses(mk.solve(model.build(), method, max_iter=max_iter, criterion="average"), gains)
    if (optimum := best_total(model)) is not None:
        total = mk.solve(model.build(), method, max_iter=max_iter)
        assert all(low <= true <= high for low, true, high in zip(total.lower, optimum, total.upper, strict=True))


@settings(max_examples=150)
@given(small_models(["0", "0.5", "0.99", "1"]), st.integers(1, 12), st.data())
def test_a_horizon_is_enclosed_and_attained(model, horizon, data):
    final = data.draw(st.lists(st.integers(-9, 9), min_size=model.n, max_size=model.n))
    solution = mk.solve(model.build(), horizon=horizon, terminal_values=final)
    optimum = attained = [model.terminal.get(state, Fraction(x)) for state, x in enumerate(final)]
    for time in reversed(range(horizon)):
        acting = [(state, solution.action(state, time)) for state in range(model.n)]
        assert solution.policy_at(time).tolist() == [-1 if action is None else action for _, action in acting]
        attained = [model.terminal[s] if a is None else model.q(s, a, attained) for s, a in acting]
        options = [[model.q(s, a, optimum) for a in model.actions(s)] or [model.terminal[s]] for s in range(model.n)]
        optimum = [model.sign * max(model.sign * q for q in own) for own in options]
    assert_encloses(solution, optimum)
    assert_encloses(solution, attained)
    assert_encloses(mk.evaluate(solution.mdp, solution), attained)


@settings(max_examples=200)
@given(small_models(["1"]), st.data())
def test_end_components_are_the_largest_sets_that_can_be_kept(model, data):
    mdp = model.build()
    allowed = np.array(data.draw(st.lists(st.booleans(), min_size=mdp.n_pairs, max_size=mdp.n_pairs)), bool)
    owner, leads = mdp.state_codes(), mdp.P.toarray() > 0
    kept = np.zeros(mdp.n_pairs, bool)
    for inside in map(np.array, itertools.product([False, True], repeat=mdp.n_states)):
        own = allowed & inside[owner] & ~leads[:, ~inside].any(axis=1)
        edges = (owner == np.arange(mdp.n_states)[:, None])[:, own] @ leads[own]
        if np.linalg.matrix_power(edges | np.eye(mdp.n_states, dtype=bool), 6)[np.ix_(inside, inside)].all():
            kept |= own
    label, inner = end_components(mdp, allowed)
    assert_array_equal(inner, kept)
    assert_array_equal(label >= 0, np.isin(range(mdp.n_states), owner[kept]))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("rows", "values", "action"),
    [
        ([(0, "loop", 0, 1, -1), (0, "exit", 9, 1, -5)], [-5, 0], "exit"),
        ([(0, "loop", 0, 1, 0), (0, "exit", 9, 1, 1)], [1, 0], "exit"),
        ([(0, "loop", 0, 1, 0), (0, "exit", 9, 1, -1)], [0, 0], "loop"),
        ([(0, "go", 0, 0.99, 0), (0, "go", 9, 0.0075, 1), (0, "go", 9, 0.0025, 0)], [0.75, 0], "go"),
        ([(0, "go", 1, 1, -1), (1, "loop", 1, 1, 0), (1, "loop", 9, 0, 0)], [-1, 0, 0], "go"),
        ([(0, "go", 1, 1, 2), (1, "back", 0, 1, -3), (1, "exit", 9, 1, -7)], [-5, -7, 0], "go"),
    ],
)
def test_termination(rows, values, action, method):
    solution = mk.solve(table(*rows, terminal=9), method)
    assert_encloses(solution, values)
    assert solution.error_bound <= 1e-6
    assert (solution.criterion, solution.action(0)) == ("total", action)


def test_a_slow_leak_is_not_taken_for_convergence():
    rows = [(0, 0, 0, 0.999, 0), (0, 0, 1, 0.00075, 1), (0, 0, 2, 0.00025, 0)]
    solution = mk.solve(table(*rows, terminal=[1, 2]))
    assert solution.lower[0] <= 0.75 <= solution.upper[0] <= solution.lower[0] + 2e-6


def test_one_loop_over_a_horizon_and_for_ever():
    mdp = table((0, 0, 0, 1, 1), start=0)
    assert mk.solve(mdp, horizon=3).value_of(0) == 3
    with pytest.warns(mk.ConvergenceWarning, match="cut short"):
        assert mk.simulate(mdp, [0], runs=3).cut_short.all()
    with pytest.raises(mk.ModelError, match="State 0 is on a cycle that the process cannot leave"):
        mk.solve(mdp)


def test_a_cycle_that_gains_is_worth_infinity_and_one_that_cancels_is_refused():
    def cycle(there):
        rows = [
            ("in", "go", "a", 1, 5),
            ("a", "go", "b", 1, there),
            ("b", "back", "a", 1, -1),
            ("b", "exit", "out", 1, 0),
        ]
        return table(*rows, ("aside", "go", "out", 1, 3), terminal="out")

    solution = mk.solve(cycle(1.1))
    assert (solution.value_of("in"), solution.action("b")) == (np.inf, "back")
    assert solution.value_of("aside") == pytest.approx(3)
    with pytest.raises(mk.ModelError, match=r"State '[ab]' is on a cycle whose rewards.*cancel out, so .* undefined"):
        mk.solve(cycle(1))


def test_a_long_gamble_with_a_stake_of_nothing():
    n, p = 3000, 0.502

    def transitions(money, stake):
        yield p, money + stake, 0.0
        yield 1 - p, money - stake, 0.0

    model = mk.Model(lambda money: range(2), transitions, grid=n + 1, terminal={0: 0, n: 1}, discount=1)
    solution, odds = mk.solve(model), (1 - p) / p
    assert_allclose(solution.value, (1 - odds ** np.arange(n + 1)) / (1 - odds**n), atol=1e-6, rtol=0)
    assert (solution.policy[1:-1] == 1).all()


@pytest.mark.parametrize("shuffle", [lambda model: model, renumbered])
def test_the_shortest_way_through_a_large_maze(shuffle):
    model = shuffle(SUITE["maze"](70))
    model = episodic(model, model.state[model.reward.argmax()])
    solution = mk.solve(stored(model))
    P, rewards = (part[4 * np.arange(4900) + solution.policy] for part in (model.P, model.reward))
    moving = sparse.diags_array(1.0 * (rewards != 0))
    exact = sparse.linalg.spsolve((sparse.eye_array(4900) - moving @ P).tocsc(), rewards)
    assert_allclose(solution.value, exact, atol=1e-6, rtol=0)
    assert (model.reward + model.P @ exact <= exact[model.state] + 1e-6).all()
    assert solution.iterations <= 25


@pytest.mark.parametrize("store", [True, False])
def test_automobile_replacement_has_howards_average_cost(store):
    solution = mk.solve(mk.gallery.automobile(), criterion="average", store=store)
    assert round(solution.gain, 3) == 150.946
    assert solution.gain_bounds[0] <= mk.evaluate(solution.mdp, solution).gain <= solution.gain_bounds[1]
    runs = mk.simulate(mk.gallery.automobile(), solution, runs=50, seed=0, warmup=100, confidence=0.999)
    assert runs.average_interval.low < solution.gain < runs.average_interval.high


@pytest.mark.parametrize("method", METHODS)
def test_a_periodic_chain_has_an_average(method):
    n = 20 if method == "value" else 5000
    P = sparse.csr_array((np.ones(n), (range(n), np.roll(range(n), -1))))
    solution = mk.solve(
        mk.from_pairs(range(n), [0] * n, P, rewards=np.eye(1, n)[0], discount=0), method, criterion="average"
    )
    assert_encloses(solution, [Fraction(1, n)] * n)
    assert_allclose(solution.bias[1:], np.arange(1 - n, 0) / n, atol=1e-5)


@pytest.mark.parametrize("name", ["random", "queue", "network", "forest", "savings"])
def test_the_average_satisfies_its_equation_on_larger_models(name):
    model = SUITE[name]({"network": 8, "savings": 50}.get(name, 5000))
    solution = mk.solve(stored(model), criterion="average")
    q, heads = model.reward + model.P @ solution.bias, np.searchsorted(model.state, range(len(solution.bias)))
    assert_allclose(np.maximum.reduceat(q, heads) - solution.bias, solution.gain, atol=1e-6, rtol=0)
    assert solution.iterations <= 25


@pytest.mark.parametrize("store", [True, False])
def test_an_average_that_depends_on_the_start_is_refused(store):
    model = mk.Model(lambda s: [0], lambda s, a: [(1, s, float(s))], grid=2, discount=0.5, sense="min")
    with pytest.raises(mk.ModelError, match="at least 1 from state 1, and at most 0 from state 0"):
        mk.solve(model, criterion="average", store=store)


def test_backward_induction_agrees_with_quantecon_and_is_compact():
    model, final = SUITE["queue"](3000), np.linspace(0, -50, 3000)
    values, choices = backward_induction(
        DiscreteDP(model.reward, model.P, 0.999, model.state, model.action), 400, final
    )
    solution = mk.solve(stored(model), horizon=400, terminal_values=final)
    assert_allclose(solution.value, values[0], rtol=1e-12)
    assert_allclose(solution.q(), model.reward + 0.999 * (model.P @ values[1]), rtol=1e-12)
    assert_array_equal([solution.policy_at(time) for time in range(400)], choices)
    assert sum(array.nbytes for array in solution.by_time.schedule[1:]) < choices.size / 10


@pytest.mark.parametrize("store", [True, False])
def test_a_policy_that_changes_with_time_is_simulated_and_listed(store, dialect):
    def transitions(stock, order):
        for demand in range(4):
            left = max(stock + order - demand, 0)
            yield 0.25, left, 6.0 * (order > 0) + order + 0.2 * left + 5.0 * max(demand - stock - order, 0)

    model = mk.Model(lambda stock: range(13 - stock), transitions, start=0, discount=1, sense="min")
    solution = mk.solve(model, horizon=8, terminal_values=lambda stock: -0.5 * stock, store=store)
    orders = [solution.action(0, time) for time in range(8)]
    assert orders == sorted(orders, reverse=True) != [orders[0]] * 8
    changes = [(time, order) for time, order in enumerate(orders) if time == 0 or order != orders[time - 1]]
    assert solution.to_frame().filter(state=0).select("time", "action").rows() == changes
    for simulated in (model, mk.tabulate(model)):
        runs = mk.simulate(simulated, solution, runs=4000, seed=1, confidence=0.999)
        assert runs.mean_interval.low < solution.start_value < runs.mean_interval.high
        assert not runs.cut_short.any()
    assert mk.evaluate(model, solution).start_value == pytest.approx(solution.start_value)
    assert mk.evaluate(model, lambda stock: 0, horizon=8).start_value == pytest.approx(8 * 5 * 1.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: mk.solve(mdp, "lp"), "does not apply to a discount of 1"),
        (lambda mdp: mk.solve(mdp, "modified", criterion="average"), "does not apply to the average criterion"),
        (lambda mdp: mk.solve(mdp, "policy", horizon=2), "does not apply to a finite horizon"),
        (lambda mdp: mk.solve(mdp, horizon=2, max_iter=1), "max_iter .* does not apply"),
        (lambda mdp: mk.solve(mdp, horizon=-1), "from 0 up"),
        (lambda mdp: mk.solve(mdp, horizon=2, criterion="average"), "Leave out horizon"),
        (lambda mdp: mk.solve(mdp, terminal_values=1), "Give horizon="),
        (lambda mdp: mk.solve(mdp, criterion="discounted"), "needs a discount below 1"),
        (lambda mdp: mk.solve(mdp, horizon=2).action(0, 2), "from 0 to 1"),
        (lambda mdp: mk.simulate(mdp, mk.solve(mdp, horizon=2), steps=3), "at most the horizon"),
        (lambda mdp: mk.stationary_distribution(mdp, mk.solve(mdp, horizon=2)), "changes with time"),
        (lambda mdp: mk.lralp(mdp, np.eye(2)), "needs a discount below 1"),
        (lambda mdp: mk.lookahead(mdp, np.eye(2), [0]), "needs a discount below 1"),
        (lambda mdp: mk.learn(mdp), "needs a discount below 1"),
        (lambda mdp: mk.solve_constrained(mdp, {}), "need a discount below 1"),
        (lambda mdp: mk.Stepper(mdp), "needs a discount below 1"),
    ],
)
def test_what_does_not_apply_says_so(call, message):
    with pytest.raises(ValueError, match=message):
        call(table((0, 0, 1, 1, 1), terminal=1, start=0))


def lake(side, slip, seed=0, step=0.0, holes=0.1):
    """From one corner to the other, past holes; a slip goes sideways."""
    n, rng = side * side, np.random.default_rng(seed)
    row, column = np.divmod(np.arange(n), side)
    moves = [
        (row + i).clip(0, side - 1) * side + (column + j).clip(0, side - 1)
        for i, j in ((0, 1), (1, 0), (0, -1), (-1, 0))
    ]
    to = np.stack([np.stack([moves[a], moves[a - 1], moves[a - 3]], 1) for a in range(4)], 1).ravel()
    P = sparse.csr_array((np.tile([1 - slip, slip / 2, slip / 2], 4 * n), to, np.arange(0, 12 * n + 1, 3)))
    ends = dict.fromkeys(np.flatnonzero(rng.random(n) < holes).tolist(), 0) | {n - 1: 1}
    return mk.from_pairs(*np.divmod(np.arange(4 * n), 4), P, rewards=[step] * 4 * n, discount=1, terminal=ends)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("slip", [0.2, 2 / 3])
def test_the_chance_of_crossing_a_lake_where_one_can_dawdle_for_ages(slip, seed):
    solution = mk.solve(mdp := lake(25, slip, seed))
    assert solution.error_bound <= 1e-6
    from_below = mk.solve(mdp, horizon=5000).value
    assert (from_below <= solution.upper + 1e-11).all()
    assert (solution.upper <= 1 + 1e-9).all()
    assert (mk.evaluate(mdp, solution).upper >= solution.lower).all()


def test_a_plateau_below_the_top_with_a_very_slow_way_out():
    n = 100
    rows = [(s, "bet", end, 0.5, 0) for s in range(n) for end in (-1, -2)] + [(n, "win", -1, 1, 0)]
    rows += [(s, "drift", to, p, 0) for s in range(n - 1) for to, p in ((s + 1, 0.3), (max(s - 1, 0), 0.7))]
    solution = mk.solve(table(*rows, terminal={-1: 1, -2: 0}))
    assert_encloses(solution, [0, 1, *[Fraction(1, 2)] * n, 1])
    assert solution.error_bound <= 1e-6


@pytest.mark.parametrize("step", [-1e-9, -1e-12, -1e-20])
def test_a_tiny_cost_never_makes_a_loop_look_good(step):
    solution = mk.solve(table((0, "loop", 0, 1, step), (0, "exit", 1, 1, step), terminal={1: 1}))
    assert_encloses(solution, [1 + Fraction(step), 1])
    assert (solution.action(0), solution.error_bound <= 1e-6) == ("exit", True)


def test_the_way_through_a_free_cycle_is_a_quick_one():
    rows = [
        (s, p, to, q, 0) for s in range(200) for p in (0.1, 0.9, 0) for to, q in ((s + 1, p), (max(s - 1, 0), 1 - p))
    ]
    assert set(mk.solve(table(*rows, terminal={200: 1})).policy[:-1]) == {0.9}


def test_a_result_of_one_criterion_starts_another():
    total = mk.solve(mdp := lake(20, 2 / 3, holes=0.02))
    discounted = mdp.replace(discount=0.99)
    assert_allclose(mk.solve(discounted, initial=total).value, mk.solve(discounted).value, atol=2e-6)
    average = mk.solve(mdp, criterion="average", initial=total)
    assert average.converged
    assert_encloses(average, [0] * 400)
