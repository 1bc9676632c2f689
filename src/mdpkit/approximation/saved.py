"""A fit as it comes back from a file, which cannot hold its features or a `Model`, since those are code."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mdpkit.approximation.fit import Fit, FunctionalFit, Round, StoredFit, weights_frame
from mdpkit.approximation.functional import FunctionalProblem
from mdpkit.approximation.relaxation import Relaxed
from mdpkit.approximation.stored import StoredProblem
from mdpkit.compiler.tabulate import tabulate
from mdpkit.errors import ModelError
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.native.archive import Archive
from mdpkit.native.packing import unpack_labels, unpack_outline
from mdpkit.policy.schedule import Stage
from mdpkit.runtime.jit import Array, Floats

if TYPE_CHECKING:
    import polars as pl


class SavedFit:
    """The figures of a `Fit`; for a stored model, also its `value` and `policy`. `restore` gives the rest back."""

    def __init__(self, archive: Archive) -> None:
        self.feature_names: list[str] = archive["feature_names"]
        self.coefficients: Floats = archive.array("coefficients", "f", len(self.feature_names))
        self.offset, self.objective = float(archive["offset"]), float(archive["objective"])
        self.is_bound, self.seed, self.active_rows = archive["is_bound"], archive["seed"], archive["active_rows"]
        self.duals: Floats = archive.array("duals", "f", -1)
        self.slack, rounds = float(archive["slack"]), archive.array("rounds", "f", -1).reshape(-1, len(Round._fields))
        self.rounds = [Round._make((int(number), *figures, bool(kept))) for number, *figures, kept in rounds.tolist()]
        self.relevant, self.constraint_states, added = (
            unpack_labels(archive, name, "state") for name in ("relevant", "constraint_states", "added_states")
        )
        self.added_states = added.listed(np.arange(len(added)))
        self.relevance, self._values = (
            archive.array(name, "f", len(self.relevant)) for name in ("relevance", "values")
        )
        self._stage: Stage | None = None
        self._fields = archive.fields()
        if "policy" in archive:
            self.mdp = mdp = unpack_outline(archive)
            self.value: Floats = archive.array("value", "f", mdp.n_states)
            self.chosen = mdp.chosen(archive.array("policy", "i", mdp.n_states))
            self.policy: Array = mdp.policy_array(*self.chosen)
            self._stage = Stage(mdp, self.chosen)

    def restore(self, model: Model | MDP, features: Any) -> Fit:
        """The whole fit, given the model and the features that it was made with. They are checked against it."""
        model = check_model(model)
        problem: StoredProblem | FunctionalProblem
        if isinstance(model, MDP):
            problem = StoredProblem(model, features)
        elif self._stage:
            problem = StoredProblem(tabulate(model), features, model)
        else:
            problem = FunctionalProblem(model, features, self.relevant, None)
        weights, offset, objective = (signed(x, model.sense) for x in (self.coefficients, self.offset, self.objective))
        alike = len(problem.basis) == len(weights) and np.allclose(
            signed(problem.values(self.relevant, weights, offset), model.sense),
            self._values,
            rtol=1e-6,
            atol=1e-9 * np.abs(self._values).max(),
        )
        if not alike:
            raise ModelError("These features give other values than the saved fit's. Give those that it was made with.")
        relaxed = Relaxed(weights, offset, objective, self.duals, self.added_states, self.active_rows, self.slack)
        kind = StoredFit if isinstance(problem, StoredProblem) else FunctionalFit
        fit = kind(problem, self.relevant, self.relevance, self.constraint_states, None, relaxed, self.seed)
        fit.is_bound = self.is_bound and isinstance(fit, StoredFit) and fit.shortfall() <= 0
        fit.rounds = self.rounds
        return fit

    def value_of(self, state: Any) -> float:
        position = self._stored.mdp.state_labels.position(state)
        return float(self.value[position])

    def action(self, state: Any) -> Any:
        return self._stored.action(state)

    def packed(self) -> dict[str, Any]:
        return self._fields

    def to_frame(self) -> "pl.DataFrame":
        return weights_frame(self.feature_names, self.coefficients, self.offset)

    @property
    def _stored(self) -> Stage:
        if self._stage is None:
            raise ModelError("This fit needs its model and features. Call .restore(model, features) first.")
        return self._stage

    def __repr__(self) -> str:
        return f"<SavedFit: {len(self.coefficients):,} features, objective {self.objective:.6g}>"
