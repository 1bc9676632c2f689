"""`visits`: the states that a policy visits, with their shares."""

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from mdpkit.compiler.states import states_of
from mdpkit.criteria.criterion import Criterion
from mdpkit.errors import ModelError
from mdpkit.model.functions import Model
from mdpkit.model.labels import frame_of, joined_columns
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Start
from mdpkit.model.timeline import Models, gathered, places, stacked
from mdpkit.policy.base import Policy
from mdpkit.results.result import ListedResult, model_behind
from mdpkit.results.solution import Evaluation
from mdpkit.results.times import EvaluationByTime
from mdpkit.runtime.jit import Array, Floats
from mdpkit.simulation.visits import occupancy, stationary_distribution

if TYPE_CHECKING:
    import polars as pl


def visits(
    result: ListedResult, model: Models | None = None, *, start: Start | None = None, least: float = 1e-9
) -> "pl.DataFrame":
    """A frame of just the states that a result's policy visits, with the action, the value and the `share` of each.

    The shares are of the long run under the average criterion, and otherwise of the visits from the start, discounted
    as the payoffs are. They sum to 1. Over a horizon or a season, there is a row for each time and state.

    Args:
        result: A solution, an evaluation, or a solution within budgets.
        model: It is needed if the result does not hold its own: if it was loaded, or is for a list of models.
        start: In place of the model's.
        least: States with a smaller share are left out.

    Example:
        >>> best = mk.solve(mk.load("examples/machine.csv", discount=0.95, start="New"))
        >>> mk.visits(best).columns
        ['state', 'action', 'value', 'share']
    """
    judged = getattr(result, "evaluation", result)
    if not isinstance(judged, Evaluation):
        raise ModelError(
            f"Visits are those of a solution or an evaluation, not of a {type(result).__name__}. Evaluate it first."
        )
    source = model_behind(judged) if model is None else model
    rows = shares_under(source, judged, judged.judged_by, start)
    if isinstance(judged, EvaluationByTime):
        moments = [judged.alone(time) for time in range(len(rows))]
        columns = [_visited(own, own.table, row, least) for own, row in zip(moments, rows, strict=True)]
    else:
        if model is not None:  # whose states may be in another order
            own_states = states_of(model) if isinstance(model, Model) else cast(MDP, model).state_labels
            rows = [gathered(row, places(judged.mdp.state_labels, own_states), 0.0) for row in rows]
        if judged.mdp.clock and judged.criterion != "average":  # no time is spent in a terminal state
            spent = np.where(judged.mdp.terminal, 0.0, rows[0])
            rows = [spent / (spent.sum() or 1)]
        if judged.horizon is None:
            return frame_of(_visited(judged, judged.table, rows[0], least))
        columns = [_visited(None, judged.bare().at_time(time), row, least) for time, row in enumerate(rows)]
    times = np.repeat(np.arange(len(rows)), [len(own["share"]) for own in columns])
    timed = joined_columns(stacked(columns), {"time": times})
    return frame_of({"time": timed.pop("time")} | timed)


def shares_under(model: Any, policy: Policy, criterion: Criterion, start: Any) -> list[Floats]:
    """By state, in a row for each time, or in just one. All together sum to 1."""
    if criterion.name == "average":
        counts = stationary_distribution(model, policy, start=start)
    else:
        counts = occupancy(model, policy, start=start, criterion=None if criterion.discounts else "total")
    rows = [counts] if isinstance(counts, np.ndarray) and counts.ndim == 1 else list(counts)
    total = sum(row.sum() for row in rows)
    if total == np.inf:
        raise ModelError(
            'The policy may go on for ever, so its visits have no total. Solve with criterion="average", or a discount.'
        )
    return [row / total for row in rows]


def _visited(result: Evaluation | None, table: Any, shares: Floats, least: float) -> dict[str, Array]:
    states, actions = table.columns(np.flatnonzero((shares >= least) & (shares > 0)))
    figures = {}
    if result is not None:
        figures = {"bias": result.bias[states]} if result.criterion == "average" else {"value": result.value[states]}
    figures["share"] = shares[states] * (1.0 if table.probability is None else actions["probability"])
    return joined_columns(table.states.columns(states), actions, figures)
