"""What every criterion says about itself. `solve`, `evaluate` and `simulate` all go by this."""

import abc
from typing import ClassVar, TypeVar

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.operator import Notes
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.choice import Storage
from mdpkit.methods.certifier import Certifier
from mdpkit.methods.method import Method
from mdpkit.model.enumerated import Enumerated
from mdpkit.runtime.jit import Floats

Listed = TypeVar("Listed", bound=Enumerated)

LONG_RUN = 10_000
"""The steps of a simulated run by default, where no discount ends it."""


class Criterion(abc.ABC):
    name: ClassVar[str]
    limits: ClassVar[Limits]
    needs: ClassVar[frozenset[Capability]] = frozenset()
    horizon: int | None = None
    discounts = True
    """Whether payoffs are discounted, at the model's own discount."""

    def check(self, discount: float) -> None:  # noqa: B027
        """Refuse a model with this discount, if need be."""

    def needs_for(self, model: object) -> frozenset[Capability]:
        """What the storage of this model must have."""
        return self.needs

    def applied(self, mdp: Listed) -> Listed:
        """The model with the discount that this criterion uses."""
        return mdp if self.discounts or mdp.discount == 1 else mdp.undiscounted()

    def run_length(self, discount: float) -> int:
        """The steps of a simulated run by default."""
        return LONG_RUN

    def scores(self, returns: Floats, averages: Floats) -> Floats:
        """What counts of each simulated run, given its sum of payoffs and its payoff per step."""
        return returns


class Endless(Criterion):
    """One without a last step, which is solved by iterating until a certificate is tight enough."""

    def solved_as(self, mdp: Enumerated) -> Enumerated:
        """The model to give its certifier. That may have further states, after this one's."""
        return mdp

    @abc.abstractmethod
    def certifier(
        self, mdp: Enumerated, rule: Rule | None, method: Method, storage: Storage, notes: Notes | None
    ) -> Certifier: ...
