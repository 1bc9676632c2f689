"""The model whose only action is to follow a policy."""

import dataclasses

import numpy as np

from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, expected_payoffs, offsets, survey
from mdpkit.model.terms import SUM_TOLERANCE
from mdpkit.runtime.jit import frozen

_MIXING_ROUNDINGS = 4  # of a probability: the weight's own, its rescaling, and the product; soundness rests on it


def under_policy(mdp: MDP, choices: Rows) -> MDP:
    """`choices` has a row per state, whose "successors" are the pairs that the policy takes there."""
    pairs, acting = choices.successor.view(np.int64), ~mdp.terminal
    choices = choices._replace(first=frozen(choices.first[np.r_[acting, True]]))
    reward, cancelled = expected_payoffs(choices, mdp.reward[pairs])
    rows, roundings = mdp.rows.take(pairs), mdp.extra_roundings
    if len(pairs) > choices.count:
        rows = rows.scaled(choices.probability)._replace(first=frozen(rows.first[choices.first]))
        cancelled *= 2  # the rewards have now been averaged twice, which these roundings also cover
        roundings += _MIXING_ROUNDINGS
    return dataclasses.replace(
        mdp,
        action_labels=Labels("action", 1),
        first_pair=frozen(offsets(acting).astype(np.int64)),
        action_code=np.zeros(choices.count, np.int32),
        rows=rows,
        row_survey=survey(rows, mdp.n_states, SUM_TOLERANCE),
        extra_roundings=roundings,
        reward=frozen(reward),
        largest_reward=float(np.abs(reward).max(initial=0)),
        cancelled_reward=mdp.cancelled_reward + cancelled,
        loan=None,
        own_payoffs=None,
    )
