"""A result for a list of models, as one over (time, state), so that time is a field like any other."""

import numpy as np

from mdpkit.bellman.operator import Range
from mdpkit.criteria.discounted import Discounted
from mdpkit.methods.certifier import Enclosure
from mdpkit.model.labels import Labels, RowLabels, joined_columns
from mdpkit.model.outline import Outline
from mdpkit.model.terms import signed
from mdpkit.model.timeline import stacked
from mdpkit.policy.table import TablePolicy
from mdpkit.results.solution import Evaluation, Solution
from mdpkit.results.times import EvaluationByTime
from mdpkit.runtime.jit import Floats


def unfolded(result: EvaluationByTime) -> Evaluation:
    times = [result.alone(time) for time in range(result.times)]
    own = stacked([each.mdp.state_labels.columns(np.arange(each.mdp.n_states)) for each in times])
    columns = joined_columns(own, {"time": np.repeat(np.arange(len(times)), [each.mdp.n_states for each in times])})
    states = RowLabels({"time": columns.pop("time")} | columns)

    def joined(name: str) -> Floats:
        rewards: Floats = signed(np.concatenate([getattr(each, name) for each in times]), result.sense)
        return rewards

    idle = np.concatenate([each.mdp.terminal for each in times])
    start = None if result.mdp.start is None else np.pad(result.mdp.start, (0, len(states) - result.mdp.n_states))
    mdp = Outline(states, np.zeros(len(states)), start, 1.0, result.sense, idle, (0, 0), Labels("action", 0))
    if result.criterion == "average":
        zeros, criterion = np.zeros(len(states)), result.judged_by
        enclosure = result.enclosure._replace(low=zeros, middle=zeros, high=zeros, future=joined("bias"))
    else:
        low, high = np.sort([joined("lower"), joined("upper")], axis=0)
        criterion, enclosure = Discounted(), Enclosure(low, joined("value"), high, Range(0.0, 0.0), result.error_bound)
    table = TablePolicy.joined(states, [moment.table for moment in result.moments])
    if isinstance(result, Solution):
        return Solution(mdp, criterion, enclosure, lambda: table, "", result.history, converged=result.converged)
    return Evaluation(mdp, criterion, enclosure, lambda: table)
