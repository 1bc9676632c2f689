"""Rows that each pair of a log borrows from similar pairs: a prior that is fitted to the log itself.

A borrowed row goes either to the same state as its lender's did, or as many places up or down the sorted states. Each
kind of analogy gets the weight under which the logged rows best predict each other, so a false one gets little.
A pair whose own rows belie the analogies, as those of a failed or an idle state often do, borrows little.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Floats, Ints

# The policy's loss, and how often an interval covers, rest on these.
_SURPRISES = 0.5  # of each kind, that are imagined for each action
_EXCEPTION_ODDS = 0.4  # that a pair is unlike its action's others, before its rows are seen
_EXCEPTION_SHARE, _EXCEPTION_STRAYS = 0.1, 0.3  # of the usual rows, that such a pair borrows; and rows to anywhere

# Only speed and accuracy rest on these.
_PASSES = 20
_ATOMS, _MOST_ATOMS = 100_000, 256  # lent rows that stand for each kind: in all, and for one pair
_GOLDEN = (5**0.5 - 1) / 2
_ITSELF = 1e-6  # the weight of a pair among its own neighbours, so that none has no neighbour


class Borrowed(NamedTuple):
    rows: sparse.csr_array
    """By pair and next state."""
    lenders: sparse.csr_array
    """How much of each entry of `rows` is lent by each distinct transition of the log."""


def borrow(mdp: MDP, pair: Ints, successor: Ints, times: Floats) -> Borrowed:
    """From the log's distinct transitions."""
    logged, shape = np.unique(pair), (mdp.n_pairs, mdp.n_states)
    lender, there = _analogies(mdp, logged, pair, successor, times)
    borrower = np.broadcast_to(logged[:, None], lender.shape)
    share = 1.0 * (pair[lender] != borrower)
    share /= share.sum(axis=2, keepdims=True).clip(1)
    laws = [
        sparse.csr_array((share[k].ravel(), (borrower[k].ravel(), there[k].ravel())), shape) for k in range(len(share))
    ]
    mass = share * _weights(mdp, laws, pair, successor, times)[:, logged, None]
    lent = mass > 0
    cells, cell = np.unique(np.ravel_multi_index((borrower[lent], there[lent]), shape), return_inverse=True)
    lenders = sparse.csr_array((mass[lent], (cell, lender[lent])), (len(cells), len(pair)))
    return Borrowed(sparse.csr_array((lenders.sum(axis=1), np.divmod(cells, mdp.n_states)), shape), lenders)


def _analogies(mdp: MDP, logged: Ints, pair: Ints, successor: Ints, times: Floats) -> tuple[Ints, Ints]:
    """By kind, logged pair and quantile: the transition that is borrowed, and where it then goes.

    Evenly spaced quantiles stand for all the lenders of a kind, so that the model stays sparse.
    """
    rows, state = np.bincount(pair, times, mdp.n_pairs), mdp.state_codes()
    count = int(np.clip(_ATOMS // len(logged), 2, _MOST_ATOMS))
    offsets = np.random.default_rng(0).random((2, len(logged), 1))
    evenly, scattered = (np.arange(count) + offsets[0]) / count, (np.arange(count) * _GOLDEN + offsets[1]) % 1
    line = _sorted_states(mdp)
    place = np.zeros(mdp.n_states, np.int64)
    place[line] = np.arange(len(line))

    def within(group: Ints, members: Ints, quantiles: Floats) -> Ints:
        return _pick(sparse.csr_array((times, (group[pair], np.arange(len(pair))))), group[members], quantiles)

    def linked(pairs: Ints, states: Ints) -> Ints:
        others = _pick(_links(mdp, pairs, states, rows), logged[:, None], evenly)
        return within(np.arange(mdp.n_pairs), others, scattered)

    def moved(lender: Ints) -> Ints:
        places = place[state[logged], None] + (place[successor] - place[state[pair]])[lender]
        return np.where(mdp.terminal[successor[lender]], successor[lender], line.take(places, mode="clip"))

    same_state, same_action = (
        within(own, logged[:, None], evenly) for own in (state, mdp.action_code.astype(np.int64))
    )
    adjacent = linked(logged, line.take(place[state[logged]] - 1, mode="clip"))
    fixed, relative = [same_state, same_action, adjacent, linked(pair, successor)], [same_action, adjacent]
    return np.array(fixed + relative), np.array([*successor[fixed], *map(moved, relative)])


def _weights(mdp: MDP, laws: list[sparse.csr_array], pair: Ints, successor: Ints, times: Floats) -> Floats:
    """By kind and pair: the borrowed rows under which each logged row is likeliest, given all the others."""
    rows, action, n_actions = np.bincount(pair, times, mdp.n_pairs), mdp.action_code, len(mdp.action_labels)
    # A last kind goes anywhere, so that no row is impossible.
    chances = np.array([*(law[pair, successor] for law in laws), np.full(len(pair), 1 / mdp.n_states)])
    applies = np.array([*(law.sum(axis=1) for law in laws), np.ones(mdp.n_pairs)])

    def by_action(amounts: Floats, actions: Ints) -> Floats:
        return np.array([np.bincount(actions, own, n_actions) for own in amounts])

    weights = np.full((len(chances), n_actions), _SURPRISES)
    for _ in range(_PASSES):
        explained = weights[:, action[pair]] * chances
        explained *= times / ((times - 1).clip(0) + explained.sum(axis=0))
        exposure = applies * rows / ((rows - 1).clip(0) + (weights[:, action] * applies).sum(axis=0))
        weights = (by_action(explained, action[pair]) + _SURPRISES) / (by_action(exposure, action) + 1)

    def log_likelihood(share: float, strays: float) -> Floats:
        borrowed = share * (weights[:, action[pair]] * chances).sum(axis=0) + strays / mdp.n_states
        total = (rows - 1).clip(0) + share * (weights[:, action] * applies).sum(axis=0) + strays
        return np.bincount(pair, times * np.log(((times - 1).clip(0) + borrowed) / total[pair]), mdp.n_pairs)

    usual = expit(log_likelihood(1, 0) - log_likelihood(_EXCEPTION_SHARE, _EXCEPTION_STRAYS) - np.log(_EXCEPTION_ODDS))
    by_pair: Floats = weights[:-1, action] * (usual + (1 - usual) * _EXCEPTION_SHARE)
    return by_pair


def _sorted_states(mdp: MDP) -> Ints:
    """Those that are not terminal, in the order of their labels if those have one."""
    acting = np.flatnonzero(~mdp.terminal)
    try:
        return acting[mdp.state_labels.flat(acting).argsort(kind="stable")]
    except TypeError:
        return acting


def _links(mdp: MDP, pairs: Ints, states: Ints, rows: Floats) -> sparse.csr_array:
    """Both ways between each pair and the one with its action in that state, by its rows. Hubs count for less."""
    n_actions = len(mdp.action_labels)
    keys = mdp.state_codes() * n_actions + mdp.action_code
    wanted = states.astype(np.int64) * n_actions + mdp.action_code[pairs]
    others = keys.searchsorted(wanted).clip(max=mdp.n_pairs - 1)
    linked = (keys[others] == wanted) & (rows[others] > 0) & (others != pairs)
    pairs, others = pairs[linked], others[linked]
    links = sparse.csr_array((1 / np.bincount(others)[others], (pairs, others)), (mdp.n_pairs, mdp.n_pairs))
    return sparse.csr_array(links.maximum(links.T) * rows + _ITSELF * sparse.eye_array(mdp.n_pairs))


def _pick(weights: sparse.csr_array, rows: Ints, quantiles: Floats) -> Ints:
    """The columns at these quantiles of these rows."""
    upto = np.r_[0, weights.data.cumsum()]
    first, end = weights.indptr[rows], weights.indptr[rows + 1]
    entries = upto.searchsorted(upto[first] + quantiles * (upto[end] - upto[first]), side="right") - 1
    columns: Ints = weights.indices[entries.clip(first, end - 1)]
    return columns
