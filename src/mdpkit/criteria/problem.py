"""A model, a criterion and a backup rule, checked once against each other."""

import dataclasses
import numbers
from typing import Any, Literal

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.storage.choice import Storage
from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.criteria.average import Average
from mdpkit.criteria.criterion import Criterion
from mdpkit.criteria.discounted import Discounted
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.total import Total
from mdpkit.methods.method import Method
from mdpkit.methods.registry import METHODS
from mdpkit.model.arguments import check_setting
from mdpkit.model.clock import NO_LOGIT
from mdpkit.model.functions import Model
from mdpkit.model.matching import ByState, StateValues
from mdpkit.model.mdp import MDP
from mdpkit.model.timeline import Timeline

CriterionName = Literal["discounted", "total", "average"]

CRITERIA: dict[str, Criterion] = {criterion.name: criterion for criterion in (Discounted(), Total(), Average())}


def criterion_of(
    discount: float,
    name: str | None = None,
    horizon: int | None = None,
    terminal_values: ByState | None = None,
    inherited: Criterion | None = None,
) -> Criterion:
    """From the arguments of `solve`, `evaluate` and `simulate`, for a model with this discount.

    `inherited` is the criterion of a result that was given as the policy. It holds where the arguments are silent.
    """
    check_setting("horizon", horizon, numbers.Integral, 0, "a whole number from 0 up")
    if name is not None and not (isinstance(name, str) and name in CRITERIA):
        raise ValueError(f'criterion must be "discounted", "total" or "average"; got {name!r}.')
    criterion = CRITERIA[name or ("total" if discount == 1 else "discounted")]
    criterion.check(discount)
    if isinstance(terminal_values, StateValues):
        terminal_values = terminal_values.warm_start()
    if isinstance(inherited, Horizon):
        if name == "average":
            raise ValueError(
                f"The policy is for a horizon of {inherited.horizon:,}, and the average criterion is for the long run. "
                "Leave out criterion=, or give the policy of one time, such as solution.policy_at(0)."
            )
        if horizon not in (None, inherited.horizon):
            raise ValueError(
                f"The policy is for a horizon of {inherited.horizon:,}, not {horizon}. Leave out horizon=."
            )
        horizon = inherited.horizon
        terminal_values = inherited.terminal_values if terminal_values is None else terminal_values
    if horizon is None:
        if terminal_values is not None:
            raise ValueError("terminal_values are for the end of a finite horizon. Give horizon=, or use terminal=.")
        return inherited if inherited and name is None else criterion
    if name == "average":
        raise ValueError("The average criterion is for the long run. Leave out horizon=.")
    undiscounted = name == "total" or (name is None and isinstance(inherited, Horizon) and not inherited.discounts)
    return Horizon(int(horizon), terminal_values, discounts=discount == 1 or not undiscounted)


@dataclasses.dataclass(frozen=True)
class Problem:
    model: Model | MDP | Part | Timeline
    criterion: Criterion
    rule: Rule | None
    """None for the maximum."""
    rule_limits: Limits
    storage: Storage

    def __post_init__(self) -> None:
        if self.rule is not None and not isinstance(self.model, Timeline) and self.model.clock:
            raise ValueError(NO_LOGIT)
        self.require(self.criterion.needs, self.criterion.limits.name.capitalize())

    def require(self, needs: frozenset[Capability], who: str, remedy: str = "") -> None:
        """Refuse what needs a capability that the criterion, the rule or the storage lacks."""
        for limits in self._limits():
            if missing := limits.missing(needs):
                advice = limits.remedy or remedy
                raise ValueError(f"{who} needs {missing.value}, so it does not apply to {limits.name}. {advice}")

    def method(self, name: str, options: dict[str, Any]) -> Method:
        """The method of this name, with those of the options that were given."""
        if name not in METHODS:
            raise ValueError(f"There is no method {name!r}. Choose from {', '.join(METHODS)}.")
        method = METHODS[name]
        if any(limits.missing(method.needs) for limits in self._limits()):
            fitting = [key for key, own in METHODS.items() if not any(x.missing(own.needs) for x in self._limits())]
            self.require(method.needs, f"Method {name}", f"Choose from {', '.join(fitting)}.")
        given = {option: value for option, value in options.items() if value is not None}
        if foreign := sorted(given.keys() - method.options):
            owner = next(key for key, own in METHODS.items() if foreign[0] in own.options)
            raise ValueError(f'{foreign[0]} belongs to method="{owner}". Choose it, or leave {foreign[0]} out.')
        return method.given(given)

    def _limits(self) -> list[Limits]:
        model = self.model.models[0] if isinstance(self.model, Timeline) else self.model
        return [self.criterion.limits, self.rule_limits, *self.storage.limits(model)]
