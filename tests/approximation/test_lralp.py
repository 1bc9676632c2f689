"""The exact LP and the LRALP, against SciPy's `linprog` on the written-out programs and against published figures."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import linprog, nnls

import mdpkit as mk
from tests.oracle import assert_certified, small_models

F, C = mk.features, mk.constraints
seeds = given(st.integers(0, 10**6))


def random_model(seed, n=30, sense="rewards", **options):
    rng = np.random.default_rng(seed)
    P = rng.dirichlet(np.full(n, 0.1), (n, 3))
    payoffs = np.sin(np.arange(n) / 5)[:, None] + rng.normal(size=(n, 3)) / 3
    return mk.from_arrays(P, **{sense: payoffs}, discount=0.9, **options), rng


def written_out(mdp, Phi, c, W):
    A = W.T @ (Phi[mdp.state_codes()] - mdp.discount * (mdp.P @ Phi))
    return linprog(c @ Phi, -A, -(W.T @ mdp.payoffs), bounds=(None, None))


@pytest.fixture(scope="module")
def queue():
    mdp = mk.tabulate(mk.gallery.queue())
    optimal = mk.solve(mdp).value
    return mdp, lambda policy: (optimal - mk.evaluate(mdp, policy).value).mean()


@settings(max_examples=150)
@given(small_models())
def test_the_exact_lp_is_certified(model):
    assert_certified(mk.solve(model.build(), "lp"), model)


@pytest.mark.parametrize("options", [{}, {"start": 3}, {"start": 3, "terminal": {5: 2.0}, "sense": "costs"}])
def test_the_dual_is_the_occupancy(options):
    mdp, _ = random_model(0, **options)
    solution = mk.solve(mdp, "lp")
    assert solution.iterations == 1
    start = None if options else np.full(30, 1 / 30)
    assert_allclose(solution.occupancy, mk.occupancy(mdp, solution, start=start, pairs=True), atol=1e-9)


def test_a_budget_by_hand():
    mdp = mk.from_pairs([0, 0], ["rest", "work"], [[1], [1]], rewards=[1, 4], discount=0.9, start=0)
    result = mk.solve_constrained(mdp, {"effort": (lambda s, a: 2 * (a == "work"), 5), "slack": ([1, 1], 99)})
    assert result.action(0) == pytest.approx({"rest": 0.75, "work": 0.25})
    assert result.start_value == mk.evaluate(mdp, result).start_value == pytest.approx(17.5)
    assert result.used == pytest.approx({"effort": 5, "slack": 10})
    assert result.shadow_prices == pytest.approx({"effort": 1.5, "slack": 0})
    with pytest.raises(mk.ModelError, match="needs at least: 'time' 10"):
        mk.solve_constrained(mdp, {"time": ([1, 2], 9)})


@settings(max_examples=15)
@seeds
def test_budgets_match_linprog(seed):
    mdp, rng = random_model(seed, sense="costs", start=0)
    use = rng.random((2, mdp.n_pairs))
    result = mk.solve_constrained(mdp, {i: (use[i], 4.5) for i in range(2)})
    flow = (np.eye(30)[mdp.state_codes()] - 0.9 * mdp.P).T
    expected = linprog(mdp.payoffs, use, [4.5, 4.5], flow, mdp.start)
    assert result.start_value == pytest.approx(expected.fun, abs=1e-6)
    assert list(result.shadow_prices.values()) == pytest.approx(-expected.ineqlin.marginals, abs=1e-6)
    assert max(result.used.values()) <= 4.5 + 1e-7
    assert result.loss_bound < 1e-5


@pytest.mark.parametrize("identity", [np.eye(100), sparse.eye(100), F.tiles(100), F.aggregation(range(100))])
def test_identity_features_give_the_optimal_value(identity):
    mdp, _ = random_model(1, 100, terminal={7: 3.0})
    assert_allclose(mk.lralp(mdp, identity).value, mk.solve(mdp).value, atol=2e-6)


@pytest.mark.parametrize("sense", ["rewards", "costs"])
@settings(max_examples=15)
@seeds
def test_the_alp_is_a_bound_and_within_its_own(sense, seed):
    mdp, rng = random_model(seed, sense=sense)
    fit, exact = mk.lralp(mdp, F.polynomial(1) + rng.normal(size=(30, 3))), mk.solve(mdp, tol=1e-11)
    assert fit.is_bound
    assert (fit.value >= exact.upper - 2e-11).all() if sense == "rewards" else (fit.value <= exact.lower + 2e-11).all()
    analysis = mk.error_analysis(fit)
    assert analysis.error == pytest.approx(abs(fit.objective - exact.value.mean()))
    assert analysis.error <= 2 * analysis.epsilon / (1 - 0.9)
    assert np.abs(exact.value - mk.evaluate(mdp, fit).value).max() <= fit.loss_bound
    assert fit.violation_share() == 0


@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix])
@settings(max_examples=40)
@seeds
def test_an_explicit_w_is_solved_exactly_as_written(form, seed):
    mdp, rng = random_model(seed)
    Phi, c = np.c_[np.ones(30), rng.normal(size=(30, 3))], rng.random(30)
    W = rng.random((90, 9)) * (rng.random((90, 9)) < 0.03)
    W[0, 0] = 1
    expected = written_out(mdp, Phi, c, W)
    if not expected.success:
        with pytest.raises(mk.UnboundedError, match="Those of the states") as caught:
            mk.lralp(mdp, Phi, c, form(W))
        W = np.c_[W, np.eye(90)[:, np.isin(mdp.pair_states, caught.value.states)]]
        expected = written_out(mdp, Phi, c, W)
    fit = mk.lralp(mdp, Phi, c, form(W))
    assert not fit.is_bound
    assert fit.objective == pytest.approx(expected.fun, rel=1e-7) == c @ Phi @ fit.coefficients
    assert fit.duals @ (W.T @ mdp.payoffs) == pytest.approx(expected.fun, rel=1e-6)


@pytest.mark.parametrize("features", [F.tiles(5), F.piecewise_linear([0, 10, 20, 29]), F.polynomial(1)])
@settings(max_examples=8)
@seeds
def test_the_papers_bound_holds_with_a_conic_cover(features, seed):
    fit = mk.lralp(random_model(seed)[0], features, constraints=C.conic_cover())
    analysis = mk.error_analysis(fit)
    assert len(fit.constraint_states) == len(fit.coefficients)
    assert analysis.beta == pytest.approx(0.9)
    assert analysis.gap <= 4 * analysis.epsilon + 1e-7
    assert analysis.error <= analysis.bound < math.inf


def test_a_cover_covers_or_is_refused():
    mdp, rng = random_model(0)
    Phi = np.c_[np.ones(30), rng.normal(size=(30, 2))]
    cover = mk.lralp(mdp, Phi, constraints=C.conic_cover()).constraint_states.array
    assert len(cover) < 12
    assert max(nnls(Phi[cover].T, row)[1] for row in Phi) < 1e-8
    with pytest.raises(mk.ModelError, match="more than 10 states"):
        mk.lralp(mdp, F.polynomial(2), constraints=C.conic_cover(10))


def test_a_states_actions_keep_their_own_rows():
    mdp = mk.from_pairs([0, 0], [0, 1], [[1], [1]], rewards=[1, 0], discount=0.9)
    for kept in (None, C.at_states([0]), C.aggregated([0]), C.sampled(3), C.all_pairs()):
        assert mk.lralp(mdp, [[1]], constraints=kept).value_of(0) == pytest.approx(10)
    for summed in (np.ones((2, 1)), C.combined(lambda state, action: 1)):
        assert mk.lralp(mdp, [[1]], constraints=summed).value_of(0) == pytest.approx(5)


def test_aggregated_constraints_are_means_by_group_and_action():
    mdp, _ = random_model(2)
    W = np.eye(18)[mdp.pair_states // 5 * 3 + mdp.pair_actions]
    expected = written_out(mdp, np.vander(np.arange(30.0), 2), np.full(30, 1 / 30), W).fun
    assert mk.lralp(mdp, F.polynomial(1), None, C.aggregated(lambda s: s // 5)).objective == pytest.approx(expected)


def test_the_papers_queue(queue):
    mdp, loss = queue
    assert loss(mk.lralp(mdp, F.polynomial(3))) == pytest.approx(1.077, abs=1e-3)
    for model in (mdp, mk.gallery.queue()):
        assert loss(mk.lookahead(model, F.polynomial(3), [0, 200, 400, 600, 999])) == pytest.approx(0.088, abs=1e-3)


def test_an_unbounded_sample_is_extended_and_a_choice_is_not(queue):
    fit = mk.lralp(queue[0], F.polynomial(3), constraints=C.sampled(1), seed=0)
    assert fit.added_states
    assert fit.violation_share() > 0
    with pytest.raises(mk.UnboundedError) as caught:
        mk.lralp(queue[0], F.polynomial(3), constraints=C.at_states(fit.constraint_states.array))
    assert caught.value.states == fit.added_states


def test_raw_powers_on_many_states():
    mdp, s = mk.tabulate(mk.gallery.queue(50_000)), np.arange(50_000.0)
    raw, tame = (mk.lralp(mdp, Phi) for Phi in (np.vander(s, 4), np.polynomial.chebyshev.chebvander(s / 25_000 - 1, 3)))
    assert raw.objective == pytest.approx(tame.objective, rel=1e-7)


def test_dependent_columns_and_a_missing_constant(queue):
    mdp, s = queue[0].replace(rewards=queue[0].payoffs + 5), np.arange(1000.0)
    expected = mk.lralp(mdp, F.polynomial(2)).objective
    assert mk.lralp(mdp, np.c_[s**0, s, 3 * s + 1, 0 * s, s**2, s**2 / 7]).objective == pytest.approx(
        expected, rel=1e-7
    )
    repaired = mk.lralp(mdp, np.c_[s**2, s**2])
    assert repaired.offset > 1000
    assert_allclose(repaired.value, repaired.coefficients.sum() * s**2 + repaired.offset)
    with pytest.raises(mk.ModelError, match="Add a constant feature"):
        mk.lralp(mdp, s**2, constraints=C.all_pairs())


FEATURES = {
    "polynomial": F.polynomial(2),
    "hats": F.piecewise_linear(3),
    "tiles": F.tiles([[0, 3, 7], [0, 2, 4, 7]]),
    "radial": F.radial(2),
    "function": lambda cell: (1, cell[0], abs(cell[1] - 4) / 2),
    "mixture": F.polynomial(0)
    + (lambda cell, maze: [float(maze.wall[cell]), cell[0]])
    + F.aggregation(lambda c: c[1] % 2, 2),
}


@pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)
def test_a_model_gives_the_fit_of_its_table(dialect, features):
    model = mk.gallery.maze(7, discount=0.9).replace(terminal={(0, 0): -3})
    stored = mk.lralp(model, features)
    fit = mk.lralp(model, features, stored.mdp.states)
    assert (stored.is_bound, fit.is_bound) == (True, False)
    assert fit.objective == pytest.approx(stored.objective, abs=1e-7)
    assert fit.value_of((0, 0)) == -3
    assert fit.action((0, 0)) is None
    assert fit.values_at(stored.mdp.states).mean() == pytest.approx(fit.objective)


def test_builders_give_the_features_that_they_name():
    mdp = mk.tabulate(mk.gallery.location(3))

    def matrix(features):
        basis = mk.lralp(mdp, features).architecture.basis
        return basis.names, basis.at(mdp.state_labels, np.array([5]))[0].tolist()  # the state (2, 3)

    names = ["1", "repairman", "trailer", "repairman^2", "repairman*trailer", "trailer^2"]
    assert matrix(F.polynomial(2)) == (names, [1, 2, 3, 4, 6, 9])
    assert matrix(F.piecewise_linear([[1, 5], [1, 2]]))[1] == [0.75, 0.25, -1, 2]
    assert matrix(F.tiles(2))[1] == [0, 1, 0, 0]
    assert matrix(F.radial([(2, 1)], width=2))[1] == [1, pytest.approx(math.exp(-0.5))]


def test_a_simulation_follows_the_greedy_policy(dialect):
    model = mk.gallery.network(None)
    fit = mk.lralp(model, F.polynomial(2), np.random.default_rng(0).geometric(0.2, (300, 4)) - 1)
    steps = fit.simulate(50, 4, seed=0, trajectories=True).trajectories
    assert fit.actions_at(steps[:, 2:6].to_numpy()) == steps[:, 6:8].rows()


def test_the_unbounded_network():
    model, states = mk.gallery.network(None), np.random.default_rng(0).geometric(0.05, (40_000, 4)) - 1
    fit = mk.lralp(model, F.polynomial(3), states, seed=0)
    assert 140_000 < len(fit.duals) < 150_000
    assert fit.active_rows < 3000
    assert 0 < fit.violation_share() < 0.05
    assert fit.simulate(5 * 10**6, 30, seed=0, warmup=50_000).average < 34


def test_constraints_from_a_policys_visits(queue):
    for model, relevance in ((queue[0], {900: 1}), (mk.gallery.queue(), [900])):
        fit = mk.lralp(model, F.polynomial(0), relevance, C.sampled(300, lambda jobs: 3), seed=0)
        assert np.median(fit.constraint_states.array) < 700
        assert fit.constraint_states.array.max() < 910


def test_sample_size():
    assert C.sample_size(2, 3, 0.5, 0.1, 0.2, 1) == math.ceil(960 * (2 * math.log(2880) + math.log(10)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((5, 2)),), "a row for each of the 1,000 states"),
        ((lambda s: [1, 1 / (s - 3)],), "State 3, in the features: ZeroDivisionError"),
        ((lambda s: [1, math.inf if s == 3 else 0],), "State 3: feature 1 is inf"),
        ((lambda s: [1] * (1 + (s > 5)),), "State 6, .*number of features differs"),
        ((F.piecewise_linear([3, 1]),), "rising"),
        ((F.polynomial(1), -np.ones(1000)), "a weight from 0 up"),
        ((F.polynomial(1), None, -np.ones((4000, 1))), "negative"),
        ((F.polynomial(1), None, np.ones((7, 1))), "each of the 4,000 pairs"),
        ((F.polynomial(1), None, [0, 200]), "at_states"),
        ((F.polynomial(1), None, C.at_states([1000])), "no state 1000"),
    ],
)
def test_refusals(queue, arguments, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.lralp(queue[0], *arguments)


def test_penalties_that_are_never_paid_change_nothing():
    rng = np.random.default_rng(1)
    P, rewards = rng.dirichlet(np.full(30, 0.1), (30, 5)), rng.random((30, 5))
    use = rng.random((30, 5)) + 1e12 * (np.arange(5) == 4)
    results = []
    for penalty in (-1e9, -np.inf):
        mdp = mk.from_arrays(P, rewards=np.where(np.arange(5) < 2, rewards, penalty), discount=0.95, start=0)
        few = mk.lralp(mdp, F.polynomial(2), constraints=C.at_states(range(0, 30, 2)))
        budgeted = mk.solve_constrained(mdp, {"use": (use[:, : mdp.n_pairs // 30], 9)})
        lp_value = mk.solve(mdp, "lp").occupancy @ mdp.payoffs
        full = mk.lralp(mdp, F.polynomial(2))
        results.append([full.objective, few.objective, few.violation_share(), budgeted.start_value, lp_value])
    assert_allclose(*results, rtol=1e-6)


def test_a_huge_cost_does_not_hide_the_others():
    mdp = mk.from_arrays(np.ones((1, 3, 1)), rewards=[[0, 1, 0]], discount=0.9, start=0)
    assert mk.solve_constrained(mdp, {"c": ([[0, 1, 1e12]], 2)}).used["c"] == pytest.approx(2)


def test_relevance_means_the_same_for_both_kinds_of_model(queue):
    models = queue[0], mk.gallery.queue()
    weights = {0: 0.99, 500: 0.005, 999: 0.005}
    assert_allclose(*(mk.lralp(model, F.polynomial(3), weights, C.all_pairs()).objective for model in models))
    fits = [mk.lralp(m, F.polynomial(3), mk.geometric_states(m, 0.95, 1000, 0), C.all_pairs()) for m in models]
    assert_allclose(*(fit.objective for fit in fits), rtol=0.05)
    with pytest.raises(mk.ModelError, match="holds floats"):
        mk.lralp(models[1], F.polynomial(3), np.ones(1000))


def test_lookahead_beside_terminal_states_and_with_many_features(queue):
    maze = mk.tabulate(mk.gallery.maze(5, walls=0, discount=0.9))
    assert mk.lookahead(maze, F.tiles(5), maze.states).action((1, 2)) == mk.solve(maze).action((1, 2))
    policy = mk.lookahead(queue[0], F.polynomial(6), [0, 200, 400, 600, 999])
    assert np.isfinite([policy.value_of(state) for state in range(0, 1000, 11)]).all()


def test_groups_may_be_booleans(queue):
    fits = [mk.lralp(queue[0], F.aggregation(groups, 2)) for groups in (lambda s: s > 400, lambda s: int(s > 400))]
    assert fits[0].objective == fits[1].objective
