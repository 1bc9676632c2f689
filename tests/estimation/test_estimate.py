"""Estimates, their uncertainty, their refusals, and what users do with them."""

import json
import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import mdpkit as mk
from tests.contracts.reference import Dense
from tests.estimation.models import BUS, FEATURES, TRUTH, expected_counts, panel
from tests.estimation.test_data import SHOP, TABLE
from tests.estimation.test_data import features as shop_features


@pytest.fixture(scope="module")
def fit():
    return mk.estimate(mk.gallery.bus(bins=30, discount=0.99), panel(), FEATURES)


@pytest.mark.parametrize("errors", ["outer", "hessian"])
def test_without_a_future_it_is_a_two_by_two_table(errors):
    data = {"mileage": [0, 0, 1, 1], "action": [0, 1, 0, 1], "n": [30, 10, 20, 25]}
    features = {"base": lambda s, a: -a, "ratio": lambda s, a: -a * s}
    found = mk.estimate(BUS.replace(discount=0), data, features, weights="n", errors=errors)
    assert_allclose(found.coefficients, np.log([10 / 30, 25 * 30 / (20 * 10)]), rtol=1e-8)
    assert_allclose(
        found.standard_errors**2, [1 / 30 + 1 / 10, 1 / 30 + 1 / 10 + 1 / 20 + 1 / 25], rtol=1e-8
    )  # Woolf's
    assert found.log_likelihood == pytest.approx(data["n"] @ np.log([3 / 4, 1 / 4, 4 / 9, 5 / 9]))
    assert_allclose(found.intervals(0.99)[:, 1], found.coefficients + 2.5758293 * found.standard_errors)


@pytest.mark.parametrize("optimizer", ["L-BFGS-B", "BFGS", "trust-exact"])
@pytest.mark.parametrize("sense", ["max", "min"])
def test_exact_shares_give_back_the_parameters(sense, optimizer):
    mdp, units = Dense(sense=sense).stored(), np.array([1e-6, 1, 1e7])
    features, theta = np.random.default_rng(0).normal(size=(mdp.n_pairs, 3)) * units, np.array([1, -2, 0.5]) / units
    data = expected_counts(mdp, features, theta, temperature=2)
    found = mk.estimate(mdp, data, features, weights="n", temperature=2, optimizer=optimizer)
    assert_allclose(found.coefficients, theta, rtol=1e-5)
    assert_allclose(found.choices()["fitted"], found.choices()["observed"], atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"errors": "hessian"}, {"errors": "sandwich"}, {"cluster": "bus"}])
def test_the_intervals_cover(settings):
    intervals = np.array([mk.estimate(BUS, panel(seed), FEATURES, **settings).intervals() for seed in range(200)])
    covered = ((intervals[..., 0] < TRUTH) & (intervals[..., 1] > TRUTH)).mean(axis=0)
    assert_allclose(covered, 0.95, atol=0.04)  # 2.6 standard errors of the share


def test_copies_of_a_row_fool_no_cluster(fit):
    copies = {name: np.tile(column, 4) for name, column in panel().items()}
    assert_allclose(mk.estimate(BUS, copies, FEATURES).covariance, fit.covariance / 4, rtol=1e-6)
    once, clustered = (mk.estimate(BUS, data, FEATURES, cluster="bus") for data in (panel(), copies))
    assert_allclose(clustered.covariance, once.covariance, rtol=1e-6)
    once, scaled = (mk.estimate(BUS, panel(), FEATURES, errors="sandwich", weights=[w] * 3600) for w in (1, 7))
    assert_allclose(scaled.covariance, once.covariance, rtol=1e-6)
    with pytest.raises(mk.EstimationError, match="more clusters than parameters"):
        mk.estimate(BUS, panel(), FEATURES, cluster="action")


@pytest.mark.parametrize("initial", [[-50, 500], {"replacement": 300}, [1000, -1000]])
def test_a_wild_start_does_no_harm(fit, initial):
    assert_allclose(mk.estimate(BUS, panel(), FEATURES, initial=initial).coefficients, fit.coefficients, rtol=1e-6)


@pytest.mark.parametrize(
    ("more", "names", "cause"),
    [
        (lambda s, a: 1, ["more"], "no choice"),
        (lambda s, a: 0, ["more"], "no choice"),
        (lambda s, a: 1 - a, ["replacement", "more"], "made up for"),
        (lambda s, a: 1e6 * s * (1 - a), ["maintenance", "more"], "made up for"),
        (lambda s, a: a * (s == 0), ["more"], "separation.* 1 is never chosen in states such as 0"),
    ],
)
@pytest.mark.parametrize("optimizer", ["L-BFGS-B", "BFGS"])
def test_what_cannot_be_identified_is_named(more, names, cause, optimizer):
    data = pl.DataFrame(panel()).filter((pl.col("mileage") > 0) | (pl.col("action") == 0))
    with pytest.raises(mk.EstimationError, match=cause) as caught:
        mk.estimate(BUS, data, lambda s, a: FEATURES(s, a) | {"more": more(s, a)}, optimizer=optimizer)
    assert caught.value.names == names


@pytest.mark.parametrize("optimizer", ["L-BFGS-B", "BFGS", "trust-exact"])
@pytest.mark.parametrize("rule", [lambda s: 0 * s, lambda s: 1 + 0 * s, lambda s: s > 12])
@pytest.mark.parametrize("discount", [0.0, 0.9999])
def test_choices_without_noise_have_no_estimates(rule, optimizer, discount):
    data = {"mileage": panel()["mileage"], "action": rule(panel()["mileage"])}
    with pytest.raises(mk.EstimationError, match="cannot identify"):
        mk.estimate(BUS.replace(discount=discount), data, FEATURES, optimizer=optimizer)


def test_a_rare_choice_is_no_separation():
    data = {"mileage": [5, 5], "action": [0, 1], "n": [1e11, 1]}
    found = mk.estimate(BUS, data, lambda s, a: a, weights="n")
    assert found.action(5)[1] == pytest.approx(1e-11, rel=1e-3)


def test_an_effect_that_the_start_hides():
    """The first choice is all that is seen, and θ acts only on a later one, where at 0 its two signs cancel."""
    rows = [("door", "enter", "room"), ("door", "leave", "end"), ("room", "left", "end"), ("room", "right", "end")]
    table = dict(zip(("state", "action", "next_state"), zip(*rows, strict=True), strict=True))
    mdp = mk.from_table(table | {"p": [1] * 4, "reward": [0] * 4}, discount=0.5, terminal="end")
    data = {"state": ["door"] * 4, "action": ["enter"] * 3 + ["leave"]}
    found = mk.estimate(mdp, data, lambda s, a: {"left": 1, "right": -1}.get(a, 0))
    assert abs(found.coefficients[0]) == pytest.approx(np.arccosh(9 / 2))


def test_an_optimiser_that_fails_gives_no_table():
    with pytest.raises(mk.EstimationError, match=r"did not converge in 2 iterations.* max_iter="):
        mk.estimate(BUS, panel(), FEATURES, max_iter=2)


def test_every_form_of_features(fit):
    cube = np.array([[list(FEATURES(s, a).values()) for a in (0, 1)] for s in range(30)])
    forms = [
        cube,
        cube.reshape(60, 2),
        pl.DataFrame(cube.reshape(60, 2)),
        {"a": cube[..., 0], "b": lambda s, a: cube[s, a, 1]},
        [lambda s, a: a, lambda s, a: cube[s, a, 1]],
        lambda s, a, p: [a, (1 - a) * s * 30 / p.bins / 1000],
        lambda s, a: {"x": 1} if a else {"x": 0, "y": s / 1000},
    ]
    for form in forms:
        found = mk.estimate(mk.gallery.bus(bins=30, discount=0.99), panel(), form, names=["RC", "c"])
        assert found.parameters == pytest.approx(dict(zip(["RC", "c"], fit.coefficients, strict=True)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": lambda s, a: [1 / (s - 3)]}, "features of state 3, action 0: ZeroDivisionError"),
        ({"features": lambda s, a: [1] * (1 + a)}, "state 0, action 1 are .* same count"),
        ({"features": lambda s, a: {"x": np.nan}}, "'x' is nan in state 0"),
        ({"features": lambda s, a: None if a else {"x": s}}, "state 0, action 1 are None"),
        ({"features": lambda s, a: []}, "no features"),
        ({"features": np.ones((30, 2))}, "each of the 60 pairs"),
        ({"features": mk.features.polynomial(2)}, "function of"),
        ({"features": pl.DataFrame({"action": [0, 1] * 30, "x": range(60)})}, "column 'action'"),
        ({"names": ["a", "a"]}, "name each of the 2"),
        ({"initial": {"RC": 1}}, "no parameter 'RC'"),
        ({"errors": "bhhh"}, "errors must be"),
        ({"errors": "outer", "cluster": "bus"}, "are a sandwich"),
        ({"confidence": 95}, "confidence must"),
        ({"model": BUS.replace(discount=1)}, "discount below 1"),
    ],
)
def test_bad_arguments(settings, message):
    with pytest.raises(ValueError, match=message):
        mk.estimate(**{"model": BUS, "data": panel(), "features": FEATURES} | settings)


def test_counterfactuals_are_solutions_of_the_changed_model(fit):
    def solved(**changes):
        return mk.solve(
            mk.gallery.bus(**fit.parameters | {"bins": 30, "discount": 0.99} | changes), temperature=1
        ).value

    assert_allclose(fit.solution.value, solved(), atol=2e-6)
    assert_allclose(fit.counterfactual(replacement=3).value, solved(replacement=3), atol=2e-6)
    assert_allclose(
        fit.counterfactual({"maintenance": 1}, discount=0.9).value, solved(maintenance=1, discount=0.9), atol=2e-6
    )
    assert_allclose(fit.counterfactual(moves=(0.5, 0.5)).value, solved(moves=(0.5, 0.5)), atol=2e-6)
    assert_allclose(fit.counterfactual(model=mk.gallery.bus(bins=50, discount=0.99)).value, solved(bins=50), atol=2e-6)
    with pytest.raises(mk.ModelError, match=r"no setting 'RC'.* estimated parameters are 'replacement'"):
        fit.counterfactual(RC=1)
    by_array = mk.estimate(BUS, panel(), np.tile([0.0, 1.0], 30))
    with pytest.raises(mk.ModelError, match="arrays for other states"):
        by_array.counterfactual(
            model=mk.gallery.bus(bins=30).replace(
                grid=range(1, 31), start=1, bins=31, moves=(0, 1), actions=lambda s, p: [0, 2]
            )
        )


def test_it_is_a_result(fit, tmp_path):
    copy = pickle.loads(pickle.dumps(fit))
    assert str(copy) == str(fit)
    assert copy.counterfactual(replacement=3).action(9) == fit.counterfactual(replacement=3).action(9)
    assert_allclose(mk.evaluate(fit.mdp, fit).value, mk.evaluate(fit.mdp, fit.solution).value)
    assert mk.solve(fit.mdp, initial=fit, temperature=1).iterations == 1
    assert mk.estimate(BUS, panel(), FEATURES, initial=fit).iterations == 0
    mk.save(fit, tmp_path / "fit.csv")
    assert_allclose(pl.read_csv(tmp_path / "fit.csv")["standard_error"], fit.standard_errors)


def test_the_plot_shows_the_choices(fit):
    lines = {line.get_label(): line.get_ydata() for line in mk.plot(fit).axes[0].lines}
    replacing = fit.choices().filter(pl.col("action") == 1)
    assert_allclose(lines["observed"], replacing["observed"])
    assert_allclose(lines["fitted"], replacing["fitted"])
    assert mk.plot(fit, kind="value").axes


def test_the_plot_leaves_out_actions_that_the_states_in_view_lack():
    found = mk.estimate(SHOP, TABLE, shop_features, weights="n")
    assert len(mk.plot(found, x="age").axes) == 3
    assert len(mk.plot(found, at={"demand": "high"}).axes) == 1  # of the two that are left


def test_the_two_step_start_saves_most_iterations(fit):
    assert fit.iterations < 0.6 * mk.estimate(BUS, panel(), FEATURES, initial=[0, 0]).iterations


def test_the_command(fit, tmp_path):
    def run(*options):
        model = "gallery:bus --set bins=30 --discount 0.99 --features gallery:bus_features --data data.csv"
        command = [sys.executable, "-m", "mdpkit", "estimate", *model.split(), *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    pl.DataFrame(panel()).rename({"action": "replaced"}).write_csv(tmp_path / "data.csv")
    record = json.loads(run("--data-column", "action=replaced", "--json", "--out", "fit.xlsx").stdout)
    assert_allclose(record["covariance"], fit.covariance, rtol=1e-6)
    assert (tmp_path / "fit.xlsx").exists()
    failed = run()
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "--data-column" in failed.stderr
    assert "overwrite the input" in run("--out", "data.csv").stderr
