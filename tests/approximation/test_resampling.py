"""Resampling, and the samples and trials that it is made of."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mdpkit as mk
from mdpkit.approximation import resampling
from mdpkit.approximation.generation import IllConditionedError

QUEUE = mk.gallery.queue(size=60, discount=0.98)


def resampled(model=QUEUE, **options):
    return mk.resample(model, mk.features.polynomial(2), **{"rounds": 3, "samples": 40, "seed": 0, "runs": 5} | options)


def without_times(fit):
    return [entry._replace(seconds=0) for entry in fit.rounds]


@pytest.fixture
def programs(monkeypatch):
    """The fits as they are made. Putting an exception in `faults` raises it in place of the fit with that number."""

    class Log(list):
        def __call__(self, *arguments, **options):
            self.append(None)
            if len(self) in self.faults:
                raise self.faults[len(self)]
            self[-1] = mk.lralp(*arguments, **options)
            return self[-1]

    log = Log()
    log.faults = {}
    monkeypatch.setattr(resampling, "lralp", log)
    return log


@pytest.mark.usefixtures("dialect")
def test_uniform_takes_the_feasible_actions_alike():
    model = mk.Model(lambda s: range(4), lambda s, a: [(1.0, s, -np.inf if a == 1 else 1.0 * a)], start=0, discount=0.5)
    assert mk.evaluate(model, "uniform").start_value == pytest.approx(10 / 3)
    taken = mk.simulate(model, "uniform", 30, 200, seed=0, trajectories=True).trajectories["action"]
    assert_allclose(np.bincount(taken) / len(taken), [1 / 3, 0, 1 / 3, 1 / 3], atol=0.02)
    with pytest.raises(mk.ModelError, match="-inf"):
        mk.simulate(model.replace(sense="min"), "uniform", 30, 200, seed=0)


@pytest.mark.parametrize("stored", [False, True])
def test_spaced_visits_follow_the_long_run_whatever_the_period(stored):
    ring = mk.Model(lambda s: [0], lambda s, a: [(1.0, (s + 1) % 4, 0.0)], start=0, discount=0.1)
    sample = mk.visited_states(mk.tabulate(ring) if stored else ring, "uniform", 8000, seed=0, spacing=4)
    assert_allclose([sample[s] for s in range(4)] if stored else np.bincount(sample) / 8000, 0.25, atol=0.02)


def test_spaced_visits_begin_anew_after_an_end():
    """A game is at 0 for two steps on average, and at 1 for one."""

    def transitions(s, a):
        return [(0.5, 0, 0.0), (0.5, 1, 0.0)] if s == 0 else [(1.0, 2, 0.0)]

    model = mk.Model(lambda s: [0], transitions, start=0, terminal=[2], discount=0.5)
    sample = mk.visited_states(model, "uniform", 6000, seed=0, spacing=3)
    assert_allclose(np.bincount(sample) / 6000, [2 / 3, 1 / 3], atol=0.02)
    with pytest.raises(mk.ModelError, match="end as soon as they begin"):
        mk.visited_states(model.replace(start=2), "uniform", 5, spacing=3)


def test_a_total_is_not_discounted_and_counts_the_terminal_worth():
    chain = mk.Model(lambda s: [0], lambda s, a: [(1.0, s + 1, 1.0)], start=0, terminal={50: 7.0}, discount=0.5)
    for model in (chain, mk.tabulate(chain)):
        assert mk.simulate(model, "uniform", runs=2, criterion="total").mean == 57


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("sense", ["max", "min"])
def test_the_best_trial_is_kept(programs, stored, sense):
    def costs(jobs, action, p):
        return [(chance, after, -reward) for chance, after, reward in QUEUE.transitions(jobs, action, p)]

    model = QUEUE if sense == "max" else QUEUE.replace(transitions=costs, sense="min")
    fit = resampled(mk.tabulate(model) if stored else model, slack=[0, 1e-3, 0.1])
    scores = [entry.score for entry in fit.rounds]
    best = int(np.argmax(scores) if sense == "max" else np.argmin(scores))
    assert len(set(scores)) > 1
    assert [entry.kept for entry in fit.rounds] == [i == best for i in range(9)]
    assert fit is programs[best]
    assert fit.simulate(runs=5).mean != scores[best]  # on other luck
    assert len({own.relevant.array.tobytes() for own in programs}) == 1


def test_each_policy_supplies_the_next_constraints(programs):
    """Random actions wander all over, and any fit's policy stays at the one state that pays."""
    model = mk.Model(lambda s: range(9), lambda s, a: [(1.0, a, 100.0 * (a == 4))], start=4, discount=0.5)
    mk.resample(model, mk.features.polynomial(0), rounds=2, samples=400, seed=0, runs=2)
    assert [own.constraint_states.array.tolist() for own in programs] == [list(range(9)), [4]]


def test_a_seed_settles_it_on_any_number_of_threads():
    assert (
        without_times(resampled(threads=1)) == without_times(resampled(threads=2)) != without_times(resampled(seed=1))
    )


def test_a_model_without_a_start_runs_from_the_relevance():
    model = mk.Model(QUEUE.actions, QUEUE.transitions, grid=60, params=QUEUE.params, discount=0.9)
    assert len(resampled(model, relevance=iter(range(60)), criterion="average", steps=50).rounds) == 3


def test_no_round_begins_after_the_time_limit():
    assert [entry.number for entry in resampled(rounds=10**12, time_limit=0, slack=[0, 1]).rounds] == [1, 1]


def test_ctrl_c_keeps_the_best_so_far(programs):
    programs.faults[3] = KeyboardInterrupt()
    with pytest.raises(mk.Interrupted) as caught:
        resampled()
    assert caught.value.solution in programs[:2]
    assert len(caught.value.solution.rounds) == 2


def test_a_failed_program_loses_no_earlier_round(programs):
    programs.faults[2] = IllConditionedError()
    with pytest.warns(mk.ConvergenceWarning, match="Round 2 is passed over"):
        assert [entry.number for entry in resampled().rounds] == [1, 3]


def test_a_fault_that_a_later_round_meets_comes_with_the_best_so_far():
    climb = mk.Model(lambda s: range(2), lambda s, a: [(1.0, s + 1 if a else 0, 1.0 * a)], start=0, discount=0.9)
    with pytest.raises(mk.ModelError, match="State 31") as caught:
        mk.resample(climb, lambda s: 1 if s <= 30 else math.nan, None, 2, 1000, 0, steps=10, runs=2)
    assert len(caught.value.solution.rounds) == 1


def test_a_run_that_has_ended_adds_nothing_to_the_average():
    def transitions(s, a):
        return [(1.0, 3, 2.0)] if a == 0 else [(1.0, min(s + 1, 2), 1.0 * (s == 2))]

    model = mk.Model(lambda s: range(2), transitions, start=0, terminal=[3], discount=0.9)
    settings = {"rounds": 1, "runs": 2, "criterion": "average", "warmup": 5, "steps": 50}
    fit = mk.resample(model, lambda s: 1, [0, 1, 2], slack=[5, 0], **settings)
    assert (fit.rounds[0].score, fit.rounds[1].score, fit.slack) == (0, 1, 0)


@pytest.mark.parametrize("discount", [0, 0.7, 0.9999])
def test_the_default_sample_is_the_discounted_visits_before_the_end(discount):
    steps = mk.Model(
        lambda s: [0], lambda s, a: [(0.5, s, 0.0), (0.5, s + 1, 1.0)], start=0, terminal=[3], discount=discount
    )
    fit = mk.resample(mk.tabulate(steps), mk.features.polynomial(1), rounds=1, samples=8000, seed=0, spacing=3, runs=2)
    expected = mk.occupancy(steps, "uniform") * [1, 1, 1, 0]
    assert_allclose(np.bincount(fit.relevant.array, fit.relevance, 4), expected / expected.sum(), atol=0.02)


def test_the_rounds_are_saved_and_plotted(tmp_path):
    fit = resampled(slack=[0.001, 0.01])
    mk.save(fit, tmp_path / "fit.npz")
    restored = (loaded := mk.load(tmp_path / "fit.npz")).restore(QUEUE, mk.features.polynomial(2))
    assert (restored.rounds, restored.slack) == (fit.rounds, fit.slack)
    drawn = mk.plot(loaded).axes[0].containers[1].lines[0]
    assert_array_equal(drawn.get_ydata(), [entry.score for entry in fit.rounds[1::2]])


@pytest.mark.parametrize(
    "options",
    [{"rounds": 0}, {"samples": 1.5}, {"slack": []}, {"slack": [0, -1]}, {"criterion": "best"}, {"time_limit": -1}],
    ids=str,
)
def test_bad_settings_are_refused_before_any_work(programs, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        resampled(**options)
    assert not programs
