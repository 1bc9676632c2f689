"""Whole models as people first write them: they compile, and give what plain Python gives."""

import collections
import dataclasses
import enum
import functools
import itertools
import math
import types
from typing import NamedTuple

import pytest

import mdpkit as mk
from benchmarks import everyday
from mdpkit.compiler import runner
from tests.compiler.test_functions import walk


class Status(enum.Enum):
    SEEKING = "seeking"
    WORKING = "working"


class Worker(NamedTuple):
    status: Status
    wage: float
    insured: bool


def job_search():
    offers = {10.0: 0.5, 12.5: 0.3, 20.0: 0.2}

    def laid_off(chance, worker, payoff):
        for wage, share in offers.items():
            yield chance * share, Worker(Status.SEEKING, wage, worker.status is Status.WORKING), payoff

    def actions(worker, p):
        return ["work"] if worker.status is Status.WORKING else ["accept", "reject"]

    def transitions(worker, action, p, tax):
        if action == "reject":
            yield from laid_off(1, worker, p["benefit"] * worker.insured)
        else:
            yield 0.9, worker._replace(status=Status.WORKING), worker.wage * (1 - tax)
            yield from laid_off(0.1, worker, 0)

    start = Worker(Status.SEEKING, 10.0, False)
    return walk(functools.partial(transitions, tax=0.2), actions, start=start, params={"benefit": 9})


@dataclasses.dataclass(frozen=True)
class Queue:
    clock: int
    waiting: tuple[int, ...]


class Shop:
    def __init__(self, times):
        self.times = times

    def actions(self, state):
        for size in (1, 2):
            yield from itertools.combinations(state.waiting, size)

    def transitions(self, state, batch):
        clock = state.clock + max(self.times[job] for job in batch)
        return [
            (0.5, Queue(clock + late, tuple(j for j in state.waiting if j not in batch)), -clock) for late in (0, 1)
        ]


def batches():
    shop = Shop([2, 1, 3])
    return walk(shop.transitions, shop.actions, start=Queue(0, (0, 1, 2)))


def long_list():
    """It outgrows the room that the state suggests, and indexes unlike items by a closure's int."""
    length, place = 30, 1

    def transitions(state, action):
        yield 1.0, ("on", (state[place] + 1) % 3), sum(tuple(range(length))[state[place] :])

    return walk(transitions, start=("on", 0))


@pytest.mark.parametrize("build", [job_search, batches, long_list, lambda: everyday.maintenance(2)])
def test_it_compiles_to_the_same_stored_model(build, monkeypatch):
    def described():
        mdp = mk.tabulate(build())
        return repr(mdp.states.tolist()), mdp.pair_actions.tolist(), mdp.P.toarray().tolist(), mdp.payoffs.tolist()

    monkeypatch.setattr(runner, "PLAIN_WORK", math.inf)
    plain = described()
    monkeypatch.setattr(runner, "PLAIN_WORK", -1)
    assert described() == plain


def test_labels_that_are_not_ints_are_simulated_and_solved_without_storing(monkeypatch):
    def results():
        solution = mk.solve(model := job_search(), store=False)
        policies = solution, lambda worker: "work" if worker.status is Status.WORKING else "accept"
        means = [mk.simulate(model, policy, runs=4, steps=30, seed=0).mean for policy in policies]
        return solution.policy.tolist(), pytest.approx([solution.start_value, *means])

    monkeypatch.setattr(runner, "PLAIN_WORK", math.inf)
    policy, numbers = results()
    monkeypatch.setattr(runner, "PLAIN_WORK", -1)
    assert results() == (policy, numbers.expected)


@pytest.mark.parametrize("grid", [None, 40])
def test_plain_python_is_asked_once_for_each_pair(grid):
    calls = collections.Counter()

    def transitions(state, action):
        calls[state, action] += 1
        return [(0.5, (state + action) % 40, 1), (0.5, 0, 0)]

    assert mk.solve(walk(transitions, lambda state: range(3), grid=grid)).mdp.n_pairs == len(calls) == calls.total()


class Town:
    toll = 1.0


def roads():
    towns = [Town() for _ in range(101)]
    for i, town in enumerate(towns):
        town.neighbours = [towns[(i + step) % len(towns)] for step in (1, 2, 3, 4)]
    return walk(lambda s, a: [(1, s, towns[s].neighbours[0].toll)])


def ladder():
    """There are 2**25 paths down it."""
    rung = Town()
    for _ in range(25):
        below, rung = rung, Town()
        rung.left = rung.right = below
    return walk(lambda s, a: [(1, s, rung.left.right.toll)])


def bytes_as_keys():
    tolls, key = {b"ford": 1.0}, b"ford"
    return walk(lambda s, a: [(1, s, tolls[key])])


def huge_member():
    sizes = enum.IntEnum("Size", {"HUGE": 2**70})
    return walk(lambda s, a: [(1, s, sizes.HUGE / 2**70)])


@pytest.mark.filterwarnings("ignore::mdpkit.SlowModelWarning")
@pytest.mark.parametrize("build", [roads, ladder, bytes_as_keys, huge_member])
def test_awkward_data_neither_raises_nor_hangs(build, compiled):
    assert mk.tabulate(build()).payoffs.tolist() == [1]


@dataclasses.dataclass
class Fee:
    fee: float


@pytest.mark.parametrize("params", [Fee(1), {"fee": 1}, types.SimpleNamespace(fee=1)])
def test_fields_of_any_params_can_be_replaced(params):
    model = walk(
        lambda s, a, p: [(1, s, (p if isinstance(p, dict) else vars(p))["fee"])], lambda s, p: [0], params=params
    )
    assert [mk.tabulate(each).payoffs[0] for each in (model.replace(fee=5), model)] == [5, 1]
