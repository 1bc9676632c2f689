"""A model whose payoffs are linear in unknown parameters."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np

from mdpkit.compiler.tabulate import tabulate
from mdpkit.errors import ModelError
from mdpkit.estimation.design import Design, design
from mdpkit.exact.solve import solve
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.labels import listing
from mdpkit.model.matching import same_labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import payoff_name
from mdpkit.results.solution import Solution
from mdpkit.runtime.jit import Floats


@dataclasses.dataclass(frozen=True)
class Specification:
    """Payoffs that are linear in the parameters, and the logit choices that follow from them."""

    model: Model | MDP
    mdp: MDP
    features: Any
    design: Design
    temperature: float
    limits: dict[str, Any]
    """Arguments of `tabulate`."""

    @classmethod
    def of(
        cls, model: Model | MDP, features: Any, names: Any, temperature: float, limits: dict[str, Any]
    ) -> "Specification":
        mdp = tabulate(model, **limits) if isinstance(model, Model) else model
        if not mdp.n_pairs:
            raise ModelError("Every state of the model is terminal, so there is no choice to explain. Add actions.")
        extra = model.extra if isinstance(model, Model) else ()
        return cls(model, mdp, features, design(features, mdp, extra, names), temperature, limits)

    def at(self, theta: Floats) -> MDP:
        payoffs: dict[str, Any] = {f"{payoff_name(self.mdp.sense)}s": self.mdp.payoffs + self.design.matrix @ theta}
        return self.mdp.replace(**payoffs, by="pair")

    def solution_of(self, mdp: MDP) -> Solution:
        return solve(mdp, temperature=self.temperature, threads=self.limits["threads"])

    def vector(self, given: Any, default: Floats, argument: str) -> Floats:
        """θ from {name: value}, with the default for those left out; or from a value for each parameter."""
        names = self.design.names
        if not hasattr(given, "keys"):
            if np.shape(given) != (len(names),):
                raise ModelError(f"{argument} is {given!r}. Give a number for each of {listing(names)}, or a dict.")
            given = dict(zip(names, given, strict=True))
        theta = default.copy()
        for name, value in dict(given).items():
            if name not in names:
                raise ModelError(f"{argument} has no parameter {name!r}. Choose from {listing(names)}.")
            if not (isinstance(value, numbers.Real) and math.isfinite(value)):
                raise ModelError(f"{argument} gives {name!r} the value {value!r}. Give a finite number.")
            theta[names.index(name)] = value
        return theta

    def moved(self, model: Model | MDP, changes: dict[str, Any]) -> "Specification":
        """The same features in another model, with some of its settings changed."""
        old = self.design
        try:
            model = check_model(model.replace(**changes))
        except (ModelError, TypeError) as error:
            raise ModelError(f"{str(error).rstrip('.')}. The estimated parameters are {listing(old.names)}.") from None
        if model.sense != self.model.sense:
            raise ModelError(f"The estimates are of {payoff_name(self.model.sense)}s. Give a model that has those too.")
        new = Specification.of(model, self.features, None, self.temperature, self.limits)
        if old.by_position and not _same_pairs(self.mdp, new.mdp):
            raise ModelError("The features are arrays for other states or actions. Estimate with functions instead.")
        # A function's dicts may have their keys in another order here, or lack some.
        if unknown := [key for key in new.design.keys if key not in old.keys]:
            raise ModelError(f"This model has the feature {unknown[0]!r}, which was not estimated. Leave it out.")
        matrix = np.zeros((new.mdp.n_pairs, len(old.keys)))
        matrix[:, list(map(old.keys.index, new.design.keys))] = new.design.matrix
        return dataclasses.replace(new, design=old._replace(matrix=matrix))


def _same_pairs(one: MDP, other: MDP) -> bool:
    same_states = same_labels(one.state_labels, other.state_labels) and np.array_equal(one.first_pair, other.first_pair)
    return same_states and np.array_equal(one.pair_actions, other.pair_actions)
