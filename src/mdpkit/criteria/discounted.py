"""The expected discounted sum of payoffs, for ever or until the process ends."""

import math

from mdpkit.bellman.capabilities import Limits
from mdpkit.bellman.certificate import Certificate, certify
from mdpkit.bellman.operator import Backup, Notes, Operator
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.choice import Storage
from mdpkit.criteria.criterion import Endless
from mdpkit.methods.certifier import Certifier, Enclosure
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method
from mdpkit.model.enumerated import Enumerated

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
        return DiscountedCertifier(storage.operator(mdp, rule, notes))


class DiscountedCertifier(Certifier):
    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.gap = 1 - operator.discount

    def certify(self, backup: Backup, goal: Goal) -> Certificate:
        return certify(backup, self.operator.discount, self.operator.has_terminals)

    def near_rounding(self, certificate: Certificate, goal: Goal) -> bool:
        return certificate.error_bound * self.gap < _NEAR_FLOOR * goal.floor

    def enclosure(self, certificate: Certificate) -> Enclosure:
        value = self.operator.to_numpy(certificate.backup.value)
        return Enclosure(value, value, value, certificate.offset, certificate.error_bound)
