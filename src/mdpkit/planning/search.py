"""The one loop: ask an improver for a candidate, try it against the leader, and keep the better."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.estimates import Trial
from mdpkit.planning.features import FEW_HINGES
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.direct_search import DirectSearch
from mdpkit.planning.improvers.envelope import Envelope
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.improvers.linear_program import LinearProgram
from mdpkit.planning.improvers.policy_iteration import PolicyIteration
from mdpkit.planning.trials import Candidate

IMPROVERS: list[type[Improver]] = [PolicyIteration, LinearProgram, Envelope, DirectSearch]

# Only the quality of the choice rests on these.
_TRIAL_SHARE, _LONGEST_TRIAL_SHARE = 0.01, 0.05  # of the time
_MEMORIES, _CYCLES = 20, 4  # that each run of a trial should last
_GLANCE = 0.15  # of a trial, after which a hopeless candidate is dropped
_HOPELESS = 3  # margins behind
_MATERIAL = 5e-4  # of the score, for a lead to count as a gain
_CONVINCING = 0.25  # margins ahead, to take the lead


class Entry(NamedTuple):
    """One candidate's trial, in the solvers' sign."""

    round: int
    candidate: Candidate
    features: str
    score: float
    margin: float
    seconds: float
    gained: bool
    """Whether it clearly beat the leader of its time, by enough to matter."""


class Search:
    def __init__(self, situation: Situation) -> None:
        self.situation = situation
        self.entries: list[Entry] = []
        self.leaders = [situation.leader]
        self.note(situation.leader, situation.record)
        self._fitted_lead = self._compact_lead = -math.inf
        """Over the leader, of the situation's best fits."""
        self._debts = {kind(): 0.0 for kind in IMPROVERS}
        """The time, or the rounds, that each has used without gaining. The one with the least goes next."""
        self._failures = dict.fromkeys(self._debts, 0)
        self._durations = dict.fromkeys(self._debts, 0.0)

    def rounds(self) -> Iterator[None]:
        """They end with the last one asked for, or when no improver's next attempt would fit in the time."""
        situation, budget = self.situation, self.situation.budget
        while budget.round != budget.last_round:
            fitting = [own for own, last in self._durations.items() if last < budget.left_until(SEARCH_SHARE)]
            if not fitting:
                return
            improver = min(fitting, key=self._debts.__getitem__)
            budget.round += 1
            began = budget.spent
            policy = improver.propose(situation)
            lead = self.challenge(Candidate(improver.name, policy, policy)) if policy else -math.inf
            improver.report(lead / (abs(situation.record.score) or 1), situation.rng)
            self._durations[improver] = budget.spent - began
            self._charge(improver, gained=policy is not None and self.entries[-1].gained)
            yield

    def challenge(self, candidate: Candidate) -> float:
        """Try it against the leader. Returns its lead."""
        situation, simulator = self.situation, self.situation.simulator
        rivals = [candidate, situation.leader]
        steps = self._trial_steps(rivals)

        def meeting(share: float) -> list[Trial]:
            seed = situation.seed()
            return [simulator.trial(rival, seed, math.ceil(share * steps) + 3, resumed=share == 1) for rival in rivals]

        trial, record = meeting(_GLANCE)
        lead, margin = trial.lead_over(record)
        if lead >= -_HOPELESS * margin or record.merit < record.score:  # a glance may be too short for both to end
            trial, record = meeting(1)
            lead, margin = trial.lead_over(record)
            situation.record = record
        wins = lead > _CONVINCING * margin
        self.note(candidate, trial, gained=lead > max(margin, _MATERIAL * abs(record.score)))
        self._keep_if_best_fit(candidate, lead, wins=wins)
        if wins:
            situation.leader, situation.record = candidate, trial
            self.leaders.append(candidate)
        return lead

    def note(self, candidate: Candidate, trial: Trial, *, gained: bool = False) -> None:
        policy = candidate.policy
        features = ""
        if isinstance(policy, Greedy) and not candidate.exploration:
            parts = [f"{len(policy.table.states):,} states"] if policy.table else []
            features = ", ".join(parts + ([policy.recipe.describe()] if policy.weights.any() else []))
        budget = self.situation.budget
        self.entries.append(Entry(budget.round, candidate, features, trial.score, trial.margin, budget.spent, gained))

    def _trial_steps(self, rivals: list[Candidate]) -> int:
        """Enough, if time allows, for each run to forget its start or to make a few cycles."""
        situation, simulator = self.situation, self.situation.simulator
        usual, most = (
            simulator.steps_for(rivals, share * situation.budget.scale)
            for share in (_TRIAL_SHARE, _LONGEST_TRIAL_SHARE)
        )
        wanted = _MEMORIES * situation.record.memory if simulator.averaged else _CYCLES * situation.record.cycle
        return int(min(max(usual, wanted), most))

    def _keep_if_best_fit(self, candidate: Candidate, lead: float, *, wins: bool) -> None:
        """Behind a leader that has a table or no values, the others still need the best weights to build on."""
        situation, policy = self.situation, candidate.policy
        if isinstance(policy, Greedy) and not policy.table:
            if wins or lead > self._fitted_lead:
                situation.fitted, self._fitted_lead = policy, lead
            if (wins or lead > self._compact_lead) and policy.recipe.hinges.shape[1] <= FEW_HINGES:
                situation.compact, self._compact_lead = policy, lead
        if wins:
            self._fitted_lead -= lead
            self._compact_lead -= lead

    def _charge(self, improver: Improver, *, gained: bool) -> None:
        budget = self.situation.budget
        cost = 1.0 if budget.repeatable else self._durations[improver]
        self._failures[improver] = 0 if gained else self._failures[improver] + 1
        if gained:
            self._debts[improver] = min(self._debts.values()) + cost / 4
        else:
            self._debts[improver] += cost * self._failures[improver]
