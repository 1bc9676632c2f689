"""A fit as it comes back from a file, which cannot hold its features or a `Model`, since those are code."""

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mdpkit.approximation.fit import FIGURES, Fit, FunctionalFit, Round, StoredFit, weights_frame
from mdpkit.approximation.functional import FunctionalArchitecture
from mdpkit.approximation.relaxation import Relaxed
from mdpkit.approximation.stored import StoredArchitecture
from mdpkit.compiler.tabulate import tabulate
from mdpkit.errors import ModelError
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Sense, signed
from mdpkit.native.archive import Archive
from mdpkit.native.packing import unpack_labels, unpack_outline
from mdpkit.native.results import unpack_policy
from mdpkit.policy.base import Policy
from mdpkit.results.result import Listing, Result
from mdpkit.runtime.jit import Array, Floats

if TYPE_CHECKING:
    import polars as pl


class SavedFit(Result):
    """The figures of a `Fit`; for a stored model, also its `value` and `policy`. `restore` gives the rest back."""

    _public: ClassVar[tuple[str, ...]] = (*FIGURES, "added_states", "policy", "restore", "rounds", "value")
    file_kind = Fit.file_kind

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
        self._fields = archive.fields()
        self.listing: Listing | None = None
        """For a stored model."""
        if "policy" in archive:
            mdp = unpack_outline(archive)
            self.listing = Listing(mdp, archive.array("value", "f", mdp.n_states), unpack_policy(archive, mdp))

    def restore(self, model: Model | MDP, features: Any) -> Fit:
        """The whole fit, given the model and the features that it was made with. They are checked against it."""
        model = check_model(model)
        architecture: StoredArchitecture | FunctionalArchitecture
        if isinstance(model, MDP):
            architecture = StoredArchitecture(model, features)
        elif self.listing:
            architecture = StoredArchitecture(tabulate(model), features, model)
        else:
            architecture = FunctionalArchitecture(model, features, self.relevant, None)
        weights, offset, objective = (signed(x, model.sense) for x in (self.coefficients, self.offset, self.objective))
        alike = len(architecture.basis) == len(weights) and np.allclose(
            signed(architecture.values(self.relevant, weights, offset), model.sense),
            self._values,
            rtol=1e-6,
            atol=1e-9 * np.abs(self._values).max(),
        )
        if not alike:
            raise ModelError("These features give other values than the saved fit's. Give those that it was made with.")
        relaxed = Relaxed(weights, offset, objective, self.duals, self.added_states, self.active_rows, self.slack)
        kind = StoredFit if isinstance(architecture, StoredArchitecture) else FunctionalFit
        fit = kind(architecture, self.relevant, self.relevance, self.constraint_states, None, relaxed, self.seed)
        fit.is_bound = self.is_bound and isinstance(fit, StoredFit) and fit.shortfall() <= 0
        fit.rounds = self.rounds
        return fit

    @property
    def states(self) -> Array:
        return self.listing.states if self.listing else self.relevant.array

    @property
    def value(self) -> Floats:
        """The value of each of `states`."""
        return self.listing.value if self.listing else self._values

    @property
    def policy(self) -> Array:
        """For a stored model, the action of each state."""
        return self._listed.policy

    @property
    def start_value(self) -> float:
        return self._listed.start_value

    @property
    def sense(self) -> Sense:
        return self._listed.sense

    def value_of(self, state: Any) -> float:
        return self._listed.value_of(state)

    def values_for(self, states: Labels, name: str) -> Floats:
        return self._listed.values_for(states, name)

    def action(self, state: Any) -> Any:
        return self._listed.action(state)

    def bare(self) -> Policy:
        return self._listed.bare()

    def packed(self) -> dict[str, Any]:
        return self._fields

    def to_frame(self) -> "pl.DataFrame":
        return weights_frame(self.feature_names, self.coefficients, self.offset)

    @property
    def _listed(self) -> Listing:
        if self.listing is None:
            raise ModelError("This fit needs its model and features. Call .restore(model, features) first.")
        return self.listing

    def __repr__(self) -> str:
        return f"<SavedFit: {len(self.coefficients):,} features, objective {self.objective:.6g}>"
