"""The models that could have produced a log.

A pair's next states follow a Dirichlet law: its counts, plus a few imagined rows that go where the log's other rows
go: from neighbouring states, from the same state, under the same action, or at all. A log without surprises gets
almost none. A payoff is an effect of its pair, plus one of its next state, plus noise.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, survey
from mdpkit.model.terms import SUM_TOLERANCE
from mdpkit.runtime.jit import Array, Floats, Ints, frozen

# How often an interval covers, and how much a cautious policy loses, rest on these.
_SURPRISES = 0.5  # of each kind, that are imagined for each action
_NEIGHBOUR_ROWS = 6  # that are imagined for each pair of an action whose outcomes are random
_MISHAPS = 0.7  # rows, if a policy's value rests on one pair
_POOLED_ROWS = 2  # that the noise of an action's other pairs counts for, in a pair's own
_CAUTION = 0.15  # standard errors that are held against each pair

# Only speed and accuracy rest on these.
_PASSES = 30  # of each fit
_ATOMS, _MOST_ATOMS = 100_000, 256  # next states that stand for each kind of imagined row: in all, and for one pair
_GOLDEN = (5**0.5 - 1) / 2
_VISITING_STEPS = 200
_NEGLIGIBLE = 1e-9  # a probability


class Evidence(NamedTuple):
    """An entry for each distinct transition of the log, in the solvers' sign."""

    pair: Ints
    successor: Ints
    times: Floats
    excess: Floats
    """Its mean reward, less its pair's."""
    variance: Floats


class Posterior:
    """Pairs without evidence, such as the loops of unknown states, are taken as certain."""

    def __init__(self, mdp: MDP, evidence: Evidence) -> None:
        self._mdp, self._evidence = mdp, evidence
        pair, successor, times = evidence[:3]
        self._rows = np.bincount(pair, times, mdp.n_pairs)
        self._logged = self._rows > 0
        counted = sparse.csr_array((times, (pair, successor)), (mdp.n_pairs, mdp.n_states))
        self._counts = sparse.csr_array(counted + sparse.diags_array(1.0 * ~self._logged) @ mdp.P)
        self._smoothed = sparse.csr_array(self._counts + self._imagined(counted))
        self._fit_rewards()

    @property
    def size(self) -> int:
        return int(self._smoothed.nnz)

    def limits(self) -> tuple[float, float]:
        """Of any value. If no payoff of the log comes near the other sign, no value has it either."""
        mdp, evidence = self._mdp, self._evidence
        rewards, spread = mdp.reward[evidence.pair] + evidence.excess, 2 * np.sqrt(evidence.variance)
        seen = np.r_[rewards - spread, rewards + spread, mdp.terminal_reward]
        noise = _NEGLIGIBLE * np.abs(seen).max()
        return 0.0 if seen.min() >= -noise else -np.inf, 0.0 if seen.max() <= noise else np.inf

    def cautious(self, future: Floats) -> MDP:
        """The mean model, with each reward lowered by a share of the standard error of its Q-factor.

        `future` is what each state is worth to the step before it, discount included.
        """
        rows = self._smoothed.sum(axis=1)
        outcome = self._arrival + future - future.mean()
        variance = (self._smoothed @ outcome**2 / rows - (self._smoothed @ outcome / rows) ** 2).clip(0)
        error = np.sqrt(variance / (rows + 1) + self._error**2)
        return self._model(self._smoothed, self._shrunk - _CAUTION * error)

    def drawn(self, rng: np.random.Generator, extra: sparse.csr_array | None = None) -> MDP:
        return self._perturbed(self._smoothed if extra is None else self._smoothed + extra, self._shrunk, rng)

    def mishap(self, pairs: Ints, future: Floats) -> sparse.csr_array:
        """Parts of rows that end in the worst state, for the pairs on which a policy's value rests.

        A rare mishap may be missing from the log altogether, and is likeliest to be so for the pairs that were chosen.
        Pairs err independently, so n that matter alike share √n times what one would get.
        """
        mdp = self._mdp
        chain: Any = sparse.csr_array(sparse.diags_array(1 / self._smoothed.sum(axis=1)) @ self._smoothed)[pairs].T
        acting = ~mdp.terminal
        flow = (np.ones(mdp.n_states) if mdp.start is None else mdp.start)[acting]
        visits = np.zeros(len(pairs))
        for _ in range(_VISITING_STEPS):
            visits += flow
            flow = mdp.discount * (chain @ flow)[acting]
        weight = visits * self._logged[pairs] / (self._rows[pairs] + 1)
        share = _MISHAPS * np.sqrt(weight.max() / weight.sum()) if weight.any() else 0.0
        worst = np.full(len(pairs), (self._arrival + future).argmin())
        return sparse.csr_array((share * self._logged[pairs], (pairs, worst)), self._counts.shape)

    def resampled(self, rng: np.random.Generator) -> MDP:
        """As from another log of the same size, if the counted model were the truth."""
        return self._perturbed(self._counts, self._effect, rng)

    def counted(self) -> MDP:
        return self._model(self._counts, self._effect)

    def _perturbed(self, counts: sparse.csr_array, effect: Floats, rng: np.random.Generator) -> MDP:
        weights = counts.copy()
        weights.data = rng.gamma(counts.data) + _NEGLIGIBLE**2
        return self._model(weights, effect + self._error * rng.normal(size=len(effect)))

    def _model(self, weights: sparse.csr_array, effect: Floats) -> MDP:
        P = weights.copy()
        P.data[P.data < _NEGLIGIBLE * np.repeat(P.sum(axis=1), np.diff(P.indptr))] = 0
        P.eliminate_zeros()
        rows = Rows.of(P.indptr.astype(np.int32), P.indices.astype(np.int32), P.data).normalized()
        arrival = rows.probability * self._arrival[P.indices]
        reward = effect + self._logged * np.add.reduceat(arrival, P.indptr[:-1])
        fields: dict[str, Any] = {field.name: getattr(self._mdp, field.name) for field in dataclasses.fields(MDP)}
        fields |= {"rows": rows, "row_survey": survey(rows, P.shape[1], SUM_TOLERANCE)}
        fields |= {"reward": frozen(reward), "largest_reward": float(np.abs(reward).max())}
        return MDP(**fields)

    def _imagined(self, counted: sparse.csr_array) -> sparse.csr_array:
        """Each kind of imagined row is stood for by evenly spaced quantiles, so that the model stays sparse."""
        mdp, logged = self._mdp, np.flatnonzero(self._logged)
        entries, action = counted.tocoo(), mdp.action_code.astype(np.int64)
        groups = mdp.state_codes(), action, np.zeros(mdp.n_pairs, np.int64)
        pools = [sparse.csr_array((entries.data, (group[entries.row], entries.col))) for group in groups]
        count = int(np.clip(_ATOMS // len(logged), 2, _MOST_ATOMS))
        offsets = np.random.default_rng(0).random((2, len(logged), 1))
        evenly, scattered = (np.arange(count) + offsets[0]) / count, (np.arange(count) * _GOLDEN + offsets[1]) % 1
        atoms = [_pick(pool, group[logged, None], evenly) for pool, group in zip(pools, groups, strict=True)]
        atoms.append(_pick(counted, _pick(self._neighbours(entries), logged[:, None], evenly), scattered))

        repeated = 1.0 * (self._rows > 1)
        is_random = _mean(action, np.diff(counted.indptr) > 1, repeated, len(mdp.action_labels))
        masses = np.vstack([self._masses(entries, pools, groups), _NEIGHBOUR_ROWS * is_random])[:, action[logged]]
        places = np.tile(logged.repeat(count), len(atoms)), np.ravel(atoms)
        return sparse.csr_array(((masses / count).repeat(count), places), counted.shape)

    def _masses(self, entries: sparse.coo_array, pools: list[sparse.csr_array], groups: tuple[Ints, ...]) -> Floats:
        """By pool and action: the imagined rows under which each logged row is likeliest, given all the others."""
        action, n_actions = groups[1], len(self._mdp.action_labels)
        chances = np.empty((len(pools), entries.nnz))
        for own, pool, group in zip(chances, pools, groups, strict=True):
            rows = group[entries.row]
            own[:] = (pool[rows, entries.col] - 1).clip(0) / (pool.sum(axis=1)[rows] - 1).clip(1)
        chances[-1] = (chances[-1] + 1 / self._mdp.n_states) / 2  # so that no row is impossible
        masses = np.full((len(pools), n_actions), _SURPRISES)
        for _ in range(_PASSES):
            shares = masses[:, action[entries.row]] * chances
            shares *= entries.data / ((entries.data - 1).clip(0) + shares.sum(axis=0))
            explained = np.array([np.bincount(action[entries.row], own, n_actions) for own in shares])
            exposure = self._rows / ((self._rows - 1).clip(0) + masses.sum(axis=0)[action])
            masses = (explained + _SURPRISES) / (np.bincount(action, exposure, n_actions) + 1)
        return masses

    def _neighbours(self, entries: sparse.coo_array) -> sparse.csr_array:
        """Each pair, and those with its action in the states that it leads to or comes from. Hubs count for less."""
        mdp, n_actions = self._mdp, len(self._mdp.action_labels)
        keys = mdp.state_codes() * n_actions + mdp.action_code
        wanted = entries.col.astype(np.int64) * n_actions + mdp.action_code[entries.row]
        there = keys.searchsorted(wanted).clip(max=mdp.n_pairs - 1)
        linked = (keys[there] == wanted) & self._logged[there] & (there != entries.row)
        weights = 1 / np.bincount(there[keys[there] == wanted], minlength=mdp.n_pairs)[there[linked]]
        links = sparse.csr_array((weights, (entries.row[linked], there[linked])), (mdp.n_pairs, mdp.n_pairs))
        return sparse.csr_array(links.maximum(links.T) + sparse.eye_array(mdp.n_pairs))

    def _fit_rewards(self) -> None:
        mdp, (pair, successor, times, excess, variance) = self._mdp, self._evidence
        rows, action = self._rows.clip(_NEGLIGIBLE), mdp.action_code

        own = np.zeros(mdp.n_pairs)
        telling = times * (1 - times / rows[pair])  # a pair with one outcome says nothing about its next state's part
        for _ in range(_PASSES):
            self._arrival = _mean(successor, excess - own[pair], telling, mdp.n_states)
            own = _mean(pair, excess - self._arrival[successor], times, mdp.n_pairs)
        self._effect = mdp.reward + own

        freedom, n_actions = (rows - 1).clip(0), len(mdp.action_labels)
        noise = _mean(pair, (excess - own[pair] - self._arrival[successor]) ** 2 + variance, times, mdp.n_pairs)
        noise *= rows / freedom.clip(1)
        # With no repeated pair, all that varies may be noise.
        overall = noise @ freedom / freedom.sum() if freedom.any() else self._effect[self._logged].var()
        pooled = (np.bincount(action, noise * freedom, n_actions) + overall) / (
            np.bincount(action, freedom, n_actions) + 1
        )
        noise = (freedom * noise + _POOLED_ROWS * pooled[action]) / (freedom + _POOLED_ROWS)
        self._error = self._logged * np.sqrt(noise / rows.clip(1))

        # An effect is drawn towards those of its action's other pairs, as far as noise explains their differences.
        weights = 1.0 * self._logged
        apart = self._effect - _mean(action, self._effect, weights, n_actions)[action]
        spread = _mean(action, apart**2, weights, n_actions)[action]
        uncertain = weights * pooled[action] / rows.clip(1)
        typical = _mean(action, uncertain, weights, n_actions)[action]
        real = np.maximum(spread - typical, typical / 2)
        self._shrunk = self._effect - apart * np.divide(uncertain, uncertain + real, where=uncertain > 0, out=0 * real)


def _mean(group: Ints, values: Array, weights: Floats, size: int) -> Floats:
    mean: Floats = np.bincount(group, weights * values, size) / np.bincount(group, weights, size).clip(_NEGLIGIBLE)
    return mean


def _pick(weights: sparse.csr_array, rows: Ints, quantiles: Floats) -> Ints:
    """The columns at these quantiles of these rows."""
    upto = np.r_[0, weights.data.cumsum()]
    first, end = weights.indptr[rows], weights.indptr[rows + 1]
    entries = upto.searchsorted(upto[first] + quantiles * (upto[end] - upto[first]), side="right") - 1
    columns: Ints = weights.indices[entries.clip(first, end - 1)]
    return columns
