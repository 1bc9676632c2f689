"""However a state is written, the search compiles, and reads the same numbers in it."""

import dataclasses
import enum
import itertools
from fractions import Fraction
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mdpkit as mk
from mdpkit.compiler.coordinates import columns_of, spread
from mdpkit.model.labels import Labels, label_array
from mdpkit.planning import job, search
from mdpkit.planning.budget import Budget
from mdpkit.planning.features import Recipe, coordinates
from mdpkit.planning.greedy import Compiled, myopic
from mdpkit.planning.improvers.soft_iteration import ModalIteration, SmoothIteration

pytestmark = pytest.mark.filterwarnings("error::mdpkit.SlowModelWarning")

Shift = enum.Enum("Shift", {"EARLY": "e", "LATE": "l", "NIGHT": "n"})
Grade = enum.IntEnum("Grade", {"LOW": 5, "HIGH": 9})
TOOLS = "saw", "drill", "lathe"


class Order(NamedTuple):
    size: int
    urgent: bool


@dataclasses.dataclass(frozen=True)
class Shop:
    tool: str
    shift: Shift
    grade: Grade
    orders: tuple[Order, Order]
    price: float


shops = st.builds(
    Shop,
    st.sampled_from(TOOLS),
    st.sampled_from(Shift),
    st.sampled_from(Grade),
    st.tuples(*[st.builds(Order, st.integers(-9, 9), st.booleans())] * 2),
    st.floats(-9, 9),
)
IDLE = mk.Model(
    lambda _: [0],
    lambda shop, _: [(1.0, shop, 0.0)],
    start=Shop("saw", Shift.LATE, Grade.HIGH, (Order(3, True), Order(-1, False)), 0.5),
    discount=0.5,
)


@given(st.lists(shops, min_size=1, max_size=5, unique=True))
def test_compiled_code_reads_the_same_numbers_as_plain_python(states):
    labels = Labels("state", label_array(states))
    points, embedded = coordinates(labels, IDLE)
    assert not embedded
    for state, point in zip(states, points.tolist(), strict=True):
        assert point[1:] == [list(Shift).index(state.shift), state.grade, *sum(state.orders, ()), state.price]
        spread(state, None, out := np.empty(8))
        assert out.tolist() == point
    assert len(set(points[:, 0])) == len({state.tool for state in states})

    linear = Recipe(False, 1, np.zeros((9, 0))).features(None)
    assert Compiled(IDLE, linear, labels).features(labels)[0][:, 1:].tolist() == points.tolist()


@pytest.mark.parametrize("labels", [[(1,), (1, 2)], [1, "one"], [(1, 2), None], [frozenset()]])
def test_labels_that_differ_in_form_have_no_columns(labels):
    with pytest.raises(ValueError, match=r"form|longer"):
        list(columns_of(labels, names=True))


def test_a_users_builder_takes_nested_numbers_but_not_names():
    def fit(start):
        return mk.lralp(
            mk.tabulate(mk.Model(lambda _: [0], lambda state, _: [(1.0, state, 1.0)], start=start, discount=0.5)),
            mk.features.polynomial(1),
        )

    assert len(fit((1, (2, Fraction(1, 2)))).feature_names) == 4
    with pytest.raises(mk.ModelError, match="need states that are numbers"):
        fit((1, "saw"))


def serve(state, turn):
    """A worker serves the queue of the tool that he holds, or takes up the next or the last."""
    tool, queues = state
    place, cost = TOOLS.index(tool), float(sum(queues))
    for i in range(3):
        yield 0.1, (tool, tuple([min(queues[j] + (j == i), 12) for j in range(3)])), cost
    if turn:
        yield 0.7, (TOOLS[(place + turn) % 3], queues), cost
    else:
        yield 0.7, (tool, tuple([max(queues[j] - (j == place), 0) for j in range(3)])), cost


def test_a_name_beside_nested_queues_is_found_to_be_a_mode_and_the_plan_is_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(job, "count_states", lambda *_: None)
    monkeypatch.setattr(search, "IMPROVERS", [ModalIteration])
    model = mk.Model(lambda _: (-1, 0, 1), serve, start=("saw", (0, 0, 0)), discount=0.99, sense="min")
    plan = mk.approximate(model, rounds=2, time_limit=5, seed=0)
    assert plan.candidates["features"][-1] == "3 modes"
    worth = mk.evaluate(model, plan).start_value
    assert worth < 1.1 * mk.solve(model).start_value

    mk.save(plan, tmp_path / "plan.npz")
    assert mk.evaluate(model, mk.load(tmp_path / "plan.npz")).start_value == pytest.approx(worth)


def dequeue(state, _):
    """Only its examples matter, which show that both tuples vary in length."""
    tools, day, orders = state
    yield 1.0, (tools[1:], day, orders[1:]), 0.0


QUEUES = mk.Model(lambda _: [0], dequeue, start=(("saw", "drill"), 0, ((1, 0.5), (2, 1.5))), discount=0.5)
queues = st.tuples(
    st.lists(st.sampled_from(TOOLS), max_size=8).map(tuple),
    st.integers(-9, 9),
    st.lists(st.tuples(st.integers(-20, 20), st.floats(-9, 9)), max_size=8).map(tuple),
)


@given(st.lists(queues, min_size=1, max_size=5, unique=True))
def test_compiled_code_summarises_tuples_of_varying_length_as_plain_python_does(states):
    labels = Labels("state", label_array(states))
    points, embedded = coordinates(labels, QUEUES)
    assert not embedded
    for (tools, day, orders), point in zip(states, points.tolist(), strict=True):
        assert point[:3] == [len(tools), day, len(orders)]
        first, sums, counts = point[-13:-11], point[-11:-9], point[-9:]  # the start has 7 numbers, so the room is 9
        assert first == list(orders[0] if orders else (0, 0))
        assert sums == pytest.approx([sum(size for size, _ in orders), sum(due for _, due in orders)])
        assert counts == [sum(size % 9 == rest for size, _ in orders) for rest in range(9)]

    linear = Recipe(False, 1, np.zeros((1 + points.shape[1], 0))).features(None)
    assert Compiled(QUEUES, linear, labels).features(labels)[0][:, 1:].tolist() == points.tolist()


def test_a_tour_of_the_places_that_are_left_is_searched_compiled_and_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(job, "count_states", lambda *_: None)
    monkeypatch.setattr(search, "IMPROVERS", [ModalIteration])
    places = np.random.default_rng(0).random((9, 2))
    distance = np.linalg.norm(places[:, None] - places, axis=2)

    def drive(state, there):
        here, left = state
        yield 1.0, (there, tuple(place for place in left if place != there)), distance[here, there]

    model = mk.Model(lambda state: state[1], drive, start=(0, tuple(range(1, 9))), discount=1, sense="min")
    plan = mk.approximate(model, rounds=2, time_limit=5, seed=0)
    shortest = min(distance[(0, *tour[:-1]), tour].sum() for tour in itertools.permutations(range(1, 9)))
    assert shortest - 1e-9 <= plan.score < 1.1 * shortest

    mk.save(plan, tmp_path / "plan.npz")
    assert mk.evaluate(model, mk.load(tmp_path / "plan.npz")).start_value == pytest.approx(plan.score)
    with pytest.raises(mk.ModelError, match="need states that are numbers"):
        mk.lralp(model.replace(discount=0.9), mk.features.polynomial(1))


def test_soft_iteration_offers_its_first_step_once_its_time_is_up(monkeypatch):
    monkeypatch.setattr(job, "count_states", lambda *_: None)
    monkeypatch.setattr(search, "IMPROVERS", [SmoothIteration])
    monkeypatch.setattr(Budget, "alarm", lambda *_: lambda: True)
    with mock.patch.object(SmoothIteration, "_visits", autospec=True, side_effect=SmoothIteration._visits) as visits:
        plan = mk.approximate(mk.gallery.lost_sales(lead=3), "average", rounds=1, time_limit=2, seed=0)
    assert (visits.call_count, plan.verdict.winner) == (1, "soft policy iteration")


def test_a_tuple_that_grows_is_searched_in_plain_python_throughout(monkeypatch):
    monkeypatch.setattr(job, "count_states", lambda *_: None)
    model = mk.Model(lambda _: [0], lambda queue, _: [(1.0, (*queue, 1), 1.0)], start=(), discount=0.5)
    with pytest.warns(mk.SlowModelWarning, match="pad it to a fixed length"):
        plan = mk.approximate(model, rounds=1, time_limit=1, seed=0)
    assert plan.values.recipe.embedded


def test_a_plan_acts_where_a_tuple_has_outgrown_its_room():
    def wait(queue, serve):
        yield 1.0, queue[serve:], len(queue) - 3.0 * serve

    policy = myopic(mk.Model(lambda _: (0, 1), wait, start=(1, 1), discount=0.9, sense="min"), None)
    assert [policy.action((1,) * length) for length in (1, 8, 30)] == [1, 1, 1]


@pytest.mark.parametrize("odd", ["down", None, (("saw",), None, ()), ((), 0)])
def test_a_state_of_another_form_is_embedded(odd):
    assert coordinates(Labels("state", label_array([QUEUES.some_state(), odd])), QUEUES)[1]


Task = enum.Enum("Task", "WAIT MEND")


@dataclasses.dataclass(frozen=True)
class Mill:
    shift: Shift
    order: Order


def grind(mill, task):
    size = 0 if task is Task.MEND else mill.order.size
    for shift in (Shift.EARLY, Shift.NIGHT):
        yield 0.5, Mill(shift, Order(min(size + 1, 9), shift is mill.shift)), size + 6.0 * (task is Task.MEND)


MILL = mk.Model(lambda _: list(Task), grind, start=Mill(Shift.LATE, Order(0, False)), discount=0.9, sense="min")


@pytest.mark.parametrize("way", ["exact", "stored", "searched"])
def test_a_plan_with_enums_and_dataclasses_is_saved_and_gets_them_back_from_its_model(way, monkeypatch, tmp_path):
    model = mk.tabulate(MILL) if way == "stored" else MILL
    if way == "searched":
        monkeypatch.setattr(job, "count_states", lambda *_: None)
        monkeypatch.setattr(search, "IMPROVERS", [search.Envelope])
    mk.save(mk.approximate(model, rounds=1, time_limit=2, seed=0), tmp_path / "plan.npz")
    saved, state = mk.load(tmp_path / "plan.npz"), Mill(Shift.NIGHT, Order(8, True))
    with pytest.raises(mk.ModelError, match="needs its model"):
        saved.action(state)
    assert saved.restore(model).action(state) is Task.MEND
    assert mk.evaluate(model, saved).start_value == pytest.approx(mk.solve(MILL).start_value)

    with pytest.raises(mk.ModelError, match="the class Task"):
        saved.restore(MILL.replace(actions=lambda _: [0]))
    other_tasks = list(enum.Enum("Task", "WAIT SELL"))
    with pytest.raises(mk.ModelError, match="enums or dataclasses differ"):
        saved.restore(MILL.replace(actions=lambda _: other_tasks))


def test_a_searched_plan_is_saved_though_its_model_reads_whole_numbers_by_name(monkeypatch, tmp_path):
    def transitions(order, rush):
        yield 0.5, Order(min(order.size + 1, 9), rush), 1.0 * order.size
        yield 0.5, Order(max(order.size - 1 - order.urgent, 0), rush), 2.0 * rush

    monkeypatch.setattr(job, "count_states", lambda *_: None)
    model = mk.Model(lambda _: (0, 1), transitions, start=Order(0, 0), discount=0.9, sense="min")
    plan = mk.approximate(model, rounds=1, time_limit=2, seed=0)
    mk.save(plan, tmp_path / "plan.npz")
    assert mk.load(tmp_path / "plan.npz").restore(model).to_frame().equals(plan.to_frame())
