"""The expected discounted sum of payoffs, for ever or until the process ends."""

import math

import numpy as np

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.certificate import Certificate, certify
from mdpkit.bellman.operator import Backup, Notes, Operator
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.choice import Storage
from mdpkit.bellman.storage.stored.topological import small_components
from mdpkit.criteria.criterion import Endless
from mdpkit.criteria.piecewise import Pauses, Piecewise
from mdpkit.criteria.qualitative import Settled, sign_of
from mdpkit.methods.auto import adaptive
from mdpkit.methods.certifier import Certifier, Enclosure
from mdpkit.methods.goal import DEFAULT_TOL, Goal
from mdpkit.methods.method import Backups, Method
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.mdp import MDP
from mdpkit.model.strong import Decomposition
from mdpkit.model.transforms.restrict import Restricted

_NEGLIGIBLE = 1e-6  # the discount at which a simulated run stops by default
_NEAR_FLOOR = 4  # residuals within this many times rounding's floor may be stuck there; it decides only when to give up


class Discounted(Endless):
    name = "discounted"
    limits = Limits("a discount below 1")

    def check(self, discount: float) -> None:
        if discount == 1:
            raise ValueError(
                "The discounted criterion needs a discount below 1, but the model's is 1. Give another with discount=."
            )

    def run_length(self, discount: float) -> int:
        return math.ceil(math.log(_NEGLIGIBLE, discount)) if discount else 1

    def certifier(
        self, mdp: Enumerated, rule: Rule | None, method: Method, storage: Storage, notes: Notes | None
    ) -> Certifier:
        if rule is not None or not isinstance(mdp, MDP) or not storage.offers(mdp, Capability.GRAPH_SEARCH):
            return DiscountedCertifier(storage.operator(mdp, rule, notes))
        if method.decomposes and (parts := small_components(mdp)):
            return _ByComponents(mdp, storage, parts)
        return _StoredCertifier(mdp, storage, notes)


class DiscountedCertifier(Certifier):
    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.gap = 1 - operator.discount

    def certify(self, backup: Backup, goal: Goal) -> Certificate:
        return certify(backup, self.operator.discount, self.operator.has_terminals)

    def near_rounding(self, certificate: Certificate, goal: Goal) -> bool:
        return certificate.error_bound * self.gap < _NEAR_FLOOR * goal.floor

    def enclosure(self, certificate: Certificate) -> Enclosure:
        self.operator.audit()
        value = self.operator.to_numpy(certificate.backup.value)
        return Enclosure(value, value, value, certificate.offset, certificate.error_bound)


class _StoredCertifier(DiscountedCertifier):
    def __init__(self, mdp: MDP, storage: Storage, notes: Notes | None) -> None:
        super().__init__(storage.operator(mdp, None, notes))
        self._mdp, self._storage = mdp, storage

    def finer(self, certificate: Certificate, goal: Goal) -> Certifier | None:
        extent, offset = certificate.backup.extent, certificate.offset
        small = min(certificate.error_bound / DEFAULT_TOL, 1) + offset.largest
        if goal.tol or abs(extent.nearest_zero) >= small or min(-extent.low, extent.high) > offset.largest:
            return None
        value = self.operator.to_numpy(certificate.backup.value)
        if not (np.abs(value) < small)[~self._mdp.terminal].any() or not sign_of(self._mdp):
            return None
        finer = _Refining(self._mdp, self._storage, self, certificate)
        return finer if finer.is_loose(goal) else None


class _InPieces(Piecewise):
    def __init__(self, mdp: MDP, storage: Storage) -> None:
        super().__init__(mdp, None)
        self._storage = storage

    def _iterative(self, mdp: MDP, notes: Notes | None) -> Certifier:
        return DiscountedCertifier(self._storage.operator(mdp, None, notes))


class _Refining(_InPieces):
    """Goes on from a solve of the whole model."""

    def __init__(self, mdp: MDP, storage: Storage, first: Certifier, certificate: Certificate) -> None:
        super().__init__(mdp, storage)
        self._first, self._latest = first, first.operator.to_numpy(certificate.backup.value)
        self._bounds[:, 0], self._bounds[:, 1] = first.enclosure(certificate).bounds(mdp.terminal)
        self._choice[:], self._open = first.choices(certificate), None

    def _iterative(self, mdp: MDP, notes: Notes | None) -> Certifier:
        return DiscountedCertifier(self._first.operator) if mdp is self._mdp else super()._iterative(mdp, notes)

    def _solve(self, method: Backups, goal: Goal) -> Pauses:
        # Where two pieces meet, their errors show in Tv - v. This keeps that as small as the tolerance needs.
        whole = Restricted(self._mdp, None, self._bounds, self._sign)
        yield from self._iterate(whole, adaptive, self._latest, goal.part(self._first.gap / 2))
        yield from self._refine(goal)


class _ByComponents(_InPieces):
    def __init__(self, mdp: MDP, storage: Storage, parts: Decomposition) -> None:
        super().__init__(mdp, storage)
        self._parts = parts

    def _solve(self, method: Backups, goal: Goal) -> Pauses:
        if not (yield from self._in_order(self._parts, method, goal)):
            yield from self._as_a_whole(self._collapsed, Settled(self._mdp), method, goal)
        else:
            yield from self._refine(goal)
