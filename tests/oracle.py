"""Small models solved in exact fractions: the independent answer that the bounds are tested against."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

import mdpkit as mk

METHODS = ["auto", "value", "policy", "modified"]
"""Those that run on every storage."""


@dataclass
class Small:
    rows: dict
    """{(state, action): (payoff, probabilities)}, in fractions."""
    terminal: dict
    n: int
    discount: Fraction
    sign: int

    def build(self):
        state, action = (np.array([pair[i] for pair in self.rows], int) for i in (0, 1))
        P = np.array([row for _, row in self.rows.values()], float).reshape(-1, self.n)
        payoffs = {"rewards" if self.sign > 0 else "costs": [float(payoff) for payoff, _ in self.rows.values()]}
        terminal = {state: float(value) for state, value in self.terminal.items()}
        return mk.from_pairs(state, action, P, **payoffs, discount=float(self.discount), terminal=terminal)

    def as_floats(self):
        """The model that float64 makes of this one, whose rows sum to 1 only nearly."""

        def rounded(x):
            return Fraction(float(x))

        rows = {pair: (rounded(payoff), list(map(rounded, row))) for pair, (payoff, row) in self.rows.items()}
        return Small(rows, self.terminal, self.n, rounded(self.discount), self.sign)

    def actions(self, state):
        return [a for s, a in self.rows if s == state]

    def q(self, state, action, value):
        payoff, row = self.rows[state, action]
        return payoff + self.discount * sum(p * v for p, v in zip(row, value, strict=True))

    def value_of(self, policy):
        """`policy` holds an action, or {action: probability}, for each state."""
        system = []
        for s in range(self.n):
            equation = [Fraction(s == j) for j in range(self.n)] + [self.terminal.get(s, 0)]
            mix = {} if s in self.terminal else policy[s] if isinstance(policy[s], dict) else {policy[s]: 1}
            for action, weight in mix.items():
                payoff, row = self.rows[s, action]
                terms = [-self.discount * p for p in row] + [payoff]
                equation = [x + weight * term for x, term in zip(equation, terms, strict=True)]
            system.append(equation)
        for i in range(self.n):
            system[i] = [x / system[i][i] for x in system[i]]
            for j in set(range(self.n)) - {i}:
                system[j] = [x - system[j][i] * y for x, y in zip(system[j], system[i], strict=True)]
        return [equation[-1] for equation in system]

    def optimum(self):
        policy = {s: self.actions(s)[0] for s in range(self.n) if s not in self.terminal}
        while True:
            value = self.value_of(policy)
            better = {s: max(self.actions(s), key=lambda a, s=s: self.sign * self.q(s, a, value)) for s in policy}
            if all(self.q(s, a, value) == value[s] for s, a in better.items()):
                return value
            policy = better


DISCOUNTS = ["0", "0.1", "0.5", "0.9", "0.99", "0.9999", "0.999999"]


@st.composite
def small_models(draw, discounts=DISCOUNTS, most_states=6, payoffs=None):
    """Ragged, with ties, cycles, several recurrent classes, terminal states, and payoffs from 1e-12 to 1e12."""
    n, given = draw(st.integers(1, most_states)), payoffs
    scale = Fraction(10) ** draw(st.integers(-12, 12))
    payoffs = st.builds(lambda tenths: scale * tenths / 10, st.integers(-2, 2) | st.integers(-10, 10))
    if draw(st.integers(0, 5)) == 0:
        payoffs = st.builds(lambda sign, power: sign * Fraction(10) ** power, st.integers(-1, 1), st.integers(-12, 12))
    payoffs = payoffs if given is None else given.map(lambda whole: scale * whole)
    terminal = draw(st.just({}) | st.dictionaries(st.integers(0, n - 1), payoffs.map(float).map(Fraction)))
    rows = {}
    for state in sorted(set(range(n)) - set(terminal)):
        for action in draw(st.lists(st.integers(0, 3), min_size=1, unique=True)):
            weights = draw(st.dictionaries(st.integers(0, n - 1), st.integers(1, 7), min_size=1))
            row = [Fraction(weights.get(j, 0), sum(weights.values())) for j in range(n)]
            rows[state, action] = draw(payoffs), row
    return Small(rows, terminal, n, Fraction(draw(st.sampled_from(discounts))), draw(st.sampled_from([1, -1])))


def assert_encloses(result, truth):
    for low, value, high, true in zip(result.lower, result.value, result.upper, truth, strict=True):
        assert Fraction(low) <= true <= Fraction(high)
        assert abs(Fraction(value) - true) <= Fraction(result.error_bound)


def assert_certified(solution, model):
    """For the model as written, and for the one that its rounded numbers describe."""
    for version in (model, model.as_floats()):
        best = version.optimum()
        assert_encloses(solution, best)
        for optimal, got in zip(best, version.value_of(solution.policy), strict=True):
            assert 0 <= model.sign * (optimal - got) <= Fraction(solution.loss_bound)
