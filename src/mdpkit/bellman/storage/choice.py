"""Choose the operator for a model."""

from mdpkit.bellman.operator import Notes, Operator
from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.bellman.storage.implicit.operator import ImplicitOperator
from mdpkit.bellman.storage.stored.operator import StoredOperator
from mdpkit.compiler.implicit import Implicit
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.mdp import MDP
from mdpkit.runtime.team import Team


def operator_of(
    model: Enumerated, threads: int | None, notes: Notes | None = None, team: Team | None = None
) -> Operator:
    if isinstance(model, Part):
        from mdpkit.bellman.storage.distributed.operator import DistributedOperator  # needs mpi4py

        assert team is not None
        return DistributedOperator(model, team, threads)
    if isinstance(model, Implicit):
        return ImplicitOperator(model, threads)
    assert isinstance(model, MDP)
    return StoredOperator(model, threads, notes)
