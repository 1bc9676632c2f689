"""What `estimate` returns."""

import dataclasses
import numbers
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.special import stdtr, stdtrit

from mdpkit.estimation.specification import Specification
from mdpkit.model.arguments import check_model
from mdpkit.model.display import Tabular
from mdpkit.model.functions import Model
from mdpkit.model.labels import frame_of, joined_columns, label_array
from mdpkit.model.mdp import MDP
from mdpkit.policy.base import Policy
from mdpkit.results.result import ListedResult
from mdpkit.results.solution import Solution
from mdpkit.runtime.jit import Array, Floats

if TYPE_CHECKING:
    import polars as pl


@dataclasses.dataclass(eq=False, repr=False)
class Estimation(ListedResult, Tabular):
    """Maximum-likelihood estimates of a payoff's parameters. As a policy, it makes the fitted choices.

    Attributes:
        coefficients: θ, in the order of `names`.
        covariance: That of the coefficients.
        log_likelihood: That of the observed actions, given their states.
        n_observations: The number of decisions, or the sum of their weights.
        n_dropped: The number of rows that were left out for a missing cell.
        errors: How the covariance was found: "outer", "hessian", "sandwich" or "clustered".
        confidence: That of the intervals in the summary.
        iterations: Those of the optimiser.
    """

    _public: ClassVar[tuple[str, ...]] = (
        *("choices", "coefficients", "confidence", "counterfactual", "covariance", "errors", "intervals", "iterations"),
        *("log_likelihood", "n_dropped", "n_observations", "names", "parameters", "solution", "standard_errors"),
    )

    coefficients: Floats
    covariance: Floats
    log_likelihood: float
    n_observations: float
    n_dropped: int
    errors: str
    confidence: float
    iterations: int
    specification: Specification
    degrees_of_freedom: float
    counts: Floats
    """By pair, as is the next."""
    probabilities: Floats

    @property
    def names(self) -> list[str]:
        """Those of the parameters."""
        return list(self.specification.design.names)

    @property
    def parameters(self) -> dict[str, float]:
        """The coefficients by name."""
        return dict(zip(self.names, self.coefficients.tolist(), strict=True))

    @property
    def standard_errors(self) -> Floats:
        """Those of the coefficients."""
        errors: Floats = np.sqrt(np.diag(self.covariance))
        return errors

    def intervals(self, confidence: float | None = None) -> Floats:
        """A row of (low, high) for each coefficient, at this `confidence` or else at that of the summary."""
        level = self.confidence if confidence is None else checked_confidence(confidence)
        margin = stdtrit(self.degrees_of_freedom, (1 + level) / 2) * self.standard_errors
        return np.column_stack([self.coefficients - margin, self.coefficients + margin])

    @cached_property
    def mdp(self) -> MDP:  # type: ignore[override]
        """The stored model, with the estimated payoffs."""
        return self.specification.at(self.coefficients)

    @cached_property
    def solution(self) -> Solution:
        """The logit solution of `mdp`, with its bounds."""
        return self.specification.solution_of(self.mdp)

    def counterfactual(
        self, parameters: Mapping[str, float] | None = None, *, model: Model | MDP | None = None, **changes: Any
    ) -> Solution:
        """The logit solution of a changed world. Its `mdp` is that world, for `simulate` and its kin.

        Args:
            parameters: New values for some of the estimated parameters, by name.
            model: Another model, to which the estimated part of the payoff is added.
            **changes: Other settings of the model, as its `replace` takes them, or more of the parameters.

        Example:
            >>> data = {"mileage": [0, 0, 0, 40, 40], "action": [0, 0, 1, 0, 1]}
            >>> fit = mk.estimate(mk.gallery.bus(), data, mk.gallery.bus_features)
            >>> fit.counterfactual(replacement=3.0).action(40)[1] < fit.action(40)[1]
            True
        """
        world = self.specification
        named = {name: changes.pop(name) for name in self.names if name in changes}
        theta = world.vector(dict(parameters or {}) | named, self.coefficients, "The counterfactual")
        if model is not None or changes:
            world = world.moved(world.model if model is None else check_model(model), changes)
        return world.solution_of(world.at(theta))

    def choices(self) -> "pl.DataFrame":
        """A frame with a row for each action of each observed state: its count, and its observed and fitted shares."""
        mdp = self.specification.mdp
        state = mdp.state_codes()
        totals = np.bincount(state, self.counts)[state]
        pairs = np.flatnonzero(totals)
        counts = self.counts[pairs]
        figures = {"count": counts, "observed": counts / totals[pairs], "fitted": self.probabilities[pairs]}
        actions = mdp.action_labels.columns(mdp.action_code[pairs])
        return frame_of(joined_columns(mdp.state_labels.columns(state[pairs]), actions, figures))

    def to_frame(self) -> "pl.DataFrame":
        """The summary: each parameter's estimate, standard error, z statistic, p-value and confidence interval."""
        return frame_of(self._summary())

    def _summary(self) -> dict[str, Array]:
        z = self.coefficients / self.standard_errors
        low, high = self.intervals().T
        return {
            "parameter": label_array(self.names),
            "estimate": self.coefficients,
            "standard_error": self.standard_errors,
            "z": z,
            "p_value": 2 * stdtr(self.degrees_of_freedom, -np.abs(z)),
            "low": low,
            "high": high,
        }

    def head(self) -> tuple[dict[str, Array], int]:
        columns = self._summary()
        digits = dict.fromkeys(("estimate", "standard_error", "low", "high"), ".6g") | {"z": ".2f", "p_value": ".2g"}
        rounded = {name: np.array([float(format(x, digits[name])) for x in columns[name]]) for name in digits}
        return columns | rounded, len(self.coefficients)

    def __repr__(self) -> str:
        dropped = f" ({self.n_dropped:,} rows dropped)" if self.n_dropped else ""
        return (
            f"<Estimation: {self.n_observations:,.10g} decisions{dropped}, log-likelihood {self.log_likelihood:.4f}; "
            f"{self.errors} errors, {100 * self.confidence:g}% intervals>"
        )

    @property
    def value(self) -> Floats:
        """The logit value of each of `states`."""
        return self.solution.value

    def bare(self) -> Policy:
        return self.solution.bare()

    def _pickled(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def checked_confidence(confidence: Any) -> float:
    if not (isinstance(confidence, numbers.Real) and 0 < float(confidence) < 1):
        raise ValueError(f"confidence must be between 0 and 1, such as 0.95; got {confidence!r}.")
    return float(confidence)
