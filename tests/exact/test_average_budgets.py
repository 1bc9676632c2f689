"""Budgets on long-run averages, against the linear program over all pairs."""

import numpy as np
import pytest
from scipy.optimize import linprog

import mdpkit as mk
from tests.centre import centre


def best_by_program(mdp, costs, limits):
    flow = np.eye(mdp.n_states)[mdp.state_codes()] - mdp.P.toarray()
    rows = np.vstack([flow.T, np.ones(mdp.n_pairs)])
    return linprog(
        -mdp.reward, costs, limits, rows, np.eye(len(rows))[-1], options={"primal_feasibility_tolerance": 1e-10}
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_models(seed):
    rng = np.random.default_rng(seed)
    payoffs = {("rewards", "costs")[seed % 2]: rng.normal(size=(9, 3)) * 10.0 ** (seed - 3)}
    mdp = mk.from_arrays(rng.dirichlet(np.full(9, 0.3), (9, 3)), discount=0.9, layout="sas", **payoffs)
    costs = rng.random((1 + seed % 3, mdp.n_pairs))
    limits = costs @ mk.stationary_distribution(mdp, "uniform", pairs=True) - 0.04
    found = mk.solve_constrained(mdp, dict(enumerate(zip(costs, limits, strict=True))), criterion="average")
    program, scale = best_by_program(mdp, costs, limits), 10.0 ** (seed - 3)
    assert found.gain * (-1) ** seed == pytest.approx(-program.fun, abs=1e-6 * scale)
    assert found.loss_bound < 1e-5 * scale
    assert list(found.used.values()) == pytest.approx(costs @ mk.stationary_distribution(mdp, found, pairs=True))
    assert list(found.shadow_prices.values()) == pytest.approx(-program.ineqlin.marginals, abs=1e-4 * scale)
    assert mk.evaluate(mdp, found).gain == pytest.approx(found.gain)


def test_a_service_level():
    mdp = mk.tabulate(centre())
    found = mk.solve_constrained(centre(), {"waits": (lambda calls, _: calls >= 10, 0.1)})
    assert found.used["waits"] == pytest.approx(0.1)
    assert found.gain == pytest.approx(-best_by_program(mdp, [mdp.pair_states >= 10], [0.1]).fun, abs=1e-5)
    assert mk.visits(found)["share"].sum() == pytest.approx(1)
    with pytest.raises(mk.ModelError, match="needs at least: 'idle' 0"):
        mk.solve_constrained(mdp, {"idle": (lambda calls, _: calls < 10, 0.001)})
    with pytest.raises(mk.ModelError, match="break the budgets"):
        mk.explain(found)


def test_discounted_budgets_are_per_unit_of_time():
    found = mk.solve_constrained(centre(0.25, room=15), {"time": (lambda *_: 1, 5)})
    assert (found.used["time"], found.occupancy.sum()) == pytest.approx((4, 4))


def test_a_best_mixture_that_no_policy_attains_is_refused():
    P = [[1, 0], [0, 1], [0, 1], [1, 0]]
    mdp = mk.from_pairs([0, 0, 1, 1], [0, 1, 0, 1], P, rewards=[0, -9, 1, -9], discount=1, start=0)
    with pytest.raises(mk.ModelError, match="never reach each other"):
        mk.solve_constrained(mdp, {"there": ({1: 1}, 0.5)}, criterion="average")
