"""The expected plain sum of payoffs until the process ends."""

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.operator import Notes
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.choice import Storage
from mdpkit.bellman.storage.stored.topological import FEW_CYCLIC, Topological, largest_component, relative_rounding
from mdpkit.compiler.factored import Factored
from mdpkit.compiler.implicit import Implicit
from mdpkit.compiler.unfolding import unfolded
from mdpkit.criteria.criterion import Endless
from mdpkit.criteria.piecewise import Attempt, Pauses, Piecewise
from mdpkit.criteria.qualitative import settle_total
from mdpkit.criteria.total_bounds import TotalCertifier
from mdpkit.methods.certifier import Certifier
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Backups, Method
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.strong import Decomposition, decomposed


class Total(Endless):
    name = "total"
    limits = Limits("a discount of 1", frozenset({Capability.CONTRACTION}))
    # The last three are to find the cycles.
    needs = frozenset({Capability.MAXIMUM, Capability.CPU, Capability.STORED_ROWS, Capability.WHOLE_MODEL})
    discounts = False

    def needs_for(self, model: object) -> frozenset[Capability]:
        """Chance steps are stored apart, as further states."""
        return self.needs - {Capability.STORED_ROWS} if isinstance(model, Model) and model.then else self.needs

    def solved_as(self, mdp: Enumerated) -> Enumerated:
        if isinstance(mdp, Factored):
            return unfolded(mdp)
        if not isinstance(mdp, Implicit):
            return mdp
        return unfolded(mdp) if mdp.period.stages else mdp.stored()

    def certifier(
        self, mdp: Enumerated, rule: Rule | None, method: Method, storage: Storage, notes: Notes | None
    ) -> Certifier:
        assert isinstance(mdp, MDP)
        decomposes = method.decomposes and storage.offers(mdp, Capability.GRAPH_SEARCH)
        return PiecewiseTotal(self.applied(mdp), storage, notes, decomposes=decomposes)


class PiecewiseTotal(Piecewise):
    def __init__(self, mdp: MDP, storage: Storage, notes: Notes | None, *, decomposes: bool) -> None:
        super().__init__(mdp, notes)
        self._storage, self._decomposes = storage, decomposes

    def _iterative(self, mdp: MDP, notes: Notes | None) -> Certifier:
        return TotalCertifier(mdp, self._storage, notes)

    def _solve(self, method: Backups, goal: Goal) -> Pauses:
        if self._decomposes and (yield from self._straight(goal)):
            return
        collapsed, settled = settle_total(self._original, self._storage)
        self._reset(collapsed, settled)
        parts = decomposed(self._mdp, settled.known, largest_component(self._mdp)) if self._decomposes else None
        if parts is None or not (yield from self._in_order(parts, method, goal)):
            yield from self._as_a_whole(collapsed, settled, method, goal)
        else:
            yield from self._refine(goal)
        has_choices = self._mdp.n_pairs + self._mdp.terminal.sum() > self._mdp.n_states
        if parts and len(parts.spans) and not has_choices:
            self._eliminate(parts, goal)

    def _eliminate(self, parts: Decomposition, goal: Goal) -> None:
        """The last resort for a chain whose runs are too long for any residual to prove its bounds."""
        if self._sign and not self._mdp.cancelled_reward and self.is_loose(goal):
            bounds = self._bounds.copy()
            if Topological(self._mdp, parts, bounds, self._choice).eliminate(relative_rounding(self._mdp)):
                self._bounds = bounds.clip(self._bounds[:, :1], self._bounds[:, 1:])

    def _straight(self, goal: Goal) -> Attempt:
        """Without any graph search but one for the order. Bounds that can be proven so show that none was needed."""
        mdp = self._mdp
        if mdp.must_end and mdp.sense == "max" and (mdp.reward < 0).any():
            return False  # even a cycle that loses is then worth infinity
        # With payoffs only at the end, a cycle would blur the probabilities that are exactly 1.
        most_cyclic = mdp.n_states // FEW_CYCLIC if mdp.largest_reward else 1
        parts = decomposed(mdp, largest=max(min(most_cyclic, largest_component(mdp)), 1))
        if parts is None or parts.sizes.sum() > most_cyclic or not (yield from self._in_order(parts, None, goal)):
            return False
        return not ((len(parts.spans) or goal.tol) and self.is_loose(goal))
