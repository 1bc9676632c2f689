"""Graph search, solving by components, and digits for small values: against formulas and exact fractions."""

import dataclasses
import itertools
import math
import threading
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse import csgraph

import mdpkit as mk
from mdpkit.bellman.storage.stored import topological
from mdpkit.criteria.piecewise import Piecewise
from mdpkit.methods import driver
from mdpkit.model import graph
from mdpkit.model.strong import decomposed
from mdpkit.model.transforms.restrict import Restricted
from tests.criteria.models import rough_model
from tests.criteria.test_convergence import best_gains
from tests.criteria.test_criteria import assert_encloses_total, best, lake, policies, table, total_of
from tests.oracle import assert_encloses, small_models


@pytest.fixture(params=["eliminating", "iterating"])
def strategy(request, monkeypatch):
    """When iterating, every component with a cycle counts as too hard."""
    if request.param == "iterating":

        def advance(self):
            order, spans, _ = self._parts
            end = int(spans[int(self._at[1]), 0]) if self._at[1] < len(spans) else len(order)
            topological._sweep(self._model, order[self.finished : end], False, *self._results)
            self._at[0] = end
            return end == len(order)

        monkeypatch.setattr(topological.Topological, "advance", advance)


def assert_has_digits(solution, exact, states=slice(None)):
    exact = np.asarray(exact, float)
    lower, value, upper = (own[states] for own in (solution.lower, solution.value, solution.upper))
    assert_allclose(value, exact, rtol=1e-6)
    assert (lower <= exact * (1 + 1e-12)).all()
    assert (upper >= exact * (1 - 1e-12)).all()
    assert (upper - lower <= 2e-6 * exact).all()


def walk(n, up, *, stay=False, payoffs="rewards", discount=1, ends=None):
    """On 0 to n. A step down from 0 stays there."""
    inner = np.arange(n)
    to = np.c_[np.maximum(inner - 1, 0), inner + 1].ravel()
    P = sparse.csr_array((np.tile([1 - up, up], n), to, np.arange(0, 2 * n + 1, 2)), (n, n + 1))
    P = sparse.vstack([sparse.eye_array(n, n + 1), P]) if stay else P
    state, action = np.tile(inner, 1 + stay), np.repeat(np.arange(1 + stay), n)
    ends = {0: 0, n: 1} if ends is None else ends
    return mk.from_pairs(state, action, P, **{payoffs: np.zeros(len(state))}, discount=discount, terminal=ends)


@pytest.mark.parametrize("method", ["auto", "policy"])
def test_a_rare_goal_after_many_retries_has_six_digits(method):
    rows = [(s, "try", to, 0.5, 0) for s in range(200) for to in (s, s + 1)]
    rows += [(200, "try", 201, 1e-10, 0), (200, "try", 202, 1 - 1e-10, 0)]
    solution = mk.solve(table(*rows, terminal={201: 1, 202: 0}), method)
    assert_has_digits(solution, [1e-10] * 201 + [1, 0])


@pytest.mark.parametrize("payoffs", ["rewards", "costs"])
@pytest.mark.parametrize("method", ["auto", "policy"])
def test_ruin_against_the_odds_has_digits_in_every_state(strategy, payoffs, method):
    n, odds = 150, Fraction(7, 3)
    solution = mk.solve(mdp := walk(n, 0.3, payoffs=payoffs), method)
    exact = [(odds**s - 1) / (odds**n - 1) for s in range(n + 1)]
    assert_has_digits(solution, exact)
    assert_has_digits(mk.evaluate(mdp, solution), exact)


@pytest.mark.parametrize("payoffs", ["rewards", "costs"])
def test_a_distant_discounted_goal_has_digits_and_a_dead_end_is_worth_0(payoffs):
    n, root = 300, (1 - math.sqrt(1 - 0.9**2)) / 0.9
    mdp = walk(n, 0.5, payoffs=payoffs, discount=0.9)
    assert_has_digits(mk.solve(mdp), root ** (n - np.arange(n + 1.0)) - root ** (n + np.arange(n + 1.0)))
    solution = mk.solve(walk(n, 0.5, stay=True, payoffs="costs", discount=0.9))
    assert_has_digits(solution, [0] * n + [1])
    assert not solution.policy[1:-1].any()


def test_a_rare_large_worth_leaves_the_small_values_their_digits():
    rows = [(0, 0, 1, 1, 0), (1, 0, 0, 1 - 1e-14, 0), (1, 0, 2, 1e-14, 0)]
    solution = mk.solve(table(*rows, terminal={2: 1}).replace(discount=0.999))
    last = 0.999e-14 / (1 - 0.999**2 * (1 - 1e-14))
    assert_allclose(solution.value, [0.999 * last, last, 1], rtol=1e-6)
    assert (solution.upper - solution.lower <= 2e-6 * solution.value).all()


def test_a_piece_knows_how_much_its_unpaid_exits_may_be_worth():
    mdp = table((0, 0, 1, 1, 0), (1, 0, 2, 1, 1e-9), terminal=2)
    part = Restricted(mdp, np.array([0]), np.array([[0, 1], [0, 1e-8], [0, 0]]), sign=1)
    assert (part.mdp.reward.tolist(), part.unpaid) == ([0], 1e-8)


def test_a_limit_that_costs_only_digits_says_so():
    mdp = walk(300, 0.5, discount=0.9)
    with pytest.warns(mk.ConvergenceWarning, match="without six digits"):
        mk.solve(mdp, max_iter=mk.solve(mdp).iterations - 1)


def test_a_bounded_chance_has_digits():
    assert_has_digits(mk.solve(walk(40, 0.1), horizon=39), [1e-39], slice(1, 2))


def test_a_fair_walk_with_a_free_stay_is_sure_to_arrive():
    solution = mk.solve(walk(20_000, 0.5, stay=True, ends={20_000: 1}))
    assert_array_equal([solution.lower, solution.upper], 1)
    assert (solution.policy[:-1] == 1).all()
    assert solution.may_never_end is False


def test_a_fair_walk_between_two_ends():
    assert_has_digits(mk.solve(walk(10_000, 0.5, stay=True)), np.arange(10_001) / 10_000)


def gamble(dead_end):
    rows = [("start", "safe", "goal", 1, -5), ("start", "risk", "goal", 0.5, -1), ("start", "risk", "lost", 0.5, -1)]
    return table(*rows, ("lost", "wait", "lost", 1, dead_end), terminal="goal", start="start")


def test_a_dead_end_that_costs_is_infinite_and_avoided(tmp_path):
    solution = mk.solve(mdp := gamble(-1))
    assert (solution.start_value, solution.action("start")) == (pytest.approx(-5), "safe")
    assert solution.value_of("lost") == solution.upper[mdp.states.tolist().index("lost")] == -math.inf
    assert solution.error_bound < 1e-6
    assert "never" not in repr(solution)
    assert mk.evaluate(mdp, {"start": "risk", "lost": "wait"}).start_value == -math.inf
    assert mk.solve(mdp, "policy", initial=solution).start_value == pytest.approx(-5)
    mk.save(solution, tmp_path / "solution.npz")
    assert_array_equal(mk.load(tmp_path / "solution.npz").value, solution.value)


def test_an_impossible_move_to_an_infinite_value_counts_for_nothing():
    P = sparse.csr_array(([0.0, 1, 1], [1, 2, 1], [0, 2, 3]))
    solution = mk.solve(mk.from_pairs([0, 1], [0, 0], P, costs=[5, 1], discount=1, terminal=2))
    assert solution.q().tolist() == [5, math.inf]


def test_a_policy_that_may_never_end_says_so(tmp_path):
    solution = mk.solve(gamble(0))
    assert (solution.start_value, solution.action("start")) == (pytest.approx(-1), "risk")
    mk.save(solution, tmp_path / "solution.npz")
    assert "may never reach a terminal state" in repr(solution) == repr(mk.load(tmp_path / "solution.npz"))


def test_a_toss_between_two_infinities_is_refused():
    rows = [(0, 0, 1, 0.5, 0), (0, 0, 2, 0.5, 0), (1, 0, 1, 1, 1), (2, 0, 2, 1, -1), (3, 0, 4, 1, 1)]
    with pytest.raises(mk.ModelError, match=r"State 0 can get to a cycle that gains .* undefined"):
        mk.solve(table(*rows, terminal=4))


@settings(max_examples=150)
@given(small_models(["1"], 4, st.sampled_from([0, 0, 1, 2])).filter(lambda model: len(model.rows) <= 9), st.booleans())
def test_where_the_end_must_be_reached_missing_it_is_infinite(model, losing):
    if losing and model.sign > 0:
        model = dataclasses.replace(model, rows={pair: (-payoff, row) for pair, (payoff, row) in model.rows.items()})
    steps = dataclasses.replace(model, rows={pair: (1, row) for pair, (_, row) in model.rows.items()})

    def worth(policy):
        own = zip(total_of(model, policy), total_of(steps, policy), strict=True)
        return [math.inf if length == math.inf else total for total, length in own]

    solution = mk.solve(mdp := dataclasses.replace(model.build(), must_end=True))
    optimum = best(model, [worth(policy) for policy in policies(model)])
    assert_encloses_total(solution, optimum)
    assert_encloses_total(solution, worth(solution.policy))
    assert_encloses_total(mk.evaluate(mdp, solution), worth(solution.policy))


def test_a_losing_cycle_that_misses_the_end_is_infinite_too():
    mdp = table((0, "stay", 0, 1, -1), (0, "go", 1, 1, -2), terminal=1)
    assert mk.solve(dataclasses.replace(mdp, must_end=True)).value_of(0) == math.inf


@settings(max_examples=150)
@given(small_models())
def test_discounted_components_enclose_the_exact_values(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mdpkit.criteria.discounted.small_components", decomposed)
        solution = mk.solve(model.build())
    assert_encloses(solution, model.optimum())
    assert_encloses(solution, model.as_floats().optimum())
    assert_encloses(solution, model.value_of(solution.policy))


def test_a_large_discounted_model_with_a_clock_takes_one_pass():
    n, rng = 5000, np.random.default_rng(0)
    state = np.repeat(np.arange(n), 2)
    to = np.minimum(state[:, None] + rng.integers(0, 9, (2 * n, 2)), n - 1).ravel()
    P = sparse.csr_array((np.tile([0.25, 0.75], 2 * n), to, np.arange(0, 4 * n + 1, 2)))
    mdp = mk.from_pairs(state, [0, 1] * n, P, rewards=rng.normal(size=2 * n), discount=0.999)
    solution = mk.solve(mdp)
    assert solution.iterations == 1
    assert_allclose(solution.value, mk.solve(mdp, "policy").value, atol=2e-6, rtol=0)


@pytest.mark.parametrize("seed", range(10))
def test_components_agree_with_a_solve_of_the_whole(strategy, seed):
    mdp = rough_model(seed, ends=True)
    if seed % 2:  # the chance of one end
        worth = np.where(np.arange(mdp.n_states) == mdp.terminal.argmax(), (-1.0) ** (seed // 2), 0)
        mdp = dataclasses.replace(mdp.replace(rewards=np.zeros(mdp.n_states), by="state"), terminal_reward=worth)
    own, whole = mk.solve(mdp), mk.solve(mdp, "policy")
    for other in (whole, mk.evaluate(mdp, own)):
        assert ((own.lower <= other.upper) & (other.lower <= own.upper)).all()
        assert_allclose(own.value, other.value, rtol=4e-6, atol=0 if seed % 2 else 4e-6)


@pytest.mark.filterwarnings("ignore::mdpkit.ConvergenceWarning")
@pytest.mark.parametrize("max_iter", [1, 5, 15, 30])
def test_bounds_hold_when_stopped_among_the_pieces(strategy, max_iter):
    mdp = lake(12, 2 / 3, holes=0.25)
    whole, early = mk.solve(mdp), mk.solve(mdp, max_iter=max_iter)
    assert early.iterations <= max_iter
    assert ((early.lower <= whole.upper) & (whole.lower <= early.upper)).all()
    assert (mk.evaluate(mdp, early).upper >= early.lower).all()
    assert (np.abs(early.value - whole.value) <= early.error_bound + whole.error_bound).all()


def assert_interrupted_soundly(mdp, exact):
    with pytest.raises(mk.Interrupted) as caught:
        mk.solve(mdp)
    early = caught.value.solution
    assert ((early.lower <= exact + 1e-9) & (exact - 1e-9 <= early.upper)).all()
    assert (np.abs(early.value - exact) <= early.error_bound + 1e-9).all()
    assert (early.policy[mdp.terminal] == -1).all()


def test_bounds_hold_after_ctrl_c_while_a_helper_is_still_at_work(monkeypatch):
    """The helper is held back until the bounds are being copied, or for a moment if the copying waits for it."""
    n, copied, sweeps = 40, threading.Event(), itertools.count()
    mdp = table(*((s, 0, s + 1, 1, 1) for s in range(n)), terminal=n)
    sweep, reset, entered = topological._sweep, Piecewise._reset, threading.Event()
    helpers = []

    class Watched(np.ndarray):
        def copy(self):
            result = np.array(self)
            copied.set()
            helpers[-1].join()
            return result

    def watched_reset(self, *arguments):
        reset(self, *arguments)
        self._bounds = np.zeros_like(self._bounds).view(Watched)

    def late_sweep(model, states, cyclic, bounds, *rest):
        if next(sweeps):
            entered.set()
            copied.wait(0.05)
        return sweep(model, states, cyclic, np.asarray(bounds), *rest)

    def interrupt_the_second(step):
        helpers.append(threading.Thread(target=step))
        if len(helpers) == 1:
            return step()
        helpers[-1].start()
        entered.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(Piecewise, "_reset", watched_reset)
    monkeypatch.setattr(topological, "_sweep", late_sweep)
    monkeypatch.setattr(topological, "_QUANTUM", 10)
    monkeypatch.setattr(driver, "_LONG_WORK", 0)
    monkeypatch.setattr(driver, "interruptibly", interrupt_the_second)
    assert_interrupted_soundly(mdp, n - np.arange(n + 1))


def test_a_lake_where_one_can_dawdle_is_soon_left_to_iterations(monkeypatch):
    sweeps, skip = [], topological.Topological.skip
    monkeypatch.setattr(topological.Topological, "skip", lambda self: sweeps.append(self._at[2]) or skip(self))
    assert mk.solve(lake(30, 2 / 3)).error_bound < 1e-6
    assert max(sweeps) < 30


def ladder(rungs, width):
    """The states of a rung go round for free. Its first may also step to a neighbouring rung, or off the top."""
    n = rungs * width
    around = np.arange(n) // width * width + (np.arange(n) + 1) % width
    firsts = np.arange(0, n, width)
    rows = np.r_[np.arange(n), np.repeat(n + np.arange(rungs), 2)]
    to = np.r_[around, np.c_[np.maximum(firsts - width, 0), firsts + width].ravel()]
    P = sparse.coo_array((np.r_[np.ones(n), np.full(2 * rungs, 0.5)], (rows, to)))
    state, action = np.r_[np.arange(n), firsts], [0] * n + [1] * rungs
    return mk.from_pairs(state, action, P, rewards=np.zeros(n + rungs), discount=1, terminal={n: 1})


@pytest.mark.parametrize("width", [2, 50])
def test_a_ladder_s_end_components_take_near_linear_work(width, monkeypatch):
    finished, search = [], graph.search

    def counted(*arguments):
        finished.append((result := search(*arguments))[0])
        return result

    monkeypatch.setattr(graph, "search", counted)
    monkeypatch.setattr(graph, "_drop_leaving_pairs", getattr(graph._drop_leaving_pairs, "py_func", None))
    mdp = ladder(5000 // width, width)
    label = graph.end_components(mdp, np.ones(mdp.n_pairs, bool)).label
    assert len(set(label[:-1])) == 5000 // width
    assert sum(finished) < 10 * mdp.n_states


def test_a_ladder_is_climbed():
    solution = mk.solve(ladder(10_000, 2))
    assert_array_equal(solution.value, 1)
    assert solution.may_never_end is False


@pytest.mark.parametrize("seed", range(20))
def test_graph_searches_agree_with_their_definitions(seed, monkeypatch):
    monkeypatch.setattr(graph, "_PLAIN_ROUNDS", 0)
    mdp = rough_model(seed, ends=True)
    owner, leads = mdp.state_codes(), mdp.P > 0
    own = sparse.csr_array((np.ones(mdp.n_pairs), (owner, np.arange(mdp.n_pairs))), mdp.P.shape[::-1])
    pair, target = leads.nonzero()
    allowed = np.random.default_rng(seed).random(mdp.n_pairs) < 0.9

    def edges(pairs):
        return own[:, pairs] @ leads[pairs]

    inner, safe = allowed.copy(), allowed.copy()
    for _ in itertools.repeat(None, 30):
        label = csgraph.connected_components(edges(inner), connection="strong")[1]
        inner[pair[label[owner[pair]] != label[target]]] = False
        lost = np.isinf(csgraph.dijkstra(edges(safe).T, indices=np.flatnonzero(mdp.terminal), min_only=True))
        safe[pair[lost[target]]] = False
    assert_array_equal(graph.end_components(mdp, allowed).inner, inner)
    assert_array_equal(graph.Backwards(mdp, allowed).surely(mdp.terminal)[0] < 0, lost)


def test_a_ring_with_one_big_reward_takes_a_few_iterations():
    n = 10_000
    rows = [(s, "move", (s + 1) % n, 1, 2.0 * n * (s == 0)) for s in range(n)] + [
        (s, "stay", s, 1, 1) for s in range(n)
    ]
    solution = mk.solve(table(*rows), criterion="average")
    assert solution.gain == pytest.approx(2)
    assert solution.iterations < 20


@pytest.mark.parametrize("n", [35, 200])
def test_a_chain_that_takes_ages_to_end(n):
    """Haddad and Monmege's: from the middle, n lucky steps in a row lead to an end."""
    rows = [(0, 0, -1, 0.7, 0), (0, 0, 1, 0.3, 0)]
    rows += [(side * s, 0, to, 0.5, 0) for side in (-1, 1) for s in range(1, n) for to in (0, side * (s + 1))]
    solution = mk.solve(table(*rows, terminal={-n: 1, n: 0}))
    assert_has_digits(solution, 0.7, solution.states == 0)


@pytest.mark.parametrize("payoffs", ["rewards", "costs"])
def test_values_near_underflow(strategy, payoffs):
    solution = mk.solve(walk(200, 0.5, payoffs=payoffs, ends={0: 0, 200: 1e-250}), max_iter=2000)
    assert_has_digits(solution, np.arange(201) / 200 * 1e-250)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 6, 7, 8])
def test_cycles_with_rewards_of_both_signs_are_told_apart(seed):
    mdp, rng = rough_model(seed, ends=True), np.random.default_rng(seed)
    passing = graph.closed_classes(mdp, np.ones(mdp.n_pairs, bool))[mdp.state_codes()] < 0  # no trap loses for ever
    mdp = mdp.replace(rewards=rng.normal(-1, 1, mdp.n_pairs) * (rng.random(mdp.n_pairs) < 0.7) * passing, by="pair")
    solution = mk.solve(mdp)
    assert_array_equal(np.sign(best_gains(mdp).round(9)), np.sign(solution.value) * np.isinf(solution.value))
    assert_allclose(mk.evaluate(mdp, solution).value, solution.value, atol=4e-6)
