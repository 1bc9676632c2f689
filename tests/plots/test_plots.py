"""Pictures hold the right numbers, in the right places."""

import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import sparse

import mdpkit as mk
from mdpkit.plots.figure import check_destination


@pytest.fixture(scope="module")
def machine():
    return mk.load(Path(__file__).parents[2] / "examples/machine.csv", discount=0.95)


@pytest.fixture(scope="module")
def wedge():
    """The states (a, b, c) with b <= a <= 3 and c <= 1. It ends at a = 3."""

    def actions(state):
        return [] if state[0] == 3 else [(1, 0, 0), (1, 1, 0), (0, 0, 1)]

    def transitions(state, move):
        a, b, c = state
        yield 1.0, (a + move[0], b + move[1], c ^ move[2]), move[1] * (a - 0.5) + c * move[0]

    return mk.tabulate(mk.Model(actions, transitions, start=(0, 0, 0), fields="a b c", discount=0.9))


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def entries(axes):
    return [entry.get_text() for entry in axes.get_legend().get_texts()]


def cells(axes, layer=0):
    return axes.images[layer].get_array().filled(np.nan)


def test_policy_and_value_over_names(machine, tmp_path):
    solution = mk.solve(machine)
    figure = mk.plot(solution, tmp_path / "policy.PNG")
    policy, value = figure.axes
    assert isinstance(figure, Figure)
    assert [ticks(policy.yaxis)[int(y)] for y in policy.lines[0].get_ydata()] == solution.policy.tolist()
    assert (ticks(value.xaxis), list(value.lines[0].get_ydata())) == (list(machine.states), list(solution.value))
    assert [file.read_bytes()[:4] for file in tmp_path.iterdir()] == [figure._repr_png_()[:4]] == [b"\x89PNG"]
    assert len(mk.plot(mk.evaluate(machine, solution)).axes) == len(mk.plot(solution, kind="value").axes) == 1


@pytest.mark.parametrize("saved", [False, True])
def test_two_fields_with_holes_terminal_states_and_tuple_actions(wedge, tmp_path, saved):
    solution = mk.solve(wedge)
    mk.save(solution, tmp_path / "solution.npz")
    figure = mk.plot(mk.load(tmp_path / "solution.npz") if saved else solution, at={"c": "1"})
    policy, value, _ = figure.axes
    assert (value.get_xlabel(), value.get_ylabel(), figure.get_suptitle().splitlines()[1]) == ("a", "b", "at c = 1")
    for b, a in np.ndindex(4, 4):
        if b > a:
            assert np.isnan([cells(value)[b, a], cells(policy)[b, a], cells(policy, 1)[b, a]]).all()
            continue
        assert cells(value)[b, a] == solution.value_of((a, b, 1))
        assert (cells(policy, 1)[b, a] == 0) == (a == 3)
        assert a == 3 or entries(policy)[int(cells(policy)[b, a])] == str(solution.action((a, b, 1)))


def test_the_title_states_the_fields_fixed_by_default(wedge):
    solution = mk.solve(wedge)
    figure = mk.plot(solution, x="a")
    assert [len({solution.action((a, 0, c)) for a in range(3)}) for c in (0, 1)] == [1, 2]
    assert figure.get_suptitle().endswith("at b = 0, c = 1")
    assert list(figure.axes[1].lines[0].get_ydata()) == [solution.value_of((a, 0, 1)) for a in range(4)]


def test_labels_stay_text(tmp_path):
    names = [r"$\nope$", "_hidden"]
    mdp = mk.from_arrays([np.eye(2)] * 2, rewards=np.eye(2), discount=0.5, layout="ass", states=names, actions=names)
    solution = mk.solve(mdp, horizon=2)
    assert entries(mk.plot(solution, tmp_path / "policy.svg").axes[0]) == [r"\$\nope\$", "_hidden"]
    assert entries(mk.plot(dict.fromkeys(names, solution), tmp_path / "bounds.pdf").axes[0])[1] == "_hidden"


def test_a_model_that_is_over_from_the_start(tmp_path):
    mdp = mk.from_arrays([np.eye(2)], rewards=[0, 0], discount=0.5, terminal={0: 1, 1: 2})
    policy, value = mk.plot(mk.solve(mdp), tmp_path / "over.png").axes
    assert (entries(policy), list(value.lines[0].get_ydata())) == (["terminal"], [1, 2])


def test_many_states_are_thinned_without_losing_a_spike():
    rewards = np.zeros(200_000)
    rewards[123_457] = 1
    mdp = mk.from_arrays([sparse.identity(len(rewards), format="csr")], rewards=rewards, discount=0.5)
    policy, value = mk.plot(mk.solve(mdp)).axes
    x, y = value.lines[0].get_data()
    assert len(x) + len(policy.lines[0].get_xdata()) < 5000
    assert (x[y.argmax()], y.max()) == (123_457, pytest.approx(2))


def test_policy_by_time(machine):
    solution = mk.solve(machine, horizon=6)
    policy = mk.plot(solution).axes[0]
    shown = np.array(entries(policy))[cells(policy).astype(int)]
    assert shown.T.tolist() == [solution.policy_at(time).tolist() for time in range(6)]


def test_the_average_criterion_shows_the_bias(machine):
    solution = mk.solve(machine, criterion="average")
    figure = mk.plot(solution)
    assert list(figure.axes[1].lines[0].get_ydata()) == list(solution.bias)
    assert f"average cost {solution.gain:.6g}" in figure.get_suptitle()


def test_loose_and_infinite_bounds(machine, tmp_path):
    with pytest.warns(mk.ConvergenceWarning):
        early = mk.solve(machine, "value", max_iter=2)
    spans = np.array(mk.plot(early).axes[1].collections[0].get_segments())[:, :, 1]
    assert spans.T.tolist() == [early.lower.tolist(), early.upper.tolist()]
    with pytest.warns(mk.ConvergenceWarning):
        unbounded = mk.solve(mk.from_gymnasium("CliffWalking-v1", discount=1), "value", max_iter=1)
    assert "no finite bound" in mk.plot(unbounded, tmp_path / "value.png").get_suptitle()
    assert not len(mk.plot(unbounded, tmp_path / "bounds.png", kind="convergence").axes[0].lines[0].get_xdata())


def test_convergence(machine):
    solutions = [mk.solve(machine, method) for method in ("value", "policy")]
    for x, column in ((None, 0), ("time", 1)):
        (axes,) = mk.plot(solutions, x=x).axes
        assert entries(axes) == ["value", "policy"]
        assert axes.lines[0].get_xydata().tolist() == [[step[column], step[2]] for step in solutions[0].history]


def test_a_fit_against_the_exact_value(wedge, tmp_path):
    queue = mk.gallery.queue(size=30, discount=0.9)
    stored, exact = mk.lralp(mk.tabulate(queue), mk.features.polynomial(1)), mk.solve(queue)
    mk.save(stored, tmp_path / "fit.npz")
    sampled = mk.lralp(queue, mk.features.polynomial(1), relevance=np.arange(30)[:, None])
    for fit, given in ((stored, None), (mk.load(tmp_path / "fit.npz"), exact), (sampled, exact)):
        errors = [fit.value_of(state) - exact.value_of(state) for state in range(30)]
        assert mk.plot(fit, exact=given).axes[1].lines[1].get_ydata() == pytest.approx(errors, abs=1e-5)
    assert len(mk.plot(sampled).axes) == 1
    assert "approximate value" in mk.plot(stored, kind="policy").get_suptitle()
    with pytest.raises(mk.ModelError, match="without the state 0"):
        mk.plot(stored, exact=mk.solve(wedge))
    fit = mk.lralp(wedge, mk.features.polynomial(1))
    error = cells(mk.plot(fit, at={"c": 0}).axes[2])[1, 2]
    assert error == pytest.approx(fit.value_of((2, 1, 0)) - mk.solve(wedge).value_of((2, 1, 0)))


@pytest.mark.filterwarnings("ignore::mdpkit.ConvergenceWarning")
def test_learning_curves(machine, tmp_path):
    log = {"state": ["New"], "action": ["run"], "next_state": ["New"], "cost": [1]}
    runs = {"model": mk.learn(machine, steps=2000, seed=0), "log": mk.learn(log, discount=0.95, steps=2000, seed=0)}
    value, bound = mk.plot(runs, tmp_path / "curves.png", exact=(exact := mk.solve(machine))).axes
    assert entries(value) == ["model", "log", "exact"]
    assert value.lines[1].get_xydata().tolist() == [[point.steps, point.earned] for point in runs["log"].curve]
    assert [line.get_ydata()[0] for line in value.lines[2:4]] == [exact.value.mean(), exact.value_of("New")]
    assert bound.lines[0].get_ydata()[-1] == runs["model"].error_bound
    assert len(mk.plot(runs["log"]).axes) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "d"}, "fields are a, b, c"),
        ({"x": "a", "at": {"a": 1}}, "twice"),
        ({"at": {"c": 7}}, "one of: 0, 1"),
        ({"at": {"a": 0, "b": 2}}, "No state has a = 0, b = 2"),
        ({"at": {"a": 0, "b": 0, "c": 0}}, "every field"),
        ({"kind": "learning"}, "policy, value, convergence"),
        ({"kind": "convergence", "x": "a"}, '"iterations" or "time"'),
        ({"kind": "convergence", "y": "a"}, "does not apply"),
        ({"path": "policy.csv"}, r"\.png"),
        ({"path": "no/such/folder.png"}, "cannot write there"),
    ],
)
def test_bad_requests(wedge, options, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.plot(mk.solve(wedge), **options)


def test_what_cannot_be_plotted(machine):
    for thing, message in (
        (machine, "not a MDP"),
        ([], "nothing"),
        ([mk.evaluate(machine, mk.solve(machine))], "Only"),
    ):
        with pytest.raises(mk.ModelError, match=message):
            mk.plot(thing)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(mk.ModelError, match=r"pip install matplotlib"):
        check_destination(tmp_path / "policy.png")


@pytest.mark.parametrize(
    ("options", "title"),
    [
        ({"temperature": 1.0}, "Likeliest action and value, discount 0.95"),
        ({"temperature": 1.0, "horizon": 3}, "Likeliest action and value, horizon 3, discount 0.95"),
        ({"horizon": 0}, "Value, horizon 0, discount 0.95"),
        ({"horizon": 3, "criterion": "total"}, "Policy and value, horizon 3, undiscounted"),
    ],
)
def test_the_title_says_what_was_solved(machine, tmp_path, options, title):
    solution = mk.solve(machine, **options)
    figure = mk.plot(solution, tmp_path / "picture.png")
    assert figure.get_suptitle() == title
    assert figure.axes[-1].lines[0].get_ydata() == pytest.approx(solution.value)


def test_the_total_of_a_discounted_model():
    maze = mk.gallery.maze(side=4, walls=0, discount=0.9)
    assert mk.plot(mk.solve(maze, criterion="total")).get_suptitle() == "Policy and value, undiscounted"


def test_time_is_a_field_of_a_list_of_models():
    def toss(heads, stake):
        return [(0.5, heads, -stake), (0.5, heads + 1, stake * heads)]

    models = [mk.Model(lambda _: [0, 1], toss, grid=time + 1, fields=["heads"], discount=1) for time in range(4)]
    solution = mk.solve(models)
    value = mk.plot(solution, kind="value").axes[0]
    assert (value.get_xlabel(), value.get_ylabel()) == ("time", "heads")
    shown = value.images[0].get_array().filled(np.nan)
    for time in range(4):
        assert shown[: time + 1, time].tolist() == solution.value_at(time).tolist()
        assert np.isnan(shown[time + 1 :, time]).all()
    figure = mk.plot(mk.evaluate(models, solution), at={"time": 2})
    assert figure.get_suptitle() == "Value, horizon 4\nat time = 2"
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx(solution.value_at(2))
