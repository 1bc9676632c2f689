"""Who goes next and with what settings, and models on which the first leaders are of no help."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

import mdpkit as mk
from mdpkit.planning import search
from mdpkit.planning.budget import Budget
from mdpkit.planning.features import squares
from mdpkit.planning.improvers.direct_search import DirectSearch
from mdpkit.planning.improvers.envelope import Envelope, WalledEnvelope
from mdpkit.planning.improvers.improver import EnvelopeFigures, Improver
from mdpkit.planning.improvers.linear_program import EdgedProgram
from mdpkit.planning.improvers.neural_iteration import NeuralIteration
from mdpkit.planning.listing import count_states
from mdpkit.planning.search import Account, Search
from mdpkit.planning.trials import Candidate, Simulator

pytestmark = [
    pytest.mark.usefixtures("unlisted_and_plain"),
    pytest.mark.filterwarnings("ignore::mdpkit.SlowModelWarning", "ignore::mdpkit.ConvergenceWarning"),
]


def test_a_variation_that_fails_is_followed_by_its_opposite():
    improver, rng = EdgedProgram(), np.random.default_rng(0)
    improver.ranges = dict.fromkeys(improver.ranges, (0, None, math.inf))
    first = np.array(list(improver.settings.values()))
    factors = []
    for lead in (0.1, -0.1, -0.1, -0.1):
        improver.report(lead, rng)
        factors.append(np.array(list(improver.settings.values())) / first)
    assert factors[0] != pytest.approx(1)
    assert np.array([factors[0] * factors[1], factors[2] * factors[3]]) == pytest.approx(1)


@pytest.mark.parametrize(("left", "built_on", "due"), [(10, "old", False), (2, "old", True), (2, "new", False)])
def test_the_last_turn_goes_to_an_envelope_if_the_best_fit_has_had_none(left, built_on, due):
    envelope = Envelope()
    envelope._coverage, envelope._built_on = 0.9, built_on
    accounts = [Account(EdgedProgram(), debt=0, duration=1), Account(envelope, debt=9, duration=1)]
    situation = SimpleNamespace(fitted="new", budget=SimpleNamespace(left_until=lambda _: left))
    assert Search._next(SimpleNamespace(situation=situation), accounts) is accounts[due]


@pytest.mark.parametrize(("coverage", "ready"), [(0.2, False), (0.9, True)])
def test_walls_wait_for_an_envelope_that_holds_most_visits(coverage, ready):
    assert WalledEnvelope().is_ready(SimpleNamespace(last_envelope=EnvelopeFigures(1e5, 1.0, coverage))) == ready


@pytest.mark.parametrize(("at_the_brink", "begun", "debt"), [(True, True, 2), (True, False, 12), (False, True, 12)])
def test_direct_search_pays_no_more_for_failing_where_runs_hardly_ever_end(at_the_brink, begun, debt):
    account = Account(DirectSearch())
    account.improver._stage = "a stage" if begun else None
    situation = SimpleNamespace(
        brink=SimpleNamespace(is_needed=lambda _: at_the_brink), budget=Budget(1, 1), record=None
    )
    lost = search.Meeting(lead=-1.0, wins=False, gains=False, hopeless=True)
    for _ in range(2):
        Search._charge(SimpleNamespace(situation=situation, accounts=[account]), account, lost)
    assert account.debt == debt


def test_an_improver_that_waits_neither_saves_up_turns_nor_lowers_a_winners_debt():
    accounts = [Account(NeuralIteration(), debt=5), Account(EdgedProgram(), debt=3), Account(WalledEnvelope())]
    situation = SimpleNamespace(
        last_envelope=EnvelopeFigures(1e5, 1.0, 0.1), budget=Budget(1, 1), record=SimpleNamespace(score=1.0)
    )
    won = search.Meeting(lead=0.1, wins=True, gains=False, hopeless=False)
    Search._charge(SimpleNamespace(situation=situation, accounts=accounts), accounts[0], won)
    assert [own.debt for own in accounts] == pytest.approx([3, 3, 3])


@pytest.mark.parametrize(("duration", "rounds"), [(1, 8), (3, 2), (4, 2)])
def test_no_round_begins_that_would_not_fit(duration, rounds, monkeypatch):
    """The clock moves on with each attempt, and hardly otherwise."""
    attempts, readings = [], itertools.count()

    class Slow(Improver):
        name = "slow"

        def propose(self, situation):
            attempts.append(duration)

    monkeypatch.setattr(search, "IMPROVERS", [Slow])
    monkeypatch.setattr(Budget, "spent", property(lambda _: sum(attempts) + 1e-6 * next(readings)))
    monkeypatch.setattr(Simulator, "steps_for", lambda *_: 20)
    monkeypatch.setattr(Simulator, "speed", lambda *_: 1.0)
    mk.approximate(mk.Model(lambda _: [0], lambda *_: [(1.0, 0, 1.0)], start=0, discount=0.5), time_limit=10, seed=0)
    assert len(attempts) == rounds


def test_direct_search_begins_no_generation_that_would_not_fit():
    slow = SimpleNamespace(speed=lambda _: 1000.0)
    assert DirectSearch().propose(SimpleNamespace(budget=Budget(10.0, None), compact=None, simulator=slow)) is None


def test_of_two_like_fits_the_steadier_is_built_on(monkeypatch):
    class Fit(SimpleNamespace):
        table, recipe = None, SimpleNamespace(is_compact=lambda: False)

    monkeypatch.setattr(search, "Greedy", Fit)
    own = SimpleNamespace(situation=SimpleNamespace(), _fitted_lead=-math.inf, _compact_lead=-math.inf)
    for name, lead, noise in (("steady", -1.0, 0.1), ("noisy", -0.9, 2.0)):
        Search._keep_if_best_fit(own, SimpleNamespace(name="", policy=Fit(name=name)), lead, noise, noise, wins=False)
    assert own.situation.fitted.name == "steady"


@pytest.mark.parametrize(
    ("own", "leaders", "borrowing", "controls", "roughness"),
    [(4, 1, 2, ["old", "old"], 2), (1, 4, 2, ["new", "new"], 1), (4, 1, 3.9, ["new", "old"], 1)],
)
def test_the_noisier_rival_borrows_values_that_steady_it(own, leaders, borrowing, controls, roughness):
    candidate, leader = Candidate("", None, "new"), Candidate("", None, "old")
    simulator = SimpleNamespace(trial=lambda *_: SimpleNamespace(noise=borrowing))
    searching = SimpleNamespace(situation=SimpleNamespace(leader=leader, simulator=simulator))
    trial, record = SimpleNamespace(noise=own), SimpleNamespace(noise=leaders)
    assert Search._share_values(searching, candidate, trial, record, 0, 10) == roughness
    assert [candidate.control, leader.control] == controls


def test_an_envelope_reaches_a_goal_that_no_run_has_met(monkeypatch):
    def transitions(place, step):
        yield 1.0, max(place + step, 0), 1.0

    class Watched(Envelope):
        def propose(self, situation):
            proposed.append(super().propose(situation))

    proposed = []
    monkeypatch.setattr(search, "IMPROVERS", [Watched])
    corridor = mk.Model(lambda _: range(-90, 2), transitions, start=0, terminal=20, discount=0.9, sense="min")
    mk.approximate(corridor, rounds=1, time_limit=1, seed=0)
    assert [proposed[0].action(place) for place in (0, 10, 19)] == [1, 1, 1]
    assert proposed[0].table.values.min() == pytest.approx(-(1 - 0.9**20) / 0.1, rel=0.01)


@pytest.mark.parametrize(("order", "leashed"), [(4, True), (2, False)])
def test_a_leader_that_runs_away_is_sampled_near_the_start(order, leashed, monkeypatch):
    """Random orders of 0 or 4 exceed the demand, and those of 0 or 2 fall short of it."""
    seen = {}

    class Onlooker(Improver):
        name = "onlooker"

        def propose(self, situation):
            seen["stocks"] = situation.sample(4000).states.array
            seen["leashed"] = situation.leader.runs_away

    def transitions(stock, ordered):
        return [(0.5, max(stock + ordered - demand, 0), float(stock)) for demand in (1, 2)]

    monkeypatch.setattr(search, "IMPROVERS", [Onlooker])
    monkeypatch.setattr(Simulator, "steps_for", lambda *_: 400)
    shop = mk.Model(lambda _: [order, 0], transitions, start=0, discount=0.9, sense="min")
    mk.approximate(shop, "average", rounds=1, seed=0)
    assert seen["leashed"] == leashed
    assert seen["stocks"].max() < 100  # unchecked, the first would pass 200


def test_each_part_and_their_sum_get_a_square():
    points = np.array([[1.0, 5, 0], [3, 5, 1], [2, 5, 4]])
    hinges = squares(points)
    assert hinges[0] + points @ hinges[1:] == pytest.approx(np.array([[0, 0, 0], [1, 0.25, 0.6], [0.5, 1, 1]]))


def test_the_listing_of_states_is_given_up_when_it_gets_late():
    asked = []

    def transitions(state, action):
        asked.append(state)
        yield 1.0, state + 1, 0.0

    endless = mk.Model(lambda _: [0], transitions, start=0, discount=0.5)
    assert count_states(endless, 10**6, lambda: len(asked) > 5000) is None
    assert 5000 < len(asked) < 30_000
    assert count_states(endless.replace(terminal=99), 10**6, lambda: False) == 100


def test_a_generation_takes_its_share_of_the_time_however_wrong_the_first_guess_of_its_speed():
    budget = SimpleNamespace(spent=0.0, scale=50.0, repeatable=False)

    def trial(rival, seed, steps):
        budget.spent += steps * 1e-4
        return SimpleNamespace(merit=steps)

    for guess in (10, 5000):  # a generation has one second, and so 1,000 steps for each of ten rivals
        simulator = SimpleNamespace(trial=trial, steps_for=lambda *_, guess=guess: guess)
        brink = SimpleNamespace(is_needed=lambda _: False)
        situation = SimpleNamespace(budget=budget, simulator=simulator, brink=brink, record=None, seed=lambda: 0)
        began, merits = budget.spent, DirectSearch()._merits(situation, None, [None] * 10)
        assert 500 <= merits[0] <= 1000
        assert budget.spent - began < 1.7


def test_samples_with_random_actions_go_by_the_speed_of_such_runs(monkeypatch):
    monkeypatch.setattr(Simulator, "speed", lambda _, candidate: 10.0 if candidate.exploration else 1000.0)
    assert Simulator.exploring_speed(object.__new__(Simulator), Candidate("", None, None)) == 10
