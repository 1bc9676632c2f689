"""A small awkward model, and its answers by plain dense arithmetic."""

import decimal
from decimal import Decimal

import numpy as np
from scipy.special import logsumexp, softmax

import mdpkit as mk

N, ACTIONS = 24, 5


class Dense:
    """Ragged action sets, forbidden actions, repeated rows and, if it `ends`, terminal states. Rows sum exactly."""

    def __init__(self, discount=0.9, *, ends=True, sense="max"):
        rng = np.random.default_rng(0)
        self.discount, self.sense, self.sign = discount, sense, 1.0 if sense == "max" else -1.0
        self.worth = {0: 3.0, 11: -2.0, N - 1: 0.0} if ends else {}
        self.terminal = np.isin(np.arange(N), list(self.worth))
        self.counts = rng.integers(1, ACTIONS + 1, N)
        self.P = np.zeros((N, ACTIONS, N))
        for state, action in np.ndindex(N, ACTIONS):
            successors = [(state + 1) % N, *rng.integers(N, size=rng.integers(1, 5))]
            sixteenths = 1 + rng.multinomial(16 - len(successors), np.ones(len(successors)) / len(successors))
            np.add.at(self.P[state, action], successors, sixteenths / 16)
        self.P[:, 3] = self.P[:, 1]
        self.reward = rng.integers(-64, 64, (N, ACTIONS)) / 32
        self.reward[np.flatnonzero(self.counts > 1)[::2], 0] = -np.inf
        self.reward[np.arange(ACTIONS) >= self.counts[:, None]] = -np.inf

    def _settings(self):
        terminal = {state: self.sign * worth for state, worth in self.worth.items()}
        return {"discount": self.discount, "terminal": terminal or None, "start": 1}

    def stored(self):
        state, action = np.nonzero(np.arange(ACTIONS) < self.counts[:, None])
        payoffs = {"rewards" if self.sense == "max" else "costs": self.sign * self.reward[state, action]}
        return mk.from_pairs(state, action, self.P[state, action], **payoffs, **self._settings())

    def functions(self):
        counts, P, payoff = self.counts, self.P, self.sign * self.reward

        def actions(state):
            return range(counts[state])

        def transitions(state, action):
            for successor in range(N):
                if P[state, action, successor] > 0:
                    yield P[state, action, successor], successor, payoff[state, action]

        return mk.Model(actions, transitions, grid=N, sense=self.sense, **self._settings())

    def pinned(self, v):
        v = np.array(v, float)
        v[list(self.worth)] = list(self.worth.values())
        return v

    def backup(self, v, temperature, discount=None):
        """Tv, and the probability of each action in each state."""
        q = self.reward + (discount or self.discount) * self.P @ v
        if temperature is None:
            value, policy = q.max(axis=1), np.eye(ACTIONS)[q.argmax(axis=1)]
        else:
            value, policy = temperature * logsumexp(q / temperature, axis=1), softmax(q / temperature, axis=1)
        return self.pinned(value), policy * ~self.terminal[:, None]

    def chain(self, policy):
        return np.einsum("sa,sat->st", policy, self.P)

    def iterated(self, temperature, steps, discount=None):
        """The last of so many backups of 0."""
        v = self.pinned(np.zeros(N))
        for _ in range(steps):
            v, policy = self.backup(v, temperature, discount)
        return v, policy

    def precise(self, temperature, horizon=None):
        """The logit value to some 40 digits: by induction over a horizon, and otherwise by Newton's method."""
        exact = np.vectorize(Decimal, otypes=[object])
        with decimal.localcontext(prec=60):
            reward, P, tau = exact(self.reward), exact(self.P) * Decimal(self.discount), Decimal(temperature)
            v = ends = exact(self.pinned(np.zeros(N)))
            for _ in range(horizon or 60):
                q = reward + P @ v
                best = q.max(axis=1)
                weight = np.exp((q - best[:, None]) / tau)
                total = weight.sum(axis=1)
                value = np.where(self.terminal, ends, best + tau * np.array([own.ln() for own in total]))
                if horizon:
                    v = value
                    continue
                if abs(value - v).max() < 1e-45:
                    return v
                policy = (weight / total[:, None]).astype(float) * ~self.terminal[:, None]
                jacobian = np.eye(N) - self.discount * self.chain(policy)
                v = np.where(self.terminal, ends, v + exact(np.linalg.solve(jacobian, (value - v).astype(float))))
        assert horizon, "Newton's method did not converge"
        return v


def probabilities(action_of):
    """A policy as an array of states by actions."""
    policy = np.zeros((N, ACTIONS))
    for state in range(N):
        if (choice := action_of(state)) is not None:
            for action, chance in choice.items() if isinstance(choice, dict) else [(choice, 1)]:
                policy[state, action] = chance
    return policy
