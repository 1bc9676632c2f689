"""The course of `approximate` for a `Model`: solve it if that is quick, and otherwise search."""

import dataclasses
import math
import warnings

import cloudpickle
import numpy as np

from mdpkit.compiler.remembered import remembering
from mdpkit.compiler.runner import PLAIN_WORK
from mdpkit.compiler.tabulate import Size
from mdpkit.compiler.thinning import walkable
from mdpkit.errors import NoValueError, SlowModelWarning, TooLargeError
from mdpkit.model.display import with_margin
from mdpkit.model.functions import Model, ThinnedModel
from mdpkit.model.terms import signed
from mdpkit.planning.brink import Brink
from mdpkit.planning.greedy import myopic
from mdpkit.planning.improvers.improver import Situation
from mdpkit.planning.judging import GLIMPSE, judged
from mdpkit.planning.listing import bound_from, count_states, exact_plan, solve_for_a_while, table_from
from mdpkit.planning.plan import MYOPIC, RANDOM, UNFINISHED, Plan
from mdpkit.planning.request import Request
from mdpkit.planning.search import Search
from mdpkit.planning.trials import Candidate, Simulator
from mdpkit.policy.reading import read_policy
from mdpkit.results.result import Interrupted
from mdpkit.results.solution import Solution
from mdpkit.runtime.progress import Progress
from mdpkit.runtime.team import Team

# Only the keeping of time, and the quality of the answer, rest on these.
_LISTING_SHARE, _SOLVING_SHARE, _BOUNDING_SHARE = 0.12, 0.35, 0.02  # of the time
_STEPPED_LISTING_SHARE = 0.35  # the same by the nominal rate, which a model with many paths far exceeds
_LONGEST_LISTING_SHARE, _SHORTEST_LISTING = 0.08, 1.0  # by the clock: of the time, and in seconds
_LISTED_PER_SECOND, _PLAIN_LISTED_PER_SECOND = 2e7, 3e5  # outcomes, nominally


class Job:
    def __init__(self, model: Model, request: Request, team: Team, drawing: Model | None = None) -> None:
        """If the `model` is only estimated from a sampler's draws, runs are made in the one that is `drawing`."""
        self._exact, self._request, self._team, self._known = model, request, team, drawing is None
        self._model = model = walkable(model)
        self._simulator = Simulator(drawing or model, request, drawn=not self._known)
        self._blank = myopic(model, request.features)
        self._baselines = [
            Candidate(name, read_policy(own, self._exact), self._blank) for name, own in request.baselines.items()
        ]
        self._n_states: int | None = None
        self._solution: Solution | None = None
        self._refusal: NoValueError | None = None
        self._search: Search | None = None

    def run(self, line: Progress) -> Plan:
        team = self._team
        try:
            team.together(lambda: self._look(line))
            leaders = team.allgather(cloudpickle.dumps(self._leader()) if team.rank else b"")
            plan = team.together(lambda: None if team.rank else self._finish(list(map(cloudpickle.loads, leaders[1:]))))
        except KeyboardInterrupt:
            if self._search is None or team.size > 1:
                raise
            raise Interrupted(judged(self._search, self._baselines, [], self._bound(), effort=0.0)) from None
        return team.broadcast(plan)  # type: ignore[return-value]

    def _look(self, line: Progress) -> None:
        tiny = PLAIN_WORK / 2 / self._blank.architecture.outcomes_per_state  # states, which need no compiling
        if self._solved(tiny):
            return
        search = self._search = self._first_search()
        situation, simulator, budget = search.situation, self._simulator, self._request.budget
        visited = simulator.first_visits(situation.leader, situation.seed())
        outcomes_per_state = 1 + Size.of_backup(self._exact, visited).outcomes / len(visited)
        rate = simulator.plain_rate(self._model, _PLAIN_LISTED_PER_SECOND) if simulator.plain else _LISTED_PER_SECOND
        # With many paths, a backup of the steps costs far less than the search's decisions, which must weigh the paths.
        share = _STEPPED_LISTING_SHARE if isinstance(self._model, ThinnedModel) else _LISTING_SHARE
        if self._solved(budget.seconds(share) * rate / outcomes_per_state):
            return
        if simulator.plain:  # its few, small fits may all do worse
            search.challenge(Candidate(MYOPIC, self._blank, self._blank))
        for baseline in self._baselines:
            search.challenge(baseline)
        if self._solution:
            policy = self._blank.with_table(table_from(self._solution))
            search.challenge(Candidate(UNFINISHED, policy, policy))
        for _ in search.rounds():
            line.show(budget.spent, lambda: self._progress(situation))

    def _solved(self, most_states: float) -> bool:
        """Give the exact solver its turn, if there are no more states than this and it has not had it."""
        if self._known and self._n_states is None:
            budget = self._request.budget
            late = budget.alarm(max(budget.seconds(_LONGEST_LISTING_SHARE), _SHORTEST_LISTING))
            self._n_states = count_states(self._exact, most_states, late)
            if self._n_states is not None:
                self._solution = self._solve(_SOLVING_SHARE)
        return self._solution is not None and self._solution.converged

    def _solve(self, share: float, initial: Plan | None = None) -> Solution | None:
        """Policies can be judged from the start even where some other states have no value."""
        try:
            return solve_for_a_while(self._exact, self._request, share, initial, self._n_states)
        except NoValueError as refusal:
            self._refusal = refusal
        except TooLargeError:
            pass
        return None

    def _first_search(self) -> Search:
        rng, simulator = np.random.default_rng([self._request.seed, self._team.rank]), self._simulator
        first = Candidate(RANDOM, self._blank, self._blank, exploration=1.0)
        if self._runs_plain(first):  # its states may then be of any shape, whatever those seen so far are like
            self._model = remembering(self._model)
            simulator.model = self._model if self._known else simulator.model
            self._blank = myopic(self._model, self._request.features, embedded=True)
            first = Candidate(RANDOM, self._blank, self._blank, exploration=1.0)
        steps = simulator.steps_for([first], GLIMPSE * self._request.budget.scale)
        record = simulator.trial(first, int(rng.integers(2**62)), steps)
        blank, brink = self._blank, Brink(simulator, record.cycle, rng)
        return Search(Situation(self._model, self._request, simulator, rng, first, record, blank, blank, brink))

    def _runs_plain(self, first: Candidate) -> bool:
        if self._blank.recipe.embedded:
            warnings.warn(
                "The search runs as plain Python, far more slowly, since it cannot read states like "
                f"{self._model.some_state()!r} as rows of numbers. Give a set as a tuple of flags; "
                "and if a tuple grows, pad it to a fixed length.",
                SlowModelWarning,
                stacklevel=2,
            )
            return True
        self._simulator.speed(first)
        return self._simulator.plain

    def _leader(self) -> Candidate | None:
        return self._search.situation.leader if self._search else None

    def _bound(self) -> float | None:
        return None if self._solution is None else signed(bound_from(self._solution), self._model.sense)

    def _finish(self, others: list[Candidate | None]) -> Plan:
        """`others` are the other ranks' leaders."""
        if self._solution and self._solution.converged:
            return exact_plan(self._exact, self._solution, self._request)
        assert self._search is not None
        plan = judged(self._search, self._baselines, list(filter(None, others)), self._bound(), effort=1.0)
        if self._refusal and plan.margin == math.inf:  # the start, too, seems to have no value
            raise self._refusal
        if self._solution and (again := self._solve(_BOUNDING_SHARE, plan)):  # the winner's values may prove more
            self._solution = min(self._solution, again, key=bound_from)
            plan.verdict = dataclasses.replace(plan.verdict, bound=self._bound(), seconds=self._request.budget.spent)
        return plan

    def _progress(self, situation: Situation) -> str:
        score = with_margin(signed(situation.record.score, self._model.sense), situation.record.margin)
        return f"round {situation.budget.round}: best {score}, by {situation.leader.name}"
