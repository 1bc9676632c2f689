"""The expected plain sum of payoffs until the process ends."""

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.operator import Notes
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.choice import Storage
from mdpkit.criteria.criterion import Endless
from mdpkit.criteria.total_bounds import TotalCertifier
from mdpkit.methods.certifier import Certifier
from mdpkit.methods.method import Method
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.mdp import MDP


class Total(Endless):
    name = "total"
    limits = Limits("a discount of 1", frozenset({Capability.CONTRACTION}))
    needs = frozenset({Capability.MAXIMUM, Capability.STORED_ROWS, Capability.WHOLE_MODEL})  # to find the cycles
    discounts = False

    def certifier(
        self, mdp: Enumerated, rule: Rule | None, method: Method, storage: Storage, notes: Notes | None
    ) -> Certifier:
        assert isinstance(mdp, MDP)
        return TotalCertifier(self.applied(mdp), storage, notes)
