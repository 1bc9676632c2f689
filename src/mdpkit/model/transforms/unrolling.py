"""A season as one stored model, whose states are (time, state)."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.outline import Outline
from mdpkit.model.rows import Rows, offsets
from mdpkit.model.timeline import Epoch, common_actions, round_the_season
from mdpkit.runtime.jit import Floats, frozen


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Unrolled(MDP):
    outlines: Sequence[Outline] = ()
    """Of each time, whose states come in turn."""


def unrolled(epochs: Sequence[Epoch], start: Floats | None) -> Unrolled:
    """It has no discount. `start` goes by the states of time 0."""
    first, targets = round_the_season(epochs)
    mdps = [epoch.mdp.stored() for epoch in epochs]
    actions, codes = common_actions([mdp.action_labels for mdp in mdps], [mdp.action_code for mdp in mdps])
    states = [
        (time, state)
        for time, epoch in enumerate(epochs)
        for state in epoch.states.listed(np.arange(len(epoch.states)))
    ]
    owners, successors = [], []
    for time, (epoch, mdp) in enumerate(zip(epochs, mdps, strict=True)):
        number = np.zeros(mdp.n_states, np.int64)
        number[epoch.own] = np.arange(first[time], first[time + 1])
        owners.append(number[mdp.state_codes()])
        successors.append(targets[time][mdp.rows.successor].astype(np.int32))
    rows = Rows.of(
        offsets(np.concatenate([mdp.rows.lengths() for mdp in mdps])),
        np.concatenate(successors),
        np.concatenate([mdp.rows.probability for mdp in mdps]),
    )
    draft = Draft(
        states=Labels("state", np.fromiter(states, object, len(states))),
        actions=actions,
        state=np.concatenate(owners),
        action=np.concatenate(codes).astype(np.int64),
        rows=rows,
        payoff=np.concatenate([mdp.payoffs for mdp in mdps]),
        sense=mdps[0].sense,
        cancelled=max(mdp.cancelled_reward for mdp in mdps),
        ends_if_idle=True,
        extra_roundings=max(mdp.extra_roundings for mdp in mdps),
    )
    worth = np.concatenate([epoch.mdp.terminal_reward[epoch.own] for epoch in epochs])
    weights = None if start is None else frozen(np.pad(start, (0, len(states) - len(start))))
    mdp = dataclasses.replace(assemble(draft, discount=1), terminal_reward=frozen(worth), start=weights)
    fields = {field.name: getattr(mdp, field.name) for field in dataclasses.fields(mdp)}
    return Unrolled(**fields, outlines=[epoch.outline() for epoch in epochs])
