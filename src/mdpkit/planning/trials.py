"""Judge candidates, and draw states, by simulation on common random numbers."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from mdpkit.approximation.architecture import start_states
from mdpkit.compiler.remembered import seconds_per_outcome
from mdpkit.compiler.runner import PlainRunner, Runner, run
from mdpkit.criteria.average import Average
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import subset
from mdpkit.planning import walking
from mdpkit.planning.estimates import Trial, per_cycle, per_step, strays, worsens
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.request import Request
from mdpkit.planning.walking import N_SUMS, STEPS, Course, Scratch
from mdpkit.policy.base import Policy
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.runtime.threads import LARGEST_BLOCK, Blocks
from mdpkit.simulation.running import check_choice

RUNS = 32
"""Few long runs forget their start better than many short ones, and this many still give a fair interval."""

# Only speed, and the keeping of time, rest on these.
_PILOT_SECONDS, _LONGEST_PILOT = 0.04, 100_000  # a pilot must outlast the few milliseconds that any walk takes
_NOMINAL_WORK = 4e9  # a second, in transitions of a stored backup, compiled
_NOMINAL_PLAIN_OUTCOMES = 7e4  # a second
_EXPLORING = 0.2  # the chance of a random action, in a pilot for runs that take some
_OVERTIME = 3  # times its steps, that a run may take to finish its cycle; and times its expected seconds
_COLD_RUNS = 8  # of those that draw states begin at the start, though the candidate has since moved on
_FIRST_VISITS, _VISITS_SHARE = 1000, 0.02  # steps, unless they take more than this share of the time
_WARMUP = 0.25  # of a trial of the long-run average, which is left out

_FINISHING = 10  # mean lengths of a cycle, which all but e^-10 of them end within; the margin rests on it


@dataclasses.dataclass(eq=False)
class Candidate:
    name: str
    policy: Policy
    values: Greedy
    """Its own, if it has any. They take the noise out of its trials."""
    exploration: float = 0.0
    speed: float = 0.0
    """Steps a second, once known."""
    exploring_speed: float = 0.0
    """The same with random actions among its own."""
    last: list[Any] | None = None
    """Under the average criterion, where the runs of its latest trial ended."""
    runs_away: bool | None = None
    """Whether its payoffs go on worsening, as when a queue or a stock grows without end; once known."""
    borrowed: Greedy | None = None
    """Another candidate's values, if they take out more of the noise than its own."""

    @property
    def control(self) -> Greedy:
        return self.borrowed or self.values


class Sample(NamedTuple):
    states: Labels
    weights: Floats

    def deviation(self, values: Floats) -> float:
        return math.sqrt(np.cov(values, aweights=self.weights, ddof=0))


class Simulator:
    """`model` is the true one. If its outcomes are only `drawn`, their mean is not known, and nothing is corrected."""

    def __init__(self, model: Model, request: Request, *, drawn: bool) -> None:
        self.model, self._budget, self._threads, self.drawn = model, request.budget, request.threads, drawn
        self.averaged = isinstance(request.criterion, Average)
        self._survival = model.discount if request.criterion.discounts else 1.0
        self._starts, self._start_weights = model.starts()
        self.plain = False
        """Whether the last runs were made in plain Python."""

    def speed(self, candidate: Candidate) -> float:
        """Steps a second."""
        steps = 1
        while not candidate.speed:
            began = self._budget.spent
            self._walk(candidate, self._course(candidate, 0, steps), None)
            took = self._budget.spent - began
            if self._budget.repeatable:
                candidate.speed = self.nominal_speed(candidate.values)
            elif steps > 1 and (took > _PILOT_SECONDS or steps > _LONGEST_PILOT):  # the first only warms up
                candidate.speed = RUNS * steps / took
            steps *= 4
        return candidate.speed

    def nominal_speed(self, policy: Greedy) -> float:
        """The same without the clock, if it remembers no decision."""
        if self.plain:
            return self.plain_rate(policy.model) / policy.architecture.outcomes_per_state
        return _NOMINAL_WORK / (policy.architecture.work_per_state + 1000)

    def plain_rate(self, model: Model, nominal: float = _NOMINAL_PLAIN_OUTCOMES) -> float:
        """New outcomes a second, in plain Python. A model that calls SciPy's distributions is far below `nominal`."""
        return 1 / (1 / nominal + (0 if self._budget.repeatable else seconds_per_outcome(model)))

    def exploring_speed(self, candidate: Candidate) -> float:
        """Random actions lead to states whose decisions it does not remember, which can be a hundred times slower."""
        if not candidate.exploring_speed:
            explorer = dataclasses.replace(candidate, exploration=max(candidate.exploration, _EXPLORING), speed=0.0)
            candidate.exploring_speed = min(self.speed(explorer), self.speed(candidate))
        return candidate.exploring_speed

    def steps_for(self, candidates: list[Candidate], seconds: float) -> int:
        """Of each run, for a trial of them all in about this time."""
        return max(4, int(seconds / RUNS / sum(1 / self.speed(candidate) for candidate in candidates)))

    def trial(self, candidate: Candidate, seed: int, steps: int, *, resumed: bool = False, legs: int = 1) -> Trial:
        """Under the average criterion, `resumed` runs go on from its last trial's, and they are made in `legs`."""
        began = self._budget.spent
        if self.averaged:
            course = self._course(candidate, seed, steps)._replace(restarts=False)
            warmup = math.ceil(_WARMUP * steps)
            first = course._replace(seed=seed + legs, steps=warmup, corrected=False)
            states = self._in_legs(candidate, first, candidate.last if resumed else None, legs)[1]
            sums, candidate.last = self._in_legs(candidate, course._replace(steps=steps - warmup), states, legs)
        else:
            course = self._course(candidate, seed, steps // 2 + 1)
            course = course._replace(most_steps=self._most_steps(course.steps))
            sums = self._walk(candidate, course, None)[0]
        if not self._budget.repeatable:
            made = sums[:, STEPS].sum() / (1 - _WARMUP if self.averaged else 1)
            candidate.speed = made / (self._budget.spent - began)
        return per_step(sums) if self.averaged else per_cycle(sums, course)

    def _in_legs(
        self, candidate: Candidate, course: Course, states: list[Any] | None, legs: int
    ) -> tuple[Floats, list[Any]]:
        """Runs that stray from the decisions it remembers can be a hundred times slower, and are then stopped early."""
        late = self._budget.alarm(_OVERTIME * RUNS * course.steps / self.speed(candidate) if legs > 1 else math.inf)
        steps, total = math.ceil(course.steps / legs), np.zeros((RUNS, N_SUMS))
        for leg in range(legs):
            own = course._replace(seed=course.seed + leg, steps=steps, most_steps=steps)
            sums, states, _ = self._walk(candidate, own, states)
            total += sums
            if late():
                break
        assert states is not None
        return total, states

    def _most_steps(self, steps: int) -> int:
        """A cycle that is cut off biases the score. Where most can finish, it costs little to let nearly all do so."""
        most, ending = _OVERTIME * steps, 1 - self._survival
        return max(most, math.ceil(_FINISHING / ending)) if most * ending >= 1 else most

    def runs_away(self, candidate: Candidate, steps: int) -> bool:
        """Whether its payoffs are still worsening at the end of undiscounted runs of this length from the start."""
        course = self._course(candidate, 0, 3 * math.ceil(steps / 3), corrected=False)._replace(survival=1.0)
        return worsens(self._walk(candidate, course, None)[0])

    def sample(
        self, candidate: Candidate, n: int, seconds: float, exploration: Floats, seed: int, leash: float | None = None
    ) -> Sample:
        """About n of its visits, as far apart as the time allows, with each run's own chance of a random action.

        On a `leash`, the runs go back to the start after that many steps, on average. Runs that stray are left out,
        since their vast values would swamp a fit.
        """
        each = math.ceil(n / RUNS)
        speed = self.exploring_speed(candidate) if exploration.any() else self.speed(candidate)
        spacing = max(1, int(seconds * speed / RUNS) // each)
        course = self._course(candidate, seed, each * spacing, corrected=False)._replace(spacing=spacing)
        states = candidate.last and [*self.drawn_starts(seed)[:_COLD_RUNS], *candidate.last[_COLD_RUNS:]]
        if leash:
            course, states = course._replace(survival=min(self._survival, 1 - 1 / leash)), None
        sums, _, seen = self._walk(candidate, course, states, np.maximum(exploration, candidate.exploration), each)
        assert seen is not None
        labels, positions = seen
        kept, visits = np.unique(positions.reshape(RUNS, each)[~strays(sums)], return_counts=True)
        return Sample(subset(labels, kept), visits / visits.sum())

    def first_visits(self, candidate: Candidate, seed: int) -> Labels:
        """The states of a few steps of each run."""
        affordable = (
            math.inf if self._budget.repeatable else self._budget.seconds(_VISITS_SHARE) * self.speed(candidate)
        )
        return self.sample(candidate, math.ceil(min(affordable, _FIRST_VISITS)), 0.0, np.zeros(RUNS), seed).states

    def episodes(self, candidate: Candidate, seed: int, starts: list[Any], steps: int) -> tuple[Floats, list[Any]]:
        """An undiscounted run from each state, to its end or for so many steps. Returns their sums and last states."""
        course = self._course(candidate, seed, 1, corrected=False)._replace(most_steps=steps, survival=1.0)
        return self._walk(candidate, course, starts)[:2]

    def onward(
        self, candidate: Candidate, seed: int, starts: list[Any], spacing: int, count: int
    ) -> tuple[Labels, Ints]:
        """So many more states of an undiscounted run from each of these, about so many steps apart."""
        course = self._course(candidate, seed, (1 + count) * spacing, corrected=False)
        seen = self._walk(candidate, course._replace(spacing=spacing, survival=1.0), starts, noted=1 + count)[2]
        assert seen is not None
        return seen[0], seen[1].reshape(len(starts), -1)[:, 1:].ravel()

    def start_value(self, values: Greedy) -> float:
        starts, probabilities = start_states(self.model)
        return float(probabilities @ values.values(starts))

    def drawn_starts(self, seed: int, count: int = RUNS) -> list[Any]:
        drawn = np.random.default_rng(seed).choice(len(self._starts), count, p=self._start_weights)
        return [self._starts[i] for i in drawn]

    def _course(self, candidate: Candidate, seed: int, steps: int, *, corrected: bool = True) -> Course:
        corrected &= not self.drawn and bool(candidate.control.table or candidate.control.weights.any())
        start_value = self.start_value(candidate.control) if corrected else 0.0
        cumulative = self._start_weights.cumsum()
        return Course(seed, steps, steps, self._survival, True, corrected, np.empty(0), cumulative, start_value, 1)

    def _walk(
        self,
        candidate: Candidate,
        course: Course,
        begin_at: list[Any] | None,
        exploration: Floats | None = None,
        noted: int = 0,
    ) -> tuple[Floats, list[Any], tuple[Labels, Ints] | None]:
        """Each run's sums, the states where they end, and those noted on the way."""
        model, policy = self.model, candidate.policy
        begin_at = begin_at or self.drawn_starts(course.seed)
        runs = len(begin_at)
        chances = np.full(runs, candidate.exploration) if exploration is None else exploration

        def job(runner: Runner) -> tuple[Floats, list[Any], tuple[Labels, Ints] | None]:
            def blame(run: int) -> None:
                state = runner.label("state", states, run)
                candidate.values.architecture.check(state)
                check_choice(model, policy, state)

            runner.spend(math.inf)
            self.plain = isinstance(runner, PlainRunner)
            states, sums = runner.column_of("state", begin_at), np.zeros((runs, N_SUMS))
            seen = runner.empty("state", runs * noted)
            bounded = model.grid is not None
            grid = runner.grid_index() if bounded else runner.growing_index(states[:0], 0)
            own = course._replace(starts=runner.column_of("state", self._starts))
            values = candidate.control.prepared(runner)
            arguments = own, states, chances, sums, seen, values, *policy.in_loop(runner), bounded, grid
            work = runs * course.most_steps * candidate.values.work_per_decision()
            blocks = Blocks(runs, min(work, runs * LARGEST_BLOCK // 2), runner.threads)
            blocks.run(
                lambda *block: runner.call(walking.walk, blame, runner.dynamics, *block, Scratch.of(values), *arguments)
            )
            labels, last = runner.encode("state", states, exact=True)
            return sums, labels.listed(last), runner.encode("state", seen, exact=True) if noted else None

        functions = [*policy.user_functions(), *candidate.control.user_functions()]
        return run(model, job, "trial", self._threads, functions)
