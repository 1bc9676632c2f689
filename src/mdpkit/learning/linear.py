"""Enhanced policy iteration with linear Q-factors: each policy is evaluated as an optimal stopping problem."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from mdpkit.errors import ModelError
from mdpkit.exact.evaluate import evaluate
from mdpkit.features.basis import Basis, Matrix
from mdpkit.features.builders import FeaturesLike, matched
from mdpkit.features.whitening import whitening
from mdpkit.learning.stopping import Samples, StoppingProblem, td_step
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, pick
from mdpkit.model.terms import signed
from mdpkit.policy.exploration import Explorations
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Floats, Ints, kernel, signed_int
from mdpkit.simulation.episodes import draw_uniform

# Only speed, and how near the answer comes, rest on these.
EPSILON = 0.3  # the default share of random actions
_ROUNDS = 20  # of sampling, in one call
_LARGEST_BATCH = 2_000_000  # samples in a round
_HORIZONS = 10  # that the least-squares sweeps of one call look ahead, together
_SWEEPS_PER_RENEWAL = 3  # of least squares, between two renewals of J
_STEPS_PER_RENEWAL = 2000  # of TD(0)
_MATERIAL = 0.05  # of the score: so much gain in the last quarter of the rounds is unconverged


class LinearLearner:
    """Q(s, a) ≈ φ(s)'r[a]. The rounds may oscillate, so `q` is that of the best policy seen."""

    def __init__(self, features: FeaturesLike, fit: str, exploration: Any, seed: int, model: Model | None) -> None:
        self._features, self._fit, self._exploration, self._seed, self._model = features, fit, exploration, seed, model
        self.done = 0

    def use(self, mdp: MDP, states: Labels, carried: Ints | None) -> None:
        """`states` name the model's first states, which include all that have actions. Nothing is `carried` over."""
        self._mdp, self._nu = mdp, Explorations(mdp, self._exploration)
        self._acting = np.flatnonzero(~mdp.terminal)
        if not len(self._acting):
            raise ModelError("No state has an action, so there is nothing to learn.")
        self.basis = Basis(matched(self._features, states), states, self._model, int(self._acting[0]))
        features = self.basis.at(states, self._acting)
        self._rotation = whitening(features)
        self.actions, column = np.unique(mdp.action_code, return_inverse=True)
        state_of_pair = np.searchsorted(self._acting, mdp.state_codes())
        own = sparse.coo_array(sparse.csr_array(features @ self._rotation)[state_of_pair])
        k = self._rotation.shape[1]
        # A node is a pair, or a terminal state after them.
        shape = mdp.n_pairs + mdp.n_states, k * len(self.actions)
        self._X: Matrix = sparse.csr_array((own.data, (own.row, column[own.row] * k + own.col)), shape)
        self._r = self._best_r = np.zeros(shape[1])
        self._best_score = -math.inf
        self.q = np.zeros(mdp.n_pairs)
        self.updates = np.zeros(mdp.n_pairs, np.int64)
        limits = np.r_[mdp.reward / (1 - mdp.discount), mdp.terminal_reward[mdp.terminal]]
        self._limits = limits.min(), limits.max()

    def advance(self, steps: int) -> None:
        mdp = self._mdp
        rounds = min(steps, max(_ROUNDS, math.ceil(steps / _LARGEST_BATCH)))
        forced = np.arange(self._X.shape[0]) >= mdp.n_pairs
        scores = []
        for round_ in range(rounds):
            n = (steps + round_) // rounds
            samples = self._follow(n)
            problem = StoppingProblem(self._X, samples, forced, mdp.discount)
            if self._fit == "td":
                stride = max(_STEPS_PER_RENEWAL, mdp.n_pairs)
                for begin in range(0, n, stride):
                    step = td_step((round_ + begin / n) / rounds)
                    self._r = problem.temporal_differences(self._r, self._stop(), slice(begin, begin + stride), step)
            else:
                for _ in range(math.ceil(2 * _HORIZONS / (1 - mdp.discount) / rounds / _SWEEPS_PER_RENEWAL) + 1):
                    stop = self._stop()
                    for _ in range(_SWEEPS_PER_RENEWAL):
                        self._r = problem.least_squares(self._r, stop)
            self._keep_if_best()
            scores.append(self._best_score)
        self.improving = scores[-1] - scores[len(scores) * 3 // 4 - 1] > _MATERIAL * abs(scores[-1])

    @property
    def coefficients(self) -> Floats:
        """A row for each action."""
        coefficients: Floats = (self._rotation @ self._best_r.reshape(len(self.actions), -1).T).T
        return coefficients

    def _q(self, r: Floats) -> Floats:
        q: Floats = (self._X @ r)[: self._mdp.n_pairs]
        return q

    def _stop(self) -> Floats:
        """J, by node. Kept within what any value can be, it cannot run away between rounds."""
        first = self._mdp.first_pair[self._acting]
        J = np.maximum.reduceat(self._q(self._r), first).clip(*self._limits)
        return np.concatenate([np.repeat(J, np.diff(first, append=self._mdp.n_pairs)), self._mdp.terminal_reward])

    def _follow(self, n: int) -> Samples:
        mdp = self._mdp
        nu = self._nu.at(self.done).by_pair(mdp, mdp.best_pairs(self._q(self._r)))
        samples = Samples(np.empty(n, np.int64), np.empty(n, np.int64), np.empty(0))
        _follow(self._seed, self.done, mdp.first_pair, nu, mdp.rows, mdp.discount, self._acting, samples)
        self.done += n
        self.updates += np.bincount(samples.source, minlength=mdp.n_pairs)
        return samples._replace(reward=mdp.reward[samples.source])

    def _keep_if_best(self) -> None:
        mdp, q = self._mdp, self._q(self._r)
        result = evaluate(mdp, TablePolicy.of_codes(mdp, mdp.action_labels, mdp.action_code[mdp.best_pairs(q)]))
        score = signed(float(result.value.mean()), mdp.sense)
        if score >= self._best_score - 2 * result.error_bound:
            self._best_r, self.q = self._r, q
            self._best_score = max(score, self._best_score)


@kernel
def _follow(
    seed: int, time: int, first_pair: Ints, nu: Floats, rows: Rows, discount: float, acting: Ints, out: Samples
) -> None:
    """One chain of pairs under ν, which starts afresh anywhere at a terminal state, and otherwise at rate 1 - α."""
    pair = len(nu)
    for t in range(len(out.source)):
        if pair >= len(nu) or draw_uniform(seed, 1, time + t, 0) > discount:
            state = acting[int(draw_uniform(seed, 1, time + t, 1) * len(acting))]
            pair = signed_int(pick(first_pair, nu, state, draw_uniform(seed, 1, time + t, 2)))
        out.source[t] = pair
        state = signed_int(rows.successor[pick(rows.first, rows.probability, pair, draw_uniform(seed, 2, time + t, 0))])
        if first_pair[state] == first_pair[state + 1]:
            pair = len(nu) + state
        else:
            pair = signed_int(pick(first_pair, nu, state, draw_uniform(seed, 2, time + t, 1)))
        out.target[t] = pair
