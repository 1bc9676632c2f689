"""The one loop: ask an improver for a candidate, try it against the leader, and keep the better."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.estimates import Trial
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.direct_search import DirectSearch
from mdpkit.planning.improvers.envelope import Envelope, WalledEnvelope
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.improvers.linear_program import EdgedProgram, GivenProgram, HingedProgram
from mdpkit.planning.improvers.neural_iteration import NeuralIteration
from mdpkit.planning.improvers.place_iteration import PlaceIteration
from mdpkit.planning.improvers.policy_iteration import ConvexIteration, PolicyIteration
from mdpkit.planning.improvers.soft_iteration import ModalIteration, SmoothIteration
from mdpkit.planning.trials import Candidate
from mdpkit.simulation.simulation import Interval

IMPROVERS: list[type[Improver]] = [
    PolicyIteration,  # first, since its many features need the wide visits of random actions
    SmoothIteration,
    ModalIteration,
    PlaceIteration,
    GivenProgram,
    EdgedProgram,
    HingedProgram,
    ConvexIteration,  # it needs the visits of a sound policy, and gives the envelopes good values to build on
    NeuralIteration,
    Envelope,
    WalledEnvelope,
    DirectSearch,
]

# Only the quality of the choice rests on these.
_TRIAL_SHARE, _LONGEST_TRIAL_SHARE, _BRINK_SHARE = 0.01, 0.05, 0.02  # of the time
_MEMORIES, _CYCLES = 20, 4  # that each run of a trial should last
_GLANCE = 0.15  # of a trial, after which a hopeless candidate is dropped
_HOPELESS = 3  # margins behind
_FAR = 0.1  # of the score, by which a hopeless candidate must trail for its improver to pay more dearly
_MATERIAL = 5e-4  # of the score, for a lead to count as a gain
_CAUTION = 0.5  # of its own margin, that is held against a candidate
_PRECISE = 0.005  # of the score; a glance with a wider margin looks for values that take out more noise
_STEADIER = 0.8  # of the noise, the most that borrowed values may leave
_DELAY = 1.5  # times its last, that an attempt may take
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


@dataclasses.dataclass
class Account:
    """What an improver has cost. Of those that are ready, the one with the least debt goes next."""

    improver: Improver
    debt: float = 0.0
    """The time, or the rounds, that it has used, each attempt weighted by the `penalty` of that moment."""
    penalty: float = 1.0
    """It grows with each failure in a row: slowly after a near miss, and fast and at once with a hopeless one."""
    duration: float = 0.0
    """Of its last attempt."""

    @property
    def shortest(self) -> float:
        """The time that another attempt needs. One that `learns_on` can stop early, and still gain."""
        return self.duration / 3 if self.improver.learns_on else self.duration


class Meeting(NamedTuple):
    """Of a candidate and the leader."""

    lead: float
    wins: bool
    gains: bool
    """Whether it won clearly, and by enough to matter."""
    hopeless: bool


_NO_CANDIDATE = Meeting(-math.inf, wins=False, gains=False, hopeless=True)


def cautious(trial: Trial) -> float:
    """Its merit, less a part of its noise. Otherwise the noisiest of like candidates would often win by luck."""
    return trial.merit - _CAUTION * trial.noise


class Search:
    def __init__(self, situation: Situation) -> None:
        self.situation = situation
        self.entries: list[Entry] = []
        self.leaders = [situation.leader]
        self.note(situation.leader, situation.record)
        self._fitted_lead = self._compact_lead = -math.inf
        """Over the leader, of the situation's best fits."""
        self.accounts = [Account(kind(), penalty=kind.first_penalty) for kind in IMPROVERS if kind.applies(situation)]

    def rounds(self) -> Iterator[None]:
        """They end with the last one asked for, or when no improver's next attempt would fit in the time."""
        situation, budget = self.situation, self.situation.budget
        while budget.round != budget.last_round:
            left = budget.left_until(SEARCH_SHARE)
            fitting = [own for own in self.accounts if own.shortest < left and own.improver.is_ready(situation)]
            if not fitting:
                return
            account = self._next(fitting)
            improver = account.improver
            budget.round += 1
            began, untutored = budget.spent, situation.stuck and not account.duration
            policy = improver.propose(situation)
            if improver.finished:
                self.accounts.remove(account)
                if policy is None:  # it only found that it does not suit the model, which uses up no round
                    budget.round -= 1
                    continue
            meeting = self.challenge(Candidate(improver.name, policy, policy)) if policy else _NO_CANDIDATE
            if meeting.wins or not untutored:  # a first failure, on random visits, says little about its settings
                improver.report(meeting.lead / (abs(situation.record.score) or 1), situation.rng)
            account.duration = budget.spent - began
            self._charge(account, meeting)
            yield

    def _next(self, fitting: list[Account]) -> Account:
        """The one with the least debt, unless that might leave no time for one that wants the last turn."""
        account = min(fitting, key=lambda own: own.debt)
        left = self.situation.budget.left_until(SEARCH_SHARE) - _DELAY * account.duration
        due = (own for own in fitting if left < _DELAY * own.duration and own.improver.wants_last_turn(self.situation))
        return next(due, account)

    def challenge(self, candidate: Candidate) -> Meeting:
        """Try it against the leader, whose place it takes if it wins."""
        situation, simulator = self.situation, self.situation.simulator
        rivals = [candidate, situation.leader]

        seed, steps = situation.seed(), math.ceil(_GLANCE * self._trial_steps(rivals)) + 3
        trial, record = (simulator.trial(rival, seed, steps) for rival in rivals)
        lead, margin = trial.lead_over(record)
        roughness = 1.0
        if lead >= -_HOPELESS * margin or record.merit < record.score:  # a glance may be too short for both to end
            if simulator.averaged and not simulator.drawn and margin > _PRECISE * abs(record.score):
                roughness = self._share_values(candidate, trial, record, seed, steps)
            seed, steps = situation.seed(), self._trial_steps(rivals) + 3
            trial, record = (simulator.trial(rival, seed, steps, resumed=True) for rival in rivals)
            lead, margin = trial.lead_over(record)
            situation.record = record
        wins = cautious(trial) - cautious(record) > _CONVINCING * margin
        if abs(lead) <= margin and not record.long_enough and situation.brink.is_needed(record):
            lead, margin = self._lead_at_the_brink(candidate)
            wins = lead > (0 if candidate.name == DirectSearch.name else margin)  # only it was steered at the brink
        gains = lead > max(margin, _MATERIAL * abs(record.score))
        self.note(candidate, trial, gained=gains)
        self._keep_if_best_fit(candidate, lead, margin, roughness * trial.noise, wins=wins)
        if wins:
            situation.leader, situation.record = candidate, trial
            situation.stuck &= lead <= _MATERIAL * abs(record.score)
            self.leaders.append(candidate)
        return Meeting(lead, wins, gains, hopeless=-lead > max(_HOPELESS * margin, _FAR * abs(record.score)))

    def note(self, candidate: Candidate, trial: Trial, *, gained: bool = False) -> None:
        policy = candidate.policy
        features = ""
        if isinstance(policy, Greedy) and not candidate.exploration:
            parts = [f"{len(policy.table.states):,} states"] if policy.table else []
            features = ", ".join(parts + ([policy.recipe.describe()] if policy.weights.any() else []))
        budget = self.situation.budget
        self.entries.append(Entry(budget.round, candidate, features, trial.score, trial.margin, budget.spent, gained))

    def _share_values(self, candidate: Candidate, trial: Trial, record: Trial, seed: int, steps: int) -> float:
        """Let the noisier rival borrow the other's values, if they steady the same runs of its own.

        Returns how many times noisier the candidate's own values are than those that it goes on with.
        """
        leader = self.situation.leader
        noisier, lender = (candidate, leader) if trial.noise > record.noise else (leader, candidate)
        before = max(trial.noise, record.noise)
        after = self.situation.simulator.trial(dataclasses.replace(noisier, borrowed=lender.control), seed, steps).noise
        if not 0 < after < _STEADIER * before:
            return 1.0
        noisier.borrowed = lender.control
        return before / after if noisier is candidate else 1.0

    def _lead_at_the_brink(self, candidate: Candidate) -> tuple[float, float]:
        """And its margin. It breaks a tie between runs that have hardly ever ended."""
        situation = self.situation
        seconds, leader = _BRINK_SHARE * situation.budget.scale, situation.leader
        own, leaders = situation.brink.merits(leader, [candidate, leader], situation.record.score, seconds)
        return float(np.mean(own - leaders)), Interval.around(0.0, own - leaders, 0.95).high

    def _trial_steps(self, rivals: list[Candidate]) -> int:
        """Enough, if time allows, for each run to forget its start or to make a few cycles."""
        situation, simulator = self.situation, self.situation.simulator
        usual, most = (
            simulator.steps_for(rivals, share * situation.budget.scale)
            for share in (_TRIAL_SHARE, _LONGEST_TRIAL_SHARE)
        )
        wanted = _MEMORIES * situation.record.memory if simulator.averaged else _CYCLES * situation.record.cycle
        return int(min(max(usual, wanted), most))

    def _keep_if_best_fit(self, candidate: Candidate, lead: float, margin: float, noise: float, *, wins: bool) -> None:
        """Behind a leader that has a table or no values, the others still need the best weights to build on."""
        situation, policy = self.situation, candidate.policy
        if isinstance(policy, Greedy) and not policy.table:
            standing = lead - _CAUTION * noise  # a noisy trial also shows that the fit's values are poor
            if (wins and not candidate.borrowed) or standing > self._fitted_lead:
                situation.fitted, self._fitted_lead = policy, standing
            # Another improver's fit makes the direct search begin again, so it must be clearly better.
            needed = self._compact_lead + (0 if candidate.name == DirectSearch.name else margin)
            if lead > needed and policy.recipe.is_compact():
                situation.compact, self._compact_lead = policy, lead
        if wins:
            self._fitted_lead -= lead
            self._compact_lead -= lead

    def _charge(self, account: Account, meeting: Meeting) -> None:
        cost = 1.0 if self.situation.budget.repeatable else account.duration
        if account.improver.deserves_patience(self.situation):
            account.penalty = 1.0
        elif meeting.hopeless:
            account.penalty *= 3
        least = min((own.debt for own in self.accounts if own.improver.is_ready(self.situation)), default=0.0)
        for waiting in self.accounts:  # it should not have a run of turns once it is ready
            waiting.debt = max(waiting.debt, least)
        if account.improver.learns_on and meeting.wins and meeting.lead > _MATERIAL * abs(self.situation.record.score):
            account.debt = math.nextafter(least, math.inf)
        elif meeting.gains:
            account.debt = least + cost / 4
        else:
            account.debt += cost * account.penalty
        if not meeting.hopeless:
            account.penalty = 1.0 if meeting.wins else account.penalty + 1
