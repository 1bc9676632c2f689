"""Users' functions on the card: they mean what they mean in Python, and their faults are worded as on the CPU."""

import dataclasses
import enum
import math
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mdpkit as mk
from mdpkit.bellman.storage.gpu import functions, probe, worth
from mdpkit.compiler import diagnose
from mdpkit.compiler.gpu import device
from mdpkit.compiler.primitives import Crossing
from mdpkit.compiler.tabulate import Size


class Weather(enum.Enum):
    DRY = 0
    WET = 1


@dataclasses.dataclass
class Farm:
    prices: dict
    rain: np.ndarray


def first_draft():
    """Without a grid, and with enums, strings, a dict, a closure, a list that becomes a tuple, and mathematics."""
    wear = [0.5, 1.25, 2.0]

    def actions(state, farm):
        return ["rest", "sow"] if state[0] < 5 else ["rest"]

    def transitions(state, action, farm):
        for weather in (Weather.DRY, Weather.WET):
            following = list(state[:2])
            following[0] = state[0] + 1 if action == "sow" else state[0] // 2
            following[1] = (state[1] + weather.value) % 3
            planted, soil = tuple(following)
            crop = (
                math.log(2 + state[0]) + math.exp(-wear[state[1]]) + (1.1 + state[0]) ** 0.3 + (-7.3 * state[0]) % 1.7
            )
            yield (
                farm.rain[state[2].value, weather.value],
                (planted, soil, weather),
                crop * farm.prices[action],
            )

    farm = Farm({"rest": 1.0, "sow": 0.9}, np.array([[0.75, 0.25], [0.4, 0.6]]))
    return mk.Model(actions, transitions, start=(0, 0, Weather.DRY), params=farm, discount=0.9, sense="max")


def test_a_first_draft_runs_as_it_is():
    model = first_draft()
    solution, expected = mk.solve(model, device="cuda"), mk.solve(model, tol=1e-11)
    assert_allclose(solution.value, expected.value, rtol=0, atol=solution.error_bound + 1e-11)
    assert list(solution.policy) == list(expected.policy)
    model.params.rain[0] = 0.5
    with pytest.raises(mk.ModelError, match="have changed since"):
        solution.q()
    model.params.rain[0] = 0.75, 0.25
    assert_allclose(solution.q(), expected.q(), rtol=0, atol=1e-5)


class Faults(NamedTuple):
    state: int = -1
    chance: float = 0.5
    following: int = 0
    entry: int = 0
    payoff: float = 0.0
    factor: int = 1
    table: np.ndarray = np.ones(4)


def _transitions(state, action, p):
    at_fault = state >= p.state >= 0
    yield 0.5, (state + action) % 50, 1.0 * (action * p.factor * p.factor % 7)
    if at_fault:
        yield p.chance, p.following, p.payoff + p.table[p.entry]
    else:
        yield 0.5, 0, 0.0


def faulty(**faults):
    return mk.Model(lambda state, p: (1, 100_000), _transitions, grid=50, params=Faults(**faults), discount=0.5)


@pytest.mark.parametrize(
    "fault",
    [
        {"chance": 0.6},
        {"chance": -0.5},
        {"chance": math.nan},
        {"following": 50},
        {"following": -1},
        {"following": 2**61},
        {"entry": 4},
        {"entry": -(10**12)},
        {"payoff": math.nan},
        {"payoff": -math.inf},
    ],
    ids=str,
)
def test_a_fault_is_worded_as_on_the_cpu(fault, monkeypatch):
    model = faulty(state=33, **fault)
    monkeypatch.setattr(Size, "of", lambda *_: Size(100, 200, 200))  # its sample of states might meet the fault first
    with pytest.raises(mk.ModelError, match="State 33") as on_cpu:
        mk.solve(model, store=False)
    with pytest.raises(mk.ModelError) as on_gpu:
        mk.solve(model, device="cuda")
    assert str(on_gpu.value) == str(on_cpu.value)


def test_auto_leaves_it_to_the_solve_to_word_a_fault(monkeypatch):
    monkeypatch.setattr(worth, "_LEAST_STATES", 0)
    monkeypatch.setattr(worth, "_LEAST_OUTCOMES", 0)
    with pytest.raises(mk.ModelError, match="is off the grid"):
        mk.solve(faulty(state=0, following="none"), device="auto")


def test_the_last_bit_of_a_rare_penaltys_chance_is_no_alarm(monkeypatch):
    def nudged(*arguments, **action):
        return [(p + 2.0**-53, *rest) for p, *rest in diagnose.step_outcomes(*arguments, **action)]

    monkeypatch.setattr(probe, "step_outcomes", nudged)
    assert mk.solve(faulty(state=0, chance=1e-10, payoff=-1e9).replace(normalize=True), device="cuda").converged


def test_actions_beyond_16_bits_are_kept():
    solution = mk.solve(faulty(), device="cuda")
    assert solution.action(3) == 100_000
    assert solution.value_of(3) == pytest.approx(5, abs=1e-6)  # 100,000 % 7 is 5, earned half of the time


def test_an_int_beyond_64_bits_is_refused():
    with pytest.raises(mk.DeviceError, match=r"cannot run on a GPU. test_functions.py, line \d+ .*64 bits"):
        mk.solve(faulty(factor=2**40), device="cuda")


def test_what_a_gpu_cannot_run_is_refused():
    def makes_an_array(state, action):
        yield 1.0, 0, np.cumsum(np.ones(state + 1))[-1]

    def formats(state, action):
        yield 1.0, 0, len(f"{state:,}")

    for transitions, cause in (
        (makes_an_array, "makes an array, as np.interp"),
        (formats, r"test_functions.py, line \d+"),
    ):
        with pytest.raises(mk.DeviceError, match=f"cannot run on a GPU.*{cause}"):
            mk.solve(mk.Model(lambda state: range(1), transitions, grid=5, discount=0.5), device="cuda")


def _wear(part):
    def step(state):
        level = state[part]
        yield 0.75, state, -0.25 * level
        yield 0.25, (min(state[0] + (part == 0), 3), min(state[1] + (part == 1), 3)), 1.0

    return step


def _repair(state, part):
    yield 1.0, (state[0] * (part != 0), state[1] * (part != 1)), -1.5 * (part < 2)


def _spend(state, share):
    yield 1.0, (state[0] * share, state[1]), math.sqrt(state[0] * (1 - share))


def _earn(state):
    for level in range(2):
        yield 0.7 if level == state[1] else 0.3, (1.02 * state[0] + 0.5 + level, level), 0.0


def _may_forbid(state):
    yield 1.0, state, -math.inf if state == (0, 3) else 0.0


STEPPED = {
    "on the grid": mk.Model(lambda state: range(3), _repair, then=[_wear(0), _wear(1)], grid=(4, 4), discount=0.9),
    "between real points": mk.Model(
        lambda state: (0.1, 0.5, 0.8), _spend, then=[_earn], grid=(np.linspace(0, 5, 9), 2), clip=True, discount=0.9
    ),
    "forbidding": mk.Model(lambda state: range(3), _repair, then=[_may_forbid], grid=(4, 4), discount=0.9),
}


@pytest.mark.parametrize("name", STEPPED)
def test_a_stepped_model_means_the_one_multiplied_out(name):
    model = STEPPED[name]
    whole = mk.tabulate(model)
    for settings in ({}, {"horizon": 4}, {"temperature": 0.5}) if name == "on the grid" else ({},):
        solution, expected = mk.solve(model, device="cuda", **settings), mk.solve(whole, tol=1e-11, **settings)
        assert solution.error_bound <= 1e-6
        assert_allclose(solution.value, expected.value, rtol=0, atol=solution.error_bound + 1e-11)


def _flip(bit, factor=1):
    def step(state):
        yield 0.75, state, 1.0 * (state * factor * factor % 3)
        yield 0.25, state ^ bit, 0.0

    return step


def flips(count, factor=1):
    """Every state can follow every other."""
    then = [_flip(2**k, factor) for k in range(count)]
    return mk.Model(lambda state: (0, 1), lambda x, a: [(1.0, x ^ a, 0.0)], then=then, grid=2**count, discount=0.5)


def test_the_audit_does_not_multiply_the_steps_out(monkeypatch):
    calls, step_outcomes = [], diagnose.step_outcomes
    for module in (diagnose, probe):
        monkeypatch.setattr(
            module, "step_outcomes", lambda *x, **action: calls.append(x) or step_outcomes(*x, **action)
        )
    mk.solve(flips(14), device="cuda", horizon=2)
    assert 14 * 60 < len(calls) < 2**14


def test_a_wrong_chance_step_is_refused(monkeypatch):
    over_chance = functions.DeviceFunctions._over_chance

    def wrong(self, launch, weights, v):
        return over_chance(self, launch, weights._replace(future=weights.future + 1e-8), v)

    monkeypatch.setattr(functions.DeviceFunctions, "_over_chance", wrong)
    with pytest.raises(mk.DeviceError, match="cannot be trusted"):
        mk.solve(flips(14), device="cuda", horizon=2)


def test_an_int_beyond_64_bits_in_a_chance_step_is_named():
    with pytest.raises(mk.DeviceError, match="64 bits"):
        mk.solve(flips(14, factor=2**40), device="cuda")


def test_three_steps_run_through_many_states_unlike_the_grids():
    def draw(state, action):
        for k in range(300):
            yield 1 / 300, (state + action, k), 0.0

    def pay(state):
        yield 1.0, state, 0.01 * state[0] * state[1]

    def forget(state):
        yield 1.0, sum(state) % 3, 0.0

    model = mk.Model(lambda state: (0, 1), draw, then=[pay, forget], grid=3, discount=0.5)
    expected = mk.solve(mk.tabulate(model), horizon=2)
    assert_allclose(mk.solve(model, device="cuda", horizon=2).value, expected.value, rtol=1e-12)


def test_a_period_is_taken_whole_if_the_card_misses_a_state_that_the_cpu_listed(monkeypatch):
    def decide(state, action):
        yield 1.0, math.exp(state + action), 0.0

    def settle(level):
        yield 1.0, int(level) % 3, level

    model, results = mk.Model(lambda state: (0, 1), decide, then=[settle], grid=3, discount=0.5), device.Device.results

    def misses(self, loop, n, at, dynamics, index, *others):
        if isinstance(index, Crossing):
            raise device.Failure(0)
        return results(self, loop, n, at, dynamics, index, *others)

    monkeypatch.setattr(device.Device, "results", misses)
    expected = mk.solve(mk.tabulate(model), horizon=2)
    assert_allclose(mk.solve(model, device="cuda", horizon=2).value, expected.value, rtol=1e-12)


def test_continuous_time_keeps_its_unit():
    def events(working, crews):
        yield (0.1, 0, -50.0) if working else (0.5 * crews, 1, 0.0)

    model = mk.continuous(lambda working: range(5), events, lambda working, crews: 20 * working - crews**2, grid=2)
    solution = mk.solve(model, device="cuda")
    assert solution.mdp.clock == model.clock
    assert solution.gain == pytest.approx((200 - 50 - 16 / 2) / 10.5, abs=1e-5)  # a cycle, with four crews


def test_what_needs_the_cpu_is_refused():
    model = STEPPED["on the grid"]
    for given, settings in (([model, model], {}), (model, {"criterion": "total"})):
        with pytest.raises(ValueError, match='needs the CPU, so it does not apply to device="cuda"'):
            mk.solve(given, device="cuda", **settings)
