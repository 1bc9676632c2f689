"""The values that graph search alone can tell: infinite ones, zeros, and certainties such as a probability of 1."""

import math

import numpy as np

from mdpkit.bellman.storage.choice import Storage
from mdpkit.criteria.cycles import gaining_cycles, refuse_endless, refuse_undefined
from mdpkit.model.graph import Backwards, end_components, reaching, ways_down
from mdpkit.model.mdp import MDP
from mdpkit.model.transforms.collapse import Collapsed
from mdpkit.runtime.jit import Array, Ints

_MERE_ROUNDING = 1e-12  # of the largest reward: if more cancelled within a pair, its payoffs have both signs


def sign_of(mdp: MDP) -> int:
    """1 if no reward or worth is below 0; else -1 if none is above; else 0."""
    if mdp.cancelled_reward > _MERE_ROUNDING * mdp.largest_reward:
        return 0
    if min(mdp.reward.min(initial=0), mdp.terminal_reward.min()) >= 0:
        return 1
    return -1 if max(mdp.reward.max(initial=0), mdp.terminal_reward.max()) <= 0 else 0


class Settled:
    """The `known` states of a model, each with its exact `value` and the `choice` of an action that attains it."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.known, self.value = mdp.terminal.copy(), mdp.terminal_reward.copy()
        self.choice = -mdp.terminal.astype(np.int32)

    def add(self, states: Array, value: float, pair: Ints | None = None) -> None:
        """`pair` holds one for each state, or -1 where any will do."""
        new = np.flatnonzero(states & ~self.known)
        self.known[new], self.value[new] = True, value
        if pair is not None:
            self.choice[new] = np.maximum(pair[new] - self.mdp.first_pair[new], 0)

    def within(self, collapsed: Collapsed) -> "Settled":
        """The same in a model that has only other states merged."""
        if collapsed.mdp is self.mdp:
            return self
        settled = Settled(collapsed.mdp)
        settled.known |= collapsed.contracted(self.known) > 0
        settled.value, settled.choice = collapsed.contracted(self.value), collapsed.contracted(self.choice)
        return settled

    def open_pairs(self) -> Array:
        return np.repeat(~self.known, np.diff(self.mdp.first_pair))


def settle_total(mdp: MDP, storage: Storage) -> tuple[Collapsed, Settled]:
    """The model without its free cycles, and what is known in it. All its other values are finite.

    From the other states every cycle loses, and some policy is sure to get to a known state of finite value.
    """
    settled, sign, free = Settled(mdp), sign_of(mdp), mdp.reward == 0
    all_end = mdp.must_end and mdp.sense == "max"  # every policy, from the states that remain
    if all_end:
        _settle_avoiding(settled)
    elif mdp.must_end:
        _settle_stranded(settled)
    elif sign and free.any():
        back = Backwards(mdp, free)
        settle_zeros(settled, back, sign)
        if free.all() and not settled.known.all():
            _settle_certainties(settled, back, sign)
    none_free = all_end or (sign < 0 and not mdp.must_end) or settled.known.all() or not free.any()
    cycles = None if none_free else end_components(mdp, free & settled.open_pairs())
    collapsed = Collapsed(mdp, cycles, may_stop=not mdp.must_end)
    settled = settled.within(collapsed)
    if all_end or settled.known.all():
        return collapsed, settled

    gaining = _settle_gaining(settled, collapsed, storage) if (mdp.reward > 0).any() else None
    if not mdp.must_end and (mdp.reward < 0).any():
        _settle_stranded(settled)
    if gaining is not None:
        _settle_before_gaining(settled, gaining, collapsed)
    if not (mdp.must_end or np.isfinite(collapsed.expanded(settled.value)).any()):
        refuse_endless(mdp)
    return collapsed, settled


def settle_zeros(settled: Settled, free: Backwards, sign: int) -> None:
    """Where payoffs have this sign, with any discount. `free` is along the pairs that pay nothing."""
    mdp, counts = settled.mdp, free.counts(free.allowed)
    if sign > 0:
        paying = (settled.value > 0) | (counts < np.diff(mdp.first_pair))
        settled.add(free.distances(paying) < 0, 0.0)
    else:
        paying, safe = free.forced((settled.value < 0) | ((counts == 0) & ~mdp.terminal), free.allowed)
        settled.add(~paying, 0.0, _one_each(free, safe))


def _settle_certainties(settled: Settled, back: Backwards, sign: int) -> None:
    """Only terminal states pay. Some policy is sure to get the most, or every policy to lose the most."""
    extreme = sign * np.abs(settled.value).max()
    if sign > 0:
        distance, safe = back.surely(settled.value == extreme)
        settled.add(distance >= 0, extreme, ways_down(settled.mdp, safe, distance))
    else:
        settled.add(back.distances(settled.known & (settled.value != extreme)) < 0, extreme)


def _settle_avoiding(settled: Settled) -> None:
    """The states from which some policy may never end, where that is worth infinity."""
    mdp = settled.mdp
    back = Backwards(mdp, np.ones(mdp.n_pairs, bool))
    ending, safe = back.forced(mdp.terminal, back.allowed)
    if not ending.all():
        settled.add(~ending, math.inf, _one_each(back, safe))
        distance = back.distances(~ending)
        settled.add(distance >= 0, math.inf, ways_down(mdp, back.allowed, distance))


def _settle_stranded(settled: Settled) -> None:
    """The states from which no policy is sure to get to a known one, where staying away loses without end."""
    if not reaching(settled.mdp, settled.known).all():
        settled.add(Backwards(settled.mdp, settled.open_pairs()).surely(settled.known)[0] < 0, -math.inf)


def _settle_gaining(settled: Settled, collapsed: Collapsed, storage: Storage) -> Array | None:
    pair = gaining_cycles(collapsed, settled.open_pairs(), storage)
    settled.add(pair >= 0, math.inf, pair)
    return pair >= 0 if (pair >= 0).any() else None


def _settle_before_gaining(settled: Settled, gaining: Array, collapsed: Collapsed) -> None:
    """Those that may get to a gaining cycle, with no risk of an infinite loss."""
    mdp = settled.mdp
    back = Backwards(mdp, np.ones(mdp.n_pairs, bool))
    safe = back.forced(settled.value == -math.inf, back.allowed)[1] if (settled.value == -math.inf).any() else None
    distance = back.distances(gaining, safe)
    torn = (back.distances(gaining) >= 0) & (distance < 0)
    if torn.any() and not mdp.must_end:
        refuse_undefined(collapsed, int(torn.argmax()))
    settled.add(distance >= 0, math.inf, ways_down(mdp, back.allowed if safe is None else safe, distance))


def _one_each(back: Backwards, pairs: Array) -> Ints:
    """For each state, the first of these pairs; or -1."""
    chosen, listed = np.full(back.mdp.n_states, -1), np.flatnonzero(pairs)
    owner = back.owner[listed]
    firsts = np.flatnonzero(np.diff(owner.astype(np.int64), prepend=-1))
    chosen[owner[firsts]] = listed[firsts]
    return chosen
