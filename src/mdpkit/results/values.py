"""Values by state, in the forms that users give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mdpkit.errors import ModelError, blaming
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.matching import in_order
from mdpkit.model.rows import as_floats
from mdpkit.model.terms import LARGEST_PAYOFF, signed
from mdpkit.results.solution import Evaluation
from mdpkit.runtime.jit import Floats


def start_values(mdp: Enumerated, initial: Any) -> Floats | None:
    if isinstance(initial, Evaluation) and initial.criterion == "average":
        initial = initial.bias
    return values_by_state(mdp, initial, "initial")


def values_by_state(mdp: Enumerated, given: Any, name: str) -> Floats | None:
    """From a number, an array, a result, a function of the state, or a dict that leaves out the zeros."""
    if given is None:
        return None
    labels = mdp.state_labels
    given = in_order(given, labels, name)
    if isinstance(given, Mapping):
        values = np.zeros(mdp.n_states)
        values[list(map(labels.position, given))] = as_floats(list(given.values()), name)
    elif callable(given):
        with blaming(f"In {name}"):
            values = as_floats(list(map(given, labels.listed(np.arange(mdp.n_states)))), name)
    else:
        values = as_floats(given.value if isinstance(given, Evaluation) else given, name)
    if values.shape not in ((), (mdp.n_states,)):
        raise ModelError(f"{name} has shape {values.shape}. Give a value for each of the {mdp.n_states:,} states.")
    values = np.broadcast_to(values, mdp.n_states)
    for state in np.flatnonzero(~(np.abs(values) <= 1e10 * LARGEST_PAYOFF)):
        raise ModelError(f"{name} is {values[state]} in state {labels[state]!r}. Give a finite number.")
    start: Floats = signed(values, mdp.sense)
    return start
