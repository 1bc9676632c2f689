"""A plan in the native file, which cannot hold a `Model` or the user's features and baselines, since those are code."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, cast

import numpy as np

from mdpkit.compiler.remembered import remembering
from mdpkit.compiler.thinning import walkable
from mdpkit.criteria.timed import timed
from mdpkit.errors import ModelError
from mdpkit.features.builders import FeaturesLike
from mdpkit.features.neural import Network
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, canonical_text, plain
from mdpkit.model.lattice import subset
from mdpkit.model.mdp import MDP
from mdpkit.model.outline import Outline
from mdpkit.model.sampler import Sampler
from mdpkit.native.archive import Archive
from mdpkit.native.packing import Fields, pack_labels, pack_outline, unpack_labels, unpack_outline
from mdpkit.native.results import pack_policy, unpack_policy
from mdpkit.planning import sampler
from mdpkit.planning.features import Recipe
from mdpkit.planning.greedy import Compiled, Greedy, Table
from mdpkit.planning.plan import RANDOM, Plan, Tried, Verdict
from mdpkit.planning.stand_ins import StandIns
from mdpkit.policy.base import Policy
from mdpkit.policy.reading import read_policy
from mdpkit.results.result import ListedResult, Listing
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.lanes import WIDTH

_CHECKED_STATES = 20  # in which a model and its features must agree with the file


def pack(plan: Plan) -> Fields:
    values, stand_ins = plan.values, StandIns()
    fields = {"verdict": dataclasses.asdict(plan.verdict), "level": plan.level}
    fields |= pack_labels(stand_ins.replacing(plan.visited), "visited")
    if isinstance(values, ListedResult):
        listing = _relabelled(values, stand_ins.replacing)
        fields |= pack_outline(listing.mdp, listing.table.actions) | pack_policy(listing.table)
        fields["value"] = values.warm_start().values_for(plan.visited, "states")
    else:
        assert values is not None
        fields |= values.recipe._asdict() | {"weights": values.weights, "offset": values.offset}
        del fields["network"]
        if network := values.recipe.network:
            fields |= {f"network_{name}": array for name, array in network._asdict().items()}
        fields |= {"inner_discount": values.model.discount, "fingerprint": _fingerprint(values, plan.visited)}
        fields["actions_by_name"] = True
        fields |= pack_labels(stand_ins.replacing(values.architecture.extremes), "extremes")
        if table := values.table:
            fields |= pack_labels(stand_ins.replacing(table.states), "table_states")
            fields |= pack_labels(stand_ins.replacing(table.actions), "table_actions")
            fields |= {"table_values": table.values, "table_codes": table.codes}
    return fields | {"classes": list(stand_ins.classes)}


def _relabelled(result: ListedResult, relabel: Callable[[Labels], Labels]) -> Listing:
    states, actions = relabel(result.mdp.state_labels), relabel(result.table.actions)
    outline = dataclasses.replace(Outline.of(result.mdp, actions), state_labels=states)
    return Listing(outline, result.value, dataclasses.replace(result.table, states=states, actions=actions))


def _fingerprint(policy: Greedy, states: Labels, *, by_name: bool = True) -> Floats:
    """The features' values in a few states, and the rewards of their actions.

    Actions come in order of their names, since those from a set have no order of their own.
    """
    few = subset(states, np.arange(min(len(states), _CHECKED_STATES)))
    figures = []
    for state in few.listed(np.arange(len(few))):
        branches = policy.architecture.branches(state)
        if by_name:
            branches.sort(key=lambda branch: canonical_text(plain(branch.action)))
        figures += [(branch.reward, max(branch.probabilities)) for branch in branches]
    return np.concatenate([policy.with_table(None).values(few), np.ravel(figures)])


class SavedPlan(Plan):
    """A `Plan` from a file. It acts once `restore` has given it its model; or at once, if it is an exact solution
    whose labels hold no enums or dataclasses."""

    _public: ClassVar[tuple[str, ...]] = ("restore",)

    def __init__(self, archive: Archive) -> None:
        own = archive["verdict"]
        baselines = {name: (score, margin) for name, (score, margin) in own["baselines"].items()}
        verdict = Verdict(**own | {"baselines": baselines, "tried": list(map(Tried._make, own["tried"]))})
        visited, level = unpack_labels(archive, "visited", "state"), float(archive["level"])
        self._fields = archive.fields()
        self._classes: list[str] = self._fields.get("classes", [])
        if "policy" in archive:
            mdp = unpack_outline(archive)
            listing = Listing(mdp, archive.array("value", "f", mdp.n_states), unpack_policy(archive, mdp))
            super().__init__(verdict, visited, None if self._classes else listing.bare(), listing, level)
            return
        super().__init__(verdict, visited, None, None, level)
        widths = {"edges": 3, "own_edges": 3, "modes": -1, "places": -1}
        tables: dict[str, Any] = {
            name: archive.array(name, "f", -1, width) for name, width in widths.items() if name in archive
        }
        hinges = archive.array("hinges", "f", -1, -1)
        tables["network"] = _unpack_network(archive) if "network_weights" in archive else None
        self._recipe = Recipe(archive["given"], archive["degree"], hinges, archive["embedded"], **tables)
        self._extremes = unpack_labels(archive, "extremes", "state")
        self._table = _unpack_table(archive) if "table_states" in archive else None

    def restore(self, model: Model | MDP | Sampler, features: "FeaturesLike | None" = None) -> Plan:
        """The whole plan, given the model that it was made for, and any features of yours. Both are checked."""
        if self.acting is not None:
            return self
        source = sampler.planning_model(model) if isinstance(model, Sampler) else check_model(model, undiscounted=True)
        originals = self._originals(source)
        visited = originals(self.visited)
        if isinstance(self.values, ListedResult):
            listing = _relabelled(self.values, originals)
            return Plan(self.verdict, visited, listing.bare(), listing, self.level)
        if not isinstance(source, Model):
            raise ModelError("This plan was made for a Model. Give that, and not a stored model.")
        if self.verdict.winner in self.verdict.baselines:
            raise ModelError(f"This plan's policy is your baseline {self.verdict.winner!r}, which is code. Use that.")
        if self._recipe.given and features is None:
            raise ModelError("This plan was made with features of yours. Call .restore(model, features).")
        source = timed(source, self.criterion, None)[0].stepwise() if source.clock else source
        values = self._greedy(cast(Model, source), features, originals)
        policy = read_policy("uniform", source) if self.verdict.winner == RANDOM else values
        return Plan(self.verdict, visited, policy, values, self.level)

    def _originals(self, model: Model | MDP) -> Callable[[Labels], Labels]:
        if not self._classes:
            return lambda labels: labels
        stand_ins = StandIns.met_in(model)
        for name in sorted(set(self._classes) - set(stand_ins.classes)):
            raise ModelError(f"This plan's labels have the class {name}, which this model does not show. Give its own.")
        return stand_ins.originals

    def _greedy(self, model: Model, features: Any, originals: Callable[[Labels], Labels]) -> Greedy:
        saved, table = self._fields, self._table
        table = table and table._replace(states=originals(table.states), actions=originals(table.actions))
        alike = model.sense == self.sense and (
            self.criterion != "discounted" or model.discount == self.verdict.discount
        )
        planning = walkable(model).replace(discount=saved["inner_discount"])
        planning = remembering(planning) if self._recipe.embedded else planning
        architecture = Compiled(planning, self._recipe.features(features), originals(self._extremes))
        if alike and len(architecture.basis) == len(saved["weights"]):
            policy = Greedy(architecture, self._recipe, saved["weights"], saved["offset"], table)
            found = _fingerprint(policy, originals(self.visited), by_name="actions_by_name" in saved)
            wanted = saved["fingerprint"]
            if found.shape == wanted.shape and np.allclose(found, wanted, rtol=1e-6, atol=1e-9 * np.abs(wanted).max()):
                return policy
        raise ModelError("This plan was made for another model, or with other features. Restore it with its own.")

    def for_model(self, model: Model | MDP) -> Policy:
        return self.restore(model).bare()

    def packed(self) -> Fields:
        return self._fields


def _unpack_network(archive: Archive) -> Network:
    weights, parts = archive.array("network_weights", "f", -1, WIDTH), archive.array("network_parts", "f", -1, 4)
    return Network(weights, parts, archive.array("network_cuts", "f", -1)).copy()


def _unpack_table(archive: Archive) -> Table:
    states, actions = unpack_labels(archive, "table_states", "state"), unpack_labels(archive, "table_actions", "action")
    codes = archive.array("table_codes", "iu", len(states))
    if len(codes) and not 0 <= codes.min() <= codes.max() < len(actions):
        raise ValueError("an action is out of range")
    return Table(states, archive.array("table_values", "f", len(states)), actions, codes)
