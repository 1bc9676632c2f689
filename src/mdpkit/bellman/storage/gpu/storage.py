"""The storage that `device="cuda"` selects."""

import dataclasses

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.operator import Notes, Operator
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.choice import ON_DEVICE, Storage
from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.bellman.storage.gpu.operator import DeviceOperator, DeviceRuleOperator, require_device_room
from mdpkit.compiler.gpu.survey import surveyed_on_device
from mdpkit.compiler.states import check_grid_fits
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.runtime.memory import available_memory


@dataclasses.dataclass(frozen=True)
class DeviceStorage(Storage):
    """A `Model`'s transitions are recomputed unless `store` is true: on a GPU that is quicker than reading them."""

    device = "cuda"

    def limits(self, model: Model | MDP | Part) -> list[Limits]:
        if self._shares_out(model):
            raise ValueError('device="cuda" needs the whole model in one process. Run it without MPI.')
        return [ON_DEVICE]

    def listed(self, model: Model | MDP | Part, needs: frozenset[Capability]) -> Enumerated:
        require_device_room(model.grid_size() if isinstance(model, Model) and model.grid is not None else 0)
        if self.store or not isinstance(model, Model):
            return super().listed(model, needs)
        check_grid_fits(model, available_memory())
        return surveyed_on_device(model, self.max_states, self.threads)

    def operator(self, model: Enumerated, rule: Rule | None = None, notes: Notes | None = None) -> Operator:
        return DeviceOperator(model) if rule is None else DeviceRuleOperator(model, rule)
