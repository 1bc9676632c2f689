"""Learning in rounds: explore, fit a candidate to all that has been seen, and try it against the leader."""

import dataclasses
import math
import time
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.learning.behaviour import GREEDY, behave
from mdpkit.learning.curve import Episode, Point
from mdpkit.learning.experience import END
from mdpkit.learning.fitted.neighbours import NEIGHBOURLY, by_neighbours
from mdpkit.learning.fitted.offline import Outcome, fit_to_log
from mdpkit.learning.fitted.policy import LinearPolicy
from mdpkit.learning.fitted.regression import Problem, Regression, Settings
from mdpkit.learning.fitted.surrogate import Surrogate
from mdpkit.learning.worlds import World
from mdpkit.model.terms import signed
from mdpkit.planning.estimates import Trial, per_episode

# Only the quality of the policy rests on these.
_SETTINGS = (
    Settings(96, 0.9, 0.5, 1e-4, 15, 0.7),
    Settings(48, 0.9, 0.4, 3e-3, 15, 0.5, searched=True, tempered=False),
    Settings(128, 0.3, 1.0, 1e-7, 50),
    Settings(128, 0.3, 1.0, 1e-7, 50, spread=False),
)
_GIVEN_SETTINGS = (
    Settings(0, 0.8, 1.0, 0.0, 15),
    Settings(0, 0.9, 0.5, 0.0, 15, tempered=False),
    Settings(0, 0.0, 1.0, 0.0, 50),
)
_WORK, _CURIOUS_SWEEPS = 5e7, 15  # of a fit, in entries of the features; and of the fit that seeks rare states
_ROUNDS, _SHORTEST_ROUND = 30, 200
_EXPLORING = 0.4  # of each round, at least
_PLAYOFF, _SCORING = 0.2, 0.05  # of the steps
_EPISODES_PER_FINALIST = 16
_LONGEST_HOLD = 128  # steps for which a random action is repeated
_MOST_RANDOM = 0.5  # the greatest chance, at each step, of a random action that is not repeated
_LEAST_EPISODES = 40  # that the steps must allow; episodes are cut off to fit
_HOPELESS = 0.4  # margins behind the leader, at which a candidate is dropped
_CHALLENGE = 10  # episodes that a candidate must match, if the leader has played that many

# Whether a run warns that it has not converged rests on these.
_MISSED = 0.1  # of the episodes, in which the environment's time runs out short of the goal
_MISSED_UNTIMED = 0.5  # the same where it has no limit of time, since going on may then be right
_RECENT, _MATERIAL = 0.35, 0.1  # a gain in this last share of the steps, by this share of all gains, is unconverged

_MOST_IDLE_STARTS = 1000  # terminal ones, before giving up


@dataclasses.dataclass(eq=False)
class _Candidate:
    policy: LinearPolicy
    settings: Settings
    mean_value: float
    returns: dict[int, float] = dataclasses.field(default_factory=dict)
    """Discounted, by the episode's seed."""
    unended: list[float] = dataclasses.field(default_factory=list)
    """The plain totals of its episodes that were cut off, in the solvers' sign."""

    def trial(self, seeds: Any) -> Trial:
        return per_episode(np.array([self.returns[seed] for seed in seeds]))


class OnlineLearner:
    def __init__(self, world: World, problem: Problem, behaviour: Any, rng: np.random.Generator) -> None:
        self._world, self.problem, self._behaviour, self._rng = world, problem, behaviour, rng
        self.steps = 0
        self.curve: list[Point] = []
        self.episodes: list[Episode] = []
        self._leader: _Candidate | None = None
        self._latest: _Candidate | None = None
        self._tried: list[_Candidate] = []
        self._regressions = 0
        self._ended: list[float] = []
        """The plain totals of all episodes that were terminated, in the solvers' sign."""
        self._is_timed = False
        self._curious: LinearPolicy | None = None
        self._last_gain = 0, 0.0
        """The step and the size of the latest clear lead over a leader."""

    def advance(self, steps: int) -> Outcome:
        """Takes exactly so many steps."""
        began = time.perf_counter() - (self.curve[-1].seconds if self.curve else 0)
        end = self.steps + steps
        self._longest = min(self._world.longest_episode, max(steps // _LEAST_EPISODES, _SHORTEST_ROUND))
        self._end = end if self._behaviour is not None else end - int((_PLAYOFF + _SCORING) * steps)
        while self.steps < self._end:
            self._round(max(steps // _ROUNDS, _SHORTEST_ROUND))
            self._note(began)
        if self._behaviour is not None:
            return fit_to_log(self.problem, self._rng)
        self._end = end - int(_SCORING * steps)
        self._leader = self._playoff()
        self._end = end
        fresh = dataclasses.replace(self._leader, returns={}, unended=[])
        while self.steps < end:
            self._try(fresh, self._seed())
        self._note(began, fresh)
        trial, doubt = fresh.trial(fresh.returns), self._doubt(steps, self._leader, fresh)
        if not trial.long_enough:
            guess = trial.score if fresh.returns else fresh.policy.value_of(self.problem.memory.states[0])
            return Outcome(fresh.policy, guess, (-math.inf, math.inf), "from too few episodes", doubt)
        interval = trial.score - trial.margin, trial.score + trial.margin
        return Outcome(fresh.policy, trial.score, interval, "on fresh episodes", doubt)

    def _note(self, began: float, candidate: _Candidate | None = None) -> None:
        candidate = candidate or self._leader
        assert candidate is not None
        figures = candidate.mean_value, candidate.trial(candidate.returns).score
        mean_value, earned = (signed(figure, self._world.sense) for figure in figures)
        self.curve.append(Point(self.steps, time.perf_counter() - began, mean_value, None, earned))

    def _playoff(self) -> _Candidate:
        """The best candidates and the latest play new episodes, and the worse half drops out at each stage."""
        assert self._leader is not None
        lengths = [episode.length for episode in self.episodes if episode.greedy][-_CHALLENGE:] or [self._longest]
        count = max(2, int((self._end - self.steps) / np.mean(lengths) / _EPISODES_PER_FINALIST))
        ranked = sorted(
            (own for own in self._tried if len(own.returns) > 1), key=lambda own: -own.trial(own.returns).score
        )
        finalists = list(dict.fromkeys([self._leader, *ranked[:1], *self._tried[-len(_SETTINGS) :], *ranked]))[:count]
        seeds: list[int] = []
        while len(finalists) > 1:
            stage_end = self.steps + (self._end - self.steps) / math.ceil(math.log2(len(finalists)))
            while self.steps < stage_end:
                seed = self._seed()
                for finalist in finalists:
                    self._try(finalist, seed)
                seeds += [seed] if seed in finalists[-1].returns else []
            if seeds:
                finalists.sort(key=lambda own: -own.trial(seeds).score)
            finalists = finalists[: math.ceil(len(finalists) / 2)]
        return finalists[0]

    def _round(self, length: int) -> None:
        start = self.steps
        self._explore_until(start + (_EXPLORING if self._leader and self._behaviour is None else 1) * length)
        candidate = self._latest = self._fit()
        self._tried.append(candidate)
        if self._leader is None or self._behaviour is not None or self._beats(candidate, self._leader, length):
            self._leader = candidate
        if self._behaviour is None:
            self._try(self._leader, self._seed())
            while self.steps < min(start + (1 + _EXPLORING) / 2 * length, self._end):
                self._try(self._leader, self._seed())
            self._explore_until(start + length)

    def _fit(self) -> _Candidate:
        """A third of the fits are made as the leader was. While that misses a goal, half go by neighbours."""
        problem, leader = self.problem, self._leader
        choices = _SETTINGS if problem.features is None else _GIVEN_SETTINGS
        settings = leader.settings if leader and self._rng.random() < 1 / 3 else None
        is_lost = leader and problem.features is None and len(self.curve) % 2 == 0 and self._misses(leader)
        if (is_lost or settings is NEIGHBOURLY) and (found := by_neighbours(problem, self._rng)):
            return _Candidate(found[0], NEIGHBOURLY, found[1])
        return self._regress(
            settings if settings and settings in choices else choices[self._regressions % len(choices)]
        )

    def _regress(self, settings: Settings) -> _Candidate:
        problem, rng, latest = self.problem, self._rng, self._latest
        design = problem.design(settings, latest.policy if latest else None, rng)
        regression = Regression(design, problem.discount, settings)
        batch, actions = design.batch, list(problem.memory.actions)
        weights = regression.solve(design.values, regression.affordable_sweeps(_WORK))
        if latest and settings.momentum:
            old = np.array([regression.project(q[batch.source]) for q in design.q.T])
            weights += settings.momentum * ((old - old.mean(axis=0)) - (weights - weights.mean(axis=0)))
        memory = problem.memory
        if settings.searched and len(memory.menus) == 1 and regression.tried.all() and not memory.embedded:
            starts = memory.start_points()
            weights = Surrogate(design, regression, problem.discount, rng).improved(weights, starts, self._longest)
        if self._behaviour is None and (self._regressions % 4 == 0 or not self._has_signal()):
            self._curious = regression.policy(
                regression.solve(0 * design.values, _CURIOUS_SWEEPS, batch.rarity), actions
            )
        self._regressions += 1
        return _Candidate(regression.policy(weights, actions), settings, float(regression.greedy(weights)[1].mean()))

    def _beats(self, candidate: _Candidate, leader: _Candidate, length: int) -> bool:
        """On the leader's own episodes: it must do better on the worst, and as well on the latest."""
        if not leader.returns:
            return True
        worst = min(leader.returns, key=leader.returns.__getitem__)
        self._try(candidate, worst)
        lead = candidate.returns.get(worst, -math.inf) - leader.returns[worst]
        if lead < 0:
            self._latest = leader  # the next fit is not to build on this one
        if lead <= 0:
            return False
        most = max(_CHALLENGE, length // (2 * self.episodes[-1].length))
        seeds = [seed for seed in reversed(leader.returns) if seed != worst][:most]
        margin = math.inf
        for count, seed in enumerate(seeds, 1):
            self._try(candidate, seed)
            if seed not in candidate.returns:  # the steps have run out
                return False
            lead, margin = candidate.trial(seeds[:count]).lead_over(leader.trial(seeds[:count]))
            if lead < -_HOPELESS * margin:
                return False
        if lead > margin:
            self._last_gain = self.steps, lead
        return lead >= 0

    def _try(self, candidate: _Candidate, seed: int) -> None:
        played, ended = len(self.episodes), len(self._ended)
        earned = self._play(seed, candidate.policy, exploring=False)
        if earned is not None:
            candidate.returns[seed] = earned
        if len(self.episodes) > played and len(self._ended) == ended:
            candidate.unended.append(signed(self.episodes[-1].total, self._world.sense))

    def _explore_until(self, step: float) -> None:
        while self.steps < min(step, self._end):
            guides = [own.policy if own else None for own in (self._latest, self._leader)]
            if self._behaviour is None:
                guides = [*guides, *guides, self._curious] if self._has_signal() else [None, self._curious]
            self._play(self._seed(), guides[self._rng.integers(len(guides))], exploring=True)

    def _play(self, seed: int, policy: LinearPolicy | None, *, exploring: bool) -> float | None:
        """An episode's discounted return, or None if the steps ran out first."""
        world, memory, rng = self._world, self.problem.memory, self._rng
        if self.steps >= self._end:
            return None
        state = world.reset(seed)
        actions = world.actions(state)
        memory.starts.append(state)
        if not actions:
            if not memory.states and len(memory.starts) > _MOST_IDLE_STARTS:
                raise ModelError("No transition has been seen, so there is nothing to learn. Start elsewhere.")
            return 0.0
        here, first = memory.number(state, actions), len(memory.rewards)
        # Holding a random action for long gets far, which finds sparse rewards; holding it briefly compares actions.
        longest_hold = _LONGEST_HOLD ** rng.random()
        chance = _MOST_RANDOM * rng.random() ** 2 / math.sqrt(longest_hold) if exploring else 0.0
        action, held, ended = None, 0, False
        for uniform in rng.random(min(self._longest, self._end - self.steps)).tolist():
            if self._behaviour is not None:
                action = behave(self._behaviour, self.steps, world, actions, rng)
            elif held and action in actions:
                held -= 1
            elif uniform < chance or policy is None:
                action, held = actions[rng.integers(len(actions))], round(longest_hold ** rng.random()) - 1
            else:
                action, held = GREEDY, 0
            if action is GREEDY:
                action = policy.best(state, actions) if policy else actions[int(uniform * len(actions))]
            state, payoff, ended, truncated = world.step(action)
            self.steps += 1
            actions = () if ended else world.actions(state)
            there = memory.number(state, actions) if actions else END
            memory.record(here, action, there, signed(payoff, world.sense))
            here = there
            if truncated or not actions:
                break
        rewards = np.array(memory.rewards[first:])
        if actions and not truncated and len(rewards) < self._longest:
            return None
        self.episodes.append(
            Episode(self.steps, len(rewards), signed(float(rewards.sum()), world.sense), not exploring)
        )
        self._is_timed |= truncated
        if not actions:
            self._ended.append(float(rewards.sum()))
        discounts = world.discount ** np.arange(len(rewards) + 1)
        # A truncated episode would have gone on: it is credited with its late rewards for ever.
        tail = rewards[-math.ceil(len(rewards) / 4) :].mean() / (1 - world.discount) if actions else 0.0
        return float(discounts @ np.r_[rewards, tail])

    def _has_signal(self) -> bool:
        """Whether any two episodes have had different totals."""
        return any(episode.total != self.episodes[0].total for episode in self.episodes)

    def _misses(self, candidate: _Candidate) -> int:
        """Its episodes that were cut off with less than an ending usually earns, or with no more than any other."""
        totals = [signed(episode.total, self._world.sense) for episode in self.episodes]
        least, usual = min(totals, default=0), np.median(self._ended) if self._ended else -math.inf
        return sum(total < usual or total == least < max(totals) for total in candidate.unended)

    def _doubt(self, steps: int, *finals: _Candidate) -> str | None:
        if len(self.curve) < _ROUNDS / 5:
            return "they allowed too few rounds"
        if not self._has_signal() and len(self.problem.memory.actions) > 1:
            return "every episode earned the same, so nothing told the actions apart"
        misses, played = sum(map(self._misses, finals)), sum(len(own.returns) for own in finals)
        if misses > max((_MISSED if self._is_timed else _MISSED_UNTIMED) * played, 1):
            return f"the policy ran out of time in {misses:,} of its {played:,} episodes, and others earned more"
        step, gain = self._last_gain
        earned = np.array([point.earned for point in self.curve], float)
        if self.steps - step < _RECENT * steps and gain > _MATERIAL * np.ptp(earned[np.isfinite(earned)]):
            return "the policy was still improving"
        return None

    def _seed(self) -> int:
        return int(self._rng.integers(2**31))
