"""The end of a search: choose among its last leaders, and score the winner on runs that had no part in that."""

import math

from mdpkit.criteria.total import Total
from mdpkit.model.terms import signed
from mdpkit.planning.estimates import Trial
from mdpkit.planning.plan import Plan, Tried, Verdict
from mdpkit.planning.search import Search, cautious
from mdpkit.planning.trials import Candidate
from mdpkit.policy.reading import read_policy

GLIMPSE = 0.003
"""The share of the time for trials that only have to show roughly where things stand."""

# Only the quality of the choice, and the width of the margin, rest on these.
_PLAYOFF_SHARE, _SCORING_SHARE = 0.06, 0.07  # of the time
_LEG_SECONDS, _MOST_LEGS = 0.15, 12  # of a trial, between which the clock is read
_FINALISTS = 3  # of the leaders
_CONVINCING = 0.5  # margins by which a finalist must beat the last leader
_BELIED = 3  # margins by which the winner's score must fall short of its trial, for the runner-up to be scored too
_RECENT = 1 / 3  # of the rounds, in which a clear gain means that the search was still improving

# The margin rests on these. Runs count as too short if their average moves on by more than both.
_DRIFT, _DRIFT_MARGINS = 0.02, 2  # a share of the average, and margins of its change


def judged(
    search: Search, baselines: list[Candidate], rivals: list[Candidate], bound: float | None, effort: float
) -> Plan:
    """`rivals` come from other searches. An `effort` of 1 takes the usual time, and 0 as little as will do."""
    situation = search.situation
    simulator, budget, sense = situation.simulator, situation.budget, situation.model.sense

    def trials_of(candidates: list[Candidate], share: float, *, resumed: bool) -> dict[Candidate, Trial]:
        seconds = max(effort * budget.seconds(share), GLIMPSE * budget.scale)
        steps, legs = simulator.steps_for(candidates, seconds), min(math.ceil(seconds / _LEG_SECONDS), _MOST_LEGS)
        seed = situation.seed()
        return {own: simulator.trial(own, seed, steps, resumed=resumed, legs=legs) for own in candidates}

    finalists = [situation.leader, *search.leaders[1:][-_FINALISTS:], *rivals, *baselines]
    playoff = trials_of(list(dict.fromkeys(finalists)), _PLAYOFF_SHARE, resumed=False)
    ranking = sorted(playoff, key=lambda own: -cautious(playoff[own]))
    best, incumbent = playoff[ranking[0]], playoff[situation.leader]
    margins = _CONVINCING if incumbent.long_enough else 1.0
    convincing = cautious(best) - cautious(incumbent) > margins * best.lead_over(incumbent)[1]
    winner = ranking[0] if convincing else situation.leader

    finals = trials_of([winner], _SCORING_SHARE, resumed=True)
    second = next((own for own in ranking if own is not winner), None)
    expected = {own: trial.merit - _BELIED * trial.noise for own, trial in playoff.items()}
    if second and finals[winner].merit < min(expected[winner], expected[second]):
        # The longer runs have found a trap that the trials missed.
        finals |= trials_of([second], _SCORING_SHARE, resumed=True)
        winner = max(finals, key=lambda own: cautious(finals[own]))
    final = finals[winner]
    if simulator.averaged and _drifts(playoff[winner], final):
        final = final._replace(long_enough=False)

    for finalist in (*rivals, *baselines):
        if all(entry.candidate is not finalist for entry in search.entries):
            search.note(finalist, playoff[finalist])
    tried = [
        Tried(round_, own.name, features, signed(score, sense), own_margin, seconds, own is winner)
        for round_, own, features, score, own_margin, seconds, _ in search.entries
    ]
    visited = simulator.first_visits(winner, situation.seed())
    latest = playoff | {winner: final}
    recent = (1 - _RECENT) * budget.round
    verdict = Verdict(
        criterion=situation.request.criterion.name,
        discount=situation.model.discount,
        sense=sense,
        winner=winner.name,
        score=signed(final.score, sense),
        margin=final.margin,
        source=_source(final, total=isinstance(situation.request.criterion, Total)),
        bound=bound,
        improving=budget.round < len(search.accounts)
        or any(own.gained and own.round >= recent for own in search.entries),
        baselines={own.name: (signed(latest[own].score, sense), latest[own].margin) for own in baselines},
        tried=tried,
        seconds=budget.spent,
        seed=situation.request.seed,
    )
    values = winner.values if winner.policy is winner.values else situation.fitted
    policy = read_policy("uniform", situation.model) if winner.exploration else winner.policy
    return Plan(verdict, visited, policy, values, simulator.start_value(values))


def _source(final: Trial, *, total: bool) -> str:
    if final.long_enough:
        return "on fresh runs"
    if total and final.merit == final.score:  # none that was cut off was losing
        return "on fresh runs that were cut off while still gaining"
    return "on fresh runs that were too short to tell its value"


def _drifts(earlier: Trial, later: Trial) -> bool:
    """Whether the average is still moving, as when a queue grows without end. Each later run continues an earlier."""
    change, margin = later.lead_over(earlier)
    return abs(change) > max(_DRIFT_MARGINS * margin, _DRIFT * abs(later.score))
