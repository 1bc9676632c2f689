"""Rules for a finite horizon: those of the model whose states have the time as one more field."""

import numpy as np

from mdpkit.criteria.horizon import Horizon
from mdpkit.errors import ModelError
from mdpkit.exact.evaluate import evaluate
from mdpkit.explaining import listed
from mdpkit.explaining.explanation import Explanation
from mdpkit.model.labels import RowLabels, joined_columns
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets, survey
from mdpkit.model.terms import SUM_TOLERANCE
from mdpkit.policy.base import Policy
from mdpkit.policy.schedule import PolicySequence
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import frozen
from mdpkit.runtime.memory import require_room

_BYTES_PER_STATE, _BYTES_PER_PAIR, _BYTES_PER_TRANSITION = 200, 48, 20  # only the check for memory rests on these


def explained(policy: Policy, mdp: MDP, criterion: Horizon, most_exact: int, most: int, seed: int) -> Explanation:
    times, n = criterion.horizon, mdp.n_states
    if not times:
        raise ModelError("Over a horizon of 0 there is no decision to explain.")
    whole = _with_time(criterion.applied(mdp), criterion)
    idle = TablePolicy(mdp.state_labels, np.zeros(n + 1, np.int64), mdp.action_labels, np.empty(0, np.int64))
    tables = [policy.at_time(time).table_over(mdp).fitted_to(mdp) for time in range(times)]
    reference = evaluate(whole, TablePolicy.joined(whole.state_labels, [*tables, idle]))
    found = listed.explained(reference, whole, most_exact, most, seed, longest=times)
    codes = np.split(found.bare().table_over(whole).code, times)
    by_time = PolicySequence(mdp.state_labels, [TablePolicy.of_codes(mdp, mdp.action_labels, own) for own in codes])
    return found.over_horizon(by_time, criterion)


def _with_time(mdp: MDP, criterion: Horizon) -> MDP:
    """The states of each time come in turn, and those at the horizon are terminal."""
    times, n = criterion.horizon, mdp.n_states
    size = _BYTES_PER_STATE * n + _BYTES_PER_PAIR * mdp.n_pairs + _BYTES_PER_TRANSITION * mdp.n_transitions
    require_room(times * size, "Explaining this horizon", "Shorten it, or explain the policy of one time.")
    columns = joined_columns(
        mdp.state_labels.columns(np.tile(np.arange(n), times + 1)), {"time": np.repeat(np.arange(times + 1), n)}
    )
    successor = mdp.rows.successor.astype(np.int64) + n * np.arange(1, times + 1)[:, None]
    rows = Rows.of(offsets(np.tile(mdp.rows.lengths(), times)), successor.ravel(), np.tile(mdp.rows.probability, times))
    final = np.where(mdp.terminal, mdp.terminal_reward, criterion.final_rewards(mdp.state_labels, mdp.sense))
    start = np.full(n, 1 / n) if mdp.start is None else mdp.start
    return MDP(
        state_labels=RowLabels({"time": columns.pop("time")} | columns),
        terminal_reward=frozen(np.r_[np.tile(mdp.terminal_reward, times), final]),
        start=frozen(np.pad(start, (0, n * times))),
        discount=mdp.discount,
        sense=mdp.sense,
        action_labels=mdp.action_labels,
        first_pair=frozen(np.pad(np.r_[0, np.tile(np.diff(mdp.first_pair), times)], (0, n)).cumsum()),
        action_code=frozen(np.tile(mdp.action_code, times)),
        rows=rows,
        row_survey=survey(rows, n * (times + 1), SUM_TOLERANCE),
        reward=frozen(np.tile(mdp.reward, times)),
        largest_reward=mdp.largest_reward,
        cancelled_reward=mdp.cancelled_reward,
        extra_roundings=mdp.extra_roundings,
    )
