"""A stored model with features."""

from typing import Any

import numpy as np
from scipy import sparse

from mdpkit.approximation.architecture import Architecture, Branch, PairRows
from mdpkit.features.basis import Basis, Matrix, check_fits
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import entries_of
from mdpkit.runtime.jit import Floats, Ints


class StoredArchitecture(Architecture):
    model: MDP

    def __init__(self, mdp: MDP, features: Any, source: Model | None = None) -> None:
        """`source` is the `Model` that was tabulated, whose params a feature function may take."""
        self.model = mdp
        self.basis = Basis(features, mdp.state_labels, source, probe=int(np.argmin(mdp.terminal)))

    def positions(self, states: Labels) -> Ints:
        labels = self.model.state_labels
        if states is labels:
            return np.arange(len(labels))
        positions = labels.positions(states.array)
        for unknown in np.flatnonzero(positions < 0):
            labels.position(states[unknown])
        return positions

    def pairs(self, states: Labels) -> tuple[Ints, Ints]:
        """The states' pairs, and which of the states each belongs to."""
        return entries_of(self.model.first_pair, self.positions(states))

    def rows(self, states: Labels) -> PairRows:
        mdp, (pairs, state) = self.model, self.pairs(states)
        own = self.positions(states)[state]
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
        return PairRows(
            A, 1 - mdp.discount * (P @ acting), b, states, state, mdp.action_labels, mdp.action_code[pairs], pairs
        )

    def features(self, states: Labels) -> tuple[Matrix, Floats, Floats]:
        return self._features(self.positions(states))

    def branches(self, state: Any) -> list[Branch]:
        mdp, position = self.model, self.model.state_labels.position(state)
        branches = []
        for pair in range(*mdp.first_pair[position : position + 2]):
            entries = slice(*mdp.rows.first[pair : pair + 2])
            possible = mdp.rows.probability[entries] > 0
            outcomes = (
                mdp.rows.probability[entries][possible].tolist(),
                mdp.state_labels.listed(mdp.rows.successor[entries][possible].astype(np.int64)),
            )
            branches.append(Branch(mdp.action_labels[mdp.action_code[pair]], mdp.reward[pair], *outcomes))
        return branches

    def _features(self, positions: Ints) -> tuple[Matrix, Floats, Floats]:
        mdp = self.model
        acting = ~mdp.terminal[positions]
        features = self.basis.at(mdp.state_labels, positions[acting])
        if not acting.all():
            features = sparse.eye_array(len(acting), format="csc")[:, acting] @ features
        return features, acting * 1.0, mdp.terminal_reward[positions]
