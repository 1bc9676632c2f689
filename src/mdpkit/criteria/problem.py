"""From the arguments that `solve` and `evaluate` share to a criterion, and to values in the solvers' sign."""

from typing import Any

from mdpkit.bellman.operator import Notes
from mdpkit.bellman.storage.choice import operator_of
from mdpkit.criteria.certifiers.average import Average
from mdpkit.criteria.certifiers.total import Total
from mdpkit.methods.certifier import Discounted
from mdpkit.model.arguments import check_count, check_criterion
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.runtime.team import Team


def criterion_of(model: Model | Enumerated, criterion: str | None, horizon: int | None, terminal_values: Any) -> str:
    """ "discounted", "total", "average" or "horizon"."""
    check_count("horizon", horizon)
    own = "total" if model.discount == 1 else "discounted"
    check_criterion(criterion)
    if criterion not in (None, "average", own):
        needed = "of 1" if criterion == "total" else "below 1"
        raise ValueError(
            f"The {criterion} criterion needs a discount {needed}, but the model's is {model.discount}. "
            "Give it another with discount=."
        )
    if criterion == "average" and horizon:
        raise ValueError("The average criterion is for the long run. Leave out horizon=.")
    if terminal_values is not None and not horizon:
        raise ValueError("terminal_values are for the end of a finite horizon. Give horizon=, or use terminal=.")
    return "horizon" if horizon else criterion or own


def posed(
    name: str,
    mdp: Enumerated,
    threads: int | None,
    notes: Notes | None,
    team: Team | None = None,
    *,
    lazy: bool = False,
) -> Discounted:
    if name == "total":
        assert isinstance(mdp, MDP)
        return Total(mdp, threads, notes)
    if name == "average":
        return Average(mdp, operator_of(mdp.undiscounted(), threads, notes, team), lazy=lazy)
    return Discounted(operator_of(mdp, threads, notes, team))
