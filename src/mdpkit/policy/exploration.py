"""The exploration policy ν of enhanced policy iteration."""

import numbers
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mdpkit.model.mdp import MDP
from mdpkit.policy.reading import PolicyLike, policy_rows
from mdpkit.runtime.jit import Floats

ExplorationLike: TypeAlias = Literal["greedy"] | float | PolicyLike
"""The names "greedy", "uniform", an ε that mixes the two, or a policy."""

_NAMED = {"greedy": 0.0, "uniform": 1.0}


class Exploration(NamedTuple):
    """With probability `epsilon` a state's action is drawn by `weights`, and otherwise it is the greedy one."""

    epsilon: float
    weights: Floats
    """By pair; empty where they are uniform."""

    @classmethod
    def of(cls, mdp: MDP | None, exploration: Any) -> "Exploration":
        """From "greedy", "uniform", an ε that mixes the two or, given the whole model, a policy."""
        epsilon = _NAMED.get(exploration, exploration) if isinstance(exploration, str) else exploration
        if isinstance(epsilon, str | numbers.Real):
            if isinstance(epsilon, str) or not 0 <= float(epsilon) <= 1:
                raise ValueError(
                    f'exploration must be "greedy", "uniform", a number from 0 to 1 or a policy; got {exploration!r}.'
                )
            return cls(float(epsilon), np.empty(0))
        if mdp is None:
            raise ValueError("A policy as the exploration needs the whole model in one process. Run it without MPI.")
        choices = policy_rows(mdp, exploration)
        return cls(1.0, np.bincount(choices.successor.astype(np.int64), choices.probability, mdp.n_pairs))

    def by_pair(self, mdp: MDP, greedy_pairs: Any) -> Floats:
        """ν itself, given the greedy pair of each state that is not terminal."""
        weights = self.weights if len(self.weights) else 1 / np.diff(mdp.first_pair)[mdp.state_codes()]
        mixed: Floats = self.epsilon * weights
        mixed[greedy_pairs] += 1 - self.epsilon
        return mixed
