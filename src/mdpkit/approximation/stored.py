"""A stored model with features."""

from typing import Any

import numpy as np
from scipy import sparse

from mdpkit.approximation.architecture import Architecture, Branch, PairRows
from mdpkit.errors import UnknownLabelError
from mdpkit.features.basis import Basis, Matrix, check_fits
from mdpkit.features.builders import FeaturesLike, matched
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import entries_of
from mdpkit.runtime.jit import Floats, Ints


class StoredArchitecture(Architecture):
    model: MDP

    def __init__(self, mdp: MDP, features: FeaturesLike, source: Model | None = None) -> None:
        """`source` is the `Model` that was tabulated, whose params a feature function may take."""
        self.model = mdp
        states = mdp.state_labels
        self.basis = Basis(matched(features, states), states, source, probe=int(np.argmin(mdp.terminal)))

    def positions(self, states: Labels) -> Ints:
        labels = self.model.state_labels
        if states is labels:
            return np.arange(len(labels))
        positions = labels.positions(states.array)
        if (positions < 0).any():
            raise UnknownLabelError(labels.describe_unknown(states[np.argmax(positions < 0)]))
        return positions

    def rows(self, states: Labels) -> PairRows:
        mdp = self.model
        positions = self.positions(states)
        pairs, state = entries_of(mdp.first_pair, positions)
        own = positions[state]
        if states is mdp.state_labels:
            involved, P = np.arange(mdp.n_states), mdp.P
        else:  # features are needed only where these rows lead
            rows = mdp.rows.take(pairs)
            involved, columns = np.unique(np.r_[own, rows.successor.astype(np.int64)], return_inverse=True)
            P = sparse.csr_array(
                (rows.probability, columns[len(own) :], rows.first.astype(np.int64)), (len(own), len(involved))
            )
            own = columns[: len(own)]
        features, acting, worth = self._features(involved)
        if not sparse.issparse(features):
            check_fits(2 * len(pairs), len(self.basis))
        A = features[own] - mdp.discount * (P @ features)
        b = mdp.reward[pairs] + mdp.discount * (P @ worth)
        constant = 1 - mdp.discount * (P @ acting)
        return PairRows(A, constant, b, states, state, mdp.action_labels, mdp.action_code[pairs], pairs)

    def features(self, states: Labels) -> tuple[Matrix, Floats, Floats]:
        return self._features(self.positions(states))

    def branches(self, state: Any) -> list[Branch]:
        mdp, position = self.model, self.model.state_labels.position(state)
        branches = []
        for pair in range(*mdp.first_pair[position : position + 2]):
            entries = slice(*mdp.rows.first[pair : pair + 2])
            possible = mdp.rows.probability[entries] > 0
            chances = mdp.rows.probability[entries][possible].tolist()
            successors = mdp.state_labels.listed(mdp.rows.successor[entries][possible].astype(np.int64))
            branches.append(Branch(mdp.action_labels[mdp.action_code[pair]], mdp.reward[pair], chances, successors))
        return branches

    def _features(self, positions: Ints) -> tuple[Matrix, Floats, Floats]:
        mdp = self.model
        acting = ~mdp.terminal[positions]
        features = self.basis.at(mdp.state_labels, positions[acting])
        if not acting.all():
            features = sparse.eye_array(len(acting), format="csc")[:, acting] @ features
        return features, acting * 1.0, mdp.terminal_reward[positions]
