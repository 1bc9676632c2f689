"""Of a `Model`, only the policy's own rows are built, and they give what the whole stored model gives."""

from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose

import mdpkit as mk
from tests.oracle import assert_encloses, small_models


def ladder(pay=(1.0,)):
    def transitions(rung, climb):
        yield 0.25, 0, -np.inf if climb == 3 else 0.0
        yield 0.75, min(rung + climb, 5), pay[0] * rung

    return mk.Model(lambda rung: range(4 if rung < 4 else 2), transitions, grid=6, start=0, discount=0.9)


def own_rows_only(model):
    def transitions(state, action):
        return model.transitions(state, action) if action == 1 else 1 / 0

    return model.replace(transitions=transitions)


FORMS = {
    "function": lambda rung: 1,
    "dict": dict.fromkeys(range(6), 1),
    "array": np.ones(6, int),
    "floats": np.ones(6),
    "frame": pl.DataFrame({"state": range(6), "action": [1] * 6}),
}


@pytest.mark.parametrize("form", FORMS)
def test_no_other_action_is_asked_for(form):
    model = ladder()
    whole, own = mk.tabulate(model), own_rows_only(model)
    assert_allclose(mk.evaluate(own, FORMS[form]).value, mk.evaluate(whole, FORMS[form]).value)
    assert_allclose(mk.evaluate(own, FORMS[form], horizon=3).value, mk.evaluate(whole, FORMS[form], horizon=3).value)
    for visits in (mk.occupancy, mk.stationary_distribution):
        assert_allclose(visits(own, FORMS[form]), visits(whole, FORMS[form]))


@settings(max_examples=40)
@given(small_models())
def test_a_models_own_rows_enclose_the_value(small):
    model = mk.Model(
        small.actions,
        lambda *pair: [(float(p), after, float(small.rows[pair][0])) for after, p in enumerate(small.rows[pair][1])],
        grid=small.n,
        terminal={state: float(worth) for state, worth in small.terminal.items()},
        sense="max" if small.sign > 0 else "min",
        discount=float(small.discount),
    )
    ends = [small.actions(state)[:1] + small.actions(state)[1:][-1:] for state in range(small.n)]
    policy = [{action: Fraction(1, len(own)) for action in own} for own in ends]
    result = mk.evaluate(model, lambda state: {action: float(p) for action, p in policy[state].items()})
    assert_encloses(result, small.value_of(policy))


@pytest.mark.parametrize(("action", "state", "choices"), [(2, 4, "0, 1"), (3, 0, "0, 1, 2"), ("up", 0, "0, 1, 2")])
def test_an_action_that_is_not_offered_or_is_forbidden_is_refused(action, state, choices):
    for policy in (lambda _: action, lambda _: {1: 0.5, action: 0.5}):
        with pytest.raises(mk.ModelError, match=f"action {action!r} in state {state}, .*Choose from {choices}\\."):
            mk.evaluate(ladder(), policy)


def test_the_whole_model_is_built_when_it_is_asked_for():
    pay = [1.0]
    model = ladder(pay)
    whole, result, stale = mk.tabulate(model), mk.evaluate(model, FORMS["array"]), mk.evaluate(model, FORMS["array"])
    assert_allclose(result.q(), whole.q(result))
    assert (result.mdp.pair_actions.tolist(), result.mdp.n_pairs) == (whole.pair_actions.tolist(), whole.n_pairs)
    assert_allclose(mk.occupancy(model, result, pairs=True), mk.occupancy(whole, result, pairs=True))
    pay[0] = 2.0
    with pytest.raises(mk.ModelError, match="have changed since"):
        stale.q()
