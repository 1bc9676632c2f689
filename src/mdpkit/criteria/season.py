"""A list of models: the criterion that it is judged by, and the bounds at each time of a season that repeats."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from mdpkit.bellman.capabilities import Capability, Limits
from mdpkit.bellman.certificate import Certificate
from mdpkit.bellman.operator import Backup, Notes, Range
from mdpkit.bellman.rules.rule import Rule
from mdpkit.bellman.season import SeasonOperator, StepBack, table_of
from mdpkit.bellman.storage.choice import Storage
from mdpkit.criteria.criterion import Criterion
from mdpkit.criteria.discounted import Discounted, DiscountedCertifier
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import criterion_of
from mdpkit.criteria.timed import timed
from mdpkit.methods.certifier import Certifier, Enclosure
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method
from mdpkit.model.arguments import check_model
from mdpkit.model.clock import NO_TIMES
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.matching import ByState
from mdpkit.model.mdp import MDP
from mdpkit.model.outline import Outline
from mdpkit.model.timeline import Epoch, Models, Timeline
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.rounding import UNIT

_PAD_ROUNDINGS = 12  # in scaling an offset to another time, and in adding it to the value; soundness rests on it
_BYTES_PER_TIME = 2000  # whatever its states; only the check for memory rests on it


class Moment(NamedTuple):
    """What a result keeps of one time."""

    mdp: Outline
    enclosure: Enclosure
    table: TablePolicy


def posed(
    given: Models,
    repeat: bool | None,
    name: str | None = None,
    horizon: int | None = None,
    terminal_values: ByState | None = None,
    inherited: Criterion | None = None,
    season: int | None = None,
) -> tuple[Model | MDP | Timeline, Criterion]:
    """The checked model or models, and the criterion. The last two arguments are those of a result given as a policy.

    `season` is the length of the one after which that policy repeats.
    """
    if not isinstance(given, list | tuple):
        model = check_model(given, undiscounted=True)
        if model.clock:
            if repeat or not (horizon is None and terminal_values is None and season is None):
                raise ValueError(NO_TIMES)
            return timed(model, name, inherited)
        if horizon is None and isinstance(model, MDP):
            horizon = model.horizon
        if season is None:
            if repeat:
                raise ValueError("repeat= is for a list of models, one for each time. Leave it out.")
            return model, criterion_of(model.discount, name, horizon, terminal_values, inherited)
        given = [model] * season
    timeline = Timeline.of(given, repeat=season is not None if repeat is None else bool(repeat))
    if not timeline.repeat:
        if horizon not in (None, len(timeline)):
            raise ValueError(
                f"The list has {len(timeline):,} models, so the horizon is not {horizon}. Leave out horizon=, "
                "or go round the list with repeat=True."
            )
        if isinstance(inherited, Horizon) and inherited.horizon != len(timeline):
            raise ValueError(
                f"The policy is for a horizon of {inherited.horizon:,}, and the list has {len(timeline):,} models. "
                "Give one for each time, or go round the list with repeat=True."
            )
        if name == "average":
            raise ValueError("The average criterion is for the long run. Give repeat=True, or leave out criterion=.")
        horizon = len(timeline)
    criterion = criterion_of(timeline.discount, name, horizon, terminal_values, inherited)
    if criterion.horizon == 0:
        return timeline.models[0], criterion
    if criterion.horizon is not None:
        require_room(_BYTES_PER_TIME * criterion.horizon, "A result for this horizon", "Shorten the horizon.")
        return Timeline(list(itertools.islice(itertools.cycle(timeline.models), criterion.horizon)), False), criterion
    if season is not None and len(timeline) % season:
        raise ValueError(
            f"The policy repeats after {season:,} times, and the list after {len(timeline):,}. Make them the same."
        )
    return timeline, Seasonal() if isinstance(criterion, Discounted) else criterion


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Season(Outline):
    """A whole season as one step from time 0 to time 0."""

    epochs: Sequence[Epoch]


class Seasonal(Discounted):
    limits = Limits("a season, whose times are kept apart", frozenset({Capability.STORED_ROWS}))

    def certifier(
        self, mdp: Enumerated, rule: Rule | None, method: Method, storage: Storage, notes: Notes | None
    ) -> Certifier:
        assert isinstance(mdp, Season)
        operators = [storage.operator(epoch.mdp, rule) for epoch in mdp.epochs]
        return SeasonCertifier(SeasonOperator(mdp, mdp.epochs, operators, storage.threads))


class SeasonCertifier(DiscountedCertifier):
    """The bounds at time 0 enclose V* - v. A backup of v passes through every other time, and carries them there."""

    operator: SeasonOperator

    def certify(self, backup: Backup, goal: Goal) -> Certificate:
        certificate = super().certify(backup, goal)
        widest = max(offset.radius for offset in self._offsets(certificate))
        spread = widest - certificate.offset.radius if widest > certificate.offset.radius else 0.0
        floor = certificate.floor + 2 * max(map(_rounding_of, backup.policy))
        return certificate._replace(spread=spread * (1 + 4 * UNIT) + UNIT * widest, floor=floor)

    def moments(self, certificate: Certificate) -> list[Moment]:
        return [
            Moment(
                epoch.outline(),
                Enclosure(step.value, step.value, step.value, offset, certificate.error_bound),
                table_of(epoch, operator, step),
            )
            for (epoch, operator), step, offset in zip(
                self.operator.times, certificate.backup.policy, self._offsets(certificate), strict=True
            )
        ]

    def _offsets(self, certificate: Certificate) -> list[Range]:
        """For each time, what to add to its backed-up values to enclose the optimum, and the policy's own value."""
        backup, offset = certificate.backup, certificate.offset
        pad = _PAD_ROUNDINGS * UNIT * (offset.largest + backup.change.largest)
        low, high = offset.low + backup.change.low - pad, offset.high + backup.change.high + pad
        doubt = backup.rounding.mass + _PAD_ROUNDINGS * UNIT
        offsets, factor = [], 1.0
        for (_, operator), step in zip(self.operator.times[:0:-1], backup.policy[:0:-1], strict=True):
            factor *= operator.discount
            error = _rounding_of(step) + factor * doubt * max(-low, high)
            offsets.append(Range(factor * low - error, factor * high + error))
        return [offset, *offsets[::-1]]


def _rounding_of(step: StepBack) -> float:
    return step.error + 2 * UNIT * (float(abs(step.value).max()) + step.error)
