"""A model without its payoffs and transitions."""

import dataclasses

from mdpkit.errors import ModelError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Array, Ints


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Outline(Enumerated):
    """What a saved result knows of its model: all but the payoffs and the transitions."""

    idle: Array
    counts: tuple[int, int]
    action_labels: Labels

    @classmethod
    def of(cls, mdp: Enumerated, actions: Labels) -> "Outline":
        counts = mdp.n_pairs, mdp.n_transitions
        terms = mdp.terminal_reward, mdp.start, mdp.discount, mdp.sense
        return Outline(mdp.state_labels, *terms, mdp.terminal, counts, actions, clock=mdp.clock)

    @property
    def n_pairs(self) -> int:
        return self.counts[0]

    @property
    def n_transitions(self) -> int:
        return self.counts[1]

    @property
    def terminal(self) -> Array:
        return self.idle

    def chosen_in(self, states: Ints | slice, choices: Array) -> tuple[Labels, Ints]:
        return self.action_labels, choices

    def stored(self) -> MDP:
        raise ModelError(
            "A loaded or unpickled result does not hold its model's transitions, nor does one for a list of models. "
            "Use the model itself, as in mdp.q(result)."
        )

    def __repr__(self) -> str:
        return f"<The outline of a model: {self.n_states:,} states, {self.n_pairs:,} pairs>"
