"""The criterion of a model in continuous time."""

from mdpkit.criteria.criterion import Criterion
from mdpkit.criteria.problem import criterion_of
from mdpkit.model.clock import NO_TIMES
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP


def timed(model: Model | MDP, name: str | None, inherited: Criterion | None) -> tuple[Model | MDP, Criterion]:
    """The criterion, and the model with its payoffs in the unit that gives that criterion's figures in the user's."""
    clock = model.clock
    assert clock is not None
    if inherited is not None and inherited.horizon is not None:
        raise ValueError(NO_TIMES)
    if name == "discounted" and not clock.interest:
        raise ValueError("The discounted criterion needs interest, and the model has none. Give it with interest=.")
    usual = "average" if clock.averaged else None
    criterion = criterion_of(model.discount, name or (inherited.name if inherited else usual))
    averaged = criterion.name == "average"
    if criterion.name != "discounted" and (clock.interest or averaged != clock.averaged):
        model = model.without_interest(averaged=averaged)
    return model, criterion
