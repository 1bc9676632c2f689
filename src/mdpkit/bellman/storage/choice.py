"""Choose where a model's transitions live, and the operator that goes with that."""

import dataclasses
from typing import ClassVar, Literal

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.operator import Notes, Operator
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.distributed.parts import Part, part_of
from mdpkit.bellman.storage.factored import FactoredOperator
from mdpkit.bellman.storage.gpu.worth import suits_a_gpu
from mdpkit.bellman.storage.implicit.operator import ImplicitOperator, ImplicitRuleOperator
from mdpkit.bellman.storage.stored.operator import StoredOperator, StoredRuleOperator
from mdpkit.compiler.factored import Factored
from mdpkit.compiler.implicit import Implicit, enumerated
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.runtime.team import Team

DeviceName = Literal["cpu", "cuda", "auto"]

_MATRIX_FREE = Limits("store=False", frozenset({Capability.STORED_ROWS}), "Leave out store=False.")
_DISTRIBUTED = Limits("several ranks", frozenset({Capability.WHOLE_MODEL}), "Run it without MPI.")
ON_DEVICE = Limits(
    'device="cuda"', frozenset({Capability.CPU, Capability.STORED_ROWS, Capability.GRAPH_SEARCH}), "Leave out device=."
)


@dataclasses.dataclass(frozen=True)
class Storage:
    """The user's wishes about where the work is done."""

    threads: int | None = None
    team: Team = dataclasses.field(default_factory=Team)
    store: bool | None = None
    max_states: int | None = None

    device: ClassVar[str] = "cpu"

    def on(self, device: DeviceName) -> "Storage":
        """The same wishes for a device. "auto" stays on the CPU until `gpu_should_win` has been asked."""
        if device not in ("cpu", "cuda", "auto"):
            raise ValueError(f'device must be "cpu", "cuda" or "auto"; got {device!r}.')
        if device != "cuda":
            return self
        from mdpkit.bellman.storage.gpu.storage import DeviceStorage  # loads the compiler

        return DeviceStorage(**vars(self))

    def gpu_should_win(self, model: object, needs: frozenset[Capability]) -> bool:
        if not isinstance(model, Model | MDP) or self._shares_out(model) or needs & ON_DEVICE.lacks:
            return False
        return not (self.store and isinstance(model, Model)) and suits_a_gpu(model)

    def limits(self, model: Model | MDP | Part) -> list[Limits]:
        limits = [_MATRIX_FREE] if self.store is False else []
        if self._shares_out(model):
            if limits:
                raise ValueError(f"store=False needs {Capability.WHOLE_MODEL.value}. {_DISTRIBUTED.remedy}")
            return [_DISTRIBUTED]
        return limits

    def offers(self, model: MDP, capability: Capability) -> bool:
        return not any(capability in limits.lacks for limits in self.limits(model))

    def listed(self, model: Model | MDP | Part, needs: frozenset[Capability]) -> Enumerated:
        """The model with its states listed, in a storage that has what is needed."""
        if isinstance(model, Part) or self._shares_out(model):
            return part_of(model, self.team, self.max_states, self.threads)
        if isinstance(model, MDP):
            return model
        return enumerated(model, Capability.STORED_ROWS in needs or self.store, self.max_states, self.threads)

    def operator(self, model: Enumerated, rule: Rule | None = None, notes: Notes | None = None) -> Operator:
        if isinstance(model, Part):
            from mdpkit.bellman.storage.distributed.operator import DistributedOperator  # needs mpi4py

            return DistributedOperator(model, rule, self.team, self.threads)
        if isinstance(model, Factored):
            return FactoredOperator(model, self.threads)
        if isinstance(model, Implicit):
            if rule is None:
                return ImplicitOperator(model, self.threads)
            return ImplicitRuleOperator(model, rule, self.threads)
        assert isinstance(model, MDP)
        if rule is None:
            return StoredOperator(model, self.threads, notes)
        return StoredRuleOperator(model, rule, self.threads)

    def _shares_out(self, model: Model | MDP | Part) -> bool:
        return self.team.size > 1 or isinstance(model, Part)
