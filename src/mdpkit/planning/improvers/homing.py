"""What a policy does beyond its table.

A fit that is good enough to build an envelope on may yet run away by itself. A run that left the envelope would then
never come back. However rarely that happens, it decides the long-run average, and trials are too short to show it. So
runs are started from there.
"""

from typing import Any

import numpy as np

from mdpkit.planning.estimates import worsens
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.improver import Situation
from mdpkit.planning.trials import RUNS, Candidate, Sample
from mdpkit.planning.walking import REWARD

# Only the quality of the candidates rests on these.
_SHARE, _LONGEST_SHARE = 0.003, 0.05  # of the time, for each policy's runs
_FEWEST_STEPS = 48  # of a run, for it to show anything
_MATERIAL = 0.2  # of its payoffs, by which homing must beat a fit that seems sound; short runs flatter it
_ROUNDING = 1e-9  # of a part's size, within which it counts as constant


def safer_beyond(policy: Greedy, exits: list[Any], visits: Sample, situation: Situation) -> Greedy:
    """The policy; or, if that does better from the `exits`, one with its table that heads back to the visits."""
    simulator, seed = situation.simulator, situation.seed()
    all_steps = situation.budget.scale * simulator.nominal_speed(policy) / RUNS
    steps = max(3 * int(_SHARE * all_steps / 3), _FEWEST_STEPS)
    if steps > _LONGEST_SHARE * all_steps:
        return policy

    homing = _homing(policy, visits, situation)
    by_fit, by_homing = (simulator.episodes(Candidate("", own, own), seed, exits, steps)[0] for own in (policy, homing))
    needed = 0 if worsens(by_fit) else _MATERIAL * abs(by_homing[:, REWARD].sum())
    return homing if (by_homing - by_fit)[:, REWARD].sum() > needed else policy


def _homing(policy: Greedy, visits: Sample, situation: Situation) -> Greedy:
    """Its values fall with the squared distance from the visits' centre, in each part of the state and in their sum.

    To be greedy for such values is the rule of drift plus penalty (Neely, 2010), which keeps most queues stable.
    """
    points = situation.points(visits.states)
    slopes = np.c_[np.eye(points.shape[1]), np.ones(points.shape[1])]
    parts = points @ slopes
    centre = visits.weights @ parts
    squares = (parts - centre) ** 2
    varies = np.ptp(parts, axis=0) > _ROUNDING * np.abs(parts).max(axis=0)
    variances = np.where(varies, visits.weights @ squares, np.inf)
    distance, values = squares @ (1 / variances), policy.values(visits.states)
    steepness = visits.deviation(values) / (visits.deviation(distance) or 1)

    hinges = np.vstack([-centre, slopes])
    recipe = situation.recipe(visits, degree=0, hinges=0)._replace(hinges=np.c_[hinges, -hinges])
    architecture = situation.architecture(policy.model, recipe, visits)
    weights = np.zeros(len(architecture.basis))
    weights[-2 * len(centre) :] = -steepness / np.tile(variances, 2)  # the hinges' squares come last
    return Greedy(architecture, recipe, weights, visits.weights @ (values + steepness * distance), policy.table)
